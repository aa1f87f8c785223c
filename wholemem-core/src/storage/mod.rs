//! Where a table's rows lie.

pub(crate) mod batch;
pub(crate) mod cache;
pub(crate) mod layout;
pub(crate) mod local;
pub(crate) mod store;
pub(crate) mod uses;

use crate::table::*;
