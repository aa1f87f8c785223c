//! What a batch starts from.

use super::Sampling;
use super::forest::Roots;
use super::recipe::{MAX_ITEMS, Recipe};
use crate::Result;
use crate::backend::{Array, Queue};
use crate::base::{derive, unique_number};
use crate::graph::Schema;
use crate::graph::schema::{NO_EDGE_TYPE, of_node_type};
use wholemem_comm::{ensure, error};

/// The nodes that one batch starts from. Any array of ids converts into it.
#[derive(Clone, Default)]
#[must_use]
pub struct Seeds<'a> {
    pub(super) nodes: Vec<(String, Array<'a>)>,
    pub(super) times: Vec<(String, Array<'a>)>,
    hidden: Vec<Hidden<'a>>,
    seed: Option<u64>,
}

#[derive(Clone)]
struct Hidden<'a> {
    edge_type: [String; 3],
    sources: Array<'a>,
    targets: Array<'a>,
}

impl<'a, T: Into<Array<'a>>> From<T> for Seeds<'a> {
    fn from(ids: T) -> Self {
        Self::default().of_type("", ids)
    }
}

impl<'a> Seeds<'a> {
    /// Adds seeds of one node type. Disjoint seeds are numbered in the order of these calls.
    pub fn of_type(mut self, node_type: &str, ids: impl Into<Array<'a>>) -> Self {
        self.nodes.push((node_type.into(), ids.into()));
        self
    }

    /// A time for each seed, as [`Sampling::temporal`] uses it.
    pub fn times(self, times: impl Into<Array<'a>>) -> Self {
        self.times_of("", times)
    }

    /// As [`Seeds::times`], for the seeds of one node type.
    pub fn times_of(mut self, node_type: &str, times: impl Into<Array<'a>>) -> Self {
        self.times.push((node_type.into(), times.into()));
        self
    }

    /// Samples this batch as if the graph had no edge from any of `sources` to its one of
    /// `targets`.
    pub fn hide(self, sources: impl Into<Array<'a>>, targets: impl Into<Array<'a>>) -> Self {
        self.hide_of(NO_EDGE_TYPE, sources, targets)
    }

    /// As [`Seeds::hide`], for one edge type.
    pub fn hide_of(
        mut self,
        edge_type: [&str; 3],
        sources: impl Into<Array<'a>>,
        targets: impl Into<Array<'a>>,
    ) -> Self {
        self.hidden.push(Hidden {
            edge_type: edge_type.map(String::from),
            sources: sources.into(),
            targets: targets.into(),
        });
        self
    }

    /// Draws this batch as the first of a call with this [seed](Sampling::seed). So batches of one
    /// call can share their LABOR draws with some batches and not with others.
    pub fn seed(mut self, seed: u64) -> Self {
        self.seed = Some(seed);
        self
    }

    pub(super) fn times_for(&self, node_type: &str) -> Option<Array<'a>> {
        let mut given = self.times.iter().rev();
        let (_, times) = given.find(|(name, _)| name == node_type)?;
        Some(*times)
    }
}

/// A batch's seeds of one node type.
pub(super) struct TypedSeeds<'a> {
    pub node_type: usize,
    pub ids: Array<'a>,
}

/// A batch that has been checked, but for the range of its seeds.
pub(super) struct Batch<'a> {
    pub seeds: Vec<TypedSeeds<'a>>,
    pub roots: Roots,
}

impl Batch<'_> {
    pub fn len(&self) -> usize {
        self.seeds.iter().map(|seeds| seeds.ids.len()).sum()
    }
}

/// What one rank asks of one call.
pub(super) struct Order<'a> {
    pub recipe: Recipe,
    pub batches: Vec<Batch<'a>>,
    pub disjoint: bool,
}

impl<'a> Order<'a> {
    pub fn new(
        schema: &Schema,
        queue: &Queue,
        batches: &[Seeds<'a>],
        sampling: &Sampling,
    ) -> Result<Self> {
        let recipe = Recipe::new(sampling, schema)?;
        let has_times = |seeds: &Seeds| !seeds.times.is_empty();
        let temporal = sampling.temporal.is_some() || batches.iter().any(has_times);
        ensure!(
            !temporal || schema.edge_types.iter().any(|each| each.timed),
            InvalidInput,
            "the graph has no times"
        );
        let disjoint = sampling.disjoint || temporal;
        let seed = sampling.seed.unwrap_or_else(unique_number);

        let checker = Checker { schema, queue };
        let mut checked = Vec::new();
        for (index, seeds) in batches.iter().enumerate() {
            let seed_key = derive(0, seeds.seed.unwrap_or(seed));
            let number = match seeds.seed {
                Some(_) => 0,
                None => sampling.batch_number.wrapping_add(index as u64),
            };
            let typed = checker.seeds(seeds)?;
            let len = typed.iter().map(|seeds| seeds.ids.len()).sum();
            let roots = Roots {
                key: match recipe.labor {
                    true => seed_key,
                    false => derive(seed_key, number),
                },
                trees: if disjoint { len } else { 1 },
                times: match temporal {
                    true => checker.times(seeds)?,
                    false => Vec::new(),
                },
                hidden: checker.hidden(seeds)?,
            };
            checked.push(Batch {
                seeds: typed,
                roots,
            });
        }
        Ok(Self {
            recipe,
            batches: checked,
            disjoint,
        })
    }
}

struct Checker<'c> {
    schema: &'c Schema,
    queue: &'c Queue,
}

impl Checker<'_> {
    fn seeds<'a>(&self, seeds: &Seeds<'a>) -> Result<Vec<TypedSeeds<'a>>> {
        let mut typed: Vec<TypedSeeds> = Vec::new();
        for &(ref name, ids) in &seeds.nodes {
            let node_type = self.schema.node_type(name)?;
            ids.check_integers("seeds", self.queue)?;
            let len = ids.len();
            ensure!(
                typed.iter().all(|other| other.node_type != node_type),
                InvalidInput,
                "the seeds{} are given twice",
                of_node_type(name)
            );
            ensure!(
                len as u64 <= MAX_ITEMS,
                InvalidInput,
                "{len} seeds exceed the limit of {MAX_ITEMS}"
            );
            ensure!(
                len == 0 || self.schema.node_types[node_type].nodes > 0,
                OutOfRange,
                "there are seeds{}, but no such nodes",
                of_node_type(name)
            );
            typed.push(TypedSeeds { node_type, ids });
        }
        Ok(typed)
    }

    /// Those of all seeds, in order.
    fn times(&self, seeds: &Seeds) -> Result<Vec<i64>> {
        for (name, _) in &seeds.times {
            self.schema.node_type(name)?;
            ensure!(
                seeds.nodes.iter().any(|(other, _)| other == name),
                InvalidInput,
                "there are seed times{}, but no such seeds",
                of_node_type(name)
            );
        }
        let mut all = Vec::new();
        for (name, ids) in &seeds.nodes {
            let of_type = of_node_type(name);
            let len = ids.len();
            let times = match seeds.times_for(name) {
                Some(times) => times,
                None if len == 0 => continue,
                None => return Err(error!(InvalidInput, "the seeds{of_type} need times")),
            };
            times.check_integers("seed times", self.queue)?;
            ensure!(
                times.len() == len,
                InvalidInput,
                "there are {len} seeds{of_type}, but {} times",
                times.len()
            );
            all.extend(self.queue.cast_to_vec::<i64>(times)?);
        }
        Ok(all)
    }

    /// The edge type, target and source of each hidden edge, in order.
    fn hidden(&self, seeds: &Seeds) -> Result<Vec<[u64; 3]>> {
        let mut edges = Vec::new();
        for hidden in &seeds.hidden {
            let name = hidden.edge_type.each_ref().map(String::as_str);
            let index = self.schema.edge_type(name)?;
            let edge_type = &self.schema.edge_types[index];
            let sources = self.hidden_nodes(hidden.sources, "source", edge_type.source)?;
            let targets = self.hidden_nodes(hidden.targets, "target", edge_type.target)?;
            ensure!(
                sources.len() == targets.len(),
                InvalidInput,
                "the hidden edges have {} sources, but {} targets",
                sources.len(),
                targets.len()
            );
            for (source, target) in sources.into_iter().zip(targets) {
                edges.push([index as u64, target as u64, source as u64]);
            }
        }
        edges.sort_unstable();
        edges.dedup();
        Ok(edges)
    }

    fn hidden_nodes(&self, ids: Array, role: &str, node_type: usize) -> Result<Vec<i64>> {
        ids.check_integers("hidden edges", self.queue)?;
        let node_type = &self.schema.node_types[node_type];
        let ids: Vec<i64> = self.queue.cast_to_vec(ids)?;
        for (position, &id) in ids.iter().enumerate() {
            ensure!(
                (id as u64) < node_type.nodes,
                OutOfRange,
                "the {role} {id} of hidden edge {position} is out of range for {} nodes{}",
                node_type.nodes,
                of_node_type(&node_type.name)
            );
        }
        Ok(ids)
    }
}
