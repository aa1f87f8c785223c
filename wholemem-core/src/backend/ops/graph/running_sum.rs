//! Running sums of counts.

use super::{MAX_STRETCHES, MIN_STRETCH, PerBatch};
use crate::Result;
use crate::backend::Queue;
use crate::backend::cuda::{GpuQueue, Grid, Module, kernel_struct};
use crate::backend::ops::Op;
use crate::memory::{Carver, Span, SpanMut};
use bytemuck::{Pod, Zeroable};

#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub(crate) struct Totals {
    pub sum: u64,
    pub greatest: u64,
}
kernel_struct!(Totals: sum, greatest);

#[repr(C)]
#[derive(Clone, Copy)]
pub(crate) struct RunningSum {
    values: PerBatch<u64>,
    of_stretches: PerBatch<Totals>,
    totals: SpanMut<Totals>,
    start: u64,
    in_place: u64,
}
kernel_struct!(RunningSum: values, of_stretches, totals, start, in_place);

impl RunningSum {
    /// Takes the memory to sum the `values` of `batches`.
    pub fn carve(carver: &mut Carver, values: PerBatch<u64>, batches: usize) -> Self {
        let stretches = values.len.div_ceil(MIN_STRETCH).clamp(1, MAX_STRETCHES);
        Self {
            values,
            of_stretches: PerBatch::carve(carver, batches, stretches),
            totals: carver.take(batches),
            start: 0,
            in_place: 0,
        }
    }

    /// Gives the totals of each batch. With a `start`, each value becomes that, plus itself and the
    /// values before it.
    pub fn run(self, queue: &Queue, start: Option<u64>) -> Result<Span<Totals>> {
        queue.run(&Self {
            start: start.unwrap_or(0),
            in_place: start.is_some().into(),
            ..self
        })?;
        Ok(self.totals.shared())
    }
}

impl Op for RunningSum {
    fn on_cpu(&self) {
        for batch in 0..self.totals.len() {
            let mut totals = Totals::default();
            self.values.of(batch).on_host().write(|values| {
                for value in values {
                    totals.sum += *value;
                    totals.greatest = totals.greatest.max(*value);
                    if self.in_place != 0 {
                        *value = self.start + totals.sum;
                    }
                }
            });
            self.totals.on_host().set(batch, totals);
        }
    }

    fn on_gpu(&self, queue: &GpuQueue) -> Result<()> {
        let grid = Grid::blocks(self.of_stretches.len).for_each_of(self.totals.len());
        queue.launch(Module::Sample, "total_stretches", grid, self)?;
        queue.launch(Module::Sample, "sum_stretches", grid, self)
    }
}
