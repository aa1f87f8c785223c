//! Where a table's rows lie on one rank, and how they are read and written there.

mod bags;
mod batch;
mod cache;
mod distinct_read;
mod faults;
mod placement;
mod pool;
mod read;
mod services;
mod shard_memory;
mod spec;
mod staged;
mod stages;
mod store;
mod uses;
mod window;
mod write;

pub use bags::Bags;
pub(crate) use bags::{BagBatch, GpuChecks};
pub(crate) use batch::Batch;
pub use cache::Cache;
pub(crate) use cache::{CacheTerms, HotRows, Pause, WriteBack};
pub(crate) use faults::Section;
pub use placement::{Layout, Location};
pub(crate) use pool::PoolAcross;
pub(crate) use read::{KeyedRows, LocalRead};
pub(crate) use services::{Precision, RowReader, RowWriter};
pub(crate) use spec::Spec;
pub(crate) use staged::Staged;
pub(crate) use store::{AccessPath, Caching, FileTier, Store};
pub(crate) use uses::LastWrite;
pub(crate) use window::{PlanSpace, WindowPlan};
pub(crate) use write::LocalWrite;
