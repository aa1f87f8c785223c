//! Checkpoints across rank counts, and under damage and crashes.

use crate::optimizers::batch;
use crate::support::*;
use std::fs;
use std::io::BufRead;
use std::path::{Path, PathBuf};
use std::time::Duration;
use wholemem_core::ErrorKind::*;
use wholemem_core::{Device, *};

pub const WHOLE: crate::Whole = crate::cases![
    a_checkpoint_loads_on_any_ranks_and_placement,
    a_resumed_run_equals_an_unbroken_one,
    damage_is_named_and_changes_nothing,
    a_failed_save_leaves_the_old_checkpoint,
    version_1_still_loads,
];
pub const ON_CPU: crate::Whole =
    crate::cases![a_hundred_killed_saves_each_leave_a_whole_checkpoint];

fn names(folder: &Path) -> Vec<PathBuf> {
    let mut names: Vec<_> = fs::read_dir(folder)
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .collect();
    names.sort();
    names
}

fn a_checkpoint_loads_on_any_ranks_and_placement(device: Device) {
    // Several blocks for each shard.
    for (nodes, rows, partition) in [
        ("0011", 900, Partition::RoundRobin(7)),
        ("01", 1_500_000, Partition::Even),
        ("000", 2, Partition::Even),
    ] {
        let (folder, values) = (tempfile::tempdir().unwrap(), ramp(3 * rows));
        on_ranks(device, nodes, |group| {
            TableBuilder::from_array(&[rows as u64, 3], &values)
                .partition(partition.clone())
                .build(group)
                .unwrap()
                .save(&folder)
                .unwrap()
        });
        for (nodes, partition) in [
            ("0", Partition::Even),
            ("000", Partition::Even),
            ("010", Partition::RoundRobin(50)),
            (nodes, partition.clone()),
        ] {
            on_ranks(device, nodes, |group| {
                for (layout, location) in
                    placements(group)
                        .into_iter()
                        .rev()
                        .take(if rows > 1000 { 2 } else { 4 })
                {
                    let table = TableBuilder::from_checkpoint(folder.path(), None)
                        .layout(layout)
                        .location(location)
                        .partition(partition.clone())
                        .build(group)
                        .unwrap();
                    let (mut own, ids): (_, Vec<i64>) = (
                        vec![0f32; 3 * table.local_rows()],
                        table.local_ids().flatten().map(|id| id as i64).collect(),
                    );
                    table.read_local(0, &mut own).unwrap();
                    assert!(
                        own == rows_of(&values, &ids, 3) && table.shape() == [rows as u64, 3],
                        "{table:?} on {nodes}"
                    );
                }
            });
        }
    }
}

fn a_resumed_run_equals_an_unbroken_one(device: Device) {
    on_ranks(device, "011", |group| {
        in_folder(group, |folder| {
            let fresh = || {
                let table = TableBuilder::new(&[200, 4], DType::BF16)
                    .cache(Cache::ratio(0.5))
                    .build(group)
                    .unwrap();
                Optimizer::new(&table, Method::Adam).unwrap()
            };
            let train = |optimizer: &Optimizer, steps: std::ops::Range<u64>| {
                for (ids, gradients) in
                    steps.map(|step| batch(10 * step + group.rank() as u64, 200, 99, 4))
                {
                    optimizer.step(&ids, &gradients, &Step::new(0.01)).unwrap();
                }
                read_all::<f32>(optimizer.table())
            };
            let (unbroken, resumed) = (fresh(), fresh());
            let saved = train(&unbroken, 0..3);
            Checkpoint::default()
                .optimizer("users", &unbroken)
                .note("epoch 3")
                .save(&folder)
                .unwrap();
            train(&resumed, 7..8);
            assert_eq!(
                Checkpoint::default()
                    .optimizer("users", &resumed)
                    .load(&folder)
                    .unwrap(),
                "epoch 3"
            );
            assert_eq!(read_all::<f32>(resumed.table()), saved);
            assert_eq!(train(&resumed, 3..5), train(&unbroken, 3..5));
            assert_eq!(
                read_all::<f32>(
                    &TableBuilder::from_checkpoint(&folder, None)
                        .build(group)
                        .unwrap()
                ),
                saved
            );
            let other = Optimizer::new(resumed.table(), Method::Adagrad).unwrap();
            fails(
                Checkpoint::default()
                    .optimizer("users", &other)
                    .load(&folder),
                InvalidInput,
                &["adam", "adagrad"],
            );
        })
    });
}

fn damage_is_named_and_changes_nothing(device: Device) {
    let (folder, values) = (tempfile::tempdir().unwrap(), ramp(3000));
    on_ranks(device, "00", |group| {
        TableBuilder::from_array(&[1000, 3], &values)
            .build(group)
            .unwrap()
            .save(&folder)
            .unwrap()
    });
    let (shard, manifest) = (
        names(folder.path()).remove(1),
        folder.path().join("wholemem.json"),
    );
    let replace = |bytes: &[u8], old, new| {
        Some(
            String::from_utf8_lossy(bytes)
                .replace(old, new)
                .into_bytes(),
        )
    };
    type Damage<'a> = &'a dyn Fn(&[u8]) -> Option<Vec<u8>>;
    let cases: [(&Path, Damage, ErrorKind, &str); 7] = [
        (
            &shard,
            &|bytes| Some([&bytes[..5000], &[!bytes[5000]], &bytes[5001..]].concat()),
            Io,
            "checksum",
        ),
        (
            &shard,
            &|bytes| Some(bytes[..bytes.len() - 1].into()),
            Io,
            "too short",
        ),
        (&shard, &|bytes| Some(bytes[..20].into()), Io, "header"),
        (&shard, &|_| None, Io, "No such file"),
        (&manifest, &|bytes| Some(bytes[..90].into()), Io, "damaged"),
        (
            &manifest,
            &|bytes| replace(bytes, "f32", "i32"),
            Io,
            "damaged",
        ),
        (
            &manifest,
            &|bytes| replace(bytes, "\"version\":1", "\"version\":2"),
            Unsupported,
            "version 2",
        ),
    ];
    for (path, damage, kind, cause) in cases {
        let whole = fs::read(path).unwrap();
        damage(&whole)
            .map_or_else(|| fs::remove_file(path), |bytes| fs::write(path, bytes))
            .unwrap();
        on_ranks(device, "011", |group| {
            let (table, words) = (
                TableBuilder::new(&[1000, 3], DType::F32)
                    .build(group)
                    .unwrap(),
                [path.to_str().unwrap(), cause],
            );
            fails(
                TableBuilder::from_checkpoint(folder.path(), None).build(group),
                kind,
                &words,
            );
            fails(
                Checkpoint::default()
                    .table(Checkpoint::SINGLE, &table)
                    .load(&folder),
                kind,
                &words,
            );
            assert!(read_all::<f32>(&table).iter().all(|&x| x == 0.0));
        });
        fs::write(path, whole).unwrap();
    }
}

fn a_failed_save_leaves_the_old_checkpoint(device: Device) {
    on_ranks(device, "011", |group| {
        in_folder(group, |folder| {
            let strangers = [
                folder.join("notes.txt"),
                folder.join("wholemem-0123456789abcdef-0-0.safetensors"),
            ];
            strangers
                .iter()
                .for_each(|path| fs::write(path, "mine").unwrap());
            let [old, new] = [1f32, 2.0].map(|x| {
                TableBuilder::from_array(&[9], &[x; 9])
                    .build(group)
                    .unwrap()
            });
            let saved = || {
                read_all::<f32>(
                    &TableBuilder::from_checkpoint(&folder, None)
                        .build(group)
                        .unwrap(),
                )
            };
            old.save(&folder).unwrap();
            fails(
                new.save(if group.rank() == 1 {
                    &strangers[0]
                } else {
                    &folder
                }),
                Io,
                &["notes.txt"],
            );
            assert_eq!(saved(), [1.0; 9]);
            new.save(&folder).unwrap();
            assert_eq!((saved(), names(&folder).len()), (vec![2.0; 9], 2 + 1 + 3));
            assert!(strangers.iter().all(|path| path.exists()));
        })
    });
}

/// Every later release must read these files, which stay as they are.
fn version_1_still_loads(device: Device) {
    let folder = std::env::current_dir().unwrap().join("tests/checkpoint-v1");
    on_ranks(device, "011", |group| {
        let weights = TableBuilder::new(&[5, 2], DType::F32).build(group).unwrap();
        let optimizer = Optimizer::new(&weights, Method::Adagrad).unwrap();
        assert_eq!(
            Checkpoint::default()
                .optimizer("weights", &optimizer)
                .load(&folder)
                .unwrap(),
            "version 1"
        );
        assert_eq!(
            read_all::<f32>(&weights),
            [0.0, 1.0, 2.0, 3.0, 4.0, 5.0, 5.5, 7.5, 8.0, 9.0]
        );
        assert_eq!(
            read_all::<f32>(optimizer.states().next().unwrap().1)[5..9],
            [0.0, 16.0, 4.0, 0.0]
        );
        assert_eq!(
            read_all::<i64>(
                &TableBuilder::from_checkpoint(&folder, Some("labels"))
                    .build(group)
                    .unwrap()
            ),
            [7, -8, 1 << 60]
        );
    });
}

/// Saves ever greater values, and prints each once it is saved.
pub fn save_for_ever(folder: &Path) {
    on_ranks(Device::Cpu, "01", |group| {
        let table = TableBuilder::from_checkpoint(folder, None)
            .build(group)
            .unwrap();
        for value in table.gather::<i64>(&[0]).unwrap()[0] + 1.. {
            table.fill_normal(0, value as f32, 0.0).unwrap();
            table.save(folder).unwrap();
            if group.rank() == 0 {
                println!("{value}");
            }
        }
    });
}

fn a_hundred_killed_saves_each_leave_a_whole_checkpoint(device: Device) {
    let (folder, group, mut random) = (
        tempfile::tempdir().unwrap(),
        Group::builder().device(device).solo().unwrap(),
        fastrand::Rng::with_seed(5),
    );
    let (table, mut interrupted) = (
        TableBuilder::new(&[100_000], DType::F32)
            .build(&group)
            .unwrap(),
        0,
    );
    table.save(&folder).unwrap();
    for _ in 0..100 {
        let mut saver = std::process::Command::new(std::env::current_exe().unwrap());
        let mut saver = saver
            .arg("saver")
            .arg(folder.path())
            .stdout(std::process::Stdio::piped())
            .spawn()
            .unwrap();
        let mut saved = std::io::BufReader::new(saver.stdout.take().unwrap())
            .lines()
            .map(|line| line.unwrap().parse::<f32>().unwrap());
        let first = saved.next().unwrap();
        std::thread::sleep(Duration::from_micros(random.u64(..20_000)));
        saver.kill().and_then(|()| saver.wait()).unwrap();
        let (last, values) = (
            saved.last().unwrap_or(first),
            read_all::<f32>(
                &TableBuilder::from_checkpoint(folder.path(), None)
                    .build(&group)
                    .unwrap(),
            ),
        );
        assert!(values.iter().all(|&x| x == values[0]) && [last, last + 1.0].contains(&values[0]));
        interrupted += (names(folder.path()).len() > 3) as u32;
    }
    table.save(&folder).unwrap();
    assert!(
        interrupted > 10 && names(folder.path()).len() == 2,
        "{interrupted} were cut short, leaving {:?}",
        names(folder.path())
    );
}
