//! The end of the interpreter. Python ends a thread that asks for the GIL after that by unwinding its
//! stack, which aborts the process if Rust is on it. So no thread may be left in our code by then.

use pyo3::prelude::*;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::*};
use std::thread::ThreadId;
use std::time::Duration;
use wholemem_comm::{Deadline, Helper, Process};

/// An interrupted call ends within milliseconds, unless it is in the middle of long work.
const PATIENCE_WITH_CALLS: Duration = Duration::from_secs(30);
/// With no call left, a wait has just ended or was aborted. gloo never wakes an aborted one whose message
/// had partly arrived, and such a thread does no harm.
const PATIENCE_WITH_WAITS: Duration = Duration::from_secs(3);

/// The thread that ends the interpreter, once it has begun to.
static EXITING: OnceLock<ThreadId> = OnceLock::new();
/// Python threads that are inside a call.
static CALLS: AtomicUsize = AtomicUsize::new(0);

/// Whether this is a daemon thread of an interpreter that is ending.
pub fn left_behind() -> bool {
    EXITING
        .get()
        .is_some_and(|&thread| thread != std::thread::current().id())
}

/// Runs `work` without the GIL. A thread that is left behind never returns.
pub fn detach<T: Send>(py: Python, work: impl FnOnce() -> T + Send) -> T {
    let stop_if_left_behind = || {
        if left_behind() {
            CALLS.fetch_sub(1, AcqRel);
            loop {
                std::thread::park();
            }
        }
    };
    CALLS.fetch_add(1, AcqRel);
    let outcome = py.detach(|| {
        stop_if_left_behind();
        let outcome = work();
        stop_if_left_behind();
        outcome
    });
    CALLS.fetch_sub(1, AcqRel);
    outcome
}

/// Ends the calls of daemon threads, and lets prefetches finish, since other ranks need their rows.
#[pyfunction]
pub fn prepare_exit(py: Python) {
    EXITING.get_or_init(|| std::thread::current().id());
    // Helpers have deadlines of their own, and Ctrl-C ends this wait.
    _ = crate::call::detached(py, || {
        Deadline::after(PATIENCE_WITH_CALLS).until(|| Ok(CALLS.load(Acquire) == 1))?;
        Helper::await_all(&Deadline::after(Duration::MAX))?;
        Deadline::after(PATIENCE_WITH_WAITS)
            .until(|| Ok(Process::any_fork() || crate::waiters::all_idle()))
    });
}

/// Whether a group of this process has failed.
#[pyfunction]
pub fn any_poisoned() -> bool {
    wholemem_comm::any_poisoned()
}
