//! Inputs on which other samplers have failed, on every placement.

use super::{edge_ids, graphs, sampled};
use crate::cases;
use crate::support::*;
use wholemem_core::*;

pub const ON_EACH_RANK: crate::OnEachRank = cases![
    each_pair_of_four_neighbours_is_as_likely,
    a_graph_without_edges_keeps_the_seeds,
    isolated_and_repeated_seeds,
    all_edges_are_taken_once,
    hidden_and_weightless_edges_are_never_drawn,
    typed_seeds_count_in_hop_zero,
    edge_features_go_by_edge_id,
];

const NONE: &[i64] = &[];

fn each_pair_of_four_neighbours_is_as_likely(group: &Group) {
    let edges = || GraphBuilder::from_edges(Edges::new(&[1, 2, 3, 4], &[0; 4]));
    let seeds = vec![0; if group.rank() == 0 { 60_000 } else { 0 }];
    for graph in graphs(group, edges) {
        let drawn = edge_ids(&graph, &seeds, &Sampling::new(&[2]).seed(1).disjoint(true));
        let mut counts = [0; 16];
        for pair in drawn.chunks(2) {
            counts[1 << pair[0] | 1 << pair[1]] += 1;
        }
        for (set, count) in counts.into_iter().enumerate() {
            let expected = if set.count_ones() == 2 {
                seeds.len() / 6
            } else {
                0
            };
            assert!(expected.abs_diff(count) <= expected / 30, "{counts:?}");
        }
    }
}

fn a_graph_without_edges_keeps_the_seeds(group: &Group) {
    for graph in graphs(group, || {
        GraphBuilder::from_edges(Edges::new(NONE, NONE)).num_nodes(5)
    }) {
        let sample = sampled(&graph, &[1, 2], &Sampling::new(&[3]).replace(true));
        assert_eq!(sample.nodes[0].ids, [1, 2]);
        assert_eq!(sample.edges[0].ids, NONE);
        assert_eq!(graph.degrees().unwrap(), [0; 5]);
    }
}

fn isolated_and_repeated_seeds(group: &Group) {
    let edges = || GraphBuilder::from_edges(Edges::new(&[5, 5, 8, 2], &[7, 3, 2, 8])).num_nodes(10);
    for graph in graphs(group, edges) {
        let is_last = group.rank() + 1 == group.size();
        let seeds = if is_last { [0, 9] } else { [7, 3] };
        let sample = sampled(&graph, &seeds, &Sampling::new(&[2, 2]));
        assert_eq!(sample.edges[0].per_hop, [if is_last { 0 } else { 2 }, 0]);
        assert_eq!(sample.edges[0].sources.is_empty(), is_last);

        let sample = sampled(&graph, &[8, 8], &Sampling::new(&[2, 2]));
        assert_eq!(sample.nodes[0].ids, [8, 8, 2]);
        assert_eq!(sample.edges[0].sources, [2, 2, 0]);
        assert_eq!(sample.edges[0].targets, [0, 1, 2]);

        let sample = sampled(&graph, &[7, 3], &Sampling::new(&[2]).disjoint(true));
        assert_eq!(sample.nodes[0].ids, [7, 3, 5, 5]);
        assert_eq!(sample.nodes[0].batch, [0, 1, 0, 1]);
    }
}

fn all_edges_are_taken_once(group: &Group) {
    let sources: Vec<i64> = (0..5001).collect();
    let mut targets = vec![2; 5001];
    targets[0] = 1;
    for graph in graphs(group, || {
        GraphBuilder::from_edges(Edges::new(&sources, &targets))
    }) {
        assert_eq!(edge_ids(&graph, &[0, 1, 2], &Sampling::new(&[-1])), sources);
        assert_eq!(edge_ids(&graph, &[0, 1, 2], &Sampling::new(&[0])), NONE);
    }
}

fn hidden_and_weightless_edges_are_never_drawn(group: &Group) {
    let edges = || {
        let edges = Edges::new(&[1, 2, 3, 4, 0, 2], &[0, 0, 0, 0, 4, 4]);
        GraphBuilder::from_edges(edges.weights(&[0.0f32, 1.0, 0.0, 2.0, 1.0, 1.0]))
    };
    for graph in graphs(group, edges) {
        assert_eq!(edge_ids(&graph, &[0], &Sampling::new(&[3])), [1, 3]);
        for weighted in [false, true] {
            let sampling = Sampling::new(&[2]).replace(true).weighted(weighted);
            let seeds = Seeds::from(&[4]).hide(&[0], &[4]);
            assert_eq!(edge_ids(&graph, seeds, &sampling), [5, 5]);
        }
    }
}

fn typed_seeds_count_in_hop_zero(group: &Group) {
    let edges = || {
        let rates = (["user", "rates", "item"], Edges::new(&[0], &[0]));
        let rated_by = (["item", "rated by", "user"], Edges::new(&[0], &[0]));
        GraphBuilder::typed([rates, rated_by]).num_nodes_of("user", 2)
    };
    for graph in graphs(group, edges) {
        let seeds = Seeds::default()
            .of_type("user", &[0, 1])
            .of_type("item", &[0]);
        let sample = sampled(&graph, seeds, &Sampling::new(&[2]));
        assert_eq!(graph.node_types(), [("item", 1), ("user", 2)]);
        assert_eq!(sample.nodes[0].per_hop, [1, 0]);
        assert_eq!(sample.nodes[1].per_hop, [2, 0]);
    }
}

fn edge_features_go_by_edge_id(group: &Group) {
    let sources = [5i64, 0, 3, 1, 4, 2, 0, 5];
    let targets = [4i64, 5, 0, 2, 1, 4, 3, 0];
    let features: Vec<i64> = sources
        .iter()
        .zip(targets)
        .map(|(s, t)| 10 * s + t)
        .collect();
    let features = TableBuilder::from_array(&[8], &features)
        .build(group)
        .unwrap();
    for graph in graphs(group, || {
        GraphBuilder::from_edges(Edges::new(&sources, &targets))
    }) {
        let sample = graph.sample(&[0], &Sampling::new(&[-1, -1, -1])).unwrap();
        let nodes = sample.nodes().to_vec().unwrap();
        let ends = rows_of(&nodes, &sample.edge_index().to_vec().unwrap(), 1);
        let (sources, targets) = ends.split_at(ends.len() / 2);
        let expected: Vec<i64> = sources
            .iter()
            .zip(targets)
            .map(|(s, t)| 10 * s + t)
            .collect();
        assert_eq!(expected.len(), 4);
        assert_eq!(features.gather::<i64>(sample.edge_ids()).unwrap(), expected);
    }
}
