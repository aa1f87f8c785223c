//! Writes a batch to the caller's arrays, once its size is known.

use super::relabel::{EMPTY_LINK, NUMBERED, Tally};
use super::{Relabel, Slot};
use crate::Result;
use crate::backend::Queue;
use crate::backend::cuda::{GpuQueue, Grid, Module, kernel_struct};
use crate::backend::ops::{Op, for_each_index};
use crate::base::in_pieces;
use crate::memory::{Span, SpanMut};
use std::ops::Range;

/// Where edges go. All but `sources` may be absent.
#[derive(Clone, Copy, Default)]
pub(crate) struct EdgeOutput {
    pub sources: SpanMut<i64>,
    pub targets: SpanMut<i64>,
    pub edge_ids: SpanMut<i64>,
}

impl Relabel {
    /// Writes the edges of `batch` back to back. Each of `request_targets` has as many slots.
    pub fn emit(
        &self,
        queue: &Queue,
        batch: usize,
        request_targets: Span<u32>,
        out: EdgeOutput,
    ) -> Result<()> {
        if out.sources.is_empty() {
            return Ok(());
        }
        queue.run(&EmitEdges {
            slots: self.slots.of(batch).shared(),
            links: self.links.of(batch).shared(),
            tallies: self.tallies.of(batch).shared(),
            request_targets,
            sources: out.sources,
            targets: out.targets,
            edge_ids: out.edge_ids,
            stretch: self.stretch,
            width: self.slots.len / request_targets.len().max(1),
        })
    }
}

#[repr(C)]
pub(super) struct EmitEdges {
    slots: Span<Slot>,
    links: Span<u32>,
    tallies: Span<Tally>,
    request_targets: Span<u32>,
    sources: SpanMut<i64>,
    targets: SpanMut<i64>,
    edge_ids: SpanMut<i64>,
    stretch: usize,
    width: usize,
}
kernel_struct!(EmitEdges: slots, links, tallies, request_targets, sources, targets, edge_ids,
    stretch, width);

impl EmitEdges {
    /// The CPU has given every slot its number, so there are no links to follow.
    fn emit_stretches(&self, stretches: Range<usize>) {
        let slots = self.slots.on_host();
        let links = self.links.on_host();
        let links = links.slice(links.len() - slots.len()..links.len());
        let request_targets = self.request_targets.on_host();
        let sources = self.sources.on_host();
        let targets = self.targets.on_host();
        let edge_ids = self.edge_ids.on_host();

        let before = self.tallies.on_host().first(stretches.start);
        let mut edge =
            before.read(|tallies| tallies.iter().map(|tally| tally.edges as usize).sum());
        let begin = stretches.start * self.stretch;
        let end = slots.len().min(stretches.end * self.stretch);
        for request in begin / self.width..end.div_ceil(self.width) {
            let first = request * self.width;
            for slot in first.max(begin)..end.min(first + self.width) {
                let link = links.get(slot);
                if link == EMPTY_LINK {
                    continue;
                }
                sources.set(edge, (link - NUMBERED).into());
                if !targets.is_null() {
                    targets.set(edge, request_targets.get(request).into());
                }
                if !edge_ids.is_null() {
                    edge_ids.set(edge, slots.get(slot).edge_id as i64);
                }
                edge += 1;
            }
        }
    }
}

impl Op for EmitEdges {
    fn on_cpu(&self) {
        let grain = (1usize << 15).div_ceil(self.stretch);
        in_pieces(self.tallies.len(), grain, |stretches| {
            self.emit_stretches(stretches);
        });
    }

    fn on_gpu(&self, queue: &GpuQueue) -> Result<()> {
        let grid = Grid::blocks(self.tallies.len());
        queue.launch(Module::Sample, "emit_edges", grid, self)
    }
}

/// Splits nodes into their ids and, unless `trees` is absent, their trees within the batch.
#[repr(C)]
pub(crate) struct EmitNodes {
    pub nodes: Span<u64>,
    pub ids: SpanMut<i64>,
    pub trees: SpanMut<i64>,
    pub tree_bits: u64,
    pub first_tree: u64,
}
kernel_struct!(EmitNodes: nodes, ids, trees, tree_bits, first_tree);

impl Op for EmitNodes {
    fn on_cpu(&self) {
        let nodes = self.nodes.on_host();
        let ids = self.ids.on_host();
        let trees = self.trees.on_host();
        for_each_index(nodes.len(), |i| {
            let node = nodes.get(i);
            ids.set(i, (node >> self.tree_bits) as i64);
            if !trees.is_null() {
                let tree = node & ((1 << self.tree_bits) - 1);
                trees.set(i, (tree - self.first_tree) as i64);
            }
        });
    }

    fn on_gpu(&self, queue: &GpuQueue) -> Result<()> {
        let grid = Grid::threads(self.nodes.len());
        queue.launch(Module::Sample, "emit_nodes", grid, self)
    }
}
