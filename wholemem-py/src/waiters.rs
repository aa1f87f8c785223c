//! Threads that run Python's blocking waits. Python starts none of its own once the main thread has
//! returned, and a program may still save then.

use parking_lot::Mutex;
use pyo3::prelude::*;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::*};
use std::sync::mpsc::{Sender, channel};

static WAITING: AtomicUsize = AtomicUsize::new(0);

/// Counts a wait for as long as it lives.
struct Counted(());

impl Counted {
    fn new() -> Self {
        WAITING.fetch_add(1, AcqRel);
        Self(())
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        WAITING.fetch_sub(1, AcqRel);
    }
}

/// Whether every wait of this process has ended.
pub fn all_idle() -> bool {
    WAITING.load(Acquire) == 0
}

struct Job {
    work: Py<PyAny>,
    /// The way to the thread that runs it.
    thread: Sender<Job>,
    _counted: Counted,
}

/// Its threads end with it.
#[pyclass(frozen)]
#[derive(Default)]
pub struct Waiters {
    idle: Arc<Mutex<Vec<Sender<Job>>>>,
}

impl Waiters {
    fn spawn(&self) -> std::io::Result<Sender<Job>> {
        let (sender, jobs) = channel::<Job>();
        let idle = Arc::downgrade(&self.idle);
        std::thread::Builder::new()
            .name("wholemem-wait".into())
            .spawn(move || {
                for Job {
                    work,
                    thread,
                    _counted,
                } in jobs
                {
                    Python::try_attach(move |py| drop(work.into_bound(py).call0()));
                    idle.upgrade().inspect(|idle| idle.lock().push(thread));
                }
            })?;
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
        let thread = idle.map_or_else(|| self.spawn(), Ok)?;
        let job = Job {
            work,
            thread: thread.clone(),
            _counted: Counted::new(),
        };
        thread
            .send(job)
            .map_err(|_| pyo3::exceptions::PyRuntimeError::new_err("a waiting thread has ended"))
    }
}
