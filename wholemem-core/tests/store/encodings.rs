//! Encoded rows, against the formulas of the manual.

use crate::pools::noise;
use crate::support::*;
use std::path::Path;
use wholemem_core::Encoding::{Fp8, Int4, Int8, Plain};
use wholemem_core::ErrorKind::*;
use wholemem_core::{Device, *};

pub const ON_EACH_RANK: crate::OnEachRank = crate::cases![
    rows_stay_encoded_in_every_placement_and_cache,
    a_value_that_cannot_be_encoded_changes_nothing,
];
pub const WHOLE: crate::Whole = crate::cases![
    both_back_ends_follow_the_formulas_at_any_width,
    every_source_is_encoded_alike,
    what_needs_plain_rows_says_so,
    checkpoints_keep_the_codes_and_take_the_lowest_version,
    version_2_still_loads,
    float8_elements_round_to_nearest_even,
];

const ENCODINGS: [Encoding; 3] = [Fp8, Int8, Int4];

/// The nearest `float8_e4m3fn`, of a number within its range.
fn nearest_float8(x: f32) -> f32 {
    let exponent = ((x.abs().to_bits() >> 23) as i32 - 127).max(-6);
    let step = 2f32.powi(exponent - 3);
    (x / step).round_ties_even() * step
}

/// What `values` read back as.
fn rounded(values: &[f32], dim: usize, encoding: Encoding) -> Vec<f32> {
    let mut result = Vec::new();
    for row in values.chunks(dim) {
        let least = row.iter().copied().fold(f32::INFINITY, f32::min);
        let greatest = row.iter().copied().fold(f32::NEG_INFINITY, f32::max);
        let top = if encoding == Int8 { 255.0 } else { 15.0 };
        let step = (greatest - least) / top;
        let scale = greatest.max(-least) / 448.0;
        result.extend(row.iter().map(|&x| match encoding {
            Plain => x,
            Fp8 if scale == 0.0 => 0.0,
            Fp8 => nearest_float8((x / scale).clamp(-448.0, 448.0)) * scale,
            _ if step == 0.0 => least,
            _ => ((x - least) / step).round_ties_even().min(top) * step + least,
        }));
    }
    result
}

/// Rows of very different sizes, among them zeros, a constant, and ones that are subnormal.
fn varied_rows(rows: usize, dim: usize) -> Vec<f32> {
    let mut values = noise(dim as u64, rows * dim);
    let factors = [1.0, 0.0, 1e-3, 1e30, 1e-42, -1e4, 1e-37];
    for (row, factor) in values.chunks_mut(dim).zip(factors.into_iter().cycle()) {
        row.iter_mut().for_each(|value| *value *= factor);
    }
    values[..dim].fill(-2.5);
    values
}

/// The bytes of a table's rows, as a checkpoint holds them.
fn stored_bytes(table: &Table) -> Vec<u8> {
    let folder = tempfile::tempdir().unwrap();
    table.save(folder.path()).unwrap();
    let pattern = folder.path().join("*.safetensors");
    let builder = TableBuilder::from_files(Files::new([pattern]));
    read_all(&builder.build(table.group()).unwrap())
}

fn both_back_ends_follow_the_formulas_at_any_width(device: Device) {
    on_ranks(device, "0", |group| {
        let ids: Vec<i64> = (0..70).collect();
        for encoding in ENCODINGS {
            for dim in [1, 2, 7, 9, 50, 100, 128, 1433] {
                let values = varied_rows(70, dim);
                let shape = [70, dim as u64];
                let on_cpu = TableBuilder::from_array(&shape, &values).encoding(encoding);
                let on_cpu = on_cpu.location(Location::Host).build(group).unwrap();
                let table = TableBuilder::new(&shape, DType::F32).encoding(encoding);
                let table = table.build(group).unwrap();
                assert_eq!(read_all::<f32>(&table), vec![0.0; 70 * dim]);
                let on_device = DeviceBuffer::from_slice(group, &values).unwrap();
                table.scatter(&ids, &on_device).unwrap();

                let expected = rounded(&values, dim, encoding);
                assert!(
                    read_all::<f32>(&table) == expected,
                    "{encoding}, {dim} columns"
                );
                assert!(
                    read_all::<f32>(&on_cpu) == expected,
                    "{encoding}, {dim} columns"
                );
                assert!(stored_bytes(&table) == stored_bytes(&on_cpu));
                if dim % 50 == 0 || dim == 128 {
                    let narrow = read_all::<bf16>(&table);
                    assert!(expected.into_iter().map(bf16::from_f32).eq(narrow));
                }
            }
        }
    });
}

fn rows_stay_encoded_in_every_placement_and_cache(group: &Group) {
    let dim = 20;
    let caches = [
        None,
        Some(Cache::ratio(0.3)),
        Some(Cache::ratio(0.3).hotness(noise(1, 3000))),
    ];
    for (encoding, cache) in ENCODINGS.into_iter().zip(caches) {
        let mut values = noise(2, 3000 * dim);
        let initial = values.clone();
        let builder = || {
            let builder =
                TableBuilder::from_array(&[3000, dim as u64], &initial).encoding(encoding);
            match &cache {
                Some(cache) => builder.cache(cache.clone()),
                None => builder,
            }
        };
        for table in tables(group, builder) {
            values.clone_from(&initial);
            let ids = zipf(group.rank() as u64, 3000, 4000);
            let check = |values: &[f32]| {
                let device_ids = DeviceBuffer::from_slice(group, &ids).unwrap();
                let mut out = DeviceBuffer::from_slice(group, &vec![0f32; 4000 * dim]).unwrap();
                table.gather_into(&device_ids, &mut out).unwrap();
                let expected = rounded(&rows_of(values, &ids, dim), dim, encoding);
                assert!(out.to_vec().unwrap() == expected, "{table:?}, {encoding}");
            };
            check(&values);
            check(&values);

            let written = zipf(9, 3000, 500);
            let new_rows = noise(3, 500 * dim);
            table.scatter(&written, &new_rows).unwrap();
            for (&id, row) in written.iter().zip(new_rows.chunks(dim)) {
                values[id as usize * dim..][..dim].copy_from_slice(row);
            }
            check(&values);
            let stats = table.stats().unwrap();
            let row_bytes = if encoding == Int8 { 32 } else { 24 };
            assert_eq!(table.row_bytes(), row_bytes);
            assert_eq!(
                stats.bytes_to_other_nodes,
                stats.rows_to_other_nodes * row_bytes as u64
            );
        }
    }
}

fn a_value_that_cannot_be_encoded_changes_nothing(group: &Group) {
    let values = noise(4, 40 * 3);
    let is_last = group.rank() + 1 == group.size();
    for table in tables(group, || {
        TableBuilder::from_array(&[40, 3], &values).encoding(Int8)
    }) {
        let before = read_all::<f32>(&table);
        let bad_rows = [
            ([1.0, f32::NAN, 2.0], "NaN, which int8 cannot encode"),
            (
                [1.0, 2.0, f32::NEG_INFINITY],
                "-inf, which int8 cannot encode",
            ),
            ([3e38, 0.0, -3e38], "too far apart"),
        ];
        for (bad_row, words) in bad_rows {
            let rows = [[7.0; 3], if is_last { bad_row } else { [7.0; 3] }].concat();
            let on_device = DeviceBuffer::from_slice(group, &rows).unwrap();
            fails(
                table.scatter(&[1i64, 39], &rows),
                InvalidInput,
                &["position 1", words],
            );
            fails(
                table.scatter(&[1i64, 39], &on_device),
                InvalidInput,
                &["position 1", words],
            );
        }
        assert_eq!(read_all::<f32>(&table), before);

        let skipped = [[7.0; 3], [f32::NAN; 3]].concat();
        let padding = Options::default().padding(true);
        table.scatter_with(&[1i64, -1], &skipped, &padding).unwrap();
        assert_eq!(table.gather::<f32>(&[1i64]).unwrap(), [7.0; 3]);
    }
    let mut wide: Vec<f64> = values.iter().map(|&value| value.into()).collect();
    wide[100] = 1e300;
    let builder = TableBuilder::from_array(&[40, 3], &wide).encoding(Fp8);
    fails(
        builder.build(group),
        InvalidInput,
        &["row 33 holds 1e300", "fp8"],
    );
}

fn every_source_is_encoded_alike(device: Device) {
    let values = noise(5, 900 * 10);
    on_ranks(device, "011", |group| {
        in_folder(group, |folder| {
            let build = |builder: TableBuilder| builder.build(group).unwrap();
            let plain = build(TableBuilder::from_array(&[900, 10], &values));
            let files = || Files::new([folder.join("rows.npy")]);
            plain.export_npy(folder.join("rows.npy")).unwrap();
            plain.save(folder.join("plain")).unwrap();
            let own = &values[group.rank() * 3000..][..3000];
            let dealt = Partition::RoundRobin(7);
            for encoding in ENCODINGS {
                let expected = rounded(&values, 10, encoding);
                let sources = [
                    TableBuilder::from_table(&plain),
                    TableBuilder::from_local(&[300, 10], own).partition(dealt.clone()),
                    TableBuilder::from_files(files()),
                    TableBuilder::from_files(files()).location(Location::File),
                    TableBuilder::from_checkpoint(folder.join("plain"), None),
                    TableBuilder::from_checkpoint(folder.join("plain"), None)
                        .partition(dealt.clone()),
                ];
                for source in sources {
                    let table = build(source.encoding(encoding));
                    assert!(read_all::<f32>(&table) == expected, "{table:?}");
                    let copy = build(TableBuilder::from_table(&table).location(Location::Host));
                    assert_eq!(copy.encoding(), encoding);
                    assert!(read_all::<f32>(&copy) == expected, "a copy of {table:?}");
                    table.export_npy(folder.join("decoded.npy")).unwrap();
                    let exported =
                        TableBuilder::from_files(Files::new([folder.join("decoded.npy")]));
                    assert!(read_all::<f32>(&build(exported)) == expected);
                }
                let table = build(TableBuilder::from_table(&plain).encoding(encoding));
                for other in [Plain, Int4] {
                    let copy = build(TableBuilder::from_table(&table).encoding(other));
                    let again = if other == encoding { Plain } else { other };
                    assert!(read_all::<f32>(&copy) == rounded(&expected, 10, again));
                }
            }

            let table = build(TableBuilder::from_table(&plain).encoding(Fp8));
            plain.scatter(&[899i64], &[f32::INFINITY; 10]).unwrap();
            plain.export_npy(folder.join("rows.npy")).unwrap();
            plain.save(folder.join("plain")).unwrap();
            let words = ["row 899", "inf, which fp8 cannot encode"];
            fails(table.load_files(&files()), InvalidInput, &words);
            let copy = TableBuilder::from_table(&plain).encoding(Fp8);
            fails(copy.build(group), InvalidInput, &words);
            let loaded = TableBuilder::from_checkpoint(folder.join("plain"), None).encoding(Fp8);
            fails(loaded.build(group), InvalidInput, &words);
            assert!(read_all::<f32>(&table) == rounded(&values, 10, Fp8));
        });
    });
}

fn what_needs_plain_rows_says_so(device: Device) {
    on_ranks(device, "00", |group| {
        let builder = |dtype| TableBuilder::new(&[10, 4], dtype).encoding(Int4);
        let table = builder(DType::F32).build(group).unwrap();
        fails(
            Optimizer::new(&table, Method::Sgd),
            Unsupported,
            &["int4", "small steps"],
        );
        fails(
            table.scatter_add(&[1i64], &[1f32; 4]),
            Unsupported,
            &["int4", "round"],
        );
        for view in [table.local(), table.shard(0), table.whole()] {
            fails(view, Unsupported, &["int4", "no views"]);
        }
        let on_wire = builder(DType::F32).wire(DType::BF16);
        fails(
            on_wire.build(group),
            InvalidInput,
            &["travel as they are stored"],
        );
        fails(
            builder(DType::I64).build(group),
            InvalidInput,
            &["floats", "int64"],
        );
        let differing = builder(DType::F32).encoding([Int4, Int8][group.rank()]);
        fails(differing.build(group), Mismatch, &["int4", "int8"]);
    });
}

fn version_of(folder: &Path) -> u64 {
    let text = std::fs::read(folder.join("wholemem.json")).unwrap();
    let manifest: serde_json::Value = serde_json::from_slice(&text).unwrap();
    manifest["version"].as_u64().unwrap()
}

fn checkpoints_keep_the_codes_and_take_the_lowest_version(device: Device) {
    let values = noise(6, 700 * 9);
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    for (dtype, encoding, version) in [
        (DType::F16, Int4, 2),
        (DType::F32, Plain, 1),
        (DType::F32, Fp8, 2),
        (DType::F8E4M3, Plain, 2),
    ] {
        let mut saved = on_ranks(device, "01", |group| {
            let builder = TableBuilder::from_array(&[700, 9], &values).dtype(dtype);
            let table = builder.encoding(encoding).build(group).unwrap();
            table.save(folder).unwrap();
            read_all::<f32>(&table)
        });
        let saved = saved.remove(0);
        assert_eq!(version_of(folder), version);
        on_ranks(device, "001", |group| {
            for partition in [Partition::Even, Partition::RoundRobin(5)] {
                let builder =
                    || TableBuilder::from_checkpoint(folder, None).partition(partition.clone());
                let table = builder().build(group).unwrap();
                assert_eq!((table.dtype(), table.encoding()), (dtype, encoding));
                assert!(read_all::<f32>(&table) == saved);
                let decoded = builder().dtype(DType::F32).encoding(Plain).build(group);
                assert!(read_all::<f32>(&decoded.unwrap()) == saved);
            }
        });
    }
}

/// Every later release must read these files, so they are never changed.
fn version_2_still_loads(device: Device) {
    let folder = std::env::current_dir().unwrap().join("tests/checkpoint-v2");
    let values = [
        -1.0, 0.0, 0.5, 3.0, 6.5, 0.25, 0.25, 0.25, 0.25, 0.25, 96.0, -7.0, 0.125, 0.0, 448.0,
    ];
    on_ranks(device, "011", |group| {
        let load = |name: &str| TableBuilder::from_checkpoint(&folder, Some(name)).build(group);
        for encoding in ENCODINGS {
            let table = load(&encoding.to_string()).unwrap();
            assert_eq!(table.encoding(), encoding);
            assert_eq!(read_all::<f32>(&table), rounded(&values, 5, encoding));
        }
        assert_eq!(read_all::<f32>(&load("float8").unwrap()), values);
    });
}

fn float8_elements_round_to_nearest_even(device: Device) {
    // Every f16 within the range, which takes in every tie.
    let all = (0..=u16::MAX).map(|bits| f16::from_bits(bits).to_f32());
    let values: Vec<f32> = all.filter(|value| value.abs() <= 464.0).collect();
    let expected: Vec<f32> = values.iter().map(|&value| nearest_float8(value)).collect();
    on_ranks(device, "0", |group| {
        let rows = values.len() as u64;
        let on_device = DeviceBuffer::from_slice(group, &values).unwrap();
        for source in [Array::from(&values), Array::from(&on_device)] {
            let table = TableBuilder::from_array(&[rows], source).dtype(DType::F8E4M3);
            let table = table.build(group).unwrap();
            assert!(read_all::<f32>(&table) == expected);
            table.scatter(&[0i64, 1], &[465f32, f32::NAN]).unwrap();
            let changed = table.gather::<f32>(&[0i64, 1]).unwrap();
            assert!(changed.iter().all(|value| value.is_nan()));
        }
        for too_large in [465.0, f32::INFINITY] {
            let values = [1.0, too_large];
            let builder = TableBuilder::from_array(&[2], &values).dtype(DType::F8E4M3);
            fails(
                builder.build(group),
                InvalidInput,
                &["row 1", "float8_e4m3fn"],
            );
        }
    });
}
