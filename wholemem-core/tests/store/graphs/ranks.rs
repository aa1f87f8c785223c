//! Sampling across islands: what travels, uneven ranks, and failures on one of them.

use super::{edge_ids, sampled, skewed_edges};
use crate::cases;
use crate::support::*;
use std::panic::AssertUnwindSafe;
use wholemem_core::ErrorKind::{InvalidInput, Mismatch, OutOfRange, PeerLost};
use wholemem_core::*;

pub const WHOLE: crate::Whole = cases![
    only_the_draws_travel_and_once_for_an_island,
    finished_ranks_serve_the_others,
    a_failure_on_one_rank_reaches_all_and_passes,
    a_rank_that_dies_inside_a_sample_ends_the_others_calls,
    threads_sample_a_mapped_graph_at_once,
];

fn only_the_draws_travel_and_once_for_an_island(device: Device) {
    let sources: Vec<i64> = (0..100_000).collect();
    let targets = vec![99_999; sources.len()];
    on_ranks(device, "0011", |group| {
        let edges = Edges::new(&sources, &targets).weights(&targets);
        let graph = GraphBuilder::from_edges(edges).build(group).unwrap();
        let received = |sampling: Sampling| {
            let before = graph.stats().bytes_from_other_nodes;
            assert!(!edge_ids(&graph, &[99_999, 99_999], &sampling).is_empty());
            sum(group, graph.stats().bytes_from_other_nodes - before)
        };
        let ten = || Sampling::new(&[10]).seed(1);
        assert_eq!(received(ten()), 160);
        assert_eq!(received(ten().weighted(false)), 160);
        assert_eq!(received(ten().batch_number(group.rank() as u64)), 2 * 160);
        let labor = ten().weighted(false).method(SampleMethod::Labor);
        assert!(received(labor.batch_number(group.rank() as u64)) <= 8 + 2 * 160);
    });
}

fn finished_ranks_serve_the_others(device: Device) {
    let [sources, targets] = skewed_edges(3, 200, 5000);
    let times: Vec<i64> = (0..200).collect();
    let build = || GraphBuilder::from_edges(Edges::new(&sources, &targets)).node_times(&times);
    let alone = build()
        .build(&builder(Device::Cpu, "0").solo().unwrap())
        .unwrap();
    for topology in ["00", "0011", "012"] {
        on_ranks(device, topology, |group| {
            let graph = build().layout(Layout::Hierarchy).build(group).unwrap();
            let join = group.join().unwrap();
            for turn in 0..2 * group.rank() as u64 {
                let mut sampling = Sampling::new(&[-1, 2]).seed(turn);
                if turn % 2 == 1 {
                    sampling = sampling.temporal(Temporal::Last);
                }
                // More batches than one wave takes.
                let seeds = vec![Seeds::from(&[150, 199]); 1 + 33 * group.rank()];
                let of = |graph: &Graph| {
                    let samples = graph.sample_many(&seeds, &sampling).unwrap();
                    samples.iter().map(super::plain).collect::<Vec<_>>()
                };
                assert!(of(&graph) == of(&alone));
            }
            join.finish().unwrap();
        });
    }
}

fn a_failure_on_one_rank_reaches_all_and_passes(device: Device) {
    let [sources, targets] = skewed_edges(4, 200, 5000);
    for topology in ["00", "0011"] {
        on_ranks(device, topology, |group| {
            let builder = GraphBuilder::from_edges(Edges::new(&sources, &targets)).num_nodes(200);
            let graph = builder.layout(Layout::Hierarchy).build(group).unwrap();
            let sampling = Sampling::new(&[3, -1]).seed(0);
            let expected = sampled(&graph, &[5, 190], &sampling);
            let is_faulty = group.rank() == 1;

            let seeds = [5, if is_faulty { 200 } else { 6 }];
            let words = ["seed 200 at position 1", "200 nodes"];
            fails(graph.sample(&seeds, &sampling), OutOfRange, &words);
            let own = Sampling::new(&[if is_faulty { -5 } else { 1 }]);
            fails(graph.sample(&[5], &own), InvalidInput, &["-5"]);
            let seeds = vec![0; if is_faulty { 5000 } else { 1 }];
            let huge = Sampling::new(&[1, 1 << 20]).replace(true).disjoint(true);
            fails(
                graph.sample(&seeds, &huge),
                InvalidInput,
                &["hop 2 needs room"],
            );
            if group.nodes().len() > 1 {
                let own = Sampling::new(&[if is_faulty { 2 } else { 1 }]);
                fails(
                    graph.sample(&[5], &own),
                    Mismatch,
                    &["rank 1 with the fan-out [2]"],
                );
            }
            assert!(sampled(&graph, &[5, 190], &sampling) == expected);
        });
    }
}

fn a_rank_that_dies_inside_a_sample_ends_the_others_calls(device: Device) {
    let [sources, targets] = skewed_edges(4, 200, 5000);
    for fatal_stage in ["step", "post", "fetch", "fill"] {
        let survivors = on_ranks(device, "0011", |group| {
            let edges = Edges::new(&sources, &targets);
            let graph = GraphBuilder::from_edges(edges).build(group).unwrap();
            if group.rank() == 1 {
                at_each_stage(move |stage| {
                    if stage == fatal_stage {
                        std::panic::resume_unwind(Box::new(()));
                    }
                });
            }
            let sample = || graph.sample(&[5, 190], &Sampling::new(&[3, -1])).err();
            let error = std::panic::catch_unwind(AssertUnwindSafe(sample)).ok()?;
            error.map(|error| error.kind())
        });
        assert_eq!(
            survivors,
            [Some(PeerLost), None, Some(PeerLost), Some(PeerLost)]
        );
    }
}

fn threads_sample_a_mapped_graph_at_once(device: Device) {
    let [sources, targets] = skewed_edges(5, 2000, 50_000);
    let group = builder(device, "0").solo().unwrap();
    let graph = GraphBuilder::from_edges(Edges::new(&sources, &targets))
        .build(&group)
        .unwrap();
    let sample = |seed| {
        sampled(
            &graph,
            &[1, 2, 3, 500],
            &Sampling::new(&[9, 9, 9]).seed(seed),
        )
    };
    let expected: Vec<_> = (0..20).map(sample).collect();
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| assert!((0..20).map(sample).eq(expected.iter().cloned())));
        }
    });
}
