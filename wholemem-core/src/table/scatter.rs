//! Writes: scatters and optimizer steps, in place or through the exchange.

use super::batch::Staged;
use super::{Access, Batch, Held, Store, Table};
use crate::backend::Queue;
use crate::backend::array::windows;
use crate::backend::ops::{DedupSpace, Distinct, Formula, Locate, Rows, Update};
use crate::backend::transfer::WINDOW_BYTES;
use crate::exchange::{Combine, MergeSpace, RoutedWrite};
use crate::group::{Lane, Request, Turn};
use crate::memory::Span;
use crate::{Array, DType, Options, Result};
use serde::{Deserialize, Serialize};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use wholemem_comm::{Call, FORK_ADVICE, Vote, ensure};

/// A scatter, without its arrays.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct WriteRequest {
    add: bool,
    unique: bool,
}

/// One rank's part of a write.
pub(crate) struct Write<'a> {
    /// What all ranks must agree on.
    pub what: String,
    pub update: Update,
    pub unique: bool,
    pub ids: Array<'a>,
    pub values: Array<'a>,
    /// The tables that an optimizer changes along with the rows.
    pub states: &'a [Table],
}

impl Table {
    /// Writes `values`, with a cast, to the rows of `ids`. Of repeated ids the last wins, and among ranks
    /// the highest. With a bad id on any rank, nothing changes. Collective.
    pub fn scatter<'a, 'b>(
        &self,
        ids: impl Into<Array<'a>>,
        values: impl Into<Array<'b>>,
    ) -> Result<()> {
        self.scatter_with(ids, values, &Options::default())
    }

    /// As [`Table::scatter`], with options.
    pub fn scatter_with<'a, 'b>(
        &self,
        ids: impl Into<Array<'a>>,
        values: impl Into<Array<'b>>,
        options: &Options,
    ) -> Result<()> {
        self.scatter_as(
            WriteRequest {
                add: false,
                unique: options.unique,
            },
            ids.into(),
            values.into(),
            options,
        )
    }

    /// Adds `values` to the rows of `ids`, in an order that depends on the input and the topology alone. Collective.
    pub fn scatter_add<'a, 'b>(
        &self,
        ids: impl Into<Array<'a>>,
        values: impl Into<Array<'b>>,
    ) -> Result<()> {
        self.scatter_add_with(ids, values, &Options::default())
    }

    /// As [`Table::scatter_add`], with options.
    pub fn scatter_add_with<'a, 'b>(
        &self,
        ids: impl Into<Array<'a>>,
        values: impl Into<Array<'b>>,
        options: &Options,
    ) -> Result<()> {
        self.scatter_as(
            WriteRequest {
                add: true,
                unique: false,
            },
            ids.into(),
            values.into(),
            options,
        )
    }

    fn describe<'a>(
        &self,
        WriteRequest { add, unique }: WriteRequest,
        ids: Array<'a>,
        values: Array<'a>,
    ) -> Write<'a> {
        let (verb, formula) = if add {
            ("scatter-add", Formula::Add)
        } else {
            ("scatter", Formula::Store)
        };
        let what = format!(
            "{verb}{} to {}",
            if unique { " unique ids" } else { "" },
            self.core.name
        );
        Write {
            what,
            update: Update {
                formula,
                ..Update::default()
            },
            unique,
            ids,
            values,
            states: &[],
        }
    }

    fn scatter_as(
        &self,
        request: WriteRequest,
        ids: Array,
        values: Array,
        options: &Options,
    ) -> Result<()> {
        let write = self.describe(request, ids, values);
        if options.one_sided {
            return self
                .write_one_sided(&write, options)
                .map_err(|error| error.prefixed(&write.what));
        }
        self.write(
            &mut self.group.turn(&Request::Write(self.core.id, request))?,
            write,
            options,
        )
    }

    pub(crate) fn serve_write(&self, turn: &mut Turn, request: WriteRequest) -> Result<()> {
        self.write(
            turn,
            self.describe(
                request,
                Array::empty(DType::I64),
                Array::empty(self.core.dtype),
            ),
            &Options::default(),
        )
    }

    /// Checks a write, and puts its ids where the work will be done.
    fn prepare<'a>(
        &self,
        store: &Store,
        queue: &Queue,
        write: &Write<'a>,
        routed: bool,
        padding: bool,
    ) -> Result<Batch<'a>> {
        self.check_arrays(queue, &write.ids, &write.values, "values")?;
        store.own_shard()?;
        store.take_fault()?;
        ensure!(
            !queue.stream().map_or(Ok(false), |s| s.is_capturing())?,
            Unsupported,
            "only one-sided gathers can be captured in a CUDA graph"
        );
        ensure!(
            !self.core.cached || self.at_home(),
            Unsupported,
            "a cached table is written on its own group, not on a duplicate"
        );
        let worker = if routed || store.on_host() {
            write.values.queue(queue)
        } else {
            *queue
        };
        Batch::new(self, queue, worker, write.ids, padding)
    }

    fn write_one_sided(&self, write: &Write, options: &Options) -> Result<()> {
        let (layout, queue) = (self.core.layout, self.group.queue_for(options));
        ensure!(
            layout.is_one_sided(),
            Unsupported,
            "a one-sided write needs the continuous or chunked layout, not {layout}"
        );
        ensure!(
            !self.core.cached,
            Unsupported,
            "a cached table takes no one-sided write, which would leave old rows in the caches"
        );
        ensure!(
            !self.group.0.comm.forked(),
            Unsupported,
            "a forked process cannot write a table: {FORK_ADVICE}"
        );
        self.group.0.comm.check()?;
        let store = self.core.hold(Access::Write)?;
        let batch = self.prepare(&store, &queue, write, false, options.padding)?;
        let (_scratch, bad) = self.group.0.scratch.borrow(&batch.queue, |c| c.take(1))?;
        self.begin_write(&[&store], &queue, &batch)?;
        if !batch.checked {
            batch.check(&store, bad, store.fault)?;
        }
        self.write_in_place(&store, &batch, write, bad)?;
        self.end_write(&[&store], &queue, &batch)
    }

    /// A collective write.
    pub(crate) fn write(&self, turn: &mut Turn, mut write: Write, options: &Options) -> Result<()> {
        let (queue, tables) = (
            self.group.queue_for(options),
            [self].into_iter().chain(write.states),
        );
        let held: Vec<Held> = tables
            .map(|table| table.hold_in(turn, &write.what, Access::Write))
            .collect::<Result<_>>()?;
        let (stores, store): (Vec<&Store>, _) =
            (held.iter().map(|held| &***held).collect(), &held[0]);
        write
            .update
            .states
            .iter_mut()
            .zip(&stores[1..])
            .for_each(|(base, state)| *base = state.own_base());
        let routed = self.group.size() > 1 && !(write.unique && store.all_mapped);
        let batch = turn.check(
            &write.what,
            self.prepare(store, &queue, &write, routed, options.padding),
        )?;
        turn.connect(&self.core.islands)?;
        turn.call(&write.what, |call, lane| {
            self.begin_write(&stores, &queue, &batch)?;
            if routed {
                let combine = Combine::new(write.update, self.core.dtype, self.core.dim);
                let values = write.values.dense(self.core.dim);
                RoutedWrite {
                    table: &self.core,
                    store,
                    combine,
                    batch: &batch,
                    values,
                }
                .run(call, &self.group, lane, queue)?;
            } else {
                self.write_unrouted(call, lane, store, &batch, &write)?;
            }
            if let Some(cache) = &store.cache {
                let steps = !matches!(write.update.formula, Formula::Store | Formula::Add);
                let most = call
                    .agree(Ok(Vote {
                        load: write.ids.len() as u64,
                        ..Vote::default()
                    }))?
                    .load;
                cache.clear(
                    &queue,
                    if steps {
                        0
                    } else {
                        most * self.group.size() as u64
                    },
                )?;
            }
            self.end_write(&stores, &queue, &batch)?;
            if self.group.size() > 1 {
                queue.mark()?.reached(call)?;
            }
            tracing::debug_span!("fence").in_scope(|| call.fence())
        })
    }

    fn write_unrouted(
        &self,
        call: &Arc<Call>,
        lane: &Lane,
        store: &Store,
        batch: &Batch,
        write: &Write,
    ) -> Result<()> {
        let (_scratch, bad) = self
            .group
            .0
            .scratch
            .borrow(&batch.queue, |c| c.take(1))
            .or_else(|error| call.settle(Err(error)))?;
        if !batch.checked {
            batch.check(store, bad, Span::default())?;
        }
        // Alone, a rank need not wait for the check: its kernels do nothing after a bad id.
        let (alone, apply) = (self.group.size() == 1, || {
            self.write_in_place(store, batch, write, bad)
        });
        batch.agree(
            call,
            lane,
            store,
            bad,
            || if alone { apply() } else { Ok(()) },
        )?;
        if alone { Ok(()) } else { apply() }
    }

    fn begin_write(&self, stores: &[&Store], queue: &Queue, batch: &Batch) -> Result<()> {
        stores
            .iter()
            .try_for_each(|store| store.before_write(queue))?;
        // The CPU is about to write, after all that the caller has queued.
        if batch.queue.gpu().is_none() {
            queue.drain()
        } else {
            Ok(())
        }
    }

    fn end_write(&self, stores: &[&Store], queue: &Queue, batch: &Batch) -> Result<()> {
        self.core
            .counters
            .written
            .fetch_add(batch.ids.len() as u64, Relaxed);
        stores
            .iter()
            .try_for_each(|store| store.uses.after_write(queue))?;
        // A host view has no stream to wait in.
        if stores[0].on_host() {
            queue.drain()
        } else {
            Ok(())
        }
    }

    /// Writes rows that are all mapped. Unless the batch is checked, `bad` is the outcome of its check.
    fn write_in_place(
        &self,
        store: &Store,
        batch: &Batch,
        write: &Write,
        bad: Span<u32>,
    ) -> Result<()> {
        let (queue, core, len) = (&batch.queue, &self.core, batch.ids.len());
        let (combine, bad) = (
            Combine::new(write.update, core.dtype, core.dim),
            if batch.checked { Span::default() } else { bad },
        );
        // Host values reach a GPU piece by piece, in order. An optimizer must see each row once.
        let piecewise = !write.values.is_in(queue)
            && matches!(write.update.formula, Formula::Store | Formula::Add);
        windows(
            len,
            if piecewise {
                WINDOW_BYTES / (core.dim * write.values.dtype.size())
            } else {
                len
            },
        )
        .try_for_each(|window| {
            let (ids, len, table) = (
                batch.window(window.clone()).ids,
                window.len(),
                store.map(queue),
            );
            let values = Staged::copy(
                &self.group,
                queue,
                queue,
                write.values.rows(window, core.dim),
            )?;
            let values = values.array.dense(core.dim);
            if write.unique {
                return queue.copy_rows(
                    values,
                    Rows::by_id(table, ids, Span::default())
                        .unless(bad)
                        .of(core.dtype),
                    len,
                    core.dim,
                );
            }
            let (_scratch, (keys, distinct, dedup, merge)) =
                self.group.0.scratch.borrow(queue, |c| {
                    (
                        c.take(len),
                        Distinct::carve(c, len),
                        DedupSpace::carve(c, queue, len),
                        MergeSpace::carve(c, len, &combine),
                    )
                })?;
            queue.run(&Locate {
                ids,
                table,
                keys,
                ..Locate::default()
            })?;
            let distinct = dedup.run(queue, keys, core.rows(), distinct)?;
            merge
                .merge(queue, combine, distinct.inverse, values, None)?
                .apply(
                    len,
                    Rows::by_key(table, distinct.keys)
                        .unless(bad)
                        .of(core.dtype),
                )
        })
    }
}
