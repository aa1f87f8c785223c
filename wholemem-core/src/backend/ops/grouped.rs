//! Sums the rows that share a key.
//!
//! The order of additions depends on the batch alone, so the same input gives the same bits. A hot
//! key's run is first summed in aligned blocks of 32, and those in blocks of 32 again, all in
//! parallel.

use super::cast::{Converter, Scalar, converter, with_scalar};
use super::reduce::Reduce;
use super::rows::{HostRowMap, RowMap, VECTOR_BYTES, lanes_at};
use super::{Formula, NO_INDEX, Op, Rows, RowsMut, Sorted, racy};
use crate::Result;
use crate::backend::Queue;
use crate::backend::cuda::{GpuQueue, Grid, Module, ReduceVariant, kernel_struct};
use crate::base::{DType, RowFormat, in_pieces};
use crate::memory::{Carver, HostSpan, HostSpanMut, Span, SpanMut};
use bytemuck::{cast_slice, cast_slice_mut};
use std::ops::Range;

/// The terms in one partial sum.
const FAN_IN: usize = 32;
const LEVELS: usize = 2;
/// For each level of partial sums, the rows that one of its blocks covers.
const BLOCK_ROWS: [usize; LEVELS] = [FAN_IN, FAN_IN * FAN_IN];
/// Up to this many rows, a kernel sums the few large blocks where it needs them, which saves a
/// launch.
const SHORT: usize = 16 << 10;
/// The hardware prefetches the rest of a longer row by itself.
const PREFETCH_BYTES: usize = 512;
/// Elements that one CPU task handles.
pub(super) const TASK_ELEMENTS: usize = 1 << 16;

/// Memory for the sums of blocks. The default is absent, which suits runs that are all short.
#[derive(Clone, Copy, Default)]
pub(crate) struct Partials([SpanMut<u8>; LEVELS]);

impl Partials {
    /// For `len` rows, whose sums have the format `sum`.
    pub fn carve(carver: &mut Carver, len: usize, sum: RowFormat) -> Self {
        Self(BLOCK_ROWS.map(|rows| carver.take((len / rows * sum.bytes()).max(1))))
    }

    fn is_absent(&self) -> bool {
        self.0[0].is_null()
    }
}

/// Rows that are ready to be summed by key.
#[derive(Clone, Copy)]
pub(crate) struct Grouped {
    from: Rows,
    sorted: Sorted,
    sum: RowFormat,
    partials: Partials,
}

/// What a kernel sums: the rows in sorted order, and the sums of their blocks.
#[repr(C)]
pub(super) struct Terms {
    rows: RowMap,
    labels: Span<u32>,
    order: Span<u32>,
    factors: Span<f32>,
    /// The address of each level's sums. A block has one only if it lies within one run.
    partials: [u64; LEVELS],
    dim: usize,
}
kernel_struct!(Terms: rows, labels, order, factors, partials, dim);

impl Grouped {
    /// Queues the partial sums of the rows `from`, in the type `sum`.
    pub fn new(
        queue: &Queue,
        from: Rows,
        sorted: Sorted,
        sum: DType,
        partials: Partials,
    ) -> Result<Self> {
        let mut grouped = Self {
            from,
            sorted,
            sum: from.format().cast(sum),
            partials,
        };
        if partials.is_absent() {
            return Ok(grouped);
        }
        queue.run(&SumBlocks { grouped, level: 0 })?;
        if queue.is_gpu() && sorted.labels.len() <= SHORT {
            grouped.partials.0[1] = SpanMut::default();
        } else {
            queue.run(&SumBlocks { grouped, level: 1 })?;
        }
        Ok(grouped)
    }

    /// Applies the sums of `runs` to the first rows of `to`.
    pub fn reduce(
        &self,
        queue: &Queue,
        runs: Range<usize>,
        to: RowsMut,
        formula: Formula,
    ) -> Result<()> {
        assert_eq!(self.sum.dim, to.format().dim);
        queue.run(&Reduce {
            grouped: *self,
            starts: self.sorted.starts.slice(runs.start..runs.end + 1),
            to,
            formula,
        })
    }

    /// Where each run begins, and where the last one ends.
    pub(super) fn starts(&self) -> Span<u32> {
        self.sorted.starts
    }

    pub(super) fn sum_format(&self) -> RowFormat {
        self.sum
    }

    pub(super) fn terms(&self) -> Terms {
        Terms {
            rows: self.from.map(),
            labels: self.sorted.labels,
            order: self.sorted.order,
            factors: self.from.factors(),
            partials: self.partials.0.map(SpanMut::address),
            dim: self.sum.dim,
        }
    }

    /// The kernels for a target of the type `to`, in which one access can move `to_lanes` elements.
    pub(super) fn variant(&self, to: DType, to_lanes: usize) -> ReduceVariant {
        let sum_lanes = VECTOR_BYTES / self.sum.dtype.size();
        ReduceVariant {
            from: self.from.format().dtype,
            sum: self.sum.dtype,
            to,
            lanes: self.from.lanes().min(to_lanes).min(sum_lanes),
        }
    }
}

/// A CPU task's running sum, of the type `S`.
pub(super) struct Adder<S> {
    pub sum: Vec<S>,
    /// Converts a row into `widened`, if it has another type than the sum.
    widen: Option<Converter>,
    widened: Vec<S>,
    rows: HostRowMap,
    row_bytes: usize,
    order: HostSpan<u32>,
    factors: HostSpan<f32>,
    partials: [HostSpanMut<S>; LEVELS],
}

/// Adds `term` to `sum`, element by element.
#[inline]
pub(super) fn add<S: Scalar>(sum: &mut [S], term: &[S]) {
    for (sum, &term) in sum.iter_mut().zip(term) {
        *sum = sum.plus(term);
    }
}

/// As [`add`], with the term times an f32 `factor` if there is one.
#[inline]
fn add_times<S: Scalar>(sum: &mut [S], term: &[S], factor: Option<f32>) {
    let Some(factor) = factor else {
        return add(sum, term);
    };
    for (sum, &term) in sum.iter_mut().zip(term) {
        *sum = sum.plus(S::from_f32(term.convert::<f32>() * factor));
    }
}

impl<S: Scalar> Adder<S> {
    pub fn new(grouped: &Grouped) -> Self {
        let from = grouped.from.format();
        let sum = grouped.sum;
        Self {
            sum: vec![S::default(); sum.dim],
            widen: (from != sum).then(|| converter(from.dtype, sum.dtype)),
            widened: vec![S::default(); sum.dim],
            rows: grouped.from.on_host(),
            row_bytes: from.bytes(),
            order: grouped.sorted.order.on_host(),
            factors: grouped.from.factors().on_host(),
            partials: grouped.partials.0.map(|level| level.cast().on_host()),
        }
    }

    /// The row at the sorted position `k`. It is the caller's or a buffer's, so nobody writes it.
    fn row(&self, k: usize) -> HostSpan<u8> {
        let address = self.rows.address(self.order.get(k) as usize);
        // SAFETY: rows that are summed are never skipped, so this is a whole row, which outlives
        // the operation.
        unsafe { HostSpan::from_raw(address, self.row_bytes) }
    }

    /// Prefetches the row at the sorted position `k`, and the row of `bytes` that its sum is for.
    pub fn prefetch(&self, k: usize, target: u64, bytes: usize) {
        racy::prefetch(target, bytes.min(PREFETCH_BYTES));
        racy::prefetch(self.row(k).address(), self.row_bytes.min(PREFETCH_BYTES));
    }

    fn partial(&self, level: usize, block: usize) -> HostSpanMut<S> {
        let dim = self.sum.len();
        self.partials[level].slice(block * dim..(block + 1) * dim)
    }

    fn add_row(&mut self, k: usize) {
        let row = self.row(k);
        let factor = match self.factors.is_null() {
            true => None,
            false => Some(self.factors.get(self.order.get(k) as usize)),
        };
        if let Some(widen) = self.widen {
            row.read(|row| widen(row, cast_slice_mut(&mut self.widened)));
            add_times(&mut self.sum, &self.widened, factor);
        } else {
            row.read(|row| add_times(&mut self.sum, cast_slice(row), factor));
        }
    }

    fn add_partial(&mut self, level: usize, block: usize) {
        self.partial(level, block)
            .read(|partial| add(&mut self.sum, partial));
    }

    /// Writes the partial sum of one block.
    fn sum_block(&mut self, level: usize, block: usize) {
        self.sum.fill(S::default());
        for term in block * FAN_IN..(block + 1) * FAN_IN {
            if level == 0 {
                self.add_row(term);
            } else {
                self.add_partial(level - 1, term);
            }
        }
        self.partial(level, block)
            .write(|partial| partial.copy_from_slice(&self.sum));
    }

    /// Makes `sum` that of the rows at the sorted positions `run`.
    pub fn sum_run(&mut self, mut run: Range<usize>) {
        self.sum.fill(S::default());
        while !run.is_empty() {
            if let Some(level) = self.largest_block(&run) {
                self.add_partial(level, run.start / BLOCK_ROWS[level]);
                run.start += BLOCK_ROWS[level];
            } else {
                self.add_row(run.start);
                run.start += 1;
            }
        }
    }

    /// The level of the largest block with which `run` begins.
    #[inline]
    fn largest_block(&self, run: &Range<usize>) -> Option<usize> {
        if self.partials[0].is_null() {
            return None;
        }
        let fits = |rows: usize| run.start.is_multiple_of(rows) && run.len() >= rows;
        BLOCK_ROWS.into_iter().rposition(fits)
    }
}

/// Writes one level of partial sums.
struct SumBlocks {
    grouped: Grouped,
    level: usize,
}

#[repr(C)]
pub(super) struct SumBlocksArgs {
    terms: Terms,
    level: usize,
}
kernel_struct!(SumBlocksArgs: terms, level);

impl SumBlocks {
    fn block_count(&self) -> usize {
        self.grouped.sorted.labels.len() / BLOCK_ROWS[self.level]
    }

    fn sum<S: Scalar>(&self, blocks: Range<usize>) {
        let labels = self.grouped.sorted.labels.on_host();
        let rows = BLOCK_ROWS[self.level];
        let mut adder = Adder::<S>::new(&self.grouped);
        for block in blocks {
            let first_label = labels.get(block * rows);
            let last_label = labels.get((block + 1) * rows - 1);
            if first_label != NO_INDEX && first_label == last_label {
                adder.sum_block(self.level, block);
            }
        }
    }
}

impl Op for SumBlocks {
    fn on_cpu(&self) {
        let sum = self.grouped.sum;
        let grain = TASK_ELEMENTS / (FAN_IN * sum.dim);
        in_pieces(self.block_count(), grain, |blocks| {
            with_scalar!(sum.dtype, S => self.sum::<S>(blocks));
        });
    }

    fn on_gpu(&self, queue: &GpuQueue) -> Result<()> {
        let sum = self.grouped.sum;
        let variant = self.grouped.variant(sum.dtype, lanes_at(0, sum));
        let grid = Grid::threads(self.block_count() * (sum.dim / variant.lanes));
        let args = SumBlocksArgs {
            terms: self.grouped.terms(),
            level: self.level,
        };
        queue.launch(Module::Reduce(variant, false), "sum_blocks", grid, &args)
    }
}
