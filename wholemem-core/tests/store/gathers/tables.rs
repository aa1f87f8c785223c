//! Making, moving and mapping tables.

use crate::support::*;
use wholemem_core::ErrorKind::*;
use wholemem_core::*;

pub fn a_table_may_have_one_dimension_or_no_rows(group: &Group) {
    for table in tables(group, || TableBuilder::new(&[7], DType::I32)) {
        table.scatter(&[6, 0], &[10, 20]).unwrap();
        assert_eq!(table.gather::<i32>(&[0, 6]).unwrap(), [20, 10]);
        assert_eq!(table.shape(), [7]);
    }
    for table in tables(group, || TableBuilder::new(&[0, 3], DType::F32)) {
        assert!(table.gather::<f32>(&[0i64; 0]).unwrap().is_empty());
        fails(table.gather::<f32>(&[0]), OutOfRange, &["0 rows"]);
    }
}

pub fn a_table_moves_to_any_placement(group: &Group) {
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
        table.close().unwrap();
        table = moved;
        assert_eq!(read_all::<f32>(&table), values, "{table:?}");
    }
    table.close().unwrap();
    fails(table.gather::<f32>(&[0]), InvalidInput, &["closed"]);
}

pub fn views_map_the_shards(group: &Group) {
    // Several pages, so that a Continuous table's parts come from several ranks.
    const ROWS: usize = 1 << 19;
    let values = ramp(3 * ROWS);
    let builder = || TableBuilder::from_array(&[ROWS as u64, 3], &values);
    for table in tables(group, builder) {
        let own_shard = table.local().unwrap();
        let own_ids = table.local_ids().next().unwrap();
        let mut rows = vec![0f32; 3 * own_shard.rows()];
        table.read_local(0, &mut rows).unwrap();
        assert!(rows == values[3 * own_ids.start as usize..3 * own_ids.end as usize]);

        assert_eq!(table.whole().is_ok(), table.layout() == Layout::Continuous);
        if let Ok(whole) = table.whole() {
            assert_eq!(own_shard.address(), whole.address() + 12 * own_ids.start);
            assert_eq!(whole.rows(), ROWS);
        }

        if table.layout().is_one_sided() && table.location() == Location::Host {
            let last_shard = table.shard(group.size() - 1).unwrap();
            drop(table);
            let elements = last_shard.address() as *const f32;
            // SAFETY: the view keeps its rows alive, and nobody writes them.
            let last_element = unsafe { *elements.add(3 * last_shard.rows() - 1) };
            assert_eq!(last_element, values[values.len() - 1]);
        }
    }
}

pub fn impossible_tables_are_refused_on_every_rank(group: &Group) {
    let builder = |shape: &[u64]| TableBuilder::new(shape, DType::F32);
    let build = |shape: &[u64]| builder(shape).build(group);
    fails(build(&[u64::MAX, 2]), InvalidInput, &["limit"]);
    fails(build(&[1 << 40, 1 << 20]), OutOfMemory, &["limit"]);
    fails(build(&[2, 0]), InvalidInput, &["columns"]);
    fails(build(&[2, 2, 2]), InvalidInput, &["dimensions"]);

    for (layout, location) in placements(group) {
        let mut counts = vec![0; group.size()];
        counts[0] = 1 << 36;
        let all_on_rank_0 = builder(&[1 << 36, 64])
            .layout(layout)
            .location(location)
            .partition(Partition::Counts(counts))
            .build(group);
        fails(all_on_rank_0, OutOfMemory, &["cannot allocate", "bytes"]);
    }

    let wrong_counts = builder(&[5]).partition(Partition::Counts(vec![9; group.size()]));
    fails(wrong_counts.build(group), InvalidInput, &["add up"]);
    if group.nodes().len() > 1 {
        let chunked = builder(&[5]).layout(Layout::Chunked);
        fails(chunked.build(group), Unsupported, &["nodes", "hierarchy"]);
    }

    // The group still works.
    assert_eq!(build(&[5]).unwrap().gather::<f32>(&[4]).unwrap(), [0.0]);
}

pub fn a_split_group_has_tables_of_its_own(group: &Group) {
    // The even ranks and the odd ranks, each in reverse order.
    let rank = group.rank() as i64;
    let half = group.split(rank as u64 % 2, -rank).unwrap();
    let members: Vec<i64> = (0..group.size() as i64)
        .rev()
        .filter(|other| other % 2 == rank % 2)
        .collect();
    assert_eq!(half.size(), members.len());
    assert_eq!(members[half.rank()], rank);

    let table = TableBuilder::new(&[half.size() as u64], DType::I64)
        .build(&half)
        .unwrap();
    table.scatter(&[half.rank() as i64], &[rank]).unwrap();
    assert_eq!(read_all::<i64>(&table), members);
}
