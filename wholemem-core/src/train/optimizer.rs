//! An optimizer of one table, and its steps.

use super::method::BETA_POWERS;
use super::schedule::Clock;
use super::{Gradients, Method, OptimizerSet, Step};
use crate::Result;
use crate::backend::Array;
use crate::base::DType;
use crate::group::{Collective, Operation, Options};
use crate::storage::{Location, Store};
use crate::table::{Access, Normal, Table, TableBuilder, TableName};
use serde::Serialize;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use wholemem_comm::ensure;

/// Trains one table of f32, f16 or bf16. Its f32 states lie beside the table's shards.
#[derive(Clone)]
pub struct Optimizer {
    trainer: Arc<Trainer>,
    alone: OptimizerSet,
}

/// What all handles on an optimizer share, and all sets that it is in.
pub(super) struct Trainer {
    pub table: Table,
    pub method: Method,
    pub states: Vec<Table>,
    pub clock: Clock,
    /// The steps that this rank has asked for, and not only served.
    pub own_steps: AtomicU64,
}

#[derive(Serialize)]
struct Create<'a> {
    method: Method,
    table: &'a TableName,
}

impl std::fmt::Display for Create<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "create {} for {}", self.method, self.table)
    }
}

impl Operation for Create<'_> {}

impl Optimizer {
    /// An optimizer with fresh states. Collective.
    pub fn new(table: &Table, method: Method) -> Result<Self> {
        let operation = Create {
            method,
            table: table.name(),
        };
        let prepare = |call: &Collective| {
            check_trainable(table)?;
            Ok(Arc::clone(&*table.hold_in(call, Access::Read)?))
        };
        let create = |call: &Collective, store: Arc<Store>| {
            let mut states = Vec::new();
            for name in method.state_names() {
                states.push(new_state(call, &store, method, name)?);
            }
            let trainer = Arc::new(Trainer {
                table: table.clone(),
                method,
                states,
                clock: Clock::default(),
                own_steps: AtomicU64::new(0),
            });
            let alone = OptimizerSet::create(call, vec![trainer.clone()])?;
            Ok(Self { trainer, alone })
        };
        table.group().collective(&operation, prepare, create)
    }

    /// Sums the gradients of each row over all ranks, and updates it once. The same inputs on the
    /// same topology give the same bits. Collective.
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
        let gradients = Gradients::new(ids.into(), gradients.into());
        self.alone.step(&[gradients], &[*step], None, options)
    }

    /// The table that it trains.
    pub fn table(&self) -> &Table {
        &self.trainer.table
    }

    /// Its rule.
    pub fn method(&self) -> Method {
        self.trainer.method
    }

    /// Its states, by name.
    pub fn states(&self) -> impl Iterator<Item = (&'static str, &Table)> {
        let names = self.trainer.method.state_names().iter().copied();
        names.zip(&self.trainer.states)
    }

    /// For the Python package: the steps that this rank has made itself, and whether ranks may
    /// differ in that. They decide whose hyperparameters a step takes.
    #[doc(hidden)]
    pub fn progress(&self) -> (u64, bool) {
        let own_steps = self.trainer.own_steps.load(Relaxed);
        (own_steps, self.table().group().was_uneven())
    }

    /// For the Python package: restores [`Optimizer::progress`], on every rank.
    #[doc(hidden)]
    pub fn set_progress(&self, own_steps: u64, is_uneven: bool) {
        self.trainer.own_steps.store(own_steps, Relaxed);
        if is_uneven {
            self.table().group().note_uneven();
        }
    }

    /// The count of steps so far, which a checkpoint keeps.
    pub(crate) fn steps(&self) -> Result<u64> {
        self.trainer.clock.steps(&self.table().group().queue())
    }

    pub(crate) fn set_steps(&self, steps: u64) -> Result<()> {
        self.trainer
            .clock
            .set_steps(&self.table().group().queue(), steps)
    }

    pub(super) fn trainer(&self) -> Arc<Trainer> {
        self.trainer.clone()
    }
}

fn check_trainable(table: &Table) -> Result<()> {
    table.ensure_plain("cannot be trained, since rounding would undo small steps: freeze it")?;
    ensure!(
        table.location() != Location::File,
        Unsupported,
        "a table that stays in its files cannot be trained"
    );
    let dtype = table.dtype();
    ensure!(
        matches!(dtype, DType::F32 | DType::F16 | DType::BF16),
        InvalidInput,
        "only float32, float16 and bfloat16 tables are trained, not {dtype}"
    );
    Ok(())
}

/// A state for the table of `store`.
fn new_state(call: &Collective, store: &Arc<Store>, method: Method, name: &str) -> Result<Table> {
    let build = |shape: &[u64]| {
        TableBuilder::new(shape, DType::F32)
            .beside(store)
            .build_in(call)
    };
    let rows = store.spec.rows();
    if method == Method::RowwiseAdagrad {
        return build(&[rows]);
    }
    if name != BETA_POWERS {
        return build(&store.spec.shape);
    }
    let powers = build(&[rows, 2])?;
    let ones = Normal {
        seed: 0,
        mean: 1.0,
        deviation: 0.0,
    };
    ones.fill(call, &powers)?;
    Ok(powers)
}
