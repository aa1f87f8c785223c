//! File formats and checkpoints.

mod checkpoint;
mod files;

pub use checkpoint::{Checkpoint, Snapshot};
pub use files::Files;

use std::hash::{BuildHasher, RandomState};

/// A number that no other save or export draws.
fn unique_number() -> u64 {
    RandomState::new().hash_one((std::time::SystemTime::now(), std::process::id()))
}
