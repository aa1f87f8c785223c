//! Running sums of counts.

use super::PerBatch;
use crate::Result;
use crate::backend::cuda::{GpuQueue, Grid, Module, kernel_struct};
use crate::backend::ops::Op;
use crate::memory::SpanMut;
use bytemuck::{Pod, Zeroable};

#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub(crate) struct Totals {
    pub sum: u64,
    pub greatest: u64,
}
kernel_struct!(Totals: sum, greatest);

/// Finds the totals of each batch's values.
#[repr(C)]
pub(crate) struct RunningSum {
    pub values: PerBatch<u64>,
    pub totals: SpanMut<Totals>,
    pub start: u64,
    /// Whether each value becomes `start`, plus itself and those before it.
    pub in_place: u64,
}
kernel_struct!(RunningSum: values, totals, start, in_place);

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
        let grid = Grid::blocks(1).for_each_of(self.totals.len());
        queue.launch(Module::Sample, "running_sum", grid, self)
    }
}
