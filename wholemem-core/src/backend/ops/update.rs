//! The rules by which a gradient updates a row, and the CPU's code for them.

use super::racy;
use crate::backend::cuda::kernel_struct;
use crate::base::{DType, RowFormat, mix};
use crate::memory::HostSpanMut;
use bytemuck::{Pod, Zeroable, cast_slice, cast_slice_mut};
use half::{bf16, f16};

/// What is done with a row's gradient.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Rule {
    Sgd,
    /// Its states are the means, the squares, and both betas to the power of the row's steps.
    Adam,
    /// Its state is the squares, as RMSProp's is.
    Adagrad,
    RmsProp,
    /// Its state is one number for each row.
    RowwiseAdagrad,
    /// Changes nothing, and gives the sum of the gradient's squares.
    Measure,
}

/// A step takes the gradient g = sum × scale + decay × w, and sets
/// w = w × (1 − lr × decoupled_decay) − lr × f(g).
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub(crate) struct Constants {
    pub lr: f32,
    pub scale: f32,
    pub decay: f32,
    pub decoupled_decay: f32,
    pub beta1: f32,
    pub beta2: f32,
    pub eps: f32,
    /// Whether 16-bit weights are rounded at random.
    pub stochastic: u32,
}
kernel_struct!(Constants: lr, scale, decay, decoupled_decay, beta1, beta2, eps, stochastic);

/// What changes from one step to the next.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub(crate) struct Schedule {
    pub constants: Constants,
    /// The steps so far, with the present one. It seeds the rounding.
    pub steps: u64,
}
kernel_struct!(Schedule: constants, steps);

/// Where one row and its states lie, and how they are stepped.
pub(super) struct Row {
    /// The addresses of the array of weights, and of those of the states.
    pub arrays: [u64; 4],
    /// Its place in each of them.
    pub index: u64,
    pub key_in_table: u64,
    pub schedule: Schedule,
}

impl Row {
    /// Its part of an array that has `bytes` for each row.
    pub fn in_array(&self, array: usize, bytes: usize) -> HostSpanMut<u8> {
        let address = self.arrays[array] + self.index * bytes as u64;
        // SAFETY: the arrays that a rule uses have a row at `index`, and outlive the operation.
        unsafe { HostSpanMut::from_raw(address, bytes) }
    }
}

/// A private copy of one row of a state. States are tables, which other threads may be using.
struct StateRow {
    array: usize,
    values: Vec<f32>,
}

impl StateRow {
    fn in_table(&self, row: &Row) -> HostSpanMut<u8> {
        row.in_array(self.array, size_of_val(self.values.as_slice()))
    }

    fn load(&mut self, row: &Row) {
        let from = self.in_table(row).shared();
        racy::load(from, cast_slice_mut(&mut self.values));
    }

    fn store(&self, row: &Row) {
        racy::store(cast_slice(&self.values), self.in_table(row));
    }
}

/// Takes the optimizer steps of one CPU task.
pub(super) struct Stepper {
    rule: Rule,
    dtype: DType,
    states: Vec<StateRow>,
}

impl Stepper {
    /// For tables whose rows have this format.
    pub fn new(rule: Rule, format: RowFormat) -> Self {
        let lens = match rule {
            Rule::Sgd | Rule::Measure => vec![],
            Rule::Adagrad | Rule::RmsProp => vec![format.dim],
            Rule::RowwiseAdagrad => vec![1],
            Rule::Adam => vec![format.dim, format.dim, 2],
        };
        let state = |(array, len)| StateRow {
            array,
            values: vec![0.0; len],
        };
        Self {
            rule,
            dtype: format.dtype,
            states: (1..).zip(lens).map(state).collect(),
        }
    }

    /// Updates the `weights` and the states of `row`. It overwrites the `gradients`.
    pub fn step(&mut self, row: &Row, weights: &mut [f32], gradients: &mut [f32]) {
        let c = row.schedule.constants;
        for (g, w) in gradients.iter_mut().zip(&*weights) {
            *g = *g * c.scale + c.decay * w;
        }
        for state in &mut self.states {
            state.load(row);
        }
        self.turn_into_directions(c, gradients);
        for state in &self.states {
            state.store(row);
        }
        let shrink = 1.0 - c.lr * c.decoupled_decay;
        for (w, direction) in weights.iter_mut().zip(&*gradients) {
            *w = *w * shrink - c.lr * direction;
        }
        if c.stochastic != 0 && self.dtype.size() == 2 {
            let seed = mix(row.schedule.steps);
            let first_element = row.key_in_table * weights.len() as u64;
            for (element, w) in (first_element..).zip(weights) {
                *w = round_randomly(*w, self.dtype, mix(seed.wrapping_add(element)));
            }
        }
    }

    fn turn_into_directions(&mut self, c: Constants, gradients: &mut [f32]) {
        match (self.rule, &mut self.states[..]) {
            (Rule::Adam, [means, squares, powers]) => {
                let powers = &mut powers.values;
                apply_adam(c, &mut means.values, &mut squares.values, powers, gradients);
            }
            (Rule::RowwiseAdagrad, [sum]) => {
                let sum = &mut sum.values[0];
                *sum += sum_of_squares(gradients) / gradients.len() as f32;
                let root = sum.sqrt() + c.eps;
                gradients.iter_mut().for_each(|g| *g /= root);
            }
            (rule, [squares]) => divide_by_root(rule, c, &mut squares.values, gradients),
            _ => {}
        }
    }
}

pub(super) fn sum_of_squares(values: &[f32]) -> f32 {
    values.iter().map(|value| value * value).sum()
}

/// Turns gradients into the directions of Adagrad or RMSProp.
fn divide_by_root(rule: Rule, c: Constants, squares: &mut [f32], gradients: &mut [f32]) {
    let is_adagrad = rule == Rule::Adagrad;
    let old_share = if is_adagrad { 1.0 } else { c.beta2 };
    let new_share = if is_adagrad { 1.0 } else { 1.0 - c.beta2 };
    for (g, square) in gradients.iter_mut().zip(squares) {
        *square = old_share * *square + new_share * *g * *g;
        *g /= square.sqrt() + c.eps;
    }
}

/// Turns gradients into the directions of Adam.
fn apply_adam(
    c: Constants,
    means: &mut [f32],
    squares: &mut [f32],
    powers: &mut [f32],
    gradients: &mut [f32],
) {
    powers[0] *= c.beta1;
    powers[1] *= c.beta2;
    let correction1 = 1.0 - powers[0];
    let correction2 = 1.0 - powers[1];
    for ((g, m), v) in gradients.iter_mut().zip(means).zip(squares) {
        *m = c.beta1 * *m + (1.0 - c.beta1) * *g;
        *v = c.beta2 * *v + (1.0 - c.beta2) * *g * *g;
        *g = *m / correction1 / ((*v / correction2).sqrt() + c.eps);
    }
}

/// One of the two 16-bit neighbours of `x`, chosen so that the mean is `x`.
fn round_randomly(x: f32, dtype: DType, random: u64) -> f32 {
    let value_of = |bits: u16| match dtype {
        DType::F16 => f16::from_bits(bits).to_f32(),
        _ => bf16::from_bits(bits).to_f32(),
    };
    let near_bits = match dtype {
        DType::F16 => f16::from_f32(x).to_bits(),
        _ => bf16::from_f32(x).to_bits(),
    };
    let near = value_of(near_bits);
    let gap = x.abs() - near.abs();
    let far = value_of(near_bits.wrapping_add_signed(if gap > 0.0 { 1 } else { -1 }));
    let uniform = (random >> 40) as f32 / (1 << 24) as f32;
    // The comparison is false for an exact, infinite or NaN value.
    if uniform < gap / (far.abs() - near.abs()) {
        far
    } else {
        near
    }
}
