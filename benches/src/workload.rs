//! The ids that ranks ask for.

use crate::graph::{EdgeList, random_seeds};
use crate::values::hash;
use anyhow::{Context, Result, bail, ensure};
use fastrand::Rng;
use std::fs::File;
use std::io::BufReader;
use std::path::{Path, PathBuf};
use wholemem_core::{Graph, Sampling};

/// Spreads the hot ids over the table.
const SPREAD: u128 = 2654435761;
/// A graph's batch is the nodes within these hops of this many seeds.
const FAN_OUT: [i64; 2] = [15, 10];
const SEEDS: usize = 512;

enum Kind {
    Uniform,
    Zipf,
    Graph(Graph),
    Replay(PathBuf),
}

pub struct Workload {
    pub name: String,
    pub rows: u64,
    batch: usize,
    kind: Kind,
}

fn read_ids(path: &Path) -> Result<Vec<i64>> {
    let file = npyz::NpyFile::new(BufReader::new(File::open(path)?))?;
    ensure!(
        file.shape().len() == 1,
        "it has the shape {:?}, not one dimension",
        file.shape()
    );
    let mut ids = Vec::new();
    match file.try_data::<i32>() {
        Ok(data) => {
            for id in data {
                ids.push(i64::from(id?));
            }
        }
        Err(file) => {
            for id in file.data::<i64>().context("ids are int32 or int64")? {
                ids.push(id?);
            }
        }
    }
    Ok(ids)
}

impl Workload {
    pub fn new(name: &str, rows: u64, batch: usize) -> Result<Self> {
        ensure!(
            rows > 0 && batch <= 1 << 30,
            "--rows must be above 0, and --batch at most 2^30"
        );
        let kind = match name.split_once(':').unwrap_or((name, "")) {
            ("uniform", "") => Kind::Uniform,
            ("zipf", "") => Kind::Zipf,
            ("graph", "") => Kind::Graph(EdgeList::generate(rows)?.on_cpu()?),
            ("graph", path) => Kind::Graph(
                EdgeList::File(path.into())
                    .on_cpu()
                    .context(path.to_owned())?,
            ),
            ("replay", folder) if !folder.is_empty() => Kind::Replay(folder.into()),
            _ => {
                bail!("--ids is uniform, zipf, graph, graph:EDGES.csv or replay:FOLDER, not {name}")
            }
        };
        let rows = match &kind {
            Kind::Graph(graph) => graph.num_nodes(),
            _ => rows,
        };
        Ok(Self {
            name: name.into(),
            rows,
            batch,
            kind,
        })
    }

    pub fn is_graph(&self) -> bool {
        matches!(self.kind, Kind::Graph(_))
    }

    /// The id that is the `k`th most likely under Zipf's law, from 0.
    fn kth_hottest(&self, k: u64) -> u64 {
        (k as u128 * SPREAD % self.rows as u128) as u64
    }

    fn zipf_id(&self, random: &mut Rng) -> u64 {
        let k = (self.rows as f64 + 1.0).powf(random.f64()) as u64 - 1;
        self.kth_hottest(k)
    }

    /// The batch of `rank` in one `iteration`. Every rank can compute the batch of any other.
    pub fn ids(&self, rank: usize, iteration: usize) -> Result<Vec<i64>> {
        let seed = hash(((rank as u64) << 32) | iteration as u64);
        let mut random = Rng::with_seed(seed);
        let ids = match &self.kind {
            Kind::Uniform => (0..self.batch)
                .map(|_| random.u64(..self.rows) as i64)
                .collect(),
            Kind::Zipf => (0..self.batch)
                .map(|_| self.zipf_id(&mut random) as i64)
                .collect(),
            Kind::Graph(graph) => {
                let seeds = random_seeds(graph, SEEDS, &mut random);
                let sampling = Sampling::new(&FAN_OUT).seed(seed);
                graph.sample(&seeds, &sampling)?.nodes().to_vec()?
            }
            Kind::Replay(folder) => {
                let path = folder.join(format!("rank{rank}.npy"));
                read_ids(&path).with_context(|| path.display().to_string())?
            }
        };
        Ok(ids)
    }

    /// How likely each row is, as a user would know it.
    pub fn hotness(&self) -> Result<Vec<f32>> {
        let mut hotness = Vec::new();
        hotness
            .try_reserve_exact(self.rows as usize)
            .context("the hotness")?;
        hotness.resize(self.rows as usize, 0.0);
        match &self.kind {
            Kind::Uniform => {}
            Kind::Zipf => {
                for k in 0..self.rows {
                    hotness[self.kth_hottest(k) as usize] += 1.0 / (k + 1) as f32;
                }
            }
            Kind::Graph(graph) => {
                hotness = graph
                    .degrees()?
                    .into_iter()
                    .map(|degree| degree as f32)
                    .collect();
            }
            Kind::Replay(_) => {
                bail!(
                    "replayed ids have no known hotness: leave out --hotness, and the cache learns"
                )
            }
        }
        Ok(hotness)
    }
}
