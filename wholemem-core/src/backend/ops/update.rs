//! The formulas by which a sum updates a row, and the CPU's optimizer steps.

use super::racy;
use crate::backend::cuda::kernel_struct;
use crate::base::{DType, RowFormat, mix};
use crate::memory::HostSpanMut;
use bytemuck::{cast_slice, cast_slice_mut};
use half::{bf16, f16};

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

/// A formula and its constants. A step takes the gradient g = sum × scale + decay × w, and sets
/// w = w × shrink − lr × f(g).
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Update {
    pub formula: Formula,
    /// For each f32 state, the address that key 0 would have. Adam has its means, its squares and
    /// two powers of beta a row. Adagrad and RMSProp have their squares.
    pub states: [u64; 3],
    pub seed: u64,
    pub lr: f32,
    pub scale: f32,
    pub decay: f32,
    pub shrink: f32,
    pub beta1: f32,
    pub beta2: f32,
    pub eps: f32,
    /// Whether 16-bit weights are rounded at random.
    pub stochastic: u32,
}
kernel_struct!(
    Update: formula, states, seed, lr, scale, decay, shrink, beta1, beta2, eps, stochastic
);

/// A private copy of one row of a state. States are tables, which other threads may be using.
struct StateRow {
    /// The address that key 0 would have.
    base: u64,
    values: Vec<f32>,
}

impl StateRow {
    fn new(base: u64, len: usize) -> Self {
        Self {
            base,
            values: vec![0.0; len],
        }
    }

    fn in_table(&self, key: u64) -> HostSpanMut<u8> {
        let bytes = size_of_val(self.values.as_slice());
        let address = self.base.wrapping_add(key * bytes as u64);
        // SAFETY: the formula's states hold a row for every key of this shard.
        unsafe { HostSpanMut::from_raw(address, bytes) }
    }

    fn load(&mut self, key: u64) -> &mut [f32] {
        racy::load(
            self.in_table(key).shared(),
            cast_slice_mut(&mut self.values),
        );
        &mut self.values
    }

    fn store(&self, key: u64) {
        racy::store(cast_slice(&self.values), self.in_table(key));
    }
}

/// The states that a formula keeps.
enum States {
    None,
    Squares(StateRow),
    Adam(AdamStates),
}

struct AdamStates {
    means: StateRow,
    squares: StateRow,
    /// beta1 and beta2, each to the power of the steps that the row has taken.
    powers: StateRow,
}

/// Takes the optimizer steps of one CPU task.
pub(super) struct Stepper {
    update: Update,
    dtype: DType,
    states: States,
}

impl Stepper {
    /// For a table whose rows have this format.
    pub fn new(update: Update, format: RowFormat) -> Self {
        let states = match update.formula {
            Formula::Store | Formula::Add | Formula::Sgd => States::None,
            Formula::Adagrad | Formula::RmsProp => {
                States::Squares(StateRow::new(update.states[0], format.dim))
            }
            Formula::Adam => States::Adam(AdamStates {
                means: StateRow::new(update.states[0], format.dim),
                squares: StateRow::new(update.states[1], format.dim),
                powers: StateRow::new(update.states[2], 2),
            }),
        };
        Self {
            update,
            dtype: format.dtype,
            states,
        }
    }

    /// Updates the `weights` and the states of the row `key`. It overwrites the `gradients`.
    pub fn step(&mut self, key: u64, weights: &mut [f32], gradients: &mut [f32]) {
        let update = self.update;
        for (g, w) in gradients.iter_mut().zip(&*weights) {
            *g = *g * update.scale + update.decay * w;
        }
        match &mut self.states {
            States::None => {}
            States::Squares(squares) => divide_by_root(update, squares, key, gradients),
            States::Adam(states) => apply_adam(update, states, key, gradients),
        }
        for (w, step) in weights.iter_mut().zip(&*gradients) {
            *w = *w * update.shrink - update.lr * step;
        }
        if update.stochastic != 0 && self.dtype.size() == 2 {
            let first_element = key * weights.len() as u64;
            for (element, w) in (first_element..).zip(weights) {
                *w = round_randomly(*w, self.dtype, mix(update.seed.wrapping_add(element)));
            }
        }
    }
}

/// Turns gradients into the steps of Adagrad or RMSProp.
fn divide_by_root(update: Update, squares: &mut StateRow, key: u64, gradients: &mut [f32]) {
    let is_adagrad = update.formula == Formula::Adagrad;
    let old_share = if is_adagrad { 1.0 } else { update.beta2 };
    let new_share = if is_adagrad { 1.0 } else { 1.0 - update.beta2 };
    for (g, square) in gradients.iter_mut().zip(squares.load(key)) {
        *square = old_share * *square + new_share * *g * *g;
        *g /= square.sqrt() + update.eps;
    }
    squares.store(key);
}

/// Turns gradients into the steps of Adam.
fn apply_adam(update: Update, states: &mut AdamStates, key: u64, gradients: &mut [f32]) {
    let Update {
        beta1, beta2, eps, ..
    } = update;
    let powers = states.powers.load(key);
    powers[0] *= beta1;
    powers[1] *= beta2;
    let correction1 = 1.0 - powers[0];
    let correction2 = 1.0 - powers[1];
    let means = states.means.load(key);
    let squares = states.squares.load(key);
    for ((g, m), v) in gradients.iter_mut().zip(means).zip(squares) {
        *m = beta1 * *m + (1.0 - beta1) * *g;
        *v = beta2 * *v + (1.0 - beta2) * *g * *g;
        *g = *m / correction1 / ((*v / correction2).sqrt() + eps);
    }
    states.powers.store(key);
    states.means.store(key);
    states.squares.store(key);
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
