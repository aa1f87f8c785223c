//! The one way to wait: polling, with a deadline.

use crate::node::Board;
use crate::{Result, ensure, error};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

static INTERRUPT: OnceLock<fn() -> bool> = OnceLock::new();

/// Installs a check that long waits call now and then. When it returns true, the wait fails.
pub fn set_interrupt(check: fn() -> bool) {
    INTERRUPT.get_or_init(|| check);
}

/// Short waits are the common case, and a sleep would cost more than they last.
const YIELD_FOR: Duration = Duration::from_millis(2);
const CHECK_EVERY: Duration = Duration::from_millis(20);

/// Whether the process has begun to end.
static EXITING: AtomicBool = AtomicBool::new(false);

/// Ends the waits of every [`Deadline::until_exit`].
pub(crate) fn note_exit() {
    EXITING.store(true, Relaxed);
}

/// A call that the ranks of a node must still finish.
#[derive(Clone)]
struct Watch {
    board: Arc<Board>,
    call: u64,
}

/// How long each wait may last, and whose failure ends it early.
#[derive(Clone)]
pub struct Deadline {
    limit: Duration,
    watch: Option<Watch>,
    /// Set by another thread that has given up on the work.
    abandoned: Option<Arc<AtomicBool>>,
    ends_at_exit: bool,
}

impl Deadline {
    /// Waits of at most `limit` each.
    pub fn after(limit: Duration) -> Self {
        Self {
            limit,
            watch: None,
            abandoned: None,
            ends_at_exit: false,
        }
    }

    /// For background work that can be abandoned, and that the end of the process does not wait
    /// for.
    pub fn until_exit(mut self) -> Self {
        self.abandoned.get_or_insert_default();
        self.ends_at_exit = true;
        self
    }

    pub(crate) fn of_call(mut self, board: Option<&Arc<Board>>, call: u64) -> Self {
        self.watch = board.cloned().map(|board| Watch { board, call });
        self.abandoned.get_or_insert_default();
        self
    }

    /// Ends the waits of every thread that works on the same call.
    pub fn abandon(&self) {
        if let Some(abandoned) = &self.abandoned {
            abandoned.store(true, Relaxed);
        }
    }

    /// The time that one wait may take.
    pub fn limit(&self) -> Duration {
        self.limit
    }

    /// The same, with waits that may take `extra` longer.
    pub fn extended(&self, extra: Duration) -> Self {
        Self {
            limit: self.limit.saturating_add(extra),
            ..self.clone()
        }
    }

    /// Fails if the user, or another thread of the call, has given up.
    pub fn check_interrupt(&self) -> Result<()> {
        let abandoned = self
            .abandoned
            .as_ref()
            .is_some_and(|flag| flag.load(Relaxed));
        let exiting = self.ends_at_exit && EXITING.load(Relaxed);
        let interrupted = abandoned || exiting || INTERRUPT.get().is_some_and(|check| check());
        ensure!(!interrupted, Interrupted, "interrupted");
        Ok(())
    }

    /// Polls until `ready` gives a value.
    pub fn wait<T>(&self, mut ready: impl FnMut() -> Result<Option<T>>) -> Result<T> {
        if let Some(value) = ready()? {
            return Ok(value);
        }
        let start = Instant::now();
        let mut next_check = CHECK_EVERY;
        loop {
            let waited = start.elapsed();
            if waited < YIELD_FOR {
                std::thread::yield_now();
            } else {
                std::thread::sleep((waited / 200).min(Duration::from_millis(2)));
            }
            if let Some(value) = ready()? {
                return Ok(value);
            }
            if waited >= next_check {
                next_check = waited + CHECK_EVERY;
                if let Some(watch) = &self.watch {
                    watch.board.check_peers(watch.call)?;
                }
                self.check_interrupt()?;
            }
            if waited >= self.limit {
                return Err(error!(
                    Timeout,
                    "timed out after {:.1} s",
                    waited.as_secs_f64()
                ));
            }
        }
    }

    /// Polls until `done` holds.
    pub fn until(&self, mut done: impl FnMut() -> Result<bool>) -> Result<()> {
        self.wait(|| Ok(done()?.then_some(())))
    }
}
