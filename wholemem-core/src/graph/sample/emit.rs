//! Hands a sampled wave to the caller.

use super::wave::{Sizes, Wave};
use crate::Result;
use crate::backend::ops::graph::{EdgeOutput, EmitNodes};
use crate::backend::{ArrayMut, Queue, ScratchPool};
use crate::base::DType;
use crate::memory::SpanMut;
use crate::storage::Staged;
use std::sync::atomic::Ordering::Relaxed;
use wholemem_comm::{ensure, error};

/// For the Python package: the size of one sampled batch.
pub struct SampleSizes {
    /// By node type: the seeds, and then the new nodes of each hop.
    pub nodes_per_hop: Vec<Vec<usize>>,
    /// By edge type and hop.
    pub edges_per_hop: Vec<Vec<usize>>,
    /// Whether each node has the number of its seed.
    pub disjoint: bool,
}

/// For the Python package: what gives samples their memory.
pub trait SampleSink {
    /// The i64 arrays of the next batches, in any memory. Each batch needs, for each node type, the
    /// nodes and, if it is disjoint, their seeds' numbers. Then it needs, for each edge type, the
    /// edge index and the edge ids.
    fn allocate(&mut self, sizes: Vec<SampleSizes>) -> Result<Vec<ArrayMut<'_>>>;
}

/// A sink's arrays, as a queue writes them.
pub(super) struct Outputs<'a> {
    arrays: std::vec::IntoIter<ArrayMut<'a>>,
    queue: Queue,
    scratch: &'a ScratchPool,
    staged: Vec<Staged<'a>>,
}

impl<'a> Outputs<'a> {
    pub fn new(arrays: Vec<ArrayMut<'a>>, queue: Queue, scratch: &'a ScratchPool) -> Self {
        Self {
            arrays: arrays.into_iter(),
            queue,
            scratch,
            staged: Vec::new(),
        }
    }

    /// The next array, which must have `len` elements.
    pub fn take(&mut self, len: usize) -> Result<SpanMut<i64>> {
        let array = self.arrays.next();
        let ArrayMut(out) = array.ok_or_else(|| error!(InvalidInput, "an output is missing"))?;
        ensure!(
            out.len() == len && out.dtype == DType::I64,
            InvalidInput,
            "an output does not have {len} elements of int64"
        );
        out.check_device("outputs", &self.queue)?;
        let staged = Staged::for_output(self.scratch, &self.queue, out)?;
        let span = staged.out.bytes.cast();
        self.staged.push(staged);
        Ok(span)
    }

    /// Completes the arrays that have been taken.
    pub fn deliver(&mut self) -> Result<()> {
        let mut staged = self.staged.drain(..);
        staged.try_for_each(|staged| staged.deliver(&self.queue))
    }
}

impl Wave<'_> {
    pub fn emit(&self, sink: &mut dyn SampleSink) -> Result<()> {
        if self.batches.is_empty() {
            return Ok(());
        }
        let sizes = self.read_sizes()?;
        let batches = 0..self.batches.len();
        let of_batches = batches.clone().map(|batch| self.sizes_of(&sizes, batch));
        let arrays = sink.allocate(of_batches.collect())?;
        let mut outputs = Outputs::new(arrays, self.sampler.queue, self.sampler.scratch);
        for batch in batches {
            self.emit_nodes(&sizes, batch, &mut outputs)?;
            self.emit_edges(&sizes, batch, &mut outputs)?;
            outputs.deliver()?;
            self.sampler.counters.batches.fetch_add(1, Relaxed);
        }
        Ok(())
    }

    fn sizes_of(&self, sizes: &Sizes, batch: usize) -> SampleSizes {
        let mut nodes_per_hop = Vec::new();
        for nodes in &self.nodes {
            let mut per_hop = Vec::new();
            let mut before = 0;
            for &row in &nodes.counts_by_hop {
                per_hop.push(sizes.get(row, batch) - before);
                before = sizes.get(row, batch);
            }
            nodes_per_hop.push(per_hop);
        }
        let hops = nodes_per_hop[0].len() - 1;
        let mut edges_per_hop = vec![vec![0; hops]; self.sampler.lists.len()];
        for drawn in &self.drawn {
            edges_per_hop[drawn.step.edge_type][drawn.step.hop] = sizes.get(drawn.counts, batch);
        }
        SampleSizes {
            nodes_per_hop,
            edges_per_hop,
            disjoint: self.disjoint,
        }
    }

    fn emit_nodes(&self, sizes: &Sizes, batch: usize, outputs: &mut Outputs) -> Result<()> {
        for nodes in &self.nodes {
            let len = sizes.get(nodes.counts, batch);
            self.sampler.queue.run(&EmitNodes {
                nodes: nodes.list.of(batch).first(len).shared(),
                ids: outputs.take(len)?,
                trees: match self.disjoint {
                    true => outputs.take(len)?,
                    false => SpanMut::default(),
                },
                tree_bits: self.forest.tree_bits,
                first_tree: self.forest.first_trees[batch],
            })?;
            self.sampler.counters.nodes.fetch_add(len as u64, Relaxed);
        }
        Ok(())
    }

    fn emit_edges(&self, sizes: &Sizes, batch: usize, outputs: &mut Outputs) -> Result<()> {
        for edge_type in 0..self.sampler.lists.len() {
            let steps = self.drawn.iter();
            let steps = steps.filter(|drawn| drawn.step.edge_type == edge_type);
            let len = steps
                .clone()
                .map(|drawn| sizes.get(drawn.counts, batch))
                .sum();
            let edge_index = outputs.take(2 * len)?;
            let edge_ids = outputs.take(len)?;
            let mut first = 0;
            for drawn in steps {
                let edges = first..first + sizes.get(drawn.counts, batch);
                first = edges.end;
                let out = EdgeOutput {
                    sources: edge_index.rows(0..1, len).slice(edges.clone()),
                    targets: edge_index.rows(1..2, len).slice(edges.clone()),
                    edge_ids: edge_ids.slice(edges),
                };
                let targets = drawn.targets.of(batch).shared();
                drawn
                    .relabel
                    .emit(&self.sampler.queue, batch, targets, out)?;
            }
            self.sampler.counters.edges.fetch_add(len as u64, Relaxed);
        }
        Ok(())
    }
}
