//! What a table is, apart from its memory.

use super::{Layout, Location, Section};
use crate::Result;
use crate::backend::{Array, Misfit, Queue};
use crate::base::{Partition, RowFormat, Shards};
use crate::exchange::Repeats;
use crate::group::Island;
use std::sync::OnceLock;

/// A table's settings, checked and resolved. They never change.
pub(crate) struct Spec {
    pub shape: Vec<u64>,
    pub format: RowFormat,
    /// The format in which gathered rows travel between islands.
    pub wire: RowFormat,
    pub repeats: Repeats,
    pub layout: Layout,
    pub location: Location,
    pub partition: Partition,
    pub shards: Shards,
    /// This rank's island in the table's exchange.
    pub island: Island,
    /// Whether it was given a cache, even one that holds no row.
    pub cached: bool,
    /// Whether its owners keep hot rows in a write-back cache.
    pub writes_back: bool,
    /// The named tables that it holds, if it is a collection's. They are set once.
    pub sections: OnceLock<Vec<Section>>,
}

impl Spec {
    pub fn rows(&self) -> u64 {
        self.shards.rows()
    }

    /// This rank.
    pub fn rank(&self) -> usize {
        self.island.rank()
    }

    /// The key of the first row of this rank's shard.
    pub fn first_key(&self) -> u64 {
        self.shards.starts[self.rank()]
    }

    /// Checks that the encoding can hold each row of `values` that `counts`. They are those of a
    /// batch from the position `first` on.
    pub fn check_encodable(
        &self,
        queue: &Queue,
        values: Array,
        first: usize,
        counts: impl Fn(usize) -> bool + Sync,
    ) -> Result<()> {
        let Some(misfit) = Misfit::first_unencodable(queue, values, self.format, counts)? else {
            return Ok(());
        };
        let position = first + misfit.index / self.format.dim;
        Err(misfit.error(format_args!("the row at position {position}")))
    }

    /// The id of a row of this rank's shard.
    pub fn own_id(&self, row: usize) -> u64 {
        self.shards.id(self.rank(), row as u64)
    }
}
