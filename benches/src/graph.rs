//! A graph, and the batches that a neighbour sampler draws from it.

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use std::collections::HashSet;
use std::path::Path;

const SEEDS: usize = 512;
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
    /// `ends` holds the two nodes of each edge in turn.
    fn new(ends: &[u32], nodes: usize) -> Self {
        let (mut offsets, mut neighbours) = (vec![0; nodes + 1], vec![0; ends.len()]);
        ends.iter().for_each(|&node| offsets[node as usize] += 1);
        (1..=nodes).for_each(|node| offsets[node] += offsets[node - 1]);
        for (i, &node) in ends.iter().enumerate() {
            offsets[node as usize] -= 1;
            neighbours[offsets[node as usize]] = ends[i ^ 1];
        }
        Self {
            offsets,
            neighbours,
        }
    }

    /// Reads two node ids from each line, parted by a comma, semicolon or blanks. The first line may name them.
    pub fn read(path: &Path) -> Result<Self> {
        let mut reader = csv::ReaderBuilder::new()
            .has_headers(false)
            .flexible(true)
            .comment(Some(b'#'))
            .from_path(path)?;
        let mut ends = Vec::new();
        for (index, record) in reader.records().enumerate() {
            let record = record?;
            let line = record.position().map_or(0, csv::Position::line);
            let cells = || record.iter().flat_map(|field| field.split(['\t', ';']));
            let fields: Vec<&str> = cells().flat_map(str::split_whitespace).collect();
            let is_number = |cell: &str| {
                cell.split_whitespace()
                    .next()
                    .is_some_and(|word| word.parse::<f64>().is_ok())
            };
            if fields.is_empty() || (index == 0 && !cells().any(is_number)) {
                continue;
            }
            // Further fields are not ignored: pandas writes its index first, which would pass for a node.
            ensure!(
                fields.len() == 2,
                "line {line} should hold two node ids and nothing else, not {fields:?}"
            );
            for field in fields {
                let node = field
                    .parse()
                    .ok()
                    .filter(|&node: &u32| (node as u64) < MAX_NODES);
                ends.push(node.with_context(|| {
                    format!("line {line}: {field:?} is no node id from 0 to {MAX_NODES}")
                })?);
            }
        }
        Ok(Self::new(
            &ends,
            *ends.iter().max().context("it has no edges")? as usize + 1,
        ))
    }

    /// Preferential attachment, which gives power-law degrees, with the ids shuffled.
    pub fn generate(nodes: u64) -> Result<Self> {
        ensure!(
            nodes <= MAX_NODES,
            "a generated graph has at most {MAX_NODES} nodes"
        );
        let (mut random, mut ends, mut ids) = (
            Rng::with_seed(0),
            Vec::new(),
            (0..nodes as u32).collect::<Vec<_>>(),
        );
        ends.try_reserve_exact(2 * EDGES_PER_NODE * ids.len())
            .context("generating the graph")?;
        random.shuffle(&mut ids);
        for node in ids.into_iter().flat_map(|node| [node; EDGES_PER_NODE]) {
            ends.push(node);
            ends.push(ends[random.usize(..ends.len())]);
        }
        Ok(Self::new(&ends, nodes as usize))
    }

    pub fn nodes(&self) -> u64 {
        self.offsets.len() as u64 - 1
    }

    pub fn degrees(&self) -> Vec<f32> {
        self.offsets
            .windows(2)
            .map(|ends| (ends[1] - ends[0]) as f32)
            .collect()
    }

    /// The distinct nodes within two sampled hops of random seeds.
    pub fn sample(&self, random: &mut Rng) -> Vec<i64> {
        let (mut seen, mut first) = (HashSet::new(), 0);
        let mut nodes: Vec<u32> = (0..SEEDS)
            .map(|_| random.u32(..self.nodes() as u32))
            .filter(|&node| seen.insert(node))
            .collect();
        for fan_out in FAN_OUT {
            for i in std::mem::replace(&mut first, nodes.len())..nodes.len() {
                let all = &self.neighbours
                    [self.offsets[nodes[i] as usize]..self.offsets[nodes[i] as usize + 1]];
                nodes.extend(
                    random
                        .choose_multiple(all.iter().copied(), fan_out)
                        .into_iter()
                        .filter(|&node| seen.insert(node)),
                );
            }
        }
        nodes.into_iter().map(i64::from).collect()
    }
}
