//! A graph's running counts.

use super::Graph;
use crate::exchange::Traffic;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

#[derive(Default)]
pub(super) struct Counters {
    pub batches: AtomicU64,
    pub nodes: AtomicU64,
    pub edges: AtomicU64,
    pub host_waits: AtomicU64,
    pub traffic: Traffic,
}

/// What one rank has done with a graph so far.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct GraphStats {
    /// The size of this rank's part of the graph.
    pub bytes_held: u64,
    /// Batches that it has sampled.
    pub batches_sampled: u64,
    /// Their nodes.
    pub nodes_sampled: u64,
    /// Their edges.
    pub edges_sampled: u64,
    /// Times that it has waited for its GPU to learn a batch's sizes.
    pub host_waits: u64,
    /// Replies that it has received, as its island's relay, from owners on other machines.
    pub replies_from_other_nodes: u64,
    /// Their bytes.
    pub bytes_from_other_nodes: u64,
}

impl Graph {
    /// This rank's running counts.
    pub fn stats(&self) -> GraphStats {
        let counters = &self.0.counters;
        let mut bytes_held = 0;
        for (_, table) in self.tables() {
            bytes_held += (table.local_rows() * table.spec().format.bytes()) as u64;
        }
        GraphStats {
            bytes_held,
            batches_sampled: counters.batches.load(Relaxed),
            nodes_sampled: counters.nodes.load(Relaxed),
            edges_sampled: counters.edges.load(Relaxed),
            host_waits: counters.host_waits.load(Relaxed),
            replies_from_other_nodes: counters.traffic.received.rows.load(Relaxed),
            bytes_from_other_nodes: counters.traffic.received.bytes.load(Relaxed),
        }
    }
}
