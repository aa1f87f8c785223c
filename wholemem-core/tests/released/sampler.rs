//! A neighbour sampler that embeds the store. The graph's CSR arrays and its features lie in tables, and
//! each thread samples batches and gathers their features.
//!
//!     cargo run --release -p wholemem-core --example sampler -- [EDGES.csv]

use clap::Parser;
use std::error::Error;
use std::path::{Path, PathBuf};
use std::time::Instant;
use wholemem_core::{DType, DeviceBuffer, Group, Location, Table, TableBuilder};

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

const FAN_OUT: [usize; 2] = [15, 10];
const SEEDS: usize = 512;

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

fn read_edges(path: &Path) -> Result<Vec<(u32, u32)>> {
    let mut reader = csv::ReaderBuilder::new()
        .has_headers(false)
        .trim(csv::Trim::All)
        .from_path(path)?;
    let is_header = |line: usize, record: &csv::StringRecord| {
        line == 0 && record.iter().all(|field| field.parse::<f64>().is_err())
    };
    let records = reader
        .records()
        .enumerate()
        .filter(|(line, record)| !record.as_ref().is_ok_and(|record| is_header(*line, record)));
    records
        .map(|(_, record)| Ok(record?.deserialize(None)?))
        .collect()
}

struct Graph {
    offsets: Table,
    neighbours: Table,
    features: Table,
}

impl Graph {
    fn new(group: &Group, edges: Vec<(u32, u32)>, dim: u64) -> Result<Self> {
        let mut edges: Vec<_> = edges
            .into_iter()
            .flat_map(|(a, b)| [(a, b), (b, a)])
            .collect();
        edges.sort_unstable();
        let nodes = edges.last().ok_or("the graph has no edges")?.0 as u64 + 1;
        let offsets: Vec<i64> = (0..=nodes)
            .map(|node| edges.partition_point(|edge| (edge.0 as u64) < node) as i64)
            .collect();
        let neighbours: Vec<i64> = edges.iter().map(|edge| edge.1.into()).collect();
        // The CPU samples, so the structure stays on the host. The features go to the GPU if there is one.
        let on_host = |values: &[i64]| {
            TableBuilder::from_array(&[values.len() as u64], values)
                .location(Location::Host)
                .build(group)
        };
        let features = TableBuilder::new(&[nodes, dim], DType::F32).build(group)?;
        features.fill_normal(0, 0.0, 1.0)?;
        Ok(Self {
            offsets: on_host(&offsets)?,
            neighbours: on_host(&neighbours)?,
            features,
        })
    }

    /// The distinct nodes of one batch.
    fn sample(&self, random: &mut fastrand::Rng) -> Result<Vec<i64>> {
        let mut frontier: Vec<i64> = (0..SEEDS)
            .map(|_| random.i64(0..self.features.rows() as i64))
            .collect();
        let mut nodes = frontier.clone();
        for fan_out in FAN_OUT {
            let starts = self.offsets.gather::<i64>(&frontier)?;
            let ends = self
                .offsets
                .gather::<i64>(&frontier.iter().map(|node| node + 1).collect::<Vec<_>>())?;
            let lists = self.neighbours.gather_ranges::<i64>(&starts, &ends)?;
            let mut rest = &lists[..];
            let lists = starts
                .iter()
                .zip(&ends)
                .filter_map(|(start, end)| rest.split_off(..(end - start) as usize));
            frontier = lists
                .flat_map(|list| random.choose_multiple(list.iter().copied(), fan_out))
                .collect();
            nodes.extend(&frontier);
        }
        nodes.sort_unstable();
        nodes.dedup();
        Ok(nodes)
    }
}

fn run(
    Arguments {
        edges,
        threads,
        batches,
        dim,
    }: Arguments,
) -> Result<()> {
    let edges = match edges {
        Some(path) => read_edges(&path).map_err(|cause| format!("{}: {cause}", path.display()))?,
        None => (0..500_000)
            .map(|i| (i / 5, 100_000f64.powf(fastrand::f64()) as u32 - 1))
            .collect(),
    };
    let group = Group::builder().solo()?;
    let (graph, start) = (Graph::new(&group, edges, dim)?, Instant::now());
    let work = |seed| -> Result<()> {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut features = DeviceBuffer::<f32>::zeros(&group, 0)?;
        for _ in 0..batches {
            let nodes = graph.sample(&mut random)?;
            features.reuse(nodes.len() * dim as usize)?;
            graph.features.gather_into(&nodes, &mut features)?;
        }
        Ok(())
    };
    std::thread::scope(|scope| {
        let workers: Vec<_> = (0..threads)
            .map(|seed| scope.spawn(move || work(seed)))
            .collect();
        workers
            .into_iter()
            .try_for_each(|worker| worker.join().map_err(|_| "a thread panicked")?)
    })?;
    let (rows, nodes) = (
        graph.features.stats()?.rows_requested,
        graph.features.rows(),
    );
    println!(
        "{threads} threads gathered {rows} feature rows of a graph of {nodes} nodes in {:.2?}",
        start.elapsed()
    );
    Ok(())
}

fn main() {
    if let Err(error) = run(Arguments::parse()) {
        eprintln!("error: {error}");
        std::process::exit(1);
    }
}
