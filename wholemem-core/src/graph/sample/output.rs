//! Samples as Rust programs get them.

use super::{SampleSink, SampleSizes, Sampling, Seeds};
use crate::Result;
use crate::backend::ArrayMut;
use crate::graph::Graph;
use crate::group::{DeviceBuffer, Group, Options};

/// A sampled subgraph, laid out as PyG's, in the memory that the group computes in.
///
/// In a graph with types, the methods that name none are for the first.
pub struct Sample {
    node_types: Vec<SampledNodes>,
    edge_types: Vec<SampledEdges>,
}

/// A sample's nodes of one type. The fields are as the methods of [`Sample`].
#[non_exhaustive]
#[allow(missing_docs)]
pub struct SampledNodes {
    pub nodes: DeviceBuffer<i64>,
    pub batch: DeviceBuffer<i64>,
    pub nodes_per_hop: Vec<usize>,
}

/// A sample's edges of one type. The fields are as the methods of [`Sample`].
#[non_exhaustive]
#[allow(missing_docs)]
pub struct SampledEdges {
    pub edge_index: DeviceBuffer<i64>,
    pub edge_ids: DeviceBuffer<i64>,
    pub edges_per_hop: Vec<usize>,
}

impl Sample {
    /// The seeds, and then each hop's new nodes in the order of their first appearance.
    pub fn nodes(&self) -> &DeviceBuffer<i64> {
        &self.node_types[0].nodes
    }

    /// In a disjoint sample, the number of each node's seed. Otherwise it is empty.
    pub fn batch(&self) -> &DeviceBuffer<i64> {
        &self.node_types[0].batch
    }

    /// The number of seeds, and then of each hop's new nodes.
    pub fn nodes_per_hop(&self) -> &[usize] {
        &self.node_types[0].nodes_per_hop
    }

    /// The edges' sources, and then their targets, as positions in the nodes. Edges are ordered by
    /// hop and then by target.
    pub fn edge_index(&self) -> &DeviceBuffer<i64> {
        &self.edge_types[0].edge_index
    }

    /// Each edge's position among those that the graph was built from.
    pub fn edge_ids(&self) -> &DeviceBuffer<i64> {
        &self.edge_types[0].edge_ids
    }

    /// The number of each hop's edges.
    pub fn edges_per_hop(&self) -> &[usize] {
        &self.edge_types[0].edges_per_hop
    }

    /// The nodes of each type, in the order of [`Graph::node_types`].
    pub fn node_types(&self) -> &[SampledNodes] {
        &self.node_types
    }

    /// The edges of each type, in the order of [`Graph::edge_types`].
    pub fn edge_types(&self) -> &[SampledEdges] {
        &self.edge_types
    }

    /// Takes the shape of `sizes`, with the memory that it has where that is enough.
    fn resize(&mut self, group: &Group, sizes: SampleSizes) -> Result<()> {
        let empty = || DeviceBuffer::empty(group);
        let no_nodes = || SampledNodes {
            nodes: empty(),
            batch: empty(),
            nodes_per_hop: Vec::new(),
        };
        let no_edges = || SampledEdges {
            edge_index: empty(),
            edge_ids: empty(),
            edges_per_hop: Vec::new(),
        };
        self.node_types
            .resize_with(sizes.nodes_per_hop.len(), no_nodes);
        self.edge_types
            .resize_with(sizes.edges_per_hop.len(), no_edges);
        for (of_type, per_hop) in self.node_types.iter_mut().zip(sizes.nodes_per_hop) {
            let len = per_hop.iter().sum();
            of_type.nodes.reuse(len)?;
            of_type.batch.reuse(if sizes.disjoint { len } else { 0 })?;
            of_type.nodes_per_hop = per_hop;
        }
        for (of_type, per_hop) in self.edge_types.iter_mut().zip(sizes.edges_per_hop) {
            let len = per_hop.iter().sum();
            of_type.edge_index.reuse(2 * len)?;
            of_type.edge_ids.reuse(len)?;
            of_type.edges_per_hop = per_hop;
        }
        Ok(())
    }
}

/// Fills a list of samples from its start.
struct Refill<'a> {
    group: &'a Group,
    /// Those from an earlier call, the first one last.
    spare: Vec<Sample>,
    filled: Vec<Sample>,
}

impl SampleSink for Refill<'_> {
    fn allocate(&mut self, sizes: Vec<SampleSizes>) -> Result<Vec<ArrayMut<'_>>> {
        let first = self.filled.len();
        let disjoint = sizes.iter().any(|sizes| sizes.disjoint);
        for sizes in sizes {
            let mut sample = self.spare.pop().unwrap_or(Sample {
                node_types: Vec::new(),
                edge_types: Vec::new(),
            });
            sample.resize(self.group, sizes)?;
            self.filled.push(sample);
        }
        let mut arrays = Vec::new();
        for sample in &mut self.filled[first..] {
            for of_type in &mut sample.node_types {
                arrays.push((&mut of_type.nodes).into());
                if disjoint {
                    arrays.push((&mut of_type.batch).into());
                }
            }
            for of_type in &mut sample.edge_types {
                arrays.push((&mut of_type.edge_index).into());
                arrays.push((&mut of_type.edge_ids).into());
            }
        }
        Ok(arrays)
    }
}

impl Graph {
    /// Samples the edges that lead to `seeds`, hop by hop. Each node is expanded once, in the hop
    /// after the one that found it. Collective unless the layout is one-sided.
    ///
    /// Allocating and freeing a sample's GPU memory waits for the GPU, so a loop should use
    /// [`Graph::sample_into`].
    pub fn sample<'a>(&self, seeds: impl Into<Seeds<'a>>, sampling: &Sampling) -> Result<Sample> {
        Ok(self.sample_many(&[seeds.into()], sampling)?.remove(0))
    }

    /// As [`Graph::sample`], for several batches at once. Ranks may give different numbers of them.
    pub fn sample_many(&self, batches: &[Seeds], sampling: &Sampling) -> Result<Vec<Sample>> {
        let mut samples = Vec::new();
        self.sample_into(batches, sampling, &mut samples, &Options::default())?;
        Ok(samples)
    }

    /// As [`Graph::sample_many`], with the memory of the samples in `out`, so that a loop soon
    /// stops allocating. They are written in stream order, and with [`Options::ahead`] they are
    /// complete on return. After an error, `out` is empty.
    pub fn sample_into(
        &self,
        batches: &[Seeds],
        sampling: &Sampling,
        out: &mut Vec<Sample>,
        options: &Options,
    ) -> Result<()> {
        let mut sink = Refill {
            group: self.group(),
            spare: out.drain(..).rev().collect(),
            filled: Vec::new(),
        };
        self.sample_to(batches, sampling, &mut sink, options)?;
        if options.ahead {
            self.group().drain(options)?;
        }
        *out = sink.filled;
        Ok(())
    }
}
