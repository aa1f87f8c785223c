//! Finds the positions of edges that are given by their two nodes.

use super::Lists;
use super::choices::POSITION_BITS;
use crate::Result;
use crate::backend::cuda::{GpuQueue, Grid, Module, kernel_struct};
use crate::backend::ops::Op;
use crate::base::in_pieces;
use crate::memory::{Span, SpanMut};
use bytemuck::{Pod, Zeroable};
use std::sync::atomic::Ordering::Relaxed;

/// A kernel has up to this many teams to spare, so that a hub is read by several.
const TEAMS: usize = 1 << 15;

/// The edges of one set that lead into one node.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(crate) struct Wanted {
    pub set: u64,
    pub target: u64,
    /// Where their sources lie, in ascending order.
    pub begin: usize,
    pub end: usize,
}
kernel_struct!(Wanted: set, target, begin, end);

/// Adds the number of wanted edges in this rank's mapped lists to `count`, and names as many as fit
/// in `found`, in any order.
#[repr(C)]
pub(crate) struct FindEdges {
    pub lists: Lists,
    pub wanted: Span<Wanted>,
    pub sources: Span<u64>,
    pub found: SpanMut<u64>,
    pub count: SpanMut<u64>,
}
kernel_struct!(FindEdges: lists, wanted, sources, found, count);

impl FindEdges {
    fn find(&self, wanted: Wanted, sources: &[u64]) {
        let found = self.found.on_host();
        let count = self.count.on_host();
        self.lists.on_host(|lists| {
            let list = lists.list(wanted.target);
            for position in 0..list.len {
                if sources.binary_search(&list.edge(position).source).is_err() {
                    continue;
                }
                let index = count.atomic(0).fetch_add(1, Relaxed) as usize;
                if index < found.len() {
                    let name = (wanted.set << POSITION_BITS) + list.first_edge() + position;
                    found.set(index, name);
                }
            }
        });
    }
}

impl Op for FindEdges {
    fn on_cpu(&self) {
        in_pieces(self.wanted.len(), 64, |items| {
            for item in items {
                let wanted = self.wanted.on_host().get(item);
                let sources = self.sources.slice(wanted.begin..wanted.end).on_host();
                sources.read(|sources| self.find(wanted, sources));
            }
        });
    }

    fn on_gpu(&self, queue: &GpuQueue) -> Result<()> {
        let teams_per_list = (TEAMS / self.wanted.len().max(1)).clamp(1, 64);
        let grid = Grid::warps(self.wanted.len()).for_each_of(teams_per_list);
        queue.launch(Module::Sample, "find_edges", grid, self)
    }
}
