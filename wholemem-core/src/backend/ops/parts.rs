//! Divides bags into parts, by the island that owns their rows, and lists each bag's parts again.
//!
//! A part's key is `island * bags + bag`, so sorted parts lie island by island.

use super::{Bounds, Ids, Op, SKIP, TableMap, for_each_index};
use crate::Result;
use crate::backend::cuda::{GpuQueue, Grid, Module, kernel_struct};
use crate::memory::{Span, SpanMut};

/// Gives each position the key of its part, or `NO_KEY` if it has no row or lies in no bag.
#[repr(C)]
pub(crate) struct LabelParts {
    pub ids: Ids,
    pub table: TableMap,
    pub bounds: Bounds,
    /// For each rank, its island.
    pub islands: Span<u64>,
    pub keys: SpanMut<u64>,
}
kernel_struct!(LabelParts: ids, table, bounds, islands, keys);

impl Op for LabelParts {
    fn on_cpu(&self) {
        let ids = self.ids.on_host();
        let table = self.table.on_host();
        let bounds = self.bounds.on_host();
        let islands = self.islands.on_host();
        let keys = self.keys.on_host();
        keys.fill(0xff);
        for_each_index(self.bounds.count, |bag| {
            for position in bounds.of(bag) {
                let id = ids.get(position) as u64;
                if id < table.rows {
                    let island = islands.get(table.place_of_id(id).rank);
                    keys.set(position, island * self.bounds.count as u64 + bag as u64);
                }
            }
        });
    }

    fn on_gpu(&self, queue: &GpuQueue) -> Result<()> {
        let grid = Grid::threads(self.keys.len());
        queue.launch(Module::Routing, "label_parts", grid, self)
    }
}

/// Lists, for each bag, the address of its part's row from each island, and counts its rows.
#[repr(C)]
pub(crate) struct ListParts {
    /// The sorted keys of the parts.
    pub keys: Span<u64>,
    /// Where each part's rows begin among the sorted positions, and where the last one's end.
    pub starts: Span<u32>,
    /// The parts' rows lie from here on, in order.
    pub base: u64,
    pub stride: u64,
    pub islands: usize,
    /// By bag, then island. A part that does not exist is skipped.
    pub addresses: SpanMut<u64>,
    pub counts: SpanMut<u32>,
}
kernel_struct!(ListParts: keys, starts, base, stride, islands, addresses, counts);

impl Op for ListParts {
    fn on_cpu(&self) {
        let keys = self.keys.on_host();
        let starts = self.starts.on_host();
        let addresses = self.addresses.on_host();
        let counts = self.counts.on_host();
        let bags = counts.len();
        addresses.fill(SKIP as u8);
        counts.fill(0);
        for part in 0..keys.len() {
            let key = keys.get(part);
            let island = key as usize / bags;
            let bag = key as usize % bags;
            addresses.set(
                bag * self.islands + island,
                self.base + part as u64 * self.stride,
            );
            counts.set(
                bag,
                counts.get(bag) + starts.get(part + 1) - starts.get(part),
            );
        }
    }

    fn on_gpu(&self, queue: &GpuQueue) -> Result<()> {
        queue.fill(self.addresses.bytes(), SKIP as u8)?;
        queue.fill(self.counts.bytes(), 0)?;
        let grid = Grid::threads(self.keys.len());
        queue.launch(Module::Routing, "list_parts", grid, self)
    }
}
