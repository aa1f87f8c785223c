//! What travels between ranks, and how often.

use crate::support::*;
use std::cell::Cell;
use std::collections::HashSet;
use std::rc::Rc;
use wholemem_core::*;

pub fn each_remote_row_crosses_once_per_node(group: &Group) {
    const ROWS: u64 = 20_000;
    let batch_of = |rank: usize| zipf(rank as u64, ROWS, 6000);
    let rows_per_rank = ROWS.div_ceil(group.size() as u64);
    let mut expected = 0;
    for node in group.nodes() {
        let mut remote_ids = HashSet::new();
        for id in node.iter().flat_map(|&rank| batch_of(rank)) {
            let owner = (id as u64 / rows_per_rank) as usize;
            if !node.contains(&owner) {
                remote_ids.insert(id);
            }
        }
        expected += remote_ids.len() as u64;
    }

    let ids = batch_of(group.rank());
    for table in tables(group, || TableBuilder::new(&[ROWS, 16], DType::F32)) {
        if table.layout() != Layout::Hierarchy {
            continue;
        }
        table.gather::<f32>(&ids).unwrap();
        let stats = table.stats().unwrap();
        assert_eq!(sum(group, stats.rows_to_other_nodes), expected);
        assert_eq!(sum(group, stats.bytes_from_other_nodes), 64 * expected);
        assert_eq!(stats.rows_requested, 6000);

        let optimizer = Optimizer::new(&table, Method::Sgd).unwrap();
        let gradients = ramp(16 * ids.len());
        optimizer.step(&ids, &gradients, &Step::new(0.1)).unwrap();
        let stats = table.stats().unwrap();
        assert_eq!(sum(group, stats.rows_to_other_nodes), 2 * expected);
    }
}

/// How many `post` and `relay` spans this thread enters in `work`. Each round of a route has them.
fn count_routing_spans(work: impl FnOnce()) -> usize {
    let count = Rc::new(Cell::new(0));
    let counter = count.clone();
    at_each_stage(move |span| {
        if span == "post" || span == "relay" {
            counter.set(counter.get() + 1);
        }
    });
    work();
    at_each_stage(|_| {});
    count.get()
}

/// Gathers from both tables in one call, and checks the rows. The features are a ramp, and each
/// label is its own id.
fn gather_both(features: &Table, labels: &Table, ids: &[i64]) {
    let dim = features.dim();
    let mut feature_rows = vec![0f32; dim * ids.len()];
    let mut label_rows = vec![0i64; ids.len()];
    let targets = vec![
        (features, ArrayMut::from(&mut feature_rows)),
        (labels, ArrayMut::from(&mut label_rows)),
    ];
    Table::gather_many(ids, targets, &Options::default()).unwrap();

    let all_features = ramp(features.rows() as usize * dim);
    let expected_features = rows_of(&all_features, ids, dim);
    assert!(feature_rows == expected_features, "{features:?}");
    assert!(label_rows == ids, "{labels:?}");
}

pub fn one_route_serves_several_tables(group: &Group) {
    let feature_values = ramp(3000 * 9);
    let label_values: Vec<i64> = (0..4000).collect();
    let large_batch = zipf(group.rank() as u64, 3000, 5000);
    // The rows of two tables fill the buffers sooner than those of one. So the spans are counted on
    // a batch that takes one round either way.
    let small_batch = &large_batch[..20];

    for (layout, location) in placements(group) {
        let build = |builder: TableBuilder| {
            let builder = builder.layout(layout).location(location);
            builder.build(group).unwrap()
        };
        let features = build(TableBuilder::from_array(&[3000, 9], &feature_values));
        let labels = build(TableBuilder::from_array(&[3000], &label_values[..3000]));
        // It is partitioned differently, so it needs a route of its own.
        let longer_labels = build(TableBuilder::from_array(&[4000], &label_values));
        gather_both(&features, &labels, &large_batch);

        let one_table = count_routing_spans(|| {
            features.gather::<f32>(small_batch).unwrap();
        });
        let shared = count_routing_spans(|| gather_both(&features, &labels, small_batch));
        let separate = count_routing_spans(|| gather_both(&features, &longer_labels, small_batch));
        // Inside one node, ranks may read each other's shards with no route.
        if group.nodes().len() > 1 {
            assert!(one_table > 0, "{features:?} was not routed");
        }
        assert_eq!(shared, one_table, "{features:?} did not share its route");
        assert_eq!(separate, 2 * one_table, "{features:?}");
    }
}

pub fn rows_may_travel_as_16_bits(group: &Group) {
    let values = ramp(4000);
    let table = TableBuilder::from_array(&[1000, 4], &values)
        .layout(Layout::Hierarchy)
        .wire(DType::BF16)
        .build(group)
        .unwrap();

    // Only the rows of other nodes are rounded.
    let mut nodes = group.nodes().iter();
    let own_node = nodes.find(|node| node.contains(&group.rank())).unwrap();
    let rows_per_rank = 1000usize.div_ceil(group.size());
    let mut expected = values.clone();
    for (index, value) in expected.iter_mut().enumerate() {
        let owner = index / 4 / rows_per_rank;
        if !own_node.contains(&owner) {
            *value = bf16::from_f32(*value).to_f32();
        }
    }

    let ids: Vec<i64> = (0..1000).collect();
    assert_eq!(table.gather::<f32>(&ids).unwrap(), expected);
    let stats = table.stats().unwrap();
    assert_eq!(stats.bytes_to_other_nodes, 8 * stats.rows_to_other_nodes);
}
