//! The tables of one edge type, and the list through which operations find their shards.

use crate::Result;
use crate::backend::ops::graph::{EntryFormat, ListShard, Lists, OwnLists};
use crate::memory::{Allocation, SpanMut};
use crate::table::Table;
use bytemuck::Pod;

/// [`ListShard`] says what each table holds. A rank owns the edges of the nodes that it owns.
pub(super) struct Tables {
    pub offsets: Table,
    pub entries: Table,
    pub weights: Option<Table>,
    pub times: Option<Table>,
}

/// The shard of `rank`. It is null if the table is absent, or this rank does not map the shard.
pub(super) fn shard_of<T: Pod>(table: Option<&Table>, rank: usize) -> Result<SpanMut<T>> {
    let Some(table) = table else {
        return Ok(SpanMut::default());
    };
    let shard = table.hold_for_reading()?.shard(rank);
    Ok(shard.map_or(SpanMut::default(), |shard| shard.bytes.cast()))
}

impl Tables {
    /// Those that exist, with their names.
    pub fn parts(&self) -> impl Iterator<Item = (&'static str, &Table)> {
        let parts = [
            ("offsets", Some(&self.offsets)),
            ("entries", Some(&self.entries)),
            ("weights", self.weights.as_ref()),
            ("times", self.times.as_ref()),
        ];
        parts
            .into_iter()
            .filter_map(|(name, table)| Some((name, table?)))
    }

    /// The lists that `rank` owns.
    pub fn lists_of(&self, rank: usize, format: EntryFormat) -> Result<OwnLists> {
        let edges = &self.entries.spec().shards;
        Ok(OwnLists {
            first_node: self.offsets.spec().shards.starts[rank],
            first_edge: edges.starts[rank],
            edges: edges.count(rank) as u64,
            offsets: shard_of(Some(&self.offsets), rank)?,
            entries: shard_of(Some(&self.entries), rank)?,
            weights: shard_of(self.weights.as_ref(), rank)?,
            times: shard_of(self.times.as_ref(), rank)?,
            format,
        })
    }
}

pub(super) struct Relation {
    pub tables: Tables,
    /// For the group's queue.
    pub lists: Lists,
    _shards: Allocation,
}

impl Relation {
    pub fn new(tables: Tables, format: EntryFormat) -> Result<Self> {
        let group = tables.offsets.group();
        let mut shards: Vec<ListShard> = Vec::new();
        for rank in 0..group.size() {
            shards.push(tables.lists_of(rank, format)?.finished());
        }
        let queue = group.queue();
        let allocation = Allocation::new(queue.space(), size_of_val(&shards[..]))?;
        let shards = queue.put(&shards, allocation.bytes().cast())?;
        queue.drain()?;
        Ok(Self {
            tables,
            lists: Lists { shards, format },
            _shards: allocation,
        })
    }
}
