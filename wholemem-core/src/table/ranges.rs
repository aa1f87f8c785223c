//! Gathers of row ranges.

use super::Table;
use super::gather::{Alone, Batches, Reader, read};
use crate::Result;
use crate::backend::{Array, ArrayMut, Output, WINDOW_BYTES};
use crate::base::Element;
use crate::group::{DeviceBuffer, Options};
use crate::memory::zeroed;
use crate::storage::Staged;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use wholemem_comm::ensure;

/// The most ids of ranges that are gathered at once. Each takes about 60 bytes of working memory.
pub(super) const MAX_BATCH_IDS: usize = 1 << 20;

impl Table {
    /// The rows `starts[i]..ends[i]`, back to back and cast to `T`: the neighbour lists of a CSR
    /// graph. Collective unless the layout is one-sided.
    pub fn gather_ranges<T: Element>(&self, starts: &[i64], ends: &[i64]) -> Result<Vec<T>> {
        read(self, &Options::default(), |reader| {
            let mut out = zeroed(count_elements(self, starts, ends)?)?;
            gather_ranges(reader, ranges(starts, ends), ArrayMut::from(&mut out).0)?;
            Ok(out)
        })
    }

    /// As [`Table::gather_ranges`], into the caller's memory.
    pub fn gather_ranges_with<'a>(
        &self,
        starts: &[i64],
        ends: &[i64],
        out: impl Into<ArrayMut<'a>>,
        options: &Options,
    ) -> Result<()> {
        let ArrayMut(out) = out.into();
        read(self, options, |reader| {
            let needed = count_elements(self, starts, ends)?;
            ensure!(
                out.len() == needed,
                InvalidInput,
                "the output has {} elements, but the ranges hold {needed}",
                out.len()
            );
            out.check_device("output rows", &self.group.queue())?;
            gather_ranges(reader, ranges(starts, ends), out)
        })
    }

    /// As [`Table::gather_ranges`], for bounds that may lie on the GPU. `out` takes the length that
    /// the ranges need, which the host learns by waiting for the bounds.
    pub fn gather_ranges_into<'a, 'b, T: Element>(
        &self,
        starts: impl Into<Array<'a>>,
        ends: impl Into<Array<'b>>,
        out: &mut DeviceBuffer<T>,
        options: &Options,
    ) -> Result<()> {
        let queue = self.group.queue_for(options);
        let on_host = |bounds: Array| {
            bounds.check_integers("bounds", &queue)?;
            queue.cast_to_vec::<i64>(bounds)
        };
        read(self, options, |reader| {
            let starts = on_host(starts.into())?;
            let ends = on_host(ends.into())?;
            out.reuse(count_elements(self, &starts, &ends)?)?;
            let ArrayMut(out) = out.into();
            out.check_device("output rows", &queue)?;
            gather_ranges(reader, ranges(&starts, &ends), out)
        })
    }
}

fn ranges<'a>(starts: &'a [i64], ends: &'a [i64]) -> impl Iterator<Item = Range<u64>> + 'a {
    let bounds = starts.iter().zip(ends);
    bounds.map(|(&start, &end)| start as u64..end as u64)
}

/// Checks the ranges, and counts the elements of their rows.
fn count_elements(table: &Table, starts: &[i64], ends: &[i64]) -> Result<usize> {
    ensure!(
        starts.len() == ends.len(),
        InvalidInput,
        "there are {} starts, but {} ends",
        starts.len(),
        ends.len()
    );
    let rows = table.rows();
    let mut total = 0usize;
    for (position, (&start, &end)) in starts.iter().zip(ends).enumerate() {
        ensure!(
            0 <= start && start <= end && end as u64 <= rows,
            OutOfRange,
            "the range {start}..{end} at position {position} is reversed or out of range for a \
             table of {rows} rows"
        );
        total = total.saturating_add((end - start) as usize);
    }
    Ok(total.saturating_mul(table.dim()))
}

/// Fills `out` with the rows of `ranges`, which lie inside the table.
fn gather_ranges(
    reader: Reader,
    ranges: impl Iterator<Item = Range<u64>>,
    out: Output,
) -> Result<()> {
    if let Reader::Alone(alone) = reader
        && copies_whole(alone, &out)
    {
        return copy_whole(alone, ranges, out);
    }
    gather_in_batches(reader, ranges.flatten(), MAX_BATCH_IDS, out)
}

/// Fills `out` with the rows of `ids`. All of them at once could take more memory than the output.
pub(super) fn gather_in_batches(
    reader: Reader,
    ids: impl Iterator<Item = u64>,
    batch_ids: usize,
    out: Output,
) -> Result<()> {
    let dim = reader.table().dim();
    let mut ids = ids.map(|id| id as i64);
    let mut done = 0;
    loop {
        let batch: Vec<i64> = ids.by_ref().take(batch_ids).collect();
        let to = out.rows(done..done + batch.len(), dim);
        done += batch.len();
        if done * dim == out.len() {
            return reader.gather((&batch).into(), to, Batches::Last);
        }
        reader.gather((&batch).into(), to, Batches::More)?;
    }
}

/// Whether each range can be one plain copy.
fn copies_whole(alone: &Alone, out: &Output) -> bool {
    // Rows on their way from a GPU to the host need a buffer there first.
    let staged = out.gpu.is_none() && !alone.store.on_host();
    alone.store.can_copy_ranges(out) && !(staged && out.bytes.len() > WINDOW_BYTES)
}

fn copy_whole(alone: &Alone, ranges: impl Iterator<Item = Range<u64>>, out: Output) -> Result<()> {
    let Alone { table, store, .. } = alone;
    let rows = out.len() / table.dim();
    store.counters.requested.fetch_add(rows as u64, Relaxed);
    let queue = match store.on_host() {
        true => out.queue(&alone.queue),
        false => alone.queue,
    };
    let staged = Staged::for_output(table.group.scratch(), &queue, out)?;
    store.copy_ranges(&queue, ranges, staged.out)?;
    staged.deliver(&queue)
}
