//! Graphs, and what their tests share.

pub mod building;
pub mod cases;
pub mod fairness;
pub mod files;
pub mod large;
pub mod model;
pub mod ranks;
mod reference;

use crate::support::placements;
use wholemem_core::*;

/// A sample on the host, by node type and by edge type.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Plain {
    pub nodes: Vec<PlainNodes>,
    pub edges: Vec<PlainEdges>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct PlainNodes {
    pub ids: Vec<i64>,
    pub batch: Vec<i64>,
    pub per_hop: Vec<usize>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct PlainEdges {
    pub sources: Vec<i64>,
    pub targets: Vec<i64>,
    pub ids: Vec<i64>,
    pub per_hop: Vec<usize>,
}

pub fn plain(sample: &Sample) -> Plain {
    let nodes = |nodes: &SampledNodes| PlainNodes {
        ids: nodes.nodes.to_vec().unwrap(),
        batch: nodes.batch.to_vec().unwrap(),
        per_hop: nodes.nodes_per_hop.clone(),
    };
    let edges = |edges: &SampledEdges| {
        let mut sources = edges.edge_index.to_vec().unwrap();
        PlainEdges {
            targets: sources.split_off(sources.len() / 2),
            sources,
            ids: edges.edge_ids.to_vec().unwrap(),
            per_hop: edges.edges_per_hop.clone(),
        }
    };
    Plain {
        nodes: sample.node_types().iter().map(nodes).collect(),
        edges: sample.edge_types().iter().map(edges).collect(),
    }
}

pub fn sampled<'a>(graph: &Graph, seeds: impl Into<Seeds<'a>>, sampling: &Sampling) -> Plain {
    plain(&graph.sample(seeds, sampling).unwrap())
}

/// The ids of the edges that one sample of a graph without types holds.
pub fn edge_ids<'a>(graph: &Graph, seeds: impl Into<Seeds<'a>>, sampling: &Sampling) -> Vec<i64> {
    sampled(graph, seeds, sampling).edges.remove(0).ids
}

/// A graph of each placement.
pub fn graphs<'a>(
    group: &'a Group,
    builder: impl Fn() -> GraphBuilder<'a> + 'a,
) -> impl Iterator<Item = Graph> + 'a {
    let build = move |(layout, location)| {
        let builder = builder().layout(layout).location(location);
        builder.build(group).unwrap()
    };
    placements(group).into_iter().map(build)
}

/// The sources and the targets of edges, of which the first nodes have far the most.
pub fn skewed_edges(seed: u64, nodes: i64, edges: usize) -> [Vec<i64>; 2] {
    let mut random = fastrand::Rng::with_seed(seed);
    let mut node = |_| (nodes as f64 * random.f64().powi(3)) as i64;
    [(); 2].map(|()| (0..edges).map(&mut node).collect())
}
