//! An optimizer of one table, and its steps.

use super::gradients::Gradients;
use super::method::BETA_POWERS;
use super::{Method, Step};
use crate::backend::Array;
use crate::base::{DType, mix};
use crate::group::{Collective, Group, JoinService, Operation, Options, Request};
use crate::storage::Location;
use crate::table::{Normal, PreparedWrite, Table, TableBuilder, TableName, Write};
use crate::{ErrorKind, Result};
use serde::Serialize;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use wholemem_comm::{Context, Description, Vote, ensure};

/// Trains one table of f32, f16 or bf16. Its f32 states lie beside the table's shards.
#[derive(Clone)]
pub struct Optimizer(Arc<Trainer>);

/// What all handles on an optimizer share.
struct Trainer {
    number: u64,
    table: Table,
    method: Method,
    states: Vec<Table>,
    /// Seeds the rounding, so a resumed run repeats an unbroken one.
    steps: AtomicU64,
    /// The steps that this rank has asked for, and not only served.
    own_steps: AtomicU64,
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
        let create = |call: &Collective, ()| {
            let mut states = Vec::new();
            for name in method.state_names() {
                states.push(new_state(call, table, name)?);
            }
            let trainer = Arc::new(Trainer {
                number: call.new_number()?,
                table: table.clone(),
                method,
                states,
                steps: AtomicU64::new(0),
                own_steps: AtomicU64::new(0),
            });
            table.group().register(trainer.number, &trainer);
            Ok(Self(trainer))
        };
        table
            .group()
            .collective(&operation, |_| check_trainable(table), create)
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
        let gradients = Gradients::per_id(gradients.into());
        self.0.step(ids.into(), gradients, Some(*step), options)
    }

    /// For the Python package: as [`Optimizer::step_with`], for ids that share gradients, as those
    /// of a bag do. Id `i` gets the row `rows[i]` of `gradients`, times `factors[i]`. Those three
    /// lie in the group's memory.
    ///
    /// # Safety
    /// Each of `rows` is the index of a row of `gradients`.
    #[doc(hidden)]
    pub unsafe fn step_shared(
        &self,
        ids: Array,
        gradients: Array,
        rows: Array,
        factors: Array,
        step: &Step,
        options: &Options,
    ) -> Result<()> {
        let gradients = Gradients::shared(gradients, rows, factors);
        self.0.step(ids, gradients, Some(*step), options)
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
        let names = self.0.method.state_names().iter().copied();
        names.zip(&self.0.states)
    }

    /// The count of steps so far, which a checkpoint keeps.
    pub(crate) fn steps(&self) -> &AtomicU64 {
        &self.0.steps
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

fn new_state(call: &Collective, table: &Table, name: &str) -> Result<Table> {
    let build = |shape: &[u64]| {
        TableBuilder::new(shape, DType::F32)
            .layout(table.layout())
            .location(table.location())
            .partition(table.partition().clone())
            .build_in(call)
    };
    if name != BETA_POWERS {
        return build(table.shape());
    }
    let powers = build(&[table.rows(), 2])?;
    let ones = Normal {
        seed: 0,
        mean: 1.0,
        deviation: 0.0,
    };
    ones.fill(call, &powers)?;
    Ok(powers)
}

#[derive(Serialize)]
struct TakeStep<'a> {
    optimizer: u64,
    method: Method,
    table: &'a TableName,
    /// Absent until the ranks know whose hyperparameters count.
    step: Option<Step>,
}

impl std::fmt::Display for TakeStep<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} step on {}", self.method, self.table)?;
        let Some(step) = self.step else { return Ok(()) };
        write!(
            f,
            " with lr {}, decay {}, betas {:?}, alpha {}, eps {:e}, scale {}",
            step.lr, step.weight_decay, step.betas, step.alpha, step.eps, step.scale
        )?;
        if !step.stochastic_rounding {
            write!(f, ", rounding to nearest")?;
        }
        Ok(())
    }
}

impl Operation for TakeStep<'_> {
    fn request(&self) -> Option<Request> {
        Request::new(self.optimizer, &())
    }

    fn agrees_in_body(&self) -> bool {
        true
    }
}

impl Trainer {
    fn describe(&self, step: Option<Step>) -> TakeStep<'_> {
        TakeStep {
            optimizer: self.number,
            method: self.method,
            table: self.table.name(),
            step,
        }
    }

    /// A rank that only serves has no hyperparameters of its `own`.
    fn step(
        &self,
        ids: Array,
        gradients: Gradients,
        own: Option<Step>,
        options: &Options,
    ) -> Result<()> {
        self.own_steps.fetch_add(own.is_some().into(), Relaxed);
        let prepare = |call: &Collective| {
            if let Some(own) = own {
                own.check()?;
            }
            let step = match own {
                Some(own) if !call.group().was_uneven() => own,
                _ => self.leading_step(call, own)?,
            };
            let write = Write {
                table: &self.table,
                states: &self.states,
                update: step.update(self.method, mix(self.steps.load(Relaxed) + 1)),
                unique: false,
                ids,
                values: gradients.values,
                shares: gradients.shares(call.group(), ids)?,
                options: *options,
            };
            PreparedWrite::new(call, write)
        };
        let run = |call: &Collective, prepared: PreparedWrite| prepared.run(call);
        self.table
            .group()
            .collective(&self.describe(own), prepare, run)?;
        self.steps.fetch_add(1, Relaxed);
        Ok(())
    }

    /// After a join in which some ranks made fewer steps, their schedulers lag. So every rank takes
    /// the hyperparameters of the one that has made the most.
    fn leading_step(&self, call: &Collective, own: Option<Step>) -> Result<Step> {
        let what = "the hyperparameters";
        let notice = own.as_ref().map(postcard::to_stdvec).transpose();
        let vote = Vote {
            counts: Vec::new(),
            load: own.map_or(0, |_| self.own_steps.load(Relaxed)),
            notice: notice.context(ErrorKind::InvalidInput, what)?,
        };
        let tally = call.step(Description::of(&self.describe(None)), || call.agree(vote))?;
        let leading = postcard::from_bytes(&tally.notice.unwrap_or_default());
        let leading = leading.context(ErrorKind::Mismatch, what)?;
        call.describe_as(Description::of(&self.describe(Some(leading))));
        Ok(leading)
    }
}

impl JoinService for Trainer {
    fn serve(self: Arc<Self>, _: &Group, _: &Request) -> Result<()> {
        let ids = Array::empty(DType::I64);
        self.step(ids, Gradients::none(), None, &Options::default())
    }
}
