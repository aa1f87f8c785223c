//! Optimizers of one group that step their tables together, in one collective call.

use super::bundle::{self, Bundle};
use super::optimizer::Trainer;
use super::pass::{Part, Pass};
use super::{Gradients, Method, Optimizer, Step};
use crate::backend::ops::{Constants, Schedule};
use crate::backend::{ArrayMut, Queue};
use crate::base::{DType, Element};
use crate::exchange;
use crate::group::{Collective, Group, JoinService, Operation, Options, Request};
use crate::memory::SpanMut;
use crate::table::{TableName, Writing, check_capture};
use crate::{ErrorKind, Result};
use bytemuck::Pod;
use serde::{Deserialize, Serialize};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use wholemem_comm::{Context, Description, Vote, ensure, error};

/// For the Python package: optimizers of distinct tables, on one group. Its methods take lists
/// with an item for each.
#[derive(Clone)]
pub struct OptimizerSet(Arc<Set>);

struct Set {
    number: u64,
    trainers: Vec<Arc<Trainer>>,
    /// Their indices, in the order of the bundles.
    order: Vec<usize>,
    bundles: Vec<Bundle>,
}

#[derive(Serialize)]
struct Unite<'a>(Vec<&'a TableName>);

impl std::fmt::Display for Unite<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "prepare to step {} tables together", self.0.len())
    }
}

impl Operation for Unite<'_> {}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
enum Purpose {
    Step,
    Measure,
}

#[derive(Serialize)]
struct TakePass<'a> {
    set: u64,
    purpose: Purpose,
    method: Method,
    first_table: &'a TableName,
    tables: usize,
    /// Absent until the ranks know whose hyperparameters count.
    steps: Option<&'a [Step]>,
}

impl std::fmt::Display for TakePass<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.purpose {
            Purpose::Step => write!(f, "{} step on {}", self.method, self.first_table)?,
            Purpose::Measure => write!(f, "take the gradient's norm of {}", self.first_table)?,
        }
        if self.tables > 1 {
            write!(f, " and {} more", self.tables - 1)?;
        }
        let Some([step, ..]) = self.steps else {
            return Ok(());
        };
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

impl Operation for TakePass<'_> {
    fn request(&self) -> Option<Request> {
        Request::new(self.set, &self.purpose)
    }

    fn agrees_in_body(&self) -> bool {
        true
    }
}

/// What a working rank brings to a pass.
struct Own<'a> {
    gradients: &'a [Gradients<'a>],
    steps: &'a [Step],
    overflow: Option<ArrayMut<'a>>,
}

impl OptimizerSet {
    /// Collective.
    pub fn new(optimizers: &[Optimizer]) -> Result<Self> {
        let trainers: Vec<_> = optimizers.iter().map(Optimizer::trainer).collect();
        let Some(first) = optimizers.first() else {
            return Err(error!(InvalidInput, "a set needs an optimizer"));
        };
        let group = first.table().group();
        let check = |_: &Collective| {
            for (index, trainer) in trainers.iter().enumerate() {
                let is_same = |other: &Arc<Trainer>| other.table.is(&trainer.table);
                ensure!(
                    trainer.table.group().is(group) && !trainers[..index].iter().any(is_same),
                    InvalidInput,
                    "a set's tables are distinct, and share one group"
                );
            }
            Ok(())
        };
        let operation = Unite(trainers.iter().map(|each| each.table.name()).collect());
        group.collective(&operation, check, |call, ()| {
            Self::create(call, trainers.clone())
        })
    }

    pub(super) fn create(call: &Collective, trainers: Vec<Arc<Trainer>>) -> Result<Self> {
        let (order, bundles) = call.try_all(|| bundle::bundle(&call.group().queue(), &trainers))?;
        let set = Arc::new(Set {
            number: call.new_number()?,
            trainers,
            order,
            bundles,
        });
        call.group().register(set.number, &set);
        Ok(Self(set))
    }

    /// As [`Optimizer::step_with`] on each table. After a bad id none of them changes.
    ///
    /// `overflow` is one float32 on the GPU, for a deferred step. Unless it is 0 on every rank, the
    /// step is skipped, and it ends as 1.
    pub fn step(
        &self,
        gradients: &[Gradients],
        steps: &[Step],
        overflow: Option<ArrayMut>,
        options: &Options,
    ) -> Result<()> {
        let own = Own {
            gradients,
            steps,
            overflow,
        };
        for trainer in &self.0.trainers {
            trainer.own_steps.fetch_add(1, Relaxed);
        }
        self.0.take_pass(Purpose::Step, Some(own), None, options)
    }

    /// Writes the sum of the squares of the gradients that [`OptimizerSet::step`] would apply to
    /// `out`, which is one float64 in the group's memory. Only a lone rank does without waiting.
    pub fn measure(
        &self,
        gradients: &[Gradients],
        steps: &[Step],
        out: ArrayMut,
        options: &Options,
    ) -> Result<()> {
        let own = Own {
            gradients,
            steps,
            overflow: None,
        };
        self.0
            .take_pass(Purpose::Measure, Some(own), Some(out), options)
    }

    /// Gives the later replays of a captured step these hyperparameters.
    pub fn reschedule(&self, steps: &[Step], options: &Options) -> Result<()> {
        let queue = self.0.group().queue_for(options);
        for (trainer, step) in self.0.trainers.iter().zip(steps) {
            step.check()?;
            let constants = step.constants(trainer.method);
            trainer.clock.set_constants(&queue, constants)?;
        }
        Ok(())
    }
}

/// The one number in `array`, which lies in the memory of `queue`.
fn one_number<T: Element + Pod>(array: Option<ArrayMut>, queue: &Queue) -> Result<SpanMut<T>> {
    let Some(ArrayMut(out)) = array else {
        return Ok(SpanMut::default());
    };
    let dtype: DType = T::DTYPE;
    ensure!(
        out.dtype == dtype && out.len() == 1 && out.is_in(queue),
        InvalidInput,
        "one {dtype} in the group's memory is needed"
    );
    out.check_device("flags", queue)?;
    Ok(out.bytes.cast())
}

impl Set {
    fn group(&self) -> &Group {
        self.trainers[0].table.group()
    }

    fn describe<'a>(&'a self, purpose: Purpose, steps: Option<&'a [Step]>) -> TakePass<'a> {
        let first = &self.trainers[0];
        TakePass {
            set: self.number,
            purpose,
            method: first.method,
            first_table: first.table.name(),
            tables: self.trainers.len(),
            steps,
        }
    }

    /// A rank that only serves has nothing of its `own`.
    fn take_pass(
        self: &Arc<Self>,
        purpose: Purpose,
        own: Option<Own>,
        norm: Option<ArrayMut>,
        options: &Options,
    ) -> Result<()> {
        let group = self.group();
        let queue = group.queue_for(options);
        let own_steps = own.as_ref().map(|own| own.steps);
        let own_gradients = own.as_ref().map(|own| own.gradients);
        let prepare = |call: &Collective| {
            check_capture(group, &queue, options)?;
            queue.keep_with_graph(self)?;
            own_steps.into_iter().flatten().try_for_each(Step::check)?;
            let steps = match own_steps {
                Some(own) if !group.was_uneven() => own.to_vec(),
                _ => self.leading_steps(call, purpose, own_steps)?,
            };
            self.parts(call, purpose, own_gradients, &steps, options)
        };
        let run = |call: &Collective, parts| {
            let mut pass = Pass {
                call,
                queue,
                bundles: &self.bundles,
                parts,
                deferred: options.deferred,
                overflow: one_number(own.and_then(|own| own.overflow), &queue)?,
                squares: SpanMut::default(),
            };
            match purpose {
                Purpose::Step => pass.run(),
                Purpose::Measure => measure(&mut pass, one_number(norm, &queue)?),
            }
        };
        group.collective(&self.describe(purpose, own_steps), prepare, run)
    }

    /// Holds and checks each table, in the order of the bundles.
    fn parts<'a>(
        &'a self,
        call: &Collective,
        purpose: Purpose,
        gradients: Option<&[Gradients<'a>]>,
        steps: &[Step],
        options: &Options,
    ) -> Result<Vec<Part<'a>>> {
        let count = self.trainers.len();
        ensure!(
            steps.len() == count && gradients.is_none_or(|all| all.len() == count),
            InvalidInput,
            "the set has {count} tables"
        );
        let queue = call.group().queue_for(options);
        let is_captured = queue.is_capturing()?;
        let mut parts = Vec::with_capacity(count);
        let mut first = 0;
        for &index in &self.order {
            let trainer = &*self.trainers[index];
            let tables = [&trainer.table].into_iter().chain(&trainer.states);
            let tables = tables.map(|table| Writing::hold(call, table));
            let tables: Vec<Writing> = tables.collect::<Result<_>>()?;
            let store = &tables[0].store;
            ensure!(
                !is_captured || store.cache.is_none(),
                Unsupported,
                "a step in a CUDA graph cannot empty a cache: give the table a write-back cache, \
                 or none"
            );
            let given = gradients.map_or(Gradients::none(), |all| all[index]);
            let gradients = given.ready(call.group(), store, &queue, options.padding)?;
            let constants = steps[index].constants(trainer.method);
            let schedule = match purpose {
                Purpose::Step => trainer.clock.next(&queue, constants, is_captured)?,
                Purpose::Measure => only_scaling(constants.scale),
            };
            let positions = first..first + gradients.batch.len();
            first = positions.end;
            parts.push(Part {
                trainer,
                tables,
                gradients,
                schedule,
                positions,
            });
        }
        for bundle in &self.bundles {
            exchange::connect(call, &parts[bundle.members.start].store().spec.island)?;
        }
        Ok(parts)
    }

    /// After a join in which some ranks made fewer steps, their schedulers lag. So every rank takes
    /// the hyperparameters of the one that has made the most.
    fn leading_steps(
        &self,
        call: &Collective,
        purpose: Purpose,
        own: Option<&[Step]>,
    ) -> Result<Vec<Step>> {
        let what = "the hyperparameters";
        let made = own.map_or(0, |_| self.trainers[0].own_steps.load(Relaxed) + 1);
        // A notice has room for them only if all tables have the same.
        let common = |steps: &[Step]| {
            steps
                .first()
                .copied()
                .filter(|first| steps.iter().all(|step| step == first))
        };
        let notice = own
            .map(|steps| postcard::to_stdvec(&common(steps)))
            .transpose();
        let vote = Vote {
            counts: Vec::new(),
            load: made,
            notice: notice.context(ErrorKind::InvalidInput, what)?,
        };
        let ask = || {
            let tally = call.agree(vote)?;
            let common = postcard::from_bytes(&tally.notice.unwrap_or_default());
            if let Some(step) = common.context(ErrorKind::Mismatch, what)? {
                return Ok(vec![step; self.trainers.len()]);
            }
            let offer = own.filter(|_| made == tally.load).map(<[Step]>::to_vec);
            let leading = call.all_gather(&offer)?.into_iter().flatten().next();
            leading.ok_or_else(|| error!(Mismatch, "no rank has {what}"))
        };
        let leading = call.step(Description::of(&self.describe(purpose, None)), ask)?;
        call.describe_as(Description::of(&self.describe(purpose, Some(&leading))));
        Ok(leading)
    }
}

fn only_scaling(scale: f32) -> Schedule {
    let constants = Constants {
        scale,
        ..Constants::default()
    };
    Schedule {
        constants,
        steps: 0,
    }
}

/// Runs `pass` as a measure, and adds up the ranks' results in `out`, if that is present.
fn measure(pass: &mut Pass, out: SpanMut<f64>) -> Result<()> {
    let Pass { call, queue, .. } = *pass;
    let scratch = call.group().scratch();
    let (_scratch, squares) = scratch.borrow(&queue, |carver| carver.take(1))?;
    queue.fill(squares, 0)?;
    pass.squares = squares;
    pass.run()?;
    if call.group().size() == 1 {
        return queue.copy(squares.shared(), out);
    }
    queue.mark()?.reached(call)?;
    let own = queue.to_vec(squares.shared())?[0];
    let total: f64 = call.all_gather(&own)?.iter().sum();
    if !out.is_null() {
        queue.put(&[total], out)?;
    }
    Ok(())
}

impl JoinService for Set {
    fn serve(self: Arc<Self>, _: &Group, request: &Request) -> Result<()> {
        self.take_pass(request.arguments()?, None, None, &Options::default())
    }
}
