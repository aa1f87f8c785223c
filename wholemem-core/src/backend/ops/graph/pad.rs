//! Pads a sample, so that each of its hops has a fixed number of nodes and of edges.

use crate::Result;
use crate::backend::cuda::{GpuQueue, Grid, Module, kernel_struct};
use crate::backend::ops::{Op, for_each_index};
use crate::memory::{Span, SpanMut};

/// As in `pad.cu`.
pub(crate) const MAX_PADDED_HOPS: usize = 16;

/// The nodes or the edges of one hop.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub(crate) struct Hop {
    /// Where they begin in the sample.
    pub from: u64,
    pub count: u64,
    /// Where they begin once they are padded.
    pub to: u64,
    pub size: u64,
}
kernel_struct!(Hop: from, count, to, size);

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub(crate) struct Hops {
    pub len: usize,
    pub hops: [Hop; MAX_PADDED_HOPS],
}
kernel_struct!(Hops: len, hops);

impl Hops {
    /// The hop that has the padded `place`.
    fn index_at(&self, place: u64) -> usize {
        let later = &self.hops[1..self.len];
        later.iter().filter(|hop| hop.to <= place).count()
    }

    /// The padded place of the sample's node `index`.
    fn place(&self, index: u64) -> u64 {
        let later = &self.hops[1..self.len];
        let hop = self.hops[later.iter().filter(|hop| hop.from <= index).count()];
        index - hop.from + hop.to
    }

    /// The end of the spare edge `turn` of `turns` in a hop. The hop's spare nodes take turns in
    /// order, so that none is a hot spot.
    fn spare(&self, hop: usize, turn: u64, turns: u64) -> u64 {
        let hop = self.hops[hop];
        hop.to + hop.count + turn * (hop.size - hop.count) / turns
    }
}

/// Moves each hop's values to the start of its room, and gives the rest the value `fill`.
#[repr(C)]
pub(crate) struct PadValues {
    pub hops: Hops,
    pub values: Span<i64>,
    pub out: SpanMut<i64>,
    /// Whether each place is real. It may be absent.
    pub mask: SpanMut<u8>,
    pub fill: i64,
}
kernel_struct!(PadValues: hops, values, out, mask, fill);

impl Op for PadValues {
    fn on_cpu(&self) {
        let values = self.values.on_host();
        let out = self.out.on_host();
        let mask = self.mask.on_host();
        for_each_index(out.len(), |place| {
            let hop = self.hops.hops[self.hops.index_at(place as u64)];
            let offset = place as u64 - hop.to;
            let is_real = offset < hop.count;
            let value = match is_real {
                true => values.get((hop.from + offset) as usize),
                false => self.fill,
            };
            out.set(place, value);
            if !mask.is_null() {
                mask.set(place, is_real.into());
            }
        });
    }

    fn on_gpu(&self, queue: &GpuQueue) -> Result<()> {
        let grid = Grid::threads(self.out.len());
        queue.launch(Module::Sample, "pad_values", grid, self)
    }
}

/// One end of each edge, before and after.
#[repr(C)]
pub(crate) struct PadEnds {
    /// Those of this end's node type.
    pub nodes: Hops,
    pub from: Span<i64>,
    pub to: SpanMut<i64>,
}
kernel_struct!(PadEnds: nodes, from, to);

/// Gives each edge the padded places of its ends. A hop's spare edges join spare nodes of that hop.
#[repr(C)]
pub(crate) struct PadEdges {
    pub edges: Hops,
    pub sources: PadEnds,
    pub targets: PadEnds,
}
kernel_struct!(PadEdges: edges, sources, targets);

impl Op for PadEdges {
    fn on_cpu(&self) {
        for ends in [&self.sources, &self.targets] {
            let from = ends.from.on_host();
            let to = ends.to.on_host();
            for_each_index(to.len(), |place| {
                let index = self.edges.index_at(place as u64);
                let hop = self.edges.hops[index];
                let offset = place as u64 - hop.to;
                let node = match offset.checked_sub(hop.count) {
                    None => ends
                        .nodes
                        .place(from.get((hop.from + offset) as usize) as u64),
                    Some(turn) => ends.nodes.spare(index, turn, hop.size - hop.count),
                };
                to.set(place, node as i64);
            });
        }
    }

    fn on_gpu(&self, queue: &GpuQueue) -> Result<()> {
        let grid = Grid::threads(self.sources.to.len());
        queue.launch(Module::Sample, "pad_edges", grid, self)
    }
}
