//! Samples several batches together, step by step.

use super::forest::Forest;
use super::recipe::{MAX_ITEMS, Step};
use super::remote::{Owners, Replies};
use super::seeds::Batch;
use crate::Result;
use crate::backend::ops::graph::{
    Drawer, KeyFormat, ListRequests, Lists, NodeSpace, PerBatch, PlantSeeds, Relabel, RunningSum,
};
use crate::backend::ops::{Ids, NO_INDEX};
use crate::backend::{Lease, Queue, ScratchPool};
use crate::base::bits_below;
use crate::graph::Schema;
use crate::graph::schema::of_node_type;
use crate::graph::stats::Counters;
use crate::memory::{Carver, Span, SpanMut};
use crate::storage::Staged;
use bytemuck::Pod;
use std::sync::atomic::Ordering::Relaxed;
use wholemem_comm::{ensure, error};

/// The slots that a wave should have in one step. Up to that many, a GPU works on the most that a
/// frontier could need, and spares the host a wait for its real size.
pub(super) const WAVE_SLOTS: u64 = 1 << 24;

/// A graph's lists, and the means to sample them.
pub(super) struct Sampler<'a> {
    pub schema: &'a Schema,
    /// By edge type.
    pub lists: Vec<Lists>,
    pub queue: Queue,
    pub scratch: &'a ScratchPool,
    pub counters: &'a Counters,
    /// Present if some lists are not mapped here.
    pub owners: Option<Owners<'a>>,
}

impl Sampler<'_> {
    /// Borrows arrays for as long as `leases` is kept.
    pub fn borrow<T>(
        &self,
        leases: &mut Vec<Lease>,
        layout: impl Fn(&mut Carver) -> T,
    ) -> Result<T> {
        let (lease, arrays) = self.scratch.borrow(&self.queue, layout)?;
        leases.push(lease);
        Ok(arrays)
    }

    pub fn upload<T: Pod>(&self, values: &[T], leases: &mut Vec<Lease>) -> Result<Span<T>> {
        if values.is_empty() {
            return Ok(Span::default());
        }
        let to = self.borrow(leases, |carver| carver.take(values.len()))?;
        self.queue.put(values, to)
    }

    pub fn download<T: Pod>(&self, values: Span<T>) -> Result<Vec<T>> {
        let waits = u64::from(self.queue.is_gpu() && !values.is_empty());
        self.counters.host_waits.fetch_add(waits, Relaxed);
        self.queue.to_vec(values)
    }

    /// Replies to `keys`: here where the list is mapped, and otherwise at its owner.
    fn reply(&self, step: &Step, drawer: Drawer, keys: Span<u64>, replies: Replies) -> Result<()> {
        replies.answer(&self.queue, drawer, keys)?;
        match &self.owners {
            Some(owners) => owners.ask(self, step.edge_type, drawer, keys, replies),
            None => Ok(()),
        }
    }
}

/// An index into a wave's sizes, at which each batch has one.
#[derive(Clone, Copy)]
pub(super) struct Row(usize);

/// The sizes of a wave, as the host has read them.
pub(super) struct Sizes {
    values: Vec<u32>,
    batches: usize,
}

impl Sizes {
    pub fn get(&self, row: Row, batch: usize) -> usize {
        self.values[row.0 * self.batches + batch] as usize
    }
}

/// The nodes of one type that a wave has found so far.
pub(super) struct Nodes {
    pub list: PerBatch<u64>,
    /// How many they were: as seeds, and then after each finished hop.
    pub counts_by_hop: Vec<Row>,
    pub counts: Row,
    /// The most that a batch can have in its frontier, and in the next.
    most_in_frontier: usize,
    most_new: usize,
}

/// The edges of one step.
pub(super) struct Drawn {
    pub step: Step,
    pub relabel: Relabel,
    pub targets: PerBatch<u32>,
    pub counts: Row,
}

pub(super) struct Wave<'a> {
    pub sampler: &'a Sampler<'a>,
    pub batches: &'a [Batch<'a>],
    pub forest: &'a Forest,
    pub disjoint: bool,
    /// By node type.
    pub nodes: Vec<Nodes>,
    pub drawn: Vec<Drawn>,
    /// Two rows for each node type: its seeds, and the first bad one. Then two for each step: the
    /// nodes of its source type, and its edges.
    sizes: PerBatch<u32>,
    leases: Vec<Lease>,
}

impl<'a> Wave<'a> {
    /// Queues all of its steps.
    pub fn sample(
        sampler: &'a Sampler<'a>,
        forest: &'a Forest,
        batches: &'a [Batch<'a>],
        disjoint: bool,
        steps: &[Step],
        hops: usize,
    ) -> Result<Self> {
        let mut wave = Self {
            sampler,
            batches,
            forest,
            disjoint,
            nodes: Vec::new(),
            drawn: Vec::new(),
            sizes: PerBatch::default(),
            leases: Vec::new(),
        };
        wave.make_room(steps.len())?;
        wave.plant_seeds()?;
        for hop in 0..hops {
            for step in steps.iter().filter(|step| step.hop == hop) {
                wave.take(step)?;
            }
            for nodes in &mut wave.nodes {
                nodes.counts_by_hop.push(nodes.counts);
                nodes.most_in_frontier = std::mem::take(&mut nodes.most_new);
            }
        }
        Ok(wave)
    }

    fn row(&self, row: Row) -> SpanMut<u32> {
        self.sizes.of(row.0)
    }

    /// Borrows the memory for the sizes and the seeds.
    fn make_room(&mut self, steps: usize) -> Result<()> {
        let batches = self.batches.len();
        let node_types = self.sampler.schema.node_types.len();
        let rows = 2 * (node_types + steps);
        let mut sizes = vec![0; rows * batches];
        let mut most_seeds = vec![0; node_types];
        for (index, batch) in self.batches.iter().enumerate() {
            for seeds in &batch.seeds {
                let len = seeds.ids.len();
                sizes[2 * seeds.node_type * batches + index] = len as u32;
                sizes[(2 * seeds.node_type + 1) * batches + index] = NO_INDEX;
                most_seeds[seeds.node_type] = len.max(most_seeds[seeds.node_type]);
            }
        }
        let layout = |carver: &mut Carver| {
            let sizes = PerBatch::carve(carver, rows, batches);
            let list = |&len| PerBatch::carve(carver, batches, len);
            (sizes, most_seeds.iter().map(list).collect::<Vec<_>>())
        };
        let (room, lists) = self.sampler.borrow(&mut self.leases, layout)?;
        self.sampler.queue.put(&sizes, room.values)?;
        self.sizes = room;
        for (node_type, list) in lists.into_iter().enumerate() {
            let counts = Row(2 * node_type);
            self.nodes.push(Nodes {
                list,
                counts_by_hop: vec![counts],
                counts,
                most_in_frontier: list.len,
                most_new: 0,
            });
        }
        Ok(())
    }

    fn plant_seeds(&self) -> Result<()> {
        let Sampler { queue, scratch, .. } = self.sampler;
        for (index, batch) in self.batches.iter().enumerate() {
            let mut first_tree = self.forest.first_trees[index];
            for seeds in &batch.seeds {
                let dtype = seeds.ids.dtype;
                let (_copy, ids) = Staged::for_input(scratch, queue, queue, seeds.ids, dtype)?;
                queue.run(&PlantSeeds {
                    seeds: Ids::new(ids.bytes, dtype, false),
                    nodes: self.nodes[seeds.node_type].list.of(index),
                    bad: self
                        .row(Row(2 * seeds.node_type + 1))
                        .slice(index..index + 1),
                    limit: self.sampler.schema.node_types[seeds.node_type].nodes,
                    tree_bits: self.forest.tree_bits,
                    first_tree,
                    disjoint: self.disjoint.into(),
                })?;
                if self.disjoint {
                    first_tree += ids.len() as u64;
                }
            }
        }
        Ok(())
    }

    /// Waits for the steps so far. Fails if a seed was out of range.
    pub fn read_sizes(&self) -> Result<Sizes> {
        let sizes = Sizes {
            values: self.sampler.download(self.sizes.values.shared())?,
            batches: self.batches.len(),
        };
        for (index, batch) in self.batches.iter().enumerate() {
            for seeds in &batch.seeds {
                let position = sizes.get(Row(2 * seeds.node_type + 1), index);
                if position == NO_INDEX as usize {
                    continue;
                }
                let seed = seeds.ids.rows(position..position + 1, 1);
                let seed: i64 = self.sampler.queue.cast_to_vec(seed)?[0];
                let node_type = &self.sampler.schema.node_types[seeds.node_type];
                return Err(error!(
                    OutOfRange,
                    "the seed {seed} at position {position} is out of range for {} nodes{}",
                    node_type.nodes,
                    of_node_type(&node_type.name)
                ));
            }
        }
        Ok(sizes)
    }

    fn drawer(&self, step: &Step) -> Result<Drawer> {
        let schema = self.sampler.schema;
        let edge_type = &schema.edge_types[step.edge_type];
        let format = KeyFormat {
            tree_bits: self.forest.tree_bits,
            piece_bits: bits_below(step.pieces),
        };
        let sources = schema.node_types[edge_type.source].nodes;
        let targets = schema.node_types[edge_type.target].nodes;
        ensure!(
            bits_below(sources.max(targets)) + format.tree_bits + format.piece_bits < 63,
            InvalidInput,
            "{} disjoint seeds are too many for one call on this graph with this fan-out",
            self.forest.trees.len()
        );
        Ok(Drawer {
            lists: self.sampler.lists[step.edge_type],
            trees: self.forest.trees,
            hidden: self.forest.hidden[step.edge_type],
            format,
            rule: step.rule,
            fan_out: step.fan_out,
            width: step.width,
            salt: step.salt,
        })
    }

    /// The frontier of a node type, with no room for its requests yet, and the most nodes that it
    /// has in any batch.
    fn frontier(&self, node_type: usize, drawer: &Drawer) -> Result<(ListRequests, usize)> {
        let nodes = &self.nodes[node_type];
        let mut rows = nodes.counts_by_hop.iter().copied().rev();
        let end = rows.next().unwrap_or(nodes.counts);
        let begin = rows.next();
        let frontier = ListRequests {
            nodes: nodes.list,
            begins: begin.map_or(Span::default(), |row| self.row(row).shared()),
            ends: self.row(end).shared(),
            piece_bits: drawer.format.piece_bits,
            ..ListRequests::default()
        };
        let fits = (nodes.most_in_frontier * drawer.width) as u64 <= WAVE_SLOTS;
        let Some(begin) = begin.filter(|_| !fits || !self.sampler.queue.is_gpu()) else {
            return Ok((frontier, nodes.most_in_frontier));
        };
        let sizes = self.read_sizes()?;
        let len = |batch| sizes.get(end, batch) - sizes.get(begin, batch);
        Ok((
            frontier,
            (0..self.batches.len()).map(len).max().unwrap_or(0),
        ))
    }

    /// Gives `frontier` room for `len` requests in each batch.
    fn with_room(&self, carver: &mut Carver, frontier: ListRequests, len: usize) -> ListRequests {
        ListRequests {
            keys: PerBatch::carve(carver, self.batches.len(), len),
            targets: PerBatch::carve(carver, self.batches.len(), len),
            ..frontier
        }
    }

    /// Counts the pieces of the `len` nodes of `frontier`, and gives the most that a batch has.
    fn count_pieces(
        &self,
        step: &Step,
        drawer: Drawer,
        frontier: &mut ListRequests,
        len: usize,
        leases: &mut Vec<Lease>,
    ) -> Result<usize> {
        let sampler = self.sampler;
        let batches = self.batches.len();
        let (requests, pieces, totals) = sampler.borrow(leases, |carver| {
            let requests = self.with_room(carver, *frontier, len);
            let pieces = PerBatch::carve(carver, batches, len);
            (requests, pieces, carver.take(batches))
        })?;
        sampler.queue.run(&requests)?;
        let keys = requests.keys.values.shared();
        sampler.reply(step, drawer, keys, Replies::Pieces(pieces.values))?;
        sampler.queue.run(&RunningSum {
            values: pieces,
            totals,
            start: 0,
            in_place: 1,
        })?;
        frontier.piece_ends = pieces;
        let totals = sampler.download(totals.shared())?;
        Ok(totals.iter().map(|totals| totals.sum).max().unwrap_or(0) as usize)
    }

    fn take(&mut self, step: &Step) -> Result<()> {
        let _span = tracing::debug_span!("step", step.hop, step.edge_type).entered();
        let sampler = self.sampler;
        let edge_type = &sampler.schema.edge_types[step.edge_type];
        let drawer = self.drawer(step)?;
        let (mut frontier, mut requests) = self.frontier(edge_type.target, &drawer)?;
        if requests == 0 && sampler.owners.is_none() {
            return Ok(());
        }
        let mut counting_leases = Vec::new();
        if step.pieces > 1 {
            requests =
                self.count_pieces(step, drawer, &mut frontier, requests, &mut counting_leases)?;
        }

        let known = &self.nodes[edge_type.source];
        let slots = requests.saturating_mul(step.width);
        ensure!(
            slots.saturating_add(known.list.len) as u64 <= MAX_ITEMS,
            InvalidInput,
            "hop {} needs room for {slots} edges, and a batch is limited to {MAX_ITEMS} nodes and \
             edges in one hop: lower the fan-out or the number of seeds",
            step.hop + 1
        );
        let space = NodeSpace {
            ids: (!self.disjoint).then_some(sampler.schema.node_types[edge_type.source].nodes),
            tree_bits: self.forest.tree_bits,
        };
        let known_counts = self.row(known.counts).shared();
        let (lease, (frontier, relabel)) = sampler.scratch.borrow(&sampler.queue, |carver| {
            let frontier = self.with_room(carver, frontier, requests);
            let relabel = Relabel::carve(carver, known.list, known_counts, slots, space);
            (frontier, relabel)
        })?;
        self.leases.push(lease);

        let node_counts = Row(2 * (self.nodes.len() + self.drawn.len()));
        let edge_counts = Row(node_counts.0 + 1);
        sampler.queue.run(&frontier)?;
        let keys = frontier.keys.values.shared();
        sampler.reply(step, drawer, keys, Replies::Slots(relabel.slots.values))?;
        relabel.run(&sampler.queue, self.row(node_counts), self.row(edge_counts))?;

        let nodes = &mut self.nodes[edge_type.source];
        nodes.most_new += relabel.nodes.len - nodes.list.len;
        nodes.list = relabel.nodes;
        nodes.counts = node_counts;
        self.drawn.push(Drawn {
            step: *step,
            relabel,
            targets: frontier.targets,
            counts: edge_counts,
        });
        Ok(())
    }
}
