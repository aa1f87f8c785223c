//! Adds the nodes that a hop has drawn to those of its batch, in the order of first appearance.
//!
//! The *items* are the known nodes and then the slots. A table keeps each node's first item, and
//! every item gets a *link*, which is one of these:
//! - an earlier item with the same node;
//! - `NO_INDEX`, for the first item of a known node, whose number is the item's own;
//! - `NUMBERED` plus its number, for the first item of a new node;
//! - `EMPTY_LINK`, for an empty slot.

use super::{LOOKAHEAD, MAX_STRETCHES, MIN_STRETCH, PerBatch, Slot};
use crate::Result;
use crate::backend::Queue;
use crate::backend::cuda::{GpuQueue, Grid, Module, THREADS, kernel_struct};
use crate::backend::ops::{NO_INDEX, NO_KEY, Op, racy};
use crate::base::{in_pieces, mix, windows};
use crate::memory::{Carver, Span, SpanMut};
use bytemuck::{Pod, Zeroable};

pub(super) const EMPTY_LINK: u32 = NO_INDEX - 1;
pub(super) const NUMBERED: u32 = 1 << 31;

/// A table with an entry for every node needs no probing. That is worth clearing this many entries
/// for each item.
const DIRECT_ENTRIES: u64 = 8;
/// A small step lasts as long as its longest probe, so up to this size a hash table is kept sparse.
const SPARSE_TABLE: usize = 1 << 19;

/// The new nodes and the edges in one stretch of slots.
#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub(super) struct Tally {
    pub nodes: u32,
    pub edges: u32,
}
kernel_struct!(Tally: nodes, edges);

/// What the nodes of a batch can be.
#[derive(Clone, Copy)]
pub(crate) struct NodeSpace {
    /// The number of ids, if each batch is one tree, so that ids alone tell its nodes apart.
    pub ids: Option<u64>,
    pub tree_bits: u64,
}

/// The nodes that each batch has already.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub(crate) struct KnownNodes {
    pub nodes: PerBatch<u64>,
    pub counts: Span<u32>,
    /// No count is greater. The slots are the items from this one on.
    pub most: usize,
}
kernel_struct!(KnownNodes: nodes, counts, most);

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub(crate) struct Relabel {
    known: KnownNodes,
    pub slots: PerBatch<Slot>,
    /// The known nodes, and then the new ones.
    pub nodes: PerBatch<u64>,
    table: PerBatch<u32>,
    pub(super) links: PerBatch<u32>,
    pub(super) tallies: PerBatch<Tally>,
    node_counts: SpanMut<u32>,
    edge_counts: SpanMut<u32>,
    pub(super) stretch: usize,
    /// Whether a node's id is its place in the table.
    direct: u64,
    tree_bits: u64,
}
kernel_struct!(Relabel: known, slots, nodes, table, links, tallies, node_counts,
    edge_counts, stretch, direct, tree_bits);

impl Relabel {
    /// Takes the memory that is needed until the edges have been emitted. The caller then fills
    /// the `slots` of each batch.
    pub fn carve(carver: &mut Carver, known: KnownNodes, slots: usize) -> Self {
        let batches = known.counts.len();
        let stretch = slots.div_ceil(MAX_STRETCHES).next_multiple_of(THREADS);
        let stretch = stretch.max(MIN_STRETCH);
        Self {
            known,
            slots: PerBatch::carve(carver, batches, slots),
            links: PerBatch::carve(carver, batches, known.most + slots),
            tallies: PerBatch::carve(carver, batches, slots.div_ceil(stretch).max(1)),
            stretch,
            ..Self::default()
        }
    }

    /// Takes the rest of the memory, which is needed only for as long as its `nodes` are.
    pub fn carve_nodes(self, carver: &mut Carver, space: NodeSpace) -> Self {
        let batches = self.known.counts.len();
        let items = self.links.len;
        let direct = space
            .ids
            .filter(|&ids| ids <= DIRECT_ENTRIES * items as u64);
        let hashed_len = (8 * items).min(SPARSE_TABLE).max(2 * items);
        let table_len = direct.map_or(hashed_len, |ids| ids as usize);
        let most_new = space.ids.unwrap_or(u64::MAX).min(self.slots.len as u64) as usize;
        Self {
            nodes: PerBatch::carve(carver, batches, self.known.most + most_new),
            table: PerBatch::carve(carver, batches, table_len),
            direct: direct.is_some().into(),
            tree_bits: space.tree_bits,
            ..self
        }
    }

    /// Writes each batch's number of nodes, and of edges, to the counts.
    pub fn run(
        &self,
        queue: &Queue,
        node_counts: SpanMut<u32>,
        edge_counts: SpanMut<u32>,
    ) -> Result<()> {
        queue.fill(self.table.values, 0xff)?;
        queue.run(&Self {
            node_counts,
            edge_counts,
            ..*self
        })
    }

    fn relabel_batch(&self, batch: usize, slots: &[Slot], numbering: &mut Numbering) {
        let known = self.known.nodes.of(batch).on_host();
        let links = self.links.of(batch).on_host();
        for item in 0..self.known.counts.on_host().get(batch) as usize {
            numbering.add_known(known.get(item));
            links.set(item, NO_INDEX);
        }

        let slot_links = links.slice(self.known.most..links.len());
        let tallies = self.tallies.of(batch).on_host();
        let mut edges = 0;
        tallies.fill(0);
        for (index, stretch) in windows(slots.len(), self.stretch).enumerate() {
            let mut tally = Tally::default();
            for slot in stretch {
                if let Some(ahead) = slots.get(slot + 2 * LOOKAHEAD) {
                    numbering.prefetch(ahead.source);
                }
                let link = match slots[slot].source {
                    NO_KEY => EMPTY_LINK,
                    node => NUMBERED | numbering.number(node),
                };
                slot_links.set(slot, link);
                tally.edges += u32::from(link != EMPTY_LINK);
            }
            tallies.set(index, tally);
            edges += tally.edges;
        }
        self.node_counts.on_host().set(batch, numbering.count);
        self.edge_counts.on_host().set(batch, edges);
    }
}

/// The CPU goes through the items in order, so its table can hold the nodes' numbers at once.
struct Numbering<'a> {
    table: &'a mut [u32],
    nodes: &'a mut [u64],
    count: u32,
    direct: bool,
    tree_bits: u64,
}

impl Numbering<'_> {
    #[inline(always)]
    fn home(&self, node: u64) -> usize {
        if self.direct {
            return (node >> self.tree_bits) as usize;
        }
        ((u128::from(mix(node)) * self.table.len() as u128) >> 64) as usize
    }

    #[inline(always)]
    fn prefetch(&self, node: u64) {
        if node != NO_KEY {
            racy::prefetch(self.table.as_ptr() as u64 + 4 * self.home(node) as u64, 1);
        }
    }

    /// The entry that holds the number of `node`, or is free for it.
    #[inline(always)]
    fn place(&self, node: u64) -> usize {
        let mut place = self.home(node);
        while !self.direct
            && self.table[place] != NO_INDEX
            && self.nodes[self.table[place] as usize] != node
        {
            place = if place + 1 < self.table.len() {
                place + 1
            } else {
                0
            };
        }
        place
    }

    /// A repeated seed keeps a number of its own.
    fn add_known(&mut self, node: u64) {
        let place = self.place(node);
        self.table[place] = self.table[place].min(self.count);
        self.nodes[self.count as usize] = node;
        self.count += 1;
    }

    #[inline(always)]
    fn number(&mut self, node: u64) -> u32 {
        let place = self.place(node);
        if self.table[place] == NO_INDEX {
            self.table[place] = self.count;
            self.nodes[self.count as usize] = node;
            self.count += 1;
        }
        self.table[place]
    }
}

impl Op for Relabel {
    fn on_cpu(&self) {
        in_pieces(self.known.counts.len(), 1, |batches| {
            for batch in batches {
                let table = self.table.of(batch).on_host();
                let nodes = self.nodes.of(batch).on_host();
                let slots = self.slots.of(batch).on_host();
                table.write(|table| {
                    nodes.write(|nodes| {
                        let mut numbering = Numbering {
                            table,
                            nodes,
                            count: 0,
                            direct: self.direct != 0,
                            tree_bits: self.tree_bits,
                        };
                        slots.read(|slots| self.relabel_batch(batch, slots, &mut numbering));
                    });
                });
            }
        });
    }

    fn on_gpu(&self, queue: &GpuQueue) -> Result<()> {
        let batches = self.known.counts.len();
        let per_item = Grid::threads(self.links.len).for_each_of(batches);
        let per_stretch = Grid::blocks(self.tallies.len).for_each_of(batches);
        queue.fill(self.links.values.bytes(), 0xff)?;
        queue.launch(Module::Sample, "link_repeats", per_item, self)?;
        queue.launch(Module::Sample, "tally_stretches", per_stretch, self)?;
        queue.launch(Module::Sample, "number_nodes", per_stretch, self)
    }
}
