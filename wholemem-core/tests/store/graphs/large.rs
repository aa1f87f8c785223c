//! Hubs, batches that fill many blocks, long runs, and more edges than 32 bits count.

use super::{edge_ids, plain, sampled, skewed_edges};
use crate::cases;
use crate::support::*;
use std::collections::HashSet;
use wholemem_core::*;

pub const WHOLE: crate::Whole = cases![
    a_hub_of_a_million_is_sampled_in_every_way,
    sources_take_32_bits_only_where_they_fit,
    many_edge_types_take_room_for_their_real_frontiers
];
pub const ON_GPU: crate::Whole = cases![
    large_batches_equal_those_of_the_cpu,
    a_batch_takes_one_host_wait,
    offsets_pass_two_to_the_32,
];

fn build(device: Device, builder: GraphBuilder) -> Graph {
    let group = Group::builder().device(device).solo().unwrap();
    builder.build(&group).unwrap()
}

fn a_hub_of_a_million_is_sampled_in_every_way(device: Device) {
    const DEGREE: i64 = 1_000_000;
    let sources: Vec<i64> = (0..DEGREE).collect();
    let targets = vec![0; sources.len()];
    let times: Vec<i64> = (0..DEGREE).rev().collect();
    let mut weights = vec![1.0; sources.len()];
    weights[77] = 1e15;
    let edges = Edges::new(&sources, &targets)
        .times(&times)
        .weights(&weights);
    let graph = build(device, GraphBuilder::from_edges(edges));
    let unweighted = |fan_out| Sampling::new(&[fan_out]).weighted(false).seed(1);
    let distinct = |ids: &[i64]| ids.iter().collect::<HashSet<_>>().len();

    assert!(edge_ids(&graph, &[0], &unweighted(-1)) == times);
    assert_eq!(
        distinct(&edge_ids(&graph, &[0], &unweighted(20_000))),
        20_000
    );
    let by_weight = edge_ids(&graph, &[0], &Sampling::new(&[15]));
    assert!(by_weight.contains(&77) && distinct(&by_weight) == 15);
    let kept = edge_ids(&graph, &[0], &unweighted(100).method(SampleMethod::Labor));
    assert!((60..140).contains(&distinct(&kept)));

    let early = Seeds::from(&[0]).times(&[9]);
    let last = edge_ids(&graph, early, &unweighted(2).temporal(Temporal::Last));
    assert_eq!(last, [DEGREE - 9, DEGREE - 10]);
    let nearly_all = Seeds::from(&[0]).hide(&sources[2..], &targets[2..]);
    assert_eq!(edge_ids(&graph, nearly_all, &Sampling::new(&[15])), [1, 0]);

    for (sampling, limit) in [
        (unweighted(70_000), "65536"),
        (Sampling::new(&[2000]), "1024"),
    ] {
        fails(
            graph.sample(&[0], &sampling),
            ErrorKind::InvalidInput,
            &[limit],
        );
    }
}

fn sources_take_32_bits_only_where_they_fit(device: Device) {
    on_ranks(device, "01", |group| {
        for (last, entry_bytes) in [((1i64 << 32) - 1, 8), ((1 << 39) + 5, 12)] {
            let sources = [last, 7, last - 1];
            let edges = [(["many", "to", "one"], Edges::new(&sources, &[0; 3]))];
            let graph = GraphBuilder::typed(edges).build(group).unwrap();
            let seeds = Seeds::default().of_type("one", &[0]);
            assert_eq!(
                sampled(&graph, seeds, &Sampling::new(&[-1])).nodes[0].ids,
                sources
            );
            assert_eq!(sum(group, graph.stats().bytes_held), 8 + 3 * entry_bytes);
        }
    });
}

/// Room for the most that each step could need would take hundreds of gigabytes.
fn many_edge_types_take_room_for_their_real_frontiers(device: Device) {
    let names: Vec<String> = (0..200).map(|index| format!("{index:03}")).collect();
    let sources: Vec<i64> = (1..=50).collect();
    let edges = |name| (["a", name, "a"], Edges::new(&sources, &[0; 50]));
    let builder = || GraphBuilder::typed(names.iter().map(String::as_str).map(edges));
    let seeds: Vec<i64> = (0..500).collect();
    let sample_on = |device| {
        let graph = build(device, builder().num_nodes_of("a", 100_000));
        let sampling = Sampling::new(&[10, 10, 10]).seed(0).disjoint(true);
        sampled(&graph, Seeds::default().of_type("a", &seeds), &sampling)
    };
    let sample = sample_on(device);
    assert_eq!(sample.nodes[0].per_hop, [500, 50, 0, 0]);
    assert!(sample == sample_on(Device::Cpu));
}

fn large_batches_equal_those_of_the_cpu(device: Device) {
    let [sources, targets] = skewed_edges(6, 3_000_000, 9_000_000);
    let edges = || {
        Edges::new(&sources, &targets)
            .weights(&sources)
            .times(&sources)
    };
    let on_cpu = build(Device::Cpu, GraphBuilder::from_edges(edges()));
    let ids: Vec<i64> = (0..3000).collect();
    let batches = [&ids[..], &ids[..900], &ids[2000..]].map(Seeds::from);
    let uniform = |fan_out: &[i64]| Sampling::new(fan_out).weighted(false);
    for location in [Location::Device, Location::Host] {
        let graph = build(device, GraphBuilder::from_edges(edges()).location(location));
        for sampling in [
            uniform(&[10, 5]),
            uniform(&[30, 20, 40]),
            uniform(&[300, 2]).replace(true),
            uniform(&[-1, 1]),
            uniform(&[10, 5, 5]).disjoint(true),
            uniform(&[15, 10]).method(SampleMethod::Labor),
            Sampling::new(&[15, 10]),
        ] {
            let sampling = sampling.seed(9);
            let of = |graph: &Graph| {
                let samples = graph.sample_many(&batches, &sampling).unwrap();
                samples.iter().map(plain).collect::<Vec<_>>()
            };
            assert!(
                of(&graph) == of(&on_cpu),
                "{sampling:?} in {location} memory"
            );
        }
    }
}

fn a_batch_takes_one_host_wait(device: Device) {
    let [sources, targets] = skewed_edges(7, 10_000, 500_000);
    let graph = build(
        device,
        GraphBuilder::from_edges(Edges::new(&sources, &targets)),
    );
    let sampling = Sampling::new(&[15, 10, 5]);
    sampled(&graph, &sources[..1024], &sampling);
    assert_eq!(graph.stats().host_waits, 1);
    let batches = vec![Seeds::from(&sources[..1024]); 16];
    graph.sample_many(&batches, &sampling).unwrap();
    assert_eq!(graph.stats().host_waits, 2);
}

/// It takes 34 GB of the GPU. The CPU's addressing has a test beside its code.
fn offsets_pass_two_to_the_32(device: Device) {
    const EDGES: i64 = (1 << 32) + 10;
    let group = Group::builder().device(device).solo().unwrap();
    let sources = DeviceBuffer::<i32>::zeros(&group, EDGES as usize).unwrap();
    let offsets = [0, (1 << 31) + 1, (1 << 31) + 3, EDGES - 3, EDGES];
    let edges = Edges::from_csc(&offsets, &sources);
    let graph = GraphBuilder::from_edges(edges).build(&group).unwrap();
    assert_eq!(
        graph.degrees().unwrap(),
        [(1 << 31) + 1, 2, (1 << 31) + 4, 3]
    );
    let expected = [
        (1 << 31) + 1,
        (1 << 31) + 2,
        EDGES - 3,
        EDGES - 2,
        EDGES - 1,
    ];
    assert_eq!(edge_ids(&graph, &[1, 3], &Sampling::new(&[-1])), expected);
    let drawn = edge_ids(&graph, &[2], &Sampling::new(&[50]));
    assert!(drawn.len() == 50 && drawn.iter().all(|id| (offsets[2]..offsets[3]).contains(id)));
    let all = graph.sample(&[2], &Sampling::new(&[-1]));
    fails(all, ErrorKind::InvalidInput, &["needs room"]);
}
