//! Sparse optimizers: only the rows that got a gradient change.

use crate::backend::ops::{Formula, Update, mix};
use crate::group::{Request, Turn};
use crate::table::{Write, named};
use crate::{Array, Checkpoint, DType, Location, Options, Result, Table, TableBuilder};
use serde::{Deserialize, Serialize};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use wholemem_comm::{ensure, error};

/// The rule of an [`Optimizer`]. Below, g is the summed gradient plus `weight_decay` × w.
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
}

named!(Method, "optimizer": Sgd "sgd", Adam "adam", AdamW "adamw", Adagrad "adagrad", RmsProp "rmsprop");

impl Method {
    pub(crate) fn state_names(self) -> &'static [&'static str] {
        match self {
            Self::Sgd => &[],
            Self::Adam | Self::AdamW => &["m", "v", "beta12t"],
            Self::Adagrad => &["state_sum"],
            Self::RmsProp => &["v"],
        }
    }
}

/// The hyperparameters of one step. Every rank gives the same. Once a [`Join`](crate::Join) has had ranks
/// with fewer calls than others, those of the rank that has made the most steps count for all.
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
        for (name, value) in [
            ("lr", self.lr),
            ("weight_decay", self.weight_decay),
            ("eps", self.eps),
            ("scale", self.scale),
        ] {
            ensure!(
                value.is_finite() && value >= 0.0,
                InvalidInput,
                "{name} must be finite and at least 0, not {value}"
            );
        }
        for (name, value) in [
            ("beta1", self.betas.0),
            ("beta2", self.betas.1),
            ("alpha", self.alpha),
        ] {
            ensure!(
                (0.0..1.0).contains(&value),
                InvalidInput,
                "{name} must be at least 0 and below 1, not {value}"
            );
        }
        Ok(())
    }
}

/// Trains one table of f32, f16 or bf16. Its f32 states lie beside the table's shards.
#[derive(Clone)]
pub struct Optimizer(pub(crate) Arc<OptimizerCore>);

pub(crate) struct OptimizerCore {
    id: u64,
    pub table: Table,
    pub method: Method,
    pub states: Vec<Table>,
    /// Seeds the rounding, so a resumed run repeats an unbroken one.
    pub steps: AtomicU64,
    /// The steps that this rank has asked for, and not only served.
    own_steps: AtomicU64,
}

impl Optimizer {
    /// An optimizer with fresh states. Collective.
    pub fn new(table: &Table, method: Method) -> Result<Self> {
        let id = table.group.turn(&Request::Other)?.call(
            format!("create {method} for {}", table.core.name),
            |call, _| {
                call.settle(match (table.dtype(), table.location()) {
                    (_, Location::File) => Err(error!(
                        Unsupported,
                        "a table that stays in its files cannot be trained"
                    )),
                    (DType::F32 | DType::F16 | DType::BF16, _) => Ok(call.number()),
                    (dtype, _) => Err(error!(
                        InvalidInput,
                        "only float32, float16 and bfloat16 tables are trained, not {dtype}"
                    )),
                })
            },
        )?;
        let state = |&name: &&str| {
            let powers = [table.rows(), 2];
            let builder = TableBuilder::new(
                if name == "beta12t" {
                    &powers
                } else {
                    table.shape()
                },
                DType::F32,
            );
            let state = builder
                .layout(table.layout())
                .location(table.location())
                .partition(table.partition().clone())
                .build(&table.group)?;
            if name == "beta12t" {
                state.fill_normal(0, 1.0, 0.0)?;
            }
            Ok(state)
        };
        let states = method
            .state_names()
            .iter()
            .map(state)
            .collect::<Result<_>>()?;
        let core = Arc::new(OptimizerCore {
            id,
            table: table.clone(),
            method,
            states,
            steps: 0.into(),
            own_steps: 0.into(),
        });
        table.group.0.optimizers.add(id, &core);
        Ok(Self(core))
    }

    /// Sums the gradients of each row over all ranks, and updates it once. The same inputs on the same
    /// topology give the same bits. Collective.
    pub fn step<'a, 'b>(
        &self,
        ids: impl Into<Array<'a>>,
        gradients: impl Into<Array<'b>>,
        step: &Step,
    ) -> Result<()> {
        self.step_with(ids, gradients, step, &Options::default())
    }

    /// As [`Optimizer::step`], with options.
    pub fn step_with<'a, 'b>(
        &self,
        ids: impl Into<Array<'a>>,
        gradients: impl Into<Array<'b>>,
        step: &Step,
        options: &Options,
    ) -> Result<()> {
        let taken = self.0.own_steps.fetch_add(1, Relaxed);
        let (mut turn, step) = self.0.table.group.step_turn(self.0.id, *step, taken)?;
        self.0.step(
            &mut turn,
            Some((ids.into(), gradients.into())),
            step,
            options,
        )
    }

    /// The table that it trains.
    pub fn table(&self) -> &Table {
        &self.0.table
    }

    /// Its rule.
    pub fn method(&self) -> Method {
        self.0.method
    }

    /// Its states, by name.
    pub fn states(&self) -> impl Iterator<Item = (&'static str, &Table)> {
        self.0
            .method
            .state_names()
            .iter()
            .copied()
            .zip(&self.0.states)
    }

    /// Saves the table with the states, as a [`Checkpoint`]. Collective.
    pub fn save(&self, folder: impl AsRef<Path>) -> Result<()> {
        Checkpoint::default()
            .optimizer(Checkpoint::SINGLE, self)
            .save(folder)
    }

    /// Loads what [`Optimizer::save`] wrote into the table and the states. Collective.
    pub fn load(&self, folder: impl AsRef<Path>) -> Result<()> {
        Checkpoint::default()
            .optimizer(Checkpoint::SINGLE, self)
            .load(folder)
            .map(drop)
    }
}

impl OptimizerCore {
    pub fn step(
        &self,
        turn: &mut Turn,
        arrays: Option<(Array, Array)>,
        step: Step,
        options: &Options,
    ) -> Result<()> {
        let Step {
            lr,
            weight_decay,
            betas,
            alpha,
            eps,
            scale,
            stochastic_rounding,
        } = step;
        let (method, name) = (self.method, &self.table.core.name);
        turn.check("step", step.check())?;
        let what = format!(
            "{method} step on {name} with lr {lr}, decay {weight_decay}, betas {betas:?}, alpha {alpha}, eps {eps:e}, scale {scale}{}",
            if stochastic_rounding {
                ""
            } else {
                ", rounding to nearest"
            }
        );
        let decoupled = method == Method::AdamW;
        let update = Update {
            formula: match method {
                Method::Sgd => Formula::Sgd,
                Method::Adam | Method::AdamW => Formula::Adam,
                Method::Adagrad => Formula::Adagrad,
                Method::RmsProp => Formula::RmsProp,
            },
            states: [0; 3],
            seed: mix(self.steps.load(Relaxed) + 1),
            lr,
            scale,
            decay: if decoupled { 0.0 } else { weight_decay },
            shrink: if decoupled {
                1.0 - lr * weight_decay
            } else {
                1.0
            },
            beta1: betas.0,
            beta2: if method == Method::RmsProp {
                alpha
            } else {
                betas.1
            },
            eps,
            stochastic: stochastic_rounding.into(),
        };
        let (ids, values) = arrays.unwrap_or((Array::empty(DType::I64), Array::empty(DType::F32)));
        self.table.write(
            turn,
            Write {
                what,
                update,
                unique: false,
                ids,
                values,
                states: &self.states,
            },
            options,
        )?;
        self.steps.fetch_add(1, Relaxed);
        Ok(())
    }
}
