//! Pools, bit for bit against plain loops.

pub mod reference;

use crate::support::*;
use fastrand::Rng;
use reference::Input;
use wholemem_core::ErrorKind::*;
use wholemem_core::Pooling::{Max, Mean, Sum};
use wholemem_core::{Device, *};

pub const ON_EACH_RANK: crate::OnEachRank = crate::cases![
    every_placement_pools_in_the_promised_order,
    reported_cases_of_other_libraries,
    bad_bags_are_refused_and_the_table_goes_on,
];
pub const WHOLE: crate::Whole = crate::cases![
    every_width_type_and_encoding_is_pooled,
    a_huge_bag_is_pooled_among_small_ones,
    a_maximum_keeps_nan_and_infinity,
    neither_the_way_nor_a_cache_changes_a_bit,
    the_cheaper_way_is_taken,
    a_table_in_its_files_is_pooled,
];

pub fn noise(seed: u64, len: usize) -> Vec<f32> {
    let mut random = Rng::with_seed(seed);
    (0..len).map(|_| 8.0 * random.f32() - 3.0).collect()
}

fn padded() -> Options {
    Options::default().padding(true)
}

/// Pools arrays in the group's memory, with padding.
fn pool_on_device(table: &Table, input: &Input, pooling: Pooling) -> Result<Vec<f32>> {
    let group = table.group();
    let ids = DeviceBuffer::from_slice(group, &input.ids)?;
    let narrow: Vec<i32> = input.offsets.iter().map(|&offset| offset as i32).collect();
    let offsets = DeviceBuffer::from_slice(group, &narrow)?;
    let weights = DeviceBuffer::from_slice(group, input.weights.as_deref().unwrap_or_default())?;
    let mut bags = Bags::new(&ids, &offsets);
    if input.weights.is_some() {
        bags = bags.weights(&weights);
    }
    let mut out = DeviceBuffer::from_slice(group, &vec![f32::NAN; input.count() * table.dim()])?;
    table.pool_with(bags, pooling, &mut out, &padded())?;
    table.synchronize()?;
    out.to_vec()
}

#[track_caller]
pub fn check(table: &Table, input: &Input, pooling: Pooling) {
    let mut rows = vec![0f32; input.ids.len() * table.dim()];
    table.gather_with(&input.ids, &mut rows, &padded()).unwrap();
    let pooled = pool_on_device(table, input, pooling).unwrap();
    assert!(
        pooled == input.expected(table, &rows, pooling),
        "{pooling} from {table:?}, {}",
        table.encoding()
    );
}

fn random_input(seed: u64, rows: u64, len: usize, size: usize, weighted: bool) -> Input {
    let mut random = Rng::with_seed(seed);
    let pad = |id| if random.u8(..9) == 0 { -1 } else { id };
    let ids = zipf(seed, rows, len).into_iter().map(pad).collect();
    Input::divide(ids, size, weighted, &mut random)
}

fn every_placement_pools_in_the_promised_order(group: &Group) {
    let values = noise(1, 3000 * 12);
    let seed = group.rank() as u64;
    for table in tables(group, || TableBuilder::from_array(&[3000, 12], &values)) {
        for (pooling, weighted) in [(Sum, false), (Sum, true), (Mean, false), (Max, false)] {
            // Small bags are fetched, and large ones are pooled at their owners.
            for size in [1, 150] {
                check(
                    &table,
                    &random_input(seed, 3000, 2500, size, weighted),
                    pooling,
                );
            }
        }

        let ids = zipf(seed, 3000, 600);
        let offsets = (0..=600).step_by(6).collect();
        let input = Input {
            ids,
            offsets,
            weights: None,
        };
        let expected = input.expected(&table, &rows_of(&values, &input.ids, 12), Mean);
        assert_eq!(table.pool::<f32>(input.bags(), Mean).unwrap(), expected);
        let of_size = Bags::of_size(&input.ids, 6);
        assert_eq!(table.pool::<f32>(of_size, Mean).unwrap(), expected);
        let out = DeviceBuffer::from_slice(group, &vec![0f32; expected.len()]).unwrap();
        let narrowed = Options::default().multiprocessors(1);
        let prefetch = table.prefetch_pool(input, Input::bags, Mean, out, &narrowed);
        assert_eq!(
            prefetch.unwrap().wait().unwrap().to_vec().unwrap(),
            expected
        );
    }
}

fn reported_cases_of_other_libraries(group: &Group) {
    for table in tables(group, || TableBuilder::from_array(&[3], &[1f32, 5.0, 9.0])) {
        let pool = |ids: &[i64], offsets: &[i64], pooling| {
            table.pool::<f32>(Bags::new(ids, offsets), pooling).unwrap()
        };
        assert_eq!(pool(&[0, 2], &[0, 2], Mean), [5.0]);
        assert_eq!(pool(&[0, 1], &[0, 0, 2, 2], Mean), [0.0, 3.0, 0.0]);
        for (pooling, expected) in [(Sum, 6.0), (Mean, 3.0), (Max, 5.0)] {
            let input = Input {
                ids: vec![0, 1, 2, 77],
                offsets: vec![0, 2],
                weights: None,
            };
            assert_eq!(pool(&input.ids, &input.offsets, pooling), [expected]);
            assert_eq!(pool_on_device(&table, &input, pooling).unwrap(), [expected]);
        }

        // Only the last rank has bags, and so only it has weights.
        if group.rank() + 1 == group.size() {
            let bags = Bags::new(&[0i64, 2], &[0i64, 2]).weights(&[0.5f64, 2.0]);
            assert_eq!(table.pool::<f32>(bags, Sum).unwrap(), [18.5]);
        } else {
            assert!(pool(&[], &[0], Sum).is_empty());
        }
    }
}

fn bad_bags_are_refused_and_the_table_goes_on(group: &Group) {
    let values = ramp(100 * 4);
    let culprit = group.size() - 1;
    for table in tables(group, || TableBuilder::from_array(&[100, 4], &values)) {
        let good = Input {
            ids: vec![1, 2, 3, 4],
            offsets: vec![0, 1, 4],
            weights: None,
        };
        let is_mine = group.rank() == culprit || table.layout().is_one_sided();
        let refused = |bad: Input, words: &[&str]| {
            let input = if is_mine { &bad } else { &good };
            fails(table.pool::<f32>(input.bags(), Sum), OutOfRange, words);
            fails(pool_on_device(&table, input, Sum), OutOfRange, words);
        };
        let with_offsets = |offsets| Input {
            offsets,
            ..good.clone()
        };
        refused(with_offsets(vec![1, 2, 4]), &["offset 1 at position 0"]);
        refused(with_offsets(vec![0, 3, 2, 4]), &["offset 2 at position 2"]);
        refused(with_offsets(vec![0, 1, 5]), &["offset 5 at position 2"]);
        refused(with_offsets(vec![0, -7, 4]), &["offset -7 at position 1"]);
        let ids = vec![1, 2, 100, 4];
        refused(
            Input {
                ids,
                ..good.clone()
            },
            &["id 100 at position 2"],
        );

        let invalid =
            |bags, pooling, words| fails(table.pool::<f32>(bags, pooling), InvalidInput, words);
        invalid(good.bags().weights(&[1f32; 4]), Mean, &["only a sum"]);
        invalid(
            good.bags().weights(&[1f32; 3]),
            Sum,
            &["3 weights for 4 ids"],
        );
        invalid(Bags::of_size(&good.ids, 3), Sum, &["whole bags of 3"]);
        invalid(
            Bags::new(&good.ids, &[0i64; 0]),
            Sum,
            &["offsets are empty"],
        );
        invalid(
            Bags::new(&good.ids, &[0f32, 4.0]),
            Sum,
            &["offsets", "float32"],
        );
        fails(
            table.pool::<i32>(good.bags(), Sum),
            InvalidInput,
            &["floats"],
        );
        let short = table.pool_with(good.bags(), Sum, &mut vec![0f32; 7], &padded());
        fails(short, InvalidInput, &["7 elements", "need 8"]);
        if group.size() > 1 && !table.layout().is_one_sided() {
            let pooling = if is_mine { Max } else { Sum };
            fails(
                table.pool::<f32>(good.bags(), pooling),
                Mismatch,
                &["max", "sum"],
            );
        }
        check(&table, &good, Sum);
    }
}

fn every_width_type_and_encoding_is_pooled(device: Device) {
    let plain = [
        DType::F32,
        DType::F16,
        DType::BF16,
        DType::F8E4M3,
        DType::I16,
    ];
    let plain = plain.map(|dtype| (dtype, Encoding::Plain));
    let encoded = [Encoding::Fp8, Encoding::Int8, Encoding::Int4].map(|each| (DType::F32, each));
    let ways = [(Sum, true), (Mean, false), (Max, false)];
    on_ranks(device, "0", |group| {
        let mut ways = ways.into_iter().cycle();
        for (dtype, encoding) in plain.into_iter().chain(encoded) {
            for dim in [1, 13, 50, 128, 300] {
                let values = noise(dim, 500 * dim as usize);
                let builder = TableBuilder::from_array(&[500, dim], &values);
                let table = builder
                    .dtype(dtype)
                    .encoding(encoding)
                    .build(group)
                    .unwrap();
                let (pooling, weighted) = ways.next().unwrap();
                let input = random_input(dim, 500, 3000, 10, weighted);
                check(&table, &input, pooling);
                if dim == 128 {
                    let mut narrow = vec![bf16::NAN; input.count() * 128];
                    table
                        .pool_with(input.bags(), pooling, &mut narrow, &padded())
                        .unwrap();
                    let wide = pool_on_device(&table, &input, pooling).unwrap();
                    assert!(wide.into_iter().map(bf16::from_f32).eq(narrow));
                }
            }
        }
    });
}

fn a_huge_bag_is_pooled_among_small_ones(device: Device) {
    let values = noise(2, 50_000 * 4);
    for topology in ["0", "01"] {
        on_ranks(device, topology, |group| {
            let mut input = random_input(3, 50_000, 400_000, 3, false);
            input
                .offsets
                .retain(|offset| !(5000..390_000).contains(offset));
            for table in tables(group, || TableBuilder::from_array(&[50_000, 4], &values)) {
                check(&table, &input, Mean);
            }
        });
    }
}

fn a_maximum_keeps_nan_and_infinity(device: Device) {
    let values = [f32::NAN, 1.0, f32::NEG_INFINITY, -2.0]
        .map(|value| [value; 9])
        .concat();
    on_ranks(device, "01", |group| {
        let table = TableBuilder::from_array(&[4, 9], &values)
            .build(group)
            .unwrap();
        let bags = Bags::of_size(&[0i64, 1, 1, 0, 3, 0, 2, 2, 2, 3], 2);
        let pooled = table.pool::<f32>(bags, Max).unwrap();
        assert!(pooled[..27].iter().all(|value| value.is_nan()));
        assert_eq!(pooled[27..], [[f32::NEG_INFINITY; 9], [-2.0; 9]].concat());
    });
}

/// The rows, and then all bytes, that `work` sends between nodes on all ranks.
fn crossing(table: &Table, work: impl FnOnce()) -> (u64, u64) {
    let read = || {
        table.group().barrier().unwrap();
        let stats = table.stats().unwrap();
        let bytes = stats.bytes_to_other_nodes + stats.id_bytes_to_other_nodes;
        (
            sum(table.group(), stats.rows_to_other_nodes),
            sum(table.group(), bytes),
        )
    };
    let before = read();
    work();
    let after = read();
    (after.0 - before.0, after.1 - before.1)
}

/// Rank 0 pools the same bags each time, and the other ranks' bags decide the way.
fn neither_the_way_nor_a_cache_changes_a_bit(device: Device) {
    let values = noise(4, 20_000 * 16);
    let hotness = noise(5, 20_000);
    let caches = [
        None,
        Some(Cache::ratio(0.3)),
        Some(Cache::ratio(0.3).hotness(hotness)),
    ];
    for (topology, wire) in [
        ("0011", DType::F32),
        ("01210", DType::F32),
        ("0011", DType::BF16),
    ] {
        on_ranks(device, topology, |group| {
            let own = random_input(6, 20_000, 1500, 20, true);
            let one_hot_row = Input {
                ids: vec![19_999; 30_000],
                offsets: (0..=30_000).collect(),
                weights: None,
            };
            let one_large_bag = Input {
                ids: (0..20_000).collect(),
                offsets: vec![0, 20_000],
                weights: None,
            };
            for (layout, location) in placements(group) {
                let mut results = Vec::new();
                for cache in &caches {
                    let mut builder = TableBuilder::from_array(&[20_000, 16], &values);
                    if let Some(cache) = cache {
                        builder = builder.cache(cache.clone());
                    }
                    let builder = builder.layout(layout).location(location).wire(wire);
                    let table = builder.build(group).unwrap();
                    for other in [&one_hot_row, &one_large_bag, &one_hot_row] {
                        let input = if group.rank() == 0 { &own } else { other };
                        let pool = || results.push(pool_on_device(&table, input, Sum).unwrap());
                        let (rows, _) = crossing(&table, pool);
                        // Neither a row for each hot bag has crossed, nor each row of a large one.
                        assert!(rows < 2000, "{rows} rows crossed");
                    }
                    assert_eq!(
                        sum(group, table.stats().unwrap().cache_hits) > 0,
                        cache.is_some()
                    );
                }
                assert!(group.rank() > 0 || results.iter().all(|each| *each == results[0]));
            }
        });
    }
}

fn the_cheaper_way_is_taken(device: Device) {
    on_ranks(device, "0011", |group| {
        let table = TableBuilder::new(&[40_000, 32], DType::F32)
            .build(group)
            .unwrap();
        let mut ways = Vec::new();
        for size in [1, 2, 3, 4, 6, 8, 12, 24] {
            let ids = zipf(group.rank() as u64, 40_000, 12_000);
            let (_, fetched) = crossing(&table, || drop(table.gather::<f32>(&ids).unwrap()));
            let is_far = |id: &&i64| (**id < 20_000) != (group.rank() < 2);
            let cost = |bag: &[i64]| match bag.iter().filter(is_far).count() as u64 {
                0 => 0,
                far => 4 * far + 4 + 32 * 4,
            };
            let at_owners = sum(group, ids.chunks(size).map(cost).sum());
            let pool = || drop(table.pool::<f32>(Bags::of_size(&ids, size), Sum).unwrap());
            assert_eq!(
                crossing(&table, pool).1,
                fetched.min(at_owners),
                "bags of {size}"
            );
            ways.push(at_owners < fetched);
        }
        assert!(ways.contains(&true) && ways.contains(&false));
    });
}

fn a_table_in_its_files_is_pooled(device: Device) {
    let values = noise(7, 2000 * 12);
    for topology in ["0", "011"] {
        on_ranks(device, topology, |group| {
            in_folder(group, |folder| {
                let path = folder.join("rows.npy");
                let source = TableBuilder::from_array(&[2000, 12], &values).build(group);
                source.unwrap().export_npy(&path).unwrap();
                for encoding in [Encoding::Plain, Encoding::Int8] {
                    let builder = TableBuilder::from_files(Files::new([&path])).encoding(encoding);
                    let builder = builder.location(Location::File).cache(Cache::ratio(0.2));
                    let table = builder.build(group).unwrap();
                    for size in [1, 150, 1] {
                        check(
                            &table,
                            &random_input(size as u64, 2000, 2500, size, false),
                            Sum,
                        );
                    }
                }
            });
        });
    }
}
