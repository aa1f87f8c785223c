//! The end of the interpreter.
//!
//! If a thread asks for the GIL after the interpreter has ended, Python unwinds its stack. That
//! aborts the process if the stack has Rust frames, so no thread may be in our code by then.

use crate::{call, waiters};
use pyo3::prelude::*;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::*};
use std::thread::{self, ThreadId};
use std::time::Duration;
use wholemem_comm::{Deadline, Helper, Process, Result};

/// An interrupted call ends within milliseconds, unless it is in the middle of long work.
const CALLS_TIMEOUT: Duration = Duration::from_secs(30);
/// Once no call is left, each wait has just ended or was aborted. gloo never wakes an aborted wait
/// whose message had partly arrived, and such a thread does no harm.
const WAITS_TIMEOUT: Duration = Duration::from_secs(3);

/// The thread that ends the interpreter, once it has begun to.
static EXITING: OnceLock<ThreadId> = OnceLock::new();
/// The number of Python threads that are inside a call.
static CALLS: AtomicUsize = AtomicUsize::new(0);

/// Whether this is a daemon thread of an interpreter that is ending.
pub fn left_behind() -> bool {
    match EXITING.get() {
        Some(&exiting) => exiting != thread::current().id(),
        None => false,
    }
}

fn park_if_left_behind() {
    if left_behind() {
        CALLS.fetch_sub(1, AcqRel);
        loop {
            thread::park();
        }
    }
}

/// Runs `work` without the GIL. A thread that is left behind never returns.
pub fn detach<T: Send>(py: Python, work: impl FnOnce() -> T + Send) -> T {
    CALLS.fetch_add(1, AcqRel);
    let result = py.detach(|| {
        park_if_left_behind();
        let result = work();
        park_if_left_behind();
        result
    });
    CALLS.fetch_sub(1, AcqRel);
    result
}

fn wait_for_other_threads() -> Result<()> {
    // This wait is itself a call.
    Deadline::after(CALLS_TIMEOUT).until(|| Ok(CALLS.load(Acquire) == 1))?;
    // Helpers have deadlines of their own, and Ctrl-C ends this wait.
    Helper::await_all(&Deadline::after(Duration::MAX))?;
    Deadline::after(WAITS_TIMEOUT).until(|| Ok(Process::any_fork() || waiters::all_idle()))
}

/// Ends the calls of daemon threads, and lets prefetches finish, since other ranks need their rows.
#[pyfunction]
pub fn prepare_exit(py: Python) {
    EXITING.get_or_init(|| thread::current().id());
    _ = call::detached(py, wait_for_other_threads);
}

/// Whether a group of this process has failed.
#[pyfunction]
pub fn any_poisoned() -> bool {
    wholemem_comm::any_poisoned()
}
