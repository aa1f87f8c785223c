//! Host bytes through an object of `_transports.py`, so that the wheel links neither MPI nor gloo.

use crate::call::interrupt;
use pyo3::exceptions::PyException;
use pyo3::ffi;
use pyo3::prelude::*;
use std::mem::ManuallyDrop;
use wholemem_comm::{Deadline, Message, Process, Result, Transport, error};

pub struct PythonTransport {
    /// A forked process never drops it: gloo would wait for threads that only the parent has.
    object: ManuallyDrop<Py<PyAny>>,
    process: Process,
    rank: usize,
    size: usize,
}

impl PythonTransport {
    pub fn new(object: Bound<PyAny>) -> PyResult<Self> {
        Ok(Self {
            rank: object.getattr("rank")?.extract()?,
            size: object.getattr("size")?.extract()?,
            object: ManuallyDrop::new(object.unbind()),
            process: Process::current(),
        })
    }
}

impl Drop for PythonTransport {
    fn drop(&mut self) {
        if !self.process.forked() {
            // SAFETY: it is not used again.
            unsafe { ManuallyDrop::drop(&mut self.object) }
        }
    }
}

fn attached<T>(work: impl FnOnce(Python) -> PyResult<T>) -> Result<T> {
    let failed = |py: Python, raised: PyErr| {
        if !raised.is_instance_of::<PyException>(py) {
            interrupt(raised);
            return error!(Interrupted, "interrupted");
        }
        let (value, error) = (raised.value(py), error!(PeerLost, "{}", raised.value(py)));
        value
            .getattr("rank")
            .and_then(|rank| rank.extract())
            .map_or(error.clone(), |rank| error.blame(rank))
    };
    let outcome = Python::try_attach(|py| work(py).map_err(|raised| failed(py, raised)));
    outcome.unwrap_or_else(|| Err(error!(Interrupted, "Python is shutting down")))
}

impl Transport for PythonTransport {
    fn name(&self) -> &'static str {
        "Python"
    }

    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.size
    }

    unsafe fn exchange(
        &self,
        sends: &[Message],
        receives: &[Message],
        deadline: &Deadline,
    ) -> Result<()> {
        const WRITABLE: std::ffi::c_int = 0x200;
        let start = |py: Python| {
            let lend = |message: &Message| {
                // SAFETY: the caller keeps the bytes valid until the transfers end, and for good if they fail.
                let view = unsafe {
                    Bound::from_owned_ptr_or_err(
                        py,
                        ffi::PyMemoryView_FromMemory(
                            message.address as _,
                            message.len as _,
                            WRITABLE,
                        ),
                    )
                };
                Ok((message.peer, message.tag, view?))
            };
            let [sends, receives] = [sends, receives]
                .map(|messages| messages.iter().map(lend).collect::<PyResult<Vec<_>>>());
            self.object.call_method1(py, "start", (sends?, receives?))
        };
        let mut awaited: Option<usize> = None;
        let outcome = attached(start).and_then(|poll| {
            deadline.until(|| {
                awaited = attached(|py| poll.call0(py)?.extract(py))?;
                Ok(awaited.is_none())
            })
        });
        outcome.map_err(|error| {
            _ = attached(|py| self.object.call_method0(py, "abort"));
            awaited
                .filter(|_| error.rank().is_none())
                .map_or(error.clone(), |peer| error.blame(peer))
        })
    }

    fn keeps_buffers_on_failure(&self) -> bool {
        true
    }
}
