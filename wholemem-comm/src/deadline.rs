//! The one way to wait: polling, with a deadline.

use crate::node::Board;
use crate::{Result, ensure, error};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

static INTERRUPT: OnceLock<fn() -> bool> = OnceLock::new();

/// Installs a check that long waits call now and then. When it returns true the wait ends in an error.
pub fn set_interrupt(check: fn() -> bool) {
    INTERRUPT.get_or_init(|| check);
}

/// Short waits are the common case, and a sleep would cost more than they last.
const YIELD_FOR: Duration = Duration::from_millis(2);
const CHECK_EVERY: Duration = Duration::from_millis(20);

/// How long each wait may last, and whose failure ends it early.
#[derive(Clone)]
pub struct Deadline {
    limit: Duration,
    /// The node's board, and the number of the call that its ranks must still finish.
    watch: Option<(Arc<Board>, u64)>,
    /// Set by another thread that has given up on the call.
    abandoned: Option<Arc<AtomicBool>>,
}

impl Deadline {
    /// Waits of at most `limit` each.
    pub fn after(limit: Duration) -> Self {
        Self {
            limit,
            watch: None,
            abandoned: None,
        }
    }

    pub(crate) fn of_call(self, board: Option<&Arc<Board>>, call: u64) -> Self {
        Self {
            watch: board.map(|board| (board.clone(), call)),
            abandoned: Some(Arc::default()),
            ..self
        }
    }

    /// Ends the waits of every thread that works on the same call.
    pub fn abandon(&self) {
        self.abandoned
            .iter()
            .for_each(|flag| flag.store(true, Relaxed));
    }

    /// The time that one wait may take.
    pub fn limit(&self) -> Duration {
        self.limit
    }

    pub(crate) fn extended(&self, extra: Duration) -> Self {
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
        ensure!(
            !abandoned && !INTERRUPT.get().is_some_and(|interrupted| interrupted()),
            Interrupted,
            "interrupted"
        );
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
                if let Some((board, call)) = &self.watch {
                    board.check_peers(*call)?;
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
