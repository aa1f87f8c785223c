//! Keeps the panics of parsing libraries from reaching the user.

use crate::Result;
use std::panic::{AssertUnwindSafe, catch_unwind};
use wholemem_comm::error;

/// Calls into a parsing library, and turns its panic into an error. The libraries panic on some
/// damaged files.
///
/// `call` must hold the library's call and nothing else, so that a bug of ours is never reported
/// as a damaged file.
pub(crate) fn call_parser<T>(call: impl FnOnce() -> T) -> Result<T> {
    catch_unwind(AssertUnwindSafe(call)).map_err(|_| error!(Io, "the file is damaged"))
}
