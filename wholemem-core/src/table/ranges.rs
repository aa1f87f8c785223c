//! Gathers of row ranges, and the move of a table into another.

use super::batch::Staged;
use super::{Access, Store, Table};
use crate::backend::Queue;
use crate::backend::array::{windows, zeroed};
use crate::backend::fit::Fit;
use crate::backend::ops::Piece;
use crate::backend::transfer::WINDOW_BYTES;
use crate::group::Request;
use crate::{Array, ArrayMut, DType, Element, Location, Options, Result};
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use wholemem_comm::ensure;

/// The most copies in one batch, which bounds its list.
const MAX_PIECES: usize = 1 << 20;
/// The most ids of ranges that are gathered at once. Each takes about 60 bytes of working memory.
const PIECE_IDS: usize = 1 << 20;

impl Table {
    /// The rows `starts[i]..ends[i]`, back to back and cast to `T`: the neighbour lists of a CSR graph.
    /// Collective unless the layout is one-sided.
    pub fn gather_ranges<T: Element>(&self, starts: &[i64], ends: &[i64]) -> Result<Vec<T>> {
        let out = self
            .count_rows(starts, ends)
            .and_then(|rows| zeroed(rows.saturating_mul(self.dim())));
        let mut out = out.map_err(|error| self.refuse_gather(error))?;
        self.gather_ranges_with(starts, ends, &mut out, &Options::default())
            .map(|()| out)
    }

    /// As [`Table::gather_ranges`], into the caller's memory.
    pub fn gather_ranges_with<'a>(
        &self,
        starts: &[i64],
        ends: &[i64],
        out: impl Into<ArrayMut<'a>>,
        options: &Options,
    ) -> Result<()> {
        let (out, queue) = (out.into().0, self.group.queue_for(options));
        let rows = self.count_rows(starts, ends).and_then(|rows| {
            let needed = rows.saturating_mul(self.dim());
            ensure!(
                out.len() == needed,
                InvalidInput,
                "the output has {} elements, but the ranges hold {needed}",
                out.len()
            );
            out.check_device("output rows", &queue).map(|()| rows)
        });
        let rows = rows.map_err(|error| self.refuse_gather(error))?;
        let ranges = starts
            .iter()
            .zip(ends)
            .map(|(&start, &end)| start as u64..end as u64);
        // Rows on their way from the GPU to the host need room there first.
        let needs_much_room = out.gpu.is_none()
            && self.location() != Location::Host
            && out.bytes.len() > WINDOW_BYTES;
        if self.core.layout.is_one_sided() && self.copies_into(&out) && !needs_much_room {
            self.core.counters.requested.fetch_add(rows as u64, Relaxed);
            let store = self.hold_for_reading()?;
            let queue = if store.on_host() {
                out.queue(&queue)
            } else {
                queue
            };
            let room = Staged::room(&self.group, &queue, out)?;
            self.copy_ranges(&store, &queue, ranges, room.array)?;
            return room.deliver(&queue, out);
        }
        self.gather_in_pieces(ranges.flatten(), out, options)
    }

    /// Gathers `ids`, which are good, a piece at a time: all at once could take more memory than `out`.
    fn gather_in_pieces(
        &self,
        mut ids: impl Iterator<Item = u64>,
        out: Array,
        options: &Options,
    ) -> Result<()> {
        let rows = out.len() / self.dim();
        let tables = std::slice::from_ref(self);
        let collective = !self.core.layout.is_one_sided();
        let mut turn = collective
            .then(|| self.group.turn(&Request::Gather(vec![self.core.id])))
            .transpose()?;
        let mut done = 0;
        loop {
            let piece: Vec<i64> = ids.by_ref().take(PIECE_IDS).map(|id| id as i64).collect();
            let to = out.rows(done..done + piece.len(), self.dim());
            done += piece.len();
            let more = match &mut turn {
                Some(turn) => {
                    Self::gather_piece(turn, tables, (&piece).into(), &[to], options, done < rows)?
                }
                None => self
                    .gather_with(&piece, ArrayMut(to), options)
                    .map(|()| done < rows)?,
            };
            if !more {
                return Ok(());
            }
        }
    }

    fn copies_into(&self, out: &Array) -> bool {
        self.core.location != Location::File && self.core.dtype.copies_as(out.dtype)
    }

    fn count_rows(&self, starts: &[i64], ends: &[i64]) -> Result<usize> {
        ensure!(
            starts.len() == ends.len(),
            InvalidInput,
            "there are {} starts, but {} ends",
            starts.len(),
            ends.len()
        );
        starts.iter().zip(ends).enumerate().try_fold(0usize, |total, (position, (&start, &end))| {
            let rows = self.rows();
            ensure!(
                0 <= start && start <= end && end as u64 <= rows,
                OutOfRange,
                "the range {start}..{end} at position {position} is reversed or out of range for a table of {rows} rows"
            );
            Ok(total.saturating_add((end - start) as usize))
        })
    }

    /// Copies `ranges` of mapped rows to `out`, which `queue` can reach, in one batch.
    fn copy_ranges(
        &self,
        store: &Store,
        queue: &Queue,
        ranges: impl Iterator<Item = Range<u64>>,
        out: Array,
    ) -> Result<()> {
        let (shards, dim, mut filled) = (&self.core.shards, self.core.dim, 0);
        let runs = ranges.flat_map(|mut range| {
            std::iter::from_fn(move || {
                let (owner, local) = (!range.is_empty()).then(|| shards.place(range.start))?;
                let len = shards.run(owner, local).min(range.end - range.start);
                range.start += len;
                Some(
                    store
                        .shard(owner)?
                        .rows(local as usize..(local + len) as usize, dim),
                )
            })
        });
        let mut pieces = runs.map(|run| {
            filled += run.bytes.len();
            Piece::new(run.bytes, out.bytes.slice(filled - run.bytes.len()..filled))
        });
        store.uses.before_read(queue)?;
        loop {
            let batch: Vec<Piece> = pieces.by_ref().take(MAX_PIECES).collect();
            if batch.is_empty() {
                return store.after_read(queue);
            }
            let (_scratch, list) = self
                .group
                .0
                .scratch
                .borrow(queue, |c| c.take(batch.len()))?;
            queue.copy_batch(batch, list)?;
        }
    }

    /// Checks that every value fits `dtype`. Collective.
    fn check_fit(&self, dtype: DType) -> Result<()> {
        if !Fit::Truncated.can_fail(self.dtype(), dtype) {
            return Ok(());
        }
        self.check_rows(
            "check the values of",
            self.dtype(),
            |rows: Range<usize>, values: Array| {
                self.read_local(rows.start, ArrayMut(values))?;
                let Some(misfit) = Fit::Truncated.first_misfit(values, dtype) else {
                    return Ok(());
                };
                let id = self.core.shards.id(
                    self.group.rank(),
                    (rows.start + misfit.index / self.dim()) as u64,
                );
                Err(misfit.error(format_args!("row {id}")))
            },
        )
    }

    /// Fills this rank's `shard` of `other`, a new table of the same shape. Collective.
    pub(crate) fn move_into(&self, other: &Table, shard: Array) -> Result<()> {
        let queue = self.group.queue();
        // Peers may have written their shards through views.
        self.group.barrier()?;
        self.check_fit(other.dtype())?;
        let store = self
            .core
            .hold(Access::Read)
            .map_err(|error| self.group.refuse(error))?;
        if store.all_mapped && self.copies_into(&shard) {
            // A GPU reaches host shards too, since they are pinned.
            let queue = if store.on_host() {
                shard.queue(&queue)
            } else {
                queue
            };
            let copied = self
                .copy_ranges(&store, &queue, other.local_ids(), shard)
                .and_then(|()| queue.drain());
            return copied.map_err(|error| self.group.refuse(error));
        }
        drop(store);
        let (mut ids, window) = (
            other.local_ids().flatten().map(|id| id as i64),
            (WINDOW_BYTES / other.core.row_bytes()).clamp(1, 1 << 20),
        );
        let most = (0..self.group.size())
            .map(|rank| other.core.shards.count(rank))
            .max()
            .unwrap_or(0);
        let gathered = windows(most, window).try_for_each(|rows| {
            let ids: Vec<i64> = ids.by_ref().take(window).collect();
            let first = rows.start.min(other.local_rows());
            let out = ArrayMut(shard.rows(first..first + ids.len(), self.core.dim));
            self.gather_with(
                &ids,
                out,
                &Options {
                    exact: true,
                    ..Options::default()
                },
            )
        });
        gathered.map_err(|error| {
            if self.core.layout.is_one_sided() {
                self.group.refuse(error)
            } else {
                error
            }
        })
    }
}
