//! Threads that run Python's blocking waits. Python starts none of its own once the main thread has
//! returned, and a program may still save then.

use parking_lot::Mutex;
use pyo3::prelude::*;
use std::sync::Arc;
use std::sync::mpsc::{Sender, channel};
use wholemem_comm::Helper;

struct Job {
    work: Py<PyAny>,
    /// The way to the thread that runs it.
    thread: Sender<Job>,
    _running: Helper,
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
        std::thread::Builder::new().name("wholemem-wait".into()).spawn(move || {
            for Job { work, thread, _running } in jobs {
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
        let job = Job { work, thread: thread.clone(), _running: Helper::enter() };
        thread.send(job).map_err(|_| pyo3::exceptions::PyRuntimeError::new_err("a waiting thread has ended"))
    }
}
