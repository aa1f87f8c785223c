//! Sums the rows that share a key, and stores the sum, adds it to a row or takes an optimizer step.
//!
//! The order of additions depends on the batch alone, so the same input gives the same bits. A hot key's
//! run is first summed in aligned blocks of 32, and those in blocks of 32 again, all in parallel.

use super::cast::{Converter, Scalar, converter, with_scalar};
use super::{NO_INDEX, Op, Rows, SKIP, Sorted, Typed, host_copy, in_pieces, mix};
use crate::backend::Queue;
use crate::backend::cuda::{GpuQueue, Grid, Module};
use crate::memory::{Carver, Span};
use crate::{DType, Result};
use bytemuck::{cast_slice, cast_slice_mut};
use half::{bf16, f16};
use std::ops::Range;

const FAN_IN: usize = 32;
/// Elements that one CPU task handles.
const TASK_ELEMENTS: usize = 1 << 16;
/// Runs by which the CPU's prefetching leads.
const AHEAD: usize = 4;

/// What becomes of a sum.
#[repr(u64)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) enum Formula {
    #[default]
    Store,
    Add,
    Sgd,
    Adam,
    Adagrad,
    RmsProp,
}

/// A formula and its constants. With g = sum × scale + decay × w, a step is w = w × shrink − lr × f(g).
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Update {
    pub formula: Formula,
    /// For each f32 state, the address that key 0 would have.
    pub states: [u64; 3],
    pub seed: u64,
    pub lr: f32,
    pub scale: f32,
    pub decay: f32,
    pub shrink: f32,
    pub beta1: f32,
    pub beta2: f32,
    pub eps: f32,
    pub stochastic: u32,
}

#[repr(C)]
#[derive(Clone, Copy)]
struct Input {
    rows: Rows,
    labels: Span<u32>,
    order: Span<u32>,
    /// The sums of blocks of 32 and of 1,024, where a block lies within one run.
    partials: [u64; 2],
    dim: usize,
}

/// Rows that are ready to be summed by key.
#[derive(Clone, Copy)]
pub(crate) struct Grouped {
    input: Input,
    starts: Span<u32>,
    from: Typed,
    sum: DType,
}

impl Grouped {
    /// Room for the partial sums of `len` rows.
    pub fn carve_partials(carver: &mut Carver, len: usize, sum_bytes: usize) -> [Span<u8>; 2] {
        [len / FAN_IN, len / (FAN_IN * FAN_IN)]
            .map(|blocks| carver.take((blocks * sum_bytes).max(1)))
    }

    /// `partials` may be absent where runs are short.
    pub fn new(
        queue: &Queue,
        from: Typed,
        sorted: Sorted,
        dim: usize,
        sum: DType,
        partials: [Span<u8>; 2],
    ) -> Result<Self> {
        let (
            Sorted {
                labels,
                order,
                starts,
            },
            partials,
        ) = (sorted, partials.map(Span::address));
        let grouped = Self {
            input: Input {
                rows: from.rows,
                labels,
                order,
                partials,
                dim,
            },
            starts,
            from,
            sum,
        };
        if partials[0] != 0 {
            (0..2).try_for_each(|level| queue.run(&SumBlocks { grouped, level }))?;
        }
        Ok(grouped)
    }

    /// Applies the sums of `runs` to the first rows of `to`. An optimizer needs those by key.
    pub fn reduce(
        &self,
        queue: &Queue,
        runs: Range<usize>,
        to: Typed,
        update: Update,
    ) -> Result<()> {
        let grouped = Self {
            starts: self.starts.slice(runs.start..runs.end + 1),
            ..*self
        };
        queue.run(&Reduce {
            grouped,
            to,
            update,
        })
    }

    fn module(&self, to: Typed, formula: Formula) -> (Module, usize) {
        let lanes = self.from.lanes().min(to.lanes()).min(16 / self.sum.size());
        (
            Module::Reduce {
                from: self.from.dtype,
                sum: self.sum,
                to: to.dtype,
                lanes,
                formula,
            },
            self.input.dim / lanes,
        )
    }

    fn row(&self, address: u64, dtype: DType) -> Span<u8> {
        // SAFETY: only given the addresses of whole rows of this type, which outlive the operation.
        unsafe { Span::from_raw(address, self.input.dim * dtype.size()) }
    }

    fn source(&self, k: usize) -> Span<u8> {
        self.row(
            self.input.rows.address(self.input.order.get(k) as usize),
            self.from.dtype,
        )
    }

    fn partial(&self, level: usize, block: usize) -> Span<u8> {
        self.row(
            self.input.partials[level] + (block * self.input.dim * self.sum.size()) as u64,
            self.sum,
        )
    }
}

/// A CPU task's running sum, and a row of the same type to convert into.
struct Adder<S> {
    sum: Vec<S>,
    spare: Vec<S>,
    widen: Option<Converter>,
}

impl<S: Scalar> Adder<S> {
    fn new(grouped: &Grouped) -> Self {
        let (row, from) = (vec![S::default(); grouped.input.dim], grouped.from.dtype);
        Self {
            sum: row.clone(),
            spare: row,
            widen: (from != grouped.sum).then(|| converter(from, grouped.sum)),
        }
    }

    fn add(sum: &mut [S], term: &[S]) {
        sum.iter_mut()
            .zip(term)
            .for_each(|(sum, &term)| *sum = sum.plus(term));
    }

    fn add_partial(&mut self, partial: Span<u8>) {
        partial.read(|term| Self::add(&mut self.sum, cast_slice(term)));
    }

    fn add_source(&mut self, row: Span<u8>) {
        let Some(widen) = self.widen else {
            return self.add_partial(row);
        };
        row.read(|term| widen(term, cast_slice_mut(&mut self.spare)));
        Self::add(&mut self.sum, &self.spare);
    }
}

struct SumBlocks {
    grouped: Grouped,
    level: usize,
}

impl SumBlocks {
    fn span(&self) -> usize {
        FAN_IN.pow(self.level as u32 + 1)
    }

    fn sum<S: Scalar>(&self, blocks: Range<usize>) {
        let (grouped, labels, mut adder) = (
            &self.grouped,
            self.grouped.input.labels,
            Adder::<S>::new(&self.grouped),
        );
        for block in blocks {
            let label = labels.get(block * self.span());
            if label == NO_INDEX || label != labels.get((block + 1) * self.span() - 1) {
                continue;
            }
            adder.sum.fill(S::default());
            for k in block * FAN_IN..(block + 1) * FAN_IN {
                if self.level == 0 {
                    adder.add_source(grouped.source(k))
                } else {
                    adder.add_partial(grouped.partial(0, k))
                }
            }
            grouped
                .partial(self.level, block)
                .write(|row| row.copy_from_slice(cast_slice(&adder.sum)));
        }
    }
}

impl Op for SumBlocks {
    fn on_cpu(&self) {
        let Input { labels, dim, .. } = self.grouped.input;
        let grain = TASK_ELEMENTS / (FAN_IN * dim);
        in_pieces(
            labels.len() / self.span(),
            grain,
            |blocks| with_scalar!(self.grouped.sum, S => self.sum::<S>(blocks)),
        );
    }

    fn on_gpu(&self, queue: &GpuQueue) -> Result<()> {
        #[repr(C)]
        struct Launch(Input, usize);
        let Grouped { input, sum, .. } = self.grouped;
        let (module, width) = self.grouped.module(
            Rows::dense(Span::default(), input.dim * sum.size()).of(sum),
            Formula::Store,
        );
        queue.launch(
            module,
            "sum_blocks",
            Grid::threads(input.labels.len() / self.span() * width),
            &Launch(input, self.level),
        )
    }
}

struct Reduce {
    grouped: Grouped,
    to: Typed,
    update: Update,
}

impl Reduce {
    fn sum_run<S: Scalar>(&self, run: usize, adder: &mut Adder<S>) {
        let grouped = &self.grouped;
        let (mut k, end) = (
            grouped.starts.get(run) as usize,
            grouped.starts.get(run + 1) as usize,
        );
        adder.sum.fill(S::default());
        while k < end {
            let whole = |&(_, span): &(usize, usize)| {
                grouped.input.partials[0] != 0 && k % span == 0 && end - k >= span
            };
            if let Some((level, span)) = [(1, FAN_IN * FAN_IN), (0, FAN_IN)].into_iter().find(whole)
            {
                adder.add_partial(grouped.partial(level, k / span));
                k += span;
            } else {
                adder.add_source(grouped.source(k));
                k += 1;
            }
        }
    }

    fn apply<S: Scalar>(&self, runs: Range<usize>) {
        let (grouped, to, formula) = (&self.grouped, self.to, self.update.formula);
        let (mut adder, load, store) = (
            Adder::<S>::new(grouped),
            converter(to.dtype, grouped.sum),
            converter(grouped.sum, to.dtype),
        );
        for run in runs.clone() {
            let (address, soon) = (to.rows.address(run), (run + AHEAD).min(runs.end - 1));
            if address == SKIP {
                continue;
            }
            if to.rows.address(soon) != SKIP {
                for row in [
                    grouped.row(to.rows.address(soon), to.dtype),
                    grouped.source(grouped.starts.get(soon) as usize),
                ] {
                    host_copy::prefetch(row.address(), row.len().min(512));
                }
            }
            self.sum_run(run, &mut adder);
            let (target, Adder { sum, spare, .. }) = (grouped.row(address, to.dtype), &mut adder);
            if formula != Formula::Store {
                target.read(|row| load(row, cast_slice_mut(spare)));
            }
            match formula {
                Formula::Store => spare.copy_from_slice(sum),
                Formula::Add => Adder::add(spare, sum),
                _ => self.step(
                    to.rows.list.get(run),
                    cast_slice_mut(spare),
                    cast_slice_mut(sum),
                ),
            }
            target.write(|row| store(cast_slice(spare), row));
        }
    }

    fn step(&self, key: u64, weights: &mut [f32], steps: &mut [f32]) {
        let Update {
            formula,
            states,
            seed,
            lr,
            scale,
            decay,
            shrink,
            beta1,
            beta2,
            eps,
            stochastic,
        } = self.update;
        let dim = weights.len();
        // SAFETY: the formula's states hold a row for every key of this shard.
        let state = |i: usize, len: usize| unsafe {
            Span::<f32>::from_raw(states[i].wrapping_add(key * 4 * len as u64), len)
        };
        steps
            .iter_mut()
            .zip(&*weights)
            .for_each(|(g, w)| *g = *g * scale + decay * w);
        if formula == Formula::Adam {
            let powers = state(2, 2);
            let [power1, power2] = [powers.get(0) * beta1, powers.get(1) * beta2];
            powers.write(|powers| powers.copy_from_slice(&[power1, power2]));
            state(0, dim).write(|m| {
                state(1, dim).write(|v| {
                    for ((g, m), v) in steps.iter_mut().zip(m).zip(v) {
                        *m = beta1 * *m + (1.0 - beta1) * *g;
                        *v = beta2 * *v + (1.0 - beta2) * *g * *g;
                        *g = *m / (1.0 - power1) / ((*v / (1.0 - power2)).sqrt() + eps);
                    }
                })
            });
        } else if formula != Formula::Sgd {
            let (keep, take) = if formula == Formula::Adagrad {
                (1.0, 1.0)
            } else {
                (beta2, 1.0 - beta2)
            };
            state(0, dim).write(|squares| {
                for (g, s) in steps.iter_mut().zip(squares) {
                    *s = keep * *s + take * *g * *g;
                    *g /= s.sqrt() + eps;
                }
            });
        }
        weights
            .iter_mut()
            .zip(&*steps)
            .for_each(|(w, step)| *w = *w * shrink - lr * step);
        if stochastic != 0 && self.to.dtype.size() == 2 {
            for (element, w) in (key * dim as u64..).zip(weights) {
                *w = round_randomly(*w, self.to.dtype, mix(seed.wrapping_add(element)));
            }
        }
    }
}

/// One of the two 16-bit neighbours of `x`, chosen so that the mean is `x`.
fn round_randomly(x: f32, dtype: DType, random: u64) -> f32 {
    let value = |bits: u16| {
        if dtype == DType::F16 {
            f16::from_bits(bits).to_f32()
        } else {
            bf16::from_bits(bits).to_f32()
        }
    };
    let bits = if dtype == DType::F16 {
        f16::from_f32(x).to_bits()
    } else {
        bf16::from_f32(x).to_bits()
    };
    let (near, gap) = (value(bits), x.abs() - value(bits).abs());
    let far = value(bits.wrapping_add_signed(if gap > 0.0 { 1 } else { -1 }));
    // The comparison is false for an exact, infinite or NaN value.
    if ((random >> 40) as f32 / (1 << 24) as f32) < gap / (far.abs() - near.abs()) {
        far
    } else {
        near
    }
}

impl Op for Reduce {
    fn on_cpu(&self) {
        let (runs, grain) = (
            self.grouped.starts.len() - 1,
            TASK_ELEMENTS / self.grouped.input.dim,
        );
        in_pieces(
            runs,
            grain,
            |runs| with_scalar!(self.grouped.sum, S => self.apply::<S>(runs)),
        );
    }

    fn on_gpu(&self, queue: &GpuQueue) -> Result<()> {
        #[repr(C)]
        struct Launch(Input, Span<u32>, Rows, Update);
        let (Grouped { input, starts, .. }, runs) = (self.grouped, self.grouped.starts.len() - 1);
        let (module, width) = self.grouped.module(self.to, self.update.formula);
        let launch = Launch(input, starts, self.to.rows, self.update);
        if self.update.formula == Formula::Adam {
            queue.launch(module, "advance_powers", Grid::threads(runs), &launch)?;
        }
        queue.launch(module, "reduce", Grid::threads(runs * width), &launch)
    }
}
