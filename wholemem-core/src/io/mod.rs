//! File formats and checkpoints.

mod checkpoint;
mod files;

pub use checkpoint::{Blob, BlobRead, Checkpoint, RowMove, Snapshot};
pub use files::Files;
