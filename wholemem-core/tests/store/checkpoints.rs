//! Checkpoints across rank counts, and under damage and crashes.

use crate::files::sorted_paths;
use crate::optimizers::batch;
use crate::support::*;
use std::fs;
use std::io::{BufRead, BufReader};
use std::ops::Range;
use std::path::Path;
use std::process::{Command, Stdio};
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

/// The values of the only table that is saved in `folder`.
fn saved_values(group: &Group, folder: &Path) -> Vec<f32> {
    let builder = TableBuilder::from_checkpoint(folder, None);
    read_all(&builder.build(group).unwrap())
}

fn a_checkpoint_loads_on_any_ranks_and_placement(device: Device) {
    save_and_load_elsewhere(device, "0011", 900, Partition::RoundRobin(7));
    // Each shard has several blocks.
    save_and_load_elsewhere(device, "01", 1_500_000, Partition::Even);
    // One shard is empty.
    save_and_load_elsewhere(device, "000", 2, Partition::Even);
}

fn save_and_load_elsewhere(device: Device, nodes: &str, rows: usize, partition: Partition) {
    let folder = tempfile::tempdir().unwrap();
    let values = ramp(3 * rows);
    on_ranks(device, nodes, |group| {
        let table = TableBuilder::from_array(&[rows as u64, 3], &values)
            .partition(partition.clone())
            .build(group)
            .unwrap();
        table.save(&folder).unwrap();
    });

    let placement_count = if rows > 1000 { 2 } else { 4 };
    let load_on = |nodes: &str, partition: Partition| {
        on_ranks(device, nodes, |group| {
            for (layout, location) in placements(group).into_iter().rev().take(placement_count) {
                let table = TableBuilder::from_checkpoint(folder.path(), None)
                    .layout(layout)
                    .location(location)
                    .partition(partition.clone())
                    .build(group)
                    .unwrap();
                assert_eq!(table.shape(), [rows as u64, 3]);
                assert!(has_own_rows_of(&table, &values), "{table:?} on {nodes}");
            }
        });
    };
    load_on("0", Partition::Even);
    load_on("000", Partition::Even);
    load_on("010", Partition::RoundRobin(50));
    load_on(nodes, partition);
}

/// Whether this rank's shard holds its rows of `values`.
fn has_own_rows_of(table: &Table, values: &[f32]) -> bool {
    let ids: Vec<i64> = table.local_ids().flatten().map(|id| id as i64).collect();
    let mut shard = vec![0f32; table.local_rows() * table.dim()];
    table.read_local(0, &mut shard).unwrap();
    shard == rows_of(values, &ids, table.dim())
}

fn a_resumed_run_equals_an_unbroken_one(device: Device) {
    let as_users = |optimizer: &Optimizer| Checkpoint::default().optimizer("users", optimizer);
    on_ranks(device, "011", |group| {
        in_folder(group, |folder| {
            let unbroken = new_adam(group);
            let at_save = train(&unbroken, 0..3);
            as_users(&unbroken).note("epoch 3").save(&folder).unwrap();

            // The load must replace what this step leaves behind.
            let resumed = new_adam(group);
            train(&resumed, 7..8);
            let note = as_users(&resumed).load(&folder).unwrap();
            assert_eq!(note, "epoch 3");
            assert_eq!(read_all::<f32>(resumed.table()), at_save);
            assert_eq!(train(&resumed, 3..5), train(&unbroken, 3..5));
            assert_eq!(saved_values(group, &folder), at_save);

            let adagrad = Optimizer::new(resumed.table(), Method::Adagrad).unwrap();
            let wrong_method = as_users(&adagrad).load(&folder);
            fails(wrong_method, InvalidInput, &["adam", "adagrad"]);
        })
    });
}

fn new_adam(group: &Group) -> Optimizer {
    let table = TableBuilder::new(&[200, 4], DType::BF16)
        .cache(Cache::ratio(0.5))
        .build(group)
        .unwrap();
    Optimizer::new(&table, Method::Adam).unwrap()
}

/// Runs the given steps, and returns the table's values.
fn train(optimizer: &Optimizer, steps: Range<u64>) -> Vec<f32> {
    let rank = optimizer.table().group().rank() as u64;
    for step in steps {
        let (ids, gradients) = batch(10 * step + rank, 200, 99, 4);
        optimizer.step(&ids, &gradients, &Step::new(0.01)).unwrap();
    }
    read_all(optimizer.table())
}

enum Damage {
    FlipByte(usize),
    DropLastByte,
    Truncate(usize),
    Delete,
    Replace {
        old: &'static str,
        new: &'static str,
    },
}

impl Damage {
    fn apply(self, path: &Path) {
        let mut bytes = fs::read(path).unwrap();
        match self {
            Self::FlipByte(index) => bytes[index] = !bytes[index],
            Self::DropLastByte => bytes.truncate(bytes.len() - 1),
            Self::Truncate(len) => bytes.truncate(len),
            Self::Delete => return fs::remove_file(path).unwrap(),
            Self::Replace { old, new } => {
                let text = String::from_utf8(bytes).unwrap();
                bytes = text.replace(old, new).into_bytes();
            }
        }
        fs::write(path, bytes).unwrap();
    }
}

fn damage_is_named_and_changes_nothing(device: Device) {
    let folder = tempfile::tempdir().unwrap();
    let values = ramp(3000);
    on_ranks(device, "00", |group| {
        let builder = TableBuilder::from_array(&[1000, 3], &values);
        builder.build(group).unwrap().save(&folder).unwrap();
    });

    let check = |path: &Path, damage: Damage, kind: ErrorKind, cause: &str| {
        let intact = fs::read(path).unwrap();
        damage.apply(path);
        on_ranks(device, "011", |group| {
            check_refused(group, folder.path(), kind, &[path.to_str().unwrap(), cause]);
        });
        fs::write(path, intact).unwrap();
    };

    let shard = sorted_paths(folder.path()).remove(1);
    check(&shard, Damage::FlipByte(5000), Io, "checksum");
    check(&shard, Damage::DropLastByte, Io, "too short");
    check(&shard, Damage::Truncate(20), Io, "header");
    check(&shard, Damage::Delete, Io, "No such file");

    let manifest = folder.path().join("wholemem.json");
    let other_dtype = Damage::Replace {
        old: "f32",
        new: "i32",
    };
    let later_version = Damage::Replace {
        old: "\"version\":1",
        new: "\"version\":3",
    };
    check(&manifest, Damage::Truncate(90), Io, "damaged");
    check(&manifest, other_dtype, Io, "damaged");
    check(&manifest, later_version, Unsupported, "version 3");
}

/// Checks that the checkpoint loads neither into a new table nor into an existing one.
fn check_refused(group: &Group, folder: &Path, kind: ErrorKind, words: &[&str]) {
    let into_new = TableBuilder::from_checkpoint(folder, None).build(group);
    fails(into_new, kind, words);

    let zeros = TableBuilder::new(&[1000, 3], DType::F32)
        .build(group)
        .unwrap();
    let checkpoint = Checkpoint::default().table(Checkpoint::SINGLE, &zeros);
    fails(checkpoint.load(folder), kind, words);
    assert!(read_all::<f32>(&zeros).iter().all(|&value| value == 0.0));
}

fn a_failed_save_leaves_the_old_checkpoint(device: Device) {
    on_ranks(device, "011", |group| {
        in_folder(group, |folder| {
            let notes = folder.join("notes.txt");
            let named_like_a_shard = folder.join("wholemem-0123456789abcdef-0-0.safetensors");
            fs::write(&notes, "mine").unwrap();
            fs::write(&named_like_a_shard, "mine").unwrap();

            let filled_with = |value: f32| {
                TableBuilder::from_array(&[9], &[value; 9])
                    .build(group)
                    .unwrap()
            };
            let old = filled_with(1.0);
            let new = filled_with(2.0);
            old.save(&folder).unwrap();

            // Rank 1 is given a file in place of the folder.
            let target = if group.rank() == 1 { &notes } else { &folder };
            fails(new.save(target), Io, &["notes.txt"]);
            assert_eq!(saved_values(group, &folder), [1.0; 9]);

            new.save(&folder).unwrap();
            assert_eq!(saved_values(group, &folder), [2.0; 9]);
            // What is left are the user's two files, the manifest and three shards.
            assert_eq!(sorted_paths(&folder).len(), 6);
            assert!(notes.exists());
            assert!(named_like_a_shard.exists());
        })
    });
}

/// Every later release must read these files, so they are never changed.
fn version_1_still_loads(device: Device) {
    let folder = std::env::current_dir().unwrap().join("tests/checkpoint-v1");
    on_ranks(device, "011", |group| {
        let weights = TableBuilder::new(&[5, 2], DType::F32).build(group).unwrap();
        let optimizer = Optimizer::new(&weights, Method::Adagrad).unwrap();
        let checkpoint = Checkpoint::default().optimizer("weights", &optimizer);
        assert_eq!(checkpoint.load(&folder).unwrap(), "version 1");
        assert_eq!(
            read_all::<f32>(&weights),
            [0.0, 1.0, 2.0, 3.0, 4.0, 5.0, 5.5, 7.5, 8.0, 9.0]
        );
        let (_, state) = optimizer.states().next().unwrap();
        assert_eq!(read_all::<f32>(state)[5..9], [0.0, 16.0, 4.0, 0.0]);

        let labels = TableBuilder::from_checkpoint(&folder, Some("labels"))
            .build(group)
            .unwrap();
        assert_eq!(read_all::<i64>(&labels), [7, -8, 1 << 60]);
    });
}

/// Fills the saved table with ever greater values, saves it each time, and then prints the value.
pub fn save_for_ever(folder: &Path) {
    on_ranks(Device::Cpu, "01", |group| {
        let table = TableBuilder::from_checkpoint(folder, None)
            .build(group)
            .unwrap();
        let saved_value = table.gather::<i64>(&[0]).unwrap()[0];
        for value in saved_value + 1.. {
            table.fill_normal(0, value as f32, 0.0).unwrap();
            table.save(folder).unwrap();
            if group.rank() == 0 {
                println!("{value}");
            }
        }
    });
}

/// Runs [`save_for_ever`] in a process, and kills it `delay` after its first save. Returns the last
/// value that it printed.
fn kill_a_saver(folder: &Path, delay: Duration) -> f32 {
    let mut saver = Command::new(std::env::current_exe().unwrap())
        .arg("saver")
        .arg(folder)
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let mut lines = BufReader::new(saver.stdout.take().unwrap()).lines();
    let first_line = lines.next().unwrap();
    std::thread::sleep(delay);
    saver.kill().unwrap();
    saver.wait().unwrap();
    let last_line = lines.last().unwrap_or(first_line);
    last_line.unwrap().parse().unwrap()
}

fn a_hundred_killed_saves_each_leave_a_whole_checkpoint(device: Device) {
    let folder = tempfile::tempdir().unwrap();
    let group = Group::builder().device(device).solo().unwrap();
    let table = TableBuilder::new(&[100_000], DType::F32)
        .build(&group)
        .unwrap();
    table.save(&folder).unwrap();

    let mut random = fastrand::Rng::with_seed(5);
    let mut interrupted = 0;
    for _ in 0..100 {
        let delay = Duration::from_micros(random.u64(..20_000));
        let last_printed = kill_a_saver(folder.path(), delay);
        let values = saved_values(&group, folder.path());
        assert!(values.iter().all(|&value| value == values[0]));
        // The saver may have been killed between a save and its print.
        assert!(values[0] == last_printed || values[0] == last_printed + 1.0);
        // A finished save leaves only the manifest and two shards.
        if sorted_paths(folder.path()).len() > 3 {
            interrupted += 1;
        }
    }
    assert!(interrupted > 10, "only {interrupted} saves were cut short");

    table.save(&folder).unwrap();
    let left = sorted_paths(folder.path());
    assert_eq!(left.len(), 2, "the last save left {left:?}");
}
