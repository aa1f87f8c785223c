//! Calling the store from Python: without the GIL, open to Ctrl-C, and with errors as exceptions.

use crate::exit;
use pyo3::prelude::*;
use std::cell::{Cell, RefCell};
use wholemem_core::{Error, Result};

thread_local! {
    /// The store's own threads must not wait for the GIL.
    static CALLED_FROM_PYTHON: Cell<bool> = const { Cell::new(false) };
    /// What a signal handler raised during the current call.
    static RAISED: RefCell<Option<PyErr>> = const { RefCell::new(None) };
}

/// Runs Python's signal handlers, and says whether one raised or the interpreter is ending.
pub fn interrupted() -> bool {
    if CALLED_FROM_PYTHON.get() && exit::left_behind() {
        return true;
    }
    if CALLED_FROM_PYTHON.get()
        && let Some(Err(raised)) = Python::try_attach(|py| py.check_signals())
    {
        return interrupt(raised);
    }
    RAISED.with_borrow(Option::is_some)
}

/// Has the current call end with `raised`.
pub fn interrupt(raised: PyErr) -> bool {
    RAISED.set(Some(raised));
    true
}

pub fn detached<T: Send>(py: Python, work: impl FnOnce() -> Result<T> + Send) -> PyResult<T> {
    let outer = CALLED_FROM_PYTHON.replace(true);
    let outcome = exit::detach(py, work);
    CALLED_FROM_PYTHON.set(outer);
    RAISED
        .take()
        .map_or_else(|| outcome.map_err(exception), Err)
}

pub fn exception(error: Error) -> PyErr {
    let arguments = (
        format!("{:?}", error.kind()),
        error.to_string(),
        error.rank(),
    );
    Python::attach(|py| {
        match py
            .import("wholemem._errors")
            .and_then(|module| module.call_method1("build", arguments))
        {
            Ok(value) => PyErr::from_value(value),
            Err(failure) => failure,
        }
    })
}

pub fn parse<T: std::str::FromStr<Err = Error>>(name: &str) -> PyResult<T> {
    name.parse().map_err(exception)
}
