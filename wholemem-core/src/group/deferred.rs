//! Calls that do not wait for the GPU: fences between the ranks' queues, and the errors that
//! their kernels leave for a later call.
//!
//! At a fence, each queue writes a ticket to its rank's status, the hosts swap those numbers, and
//! each queue waits for the others' tickets. Unlike a wait for another process's CUDA event, the
//! host can end that wait.

use super::statuses::Statuses;
use super::watchdog::{Wait, Watchdog};
use super::{Collective, Group};
use crate::backend::ops::{Few, Publish, Source};
use crate::backend::{Mark, Queue};
use crate::memory::SpanMut;
use crate::{Error, Result};
use parking_lot::Mutex;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use wholemem_comm::{Deadline, Description, Named, Process, Vote, error};

const EARLIER: &str = "in an earlier call, which has changed nothing";

/// What a group on the GPUs of one node needs for such calls.
pub(super) struct Deferred {
    statuses: Arc<Statuses>,
    rank: usize,
    latest: Mutex<Ticket>,
    /// By rank, the faults that this one has raised.
    raised: Mutex<Vec<u64>>,
    /// The rank whose fault it has raised last.
    culprit: AtomicUsize,
    watchdog: Option<Watchdog>,
    deadline: Deadline,
    process: Process,
}

#[derive(Default)]
struct Ticket {
    /// Never 0, once one has been written.
    number: u32,
    written: Mark,
}

impl Deferred {
    fn create(call: &Collective, statuses: Statuses) -> Result<Self> {
        let statuses = Arc::new(statuses);
        let has_peers = statuses.ranks > 1;
        let spawn = || Watchdog::spawn(call.comm(), &statuses);
        Ok(Self {
            watchdog: has_peers.then(spawn).transpose()?,
            rank: call.group().rank(),
            latest: Mutex::default(),
            raised: Mutex::new(vec![0; statuses.ranks]),
            culprit: AtomicUsize::new(0),
            statuses,
            deadline: call.comm().deadline(),
            process: Process::current(),
        })
    }

    fn write_ticket(&self, queue: &Queue) -> Result<u32> {
        let Some(stream) = queue.stream() else {
            return Ok(0);
        };
        let mut latest = self.latest.lock();
        let number = latest.number.wrapping_add(1).max(1);
        // Tickets must rise, whichever streams write them.
        queue.follow(&latest.written)?;
        // SAFETY: the statuses are pinned, and freed only behind the GPU's work.
        unsafe { stream.write_word(self.statuses.ticket_address(self.rank), number) }?;
        latest.number = number;
        latest.written = queue.mark()?;
        Ok(number)
    }

    fn wait_for(&self, queue: &Queue, wait: Wait) -> Result<()> {
        let (Some(stream), Some(watchdog)) = (queue.stream(), &self.watchdog) else {
            return Ok(());
        };
        watchdog.watch(wait);
        // SAFETY: as in `write_ticket`.
        unsafe { stream.wait_for_word(self.statuses.ticket_address(wait.peer), wait.ticket) }
    }

    /// Waits for this rank's last ticket, which its peers need even if its process ends.
    pub fn deliver(&self) {
        if !self.process.forked() {
            let latest = self.latest.lock().number;
            let is_written = || Ok(self.statuses.has_reached(self.rank, latest));
            _ = self.deadline.until(is_written);
        }
    }
}

impl Drop for Deferred {
    fn drop(&mut self) {
        self.deliver();
        if let Some(watchdog) = &self.watchdog
            && !self.process.forked()
        {
            watchdog.dismiss();
        }
    }
}

/// What the ranks have told each other at a fence.
pub(crate) struct Fence {
    /// By rank.
    pub numbers: Vec<usize>,
    /// Whether any rank's host has not waited for its queue.
    pub any_ahead: bool,
}

impl Collective<'_> {
    /// Readies a group on one node for calls that do not wait. Collective.
    pub fn prepare_to_defer(&self) -> Result<()> {
        let group = self.group();
        let Some(gpu) = group.comm().gpu() else {
            return Ok(());
        };
        if group.nodes().len() > 1 || group.0.deferred.get().is_some() {
            return Ok(());
        }
        let create = || {
            let statuses = Statuses::create(self, gpu)?;
            self.try_all(|| Deferred::create(self, statuses))
        };
        let deferred = self.step(Description::of(&Named("set up the fences")), create)?;
        group.0.deferred.get_or_init(|| Arc::new(deferred));
        Ok(())
    }

    /// Holds an agreement on one node, after which `queue` follows the work so far of every rank.
    /// A rank that is not `ahead` has waited for its own. Each also gives a `number` of 32 bits.
    pub fn fence_queues(&self, queue: &Queue, ahead: bool, number: usize) -> Result<Fence> {
        let group = self.group();
        let deferred = group.0.deferred.get();
        let ticket = match deferred {
            Some(deferred) if ahead && group.size() > 1 => deferred.write_ticket(queue)?,
            _ => 0,
        };
        let own = (number as u64) << u32::BITS | u64::from(ticket);
        let tally = self.agree(Vote {
            counts: vec![own; group.size()],
            ..Vote::default()
        })?;
        let mut fence = Fence {
            numbers: Vec::new(),
            any_ahead: false,
        };
        for (peer, posted) in tally.counts.into_iter().enumerate() {
            let ticket = posted as u32;
            fence.numbers.push((posted >> u32::BITS) as usize);
            fence.any_ahead |= ticket != 0;
            if let Some(deferred) = deferred
                && ticket != 0
                && peer != group.rank()
            {
                deferred.wait_for(queue, Wait { peer, ticket })?;
            }
        }
        Ok(fence)
    }

    /// Queues a [`Publish`].
    pub fn publish(&self, queue: &Queue, sources: Few<Source>, guard: Guard) -> Result<()> {
        let Some(deferred) = self.group().0.deferred.get() else {
            return Ok(());
        };
        queue.keep_with_graph(deferred)?;
        let raised = match queue.is_capturing()? {
            true => Publish::AS_IN_STATUS,
            false => deferred.raised.lock()[deferred.rank],
        };
        queue.run(&Publish {
            sources,
            bad: guard.bad,
            overflow: guard.overflow.shared(),
            status: deferred.statuses.of(deferred.rank),
            is_step: guard.is_step.into(),
            raised,
        })
    }

    /// After a fence, makes `guard` forbid the write if any rank has published a reason.
    pub fn heed(&self, queue: &Queue, guard: Guard) -> Result<()> {
        match self.group().0.deferred.get() {
            Some(deferred) => queue.run(&deferred.statuses.heed(guard.bad, guard.overflow)),
            None => Ok(()),
        }
    }
}

/// The words by which a GPU learns that it is to write nothing. A read has none.
#[derive(Clone, Copy, Default)]
pub(crate) struct Guard {
    /// `NO_INDEX`, unless it forbids the write.
    pub bad: SpanMut<u32>,
    /// If present, a number that is 0 unless the gradients have overflowed.
    pub overflow: SpanMut<f32>,
    /// Whether the write is a step, which a bad lookup forbids too.
    pub is_step: bool,
}

impl Group {
    /// Raises, once, a bad id or offset that any rank's GPU has published.
    pub(crate) fn raise_deferred(&self) -> Result<()> {
        let Some(deferred) = self.0.deferred.get() else {
            return Ok(());
        };
        if deferred.process.forked() {
            return Ok(());
        }
        if let Some(rank) = deferred.statuses.first_to_give_up() {
            let error = error!(PeerLost, "rank {rank} has stopped waiting for a peer's GPU");
            self.comm().poison(&error);
            return self.comm().check();
        }
        let mut outcome = Ok(());
        for (rank, raised) in deferred.raised.lock().iter_mut().enumerate() {
            let count = deferred.statuses.fault_count(rank);
            if std::mem::replace(raised, count) == count {
                continue;
            }
            if rank == deferred.rank {
                deferred.statuses.set_raised(rank, count);
            }
            if outcome.is_err() {
                continue;
            }
            let fault = deferred.statuses.fault(rank, count);
            let mut error = match self.service(fault.table) {
                Ok(table) => table.explain(fault),
                Err(_) => error!(OutOfRange, "{} is out of range", fault.value),
            };
            if self.size() > 1 {
                error = error.prefixed(format_args!("on rank {rank}"));
            }
            deferred.culprit.store(rank, Relaxed);
            outcome = Err(error.blame(rank).prefixed(EARLIER));
        }
        outcome
    }

    /// If a call has failed with such an error, every rank now counts it as raised. It blames the
    /// rank that had the bad input, not the first to see it.
    pub(super) fn note_raised(&self, error: Error) -> Error {
        match self.0.deferred.get() {
            Some(deferred) if error.to_string().contains(EARLIER) => {
                _ = self.raise_deferred();
                error.blame(deferred.culprit.load(Relaxed))
            }
            _ => error,
        }
    }
}
