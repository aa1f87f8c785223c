//! Calling the store from Python: without the GIL, open to Ctrl-C, and with errors as exceptions.

use crate::exit;
use pyo3::prelude::*;
use std::cell::{Cell, RefCell};
use std::str::FromStr;
use wholemem_core::{Error, Result};

thread_local! {
    /// False on the store's own threads, which must not wait for the GIL.
    static CALLED_FROM_PYTHON: Cell<bool> = const { Cell::new(false) };
    /// What a signal handler raised during the current call.
    static RAISED: RefCell<Option<PyErr>> = const { RefCell::new(None) };
}

/// Runs Python's signal handlers, and says whether one raised or the interpreter is ending.
pub fn interrupted() -> bool {
    if CALLED_FROM_PYTHON.get() {
        if exit::left_behind() {
            return true;
        }
        if let Some(Err(raised)) = Python::try_attach(|py| py.check_signals()) {
            interrupt(raised);
        }
    }
    RAISED.with_borrow(Option::is_some)
}

/// Makes the current call end by raising `raised`.
pub fn interrupt(raised: PyErr) {
    RAISED.set(Some(raised));
}

/// Runs `work` without the GIL. An interrupt takes the place of its result.
pub fn detached<T: Send>(py: Python, work: impl FnOnce() -> Result<T> + Send) -> PyResult<T> {
    let previous = CALLED_FROM_PYTHON.replace(true);
    let result = exit::detach(py, work);
    CALLED_FROM_PYTHON.set(previous);
    if let Some(raised) = RAISED.take() {
        return Err(raised);
    }
    result.map_err(exception)
}

/// The Python exception for `error`.
pub fn exception(error: Error) -> PyErr {
    Python::attach(|py| match build_exception(py, &error) {
        Ok(value) => PyErr::from_value(value),
        Err(failure) => failure,
    })
}

fn build_exception<'py>(py: Python<'py>, error: &Error) -> PyResult<Bound<'py, PyAny>> {
    let kind = format!("{:?}", error.kind());
    let errors = py.import("wholemem._errors")?;
    errors.call_method1("build", (kind, error.to_string(), error.rank()))
}

pub fn parse<T: FromStr<Err = Error>>(name: &str) -> PyResult<T> {
    name.parse().map_err(exception)
}
