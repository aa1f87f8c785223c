//! Writing a table's memory directly, between two collective calls.

use super::{Access, Store, Table};
use crate::backend::Queue;
use crate::backend::array::windows;
use crate::backend::fit::Fit;
use crate::backend::ops::{in_pieces, mix};
use crate::backend::transfer::{HostBuffer, WINDOW_BYTES};
use crate::group::{Request, Turn};
use crate::{Array, DType, Options, Result};
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use wholemem_comm::{Call, ensure};

/// The most rows in a window. Narrow rows cost more in lists about them than in bytes.
const WINDOW_ROWS: usize = 1 << 20;

/// A stretch in which each rank may write the table's memory: through its views, or with the methods here.
/// Gathers read past the cache until an edit is finished or dropped.
#[must_use = "call `finish`, which shows the writes to the other ranks"]
pub struct Edit {
    table: Table,
    queue: Queue,
    open: bool,
    fit: Fit,
}

/// The edits of one table, which may be nested.
#[derive(Default)]
pub(crate) struct Edits {
    open: AtomicU64,
    /// How often the outermost has ended.
    ended: AtomicU64,
}

impl Edits {
    /// The number of the outermost edit, if one is open.
    pub fn current(&self) -> Option<u64> {
        (self.open.load(Relaxed) > 0).then(|| self.ended.load(Relaxed))
    }
}

/// What fills a rank's shard, window by window.
pub(crate) trait RowSource {
    /// Does one step of what must come before the shard's row `first` is read. False when none is left.
    fn prepare(&mut self, _first: usize) -> Result<bool> {
        Ok(false)
    }

    /// Writes `rows` of the shard into the host memory `out`.
    fn read(&mut self, rows: Range<usize>, out: Array) -> Result<()>;
}

impl<F: FnMut(Range<usize>, Array) -> Result<()>> RowSource for F {
    fn read(&mut self, rows: Range<usize>, out: Array) -> Result<()> {
        self(rows, out)
    }
}

impl Table {
    /// Starts an [`Edit`], after every rank's earlier gathers. Collective.
    pub fn edit(&self) -> Result<Edit> {
        self.edit_with(&Options::default())
    }

    /// As [`Table::edit`], for writes in the stream of `options`.
    pub fn edit_with(&self, options: &Options) -> Result<Edit> {
        self.rewrite(
            &mut self.group.turn(&Request::Other)?,
            "start an edit of",
            |_, _| {
                self.core.edits.open.fetch_add(1, Relaxed);
                Ok(Edit {
                    table: self.clone(),
                    queue: self.group.queue_for(options),
                    open: true,
                    fit: Fit::Truncated,
                })
            },
        )
    }

    /// Runs `work`, which may write any mapped shard, while no rank uses the table. It empties the cache.
    pub(crate) fn rewrite<T>(
        &self,
        turn: &mut Turn,
        verb: &str,
        work: impl FnOnce(&Call, &Store) -> Result<T>,
    ) -> Result<T> {
        let (what, queue) = (format!("{verb} {}", self.core.name), self.group.queue());
        let store = self.hold_in(turn, &what, Access::Write)?;
        let value = turn.call(what, |call, _| {
            let ready = || {
                store.own_shard()?;
                ensure!(
                    !self.core.cached || self.at_home(),
                    Unsupported,
                    "a cached table is written on its own group, not on a duplicate"
                );
                store.before_write(&queue.host())
            };
            call.settle(ready())?;
            store
                .cache
                .iter()
                .try_for_each(|cache| cache.clear(&queue, u64::MAX))?;
            queue.drain()?;
            let value = work(call, &store)?;
            call.settle(queue.drain()).map(|()| value)
        })?;
        self.warm_together(turn, &store, &queue).map(|()| value)
    }

    /// Fills the table from a normal distribution. Each element depends on `seed` and its place in the
    /// table alone, whatever the ranks and partition. Collective.
    pub fn fill_normal(&self, seed: u64, mean: f32, deviation: f32) -> Result<()> {
        let (dim, me, seed) = (self.core.dim, self.group.rank(), mix(seed));
        let normal = |element: u64| {
            let bits = mix(seed.wrapping_add(element.wrapping_mul(0x9e37_79b9_7f4a_7c15)));
            let [u, v] =
                [bits >> 40, bits & 0xff_ffff].map(|bits| (bits as f32 + 0.5) / (1 << 24) as f32);
            (-2.0 * u.min(1.0).ln()).sqrt() * (std::f32::consts::TAU * v).cos()
        };
        let what =
            format!("draw with seed {seed:x}, mean {mean} and deviation {deviation} the rows of");
        self.fill_rows(&what, DType::F32, |rows: Range<usize>, room: Array| {
            in_pieces(rows.len(), (1 << 14) / dim, |piece| {
                for row in piece {
                    let first = self.core.shards.id(me, (rows.start + row) as u64) * dim as u64;
                    let row = room.bytes.cast::<f32>().rows(row..row + 1, dim);
                    row.write(|row| {
                        (first..).zip(row).for_each(|(element, x)| {
                            *x = if deviation == 0.0 {
                                mean
                            } else {
                                mean + deviation * normal(element)
                            }
                        })
                    });
                }
            });
            Ok(())
        })
    }

    /// Fills this rank's shard from `source`, whose rows are of `dtype`. Collective.
    pub(crate) fn fill_rows(
        &self,
        verb: &str,
        dtype: DType,
        mut source: impl RowSource,
    ) -> Result<()> {
        let dim = self.core.dim;
        let queue = self.group.queue();
        let mut buffer = HostBuffer::default();
        self.rewrite(
            &mut self.group.turn(&Request::Other)?,
            verb,
            |call, store| {
                let shard = store.own_shard()?;
                let fill = |source: &mut _, rows: Range<usize>| {
                    let to = shard.rows(rows.clone(), dim);
                    if store.on_host() && dtype.copies_as(to.dtype) {
                        RowSource::read(source, rows, to)?;
                    } else {
                        let room = buffer.room(to.len(), dtype)?;
                        RowSource::read(source, rows, room)?;
                        queue.transfer(room, to, dim)?;
                    }
                    Ok(to.bytes.len() as u64)
                };
                let steps = self.steps_over(&mut source, dtype, fill);
                self.group
                    .in_step(call, "filling", shard.bytes.len() as u64, steps)
            },
        )
    }

    /// Reads this rank's rows from `source` and keeps none, to learn whether that fails. Collective.
    pub(crate) fn check_rows(
        &self,
        verb: &str,
        dtype: DType,
        mut source: impl RowSource,
    ) -> Result<()> {
        let mut buffer = HostBuffer::default();
        let total = self.local_rows() * self.dim() * dtype.size();
        self.group
            .turn(&Request::Other)?
            .call(format!("{verb} {}", self.core.name), |call, _| {
                call.settle(Ok(()))?;
                let check = |source: &mut _, rows: Range<usize>| {
                    let room = buffer.room(rows.len() * self.dim(), dtype)?;
                    RowSource::read(source, rows, room)?;
                    Ok(room.bytes.len() as u64)
                };
                self.group.in_step(
                    call,
                    "checking",
                    total as u64,
                    self.steps_over(&mut source, dtype, check),
                )
            })
    }

    /// Steps that prepare `source` for each window of this rank's rows, and then run `work` on it.
    fn steps_over<S: RowSource>(
        &self,
        source: &mut S,
        dtype: DType,
        mut work: impl FnMut(&mut S, Range<usize>) -> Result<u64>,
    ) -> impl Iterator<Item = Result<u64>> {
        let window_rows = (WINDOW_BYTES / (self.dim() * dtype.size())).min(WINDOW_ROWS);
        let mut windows = windows(self.local_rows(), window_rows).peekable();
        std::iter::from_fn(move || match source.prepare(windows.peek()?.start) {
            Ok(true) => Some(Ok(0)),
            Ok(false) => Some(work(source, windows.next()?)),
            Err(error) => Some(Err(error)),
        })
    }
}

impl Edit {
    /// For the Python package: has later writes refuse a cast that would change an integer, or cut a fraction off.
    #[doc(hidden)]
    pub fn require_exact(&mut self) {
        self.fit = Fit::Exact;
    }

    /// Writes `values`, with a cast, to this rank's shard from its row `first` on. A value beyond the
    /// range of the table's dtype is an error, and so is a NaN for a table that is not of floats.
    pub fn write_local<'a>(&self, first: usize, values: impl Into<Array<'a>>) -> Result<()> {
        let values = values.into();
        self.queue_write(first, values)
            .and_then(|()| self.release(values))
    }

    /// Waits until the caller may reuse `values`.
    fn release(&self, values: Array) -> Result<()> {
        if values.gpu.is_some() {
            self.queue.drain()
        } else {
            Ok(())
        }
    }

    fn queue_write(&self, first: usize, values: Array) -> Result<()> {
        let table = &self.table;
        values.check_device("values", &self.queue)?;
        let count = table.check_local(first, &values)?;
        if let Some(misfit) = self
            .fit
            .first_misfit_in(&self.queue, values, table.dtype())?
        {
            let id = table.core.shards.id(
                table.group.rank(),
                (first + misfit.index / table.dim()) as u64,
            );
            return Err(misfit.error(format_args!("row {id}")));
        }
        let store = table.core.hold(Access::Write)?;
        self.queue.transfer(
            values,
            store.own_shard()?.rows(first..first + count, table.dim()),
            table.dim(),
        )
    }

    /// Takes the rows with the ids from `first` on, and writes those that this rank owns.
    pub fn write_rows<'a>(&self, first: u64, values: impl Into<Array<'a>>) -> Result<()> {
        let (values, Table { core, group }) = (values.into(), &self.table);
        let (count, rows) = (self.table.whole_rows(&values)? as u64, core.rows());
        ensure!(
            first.saturating_add(count) <= rows,
            OutOfRange,
            "{count} rows from id {first} on exceed a table of {rows} rows"
        );
        let mut locals = core.shards.locals(group.rank(), first..first + count);
        for ids in core.shards.runs(group.rank(), locals.clone()) {
            let run = (ids.start - first) as usize..(ids.end - first) as usize;
            self.queue_write(locals.start, values.rows(run.clone(), core.dim))?;
            locals.start += run.len();
        }
        self.release(values)
    }

    /// Waits for this rank's writes, and then for every rank. Collective.
    pub fn finish(mut self) -> Result<()> {
        let table = self.table.clone();
        let mut turn = table.group.turn(&Request::Other)?;
        turn.check("finish an edit", self.queue.drain())?;
        table.rewrite(&mut turn, "finish an edit of", |_, _| {
            self.end();
            Ok(())
        })
    }

    fn end(&mut self) {
        let edits = &self.table.core.edits;
        if std::mem::take(&mut self.open) && edits.open.fetch_sub(1, Relaxed) == 1 {
            edits.ended.fetch_add(1, Relaxed);
        }
    }
}

impl Drop for Edit {
    /// The cache has been empty since the edit began, so it can start again with whatever was written.
    fn drop(&mut self) {
        if self.open {
            _ = self.queue.drain();
            self.end();
        }
    }
}
