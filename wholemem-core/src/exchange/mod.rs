//! The exchange: keys travel to their owners, and replies come back. It knows no table. A
//! [`KeySpace`] says who owns which key, and a [`Service`] what is done with the keys.
//!
//! A [`Fetch`] takes five steps:
//! 1. **Locate.** The service lists the keys that this rank cannot answer itself.
//! 2. **Post.** The rank shows the distinct ones to its island.
//! 3. **Relay.** Each relay dedups its island's keys, and all ranks agree on a `Plan`.
//! 4. **Transfer.** Keys go to their owners, whose replies land in the relay's mapped buffer.
//! 5. **Fill.** The service builds this rank's output from the relays' buffers.
//!
//! A [`write`] is routed by the same plans, and merges the rows of equal keys at each stop.

mod buffers;
mod by_rank;
mod fetch;
mod link;
mod merge;
mod plan;
mod route;
mod service;
mod transfer;
mod write;

pub(crate) use buffers::{check_capacity, connect};
pub(crate) use by_rank::ByRank;
pub(crate) use fetch::{Fetch, Repeats, Waiting};
pub(crate) use link::{Link, Traffic, TransferLease};
pub(crate) use merge::{Combine, MergeSpace, Merged};
pub(crate) use route::count_asked;
pub(crate) use service::{KeySpace, ReadService, Replies, Service, WriteService};
pub(crate) use write::{Updates, write};
