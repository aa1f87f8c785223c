//! Windows of batches.

use crate::support::*;
use crate::{OnEachRank, Whole, cases};
use std::collections::BTreeSet;
use wholemem_core::*;

pub const ON_EACH_RANK: OnEachRank = cases![
    windows_budgets_and_caches_change_no_row,
    later_batches_see_every_write,
    a_bad_id_is_refused_with_its_window,
    one_ranks_bad_output_fails_a_gathered_batch_on_all,
    finished_ranks_serve_the_others_windows,
];
pub const WHOLE: Whole = cases![
    a_remote_row_enters_a_node_once_for_a_window,
    a_window_keeps_only_the_rows_that_it_uses_again,
];

const ROWS: u64 = 5000;
const DIM: usize = 6;

type Ids = Vec<i64>;

fn lookahead(table: &Table) -> Lookahead<Ids> {
    Lookahead::new(table, |ids| ids.into())
}

fn batches(group: &Group, seed: u64, count: usize) -> Vec<Ids> {
    let batch = |number: usize| {
        let seed = seed + (1000 * group.rank() + number) as u64;
        zipf(seed, ROWS, seed as usize % 5 * 120)
    };
    (0..count).map(batch).collect()
}

fn pop(ahead: &mut Lookahead<Ids>) -> (Ids, Vec<f32>) {
    let mut rows = vec![-1f32; ahead.peek().unwrap().len() * DIM];
    let ids = ahead.pop_into(&mut rows, &Options::default()).unwrap();
    (ids.unwrap(), rows)
}

/// Pushes each window one ahead of its turn, and has `take` pop each batch.
fn go_through(
    ahead: &mut Lookahead<Ids>,
    batches: &[Ids],
    window: usize,
    mut take: impl FnMut(&mut Lookahead<Ids>, usize),
) {
    let options = Options::default().ahead(true);
    let mut windows = batches.chunks(window).map(<[Ids]>::to_vec);
    ahead.push(windows.next().unwrap(), &options).unwrap();
    for number in 0..batches.len() {
        if number % window == 0 {
            let next = windows.next().unwrap_or_default();
            ahead.push(next, &options).unwrap();
        }
        take(ahead, number);
    }
    assert!(ahead.peek().is_none());
}

fn windows_budgets_and_caches_change_no_row(group: &Group) {
    let values = ramp(ROWS as usize * DIM);
    let hotness: Vec<f32> = (0..ROWS).map(|id| (id % 7) as f32).collect();
    let mut random = fastrand::Rng::with_seed(0);
    for variant in 0..4 {
        let builder = || {
            let builder = TableBuilder::from_array(&[ROWS, DIM as u64], &values);
            match variant {
                0 => builder.encoding(Encoding::Int8),
                1 => builder.cache(Cache::ratio(0.2).hotness(hotness.clone())),
                _ => builder.cache(Cache::ratio(0.2)).wire(DType::BF16),
            }
        };
        for table in tables(group, builder) {
            if variant == 3 {
                table.warm_cache(&hotness).unwrap();
                assert!(!table.cache_is_learning().unwrap());
            }
            let all = batches(group, random.u64(..100), 11);
            let expected: Vec<Vec<f32>> =
                all.iter().map(|ids| table.gather(ids).unwrap()).collect();
            let mut ahead = lookahead(&table);
            for budget in [usize::MAX, 15_000, 0] {
                ahead.set_budget(budget);
                go_through(&mut ahead, &all, random.usize(1..7), |ahead, number| {
                    assert!(pop(ahead) == (all[number].clone(), expected[number].clone()));
                    // It churns a cache that learns.
                    table
                        .gather::<f32>(&zipf(number as u64, ROWS, 900))
                        .unwrap();
                });
            }
        }
    }
}

fn later_batches_see_every_write(group: &Group) {
    let everything: Ids = (0..ROWS as i64).collect();
    let builder = || TableBuilder::new(&[ROWS, DIM as u64], DType::F32).cache(Cache::ratio(0.3));
    for table in tables(group, builder) {
        table.warm_cache(&ramp(ROWS as usize)).unwrap();
        let mut value = 0.0;
        go_through(
            &mut lookahead(&table),
            &batches(group, 0, 16),
            3,
            |ahead, number| {
                assert!(pop(ahead).1.iter().all(|&found| found == value));
                if number == 1 || number == 8 {
                    value += 1.0;
                    let rows = vec![value; everything.len() * DIM];
                    table.scatter(&everything, &rows).unwrap();
                } else if number == 13 {
                    value += 1.0;
                    let edit = table.edit().unwrap();
                    let rows = vec![value; table.local_rows() * DIM];
                    edit.write_local(0, &rows).unwrap();
                    edit.finish().unwrap();
                }
            },
        );
    }
}

fn a_bad_id_is_refused_with_its_window(group: &Group) {
    let values = ramp(ROWS as usize * DIM);
    let builder = || TableBuilder::from_array(&[ROWS, DIM as u64], &values);
    for table in tables(group, builder) {
        let options = Options::default();
        let mut ahead = Lookahead::new(&table, |ids: &DeviceBuffer<i64>| ids.into());
        let window = |ids: &[i64]| vec![DeviceBuffer::from_slice(group, ids).unwrap()];
        let has_bad_id = group.rank() == 0 || !table.needs_peers();
        let mut rows = vec![-1f32; 3 * DIM];
        let pushed = ahead.push(window(&[1, if has_bad_id { 5000 } else { 2 }]), &options);
        let outcome = pushed
            .and_then(|()| ahead.pop_into(&mut rows, &options))
            .and_then(|_| table.synchronize());
        fails(outcome, ErrorKind::OutOfRange, &["5000", "position 1"]);
        ahead.clear();

        // Padding reads as zeros, and so does the rest of a longer output.
        ahead
            .push(window(&[-1, 4999]), &options.padding(true))
            .unwrap();
        let mut ragged = vec![0f32; 2 * DIM + 1];
        let refused = ahead.pop_into(&mut ragged, &options);
        fails(refused, ErrorKind::InvalidInput, &["whole rows"]);
        ahead.pop_into(&mut rows, &options).unwrap().unwrap();
        let zeros = [0.0; DIM];
        assert_eq!(rows, [&zeros, &values[4999 * DIM..], &zeros].concat());
        assert!(ahead.pop_into(&mut rows, &options).unwrap().is_none());
    }
}

fn one_ranks_bad_output_fails_a_gathered_batch_on_all(group: &Group) {
    let values = ramp(ROWS as usize * DIM);
    let builder = || TableBuilder::from_array(&[ROWS, DIM as u64], &values);
    for table in tables(group, builder).filter(Table::needs_peers) {
        let options = Options::default();
        let mut ahead = lookahead(&table);
        ahead.set_budget(0);
        let everything = (0..ROWS as i64).collect();
        ahead.push(vec![everything], &options).unwrap();
        let mut rows = vec![0f32; values.len() + usize::from(group.rank() == 0)];
        let refused = ahead.pop_into(&mut rows, &options);
        fails(refused, ErrorKind::InvalidInput, &["whole rows"]);
        assert_eq!(pop(&mut ahead).1, values);
    }
}

fn finished_ranks_serve_the_others_windows(group: &Group) {
    let values = ramp(ROWS as usize * DIM);
    let builder =
        || TableBuilder::from_array(&[ROWS, DIM as u64], &values).cache(Cache::ratio(0.1));
    for table in tables(group, builder) {
        let join = group.join().unwrap();
        if group.rank() == group.size() - 1 {
            table.warm_cache(&ramp(ROWS as usize)).unwrap();
            go_through(
                &mut lookahead(&table),
                &batches(group, 1, 7),
                3,
                |ahead, _| {
                    let (ids, rows) = pop(ahead);
                    assert_eq!(rows, rows_of(&values, &ids, DIM));
                },
            );
        }
        join.finish().unwrap();
    }
}

fn a_remote_row_enters_a_node_once_for_a_window(device: Device) {
    let found = on_ranks(device, "0011", |group| {
        let builder = TableBuilder::new(&[ROWS, DIM as u64], DType::F32);
        let table = builder
            .partition(Partition::RoundRobin(1))
            .build(group)
            .unwrap();
        let all = batches(group, 3, 10);
        go_through(&mut lookahead(&table), &all, 4, |ahead, _| drop(pop(ahead)));
        (all, table.stats().unwrap().rows_from_other_nodes)
    });
    let mut expected = 0;
    for (node, ranks) in (0..).zip(found.chunks(2)) {
        for window in 0..3 {
            let of_rank = |(all, _): &(Vec<Ids>, u64)| all.chunks(4).nth(window).unwrap().concat();
            let ids: BTreeSet<i64> = ranks.iter().flat_map(of_rank).collect();
            expected += ids.iter().filter(|&id| id % 4 / 2 != node).count() as u64;
        }
    }
    assert_eq!(found.iter().map(|(_, rows)| rows).sum::<u64>(), expected);
}

fn a_window_keeps_only_the_rows_that_it_uses_again(device: Device) {
    let group = builder(device, "0").solo().unwrap();
    let values = ramp(ROWS as usize * DIM);
    let plain = TableBuilder::from_array(&[ROWS, DIM as u64], &values);
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("rows.npy");
    plain.build(&group).unwrap().export_npy(&path).unwrap();
    let location = group.gpu().map_or(Location::File, |_| Location::Host);
    let slow = TableBuilder::from_files(Files::new([path])).location(location);
    let table = slow.build(&group).unwrap();

    // Each batch has 10 rows of all, and 100 of its own.
    let all: Vec<Ids> = (1..=4)
        .map(|number| (0..10).chain(100 * number..100 * (number + 1)).collect())
        .collect();
    let mut ahead = lookahead(&table);
    let needed = ahead.bytes_for(&all, &Options::default()).unwrap();
    assert_eq!(needed, 110 * table.row_bytes());
    for (budget, fetched) in [(needed, 410), (needed - 1, 0)] {
        let before = table.stats().unwrap().rows_fetched_ahead;
        ahead.set_budget(budget);
        go_through(&mut ahead, &all, 4, |ahead, _| {
            let (ids, rows) = pop(ahead);
            assert_eq!(rows, rows_of(&values, &ids, DIM));
        });
        assert_eq!(table.stats().unwrap().rows_fetched_ahead - before, fetched);
    }
}
