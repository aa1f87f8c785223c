//! Tests of files that this crate writes. The Python tests read those of numpy, pyarrow and
//! safetensors.

use crate::support::*;
use fastrand::Rng;
use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, Once};
use std::time::SystemTime;
use wholemem_core::ErrorKind::*;
use wholemem_core::{Device, *};

pub const ON_EACH_RANK: crate::OnEachRank = crate::cases![
    exports_load_again_and_are_served_in_place,
    files_that_are_refused_change_nothing
];
pub const WHOLE: crate::Whole = crate::cases![
    a_file_that_shrinks_while_open_is_an_error,
    no_damaged_header_panics
];

fn exports_load_again_and_are_served_in_place(group: &Group) {
    let values = ramp(2000 * 3);
    in_folder(group, |folder| {
        let table = TableBuilder::from_array(&[2000, 3], &values)
            .partition(Partition::RoundRobin(9))
            .build(group)
            .unwrap();
        table.export_npy(folder.join("a table.npy")).unwrap();
        table.export_parts(folder.join("x")).unwrap();

        let npy = Files::new([folder.join("a table.npy")]);
        let parts = Files::new([folder.join("x_part_*")]);
        let described_parts = parts.clone().row_shape(&[3]).raw_dtype(DType::F32);
        for files in [npy, described_parts] {
            let from_files = || TableBuilder::from_files(files.clone());
            for loaded in tables(group, || from_files().dtype(DType::I32)) {
                assert_eq!(read_all::<f32>(&loaded), values);
            }

            let with_learning_cache = from_files()
                .layout(Layout::Auto)
                .dtype(DType::F32)
                .cache(Cache::ratio(0.2));
            check_served_in_place(group, with_learning_cache, &values);

            let with_hotness_and_cast = from_files()
                .layout(Layout::Distributed)
                .dtype(DType::F64)
                .cache(Cache::ratio(0.2).hotness(ramp(2000)));
            check_served_in_place(group, with_hotness_and_cast, &values);
        }

        let wrong_width = TableBuilder::from_files(parts.row_shape(&[7])).dtype(DType::F32);
        fails(wrong_width.build(group), Io, &["x_part_0", "whole rows"]);
    });
}

/// `builder` describes a cached table of 2000 rows of 3 columns, which hold `values`.
fn check_served_in_place(group: &Group, builder: TableBuilder, values: &[f32]) {
    let table = builder
        .location(Location::File)
        .partition(Partition::RoundRobin(5))
        .build(group)
        .unwrap();
    let ids = zipf(group.rank() as u64, 2000, 3000);
    for _ in 0..3 {
        assert!(table.gather::<f32>(&ids).unwrap() == rows_of(values, &ids, 3));
    }
    assert!(table.stats().unwrap().cache_hits > 0);
    fails(table.scatter(&[0], &[0f32; 3]), Unsupported, &["files"]);

    let copy = TableBuilder::from_table(&table).build(group).unwrap();
    assert_eq!(read_all::<f32>(&copy), values);
}

fn files_that_are_refused_change_nothing(group: &Group) {
    in_folder(group, |folder| {
        let good_csv = folder.join("good.csv");
        let bad_csv = folder.join("bad.csv");
        let bad_npy = folder.join("bad.npy");
        if group.rank() == 0 {
            fs::write(&good_csv, "id;label\r\n1;7.0\r\n2;1e3\r\n3;-4\r\n").unwrap();
            fs::write(&bad_csv, "5\n6\nseven\n").unwrap();
        }
        let floats = TableBuilder::from_array(&[3], &[5.0, 6.0, f32::NAN])
            .build(group)
            .unwrap();
        floats.export_npy(&bad_npy).unwrap();

        let labels = Files::new([good_csv]).select(["label"]).row_shape(&[]);
        let builder = || TableBuilder::from_files(labels.clone()).dtype(DType::I64);
        for table in tables(group, builder) {
            let load = |path: &Path| table.load_files(&Files::new([path]));
            fails(load(&bad_csv), InvalidInput, &["line 3", "seven"]);
            fails(load(&bad_npy), InvalidInput, &["row 2", "NaN"]);
            assert_eq!(table.shape(), [3]);
            assert_eq!(read_all::<i64>(&table), [7, 1000, -4]);
        }
    });
}

fn a_file_that_shrinks_while_open_is_an_error(device: Device) {
    for nodes in TOPOLOGIES {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("rows.npy");
        let named_on_rank = on_ranks(device, nodes, |group| gather_from_shrunk_file(group, &path));
        assert!(named_on_rank.contains(&true));
    }
}

/// Returns whether this rank's error names the file.
fn gather_from_shrunk_file(group: &Group, path: &Path) -> bool {
    let zeros = TableBuilder::new(&[5000], DType::F32).build(group).unwrap();
    zeros.export_npy(path).unwrap();
    let table = TableBuilder::from_files(Files::new([path]))
        .location(Location::File)
        .build(group)
        .unwrap();
    let file = File::options().write(true).open(path).unwrap();
    file.set_len(1000).unwrap();

    let error = table.gather::<f32>(&[4999]).unwrap_err();
    // Between nodes, the read fails in the middle of an exchange, which ends the group.
    if table.layout().is_one_sided() {
        // Even the rows that are left are refused, since they may belong to another array.
        fails(table.gather::<f32>(&[3]), Io, &["since it was opened"]);
        group.barrier().unwrap();
    }
    let message = error.to_string();
    let names_file = message.contains("rows.npy: the file is too short");
    let lost_peer = error.kind() == PeerLost && group.nodes().len() > 1;
    assert!(names_file || lost_peer, "{message}");
    names_file
}

fn no_damaged_header_panics(device: Device) {
    record_own_panics();
    let group = Group::builder().device(device).solo().unwrap();
    let table = TableBuilder::from_array(&[4, 3], &ramp(12))
        .build(&group)
        .unwrap();
    let rounds = if group.gpu().is_some() { 50 } else { 1000 };
    let mut random = Rng::with_seed(2);

    let folder = tempfile::tempdir().unwrap();
    for path in write_each_format(&table, folder.path()) {
        let mut refused = 0;
        with_random_damage(&path, rounds, &mut random, || {
            let files = Files::new([&path]);
            if TableBuilder::from_files(files).build(&group).is_err() {
                refused += 1;
            }
        });
        assert!(refused > 10, "{path:?} was refused only {refused} times");
    }

    let checkpoint = tempfile::tempdir().unwrap();
    table.save(&checkpoint).unwrap();
    for path in sorted_paths(checkpoint.path()) {
        with_random_damage(&path, rounds, &mut random, || {
            let builder = TableBuilder::from_checkpoint(checkpoint.path(), None);
            if let Ok(loaded) = builder.build(&group) {
                assert_eq!(read_all::<f32>(&loaded), ramp(12));
            }
        });
    }

    let panics = OWN_PANICS.lock().unwrap().clone();
    assert!(panics.is_empty(), "our code panicked at {panics:?}");
}

/// The places in the crate's `io` module at which any thread of this process has panicked.
static OWN_PANICS: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());

/// Most panics of ours fail a test by themselves. But the crate turns a panic inside a parsing
/// library into an error, and those libraries call back into our readers. Only a hook sees that.
fn record_own_panics() {
    static INSTALL: Once = Once::new();
    INSTALL.call_once(|| {
        let previous_hook = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |info| {
            if let Some(location) = info.location()
                && location.file().contains("wholemem-core/src/io/")
            {
                OWN_PANICS.lock().unwrap().insert(location.to_string());
            }
            previous_hook(info);
        }));
    });
}

pub fn sorted_paths(folder: &Path) -> Vec<PathBuf> {
    let mut paths = Vec::new();
    for entry in fs::read_dir(folder).unwrap() {
        paths.push(entry.unwrap().path());
    }
    paths.sort();
    paths
}

/// Fills the empty `folder` with small files. A checkpoint's shards cover safetensors.
fn write_each_format(table: &Table, folder: &Path) -> Vec<PathBuf> {
    let npy = folder.join("a.npy");
    table.export_npy(&npy).unwrap();
    write_npz(&folder.join("a.npz"), &fs::read(&npy).unwrap());
    fs::write(folder.join("a.csv"), "a,b,c\n0,1,2.5\n3,\"4\",5\n").unwrap();
    #[cfg(feature = "parquet")]
    write_parquet(&folder.join("a.parquet"));

    let paths = sorted_paths(folder);
    for path in &paths {
        Files::new([path]).describe().unwrap();
    }
    paths
}

fn write_npz(path: &Path, npy: &[u8]) {
    let options =
        zip::write::SimpleFileOptions::default().compression_method(zip::CompressionMethod::STORE);
    let mut archive = zip::ZipWriter::new(File::create(path).unwrap());
    archive.start_file("a.npy", options).unwrap();
    archive.write_all(npy).unwrap();
    archive.finish().unwrap();
}

/// Writes two rows, each a list of three floats.
#[cfg(feature = "parquet")]
fn write_parquet(path: &Path) {
    use parquet::data_type::FloatType;
    use parquet::file::writer::SerializedFileWriter;
    use parquet::schema::parser::parse_message_type;

    let schema = parse_message_type("message rows { repeated float x; }").unwrap();
    let file = File::create(path).unwrap();
    let mut writer = SerializedFileWriter::new(file, schema.into(), Default::default()).unwrap();
    let mut row_group = writer.next_row_group().unwrap();
    let mut column = row_group.next_column().unwrap().unwrap();
    let definition_levels = [1; 6];
    let repetition_levels = [0, 1, 1, 0, 1, 1];
    column
        .typed::<FloatType>()
        .write_batch(&ramp(6), Some(&definition_levels), Some(&repetition_levels))
        .unwrap();
    column.close().unwrap();
    row_group.close().unwrap();
    writer.close().unwrap();
}

/// Calls `load` `rounds` times, each time with new damage to the file. Then restores the file.
fn with_random_damage(path: &Path, rounds: usize, random: &mut Rng, mut load: impl FnMut()) {
    let intact = fs::read(path).unwrap();
    for _ in 0..rounds {
        let mut file = File::create(path).unwrap();
        file.write_all(&damaged(&intact, random)).unwrap();
        // Opening a file that has only just been written would wait for the clock to tick.
        file.set_modified(SystemTime::UNIX_EPOCH).unwrap();
        load();
    }
    fs::write(path, intact).unwrap();
}

/// A copy of `intact` with one change, among its first bytes.
fn damaged(intact: &[u8], random: &mut Rng) -> Vec<u8> {
    const JUNK: [&[u8]; 7] = [
        b"",
        b"18446744073709551615",
        b"99999999999",
        b"-1",
        b",",
        b"0",
        &[0xff; 8],
    ];
    let mut bytes = intact.to_vec();
    let start = random.usize(..bytes.len().min(400));
    if random.bool() {
        // This keeps the offsets in a binary format right, so that the parser gets further.
        bytes[start] = random.u8(..);
    } else {
        let end = bytes.len().min(start + random.usize(..3));
        let junk = JUNK[random.usize(..JUNK.len())];
        bytes.splice(start..end, junk.iter().copied());
    }
    bytes
}
