//! Memory: allocating it, sharing it inside an island, and pointing into it.

mod allocation;
mod device;
mod host;
mod region;
mod scratch;
mod span;

pub(crate) use allocation::{Allocation, Space, await_releases};
pub use allocation::{Allocations, allocations};
pub(crate) use device::{advise_managed, prefetch_managed};
pub(crate) use host::{Mapping, check_available};
pub(crate) use region::{Region, page_bytes};
pub(crate) use scratch::{Carver, Lease, ScratchPool};
pub(crate) use span::Span;
