//! Joins and edits. Each ends once: by `finish`, or else by `leave`.

use crate::array::Raw;
use crate::call::detached;
use parking_lot::Mutex;
use pyo3::prelude::*;
use wholemem_core::{Error, ErrorKind};

/// A Python exception, as the other ranks are to get it.
#[derive(FromPyObject)]
pub struct Cause {
    kind: String,
    message: String,
    rank: Option<usize>,
}

impl Cause {
    pub fn into_error(self) -> Error {
        let kind = serde_json::from_value(self.kind.into()).unwrap_or(ErrorKind::InvalidInput);
        let error = Error::new(kind, self.message);
        match self.rank {
            Some(rank) => error.blame(rank),
            None => error,
        }
    }
}

#[pyclass(frozen)]
pub struct Join(Mutex<Option<wholemem_core::Join>>);

impl Join {
    pub fn new(join: wholemem_core::Join) -> Self {
        Self(Mutex::new(Some(join)))
    }
}

#[pymethods]
impl Join {
    fn pause(&self, py: Python, point: u32) -> PyResult<()> {
        detached(py, || match &*self.0.lock() {
            Some(join) => join.pause(point),
            None => Ok(()),
        })
    }

    fn serve(&self, py: Python) -> PyResult<Option<u32>> {
        detached(py, || match &*self.0.lock() {
            Some(join) => join.serve(),
            None => Ok(None),
        })
    }

    fn finish(&self, py: Python) -> PyResult<()> {
        detached(py, || match self.0.lock().take() {
            Some(join) => join.finish(),
            None => Ok(()),
        })
    }

    fn leave(&self, py: Python, cause: Option<Cause>) -> PyResult<()> {
        detached(py, || {
            if let Some(join) = self.0.lock().take() {
                join.leave(cause.map(Cause::into_error).as_ref());
            }
            Ok(())
        })
    }
}

#[pyclass(frozen)]
pub struct Edit(Mutex<Option<wholemem_core::Edit>>);

impl Edit {
    pub fn new(edit: wholemem_core::Edit) -> Self {
        Self(Mutex::new(Some(edit)))
    }
}

#[pymethods]
impl Edit {
    /// Takes the rows with the ids from `first` on, and writes those that this rank owns.
    fn write_local(&self, py: Python, first: usize, values: Raw) -> PyResult<()> {
        detached(py, || match &*self.0.lock() {
            Some(edit) => edit.write_local(first, &values),
            None => Ok(()),
        })
    }

    fn write_rows(&self, py: Python, first: u64, values: Raw) -> PyResult<()> {
        detached(py, || match &*self.0.lock() {
            Some(edit) => edit.write_rows(first, &values),
            None => Ok(()),
        })
    }

    fn require_exact(&self) {
        if let Some(edit) = &mut *self.0.lock() {
            edit.require_exact();
        }
    }

    fn finish(&self, py: Python) -> PyResult<()> {
        detached(py, || match self.0.lock().take() {
            Some(edit) => edit.finish(),
            None => Ok(()),
        })
    }

    fn leave(&self, py: Python, cause: Option<Cause>) -> PyResult<()> {
        detached(py, || {
            if let Some(edit) = self.0.lock().take() {
                edit.leave(cause.map(Cause::into_error).as_ref());
            }
            Ok(())
        })
    }
}
