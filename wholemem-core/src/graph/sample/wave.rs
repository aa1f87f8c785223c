//! Several batches that are sampled together, and what is known of their sizes.

use super::forest::Forest;
use super::recipe::Step;
use super::sampler::Sampler;
use super::seeds::Batch;
use crate::Result;
use crate::backend::Lease;
use crate::backend::ops::graph::{PerBatch, PlantSeeds, Relabel};
use crate::backend::ops::{Ids, NO_INDEX};
use crate::graph::schema::of_node_type;
use crate::memory::{Carver, SpanMut};
use crate::storage::Staged;
use wholemem_comm::error;

/// The slots that the steps of a wave should have in all.
pub(super) const WAVE_SLOTS: u64 = 1 << 24;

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

    /// The most that any batch has grown by from `begin`, or else from nothing, to `end`.
    fn most_between(&self, begin: Option<Row>, end: Row) -> usize {
        let growth = |batch| self.get(end, batch) - begin.map_or(0, |begin| self.get(begin, batch));
        (0..self.batches).map(growth).max().unwrap_or(0)
    }
}

/// The nodes of one type that a wave has found so far.
pub(super) struct Nodes {
    pub list: PerBatch<u64>,
    /// How many they were: as seeds, and then after each finished hop.
    pub counts_by_hop: Vec<Row>,
    pub counts: Row,
    /// The most that a batch can have: in all, in its frontier, and in the next.
    pub most: usize,
    pub most_in_frontier: usize,
    pub most_new: usize,
    /// The memory of `list`, once a step has replaced the seeds'.
    pub lease: Option<Lease>,
}

impl Nodes {
    /// The counts at which the frontier begins, unless it is the seeds, and ends.
    pub fn frontier(&self) -> (Option<Row>, Row) {
        let mut rows = self.counts_by_hop.iter().copied().rev();
        let end = rows.next().unwrap_or(self.counts);
        (rows.next(), end)
    }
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
    /// The nodes and slots that its steps have taken room for.
    pub items: u64,
    pub leases: Vec<Lease>,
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
            items: 0,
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

    pub fn row(&self, row: Row) -> SpanMut<u32> {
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
                most: list.len,
                most_in_frontier: list.len,
                most_new: 0,
                lease: None,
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

    /// Waits for the steps so far, and lowers each bound to what the largest batch really has.
    pub fn tighten_bounds(&mut self) -> Result<()> {
        let sizes = self.read_sizes()?;
        for nodes in &mut self.nodes {
            let (begin, end) = nodes.frontier();
            nodes.most = sizes.most_between(None, nodes.counts);
            nodes.most_in_frontier = sizes.most_between(begin, end);
            nodes.most_new = sizes.most_between(Some(end), nodes.counts);
        }
        Ok(())
    }

    /// The rows for the next step's nodes, and for its edges.
    pub fn next_rows(&self) -> (Row, Row) {
        let first = 2 * (self.nodes.len() + self.drawn.len());
        (Row(first), Row(first + 1))
    }
}
