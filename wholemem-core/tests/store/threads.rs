//! Several threads on one rank.

use crate::support::*;
use std::sync::mpsc::{self, Sender};
use std::thread::{self, Scope};
use std::time::Duration;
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
    let reader_groups = [group.duplicate().unwrap(), group.duplicate().unwrap()];
    let all_ids: &[i64] = &Vec::from_iter(0..300);
    let builder = || TableBuilder::new(&[300, 2], DType::I32).cache(Cache::ratio(0.3));
    for table in tables(group, builder) {
        thread::scope(|scope| {
            for reader_group in &reader_groups {
                let table = table.on(reader_group).unwrap();
                scope.spawn(move || read_during_writes(&table, all_ids));
            }
            for version in 1..6 {
                table.scatter(all_ids, &[version; 600]).unwrap();
                assert_eq!(table.gather::<i32>(all_ids).unwrap(), [version; 600]);
            }
        });
    }
}

/// Each gather must show one version in all rows, and never an older one than before.
fn read_during_writes(table: &Table, all_ids: &[i64]) {
    let mut last_version = 0;
    for _ in 0..10 {
        let rows = table.gather::<i32>(all_ids).unwrap();
        let version = rows[0];
        assert_eq!(rows, [version; 600], "{table:?}");
        assert!(version >= last_version);
        last_version = version;
    }
}

fn a_prefetch_gives_the_rows_as_of_its_call(group: &Group) {
    let values = ramp(5000 * 8);
    let ids = zipf(group.rank() as u64, 5000, 9000);
    let old_rows = rows_of(&values, &ids, 8);
    let new_rows = vec![-1f32; old_rows.len()];
    for table in tables(group, || TableBuilder::from_array(&[5000, 8], &values)) {
        let prefetch = || {
            let out = DeviceBuffer::<f32>::zeros(group, old_rows.len()).unwrap();
            let options = Options::default();
            table.prefetch_with(ids.clone(), out, &options).unwrap()
        };
        let before_write = prefetch();
        let never_awaited = prefetch();
        table.scatter(&ids, &new_rows).unwrap();
        let after_write = prefetch();
        drop(never_awaited);

        let rows = after_write.wait().unwrap().to_vec().unwrap();
        assert!(rows == new_rows, "{table:?}");
        let rows = before_write.wait().unwrap().to_vec().unwrap();
        assert!(rows == old_rows, "{table:?}");
    }
}

/// Starts `call` on another thread, and returns once it has reached its first stage. It stays there
/// until the returned sender is dropped.
fn pause_inside<'scope>(
    scope: &'scope Scope<'scope, '_>,
    call: impl FnOnce() + Send + 'scope,
) -> Sender<()> {
    let (paused_sender, paused_receiver) = mpsc::channel();
    let (resume_sender, resume_receiver) = mpsc::channel();
    scope.spawn(move || {
        at_each_stage(move |_| {
            _ = paused_sender.send(());
            _ = resume_receiver.recv();
        });
        call();
    });
    paused_receiver.recv().unwrap();
    resume_sender
}

fn collective_calls_that_race_are_refused(device: Device) {
    let group = Group::builder().device(device).solo().unwrap();
    let build = |layout| {
        let builder = TableBuilder::new(&[3], DType::F32).layout(layout);
        builder.build(&group).unwrap()
    };
    let collective = build(Layout::Hierarchy);
    let one_sided = build(Layout::Chunked);
    thread::scope(|scope| {
        let pause = pause_inside(scope, || group.barrier().unwrap());
        let refused = collective.gather::<f32>(&[0]);
        fails(refused, ErrorKind::Busy, &["duplicate"]);
        assert_eq!(one_sided.gather::<f32>(&[0]).unwrap(), [0.0]);
        drop(pause);
    });
    assert_eq!(collective.gather::<f32>(&[0]).unwrap(), [0.0]);
}

fn synchronize_reports_a_table_that_stays_locked(device: Device) {
    let group = Group::builder()
        .device(device)
        .timeout(Duration::from_secs(2))
        .solo()
        .unwrap();
    let table = TableBuilder::new(&[4], DType::F32)
        .location(Location::Host)
        .build(&group)
        .unwrap();
    thread::scope(|scope| {
        let pause = pause_inside(scope, || table.scatter(&[1], &[1f32]).unwrap());
        let result = table.synchronize();
        drop(pause);
        fails(result, ErrorKind::Timeout, &["another thread"]);
    });
    table.close().unwrap();
    table.synchronize().unwrap();
}
