//! A neighbour sampler that embeds the store. Each thread samples batches from a graph, and gathers
//! their features. With a GPU, neither leaves it.
//!
//!     cargo run --release -p wholemem-core --example sampler -- [EDGES.csv]

use clap::Parser;
use fastrand::Rng;
use std::error::Error;
use std::path::PathBuf;
use std::time::Instant;
use wholemem_core::{
    DType, DeviceBuffer, Edges, Files, Graph, GraphBuilder, Group, Options, Sampling, Seeds, Table,
    TableBuilder,
};

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

/// The nodes that a batch starts from.
const SEEDS: usize = 512;
/// The neighbours that are sampled for each node, hop by hop.
const FAN_OUT: [i64; 2] = [15, 10];

#[derive(Parser)]
struct Arguments {
    /// A file with two node ids on each line. Without it, a graph is generated.
    edges: Option<PathBuf>,
    #[arg(long, default_value_t = 4)]
    threads: u64,
    /// For each thread.
    #[arg(long, default_value_t = 20)]
    batches: u64,
    #[arg(long, default_value_t = 128)]
    dim: u64,
}

fn undirected_graph(group: &Group, edges: Edges) -> Result<Graph> {
    Ok(GraphBuilder::from_edges(edges.undirected(true)).build(group)?)
}

/// Five edges from each node. Their targets follow a power law.
fn generate_graph(group: &Group) -> Result<Graph> {
    const NODES: i64 = 100_000;
    let sources: Vec<i64> = (0..5 * NODES).map(|edge| edge / 5).collect();
    let draw_target = |_| (NODES as f64).powf(fastrand::f64()) as i64 - 1;
    let targets: Vec<i64> = (0..sources.len()).map(draw_target).collect();
    undirected_graph(group, Edges::new(&sources, &targets))
}

/// The work of one thread. One sample and one output buffer serve all of its batches.
fn load_batches(graph: &Graph, features: &Table, batches: u64, seed: u64) -> Result<()> {
    let mut random = Rng::with_seed(seed);
    let nodes = graph.num_nodes() as i64;
    let mut samples = Vec::new();
    let mut rows = DeviceBuffer::<f32>::zeros(graph.group(), 0)?;
    for number in 0..batches {
        let seeds: Vec<i64> = (0..SEEDS).map(|_| random.i64(0..nodes)).collect();
        let sampling = Sampling::new(&FAN_OUT).seed(seed).batch_number(number);
        graph.sample_into(
            &[Seeds::from(&seeds)],
            &sampling,
            &mut samples,
            &Options::default(),
        )?;
        let sampled_nodes = samples[0].nodes();
        rows.reuse(sampled_nodes.len() * features.dim())?;
        features.gather_into(sampled_nodes, &mut rows)?;
    }
    Ok(features.synchronize()?)
}

fn run(arguments: &Arguments) -> Result<()> {
    let group = Group::builder().solo()?;
    let graph = match &arguments.edges {
        Some(path) => undirected_graph(&group, Edges::from_files(Files::new([path])))?,
        None => generate_graph(&group)?,
    };
    if graph.num_edges() == 0 {
        return Err("the graph has no edges".into());
    }
    let shape = [graph.num_nodes(), arguments.dim];
    let features = TableBuilder::new(&shape, DType::F32).build(&group)?;
    features.fill_normal(0, 0.0, 1.0)?;

    let start = Instant::now();
    let load = |seed| load_batches(&graph, &features, arguments.batches, seed);
    std::thread::scope(|scope| -> Result<()> {
        let spawn = |seed| scope.spawn(move || load(seed));
        let workers: Vec<_> = (0..arguments.threads).map(spawn).collect();
        for worker in workers {
            worker.join().map_err(|_| "a thread panicked")??;
        }
        Ok(())
    })?;
    println!(
        "{} threads sampled {} edges of a graph of {} nodes, and gathered {} rows, in {:.2?}",
        arguments.threads,
        graph.stats().edges_sampled,
        graph.num_nodes(),
        features.stats()?.rows_requested,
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
