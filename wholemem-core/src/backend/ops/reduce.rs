//! Stores each key's sum, or adds it to a row.

use super::cast::{RowCast, Scalar, with_scalar};
use super::grouped::{Adder, TASK_ELEMENTS, Terms, add};
use super::rows::RowMap;
use super::{Grouped, Op, RowsMut, SKIP};
use crate::Result;
use crate::backend::cuda::{GpuQueue, Grid, Module, kernel_struct};
use crate::base::in_pieces;
use crate::memory::{HostSpanMut, Span, SpanMut};
use std::ops::Range;

/// Runs by which the CPU's prefetching leads.
pub(super) const AHEAD: usize = 4;

/// What becomes of a sum.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Formula {
    Store,
    Add,
}

pub(super) struct Reduce {
    pub grouped: Grouped,
    /// Where each run begins, and where the last one ends.
    pub starts: Span<u32>,
    /// One row for each run.
    pub to: RowsMut,
    pub formula: Formula,
}

#[repr(C)]
pub(super) struct ReduceArgs {
    terms: Terms,
    starts: Span<u32>,
    to: RowMap,
}
kernel_struct!(ReduceArgs: terms, starts, to);

impl Reduce {
    fn run_count(&self) -> usize {
        self.starts.len() - 1
    }

    /// Other threads may be using a target row, so it is updated in a private copy.
    fn apply<S: Scalar>(&self, runs: Range<usize>) {
        let starts = self.starts.on_host();
        let targets = self.to.shared().on_host();
        let format = self.to.format();
        let row_bytes = format.bytes();
        let sum_type = self.grouped.sum_format().dtype;
        let mut adder = Adder::<S>::new(&self.grouped);
        let mut load = RowCast::new(format.dtype, sum_type);
        let mut store = RowCast::new(sum_type, format.dtype);
        let mut row = vec![S::default(); format.dim];

        for run in runs.clone() {
            let address = targets.address(run);
            if address == SKIP {
                continue;
            }
            let later = (run + AHEAD).min(runs.end - 1);
            let later_address = targets.address(later);
            if later_address != SKIP {
                adder.prefetch(starts.get(later) as usize, later_address, row_bytes);
            }
            adder.sum_run(starts.get(run) as usize..starts.get(run + 1) as usize);

            // SAFETY: a whole row of a `RowsMut`, which outlives the operation.
            let target = unsafe { HostSpanMut::from_raw(address, row_bytes) };
            if self.formula == Formula::Store {
                store.run(Span::of(&adder.sum).bytes().on_host(), target);
                continue;
            }
            load.run(target.shared(), SpanMut::of(&mut row).bytes().on_host());
            add(&mut row, &adder.sum);
            store.run(Span::of(&row).bytes().on_host(), target);
        }
    }
}

impl Op for Reduce {
    fn on_cpu(&self) {
        let sum = self.grouped.sum_format();
        in_pieces(self.run_count(), TASK_ELEMENTS / sum.dim, |runs| {
            with_scalar!(sum.dtype, S => self.apply::<S>(runs));
        });
    }

    fn on_gpu(&self, queue: &GpuQueue) -> Result<()> {
        let to = self.to.shared();
        let variant = self.grouped.variant(to.format().dtype, to.lanes());
        let module = Module::Reduce(variant, self.formula == Formula::Add);
        let args = ReduceArgs {
            terms: self.grouped.terms(),
            starts: self.starts,
            to: to.map(),
        };
        let runs = self.run_count();
        let width = to.format().dim / variant.lanes;
        queue.launch(module, "reduce", Grid::threads(runs * width), &args)
    }
}
