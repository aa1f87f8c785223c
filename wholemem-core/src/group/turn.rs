//! One thread's turn at a group: the collective calls that make up one operation.

use super::{Group, Request};
use crate::backend::Mark;
use crate::backend::cuda::HostWords;
use crate::exchange::Buffers;
use crate::{Error, Result, Step};
use parking_lot::{ArcMutexGuard, MutexGuard, RawMutex};
use std::sync::Arc;
use std::time::Duration;
use wholemem_comm::{Call, FORK_ADVICE, Grouping, Vote, ensure, error};

/// What a group's collective calls use, one after another.
pub(crate) struct Lane {
    pub buffers: Option<Arc<Buffers>>,
    /// Where kernels report a batch's bounds and its first bad id.
    pub report: HostWords,
    /// The end of the last call's work on the buffers.
    pub done: Mark,
    pub joining: bool,
    /// Whether some rank has ever served the others in a join, and so has made fewer calls.
    pub uneven: bool,
    linked: bool,
}

impl Lane {
    pub(super) fn new(report: HostWords) -> Self {
        Self {
            buffers: None,
            report,
            done: Mark::default(),
            joining: false,
            uneven: false,
            linked: false,
        }
    }
}

pub(crate) struct Turn<'g> {
    pub group: &'g Group,
    pub lane: ArcMutexGuard<RawMutex, Lane>,
    /// Whether a join would have let the other ranks go without this operation.
    could_join: bool,
    _caller: MutexGuard<'g, ()>,
}

impl Group {
    /// Takes the turn for `request`, which ranks that have run out of work are told of.
    pub(crate) fn turn(&self, request: &Request) -> Result<Turn<'_>> {
        let mut turn = self.silent_turn()?;
        if turn.lane.joining {
            turn.announce(Some(request), 0)?;
        }
        turn.could_join = !turn.lane.joining && !matches!(request, Request::Other);
        Ok(turn)
    }

    /// Takes the turn for a step of the optimizer `id`, which this rank has itself stepped `taken` times.
    /// After a join in which some ranks made fewer steps, their schedulers lag. So every rank then gets
    /// the hyperparameters of the one that has made the most.
    pub(crate) fn step_turn(&self, id: u64, step: Step, taken: u64) -> Result<(Turn<'_>, Step)> {
        let mut turn = self.silent_turn()?;
        turn.could_join = !turn.lane.joining;
        if !turn.lane.joining && !turn.lane.uneven {
            return Ok((turn, step));
        }
        match turn.announce(Some(&Request::Step(id, step)), taken)? {
            Some(Request::Step(other, leading)) if other == id && turn.lane.uneven => {
                Ok((turn, leading))
            }
            _ => Ok((turn, step)),
        }
    }

    pub(super) fn silent_turn(&self) -> Result<Turn<'_>> {
        ensure!(
            !self.0.comm.forked(),
            Unsupported,
            "a forked process cannot make collective calls: {FORK_ADVICE}"
        );
        let caller = self.0.caller.try_lock().ok_or_else(|| {
            error!(Busy, "another thread is in a collective call on this group: give each thread table.on(group.duplicate())")
        })?;
        // A prefetch that still holds the lane has deadlines of its own.
        let lane = self
            .0
            .comm
            .deadline()
            .wait(|| Ok(self.0.lane.try_lock_arc_for(Duration::from_millis(20))));
        Ok(Turn {
            group: self,
            lane: lane.map_err(|e| e.prefixed("waiting for a prefetch"))?,
            could_join: false,
            _caller: caller,
        })
    }
}

impl Turn<'_> {
    pub fn begin(&self, what: impl Into<String>) -> Result<Arc<Call>> {
        let call = self.group.0.comm.begin(what.into())?;
        if self.could_join {
            call.advise_on_absence(
                "if ranks have different numbers of batches, loop inside group.join()",
            );
        }
        Ok(Arc::new(call))
    }

    /// Ends the caller's turn, and keeps the lane for the thread that completes its call.
    pub fn into_lane(self) -> ArcMutexGuard<RawMutex, Lane> {
        self.lane
    }

    /// Runs one call. `body` starts with an agreement.
    pub fn call<T>(
        &mut self,
        what: impl Into<String>,
        body: impl FnOnce(&Arc<Call>, &mut Lane) -> Result<T>,
    ) -> Result<T> {
        let call = self.begin(what)?;
        let outcome = body(&call, &mut self.lane);
        call.finish(outcome)
    }

    /// Makes the other ranks' next call fail with `error`. In an agreement an error outranks a
    /// difference, so this fits whichever call they are in.
    pub fn refuse(&mut self, error: Error) -> Error {
        let Ok(call) = self.begin("") else {
            return error;
        };
        _ = call.finish(call.settle(Err::<(), _>(error.clone())));
        error.blame(self.group.rank())
    }

    /// Passes on what this rank has prepared, or refuses the operation. A call must follow.
    pub fn check<T>(&mut self, what: &str, prepared: Result<T>) -> Result<T> {
        prepared.map_err(|error| self.refuse(error).prefixed(what))
    }

    pub fn max(&mut self, what: &str, load: u64) -> Result<u64> {
        self.call(what, |call, _| {
            Ok(call
                .agree(Ok(Vote {
                    load,
                    ..Vote::default()
                }))?
                .load)
        })
    }

    pub fn barrier(&mut self, queue: &crate::backend::Queue) -> Result<()> {
        let drained = self
            .group
            .0
            .tables
            .all()
            .iter()
            .try_for_each(|table| table.synchronize());
        let written = queue.drain();
        self.call("barrier", |call, _| call.settle(drained.and(written)))
    }

    /// Sets up what an exchange between `islands` needs, unless an earlier one has.
    pub fn connect(&mut self, islands: &Grouping) -> Result<()> {
        let (group, link) = (self.group, islands.sets().len() > 1 && !self.lane.linked);
        if group.size() == 1 || (self.lane.buffers.is_some() && !link) {
            return Ok(());
        }
        self.call("set up the exchange", |call, lane| {
            call.settle(Ok(()))?;
            if lane.buffers.is_none() {
                lane.buffers = Some(Arc::new(Buffers::create(
                    call,
                    &group.queue(),
                    group.0.settings.buffer_bytes,
                )?));
            }
            if link {
                call.connect_devices()?;
                lane.linked = true;
            }
            Ok(())
        })
    }
}
