//! Training.

pub(crate) mod optimizer;
