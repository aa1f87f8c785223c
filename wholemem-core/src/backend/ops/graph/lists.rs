//! Where the neighbour lists of one edge type lie.

use crate::backend::cuda::kernel_struct;
use crate::backend::ops::racy;
use crate::memory::{HostSpan, HostSpanMut, Span};
use bytemuck::{Pod, Zeroable};
use serde::{Deserialize, Serialize};
use std::ops::Range;

const SCAN_START_BYTES: usize = 512;

/// An edge of a list, whose node is its target.
#[derive(Clone, Copy, Default)]
pub(super) struct Edge {
    pub source: u64,
    pub id: u64,
}

/// The 32-bit words of a list's entry: those of the source, and then those of the edge's id, each
/// with the low word first. They lie together so that a draw reads memory once.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct EntryFormat {
    /// With none, every edge is a loop.
    pub source_words: u64,
    /// With none, an edge's id is its position among all edges.
    pub id_words: u64,
}
kernel_struct!(EntryFormat: source_words, id_words);

impl EntryFormat {
    /// The words that every number below `count` fits in.
    pub fn words_below(count: u64) -> u64 {
        if count <= 1 << 32 { 1 } else { 2 }
    }

    #[inline(always)]
    pub fn words(self) -> usize {
        (self.source_words + self.id_words) as usize
    }

    /// `absent` gives the fields that an entry leaves out.
    #[inline(always)]
    pub(super) fn read(self, entries: HostSpan<u32>, index: usize, absent: Edge) -> Edge {
        let field = |first: usize, words, absent| match words {
            0 => absent,
            1 => u64::from(entries.get(first)),
            _ => u64::from(entries.get(first)) | u64::from(entries.get(first + 1)) << 32,
        };
        let first = index * self.words();
        Edge {
            source: field(first, self.source_words, absent.source),
            id: field(first + self.source_words as usize, self.id_words, absent.id),
        }
    }

    #[inline(always)]
    pub(super) fn write(self, entries: HostSpanMut<u32>, index: usize, edge: Edge) {
        let mut next = index * self.words();
        for (value, words) in [(edge.source, self.source_words), (edge.id, self.id_words)] {
            for word in 0..words {
                entries.set(next, (value >> (32 * word)) as u32);
                next += 1;
            }
        }
    }
}

/// The lists of the nodes that one rank owns. Its spans are null unless this rank maps them.
#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub(crate) struct ListShard {
    pub first_node: u64,
    pub first_edge: u64,
    pub edges: u64,
    /// For each node, the position among all edges of its list's first.
    pub offsets: Span<u64>,
    pub entries: Span<u32>,
    /// For each edge, the sum of its list's weights up to and with its own.
    pub weights: Span<u64>,
    pub times: Span<i64>,
}
kernel_struct!(ListShard: first_node, first_edge, edges, offsets, entries, weights, times);

#[repr(C)]
#[derive(Clone, Copy)]
pub(crate) struct Lists {
    /// By rank.
    pub shards: Span<ListShard>,
    pub format: EntryFormat,
}
kernel_struct!(Lists: shards, format);

impl Lists {
    /// Lends the lists to the CPU.
    pub(super) fn on_host<R>(&self, work: impl FnOnce(HostLists) -> R) -> R {
        let format = self.format;
        self.shards
            .on_host()
            .read(|shards| work(HostLists { shards, format }))
    }
}

/// [`Lists`] that the CPU can read.
#[derive(Clone, Copy)]
pub(super) struct HostLists<'a> {
    shards: &'a [ListShard],
    format: EntryFormat,
}

impl<'a> HostLists<'a> {
    #[inline(always)]
    pub fn shard_of(self, node: u64) -> &'a ListShard {
        &self.shards[self.shards[1..].partition_point(|shard| shard.first_node <= node)]
    }

    #[inline(always)]
    pub fn prefetch(self, node: u64) {
        let shard = self.shard_of(node);
        racy::prefetch(shard.offsets.address() + 8 * (node - shard.first_node), 16);
    }

    /// Empty unless this rank maps it.
    #[inline(always)]
    pub fn list(self, node: u64) -> List<'a> {
        let shard = self.shard_of(node);
        let mut list = List {
            shard,
            format: self.format,
            node,
            begin: 0,
            len: 0,
        };
        if shard.offsets.is_null() {
            return list;
        }
        let offsets = shard.offsets.on_host();
        let row = (node - shard.first_node) as usize;
        let end = if row + 1 < offsets.len() {
            offsets.get(row + 1) - shard.first_edge
        } else {
            shard.edges
        };
        list.begin = offsets.get(row) - shard.first_edge;
        list.len = end - list.begin;
        list
    }
}

/// The edges into one node. Its methods take positions in the list.
#[derive(Clone, Copy)]
pub(super) struct List<'a> {
    shard: &'a ListShard,
    format: EntryFormat,
    node: u64,
    /// Where it begins in its shard.
    begin: u64,
    pub len: u64,
}

impl List<'_> {
    /// The position of its first edge among all edges.
    #[inline(always)]
    pub fn first_edge(&self) -> u64 {
        self.shard.first_edge + self.begin
    }

    #[inline(always)]
    pub fn edge(&self, position: u64) -> Edge {
        let absent = Edge {
            source: self.node,
            id: self.first_edge() + position,
        };
        let index = (self.begin + position) as usize;
        self.format
            .read(self.shard.entries.on_host(), index, absent)
    }

    /// Tells `visit` each of these positions, and its edge's source.
    #[inline(always)]
    pub fn for_each_source(&self, positions: Range<u64>, mut visit: impl FnMut(u64, u64)) {
        if self.format.source_words != 1 {
            return positions.for_each(|position| visit(position, self.edge(position).source));
        }
        let words = self.format.words();
        let word_of = |position| (self.begin + position) as usize * words;
        let part = word_of(positions.start)..word_of(positions.end);
        self.shard.entries.on_host().slice(part).read(|entries| {
            for (position, entry) in positions.zip(entries.chunks_exact(words)) {
                visit(position, u64::from(entry[0]));
            }
        });
    }

    /// Asks for the start of the list. The CPU follows a scan from there by itself.
    #[inline(always)]
    pub fn prefetch_for_scan(&self) {
        let entry_bytes = 4 * self.format.words();
        let start = self.shard.entries.address() + self.begin * entry_bytes as u64;
        racy::prefetch(start, SCAN_START_BYTES.min(self.len as usize * entry_bytes));
    }

    #[inline(always)]
    pub fn prefetch(&self, position: u64) {
        let offset = (self.begin + position) * 4 * self.format.words() as u64;
        racy::prefetch(self.shard.entries.address() + offset, 1);
    }

    pub fn times(&self) -> Option<HostSpan<i64>> {
        let times = self.shard.times;
        (!times.is_null()).then(|| self.part_of(times))
    }

    /// The running sums of its weights.
    #[inline]
    pub fn weights(&self) -> HostSpan<u64> {
        self.part_of(self.shard.weights)
    }

    #[inline]
    fn part_of<T: Pod>(&self, values: Span<T>) -> HostSpan<T> {
        let begin = self.begin as usize;
        values.on_host().slice(begin..begin + self.len as usize)
    }

    #[inline]
    pub fn weight_before(&self, position: u64) -> u64 {
        match position {
            0 => 0,
            _ => self.weights().get(position as usize - 1),
        }
    }

    #[inline]
    pub fn weight(&self, position: u64) -> u64 {
        self.weight_before(position + 1) - self.weight_before(position)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::memory::SpanMut;

    #[test]
    fn offsets_and_edge_ids_pass_two_to_the_32() {
        const FIRST: u64 = (1 << 33) - 1;
        let offsets = [FIRST, FIRST + 2];
        for (id_words, last_id) in [(0, FIRST + 2), (2, 5 << 32)] {
            let format = EntryFormat {
                source_words: 1,
                id_words,
            };
            let mut words = [0; 9];
            let entries = SpanMut::of(&mut words);
            let edge = Edge {
                source: 4,
                id: last_id,
            };
            format.write(entries.on_host(), 2, edge);
            let last_shard = ListShard {
                first_node: 10,
                first_edge: FIRST,
                edges: 3,
                offsets: Span::of(&offsets),
                entries: entries.shared(),
                ..ListShard::default()
            };
            let lists = HostLists {
                shards: &[ListShard::default(), last_shard],
                format,
            };
            assert_eq!([9, 10, 11].map(|node| lists.list(node).len), [0, 2, 1]);
            let found = lists.list(11).edge(0);
            assert_eq!((found.source, found.id), (4, last_id));
        }
    }
}
