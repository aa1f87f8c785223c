//! A dedup and a sort in two launches, for a GPU's short batches, where launches cost the most.
//!
//! Each position finds its place by counting those that come before it. That takes the square of
//! the length, which a GPU has done before the host could launch a radix sort.

use super::{Distinct, DistinctSpace, SortSpace, Sorted};
use crate::Result;
use crate::backend::Queue;
use crate::backend::cuda::{GpuQueue, Grid, Module, WARP, kernel_struct};
use crate::memory::{Span, SpanMut};

/// A key and its position share 64 bits, as in the kernel.
pub(super) const POSITION_BITS: u32 = 14;
/// The positions that one block places.
const PER_BLOCK: usize = WARP;

#[repr(C)]
pub(super) struct SortShort {
    keys: Span<u64>,
    sorted_keys: SpanMut<u64>,
    order: SpanMut<u32>,
    labels: SpanMut<u32>,
    starts: SpanMut<u32>,
    distinct: SpanMut<u64>,
    inverse: SpanMut<u32>,
}
kernel_struct!(SortShort: keys, sorted_keys, order, labels, starts, distinct, inverse);

impl SortShort {
    fn launch(&self, queue: &GpuQueue) -> Result<()> {
        let len = self.keys.len();
        let grid = Grid::blocks(len.div_ceil(PER_BLOCK));
        queue.launch(Module::Routing, "place_by_counting", grid, self)?;
        queue.launch(Module::Routing, "label_runs", Grid::threads(len + 1), self)
    }
}

impl SortSpace {
    /// What a dedup of `keys` into `out` and a sort of its result would give, if the batch is short
    /// and on a GPU. The keys lie below `limit`.
    pub fn run_if_short(
        &self,
        queue: &Queue,
        keys: Span<u64>,
        limit: u64,
        out: DistinctSpace,
    ) -> Result<Option<(Distinct, Sorted)>> {
        let len = keys.len();
        let fits = len <= 1 << POSITION_BITS && limit < u64::MAX >> POSITION_BITS;
        let Some(gpu) = queue.gpu().filter(|_| fits) else {
            return Ok(None);
        };
        let sort = SortShort {
            keys,
            sorted_keys: self.spare_words.first(len),
            order: self.result.order.first(len),
            labels: self.result.labels.first(len),
            starts: self.starts.first(len + 1),
            distinct: out.keys.first(len),
            inverse: out.inverse.first(len),
        };
        sort.launch(gpu)?;
        let distinct = Distinct {
            keys: sort.distinct.shared(),
            inverse: sort.inverse.shared(),
        };
        let sorted = Sorted {
            labels: sort.labels.shared(),
            order: sort.order.shared(),
            starts: sort.starts.shared(),
        };
        Ok(Some((distinct, sorted)))
    }
}
