//! What the cache saves. That it changes no result is for the model to show.

use crate::support::*;
use wholemem_core::ErrorKind::*;
use wholemem_core::{Device, *};

pub const ON_EACH_RANK: crate::OnEachRank = crate::cases![
    the_hottest_rows_never_travel,
    a_refused_gather_leaves_a_shared_cache_in_step,
    a_cached_table_is_written_only_collectively
];
pub const WHOLE: crate::Whole = crate::cases![
    a_learning_cache_follows_a_shift_and_outlasts_a_scan,
    no_row_returns_when_the_generations_wrap
];

fn the_hottest_rows_never_travel(group: &Group) {
    let (values, hot): (_, Vec<i64>) = (ramp(4000), (0..1000).step_by(10).collect());
    let hotness: Vec<f32> = (0..1000).map(|id| (id % 10 == 0) as u8 as f32).collect();
    for table in tables(group, || {
        TableBuilder::new(&[1000, 4], DType::F32).cache(Cache::ratio(0.1).hotness(hotness.clone()))
    }) {
        table
            .scatter(&(0..1000).collect::<Vec<i64>>(), &values)
            .unwrap();
        table
            .gather_into(&[1], &mut DeviceBuffer::<f32>::zeros(group, 4).unwrap())
            .unwrap();
        group.barrier().unwrap();
        let (before, mut out) = (
            table.stats().unwrap(),
            DeviceBuffer::<f32>::zeros(group, 400).unwrap(),
        );
        table.gather_into(&hot, &mut out).unwrap();
        let after = table.stats().unwrap();
        assert_eq!(
            (out.to_vec().unwrap(), after.rows_from_other_nodes),
            (rows_of(&values, &hot, 4), before.rows_from_other_nodes)
        );
        if group.gpu().is_some() && table.location() == Location::Host {
            assert_eq!(after.cache_hits - before.cache_hits, 100, "{table:?}");
        }
    }
}

fn a_refused_gather_leaves_a_shared_cache_in_step(group: &Group) {
    let (values, all) = (ramp(4000), (0..4000).collect::<Vec<i64>>());
    for cache in [Cache::ratio(0.1), Cache::ratio(0.1).hotness(values.clone())] {
        let builder = TableBuilder::new(&[4000], DType::F32)
            .layout(Layout::Hierarchy)
            .cache(cache);
        let (table, mut random) = (
            builder.build(group).unwrap(),
            fastrand::Rng::with_seed(group.rank() as u64),
        );
        table.scatter(&all, &values).unwrap();
        let id = if group.rank() == 0 { 4000 } else { 0 };
        fails(table.gather::<f32>(&[id]), ErrorKind::OutOfRange, &["4000"]);
        for _ in 0..20 {
            let ids: Vec<i64> = (0..300).map(|_| random.i64(0..4000)).collect();
            assert_eq!(
                table.gather::<f32>(&ids).unwrap(),
                rows_of(&values, &ids, 1)
            );
        }
    }
}

fn a_cached_table_is_written_only_collectively(group: &Group) {
    for table in tables(group, || {
        TableBuilder::new(&[100], DType::F32).cache(Cache::bytes(64))
    }) {
        fails(
            table.scatter_with(&[1], &[1f32], &Options::default().one_sided(true)),
            Unsupported,
            &["one-sided"],
        );
        let (before, edit) = (table.local().unwrap(), table.edit().unwrap());
        assert!(!before.is_writable() && table.local().unwrap().is_writable());
        let inside = table.local().unwrap();
        edit.finish().unwrap();
        let dropped = table.edit().unwrap();
        assert!(!inside.is_writable());
        drop(dropped);
        assert!(!table.local().unwrap().is_writable());
    }
    let cached = |cache| {
        TableBuilder::new(&[3], DType::F32)
            .cache(cache)
            .build(group)
    };
    fails(cached(Cache::ratio(1.5)), InvalidInput, &["ratio"]);
    fails(
        cached(Cache::ratio(0.5).hotness([1.0])),
        InvalidInput,
        &["1 values for 3 rows"],
    );
    fails(
        cached(Cache::ratio(0.5).hotness([1.0, f32::NAN, 0.0])),
        InvalidInput,
        &["row 1"],
    );
}

fn a_learning_cache_follows_a_shift_and_outlasts_a_scan(device: Device) {
    for private in [false, true] {
        on_ranks(device, "0011", |group| {
            let table = TableBuilder::new(&[40_000], DType::F32)
                .layout(Layout::Hierarchy)
                .cache(Cache::ratio(0.05).private(private))
                .build(group)
                .unwrap();
            let far = if group.rank() < 2 { 20_000 } else { 0 };
            let hit_rate = |first: i64, count: i64| {
                let before = table.stats().unwrap().cache_hits;
                table
                    .gather::<f32>(&(far + first..far + first + count).collect::<Vec<_>>())
                    .unwrap();
                (table.stats().unwrap().cache_hits - before) as f64 / count as f64
            };
            for first in [9500, 8500, 7500, 6500, 5500] {
                assert!(
                    (0..30)
                        .map(|_| hit_rate(first, 600))
                        .reduce(f64::max)
                        .unwrap()
                        > 0.9
                );
            }
            (11_000..20_000)
                .step_by(500)
                .for_each(|first| _ = hit_rate(first, 500));
            assert!(hit_rate(5500, 600) > 0.8);
        });
    }
}

/// A write empties the cache by a count, which starts again after 2^14 of them.
fn no_row_returns_when_the_generations_wrap(device: Device) {
    on_ranks(device, "01", |group| {
        let all: Vec<i64> = (0..64).collect();
        for cache in [Cache::ratio(1.0), Cache::ratio(1.0).hotness(ramp(64))] {
            let table = TableBuilder::new(&[64], DType::I32)
                .cache(cache)
                .build(group)
                .unwrap();
            for write in 1..(1 << 14) + 3 {
                table.scatter(&all, &[write; 64]).unwrap();
                if write % (1 << 14) < 3 {
                    let before = table.stats().unwrap().cache_hits;
                    (0..2)
                        .for_each(|_| assert_eq!(table.gather::<i32>(&all).unwrap(), [write; 64]));
                    assert!(table.stats().unwrap().cache_hits > before);
                }
            }
        }
    });
}
