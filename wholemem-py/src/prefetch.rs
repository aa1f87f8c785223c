//! A gather or pool that is under way.

use crate::array::{Raw, options};
use crate::call::detached;
use parking_lot::Mutex;
use pyo3::prelude::*;

#[pyclass(frozen)]
pub struct Prefetch {
    pending: Mutex<Option<wholemem_core::Prefetch<Raw>>>,
    _arrays: Py<PyAny>,
}

impl Prefetch {
    pub fn new(pending: wholemem_core::Prefetch<Raw>, arrays: Bound<PyAny>) -> Self {
        Self {
            pending: Mutex::new(Some(pending)),
            _arrays: arrays.unbind(),
        }
    }
}

#[pymethods]
impl Prefetch {
    fn wait(&self, py: Python, stream: usize) -> PyResult<()> {
        detached(py, || {
            if let Some(pending) = self.pending.lock().take() {
                pending.wait_with(&options(stream, false))?;
            }
            Ok(())
        })
    }
}

impl Drop for Prefetch {
    /// The work may need the GIL to end.
    fn drop(&mut self) {
        if let Some(pending) = self.pending.get_mut().take() {
            Python::try_attach(|py| crate::exit::detach(py, || drop(pending)));
        }
    }
}
