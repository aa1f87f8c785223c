//! A neighbour sampler that embeds the store. The graph's CSR arrays and its features lie in
//! tables, and each thread samples batches and gathers their features.
//!
//!     cargo run --release -p wholemem-core --example sampler -- [EDGES.csv]

use clap::Parser;
use fastrand::Rng;
use std::error::Error;
use std::path::{Path, PathBuf};
use std::time::Instant;
use wholemem_core::{DType, DeviceBuffer, Group, Location, Table, TableBuilder};

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

/// The nodes that a batch starts from.
const SEEDS: usize = 512;
/// The neighbours that are sampled for each node, hop by hop.
const FAN_OUT: [usize; 2] = [15, 10];

#[derive(Parser)]
struct Arguments {
    /// A CSV file with two node ids on each line. Without it, a graph is generated.
    edges: Option<PathBuf>,
    #[arg(long, default_value_t = 4)]
    threads: u64,
    /// For each thread.
    #[arg(long, default_value_t = 20)]
    batches: usize,
    #[arg(long, default_value_t = 128)]
    dim: u64,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Edge {
    source: u32,
    target: u32,
}

fn read_edges(path: &Path) -> Result<Vec<Edge>> {
    let mut reader = csv::ReaderBuilder::new()
        .has_headers(false)
        .trim(csv::Trim::All)
        .from_path(path)?;
    let mut edges = Vec::new();
    for (index, record) in reader.records().enumerate() {
        let record = record?;
        let is_header = index == 0 && record.iter().all(|field| field.parse::<f64>().is_err());
        if !is_header {
            let (source, target) = record.deserialize(None)?;
            edges.push(Edge { source, target });
        }
    }
    Ok(edges)
}

/// Five edges from each node. Their targets follow a power law.
fn generate_edges() -> Vec<Edge> {
    const NODES: u32 = 100_000;
    let mut edges = Vec::new();
    for source in 0..NODES {
        for _ in 0..5 {
            let target = (NODES as f64).powf(fastrand::f64()) as u32 - 1;
            edges.push(Edge { source, target });
        }
    }
    edges
}

fn host_table(group: &Group, values: &[i64]) -> Result<Table> {
    let builder = TableBuilder::from_array(&[values.len() as u64], values);
    Ok(builder.location(Location::Host).build(group)?)
}

/// An undirected graph. The neighbours of node `n` are `neighbours[offsets[n]..offsets[n + 1]]`.
struct Graph {
    offsets: Table,
    neighbours: Table,
    features: Table,
}

impl Graph {
    fn new(group: &Group, undirected_edges: Vec<Edge>, dim: u64) -> Result<Self> {
        let mut edges = Vec::with_capacity(2 * undirected_edges.len());
        for edge in undirected_edges {
            edges.push(edge);
            edges.push(Edge {
                source: edge.target,
                target: edge.source,
            });
        }
        edges.sort_unstable();

        let last_edge = edges.last().ok_or("the graph has no edges")?;
        let nodes = last_edge.source as u64 + 1;
        let offsets: Vec<i64> = (0..=nodes)
            .map(|node| edges.partition_point(|edge| (edge.source as u64) < node) as i64)
            .collect();
        let neighbours: Vec<i64> = edges.iter().map(|edge| edge.target as i64).collect();

        // The features go to the GPU if there is one.
        let features = TableBuilder::new(&[nodes, dim], DType::F32).build(group)?;
        features.fill_normal(0, 0.0, 1.0)?;
        // The CPU samples, so the structure stays on the host.
        Ok(Self {
            offsets: host_table(group, &offsets)?,
            neighbours: host_table(group, &neighbours)?,
            features,
        })
    }

    /// Up to `fan_out` random neighbours of each of the `nodes`.
    fn sample_hop(&self, nodes: &[i64], fan_out: usize, random: &mut Rng) -> Result<Vec<i64>> {
        let next_nodes: Vec<i64> = nodes.iter().map(|node| node + 1).collect();
        let starts = self.offsets.gather::<i64>(nodes)?;
        let ends = self.offsets.gather::<i64>(&next_nodes)?;
        // The nodes' neighbour lists, back to back.
        let lists = self.neighbours.gather_ranges::<i64>(&starts, &ends)?;

        let mut sampled = Vec::new();
        let mut position = 0;
        for (start, end) in starts.iter().zip(&ends) {
            let degree = (end - start) as usize;
            let list = &lists[position..position + degree];
            sampled.extend(random.choose_multiple(list.iter().copied(), fan_out));
            position += degree;
        }
        Ok(sampled)
    }

    /// The distinct nodes of one batch.
    fn sample_batch(&self, random: &mut Rng) -> Result<Vec<i64>> {
        let node_count = self.features.rows() as i64;
        let mut frontier: Vec<i64> = (0..SEEDS).map(|_| random.i64(0..node_count)).collect();
        let mut nodes = frontier.clone();
        for fan_out in FAN_OUT {
            frontier = self.sample_hop(&frontier, fan_out, random)?;
            nodes.extend(&frontier);
        }
        nodes.sort_unstable();
        nodes.dedup();
        Ok(nodes)
    }
}

/// The work of one thread. One output buffer serves all of its batches.
fn gather_batches(graph: &Graph, batches: usize, seed: u64) -> Result<()> {
    let mut random = Rng::with_seed(seed);
    let mut output = DeviceBuffer::<f32>::zeros(graph.features.group(), 0)?;
    for _ in 0..batches {
        let nodes = graph.sample_batch(&mut random)?;
        output.reuse(nodes.len() * graph.features.dim())?;
        graph.features.gather_into(&nodes, &mut output)?;
    }
    Ok(())
}

fn gather_on_threads(graph: &Graph, threads: u64, batches: usize) -> Result<()> {
    std::thread::scope(|scope| {
        let mut workers = Vec::new();
        for seed in 0..threads {
            workers.push(scope.spawn(move || gather_batches(graph, batches, seed)));
        }
        for worker in workers {
            worker.join().map_err(|_| "a thread panicked")??;
        }
        Ok(())
    })
}

fn run(arguments: &Arguments) -> Result<()> {
    let edges = match &arguments.edges {
        Some(path) => read_edges(path).map_err(|cause| format!("{}: {cause}", path.display()))?,
        None => generate_edges(),
    };
    let group = Group::builder().solo()?;
    let graph = Graph::new(&group, edges, arguments.dim)?;

    let start = Instant::now();
    gather_on_threads(&graph, arguments.threads, arguments.batches)?;
    println!(
        "{} threads gathered {} feature rows of a graph of {} nodes in {:.2?}",
        arguments.threads,
        graph.features.stats()?.rows_requested,
        graph.features.rows(),
        start.elapsed()
    );
    Ok(())
}

fn main() {
    if let Err(error) = run(&Arguments::parse()) {
        eprintln!("error: {error}");
        std::process::exit(1);
    }
}
