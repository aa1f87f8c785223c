//! The trees of a wave, and the edges that are hidden from them.
//!
//! Across islands every rank lists the trees of all ranks, so that a request can name its tree by a
//! number. Equal batches of different ranks share their trees, and so their requests.

use super::sampler::Sampler;
use crate::Result;
use crate::backend::Lease;
use crate::backend::ops::graph::{ANY_TIME, FindEdges, Lists, Tree, Wanted};
use crate::base::{bits_below, derive};
use crate::memory::Span;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

/// All that an owner needs to know of a batch.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct Roots {
    pub key: u64,
    pub trees: usize,
    /// One for each tree, or none.
    pub times: Vec<i64>,
    /// The edge type, target and source of each hidden edge, in order.
    pub hidden: Vec<[u64; 3]>,
}

pub(super) struct Forest {
    pub trees: Span<Tree>,
    pub tree_bits: u64,
    /// By edge type, as a `Drawer` takes them.
    pub hidden: Vec<Span<u64>>,
    /// For each of this rank's batches, the number of its first tree.
    pub first_trees: Vec<u64>,
    _leases: Vec<Lease>,
}

impl Forest {
    /// `all` holds the roots of every batch of the wave, `own` among them. With `one_key`, a
    /// batch's trees all draw alike.
    pub fn new<'r>(
        sampler: &Sampler,
        all: impl Iterator<Item = &'r Roots>,
        own: impl Iterator<Item = &'r Roots>,
        one_key: bool,
    ) -> Result<Self> {
        let mut first_trees: BTreeMap<&Roots, u64> = all.map(|roots| (roots, 0)).collect();
        let mut trees = Vec::new();
        for (set, (roots, first_tree)) in first_trees.iter_mut().enumerate() {
            *first_tree = trees.len() as u64;
            for tree in 0..roots.trees {
                trees.push(Tree {
                    key: derive(roots.key, if one_key { 0 } else { tree as u64 }),
                    time: roots.times.get(tree).copied().unwrap_or(ANY_TIME),
                    hidden_set: set as u64,
                });
            }
        }

        let mut leases = Vec::new();
        let mut hidden = Vec::new();
        for (edge_type, &lists) in sampler.lists.iter().enumerate() {
            let sets = first_trees.keys().map(|roots| &roots.hidden[..]);
            let positions = find_hidden(sampler, lists, edge_type as u64, sets)?;
            hidden.push(sampler.upload(&positions, &mut leases)?);
        }
        Ok(Self {
            trees: sampler.upload(&trees, &mut leases)?,
            tree_bits: bits_below(trees.len() as u64),
            hidden,
            first_trees: own.map(|roots| first_trees[roots]).collect(),
            _leases: leases,
        })
    }
}

/// Names the hidden edges of one type that lie in this rank's mapped lists, in order.
fn find_hidden<'r>(
    sampler: &Sampler,
    lists: Lists,
    edge_type: u64,
    sets: impl Iterator<Item = &'r [[u64; 3]]>,
) -> Result<Vec<u64>> {
    let mut wanted = Vec::new();
    let mut sources = Vec::new();
    for (set, edges) in sets.enumerate() {
        let runs = edges.chunk_by(|a, b| a[..2] == b[..2]);
        for run in runs.filter(|run| run[0][0] == edge_type) {
            wanted.push(Wanted {
                set: set as u64,
                target: run[0][1],
                begin: sources.len(),
                end: sources.len() + run.len(),
            });
            sources.extend(run.iter().map(|[_, _, source]| source));
        }
    }
    if wanted.is_empty() {
        return Ok(Vec::new());
    }

    let queue = &sampler.queue;
    let mut leases = Vec::new();
    let mut capacity = sources.len();
    let wanted = sampler.upload(&wanted, &mut leases)?;
    let sources = sampler.upload::<u64>(&sources, &mut leases)?;
    // Parallel edges may make it take a second try.
    loop {
        let scratch = sampler.scratch;
        let (_lease, words) = scratch.borrow(queue, |carver| carver.take(1 + capacity))?;
        queue.fill(words, 0)?;
        queue.run(&FindEdges {
            lists,
            wanted,
            sources,
            found: words.slice(1..words.len()),
            count: words.first(1),
        })?;
        let mut found: Vec<u64> = sampler.download(words.shared())?;
        let count = found.remove(0) as usize;
        if count <= capacity {
            found.truncate(count);
            found.sort_unstable();
            return Ok(found);
        }
        capacity = count;
    }
}
