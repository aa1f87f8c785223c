//! An optimizer's step with each key's sum, on the rows of one table or of several.

use super::cast::RowCast;
use super::grouped::{Adder, TASK_ELEMENTS, Terms};
use super::reduce::AHEAD;
use super::rows::lanes_at;
use super::update::{Row, Stepper, sum_of_squares};
use super::{Few, Grouped, NO_INDEX, NO_KEY, Op, Rule, Schedule};
use crate::Result;
use crate::backend::cuda::{GpuQueue, Grid, Module, ReduceVariant, kernel_struct};
use crate::base::{DType, RowFormat, in_pieces};
use crate::memory::{Span, SpanMut};
use bytemuck::{Pod, Zeroable};
use std::ops::Range;

/// The host does not know how many keys are distinct, and blocks for all of them would mostly find
/// none. These take the runs in turn.
const MAX_BLOCKS: usize = 4096;

/// One table's shard on this rank, with its states.
#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub(crate) struct Target {
    /// The key of the shard's first row, among the keys of the step and in its own table.
    pub first: u64,
    pub first_in_table: u64,
    /// The addresses of the shard, and of those of the states.
    pub arrays: [u64; 4],
    /// The same for their slots in a write-back cache.
    pub cached: [u64; 4],
    /// Each row's slot, or `NO_INDEX`. Absent without such a cache.
    pub slot_of: Span<u32>,
    pub schedule: Schedule,
    /// If present, a GPU counts the step here, and follows this schedule.
    pub on_device: SpanMut<Schedule>,
    /// If present, a GPU takes the learning rate from here.
    pub lr: Span<f32>,
}
kernel_struct!(Target: first, first_in_table, arrays, cached, slot_of, schedule, on_device, lr);

impl Target {
    fn row(&self, key: u64) -> Row {
        let index = key - self.first;
        let slot = match self.slot_of.is_null() {
            true => NO_INDEX,
            false => self.slot_of.on_host().get(index as usize),
        };
        let is_cached = slot != NO_INDEX;
        Row {
            arrays: if is_cached { self.cached } else { self.arrays },
            index: if is_cached { slot.into() } else { index },
            key_in_table: self.first_in_table + index,
            schedule: self.schedule,
        }
    }
}

#[derive(Clone, Copy)]
pub(crate) struct StepRows {
    pub rule: Rule,
    /// That of every target.
    pub format: RowFormat,
    pub gradients: Grouped,
    /// The key of each run, and then `NO_KEY`.
    pub keys: Span<u64>,
    /// In the order of their keys.
    pub targets: Few<Target>,
    /// Whether any target lies in host memory, which is quickest with every row in flight at once.
    pub any_on_host: bool,
    /// Whether any target has its schedule on the device.
    pub counts_on_device: bool,
    /// If present and not `NO_INDEX`, nothing changes. Only a GPU has one.
    pub guard: Span<u32>,
    /// What [`Rule::Measure`] gives for each run.
    pub squares: SpanMut<f32>,
}

#[repr(C)]
pub(super) struct StepArgs {
    terms: Terms,
    starts: Span<u32>,
    keys: Span<u64>,
    guard: Span<u32>,
    targets: Few<Target>,
    squares: SpanMut<f32>,
}
kernel_struct!(StepArgs: terms, starts, keys, guard, targets, squares);

impl StepRows {
    /// Other threads may be using a row, so it is updated in a private copy.
    fn apply(&self, targets: &[Target], runs: Range<usize>) {
        let starts = self.gradients.starts().on_host();
        let keys = self.keys.on_host();
        let row_bytes = self.format.bytes();
        let mut adder = Adder::<f32>::new(&self.gradients);
        let mut stepper = Stepper::new(self.rule, self.format);
        let mut load = RowCast::new(self.format.dtype, DType::F32);
        let mut store = RowCast::new(DType::F32, self.format.dtype);
        let mut weights = vec![0.0; self.format.dim];
        let row_of = |run| {
            let key = keys.get(run);
            targets[targets.partition_point(|target| target.first <= key) - 1].row(key)
        };

        for run in runs.clone() {
            let later = (run + AHEAD).min(runs.end - 1);
            let later_weights = row_of(later).in_array(0, row_bytes).address();
            adder.prefetch(starts.get(later) as usize, later_weights, row_bytes);
            adder.sum_run(starts.get(run) as usize..starts.get(run + 1) as usize);

            let row = row_of(run);
            if self.rule == Rule::Measure {
                let scale = row.schedule.constants.scale;
                adder.sum.iter_mut().for_each(|g| *g *= scale);
                self.squares.on_host().set(run, sum_of_squares(&adder.sum));
                continue;
            }
            let stored = row.in_array(0, row_bytes);
            load.run(stored.shared(), SpanMut::of(&mut weights).bytes().on_host());
            stepper.step(&row, &mut weights, &mut adder.sum);
            store.run(Span::of(&weights).bytes().on_host(), stored);
        }
    }
}

impl Op for StepRows {
    fn on_cpu(&self) {
        let targets = self.targets.on_host();
        let runs = self.keys.on_host().partition_point(|key| key != NO_KEY);
        in_pieces(runs, TASK_ELEMENTS / self.format.dim, |runs| {
            self.apply(&targets, runs);
        });
    }

    fn on_gpu(&self, queue: &GpuQueue) -> Result<()> {
        let lanes = lanes_at(0, self.format);
        let variant = self.gradients.variant(self.format.dtype, lanes);
        let module = Module::Step(variant, self.rule);
        let args = StepArgs {
            terms: self.gradients.terms(),
            starts: self.gradients.starts(),
            keys: self.keys,
            guard: self.guard,
            targets: self.targets,
            squares: self.squares,
        };
        if self.counts_on_device {
            let grid = Grid::threads(self.targets.len());
            queue.launch(module, "count_steps", grid, &args)?;
        }
        if self.rule == Rule::Adam {
            let grid = Grid::threads(self.keys.len());
            queue.launch(module, "advance_powers", grid, &args)?;
        }
        let runs = self.keys.len();
        let (kernel, mut grid) = match self.rule {
            Rule::RowwiseAdagrad | Rule::Measure => ("step_rows", Grid::warps(runs)),
            _ => (
                "step_columns",
                Grid::threads(runs * (self.format.dim / variant.lanes)),
            ),
        };
        if !self.any_on_host {
            let one_row = Grid::threads(self.format.dim);
            grid.blocks = grid.blocks.min(MAX_BLOCKS.max(one_row.blocks));
        }
        queue.launch(module, kernel, grid, &args)
    }
}

/// Adds `values` to `total`, in a fixed order.
#[repr(C)]
pub(crate) struct AddUp {
    pub values: Span<f32>,
    pub total: SpanMut<f64>,
}
kernel_struct!(AddUp: values, total);

impl Op for AddUp {
    fn on_cpu(&self) {
        let sum = |values: &[f32]| values.iter().copied().map(f64::from).sum::<f64>();
        let total = self.total.on_host();
        total.set(0, total.get(0) + self.values.on_host().read(sum));
    }

    fn on_gpu(&self, queue: &GpuQueue) -> Result<()> {
        let variant = ReduceVariant {
            from: DType::F32,
            sum: DType::F32,
            to: DType::F32,
            lanes: 4,
        };
        let module = Module::Step(variant, Rule::Measure);
        queue.launch(module, "add_up", Grid::blocks(1), self)
    }
}
