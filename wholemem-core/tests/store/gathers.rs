//! What gathers and scatters promise, case by case.

use crate::support::*;
use std::collections::HashSet;
use wholemem_core::ErrorKind::*;
use wholemem_core::{Device, *};

pub const ON_EACH_RANK: crate::OnEachRank = crate::cases![
    every_dtype_keeps_its_bits,
    a_table_may_have_one_dimension_or_no_rows,
    a_bad_id_fails_everywhere_and_changes_nothing,
    each_remote_row_crosses_once_per_node,
    one_buffer_serves_batches_of_any_size,
    ranges_follow_a_csr_graph,
    one_route_serves_several_tables,
    rows_may_travel_as_16_bits,
    a_table_moves_to_any_placement,
    one_sided_writes_show_after_a_barrier,
    views_map_the_shards,
    impossible_tables_are_refused_on_every_rank,
    a_split_group_has_tables_of_its_own,
];
pub const WHOLE: crate::Whole =
    crate::cases![offsets_pass_four_gib, large_batches_take_the_wide_paths];

fn every_dtype_keeps_its_bits(group: &Group) {
    fn check<T: Element + PartialEq>(
        group: &Group,
        make: impl Fn(usize) -> T,
        wide: impl Fn(T) -> f64,
    ) {
        let (values, ids): (Vec<T>, _) = (
            (0..50 * 6).map(&make).collect(),
            zipf(group.rank() as u64, 50, 99),
        );
        for table in tables(group, || TableBuilder::new(&[50, 6], T::DTYPE)).step_by(3) {
            table
                .scatter(&(0..50).collect::<Vec<i64>>(), &values)
                .unwrap();
            let expected = rows_of(&values, &ids, 6);
            assert!(table.gather::<T>(&ids).unwrap() == expected, "{table:?}");
            assert_eq!(
                table.gather::<f64>(&ids).unwrap(),
                expected.into_iter().map(&wide).collect::<Vec<_>>(),
                "{table:?}"
            );
            table.scatter(&[1], &[0f32; 6]).unwrap();
            table.scatter_add(&[1, 1], &[1u8; 12]).unwrap();
            assert_eq!(
                table.gather::<f32>(&[1]).unwrap(),
                [if T::DTYPE == DType::Bool {
                    1.0
                } else {
                    2.0 * group.size() as f32
                }; 6]
            );
        }
    }
    check(group, |i| (1i64 << 53) + i as i64, |x| x as f64);
    check(group, |i| bf16::from_bits(100 * i as u16), bf16::to_f64);
    check(group, |i| f16::from_bits(100 * i as u16), f16::to_f64);
    check(group, |i| i as f32 / 7.0, f64::from);
    check(group, |i| i as f64 / 7.0, |x| x);
    check(group, |i| i as i8, f64::from);
    check(group, |i| i as u8, f64::from);
    check(group, |i| -(i as i16), f64::from);
    check(group, |i| i32::MAX - i as i32, f64::from);
    check(group, |i| i % 3 == 0, f64::from);
}

fn a_table_may_have_one_dimension_or_no_rows(group: &Group) {
    for table in tables(group, || TableBuilder::new(&[7], DType::I32)) {
        table.scatter(&[6, 0], &[10, 20]).unwrap();
        assert_eq!(
            (table.gather::<i32>(&[0, 6]).unwrap(), table.shape()),
            (vec![20, 10], &[7][..])
        );
    }
    for table in tables(group, || TableBuilder::new(&[0, 3], DType::F32)) {
        assert!(table.gather::<f32>(&[0i64; 0]).unwrap().is_empty());
        fails(table.gather::<f32>(&[0]), OutOfRange, &["0 rows"]);
    }
}

fn a_bad_id_fails_everywhere_and_changes_nothing(group: &Group) {
    let (values, culprit) = (ramp(10), group.rank() == group.size() - 1);
    for (table, bad) in tables(group, || TableBuilder::from_array(&[10], &values))
        .zip([10i64, -1, i64::MAX].into_iter().cycle())
    {
        let (ids, named) = (
            [3, if culprit { bad } else { 4 }],
            format!("id {bad} at position 1"),
        );
        let words = [named.as_str(), "10 rows"];
        let (on_device, mut out) = (
            DeviceBuffer::from_slice(group, &ids).unwrap(),
            DeviceBuffer::<f32>::zeros(group, 2).unwrap(),
        );
        for ids in [Array::from(&ids), Array::from(&on_device)] {
            let gathered = table
                .gather_into(ids, &mut out)
                .and_then(|()| table.synchronize());
            if culprit || !table.layout().is_one_sided() {
                fails(gathered, OutOfRange, &words)
            } else {
                gathered.unwrap()
            }
            fails(table.scatter(ids, &out), OutOfRange, &words);
            fails(
                table.scatter_with(ids, &[9f32; 2], &Options::default().unique(true)),
                OutOfRange,
                &words,
            );
            fails(table.scatter_add(ids, &[9f32; 2]), OutOfRange, &words);
            if culprit && table.layout().is_one_sided() {
                let written = table.scatter_with(ids, &out, &Options::default().one_sided(true));
                fails(
                    written.and_then(|()| table.synchronize()),
                    OutOfRange,
                    &words,
                );
            }
        }
        fails(
            table.scatter(&[1], &[0f32; 2][..1 + culprit as usize]),
            InvalidInput,
            &["2 elements"],
        );
        fails(table.gather::<f32>(&[1f32]), InvalidInput, &["float32"]);
        assert_eq!(read_all::<f32>(&table), values);
    }
}

fn each_remote_row_crosses_once_per_node(group: &Group) {
    let (rows, batch) = (20_000u64, |rank: usize| zipf(rank as u64, 20_000, 6000));
    let owner = |id: i64| (id as u64 / rows.div_ceil(group.size() as u64)) as usize;
    let remote = |node: &Vec<usize>| {
        node.iter()
            .flat_map(|&rank| batch(rank))
            .filter(|&id| !node.contains(&owner(id)))
            .collect::<HashSet<_>>()
            .len()
    };
    let expected = group.nodes().iter().map(remote).sum::<usize>() as u64;
    for table in tables(group, || TableBuilder::new(&[rows, 16], DType::F32))
        .filter(|table| table.layout() == Layout::Hierarchy)
    {
        let ids = batch(group.rank());
        table.gather::<f32>(&ids).unwrap();
        let stats = table.stats().unwrap();
        assert_eq!(
            [
                sum(group, stats.rows_to_other_nodes),
                sum(group, stats.bytes_from_other_nodes),
                stats.rows_requested
            ],
            [expected, 64 * expected, 6000]
        );
        Optimizer::new(&table, Method::Sgd)
            .unwrap()
            .step(&ids, &ramp(16 * ids.len()), &Step::new(0.1))
            .unwrap();
        assert_eq!(
            sum(group, table.stats().unwrap().rows_to_other_nodes),
            2 * expected
        );
    }
}

fn one_buffer_serves_batches_of_any_size(group: &Group) {
    let values = ramp(200);
    let table = TableBuilder::from_array(&[100, 2], &values)
        .build(group)
        .unwrap();
    let mut out = DeviceBuffer::<f32>::zeros(group, 0).unwrap();
    let addresses = [40, 7, 0, 45, 400].map(|len| {
        let ids = zipf(len as u64, 100, len);
        out.reuse(2 * len)
            .and_then(|()| table.gather_into(&ids, &mut out))
            .unwrap();
        assert_eq!(out.to_vec().unwrap(), rows_of(&values, &ids, 2));
        out.address()
    });
    assert_eq!(addresses[..4], [addresses[0]; 4]);
}

fn ranges_follow_a_csr_graph(group: &Group) {
    let values: Vec<i64> = (0..3000).collect();
    for table in tables(group, || TableBuilder::from_array(&[3000], &values)) {
        let (starts, ends) = ([2990, 5, 5, 100 + group.rank() as i64], [3000, 5, 8, 2900]);
        let expected: Vec<i64> = starts
            .iter()
            .zip(ends)
            .flat_map(|(&start, end)| start..end)
            .collect();
        let mut out = DeviceBuffer::<i64>::zeros(group, expected.len()).unwrap();
        table
            .gather_ranges_with(&starts, &ends, &mut out, &Options::default())
            .unwrap();
        assert_eq!(
            [
                out.to_vec().unwrap(),
                table.gather_ranges(&starts, &ends).unwrap()
            ],
            [&expected[..]; 2]
        );
        fails(
            table.gather_ranges::<i64>(&[4], &[3001]),
            OutOfRange,
            &["4..3001"],
        );
    }
}

fn one_route_serves_several_tables(group: &Group) {
    let (features, labels, ids) = (
        ramp(3000 * 9),
        (0..3000).collect::<Vec<i64>>(),
        zipf(group.rank() as u64, 3000, 5000),
    );
    for (x, y) in tables(group, || TableBuilder::from_array(&[3000, 9], &features))
        .zip(tables(group, || TableBuilder::from_array(&[3000], &labels)))
    {
        let (mut xs, mut ys) = (vec![0f32; 9 * ids.len()], vec![0i64; ids.len()]);
        Table::gather_many(
            &ids,
            vec![(&x, (&mut xs).into()), (&y, (&mut ys).into())],
            &Options::default(),
        )
        .unwrap();
        assert!(xs == rows_of(&features, &ids, 9) && ys == ids, "{x:?}");
    }
}

fn rows_may_travel_as_16_bits(group: &Group) {
    let (values, ids) = (ramp(4000), (0..1000).collect::<Vec<i64>>());
    let table = TableBuilder::from_array(&[1000, 4], &values)
        .layout(Layout::Hierarchy)
        .wire(DType::BF16)
        .build(group)
        .unwrap();
    let node = group
        .nodes()
        .iter()
        .find(|node| node.contains(&group.rank()))
        .unwrap();
    let rounded = |x: &f32| {
        if node.contains(&(*x as usize / 4 / 1000usize.div_ceil(group.size()))) {
            *x
        } else {
            bf16::from_f32(*x).to_f32()
        }
    };
    assert_eq!(
        table.gather::<f32>(&ids).unwrap(),
        values.iter().map(rounded).collect::<Vec<_>>()
    );
    let stats = table.stats().unwrap();
    assert_eq!(stats.bytes_to_other_nodes, 8 * stats.rows_to_other_nodes);
}

fn a_table_moves_to_any_placement(group: &Group) {
    let values = ramp(700 * 5);
    let mut table = TableBuilder::from_array(&[700, 5], &values)
        .build(group)
        .unwrap();
    for (turn, (layout, location)) in placements(group).repeat(2).into_iter().enumerate() {
        let partition = if turn % 2 == 1 && layout != Layout::Continuous {
            Partition::RoundRobin(3)
        } else {
            Partition::Even
        };
        let dtype = if turn % 5 == 4 {
            DType::I32
        } else {
            table.dtype()
        };
        let moved = TableBuilder::from_table(&table)
            .layout(layout)
            .location(location)
            .partition(partition)
            .dtype(dtype)
            .build(group)
            .unwrap();
        std::mem::replace(&mut table, moved).close().unwrap();
        assert_eq!(read_all::<f32>(&table), values, "{table:?}");
    }
    table.close().unwrap();
    fails(table.gather::<f32>(&[0]), InvalidInput, &["closed"]);
}

fn one_sided_writes_show_after_a_barrier(group: &Group) {
    let (options, ranks) = (Options::default().one_sided(true), group.size());
    for table in tables(group, || TableBuilder::new(&[ranks as u64], DType::F32)) {
        let id = ((group.rank() + 1) % ranks) as i64;
        let written = table.scatter_with(&[id, id], &[-1.0, id as f32], &options);
        if !table.layout().is_one_sided() {
            fails(written, Unsupported, &["one-sided"]);
            continue;
        }
        written.and_then(|()| group.barrier()).unwrap();
        assert_eq!(read_all::<f32>(&table), ramp(ranks));
    }
}

fn views_map_the_shards(group: &Group) {
    // Several pages, so that a Continuous table's parts come from several ranks.
    let values = ramp(3 << 19);
    for table in tables(group, || TableBuilder::from_array(&[1 << 19, 3], &values)) {
        let (own, ids) = (table.local().unwrap(), table.local_ids().next().unwrap());
        let mut rows = vec![0f32; 3 * own.rows()];
        table.read_local(0, &mut rows).unwrap();
        assert!(rows == values[3 * ids.start as usize..3 * ids.end as usize]);
        assert_eq!(table.whole().is_ok(), table.layout() == Layout::Continuous);
        if let Ok(whole) = table.whole() {
            assert_eq!(
                (own.address(), whole.rows()),
                (whole.address() + 12 * ids.start, 1 << 19)
            );
        }
        if table.layout().is_one_sided() && table.location() == Location::Host {
            let last = table.shard(group.size() - 1).unwrap();
            drop(table);
            // SAFETY: the view keeps its rows alive, and nobody writes them.
            let element = unsafe { *(last.address() as *const f32).add(3 * last.rows() - 1) };
            assert_eq!(element, values[values.len() - 1]);
        }
    }
}

fn impossible_tables_are_refused_on_every_rank(group: &Group) {
    let build = |shape: &[u64]| TableBuilder::new(shape, DType::F32).build(group);
    fails(build(&[u64::MAX, 2]), InvalidInput, &["limit"]);
    fails(build(&[1 << 40, 1 << 20]), OutOfMemory, &["limit"]);
    fails(build(&[2, 0]), InvalidInput, &["columns"]);
    fails(build(&[2, 2, 2]), InvalidInput, &["dimensions"]);
    for (layout, location) in placements(group) {
        let counts = (0..group.size())
            .map(|rank| if rank == 0 { 1 << 36 } else { 0 })
            .collect();
        let lopsided = TableBuilder::new(&[1 << 36, 64], DType::F32)
            .layout(layout)
            .location(location)
            .partition(Partition::Counts(counts));
        fails(
            lopsided.build(group),
            OutOfMemory,
            &["cannot allocate", "bytes"],
        );
    }
    fails(
        TableBuilder::new(&[5], DType::F32)
            .partition(Partition::Counts(vec![9; group.size()]))
            .build(group),
        InvalidInput,
        &["add up"],
    );
    if group.nodes().len() > 1 {
        fails(
            TableBuilder::new(&[5], DType::F32)
                .layout(Layout::Chunked)
                .build(group),
            Unsupported,
            &["nodes", "hierarchy"],
        );
    }
    assert_eq!(build(&[5]).unwrap().gather::<f32>(&[4]).unwrap(), [0.0]);
}

fn a_split_group_has_tables_of_its_own(group: &Group) {
    let half = group
        .split(group.rank() as u64 % 2, -(group.rank() as i64))
        .unwrap();
    let peers: Vec<usize> = (0..group.size())
        .rev()
        .filter(|rank| rank % 2 == group.rank() % 2)
        .collect();
    assert_eq!(
        (half.size(), peers[half.rank()]),
        (peers.len(), group.rank())
    );
    let table = TableBuilder::new(&[half.size() as u64], DType::I64)
        .build(&half)
        .unwrap();
    table
        .scatter(&[half.rank() as i64], &[group.rank() as i64])
        .unwrap();
    assert_eq!(
        read_all::<i64>(&table),
        peers.iter().map(|&rank| rank as i64).collect::<Vec<_>>()
    );
}

fn offsets_pass_four_gib(device: Device) {
    let rows = (1i64 << 32) + (1 << 20);
    for (nodes, layout) in [("00", Layout::Continuous), ("01", Layout::Hierarchy)] {
        on_ranks(device, nodes, |group| {
            let partition = Partition::Counts(vec![rows as u64 - 9, 9]);
            let table = TableBuilder::new(&[rows as u64], DType::U8)
                .layout(layout)
                .partition(partition)
                .build(group)
                .unwrap();
            table
                .scatter(&[rows - 1, rows - 10, 1 << 32, 5], &[1u8, 2, 3, 4])
                .unwrap();
            assert_eq!(
                table
                    .gather::<u8>(&[5, 0, 1 << 32, rows - 10, rows - 1, (1 << 20) - 1])
                    .unwrap(),
                [4, 0, 3, 2, 1, 0]
            );
        });
    }
}

/// Streaming stores, staging in windows, sorted host reads and rows wider than a kernel's tile.
fn large_batches_take_the_wide_paths(device: Device) {
    for (staging, bulk_copy, dim) in [
        (Staging::Pinned, BulkCopy::Kernel, 101),
        (Staging::Pageable, BulkCopy::Driver, 4100),
    ] {
        let (group, rows) = (
            &Group::builder()
                .device(device)
                .staging(staging)
                .bulk_copy(bulk_copy)
                .solo()
                .unwrap(),
            4_000_000 / dim,
        );
        let (values, ids) = (ramp(rows * dim), zipf(1, rows as u64, 3 * rows));
        for table in tables(group, || {
            TableBuilder::new(&[rows as u64, dim as u64], DType::F32)
        })
        .take(2)
        {
            let (expected, mut out) = (
                rows_of(&values, &ids, dim),
                DeviceBuffer::<f32>::zeros(group, ids.len() * dim).unwrap(),
            );
            table.scatter(&ids, &expected).unwrap();
            table
                .gather_with(&ids, &mut out, &Options::default().multiprocessors(3))
                .unwrap();
            assert!(
                out.to_vec().unwrap() == expected && table.gather::<f32>(&ids).unwrap() == expected,
                "{table:?}"
            );
            let ends: Vec<i64> = ids.iter().map(|id| id + 1).collect();
            assert!(
                table
                    .gather_ranges::<f32>(&ids[..999], &ends[..999])
                    .unwrap()
                    == expected[..999 * dim]
            );
        }
    }
}
