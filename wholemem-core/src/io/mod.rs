//! File formats and checkpoints.

mod checkpoint;
mod files;

pub use checkpoint::{Checkpoint, Snapshot};
pub use files::Files;
