//! Random graphs, built in random ways and sampled in random ways, against the reference.

use super::reference::{self, Batch, Relation, Settings};
use super::{plain, skewed_edges};
use crate::cases;
use crate::support::*;
use fastrand::Rng;
use wholemem_core::*;

pub const ON_EACH_RANK: crate::OnEachRank = cases![samples_equal_the_reference];
pub const WHOLE: crate::Whole = cases![
    many_more_samples_equal_the_reference_on_one_rank,
    samples_equal_the_reference_on_split_islands,
];

const NODE_TYPES: [&str; 3] = ["a", "b", "c"];

#[derive(Clone, Copy, PartialEq)]
enum Times {
    None,
    OnEdges,
    OnNodes,
}

struct Model {
    typed: bool,
    nodes: Vec<i64>,
    relations: Vec<Relation>,
    times: Times,
    node_times: Vec<Vec<i64>>,
}

fn random_weight(random: &mut Rng) -> f64 {
    match random.u8(..10) {
        0 | 1 => 0.0,
        2 => 1e-30,
        3 => 1e6 * random.f64(),
        _ => random.f64(),
    }
}

fn random_times(random: &mut Rng, len: usize) -> Vec<i64> {
    (0..len).map(|_| random.i64(-5..20)).collect()
}

fn pick<T: Copy>(random: &mut Rng, choices: &[T]) -> T {
    choices[random.usize(..choices.len())]
}

impl Model {
    fn new(random: &mut Rng) -> Self {
        let typed = random.u8(..3) == 0;
        let types = if typed { 3 } else { 1 };
        let nodes: Vec<i64> = (0..types)
            .map(|_| pick(random, &[1, 7, 60, 900, 50_000]))
            .collect();
        let times = pick(random, &[Times::None, Times::OnEdges, Times::OnNodes]);
        let node_times: Vec<_> = nodes
            .iter()
            .map(|&len| random_times(random, len as usize))
            .collect();
        let weighted = random.bool();
        let mut relations = Vec::new();
        for index in 0..types {
            let source_type = random.usize(..types);
            let target_type = random.usize(..types);
            let len = pick(random, &[0, 9, 300, 300, 2500]);
            let [sources, _] = skewed_edges(random.u64(..), nodes[source_type], len);
            let [_, targets] = skewed_edges(random.u64(..), nodes[target_type].min(900), len);
            let of_sources = sources
                .iter()
                .map(|&id| node_times[source_type][id as usize]);
            // Some types of a graph may lack what others have.
            let has_extras = index == 0 || random.bool();
            relations.push(Relation {
                source_type,
                target_type,
                times: match times {
                    Times::OnEdges if has_extras => Some(random_times(random, len)),
                    Times::OnNodes => Some(of_sources.collect()),
                    _ => None,
                },
                weights: (weighted && has_extras)
                    .then(|| (0..len).map(|_| random_weight(random)).collect()),
                sources,
                targets,
            });
        }
        relations.sort_by_key(|relation| relation.source_type);
        Self {
            typed,
            nodes,
            relations,
            times,
            node_times,
        }
    }

    fn node_type(&self, index: usize) -> &'static str {
        if self.typed { NODE_TYPES[index] } else { "" }
    }

    fn edge_type(&self, index: usize) -> [&'static str; 3] {
        let relation = &self.relations[index];
        let source = self.node_type(relation.source_type);
        [
            source,
            self.node_type(index),
            self.node_type(relation.target_type),
        ]
    }

    /// Each rank gives all edges, or else a random part.
    fn edges(&self, index: usize, group: &Group, random: &mut Rng) -> Edges<'_> {
        let relation = &self.relations[index];
        let len = relation.sources.len();
        let mut cuts: Vec<usize> = (1..group.size()).map(|_| random.usize(..=len)).collect();
        cuts.extend([0, len]);
        cuts.sort();
        let is_local = random.bool();
        let part = match is_local {
            true => cuts[group.rank()]..cuts[group.rank() + 1],
            false => 0..len,
        };
        let make = if is_local { Edges::local } else { Edges::new };
        let mut edges = make(
            &relation.sources[part.clone()],
            &relation.targets[part.clone()],
        );
        if let Some(weights) = &relation.weights {
            edges = edges.weights(&weights[part.clone()]);
        }
        if let Some(times) = relation
            .times
            .as_ref()
            .filter(|_| self.times == Times::OnEdges)
        {
            edges = edges.times(&times[part]);
        }
        edges
    }

    fn build(&self, group: &Group, random: &mut Rng) -> Graph {
        let mut edges = Vec::new();
        for index in 0..self.relations.len() {
            edges.push((self.edge_type(index), self.edges(index, group, random)));
        }
        random.shuffle(&mut edges);
        let (layout, location) = pick(random, &placements(group));
        let mut builder = GraphBuilder::typed(edges).layout(layout).location(location);
        for (index, &nodes) in self.nodes.iter().enumerate() {
            builder = match self.times {
                Times::OnNodes => {
                    builder.node_times_of(self.node_type(index), &self.node_times[index])
                }
                _ => builder.num_nodes_of(self.node_type(index), nodes as u64),
            };
        }
        if !self.typed && random.bool() {
            let mut counts = vec![0; group.size()];
            let first = random.u64(..=self.nodes[0].min(5) as u64);
            counts[random.usize(..group.size())] += first;
            counts[random.usize(..group.size())] += self.nodes[0] as u64 - first;
            builder = builder.partition(Partition::Counts(counts));
        }
        builder.build(group).unwrap()
    }

    fn settings(&self, random: &mut Rng, temporal: bool) -> Settings {
        let hops = pick(random, &[0, 1, 2, 2, 2, 3]);
        let choices: &[i64] = match hops {
            1 => &[-1, 0, 1, 5, 70, 200, 1000],
            2 => &[-1, 0, 1, 3, 9, 70],
            _ => &[0, 2, 3, 4],
        };
        let mut settings = Settings {
            seed: random.u64(..3),
            disjoint: random.u8(..4) == 0,
            ..Settings::default()
        };
        for _ in &self.relations {
            settings
                .fan_out
                .push((0..hops).map(|_| pick(random, choices)).collect());
        }
        match random.u8(..5) {
            0 => settings.labor = true,
            1 if temporal => settings.last = true,
            _ => {
                let has_weights = self.relations.iter().any(|each| each.weights.is_some());
                settings.weighted = has_weights && random.u8(..4) > 0;
                settings.replace = random.u8(..3) == 0;
            }
        }
        settings
    }

    fn batch(&self, random: &mut Rng, number: u64, temporal: bool) -> Batch {
        let mut batch = Batch {
            number,
            ..Batch::default()
        };
        for &nodes in &self.nodes {
            let len = pick(random, &[0, 1, 4, 12]);
            let [seeds, _] = skewed_edges(random.u64(..), nodes.min(900), len);
            batch.seeds.push(seeds);
            if temporal {
                batch.times.push(random_times(random, len));
            }
        }
        for relation in &self.relations {
            let share = pick(random, &[0.0, 0.0, 0.05, 0.9]);
            let pairs = relation.sources.iter().zip(&relation.targets).take(300);
            let (sources, targets) = pairs.filter(|_| random.f64() < share).unzip();
            batch.hidden.push([sources, targets]);
        }
        batch
    }

    fn sampling(&self, settings: &Settings, temporal: bool) -> Sampling {
        let mut sampling = Sampling::default()
            .seed(settings.seed)
            .replace(settings.replace)
            .weighted(settings.weighted)
            .disjoint(settings.disjoint);
        for (index, fan_out) in settings.fan_out.iter().enumerate() {
            sampling = sampling.fan_out_of(self.edge_type(index), fan_out);
        }
        if settings.labor {
            sampling = sampling.method(SampleMethod::Labor);
        }
        match settings.last {
            true => sampling.temporal(Temporal::Last),
            false if temporal => sampling.temporal(Temporal::Uniform),
            false => sampling,
        }
    }

    fn seeds<'a>(&self, batch: &'a Batch, with_times: bool) -> Seeds<'a> {
        let mut seeds = Seeds::default();
        for (index, ids) in batch.seeds.iter().enumerate() {
            seeds = seeds.of_type(self.node_type(index), ids);
        }
        for (index, times) in batch.times.iter().enumerate().filter(|_| with_times) {
            seeds = seeds.times_of(self.node_type(index), times);
        }
        for (index, [sources, targets]) in batch.hidden.iter().enumerate() {
            seeds = seeds.hide_of(self.edge_type(index), sources, targets);
        }
        seeds
    }

    /// Gives each seed its node's time.
    fn use_node_times(&self, batch: &mut Batch) {
        for (index, times) in batch.times.iter_mut().enumerate() {
            let seeds = batch.seeds[index].iter();
            *times = seeds
                .map(|&id| self.node_times[index][id as usize])
                .collect();
        }
    }

    /// `shared` is the same on every rank, and `own` is not. Gives the number of edges.
    fn check_a_call(
        &self,
        graph: &Graph,
        shared: &mut Rng,
        own: &mut Rng,
        out: &mut Vec<Sample>,
    ) -> usize {
        let temporal = self.times != Times::None && shared.bool();
        let settings = self.settings(shared, temporal);
        let first = own.u64(..2);
        let numbers = first..first + pick(own, &[0, 1, 1, 3]);
        let mut batches: Vec<Batch> = numbers
            .map(|number| self.batch(own, number, temporal))
            .collect();
        let with_times = self.times != Times::OnNodes || own.bool();
        for batch in batches.iter_mut().filter(|_| !with_times) {
            self.use_node_times(batch);
        }

        let seeds: Vec<Seeds> = batches
            .iter()
            .map(|batch| self.seeds(batch, with_times))
            .collect();
        let sampling = self.sampling(&settings, temporal).batch_number(first);
        graph
            .sample_into(&seeds, &sampling, out, &Options::default())
            .unwrap();
        assert_eq!(out.len(), batches.len());
        let mut edges = 0;
        for (sample, batch) in out.iter().zip(&batches) {
            let expected = reference::sample(&self.relations, &settings, batch);
            assert!(
                plain(sample) == expected,
                "{graph:?}, {settings:?}, {:?}",
                batch.seeds
            );
            edges += expected
                .edges
                .iter()
                .map(|each| each.ids.len())
                .sum::<usize>();
        }
        edges
    }
}

fn check_graphs(group: &Group, seeds: std::ops::Range<u64>) {
    let mut out = Vec::new();
    let mut edges = 0;
    for seed in seeds {
        let mut shared = Rng::with_seed(seed);
        let mut own = Rng::with_seed(seed << 8 | group.rank() as u64);
        let model = Model::new(&mut shared);
        let graph = model.build(group, &mut shared);
        for _ in 0..8 {
            edges += model.check_a_call(&graph, &mut shared, &mut own, &mut out);
        }
    }
    assert!(edges > 1000, "only {edges} edges were compared");
}

fn samples_equal_the_reference(group: &Group) {
    let first = 100 * (group.size() + group.nodes().len()) as u64;
    check_graphs(group, first..first + 16);
}

fn many_more_samples_equal_the_reference_on_one_rank(device: Device) {
    on_ranks(device, "0", |group| check_graphs(group, 0..150));
}

fn samples_equal_the_reference_on_split_islands(device: Device) {
    on_ranks(device, "00001/00110", |group| {
        check_graphs(group, 1000..1016)
    });
}
