//! The ids and gradients that one call brings for several tables, as one batch.

use super::{Few, Ids, NO_KEY, Op, TableMap};
use crate::Result;
use crate::backend::cuda::{GpuQueue, Grid, Module, kernel_struct};
use crate::base::{Place, in_pieces};
use crate::memory::{Span, SpanMut};
use bytemuck::{Pod, Zeroable};
use std::ops::Range;

/// A pair of host words, in which a kernel leaves a bad value and its position + 1.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum FaultPair {
    IdOfRead,
    Offset,
    /// The call that writes them reads them too, so the host takes none away before a GPU has.
    IdOfWrite,
}

impl FaultPair {
    /// Only kernels use the last pair. It tells the next step which published fault was a read's.
    pub const COUNT: usize = 4;
}

/// What a call brings for one table.
#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub(crate) struct Source {
    pub ids: Ids,
    /// The position of its first id in the batch.
    pub first: usize,
    pub table: TableMap,
    /// For each rank, the key of its first row of this table.
    pub key_starts: Span<u64>,
    /// The address of the gradients, and the size of a row of them.
    pub rows: u64,
    pub row_bytes: u64,
    /// If present, each id's row among those, and what it is multiplied by.
    pub via: Span<u32>,
    pub factors: Span<f32>,
    /// The number by which the ranks know the table.
    pub number: u64,
    /// The table's words for each [`FaultPair`].
    pub faults: SpanMut<u64>,
}
kernel_struct!(
    Source: ids, first, table, key_starts, rows, row_bytes, via, factors, number, faults
);

/// Finds the key of each position, and if those outputs are present its gradient and its factor.
/// A GPU leaves a bad id as a fault. The CPU's ids have been checked.
#[repr(C)]
pub(crate) struct LocateSources {
    pub sources: Few<Source>,
    pub keys: SpanMut<u64>,
    pub addresses: SpanMut<u64>,
    pub factors: SpanMut<f32>,
}
kernel_struct!(LocateSources: sources, keys, addresses, factors);

impl LocateSources {
    /// `indices` are among the ids of `source`.
    fn locate_on_cpu(&self, source: &Source, indices: Range<usize>) {
        let ids = source.ids.on_host();
        let table = source.table.on_host();
        let key_starts = source.key_starts.on_host();
        let via = source.via.on_host();
        let given_factors = source.factors.on_host();
        let keys = self.keys.on_host();
        let addresses = self.addresses.on_host();
        let factors = self.factors.on_host();
        for i in indices {
            let id = ids.get(i) as u64;
            let mut key = NO_KEY;
            if id < table.rows {
                let Place { rank, row } = table.place_of_id(id);
                key = key_starts.get(rank) + row;
            }
            let position = source.first + i;
            keys.set(position, key);
            let is_shared = !via.is_null();
            if !addresses.is_null() {
                let row = if is_shared {
                    via.get(i).into()
                } else {
                    i as u64
                };
                addresses.set(position, source.rows + row * source.row_bytes);
            }
            if !factors.is_null() {
                factors.set(position, if is_shared { given_factors.get(i) } else { 1.0 });
            }
        }
    }
}

impl Op for LocateSources {
    fn on_cpu(&self) {
        for source in self.sources.on_host() {
            in_pieces(source.ids.len(), 1 << 14, |indices| {
                self.locate_on_cpu(&source, indices);
            });
        }
    }

    fn on_gpu(&self, queue: &GpuQueue) -> Result<()> {
        let grid = Grid::threads(self.keys.len());
        queue.launch(Module::Training, "locate_sources", grid, self)
    }
}
