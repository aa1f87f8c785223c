//! What the user asks of a cache.

use crate::Result;
use crate::storage::Spec;
use serde::Serialize;
use std::sync::Arc;
use twox_hash::XxHash3_64;
use wholemem_comm::{ensure, error};

/// A slot's index in a fixed cache is 32-bit.
const MAX_SLOTS: u64 = u32::MAX as u64;

/// The settings of a hot-row cache. It holds only rows that are slower to reach than it is: those
/// of other islands, of files, and of host memory under a GPU.
#[derive(Clone, Debug)]
#[must_use]
pub struct Cache {
    size: Size,
    pub(super) hotness: Option<Arc<[f32]>>,
    pub(super) private: bool,
    pub(crate) write_back: bool,
}

#[derive(Clone, Copy, Debug, Serialize)]
enum Size {
    Ratio(f64),
    Bytes(u64),
}

/// A cache's settings, for the ranks to compare.
#[derive(Serialize)]
pub(crate) struct CacheTerms {
    size: Size,
    hotness_hash: Option<u64>,
    private: bool,
    write_back: bool,
}

impl std::fmt::Display for CacheTerms {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let sharing = if self.private { "private" } else { "shared" };
        let kind = if self.write_back { " write-back" } else { "" };
        write!(f, "{sharing}{kind} cache of {:?}", self.size)?;
        match self.hotness_hash {
            Some(hash) => write!(f, " with hotness {:08x}", hash as u32),
            None => Ok(()),
        }
    }
}

impl Cache {
    /// Holds this share of all rows in each island. It learns which are hot from the ids.
    pub fn ratio(ratio: f64) -> Self {
        Self {
            size: Size::Ratio(ratio),
            hotness: None,
            private: false,
            write_back: false,
        }
    }

    /// Holds this many bytes of rows in each island.
    pub fn bytes(bytes: u64) -> Self {
        Self {
            size: Size::Bytes(bytes),
            ..Self::ratio(0.0)
        }
    }

    /// Holds the rows with the greatest `hotness`, which has a value for each row, the same on
    /// every rank.
    pub fn hotness(self, hotness: impl Into<Arc<[f32]>>) -> Self {
        Self {
            hotness: Some(hotness.into()),
            ..self
        }
    }

    /// Gives each rank a cache of the whole size, where the island would share one.
    pub fn private(self, private: bool) -> Self {
        Self { private, ..self }
    }

    /// For a table in host memory that is trained. Each rank keeps its own hot rows on its GPU,
    /// and their optimizer states beside them, and steps change them there. Without a hotness it
    /// learns from the steps. The table's gathers are collective, and it has views only inside a
    /// [`Table::edit`](crate::Table::edit).
    pub fn write_back(self, write_back: bool) -> Self {
        Self { write_back, ..self }
    }

    /// Checks the settings, for a table of `rows`.
    pub(crate) fn check(&self, rows: u64) -> Result<CacheTerms> {
        if let Size::Ratio(ratio) = self.size {
            ensure!(
                (0.0..=1.0).contains(&ratio),
                InvalidInput,
                "a cache's ratio lies between 0 and 1, not at {ratio}"
            );
        }
        let mut hotness_hash = None;
        if let Some(hotness) = &self.hotness {
            ensure!(
                hotness.len() as u64 == rows,
                InvalidInput,
                "the hotness has {} values for {rows} rows",
                hotness.len()
            );
            if let Some(row) = hotness.iter().position(|value| value.is_nan()) {
                return Err(error!(InvalidInput, "the hotness of row {row} is NaN"));
            }
            hotness_hash = Some(XxHash3_64::oneshot(bytemuck::cast_slice(hotness)));
        }
        Ok(CacheTerms {
            size: self.size,
            hotness_hash,
            private: self.private,
            write_back: self.write_back,
        })
    }

    /// The rows that `rank` holds.
    pub(super) fn share(&self, spec: &Spec, rank: usize) -> u64 {
        let shares = match self.private {
            true => 1,
            false => spec.island.size_around(rank) as u64,
        };
        self.capacity(spec).div_ceil(shares)
    }

    /// The rows that a whole island holds.
    pub(super) fn capacity(&self, spec: &Spec) -> u64 {
        let rows = match self.size {
            Size::Ratio(ratio) => (spec.rows() as f64 * ratio).ceil() as u64,
            Size::Bytes(bytes) => bytes / spec.format.bytes() as u64,
        };
        rows.min(spec.rows()).min(MAX_SLOTS)
    }
}
