//! Gives a deadline to the waits of a GPU's queue for other ranks.

use super::statuses::Statuses;
use crate::{Error, ErrorKind, Result};
use parking_lot::Mutex;
use std::collections::VecDeque;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};
use wholemem_comm::{Communicator, Context, error};

const LOOK_EVERY: Duration = Duration::from_millis(20);

/// A ticket of another rank that this rank's queue waits for.
#[derive(Clone, Copy)]
pub(super) struct Wait {
    pub peer: usize,
    pub ticket: u32,
}

struct Watch {
    statuses: Arc<Statuses>,
    /// The oldest first.
    waits: VecDeque<Wait>,
    /// When the oldest became that.
    since: Instant,
    has_failed: bool,
    /// Whether the thread is to end after the last wait.
    is_orphan: bool,
    comm: Weak<Communicator>,
    rank: usize,
    limit: Duration,
}

/// A thread that ends a wait whose peer has died or is overdue, and then poisons the group.
pub(super) struct Watchdog(Arc<Mutex<Option<Watch>>>);

impl Watchdog {
    pub fn spawn(comm: &Arc<Communicator>, statuses: &Arc<Statuses>) -> Result<Self> {
        let watch = Arc::new(Mutex::new(Some(Watch {
            statuses: statuses.clone(),
            waits: VecDeque::new(),
            since: Instant::now(),
            has_failed: false,
            is_orphan: false,
            comm: Arc::downgrade(comm),
            rank: comm.rank(),
            limit: comm.deadline().limit(),
        })));
        let watchdog = Self(watch.clone());
        let run = move || {
            while look(&mut watch.lock()) {
                std::thread::sleep(LOOK_EVERY);
            }
        };
        let thread = std::thread::Builder::new().name("wholemem-watchdog".into());
        let spawned = thread.spawn(run);
        spawned.context(ErrorKind::OutOfMemory, "starting a thread")?;
        Ok(watchdog)
    }

    pub fn watch(&self, wait: Wait) {
        if let Some(watch) = &mut *self.0.lock() {
            if watch.waits.is_empty() {
                watch.since = Instant::now();
            }
            watch.waits.push_back(wait);
        }
    }

    /// Lets the thread end, at once unless a queue is still waiting.
    pub fn dismiss(&self) {
        let mut slot = self.0.lock();
        if let Some(watch) = &mut *slot {
            watch.is_orphan = true;
        }
        look(&mut slot);
    }
}

/// Says whether there is anything left to watch.
fn look(slot: &mut Option<Watch>) -> bool {
    let Some(watch) = slot else { return false };
    watch.end_waits();
    slot.take_if(|watch| watch.is_orphan && watch.waits.iter().all(|&wait| watch.has_ended(wait)))
        .is_none()
}

impl Watch {
    fn end_waits(&mut self) {
        if self.has_failed {
            // Again and again, since a peer that is only late sets its ticket back.
            for wait in self.waits.iter().rev() {
                if !self.has_ended(*wait) {
                    self.statuses.give_up(self.rank, wait.peer, wait.ticket);
                }
            }
            return;
        }
        while let Some(&wait) = self.waits.front() {
            if !self.has_ended(wait) {
                // A peer may reach its ticket and then end, so that is asked once more.
                if let Some(error) = self.failure_of(wait.peer)
                    && !self.has_ended(wait)
                {
                    self.fail(&error.blame(wait.peer));
                }
                return;
            }
            self.waits.pop_front();
            self.since = Instant::now();
        }
    }

    fn has_ended(&self, wait: Wait) -> bool {
        self.statuses.has_reached(wait.peer, wait.ticket)
    }

    fn failure_of(&self, peer: usize) -> Option<Error> {
        if self.comm.upgrade().is_some_and(|comm| comm.has_died(peer)) {
            return Some(error!(PeerLost, "rank {peer} has died"));
        }
        let waited = self.since.elapsed();
        let seconds = waited.as_secs_f64();
        (waited >= self.limit).then(|| {
            error!(
                Timeout,
                "waiting for the GPU of rank {peer}: timed out after {seconds:.1} s"
            )
        })
    }

    fn fail(&mut self, error: &Error) {
        self.has_failed = true;
        if let Some(comm) = self.comm.upgrade() {
            comm.poison(error);
        }
    }
}
