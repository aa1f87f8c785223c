//! File formats and checkpoints.

pub(crate) mod checkpoint;
pub(crate) mod files;
