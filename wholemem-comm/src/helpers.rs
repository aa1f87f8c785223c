//! Counts the background threads, so that a process can let them finish before it exits.

use crate::{Deadline, Process, Result};
use std::sync::atomic::{AtomicUsize, Ordering::*};

static RUNNING: AtomicUsize = AtomicUsize::new(0);

/// Held by a background thread for as long as it works.
pub struct Helper(());

impl Helper {
    /// Counts one more thread.
    pub fn enter() -> Self {
        RUNNING.fetch_add(1, AcqRel);
        Self(())
    }

    /// Waits until no background thread works. A forked process does not wait: it has its parent's
    /// count, but not the threads.
    pub fn await_all(deadline: &Deadline) -> Result<()> {
        crate::deadline::note_exit();
        deadline.until(|| Ok(Process::any_fork() || RUNNING.load(Acquire) == 0))
    }
}

impl Drop for Helper {
    fn drop(&mut self) {
        RUNNING.fetch_sub(1, AcqRel);
    }
}
