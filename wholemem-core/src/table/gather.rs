//! Gathers: one-sided, or collective through the exchange.

use super::batch::Staged;
use super::cache::HotRows;
use super::{Access, Batch, Held, Store, Table};
use crate::backend::Queue;
use crate::backend::array::{windows, zeroed};
use crate::backend::transfer::WINDOW_BYTES;
use crate::exchange::{Gather, Target, min_capacity};
use crate::group::{Lane, Request, Turn};
use crate::memory::Span;
use crate::{Array, ArrayMut, DType, Element, Options, Result};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use wholemem_comm::{Call, ensure};

/// The most tables on one route, whose numbers must fit a join's notice.
const MAX_SHARED: usize = 16;

impl Table {
    /// The rows of `ids`, back to back, cast to `T`. Collective unless the layout is one-sided.
    pub fn gather<'a, T: Element>(&self, ids: impl Into<Array<'a>>) -> Result<Vec<T>> {
        let ids = ids.into();
        let mut out = zeroed(ids.len().saturating_mul(self.dim()))
            .map_err(|error| self.refuse_gather(error))?;
        self.gather_into(ids, &mut out).map(|()| out)
    }

    /// As [`Table::gather`], into the caller's memory. A device output is written in stream order.
    pub fn gather_into<'a, 'b>(
        &self,
        ids: impl Into<Array<'a>>,
        out: impl Into<ArrayMut<'b>>,
    ) -> Result<()> {
        self.gather_with(ids, out, &Options::default())
    }

    /// As [`Table::gather_into`], with options.
    pub fn gather_with<'a, 'b>(
        &self,
        ids: impl Into<Array<'a>>,
        out: impl Into<ArrayMut<'b>>,
        options: &Options,
    ) -> Result<()> {
        let (ids, out) = (ids.into(), out.into().0);
        if !self.core.layout.is_one_sided() {
            let mut turn = self.group.turn(&Request::Gather(vec![self.core.id]))?;
            return Self::gather_collective(
                &mut turn,
                std::slice::from_ref(self),
                ids,
                &[out],
                options,
            );
        }
        let gather = || {
            let store = self.hold_for_reading()?;
            self.gather_one_sided(
                &store,
                &self.group.queue_for(options),
                ids,
                out,
                options.padding,
            )
        };
        gather().map_err(|error| error.prefixed(format_args!("gather from {}", self.core.name)))
    }

    /// Gathers the same ids from several tables. Collective tables without a cache that share a partition,
    /// layout and location, such as features and labels, are routed once for all of them.
    pub fn gather_many<'a>(
        ids: impl Into<Array<'a>>,
        targets: Vec<(&Table, ArrayMut)>,
        options: &Options,
    ) -> Result<()> {
        let (ids, (tables, outs)): (_, (Vec<_>, Vec<_>)) = (
            ids.into(),
            targets
                .into_iter()
                .map(|(table, out)| (table.clone(), out.0))
                .unzip(),
        );
        if !Self::share_a_route(&tables) {
            return tables
                .iter()
                .zip(outs)
                .try_for_each(|(table, out)| table.gather_with(ids, ArrayMut(out), options));
        }
        let mut turn = tables[0].group.turn(&Request::Gather(
            tables.iter().map(|table| table.core.id).collect(),
        ))?;
        Self::gather_collective(&mut turn, &tables, ids, &outs, options)
    }

    fn share_a_route(tables: &[Table]) -> bool {
        let Some(Table { core: first, group }) = tables.first() else {
            return false;
        };
        let alike = |Table { core, group: other }: &Table| {
            (
                core.layout,
                core.location,
                &core.shards,
                core.dedup,
                core.cached,
            ) == (
                first.layout,
                first.location,
                &first.shards,
                first.dedup,
                false,
            ) && Arc::ptr_eq(&group.0, &other.0)
        };
        let row_bytes = tables
            .iter()
            .map(|table| table.core.row_bytes().max(256))
            .sum();
        !first.layout.is_one_sided()
            && tables.len() <= MAX_SHARED
            && tables.iter().all(alike)
            && min_capacity(&first.islands, group.0.settings.buffer_bytes, row_bytes).is_ok()
    }

    /// The error of a gather that this rank cannot begin, which its peers get too if they take part.
    pub(crate) fn refuse_gather(&self, error: crate::Error) -> crate::Error {
        if self.core.layout.is_one_sided() {
            error
        } else {
            self.group.refuse(error)
        }
    }

    pub(crate) fn hold_for_reading(&self) -> Result<Held> {
        let store = self.core.hold(Access::Read)?;
        self.group.0.comm.check()?;
        if self.group.0.comm.forked() {
            store.check_fork(&self.group)?;
        }
        store.take_fault().map(|()| store)
    }

    pub(crate) fn cache_of<'s>(&self, store: &'s Store) -> Option<&'s HotRows> {
        store.cache.as_ref().filter(|_| {
            self.at_home() && self.core.edits.current().is_none() && !self.group.0.comm.forked()
        })
    }

    pub(crate) fn gather_one_sided(
        &self,
        store: &Store,
        queue: &Queue,
        ids: Array,
        out: Array,
        padding: bool,
    ) -> Result<()> {
        self.check_arrays(queue, &ids, &out, "output rows")?;
        self.core
            .counters
            .requested
            .fetch_add(ids.len() as u64, Relaxed);
        self.warm_alone(store, queue)?;
        if out.is_in(queue) {
            return self.read_alone(
                store,
                &Batch::new(self, queue, *queue, ids, padding)?,
                out,
                store.fault,
            );
        }
        let (batch, dim) = (
            Batch::new(self, queue, queue.host(), ids, padding)?,
            self.core.dim,
        );
        if store.on_host() && (store.files.is_none() || store.cache.is_none()) {
            return self.read_alone(store, &batch, out, Span::default());
        }
        windows(ids.len(), WINDOW_BYTES / (dim * out.dtype.size())).try_for_each(|window| {
            let out = out.rows(window.clone(), dim);
            let (batch, room) = (
                Batch::new(self, queue, *queue, batch.array.rows(window, 1), padding)?,
                Staged::room(&self.group, queue, out)?,
            );
            self.read_alone(store, &batch, room.array, Span::default())?;
            room.deliver(queue, out)
        })
    }

    /// Runs `gather` over the ids of a fixed cache, if it is due to be filled, and says nothing of it in the counts.
    fn warm(
        &self,
        store: &Store,
        queue: &Queue,
        mut gather: impl FnMut(Array, Array) -> Result<bool>,
    ) -> Result<()> {
        let Some(keys) = self.cache_of(store).and_then(HotRows::due_keys) else {
            return Ok(());
        };
        let (mut ids, window) = (
            keys.map(|key| self.core.shards.id_of_key(key) as i64),
            (WINDOW_BYTES / self.core.row_bytes()).clamp(1, 1 << 18),
        );
        loop {
            let ids: Vec<i64> = ids.by_ref().take(window).collect();
            let room = Staged::new(
                &self.group,
                queue,
                ids.len() * self.core.dim,
                self.core.dtype,
            );
            let more = room.and_then(|room| gather((&ids).into(), room.array));
            if !more.inspect_err(|_| store.cache.iter().for_each(HotRows::still_due))? {
                return Ok(());
            }
        }
    }

    pub(crate) fn warm_alone(&self, store: &Store, queue: &Queue) -> Result<()> {
        self.warm(store, queue, |ids, out| {
            self.read_alone(
                store,
                &Batch::new(self, queue, *queue, ids, false)?,
                out,
                Span::default(),
            )
            .map(|()| ids.len() > 0)
        })
    }

    pub(crate) fn warm_together(&self, turn: &mut Turn, store: &Held, queue: &Queue) -> Result<()> {
        if store.all_mapped {
            return self.warm_alone(store, queue);
        }
        let what = format!("fill the cache of {}", self.core.name);
        self.warm(store, queue, |ids, out| {
            let more = turn.max(&what, ids.len() as u64)? > 0;
            let batch = turn.check(&what, Batch::new(self, queue, *queue, ids, false))?;
            turn.call(&what, |call, lane| {
                Gather::start(
                    call,
                    &self.group,
                    lane,
                    &batch,
                    vec![self.target(call, store, out, false)],
                    false,
                )?
                .finish(lane)
            })?;
            Ok(more)
        })
    }

    fn target(&self, call: &Call, store: &Held, out: Array, exact: bool) -> Target {
        // The cache holds rows as they have travelled.
        let cache = self.cache_of(store).filter(|_| !exact);
        Target {
            table: self.core.clone(),
            store: Arc::clone(store),
            wire: if exact {
                self.core.dtype
            } else {
                self.core.wire
            },
            cache: cache
                .map(|cache| cache.batch(call.number()))
                .unwrap_or_default(),
            private_cache: cache.is_some_and(|cache| cache.private),
            out: out.dense(self.core.dim),
        }
    }

    /// Takes part in the other ranks' gather, with no ids.
    pub(crate) fn serve_gather(turn: &mut Turn, tables: &[Table]) -> Result<()> {
        let outs: Vec<_> = tables
            .iter()
            .map(|table| Array::empty(table.dtype()))
            .collect();
        let none = Array::empty(DType::I64);
        while Self::gather_piece(turn, tables, none, &outs, &Options::default(), false)? {}
        Ok(())
    }

    fn gather_collective(
        turn: &mut Turn,
        tables: &[Table],
        ids: Array,
        outs: &[Array],
        options: &Options,
    ) -> Result<()> {
        if Self::gather_piece(turn, tables, ids, outs, options, false)? {
            Self::serve_gather(turn, tables)?;
        }
        Ok(())
    }

    /// One call of a collective gather. `more` says that this rank has further pieces, and the result
    /// that some rank has.
    pub(crate) fn gather_piece(
        turn: &mut Turn,
        tables: &[Table],
        ids: Array,
        outs: &[Array],
        options: &Options,
        more: bool,
    ) -> Result<bool> {
        let queue = turn.group.queue_for(options);
        let collective = Collective::prepare(turn, tables, &queue, ids, outs, options)?;
        let continues = turn.call(&collective.what, |call, lane| {
            if more {
                call.ask_to_continue();
            }
            if let Some(gather) = collective.start(call, lane, false)? {
                gather.finish(lane)?;
            }
            Ok(call.continues())
        })?;
        for (room, &out) in collective.rooms.into_iter().zip(outs) {
            room.deliver(&queue, out)?;
        }
        Ok(continues)
    }
}

/// A collective gather that this rank is ready for.
pub(crate) struct Collective<'a> {
    pub what: String,
    tables: &'a [Table],
    pub stores: Vec<Held>,
    batch: Batch<'a>,
    rooms: Vec<Staged<'a>>,
    exact: bool,
}

impl<'a> Collective<'a> {
    pub fn prepare(
        turn: &mut Turn,
        tables: &'a [Table],
        queue: &Queue,
        ids: Array<'a>,
        outs: &[Array<'a>],
        options: &Options,
    ) -> Result<Self> {
        let names: Vec<&str> = tables
            .iter()
            .map(|table| table.core.name.as_str())
            .collect();
        let what = format!("gather from {}", names.join(" and "));
        let stores: Vec<Held> = tables
            .iter()
            .map(|table| table.hold_in(turn, &what, Access::Read))
            .collect::<Result<_>>()?;
        let prepare = || {
            ensure!(
                !queue.stream().map_or(Ok(false), |s| s.is_capturing())?,
                Unsupported,
                "only one-sided gathers can be captured in a CUDA graph"
            );
            tables
                .iter()
                .zip(outs)
                .try_for_each(|(table, out)| table.check_arrays(queue, &ids, out, "output rows"))?;
            let rooms = outs
                .iter()
                .map(|&out| Staged::room(&tables[0].group, queue, out))
                .collect::<Result<_>>()?;
            Ok((
                Batch::new(&tables[0], queue, *queue, ids, options.padding)?,
                rooms,
            ))
        };
        let (batch, rooms) = turn.check(&what, prepare())?;
        turn.connect(&tables[0].core.islands)?;
        for (table, store) in tables.iter().zip(&stores) {
            table.warm_together(turn, store, queue)?;
            table
                .core
                .counters
                .requested
                .fetch_add(ids.len() as u64, Relaxed);
        }
        Ok(Self {
            what,
            tables,
            stores,
            batch,
            rooms,
            exact: options.exact,
        })
    }

    /// Gives what is left to do, if rows have to travel.
    pub fn start(&self, call: &Arc<Call>, lane: &Lane, more_to_do: bool) -> Result<Option<Gather>> {
        let (batch, group, store) = (&self.batch, &self.tables[0].group, &self.stores[0]);
        let parts = || self.tables.iter().zip(&self.stores).zip(&self.rooms);
        if !store.all_mapped {
            let targets = parts()
                .map(|((table, store), room)| table.target(call, store, room.array, self.exact))
                .collect();
            return Gather::start(call, group, lane, batch, targets, more_to_do).map(Some);
        }
        let (_scratch, bad) = group
            .0
            .scratch
            .borrow(&batch.queue, |c| c.take(1))
            .or_else(|error| call.settle(Err(error)))?;
        if !batch.checked {
            batch.check(store, bad, Span::default())?;
        }
        let read = || {
            parts().try_for_each(|((table, store), room)| {
                table.read_alone(store, batch, room.array, Span::default())
            })
        };
        // A peer may have written its shard through a view, on its way to this call.
        let alone = group.size() == 1;
        batch.agree(
            call,
            lane,
            store,
            bad,
            || if alone { read() } else { Ok(()) },
        )?;
        if alone {
            Ok(None)
        } else {
            read().map(|()| None)
        }
    }
}
