//! The writes of scatters: in place, or through the exchange.

use super::fetch::ensure_not_captured;
use super::{Access, Table, Writing};
use crate::Result;
use crate::backend::ops::{FaultPair, Few, Formula, Locate};
use crate::backend::{Array, Lease, Queue};
use crate::exchange::{self, Combine, Direct, Updates};
use crate::group::{Collective, Guard, Options};
use crate::memory::{Carver, SpanMut};
use crate::storage::{AccessPath, Batch, LocalWrite, RowWriter};
use std::sync::atomic::Ordering::Relaxed;
use wholemem_comm::{FORK_ADVICE, ensure};

/// One rank's part of a write.
pub(super) struct Write<'a> {
    pub table: &'a Table,
    pub formula: Formula,
    pub unique: bool,
    pub ids: Array<'a>,
    pub values: Array<'a>,
    pub options: Options,
}

/// Who writes a row, in a write that waits.
#[derive(Clone, Copy, PartialEq)]
enum Writer {
    /// The rank that has its values.
    Caller,
    /// Its owner, to which the exchange brings them.
    Owner,
}

/// A write that this rank has checked, and holds the store for.
pub(super) struct PreparedWrite<'a> {
    write: Write<'a>,
    writing: Writing<'a>,
    queue: Queue,
    batch: Batch<'a>,
    writer: Writer,
    /// Whether this rank can do without waiting, and is asked to.
    deferred: bool,
}

/// A batch's rows with their keys.
struct Located {
    updates: Updates,
    bad: SpanMut<u32>,
    _scratch: Lease,
}

/// Makes a write that involves no other rank.
pub(super) fn one_sided(write: Write) -> Result<()> {
    let table = write.table;
    let layout = table.layout();
    ensure!(
        layout.is_one_sided(),
        Unsupported,
        "a one-sided write needs the continuous or chunked layout, not {layout}"
    );
    ensure!(
        !table.spec().cached,
        Unsupported,
        "a cached table takes no one-sided write, which would leave old rows in the caches"
    );
    ensure!(
        !table.group.comm().forked(),
        Unsupported,
        "a forked process cannot write a table: {FORK_ADVICE}"
    );
    table.group.comm().check()?;
    let writing = Writing::of(table, table.core.hold(Access::Write)?)?;
    let prepared = PreparedWrite::check(write, writing, Writer::Caller)?;
    prepared.begin()?;
    prepared.local().run_one_sided()?;
    prepared.end(false)
}

/// Checks that the table's encoding, if it has one, takes the write.
fn check_encoding(write: &Write, queue: &Queue) -> Result<()> {
    if write.formula == Formula::Add {
        let cannot = "takes no scatter-add, which would round the whole row again each time";
        return write.table.ensure_plain(cannot);
    }
    let spec = write.table.spec();
    let checked = spec.check_encodable(queue, write.values, 0, |_| true);
    if checked.is_ok() || !write.options.padding {
        return checked;
    }
    // The row of an id that is skipped may hold anything.
    let ids = queue.cast_to_vec::<i64>(write.ids)?;
    spec.check_encodable(queue, write.values, 0, |position| ids[position] >= 0)
}

impl<'a> PreparedWrite<'a> {
    /// The preparation of a collective write.
    pub fn new(call: &Collective, write: Write<'a>) -> Result<Self> {
        let writing = Writing::hold(call, write.table)?;
        let conflict_free = write.unique && writing.store.path != AccessPath::Exchange;
        let writer = match call.group().size() == 1 || conflict_free {
            true => Writer::Caller,
            false => Writer::Owner,
        };
        let island = &write.table.spec().island;
        let prepared = Self::check(write, writing, writer)?;
        exchange::connect(call, island)?;
        Ok(prepared)
    }

    /// Checks a write, and puts its ids where the work will be done.
    fn check(write: Write<'a>, writing: Writing<'a>, writer: Writer) -> Result<Self> {
        let store = &writing.store;
        let queue = write.table.group.queue_for(&write.options);
        store.check_arrays(&queue, write.ids, write.values, "values")?;
        store.take_fault()?;
        ensure_not_captured(&queue)?;
        check_encoding(&write, &queue)?;
        // The CPU takes host values, unless they go straight to rows that a GPU holds.
        let cpu_reaches = store.on_host() && store.write_back.is_none();
        let worker = match writer == Writer::Owner || cpu_reaches {
            true => write.values.queue(&queue),
            false => queue,
        };
        let batch = Batch::new(store, &queue, worker, write.ids, write.options.padding)?;
        let deferred = write.options.deferred && write.values.is_in(&queue);
        Ok(Self {
            write,
            writing,
            queue,
            batch,
            writer,
            deferred,
        })
    }

    /// The body of a collective write, which holds the call's first agreement.
    pub fn run(self, call: &Collective) -> Result<()> {
        let store = &self.writing.store;
        let is_alone = call.group().size() == 1;
        self.begin()?;
        if is_alone && self.deferred && !self.batch.checked {
            self.local().run_deferred(call)?;
            self.clear_cache(call)?;
            return self.end(true);
        }
        if !is_alone
            && store.spec.island.is_whole_group()
            && let Some(direct) = Direct::agree(call, self.queue, self.direct_bound())?
        {
            return self.run_directly(call, direct);
        }
        match self.writer {
            Writer::Caller => {
                let write = |bad| self.local().run_unless(bad);
                self.batch.agree_then(call, store, write)?;
            }
            Writer::Owner => self.send_to_owners(call)?,
        }
        self.clear_cache(call)?;
        self.end(false)?;
        if !is_alone {
            self.queue.mark()?.reached(call)?;
        }
        store.fence(call)
    }

    fn local(&self) -> LocalWrite<'_> {
        LocalWrite {
            store: &self.writing.store,
            batch: &self.batch,
            values: self.write.values,
            formula: self.write.formula,
            unique: self.write.unique,
        }
    }

    fn combine(&self) -> Combine {
        Combine::new(self.write.formula, self.writing.store.spec.format)
    }

    /// The keys that this rank would show in a direct exchange, if it can take part in one.
    fn direct_bound(&self) -> Option<usize> {
        let table = self.write.table;
        let bound = self.batch.len().min(table.rows() as usize);
        let fits = Direct::takes_write(&table.group, bound, self.combine());
        (self.batch.len() == 0 || self.deferred && fits).then_some(bound)
    }

    /// Finds the keys of the batch, which is empty or lies in the memory of `queue`.
    /// A bad id also goes to `fault`, if that is present.
    fn locate(&self, queue: Queue, fault: SpanMut<u64>) -> Result<Located> {
        let store = &self.writing.store;
        let layout = |carver: &mut Carver| (carver.take(1), carver.take(self.batch.len()));
        let (scratch, (bad, keys)) = self.write.table.group.scratch().borrow(&queue, layout)?;
        queue.fill(bad, 0xff)?;
        queue.run(&Locate {
            ids: self.batch.ids(),
            table: store.map(&queue),
            keys,
            bad,
            fault,
            ..Locate::default()
        })?;
        Ok(Located {
            updates: Updates {
                keys: keys.shared(),
                rows: self.write.values.dense(store.spec.format.dim),
                queue,
                combine: self.combine(),
            },
            bad,
            _scratch: scratch,
        })
    }

    fn row_writer(&self) -> RowWriter<'_> {
        RowWriter {
            store: &self.writing.store,
            queue: self.queue,
        }
    }

    fn run_directly(&self, call: &Collective, mut direct: Direct) -> Result<()> {
        let store = &self.writing.store;
        let located = self.locate(self.queue, store.fault(FaultPair::IdOfWrite))?;
        let guard = Guard {
            bad: located.bad,
            ..Guard::default()
        };
        call.publish(&self.queue, Few::one(store.source(&self.queue)), guard)?;
        direct.write(
            &store.key_space(),
            &self.row_writer(),
            located.updates,
            guard,
        )?;
        self.clear_cache(call)?;
        direct.finish_writes()?;
        self.end(self.deferred)
    }

    fn send_to_owners(&self, call: &Collective) -> Result<()> {
        let located = self.locate(self.batch.queue, SpanMut::default())?;
        exchange::write(
            call,
            self.queue,
            self.writing.store.key_space(),
            &self.row_writer(),
            located.updates,
            located.bad.shared(),
            |position| self.batch.bad_id(position),
        )
    }

    fn clear_cache(&self, call: &Collective) -> Result<()> {
        let Some(cache) = &self.writing.store.cache else {
            return Ok(());
        };
        let longest_batch = call.maximum(self.batch.len() as u64)?;
        cache.clear(&self.queue, longest_batch * call.group().size() as u64)
    }

    fn begin(&self) -> Result<()> {
        Writing::begin(&[&self.writing], &self.queue)?;
        // The CPU is about to write, after all that the caller has queued.
        if !self.batch.queue.is_gpu() && self.batch.len() > 0 {
            self.queue.drain()?;
        }
        Ok(())
    }

    fn end(&self, deferred: bool) -> Result<()> {
        let written = &self.writing.store.counters.written;
        written.fetch_add(self.batch.len() as u64, Relaxed);
        Writing::end(&[&self.writing], &self.queue, deferred)
    }
}
