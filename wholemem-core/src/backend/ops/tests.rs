//! The CPU's row operations: each way of moving a row, alone and in a race.

use super::*;
use crate::backend::{BulkCopy, Queue, ScratchPool, Staging};
use crate::base::{DType, RowFormat};
use crate::memory::SpanMut;
use std::time::Duration;

fn cpu() -> Queue {
    Queue::new(None, Staging::default(), BulkCopy::default(), Duration::MAX).unwrap()
}

#[test]
fn rows_of_any_size_are_gathered_whole() {
    for row_bytes in [1, 4, 6, 8, 12, 16, 32, 64, 100, 256, 1000] {
        let format = RowFormat::new(row_bytes, DType::U8);
        let table: Vec<u8> = (0..7 * row_bytes).map(|_| fastrand::u8(..)).collect();
        // The larger output is written past the cache.
        for count in [300, (16 << 20) / row_bytes.max(12) + 1] {
            let order: Vec<u32> = (0..count).map(|_| fastrand::u32(0..7)).collect();
            let mut out = vec![0; count * row_bytes];
            let from = Rows::dense(Span::of(&table), format).via(Span::of(&order));
            let to = RowsMut::dense(SpanMut::of(&mut out), format);
            cpu().copy_rows(from, to, count).unwrap();
            for (row, &index) in out.chunks(row_bytes).zip(&order) {
                assert_eq!(row, &table[index as usize * row_bytes..][..row_bytes]);
            }
        }
    }
}

#[test]
fn long_rows_are_cast_in_chunks() {
    let format = RowFormat::new(700, DType::I16);
    let values: Vec<i16> = (0..2100).collect();
    let expected: Vec<f64> = (0..2100).map(f64::from).collect();
    let dense = Rows::dense(Span::of(&values).bytes(), format);
    let in_order = [0, 1, 2];
    for from in [dense, dense.via(Span::of(&in_order))] {
        let mut out = vec![0f64; values.len()];
        let to = RowsMut::dense(SpanMut::of(&mut out).bytes(), format.cast(DType::F64));
        cpu().copy_rows(from, to, 3).unwrap();
        assert_eq!(out, expected);
    }
}

#[test]
fn a_large_strided_target_gets_rows_that_are_shorter_than_a_word() {
    let format = RowFormat::new(6, DType::U8);
    let count = 3 << 20;
    let values = vec![1; count * 6];
    let mut out = vec![0; count * 8];
    let to = RowsMut::strided(SpanMut::of(&mut out), 8, format);
    cpu()
        .copy_rows(Rows::dense(Span::of(&values), format), to, count)
        .unwrap();
    assert!(out.chunks(8).all(|row| row == [1, 1, 1, 1, 1, 1, 0, 0]));
}

/// Adds each of the rows `from` to the row of its key in `table`.
fn scatter_add(from: Rows, keys: &[u64], table: TableMap) {
    let queue = &cpu();
    let len = keys.len();
    let format = from.format();
    let (_lease, (dedup, distinct, sort, partials)) = ScratchPool::default()
        .borrow(queue, |carver| {
            (
                DedupSpace::carve(carver, queue, len),
                DistinctSpace::carve(carver, len),
                SortSpace::carve(carver, len),
                Partials::carve(carver, len, format),
            )
        })
        .unwrap();
    let distinct = dedup.run(queue, Span::of(keys), 1 << 30, distinct).unwrap();
    let sorted = sort.run(queue, distinct.inverse).unwrap();
    let grouped = Grouped::new(queue, from, sorted, format.dtype, partials).unwrap();
    let to = RowsMut::by_key(table, distinct.keys, format);
    grouped.reduce(queue, 0..len, to, Formula::Add).unwrap();
}

#[test]
fn long_and_short_runs_are_summed() {
    let format = RowFormat::new(1, DType::I64);
    let keys: Vec<u64> = (0..5000)
        .map(|_| fastrand::u64(0..100).saturating_sub(60))
        .collect();
    let values: Vec<u64> = (0..5000).collect();
    let mut table = [1u64; 40];
    let mut expected = table;
    for (&key, value) in keys.iter().zip(&values) {
        expected[key as usize] += value;
    }
    let map = TableMap::flat(SpanMut::of(&mut table).address(), 0, format.bytes());
    scatter_add(Rows::words(Span::of(&values)), &keys, map);
    assert_eq!(table, expected);
}

/// Keeps writing the one row of `table` in every way there is. Its bytes stay 0, 1 or 0xff.
fn keep_writing(table: SpanMut<u8>) {
    let format = RowFormat::new(table.len(), DType::Bool);
    let as_bytes = format.cast(DType::U8);
    let map = TableMap::flat(table.address(), 0, format.bytes());
    let zeros = vec![0; table.len()];
    let trues = vec![0xff; table.len()];
    let mut list = [ByteCopy::new(Span::default(), table)];
    for _ in 0..300 {
        let from = Rows::dense(Span::of(&trues), as_bytes);
        cpu()
            .copy_rows(from, RowsMut::dense(table, as_bytes), 1)
            .unwrap();
        cpu().copy(Span::of(&zeros), table).unwrap();
        scatter_add(Rows::dense(Span::of(&trues), format), &[0], map);
        let copies = vec![ByteCopy::new(Span::of(&zeros), table)];
        cpu().copy_batch(copies, SpanMut::of(&mut list)).unwrap();
    }
}

#[test]
fn a_row_that_two_threads_write_is_read_as_valid_elements() {
    for dim in [4, 8, 64, 1000] {
        let bools = RowFormat::new(dim, DType::Bool);
        let mut table = vec![0u8; dim];
        let table = SpanMut::of(&mut table);
        let gather = |format| {
            let mut out = vec![2; dim];
            let to = RowsMut::dense(SpanMut::of(&mut out), format);
            cpu()
                .copy_rows(Rows::dense(table.shared(), format), to, 1)
                .unwrap();
            out
        };
        std::thread::scope(|scope| {
            let writers = [(); 2].map(|()| scope.spawn(move || keep_writing(table)));
            while !writers.iter().all(|writer| writer.is_finished()) {
                assert!(gather(bools).iter().all(|&byte| byte <= 1));
                let bytes = gather(bools.cast(DType::U8));
                assert!(bytes.iter().all(|byte| matches!(byte, 0 | 1 | 0xff)));
            }
        });
    }
}
