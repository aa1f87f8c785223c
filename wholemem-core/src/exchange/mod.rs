//! The exchange: how rows that a rank cannot reach travel between islands.
//!
//! A gather takes five steps:
//! 1. `Gather::locate`: each rank checks its ids, and sets aside the rows that it can read in place.
//! 2. `Route::post`: it dedups the rest and posts them in its mapped outbox.
//! 3. `Route::relay`: each relay pulls its island's keys and dedups them, and all ranks agree on the counts.
//! 4. `Fetch::run`: keys go to their owners, whose rows come back into the relay's mapped buffer.
//! 5. `Gather::fill`: each rank writes its output from shards, cache and relay buffers.
//!
//! A write takes the same route, and merges the rows of equal keys at each stop.

mod buffers;
mod fetch;
mod gather;
mod link;
mod merge;
mod route;
mod write;

pub(crate) use buffers::Buffers;
pub(crate) use gather::{Gather, Target};
pub(crate) use merge::{Combine, MergeSpace};
pub(crate) use route::min_capacity;
pub(crate) use write::RoutedWrite;
