//! The ways to build a graph, and what they refuse.

use super::{edge_ids, graphs, sampled, skewed_edges};
use crate::cases;
use crate::support::*;
use wholemem_core::ErrorKind::{InvalidInput, Mismatch, OutOfRange, Unsupported};
use wholemem_core::*;

pub const WHOLE: crate::Whole = cases![
    csc_arrays_give_the_graph_of_their_edges,
    edges_may_lie_on_the_device_in_either_width,
    bad_edges_are_named_on_every_rank,
    bad_settings_are_refused,
    bad_samples_are_refused,
    each_node_can_hold_a_replica,
    ranges_take_bounds_on_the_device,
];

fn csc_arrays_give_the_graph_of_their_edges(device: Device) {
    let [sources, mut targets] = skewed_edges(1, 40, 3000);
    targets.sort();
    let offset = |node| targets.partition_point(|&target| target < node) as i32;
    let offsets: Vec<i32> = (0..=43).map(offset).collect();
    let times: Vec<i64> = (0..3000).map(|edge| edge * 7 % 31).collect();
    for topology in ["0", "0011"] {
        on_ranks(device, topology, |group| {
            for timed in [false, true] {
                let build = |csc| {
                    let edges = match csc {
                        true => Edges::from_csc(&offsets, &sources),
                        false => Edges::new(&sources, &targets),
                    };
                    let edges = if timed { edges.times(&times) } else { edges };
                    GraphBuilder::from_edges(edges.weights(&times)).num_nodes(43)
                };
                let expected = build(false).build(group).unwrap();
                for graph in graphs(group, || build(true)) {
                    assert_eq!(graph.degrees().unwrap(), expected.degrees().unwrap());
                    for fan_out in [[-1, 0], [4, 3]] {
                        let sampling = Sampling::new(&fan_out).seed(3);
                        let of = |graph| sampled(graph, &[0, 39, 42, 7], &sampling);
                        assert!(of(&graph) == of(&expected));
                    }
                }
            }
        });
    }
}

fn edges_may_lie_on_the_device_in_either_width(device: Device) {
    on_ranks(device, "01", |group| {
        let sources = DeviceBuffer::from_slice(group, &[1i32, 2]).unwrap();
        let targets = DeviceBuffer::from_slice(group, &[0i64, 3]).unwrap();
        let weights = DeviceBuffer::from_slice(group, &[1f32, 0.0]).unwrap();
        let seeds = DeviceBuffer::from_slice(group, &[0i32, 3, 1]).unwrap();
        let edges = || Edges::local(&sources, &targets).weights(&weights);
        for graph in graphs(group, || GraphBuilder::from_edges(edges().undirected(true))) {
            assert_eq!((graph.num_nodes(), graph.num_edges()), (4, 8));
            assert_eq!(
                edge_ids(&graph, &seeds, &Sampling::new(&[-1])),
                [0, 2, 4, 6]
            );
        }
    });
}

fn bad_edges_are_named_on_every_rank(device: Device) {
    on_ranks(device, "001", |group| {
        let build = |edges| GraphBuilder::from_edges(edges).num_nodes(4).build(group);
        let good = [0, 1, 2];
        let words = ["edge 2", "the target 4", "4 nodes"];
        fails(build(Edges::new(&good, &[0, 1, 4])), OutOfRange, &words);
        let own = [0, if group.rank() == 1 { -7 } else { 1 }, 2];
        let words = ["edge 1", "the source -7"];
        fails(build(Edges::local(&own, &good)), OutOfRange, &words);
        let unbounded = GraphBuilder::from_edges(Edges::local(&own, &good));
        fails(unbounded.build(group), OutOfRange, &words);
        let weights = [
            [1.0, -0.5, 1.0],
            [1.0, f32::NAN, 1.0],
            [0.0, f32::INFINITY, 1.0],
        ];
        for (weights, text) in weights.iter().zip(["-0.5", "NaN", "inf"]) {
            let edges = Edges::new(&good, &good).weights(weights);
            fails(build(edges), InvalidInput, &["edge 1", "weight", text]);
        }
        fails(
            build(Edges::new(&good, &[0])),
            InvalidInput,
            &["3 sources, but 1 targets"],
        );
        fails(
            build(Edges::new(&[0.5f32], &[0])),
            InvalidInput,
            &["int32 or int64"],
        );
        let own = [0, group.rank() as i32 / 2, 2];
        fails(
            build(Edges::new(&own, &good)),
            Mismatch,
            &["rank 2", "local"],
        );

        for (offsets, words) in [
            (&[0, 2, 1, 3, 3], "fall from 2 at position 1 to 1"),
            (&[0, 0, 5, 2, 3], "fall from 5 at position 2 to 2"),
            (&[1, 1, 1, 3, 3], "start at 1"),
            (&[0, 1, 1, 2, 2], "end at 2, but there are 3 sources"),
        ] {
            fails(
                build(Edges::from_csc(offsets, &good)),
                InvalidInput,
                &[words],
            );
        }
        let words = ["4 nodes, but the offsets are for 1"];
        fails(build(Edges::from_csc(&[0, 3], &good)), InvalidInput, &words);
        assert_eq!(build(Edges::new(&good, &good)).unwrap().num_edges(), 3);
    });
}

fn bad_settings_are_refused(device: Device) {
    on_ranks(device, "01", |group| {
        let edges = || Edges::new(&[0], &[1]);
        let plain = || GraphBuilder::from_edges(edges());
        let typed = |edges| GraphBuilder::typed([(["a", "to", "b"], edges)]);
        let twice = [(["a", "to", "b"], edges()), (["a", "to", "b"], edges())];
        let own = [0, group.rank() as i64];
        let offsets = [0, own[1], 1];
        let timed = GraphBuilder::from_edges(edges().times(&[5]));
        for (builder, kind, words) in [
            (
                plain().partition(Partition::RoundRobin(1)),
                Unsupported,
                "round-robin",
            ),
            (plain().location(Location::File), Unsupported, "in memory"),
            (
                plain().num_nodes(2 + group.rank() as u64),
                Mismatch,
                "3 nodes",
            ),
            (plain().num_nodes(u64::MAX), InvalidInput, "limit"),
            (
                plain().num_nodes(2).node_times(&[1]),
                InvalidInput,
                "node times",
            ),
            (plain().num_nodes_of("a", 2), InvalidInput, "all by type"),
            (timed.node_times(&[1, 2]), InvalidInput, "not on both"),
            (typed(edges()).num_nodes(2), InvalidInput, "all by type"),
            (typed(edges().undirected(true)), InvalidInput, "undirected"),
            (
                typed(edges()).num_nodes_of("b", 1),
                OutOfRange,
                "1 nodes of \"b\"",
            ),
            (
                typed(edges()).num_nodes_of("c", 1),
                InvalidInput,
                "misspelling",
            ),
            (
                typed(edges()).node_times_of("c", &[1]),
                InvalidInput,
                "misspelling",
            ),
            (plain().node_times(&own), Mismatch, "node times of rank 1"),
            (
                GraphBuilder::from_edges(Edges::from_csc(&offsets, &[0])),
                Mismatch,
                "offsets of rank 1",
            ),
            (GraphBuilder::typed(twice), InvalidInput, "twice"),
            (GraphBuilder::typed([]), InvalidInput, "one edge type"),
        ] {
            fails(builder.build(group), kind, &[words]);
        }
    });
}

fn bad_samples_are_refused(device: Device) {
    for topology in ["0", "01"] {
        on_ranks(device, topology, |group| {
            let edges = Edges::new(&[0, 1, 2], &[1, 1, 0]).weights(&[1, 1, 1]);
            let graph = GraphBuilder::from_edges(edges).build(group).unwrap();
            let hop = || Sampling::new(&[1]);
            let labor = || hop().method(SampleMethod::Labor);
            for (sampling, words) in [
                (Sampling::new(&[-2]), "-1 for all"),
                (Sampling::new(&[1 << 40]).replace(true), "limit"),
                (Sampling::new(&[1 << 30]).replace(true), "limited to"),
                (hop().temporal(Temporal::Uniform), "no times"),
                (hop().fan_out_of(["a", "b", "c"], &[1]), "no types"),
                (labor(), "weights"),
                (labor().replace(true), "no replacement"),
            ] {
                fails(graph.sample(&[1, 0], &sampling), InvalidInput, &[words]);
            }
            let hiding = Seeds::from(&[1]).hide(&[3], &[0]);
            fails(
                graph.sample(hiding, &hop()),
                OutOfRange,
                &["source 3 of hidden edge 0"],
            );
            fails(graph.sample(&[0.5f32], &hop()), InvalidInput, &["int32"]);
            assert_eq!(edge_ids(&graph, &[0], &hop()), [2]);
            graph.close().unwrap();
            fails(
                graph.sample(&[0], &hop()),
                InvalidInput,
                &["the graph is closed"],
            );
        });
    }
}

fn each_node_can_hold_a_replica(device: Device) {
    let [sources, targets] = skewed_edges(2, 50, 900);
    on_ranks(device, "0011", |group| {
        let node = group.split(group.rank() as u64 / 2, 0).unwrap();
        let build = |group| GraphBuilder::from_edges(Edges::new(&sources, &targets)).build(group);
        let replica = build(&node).unwrap();
        assert!(replica.layout().is_one_sided());
        let sampling = Sampling::new(&[3, 3]).seed(group.rank() as u64);
        let of = |graph| sampled(graph, &[40, 2], &sampling);
        assert!(of(&replica) == of(&build(group).unwrap()));
        assert_eq!(replica.stats().bytes_from_other_nodes, 0);
    });
}

fn ranges_take_bounds_on_the_device(device: Device) {
    on_ranks(device, "0011", |group| {
        let values = ramp(50);
        let starts = DeviceBuffer::from_slice(group, &[40i64, 3, 7]).unwrap();
        let ends = DeviceBuffer::from_slice(group, &[42i32, 3, 8]).unwrap();
        let mut out = DeviceBuffer::<f32>::zeros(group, 0).unwrap();
        let options = Options::default();
        for table in tables(group, || TableBuilder::from_array(&[50], &values)) {
            table
                .gather_ranges_into(&starts, &ends, &mut out, &options)
                .unwrap();
            assert_eq!(out.to_vec().unwrap(), [40.0, 41.0, 7.0]);
            let reversed = table.gather_ranges_into(&ends, &starts, &mut out, &options);
            fails(reversed, OutOfRange, &["42..40 at position 0"]);
        }
    });
}
