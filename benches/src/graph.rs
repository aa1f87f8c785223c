//! A graph, and the batches that a neighbour sampler draws from it.

use anyhow::{Context, Result, bail, ensure};
use fastrand::Rng;
use std::collections::HashSet;
use std::path::Path;

/// The nodes that a batch starts from.
const SEEDS: usize = 512;
/// The neighbours that are sampled for each node, hop by hop.
const FAN_OUT: [usize; 2] = [15, 10];
/// Each generated node adds this many edges, for a mean degree of twice as many.
const EDGES_PER_NODE: usize = 8;
const MAX_NODES: u64 = 1 << 28;

/// An undirected graph in CSR form.
pub struct Graph {
    offsets: Vec<usize>,
    neighbours: Vec<u32>,
}

impl Graph {
    /// `endpoints` holds the two nodes of each edge in turn.
    fn new(endpoints: &[u32], nodes: usize) -> Self {
        // Each offset starts at the end of its node's list, and moves to the start as that fills.
        let mut offsets = vec![0; nodes + 1];
        for &node in endpoints {
            offsets[node as usize] += 1;
        }
        for node in 1..=nodes {
            offsets[node] += offsets[node - 1];
        }
        let mut neighbours = vec![0; endpoints.len()];
        for (index, &node) in endpoints.iter().enumerate() {
            let other_endpoint = endpoints[index ^ 1];
            offsets[node as usize] -= 1;
            neighbours[offsets[node as usize]] = other_endpoint;
        }
        Self {
            offsets,
            neighbours,
        }
    }

    /// Reads two node ids from each line, separated by a comma, a semicolon or blanks. The first
    /// line may be a header.
    pub fn read(path: &Path) -> Result<Self> {
        let mut reader = csv::ReaderBuilder::new()
            .has_headers(false)
            .flexible(true)
            .comment(Some(b'#'))
            .from_path(path)?;
        let mut endpoints = Vec::new();
        for (index, record) in reader.records().enumerate() {
            let record = record?;
            let line = record.position().map_or(0, csv::Position::line);
            let words: Vec<&str> = cells(&record).flat_map(str::split_whitespace).collect();
            let is_header = index == 0 && !cells(&record).any(starts_with_number);
            if words.is_empty() || is_header {
                continue;
            }
            // A third column is refused: pandas writes its index first, which would pass for a
            // node.
            ensure!(
                words.len() == 2,
                "line {line} should hold two node ids and nothing else, not {words:?}"
            );
            for word in words {
                match word.parse::<u32>() {
                    Ok(node) if (node as u64) < MAX_NODES => endpoints.push(node),
                    _ => bail!("line {line}: {word:?} is no node id from 0 to {MAX_NODES}"),
                }
            }
        }
        let last_node = *endpoints.iter().max().context("it has no edges")?;
        Ok(Self::new(&endpoints, last_node as usize + 1))
    }

    /// Preferential attachment, which gives power-law degrees, with the ids shuffled.
    pub fn generate(nodes: u64) -> Result<Self> {
        ensure!(
            nodes <= MAX_NODES,
            "a generated graph has at most {MAX_NODES} nodes"
        );
        let mut ids: Vec<u32> = (0..nodes as u32).collect();
        let mut endpoints = Vec::new();
        endpoints
            .try_reserve_exact(2 * EDGES_PER_NODE * ids.len())
            .context("generating the graph")?;
        let mut random = Rng::with_seed(0);
        random.shuffle(&mut ids);
        for node in ids {
            for _ in 0..EDGES_PER_NODE {
                endpoints.push(node);
                // Picking an earlier endpoint picks a node in proportion to its degree.
                let target = endpoints[random.usize(..endpoints.len())];
                endpoints.push(target);
            }
        }
        Ok(Self::new(&endpoints, nodes as usize))
    }

    pub fn nodes(&self) -> u64 {
        self.offsets.len() as u64 - 1
    }

    pub fn degrees(&self) -> Vec<f32> {
        self.offsets
            .windows(2)
            .map(|pair| (pair[1] - pair[0]) as f32)
            .collect()
    }

    fn neighbours_of(&self, node: u32) -> &[u32] {
        let start = self.offsets[node as usize];
        let end = self.offsets[node as usize + 1];
        &self.neighbours[start..end]
    }

    /// The distinct nodes within two sampled hops of random seeds.
    pub fn sample(&self, random: &mut Rng) -> Vec<i64> {
        let mut seen = HashSet::new();
        let mut nodes = Vec::new();
        for _ in 0..SEEDS {
            let seed = random.u32(..self.nodes() as u32);
            if seen.insert(seed) {
                nodes.push(seed);
            }
        }
        let mut frontier_start = 0;
        for fan_out in FAN_OUT {
            let frontier_end = nodes.len();
            for index in frontier_start..frontier_end {
                let neighbours = self.neighbours_of(nodes[index]);
                for &neighbour in random.choose_multiple(neighbours, fan_out) {
                    if seen.insert(neighbour) {
                        nodes.push(neighbour);
                    }
                }
            }
            frontier_start = frontier_end;
        }
        nodes.into_iter().map(i64::from).collect()
    }
}

/// The parts of a line between commas, tabs and semicolons.
fn cells(record: &csv::StringRecord) -> impl Iterator<Item = &str> {
    record.iter().flat_map(|field| field.split(['\t', ';']))
}

fn starts_with_number(cell: &str) -> bool {
    let first_word = cell.split_whitespace().next();
    first_word.is_some_and(|word| word.parse::<f64>().is_ok())
}
