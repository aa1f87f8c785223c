//! The exchange: keys travel to their owners, and replies come back. It knows no table. A
//! [`KeySpace`] says who owns which key, and a service what is done with the keys.
//!
//! A [`Fetch`] takes five steps:
//! 1. **Locate.** The service lists the keys that this rank cannot answer itself.
//! 2. **Post.** The rank shows the distinct ones to its island.
//! 3. **Relay.** Each relay dedups its island's keys, and all ranks agree on a `Plan`.
//! 4. **Transfer.** Keys go to their owners, whose replies land in the relay's mapped buffer.
//! 5. **Fill.** The service builds this rank's output from the relays' buffers.
//!
//! A [`write`] is routed by the same plans, and merges the rows of equal keys at each stop. It
//! can follow the [`Route`] of a fetch. Inside one island, a [`Direct`] exchange needs no plan.

mod buffers;
mod by_rank;
mod direct;
mod fetch;
mod kept;
mod link;
mod merge;
mod plan;
mod route;
mod service;
mod transfer;
mod write;

pub(crate) use buffers::{check_capacity, connect};
pub(crate) use by_rank::ByRank;
pub(crate) use direct::Direct;
pub(crate) use fetch::{Fetch, Repeats, Waiting};
pub use kept::Route;
pub(crate) use link::{Link, Traffic, TransferLease};
pub(crate) use merge::{Combine, MergeSpace, Merged, Updates};
pub(crate) use route::count_asked;
pub(crate) use service::{KeySpace, ReadService, Replies, WriteService};
pub(crate) use write::{write, write_along};
