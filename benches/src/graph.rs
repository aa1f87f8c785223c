//! The graph that a benchmark is given, or generates.

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use std::collections::BTreeSet;
use std::path::PathBuf;
use wholemem_core::{Device, Edges, Files, Graph, GraphBuilder, Group};

/// Each generated node adds this many edges, for a mean degree of twice as many.
const EDGES_PER_NODE: usize = 8;
const MAX_NODES: u64 = 1 << 28;

/// Edges that stand for both directions.
pub enum EdgeList {
    File(PathBuf),
    Generated {
        sources: Vec<i32>,
        targets: Vec<i32>,
    },
}

impl EdgeList {
    /// Preferential attachment, which gives power-law degrees, with the ids shuffled.
    pub fn generate(nodes: u64) -> Result<Self> {
        let mut random = Rng::with_seed(0);
        let ids = shuffled_ids(nodes, &mut random)?;
        let mut sources = Vec::new();
        let mut targets = Vec::new();
        for ends in [&mut sources, &mut targets] {
            ends.try_reserve_exact(EDGES_PER_NODE * ids.len())
                .context("generating the graph")?;
        }
        for node in ids {
            for _ in 0..EDGES_PER_NODE {
                sources.push(node);
                // Picking an end of an earlier edge picks a node in proportion to its degree.
                let end = random.usize(..sources.len() + targets.len());
                let target = [&sources, &targets][end % 2][end / 2];
                targets.push(target);
            }
        }
        Ok(Self::Generated { sources, targets })
    }

    /// Each end of an edge is floor(nodes * u^2) for a uniform u, so the k-th degree falls as
    /// 1 / sqrt(k). The ids are shuffled, and repeated edges dropped.
    pub fn power(nodes: u64) -> Result<Self> {
        let mut random = Rng::with_seed(0);
        let ids = shuffled_ids(nodes, &mut random)?;
        let mut end = || ids[(random.f64().powi(2) * nodes as f64) as usize] as u64;
        let mut pairs = Vec::new();
        pairs
            .try_reserve_exact(EDGES_PER_NODE * ids.len())
            .context("generating the graph")?;
        for _ in 0..EDGES_PER_NODE * ids.len() {
            let ends = [end(), end()];
            pairs.push(ends[0].min(ends[1]) << 32 | ends[0].max(ends[1]));
        }
        pairs.sort_unstable();
        pairs.dedup();
        Ok(Self::Generated {
            sources: pairs.iter().map(|pair| (pair >> 32) as i32).collect(),
            targets: pairs.iter().map(|&pair| pair as i32).collect(),
        })
    }

    pub fn builder(&self) -> GraphBuilder<'_> {
        let edges = match self {
            Self::File(path) => Edges::from_files(Files::new([path])),
            Self::Generated { sources, targets } => Edges::new(sources, targets),
        };
        GraphBuilder::from_edges(edges.undirected(true))
    }

    /// The whole graph in this process's host memory.
    pub fn on_cpu(&self) -> Result<Graph> {
        let group = Group::builder().device(Device::Cpu).solo()?;
        let graph = self.builder().build(&group)?;
        ensure!(graph.num_edges() > 0, "the graph has no edges");
        Ok(graph)
    }
}

fn shuffled_ids(nodes: u64, random: &mut Rng) -> Result<Vec<i32>> {
    ensure!(
        (1..=MAX_NODES).contains(&nodes),
        "a generated graph has 1 to {MAX_NODES} nodes"
    );
    let mut ids: Vec<i32> = (0..nodes as i32).collect();
    random.shuffle(&mut ids);
    Ok(ids)
}

/// The distinct nodes among `count` random ones.
pub fn random_seeds(graph: &Graph, count: usize, random: &mut Rng) -> Vec<i64> {
    let nodes = graph.num_nodes() as i64;
    let distinct: BTreeSet<i64> = (0..count).map(|_| random.i64(0..nodes)).collect();
    let mut seeds = Vec::from_iter(distinct);
    random.shuffle(&mut seeds);
    seeds
}
