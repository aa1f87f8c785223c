//! Moves host bytes through an object of `_transports.py`, so that the wheel links neither MPI nor
//! gloo.

use crate::call::interrupt;
use pyo3::exceptions::PyException;
use pyo3::ffi;
use pyo3::prelude::*;
use std::ffi::{c_char, c_int};
use std::mem::ManuallyDrop;
use wholemem_comm::{Deadline, Error, Message, Process, Result, Transport, error};

const PYBUF_WRITE: c_int = 0x200;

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

    /// Starts the transfers, and polls until they end. An error blames the peer that was awaited.
    ///
    /// # Safety
    /// As for [`Transport::exchange`].
    unsafe fn start_and_wait(
        &self,
        sends: &[Message],
        receives: &[Message],
        deadline: &Deadline,
    ) -> Result<()> {
        let poll = attached(|py| {
            // SAFETY: passed on from the caller.
            let sends = unsafe { lend(py, sends) }?;
            // SAFETY: as above.
            let receives = unsafe { lend(py, receives) }?;
            self.object.call_method1(py, "start", (sends, receives))
        })?;
        let mut awaited_peer: Option<usize> = None;
        let result = deadline.until(|| {
            awaited_peer = attached(|py| poll.call0(py)?.extract(py))?;
            Ok(awaited_peer.is_none())
        });
        result.map_err(|error| match awaited_peer {
            Some(peer) if error.rank().is_none() => error.blame(peer),
            _ => error,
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

/// A message as Python takes it: the tuple `(peer, tag, memoryview)`.
type PythonMessage<'py> = (usize, u32, Bound<'py, PyAny>);

/// Lends the messages' bytes to Python, without a copy.
///
/// # Safety
/// The bytes stay valid until the transfers end, and for good if they fail.
unsafe fn lend<'py>(py: Python<'py>, messages: &[Message]) -> PyResult<Vec<PythonMessage<'py>>> {
    let mut lent = Vec::with_capacity(messages.len());
    for message in messages {
        let bytes = message.address as *mut c_char;
        // SAFETY: the caller vouches for the bytes, and the call returns a new reference or null.
        let view = unsafe {
            let view = ffi::PyMemoryView_FromMemory(bytes, message.len as isize, PYBUF_WRITE);
            Bound::from_owned_ptr_or_err(py, view)
        }?;
        lent.push((message.peer, message.tag, view));
    }
    Ok(lent)
}

/// Runs `work` with the GIL, and turns what it raises into an error.
fn attached<T>(work: impl FnOnce(Python) -> PyResult<T>) -> Result<T> {
    match Python::try_attach(|py| work(py).map_err(|raised| to_error(py, raised))) {
        Some(result) => result,
        None => Err(error!(Interrupted, "Python is shutting down")),
    }
}

fn to_error(py: Python, raised: PyErr) -> Error {
    // KeyboardInterrupt and SystemExit must reach the caller as they are.
    if !raised.is_instance_of::<PyException>(py) {
        interrupt(raised);
        return error!(Interrupted, "interrupted");
    }
    let exception = raised.value(py);
    let error = error!(PeerLost, "{exception}");
    if let Ok(rank) = exception.getattr("rank")
        && let Ok(rank) = rank.extract()
    {
        return error.blame(rank);
    }
    error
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
        // SAFETY: passed on from the caller.
        let result = unsafe { self.start_and_wait(sends, receives, deadline) };
        if result.is_err() {
            _ = attached(|py| self.object.call_method0(py, "abort"));
        }
        result
    }

    fn keeps_buffers_on_failure(&self) -> bool {
        true
    }
}
