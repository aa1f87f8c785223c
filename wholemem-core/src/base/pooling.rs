//! The ways to make one row of several.

use super::named;
use serde::{Deserialize, Serialize};

/// What a pool makes of a bag's rows, column by column. A bag without rows gives zeros.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Pooling {
    /// Their sum, each times its weight if there are weights.
    Sum,
    /// Their sum, divided by their number. Padding does not count.
    Mean,
    /// The greatest of them, or NaN if any is.
    Max,
}

named!(Pooling, "mode": Sum "sum", Mean "mean", Max "max");
