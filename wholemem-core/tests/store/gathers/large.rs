//! Tables and batches that are large enough to take other paths.

use crate::support::*;
use wholemem_core::*;

pub fn offsets_pass_four_gib(device: Device) {
    const ROWS: i64 = (1 << 32) + (1 << 20);
    for (nodes, layout) in [("00", Layout::Continuous), ("01", Layout::Hierarchy)] {
        on_ranks(device, nodes, |group| {
            let table = TableBuilder::new(&[ROWS as u64], DType::U8)
                .layout(layout)
                .partition(Partition::Counts(vec![ROWS as u64 - 9, 9]))
                .build(group)
                .unwrap();
            let written_ids = [ROWS - 1, ROWS - 10, 1 << 32, 5];
            table.scatter(&written_ids, &[1u8, 2, 3, 4]).unwrap();
            let read_ids = [5, 0, 1 << 32, ROWS - 10, ROWS - 1, (1 << 20) - 1];
            assert_eq!(table.gather::<u8>(&read_ids).unwrap(), [4, 0, 3, 2, 1, 0]);
        });
    }
}

/// Streaming stores, staging in windows, sorted host reads and rows wider than a kernel's tile.
pub fn large_batches_take_the_wide_paths(device: Device) {
    check_large_batch(device, Staging::Pinned, BulkCopy::Kernel, 101);
    check_large_batch(device, Staging::Pageable, BulkCopy::Driver, 4100);
}

fn check_large_batch(device: Device, staging: Staging, bulk_copy: BulkCopy, dim: usize) {
    let group = Group::builder()
        .device(device)
        .staging(staging)
        .bulk_copy(bulk_copy)
        .solo()
        .unwrap();
    let rows = 4_000_000 / dim;
    let ids = zipf(1, rows as u64, 3 * rows);
    let expected = rows_of(&ramp(rows * dim), &ids, dim);
    let builder = || TableBuilder::new(&[rows as u64, dim as u64], DType::F32);
    for table in tables(&group, builder).take(2) {
        let mut out = DeviceBuffer::<f32>::zeros(&group, ids.len() * dim).unwrap();
        table.scatter(&ids, &expected).unwrap();

        let options = Options::default().multiprocessors(3);
        table.gather_with(&ids, &mut out, &options).unwrap();
        assert!(out.to_vec().unwrap() == expected, "{table:?}");
        assert!(table.gather::<f32>(&ids).unwrap() == expected, "{table:?}");

        let starts = &ids[..999];
        let ends: Vec<i64> = starts.iter().map(|id| id + 1).collect();
        let ranges = table.gather_ranges::<f32>(starts, &ends).unwrap();
        assert!(ranges == expected[..999 * dim]);
    }
}
