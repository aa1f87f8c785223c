//! Files, with this crate as their writer. The Python tests read those of numpy, pyarrow and safetensors.

use crate::support::*;
use std::fs;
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
    let (values, ids) = (ramp(2000 * 3), zipf(group.rank() as u64, 2000, 3000));
    in_folder(group, |folder| {
        let table = TableBuilder::from_array(&[2000, 3], &values)
            .partition(Partition::RoundRobin(9))
            .build(group)
            .unwrap();
        table
            .export_npy(folder.join("a table.npy"))
            .and_then(|()| table.export_parts(folder.join("x")))
            .unwrap();
        for files in [
            Files::new([folder.join("a table.npy")]),
            Files::new([folder.join("x_part_*")])
                .row_shape(&[3])
                .raw_dtype(DType::F32),
        ] {
            for loaded in tables(group, || {
                TableBuilder::from_files(files.clone()).dtype(DType::I32)
            }) {
                assert_eq!(read_all::<f32>(&loaded), values);
            }
            for (layout, dtype, cache) in [
                (Layout::Auto, DType::F32, Cache::ratio(0.2)),
                (
                    Layout::Distributed,
                    DType::F64,
                    Cache::ratio(0.2).hotness(ramp(2000)),
                ),
            ] {
                let builder = TableBuilder::from_files(files.clone())
                    .location(Location::File)
                    .partition(Partition::RoundRobin(5));
                let opened = builder
                    .layout(layout)
                    .dtype(dtype)
                    .cache(cache)
                    .build(group)
                    .unwrap();
                (0..3).for_each(|_| {
                    assert!(opened.gather::<f32>(&ids).unwrap() == rows_of(&values, &ids, 3))
                });
                assert!(opened.stats().unwrap().cache_hits > 0);
                fails(opened.scatter(&[0], &[0f32; 3]), Unsupported, &["files"]);
                assert_eq!(
                    read_all::<f32>(&TableBuilder::from_table(&opened).build(group).unwrap()),
                    values
                );
            }
        }
        fails(
            TableBuilder::from_files(Files::new([folder.join("x_part_*")]).row_shape(&[7]))
                .dtype(DType::F32)
                .build(group),
            Io,
            &["x_part_0", "whole rows"],
        );
    });
}

fn files_that_are_refused_change_nothing(group: &Group) {
    in_folder(group, |folder| {
        if group.rank() == 0 {
            fs::write(
                folder.join("good.csv"),
                "id;label\r\n1;7.0\r\n2;1e3\r\n3;-4\r\n",
            )
            .unwrap();
            fs::write(folder.join("bad.csv"), "5\n6\nseven\n").unwrap();
        }
        let floats = TableBuilder::from_array(&[3], &[5.0, 6.0, f32::NAN])
            .build(group)
            .unwrap();
        floats.export_npy(folder.join("bad.npy")).unwrap();
        let good = Files::new([folder.join("good.csv")])
            .select(["label"])
            .row_shape(&[]);
        for table in tables(group, || {
            TableBuilder::from_files(good.clone()).dtype(DType::I64)
        }) {
            fails(
                table.load_files(&Files::new([folder.join("bad.csv")])),
                InvalidInput,
                &["line 3", "seven"],
            );
            fails(
                table.load_files(&Files::new([folder.join("bad.npy")])),
                InvalidInput,
                &["row 2", "NaN"],
            );
            assert_eq!(
                (table.shape(), read_all::<i64>(&table)),
                (&[3][..], vec![7, 1000, -4])
            );
        }
    });
}

fn a_file_that_shrinks_while_open_is_an_error(device: Device) {
    for nodes in TOPOLOGIES {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("rows.npy");
        let told = on_ranks(device, nodes, |group| {
            TableBuilder::new(&[5000], DType::F32)
                .build(group)
                .unwrap()
                .export_npy(&path)
                .unwrap();
            let opened = TableBuilder::from_files(Files::new([&path]))
                .location(Location::File)
                .build(group)
                .unwrap();
            fs::OpenOptions::new()
                .write(true)
                .open(&path)
                .unwrap()
                .set_len(1000)
                .unwrap();
            let error = opened.gather::<f32>(&[4999]).unwrap_err();
            let named = error
                .to_string()
                .contains("rows.npy: the file is too short");
            // Between nodes, the read fails in the middle of an exchange, which ends the group.
            if opened.layout().is_one_sided() {
                // What is left of it may be the start of another array.
                fails(opened.gather::<f32>(&[3]), Io, &["since it was opened"]);
                group.barrier().unwrap();
            }
            assert!(
                named || (error.kind() == ErrorKind::PeerLost && group.nodes().len() > 1),
                "{error}"
            );
            named
        });
        assert!(told.contains(&true));
    }
}

fn no_damaged_header_panics(device: Device) {
    let (folder, group, mut random) = (
        tempfile::tempdir().unwrap(),
        Group::builder().device(device).solo().unwrap(),
        fastrand::Rng::with_seed(2),
    );
    let table = TableBuilder::from_array(&[4, 3], &ramp(12))
        .build(&group)
        .unwrap();
    table
        .export_npy(folder.path().join("a.npy"))
        .and_then(|()| table.save(&folder))
        .unwrap();
    let paths: Vec<_> = fs::read_dir(&folder)
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .collect();
    let mut refused = 0;
    for path in paths
        .iter()
        .cycle()
        .take(if group.gpu().is_some() { 150 } else { 3000 })
    {
        let whole = fs::read(path).unwrap();
        let (mut bytes, at) = (whole.clone(), random.usize(..whole.len().min(400)));
        let junk = [
            &b""[..],
            b"18446744073709551615",
            b"99999999999",
            b"-1",
            b",",
            b"0",
            &[random.u8(..)],
            &[0xff; 8],
        ][random.usize(..8)]
        .to_vec();
        bytes.splice(at..(at + random.usize(..3)).min(whole.len()), junk);
        fs::write(path, bytes).unwrap();
        if path.ends_with("a.npy") {
            refused += TableBuilder::from_files(Files::new([path]))
                .build(&group)
                .is_err() as u32;
        } else if let Ok(loaded) = TableBuilder::from_checkpoint(folder.path(), None).build(&group)
        {
            assert_eq!(read_all::<f32>(&loaded), ramp(12));
        }
        fs::write(path, whole).unwrap();
    }
    assert!(refused > 10);
}
