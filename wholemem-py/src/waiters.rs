//! Threads that run Python's blocking waits.
//!
//! Python starts no threads once the main thread has returned, but a program may still save then.

use parking_lot::Mutex;
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use std::sync::atomic::{AtomicUsize, Ordering::*};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Weak};

static PENDING_WAITS: AtomicUsize = AtomicUsize::new(0);

/// Counts a wait for as long as it lives.
///
/// A wait must not count as a [`wholemem_comm::Helper`]. The process waits for helpers at exit with
/// no time limit, and an aborted wait may never end.
struct PendingWait(());

impl PendingWait {
    fn new() -> Self {
        PENDING_WAITS.fetch_add(1, AcqRel);
        Self(())
    }
}

impl Drop for PendingWait {
    fn drop(&mut self) {
        PENDING_WAITS.fetch_sub(1, AcqRel);
    }
}

/// Whether every wait of this process has ended.
pub fn all_idle() -> bool {
    PENDING_WAITS.load(Acquire) == 0
}

struct Job {
    work: Py<PyAny>,
    /// The queue of the thread that runs this job. It joins the idle threads afterwards.
    thread: Sender<Job>,
    pending: PendingWait,
}

type IdleThreads = Mutex<Vec<Sender<Job>>>;

/// The body of a waiting thread.
fn run_jobs(jobs: Receiver<Job>, idle: Weak<IdleThreads>) {
    for job in jobs {
        let work = job.work;
        Python::try_attach(move |py| {
            _ = work.into_bound(py).call0();
        });
        if let Some(idle) = idle.upgrade() {
            idle.lock().push(job.thread);
        }
        drop(job.pending);
    }
}

/// Its threads end with it.
#[pyclass(frozen)]
#[derive(Default)]
pub struct Waiters {
    idle: Arc<IdleThreads>,
}

impl Waiters {
    fn spawn(&self) -> std::io::Result<Sender<Job>> {
        let (sender, jobs) = channel();
        let idle = Arc::downgrade(&self.idle);
        std::thread::Builder::new()
            .name("wholemem-wait".into())
            .spawn(move || run_jobs(jobs, idle))?;
        Ok(sender)
    }
}

#[pymethods]
impl Waiters {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    /// Calls `work` on another thread. It must catch what it raises.
    fn run(&self, work: Py<PyAny>) -> PyResult<()> {
        let idle = self.idle.lock().pop();
        let thread = match idle {
            Some(thread) => thread,
            None => self.spawn()?,
        };
        let job = Job {
            work,
            thread: thread.clone(),
            pending: PendingWait::new(),
        };
        thread
            .send(job)
            .map_err(|_| PyRuntimeError::new_err("a waiting thread has ended"))
    }
}
