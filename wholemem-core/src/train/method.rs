//! The rules of the optimizers, and their hyperparameters.

use crate::Result;
use crate::backend::ops::{Constants, Rule};
use crate::base::named;
use serde::{Deserialize, Serialize};
use wholemem_comm::ensure;

/// The rule of an [`Optimizer`](super::Optimizer). Below, g is the summed gradient plus
/// `weight_decay` × w.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Method {
    /// w −= lr g.
    Sgd,
    /// Adam, with each row's own bias correction. Its states are `m`, `v` and `beta12t`.
    Adam,
    /// As Adam, but w is first scaled by 1 − lr × `weight_decay`, and g has no decay term.
    AdamW,
    /// s += g²; w −= lr g / (√s + eps). Its state is `state_sum`.
    Adagrad,
    /// v = alpha v + (1 − alpha) g²; w −= lr g / (√v + eps). Its state is `v`.
    RmsProp,
    /// s += the mean of g² over the row; w −= lr g / (√s + eps). Its state is `state_sum`, with
    /// one number for each row.
    #[serde(rename = "rowwise_adagrad")]
    RowwiseAdagrad,
}

named!(Method, "optimizer":
    Sgd "sgd",
    Adam "adam",
    AdamW "adamw",
    Adagrad "adagrad",
    RmsProp "rmsprop",
    RowwiseAdagrad "rowwise_adagrad"
);

/// Adam's state that holds, for each row, both betas to the power of its steps.
pub(super) const BETA_POWERS: &str = "beta12t";

impl Method {
    pub(crate) fn rule(self) -> Rule {
        match self {
            Self::Sgd => Rule::Sgd,
            Self::Adam | Self::AdamW => Rule::Adam,
            Self::Adagrad => Rule::Adagrad,
            Self::RmsProp => Rule::RmsProp,
            Self::RowwiseAdagrad => Rule::RowwiseAdagrad,
        }
    }

    pub(crate) fn state_names(self) -> &'static [&'static str] {
        match self {
            Self::Sgd => &[],
            Self::Adam | Self::AdamW => &["m", "v", BETA_POWERS],
            Self::Adagrad | Self::RowwiseAdagrad => &["state_sum"],
            Self::RmsProp => &["v"],
        }
    }
}

/// The hyperparameters of one step. Every rank gives the same. Once a [`Join`](crate::Join) has had
/// ranks with fewer calls than others, those of the rank that has made the most steps count for
/// all.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Step {
    /// The learning rate.
    pub lr: f32,
    /// 0 by default.
    pub weight_decay: f32,
    /// Adam's; 0.9 and 0.999 by default.
    pub betas: (f32, f32),
    /// RMSprop's; 0.99 by default.
    pub alpha: f32,
    /// 1e-8 by default.
    pub eps: f32,
    /// Multiplies the summed gradient: 1 by default, and 1 / ranks to average as DDP does.
    pub scale: f32,
    /// Whether a 16-bit table is rounded at random, so that small updates add up. On by default.
    pub stochastic_rounding: bool,
}

impl Step {
    /// The defaults, with this learning rate.
    pub fn new(lr: f32) -> Self {
        Self {
            lr,
            weight_decay: 0.0,
            betas: (0.9, 0.999),
            alpha: 0.99,
            eps: 1e-8,
            scale: 1.0,
            stochastic_rounding: true,
        }
    }

    /// For the Python package, which checks every table's step before it makes the first.
    #[doc(hidden)]
    pub fn check(&self) -> Result<()> {
        check_size("lr", self.lr)?;
        check_size("weight_decay", self.weight_decay)?;
        check_size("eps", self.eps)?;
        check_size("scale", self.scale)?;
        check_fraction("beta1", self.betas.0)?;
        check_fraction("beta2", self.betas.1)?;
        check_fraction("alpha", self.alpha)
    }

    /// The constants of `method`'s kernel.
    pub(super) fn constants(&self, method: Method) -> Constants {
        let mut constants = Constants {
            lr: self.lr,
            scale: self.scale,
            decay: self.weight_decay,
            decoupled_decay: 0.0,
            beta1: self.betas.0,
            beta2: self.betas.1,
            eps: self.eps,
            stochastic: self.stochastic_rounding.into(),
        };
        match method {
            Method::AdamW => {
                constants.decay = 0.0;
                constants.decoupled_decay = self.weight_decay;
            }
            Method::RmsProp => constants.beta2 = self.alpha,
            _ => {}
        }
        constants
    }
}

fn check_size(name: &str, value: f32) -> Result<()> {
    ensure!(
        value.is_finite() && value >= 0.0,
        InvalidInput,
        "{name} must be finite and at least 0, not {value}"
    );
    Ok(())
}

fn check_fraction(name: &str, value: f32) -> Result<()> {
    ensure!(
        (0.0..1.0).contains(&value),
        InvalidInput,
        "{name} must be at least 0 and below 1, not {value}"
    );
    Ok(())
}
