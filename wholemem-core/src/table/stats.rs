//! A table's running counts.

use super::{Access, Table};
use crate::Result;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// What one rank has done with a table so far. Rows between nodes are counted at the relays and owners
/// that send and receive them, and their bytes leave out the ids.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct Stats {
    /// Ids that this rank has gathered.
    pub rows_requested: u64,
    /// Ids that it has given to scatters and steps.
    pub rows_written: u64,
    /// Rows that it has received from other nodes.
    pub rows_from_other_nodes: u64,
    /// Their bytes.
    pub bytes_from_other_nodes: u64,
    /// Rows that it has sent to other nodes.
    pub rows_to_other_nodes: u64,
    /// Their bytes.
    pub bytes_to_other_nodes: u64,
    /// Ids whose rows it has read from the cache.
    pub cache_hits: u64,
}

#[derive(Default)]
pub(crate) struct Counters {
    pub(crate) requested: AtomicU64,
    pub(crate) written: AtomicU64,
    /// Rows and bytes.
    sent: [AtomicU64; 2],
    received: [AtomicU64; 2],
}

impl Counters {
    pub fn crossed(&self, sent: usize, received: usize, row_bytes: usize) {
        for ([rows, bytes], count) in [(&self.sent, sent), (&self.received, received)] {
            rows.fetch_add(count as u64, Relaxed);
            bytes.fetch_add((count * row_bytes) as u64, Relaxed);
        }
    }
}

impl Table {
    /// This rank's running counts. With a cache on a GPU, it waits for the queued gathers.
    pub fn stats(&self) -> Result<Stats> {
        let (
            Counters {
                requested,
                written,
                sent,
                received,
            },
            store,
        ) = (&self.core.counters, self.core.hold(Access::Read)?);
        let (queue, mut cache_hits) = (self.group.queue(), 0);
        if store.cache.is_some() {
            store.uses.before_write(&queue)?;
            cache_hits = queue.to_vec(store.hits())?[0];
        }
        Ok(Stats {
            rows_requested: requested.load(Relaxed),
            rows_written: written.load(Relaxed),
            rows_from_other_nodes: received[0].load(Relaxed),
            bytes_from_other_nodes: received[1].load(Relaxed),
            rows_to_other_nodes: sent[0].load(Relaxed),
            bytes_to_other_nodes: sent[1].load(Relaxed),
            cache_hits,
        })
    }
}
