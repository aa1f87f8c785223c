//! Chi-square tests of the reference, across nodes and across seeds. The product must give the same
//! samples, so it is as fair.

use super::reference::{self, Batch, Relation, Settings};
use super::sampled;
use crate::cases;
use crate::support::*;
use std::collections::BTreeMap;
use wholemem_core::*;

pub const WHOLE: crate::Whole = cases![
    uniform_draws_are_fair,
    weighted_draws_are_fair,
    labor_keeps_each_edge_as_often,
    hops_and_batches_draw_independently,
];

const TRIALS: usize = 3000;
const DEGREE: usize = 5;
const WEIGHTS: [f64; DEGREE] = [1.0, 2.0, 3.0, 4.0, 10.0];

/// Each of `nodes` has `DEGREE` neighbours of its own.
fn stars(nodes: usize) -> Relation {
    let edges = 0..(nodes * DEGREE) as i64;
    Relation {
        sources: edges.clone().collect(),
        targets: edges.map(|edge| edge / DEGREE as i64).collect(),
        weights: Some(WEIGHTS.repeat(nodes)),
        ..Relation::default()
    }
}

/// The positions that each of `nodes` stars draws in one hop, which the product must draw too.
fn draws(graph: &Graph, relation: &Relation, settings: &Settings) -> Vec<Vec<usize>> {
    let seeds: Vec<i64> = (0..(relation.sources.len() / DEGREE) as i64).collect();
    let mut sampling = Sampling::new(&settings.fan_out[0])
        .seed(settings.seed)
        .replace(settings.replace)
        .weighted(settings.weighted);
    if settings.labor {
        sampling = sampling.method(SampleMethod::Labor);
    }
    let batch = Batch {
        seeds: vec![seeds.clone()],
        ..Batch::default()
    };
    let sample = reference::sample(std::slice::from_ref(relation), settings, &batch);
    assert!(sampled(graph, &seeds, &sampling) == sample);
    let mut draws = vec![Vec::new(); seeds.len()];
    for &id in &sample.edges[0].ids {
        draws[id as usize / DEGREE].push(id as usize % DEGREE);
    }
    draws
}

/// Fails about once in 30,000 runs of a fair generator. `chance` gives that of an outcome.
#[track_caller]
fn assert_fits(outcomes: Vec<Vec<usize>>, possible: usize, chance: impl Fn(&[usize]) -> f64) {
    let trials = outcomes.len() as f64;
    let mut counts = BTreeMap::new();
    for outcome in outcomes {
        *counts.entry(outcome).or_insert(0.0) += 1.0;
    }
    assert_eq!(counts.len(), possible);
    let term = |(outcome, count): (&Vec<usize>, &f64)| {
        let expected = trials * chance(outcome);
        (count - expected).powi(2) / expected
    };
    let statistic: f64 = counts.iter().map(term).sum();
    // The Wilson-Hilferty approximation of the quantile at four standard deviations.
    let freedom = (possible - 1) as f64;
    let variance = 2.0 / (9.0 * freedom);
    let limit = freedom * (1.0 - variance + 4.0 * variance.sqrt()).powi(3);
    assert!(statistic < limit, "{statistic} is over {limit}: {counts:?}");
}

/// Tests two draws from each of many nodes under one seed, and from one node under many seeds.
fn check(
    device: Device,
    mut settings: Settings,
    possible: usize,
    chance: impl Fn(&[usize]) -> f64,
) {
    let group = builder(device, "0").solo().unwrap();
    let build = |relation: &Relation| {
        let edges = Edges::new(&relation.sources, &relation.targets);
        let edges = edges.weights(relation.weights.as_ref().unwrap());
        GraphBuilder::from_edges(edges).build(&group).unwrap()
    };
    settings.fan_out = vec![vec![2]];
    let many = stars(TRIALS);
    assert_fits(draws(&build(&many), &many, &settings), possible, &chance);

    let one = stars(1);
    let graph = build(&one);
    let mut outcomes = Vec::new();
    for seed in 0..TRIALS as u64 {
        settings.seed = seed;
        outcomes.extend(draws(&graph, &one, &settings));
    }
    assert_fits(outcomes, possible, chance);
}

fn uniform_draws_are_fair(device: Device) {
    check(device, Settings::default(), 20, |_| 1.0 / 20.0);
    let settings = Settings {
        replace: true,
        ..Settings::default()
    };
    check(device, settings, 25, |_| 1.0 / 25.0);
}

fn weighted_draws_are_fair(device: Device) {
    let share = |position: usize| WEIGHTS[position] / WEIGHTS.iter().sum::<f64>();
    let mut settings = Settings {
        weighted: true,
        ..Settings::default()
    };
    check(device, settings.clone(), 10, |pair| {
        let [a, b] = [share(pair[0]), share(pair[1])];
        a * b / (1.0 - a) + b * a / (1.0 - b)
    });
    settings.replace = true;
    check(device, settings, 25, |pair| share(pair[0]) * share(pair[1]));
}

fn labor_keeps_each_edge_as_often(device: Device) {
    let settings = Settings {
        labor: true,
        ..Settings::default()
    };
    check(device, settings, 32, |kept| {
        0.4f64.powi(kept.len() as i32) * 0.6f64.powi((DEGREE - kept.len()) as i32)
    });
}

/// One node draws once as a seed, once more in the next batch, and once in a second hop.
fn hops_and_batches_draw_independently(device: Device) {
    let group = builder(device, "0").solo().unwrap();
    let edges = Edges::new(&[2, 3, 4, 0], &[0, 0, 0, 1]);
    let graph = GraphBuilder::from_edges(edges).build(&group).unwrap();
    let mut outcomes = Vec::new();
    for seed in 0..TRIALS as u64 {
        let sampling = Sampling::new(&[1, 1]).seed(seed);
        let last_draw = |node: i64, number| {
            let drawn = super::edge_ids(&graph, &[node], &sampling.clone().batch_number(number));
            *drawn.last().unwrap() as usize
        };
        outcomes.push(vec![last_draw(0, 0), last_draw(0, 1), last_draw(1, 0)]);
    }
    assert_fits(outcomes, 27, |_| 1.0 / 27.0);
}
