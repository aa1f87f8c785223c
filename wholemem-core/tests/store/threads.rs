//! Several threads on one rank.

use crate::support::*;
use std::sync::mpsc;
use wholemem_core::*;

pub const ON_EACH_RANK: crate::OnEachRank = crate::cases![
    readers_see_whole_writes,
    a_prefetch_gives_the_rows_as_of_its_call
];
pub const WHOLE: crate::Whole = crate::cases![
    collective_calls_that_race_are_refused,
    synchronize_reports_a_table_that_stays_locked
];

fn readers_see_whole_writes(group: &Group) {
    let (lanes, all) = (
        [(); 2].map(|()| group.duplicate().unwrap()),
        (0..300).collect::<Vec<i64>>(),
    );
    for table in tables(group, || {
        TableBuilder::new(&[300, 2], DType::I32).cache(Cache::ratio(0.3))
    }) {
        std::thread::scope(|scope| {
            for lane in &lanes {
                let (table, all) = (table.on(lane).unwrap(), &all);
                scope.spawn(move || {
                    let seen = (0..10)
                        .map(|_| table.gather::<i32>(all).unwrap())
                        .inspect(|rows| assert_eq!(rows, &[rows[0]; 600], "{table:?}"));
                    assert!(seen.map(|rows| rows[0]).is_sorted());
                });
            }
            for round in 1..6 {
                table.scatter(&all, &[round; 600]).unwrap();
                assert_eq!(table.gather::<i32>(&all).unwrap(), [round; 600]);
            }
        });
    }
}

fn a_prefetch_gives_the_rows_as_of_its_call(group: &Group) {
    let (values, ids) = (ramp(5000 * 8), zipf(group.rank() as u64, 5000, 9000));
    for table in tables(group, || TableBuilder::from_array(&[5000, 8], &values)) {
        let start = || {
            table
                .prefetch_with(
                    ids.clone(),
                    DeviceBuffer::<f32>::zeros(group, 8 * ids.len()).unwrap(),
                    &Options::default(),
                )
                .unwrap()
        };
        let (first, dropped) = (start(), start());
        table.scatter(&ids, &vec![-1f32; 8 * ids.len()]).unwrap();
        let second = start();
        drop(dropped);
        assert!(
            second
                .wait()
                .unwrap()
                .to_vec()
                .unwrap()
                .iter()
                .all(|&x| x == -1.0)
        );
        assert!(
            first.wait().unwrap().to_vec().unwrap() == rows_of(&values, &ids, 8),
            "{table:?}"
        );
    }
}

fn collective_calls_that_race_are_refused(device: Device) {
    let group = Group::builder().device(device).solo().unwrap();
    let [collective, one_sided] = [Layout::Hierarchy, Layout::Chunked].map(|layout| {
        TableBuilder::new(&[3], DType::F32)
            .layout(layout)
            .build(&group)
            .unwrap()
    });
    let ((inside, arrived), (release, released)) = (mpsc::channel(), mpsc::channel::<()>());
    std::thread::scope(|scope| {
        scope.spawn(|| {
            at_each_stage(move |_| _ = (inside.send(()), released.recv()));
            group.barrier().unwrap();
        });
        arrived.recv().unwrap();
        fails(
            collective.gather::<f32>(&[0]),
            ErrorKind::Busy,
            &["duplicate"],
        );
        assert_eq!(one_sided.gather::<f32>(&[0]).unwrap(), [0.0]);
        drop(release);
    });
    assert_eq!(collective.gather::<f32>(&[0]).unwrap(), [0.0]);
}

fn synchronize_reports_a_table_that_stays_locked(device: Device) {
    let group = Group::builder()
        .device(device)
        .timeout(std::time::Duration::from_secs(2))
        .solo()
        .unwrap();
    let table = &TableBuilder::new(&[4], DType::F32)
        .location(Location::Host)
        .build(&group)
        .unwrap();
    let (holding, is_held) = mpsc::channel();
    let (release, is_released) = mpsc::channel::<()>();
    std::thread::scope(|scope| {
        scope.spawn(move || {
            at_each_stage(move |_| {
                _ = holding.send(());
                _ = is_released.recv();
            });
            table.scatter(&[1], &[1f32]).unwrap();
        });
        is_held.recv().unwrap();
        let outcome = table.synchronize();
        drop(release);
        fails(outcome, ErrorKind::Timeout, &["another thread"]);
    });
    table.close().and_then(|()| table.synchronize()).unwrap();
}
