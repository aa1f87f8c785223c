//! What the cache saves. The model test shows that it changes no result.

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
    let values = ramp(4000);
    let all_ids: Vec<i64> = (0..1000).collect();
    let hot_ids: Vec<i64> = (0..1000).step_by(10).collect();
    let mut hotness = vec![0f32; 1000];
    for &id in &hot_ids {
        hotness[id as usize] = 1.0;
    }
    let cache = Cache::ratio(0.1).hotness(hotness);
    let builder = || TableBuilder::new(&[1000, 4], DType::F32).cache(cache.clone());
    for table in tables(group, builder) {
        table.scatter(&all_ids, &values).unwrap();
        // The first gather after a write fills the cache.
        let mut one_row = DeviceBuffer::<f32>::zeros(group, 4).unwrap();
        table.gather_into(&[1], &mut one_row).unwrap();
        group.barrier().unwrap();

        let before = table.stats().unwrap();
        let mut out = DeviceBuffer::<f32>::zeros(group, 400).unwrap();
        table.gather_into(&hot_ids, &mut out).unwrap();
        let after = table.stats().unwrap();
        assert_eq!(out.to_vec().unwrap(), rows_of(&values, &hot_ids, 4));
        assert_eq!(after.rows_from_other_nodes, before.rows_from_other_nodes);
        if group.gpu().is_some() && table.location() == Location::Host {
            assert_eq!(after.cache_hits - before.cache_hits, 100, "{table:?}");
        }
    }
}

fn a_refused_gather_leaves_a_shared_cache_in_step(group: &Group) {
    let values = ramp(4000);
    let all_ids: Vec<i64> = (0..4000).collect();
    for cache in [Cache::ratio(0.1), Cache::ratio(0.1).hotness(values.clone())] {
        let table = TableBuilder::new(&[4000], DType::F32)
            .layout(Layout::Hierarchy)
            .cache(cache)
            .build(group)
            .unwrap();
        table.scatter(&all_ids, &values).unwrap();
        let id = if group.rank() == 0 { 4000 } else { 0 };
        fails(table.gather::<f32>(&[id]), OutOfRange, &["4000"]);

        let mut random = fastrand::Rng::with_seed(group.rank() as u64);
        for _ in 0..20 {
            let ids: Vec<i64> = (0..300).map(|_| random.i64(0..4000)).collect();
            let rows = table.gather::<f32>(&ids).unwrap();
            assert_eq!(rows, rows_of(&values, &ids, 1));
        }
    }
}

fn a_cached_table_is_written_only_collectively(group: &Group) {
    let builder = || TableBuilder::new(&[100], DType::F32).cache(Cache::bytes(64));
    for table in tables(group, builder) {
        let one_sided = Options::default().one_sided(true);
        let written = table.scatter_with(&[1], &[1f32], &one_sided);
        fails(written, Unsupported, &["one-sided"]);

        // A view is writable only during the edit in which it was taken.
        let view_from_before = table.local().unwrap();
        let first_edit = table.edit().unwrap();
        let view_from_first_edit = table.local().unwrap();
        assert!(!view_from_before.is_writable());
        assert!(view_from_first_edit.is_writable());
        first_edit.finish().unwrap();

        let second_edit = table.edit().unwrap();
        assert!(!view_from_first_edit.is_writable());
        drop(second_edit);
        assert!(!table.local().unwrap().is_writable());
    }

    let refuses = |cache: Cache, words: &str| {
        let builder = TableBuilder::new(&[3], DType::F32).cache(cache);
        fails(builder.build(group), InvalidInput, &[words]);
    };
    refuses(Cache::ratio(1.5), "ratio");
    refuses(Cache::ratio(0.5).hotness([1.0]), "1 values for 3 rows");
    refuses(Cache::ratio(0.5).hotness([1.0, f32::NAN, 0.0]), "row 1");
}

/// Gathers `count` ids from `first` on, and returns the share of them that the cache had.
fn hit_rate(table: &Table, first: i64, count: i64) -> f64 {
    let ids: Vec<i64> = (first..first + count).collect();
    let hits_before = table.stats().unwrap().cache_hits;
    table.gather::<f32>(&ids).unwrap();
    let hits = table.stats().unwrap().cache_hits - hits_before;
    hits as f64 / count as f64
}

fn a_learning_cache_follows_a_shift_and_outlasts_a_scan(device: Device) {
    for private in [false, true] {
        on_ranks(device, "0011", |group| {
            let table = TableBuilder::new(&[40_000], DType::F32)
                .layout(Layout::Hierarchy)
                .cache(Cache::ratio(0.05).private(private))
                .build(group)
                .unwrap();
            // The first row of the other node.
            let remote = if group.rank() < 2 { 20_000 } else { 0 };

            // The hot rows shift.
            for first in [9500, 8500, 7500, 6500, 5500] {
                let mut best_rate: f64 = 0.0;
                for _ in 0..30 {
                    best_rate = best_rate.max(hit_rate(&table, remote + first, 600));
                }
                assert!(best_rate > 0.9);
            }

            // A scan reads many other rows once each.
            for first in (11_000..20_000).step_by(500) {
                hit_rate(&table, remote + first, 500);
            }
            assert!(hit_rate(&table, remote + 5500, 600) > 0.8);
        });
    }
}

/// A write empties the cache by starting a new generation, and the generations wrap around.
fn no_row_returns_when_the_generations_wrap(device: Device) {
    const GENERATIONS: i32 = 1 << 14;
    on_ranks(device, "01", |group| {
        let all_ids: Vec<i64> = (0..64).collect();
        for cache in [Cache::ratio(1.0), Cache::ratio(1.0).hotness(ramp(64))] {
            let table = TableBuilder::new(&[64], DType::I32)
                .cache(cache)
                .build(group)
                .unwrap();
            for write in 1..GENERATIONS + 3 {
                table.scatter(&all_ids, &[write; 64]).unwrap();
                if write % GENERATIONS >= 3 {
                    continue;
                }
                let hits_before = table.stats().unwrap().cache_hits;
                for _ in 0..2 {
                    assert_eq!(table.gather::<i32>(&all_ids).unwrap(), [write; 64]);
                }
                assert!(table.stats().unwrap().cache_hits > hits_before);
            }
        }
    });
}
