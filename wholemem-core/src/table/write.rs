//! The writes of scatters and optimizer steps: in place, or through the exchange.

use super::fetch::ensure_not_captured;
use super::hold::Held;
use super::{Access, Table};
use crate::Result;
use crate::backend::ops::{Formula, Update};
use crate::backend::{Array, Queue};
use crate::exchange::{self, Combine, Updates};
use crate::group::{Collective, Options};
use crate::storage::{AccessPath, Batch, LocalWrite, RowWriter, Shares, Store};
use std::sync::atomic::Ordering::Relaxed;
use wholemem_comm::{FORK_ADVICE, ensure};

/// One rank's part of a write.
pub(crate) struct Write<'a> {
    pub table: &'a Table,
    /// The tables that an optimizer changes along with the rows.
    pub states: &'a [Table],
    pub update: Update,
    pub unique: bool,
    pub ids: Array<'a>,
    pub values: Array<'a>,
    /// Whoever gives any has checked them, with the ids and values.
    pub shares: Shares,
    pub options: Options,
}

/// Who writes a row.
#[derive(Clone, Copy, PartialEq)]
enum Writer {
    /// The rank that has its values.
    Caller,
    /// Its owner, to which the exchange brings them.
    Owner,
}

/// A write that this rank has checked, and holds the stores for.
pub(crate) struct PreparedWrite<'a> {
    write: Write<'a>,
    /// The table's, and then those of the states.
    stores: Vec<Held>,
    queue: Queue,
    batch: Batch<'a>,
    writer: Writer,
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
    let stores = vec![table.core.hold(Access::Write)?];
    let prepared = PreparedWrite::check(write, stores, Writer::Caller)?;
    prepared.begin()?;
    prepared.local().run_one_sided()?;
    prepared.end()
}

/// Checks that this handle may write the rows of `store`.
pub(super) fn ensure_writable(table: &Table, store: &Store) -> Result<()> {
    store.own_shard()?;
    ensure!(
        !table.spec().cached || table.at_home(),
        Unsupported,
        "a cached table is written on its own group, not on a duplicate"
    );
    Ok(())
}

/// Checks that the table's encoding, if it has one, takes the write.
fn check_encoding(write: &Write, queue: &Queue) -> Result<()> {
    if write.update.formula == Formula::Add {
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
    pub fn new(call: &Collective, mut write: Write<'a>) -> Result<Self> {
        let mut stores = vec![write.table.hold_in(call, Access::Write)?];
        for (base, state) in write.update.states.iter_mut().zip(write.states) {
            let store = state.hold_in(call, Access::Write)?;
            *base = store.own_map()?.base;
            stores.push(store);
        }
        let conflict_free = write.unique && stores[0].path != AccessPath::Exchange;
        let writer = match call.group().size() == 1 || conflict_free {
            true => Writer::Caller,
            false => Writer::Owner,
        };
        let island = &write.table.spec().island;
        let prepared = Self::check(write, stores, writer)?;
        exchange::connect(call, island)?;
        Ok(prepared)
    }

    /// Checks a write, and puts its ids where the work will be done.
    fn check(write: Write<'a>, stores: Vec<Held>, writer: Writer) -> Result<Self> {
        let store = &stores[0];
        let queue = write.table.group.queue_for(&write.options);
        if write.shares.rows.is_null() {
            store.check_arrays(&queue, write.ids, write.values, "values")?;
        }
        ensure_writable(write.table, store)?;
        store.take_fault()?;
        ensure_not_captured(&queue)?;
        check_encoding(&write, &queue)?;
        // The CPU takes host values, unless they go straight to rows on a GPU.
        let worker = match writer == Writer::Owner || store.on_host() {
            true => write.values.queue(&queue),
            false => queue,
        };
        let batch = Batch::new(store, &queue, worker, write.ids, write.options.padding)?;
        Ok(Self {
            write,
            stores,
            queue,
            batch,
            writer,
        })
    }

    /// The body of a collective write, which holds the call's first agreement.
    pub fn run(self, call: &Collective) -> Result<()> {
        let store = &self.stores[0];
        self.begin()?;
        match self.writer {
            Writer::Caller => {
                let write = |bad| self.local().run_unless(bad);
                self.batch.agree_then(call, store, write)?;
            }
            Writer::Owner => self.send_to_owners(call)?,
        }
        self.clear_cache(call)?;
        self.end()?;
        if call.group().size() > 1 {
            self.queue.mark()?.reached(call)?;
        }
        store.fence(call)
    }

    fn local(&self) -> LocalWrite<'_> {
        LocalWrite {
            store: &self.stores[0],
            batch: &self.batch,
            values: self.write.values,
            shares: self.write.shares,
            update: self.write.update,
            unique: self.write.unique,
        }
    }

    fn send_to_owners(&self, call: &Collective) -> Result<()> {
        let store = &self.stores[0];
        let batch = &self.batch;
        let format = store.spec.format;
        let updates = Updates {
            rows: self.write.shares.of(self.write.values, format.dim),
            len: batch.len(),
            queue: batch.queue,
            combine: Combine::new(self.write.update, format),
        };
        let service = RowWriter { store, batch };
        let bad_id = |position| batch.bad_id(position);
        exchange::write(
            call,
            self.queue,
            store.key_space(),
            &service,
            updates,
            bad_id,
        )
    }

    fn clear_cache(&self, call: &Collective) -> Result<()> {
        let Some(cache) = &self.stores[0].cache else {
            return Ok(());
        };
        let longest_batch = call.maximum(self.batch.len() as u64)?;
        let written = match self.write.update.formula {
            Formula::Store | Formula::Add => longest_batch * call.group().size() as u64,
            // The next step would undo a refill.
            _ => 0,
        };
        cache.clear(&self.queue, written)
    }

    fn begin(&self) -> Result<()> {
        for store in &self.stores {
            store.before_write(&self.queue)?;
        }
        // The CPU is about to write, after all that the caller has queued.
        if !self.batch.queue.is_gpu() {
            self.queue.drain()?;
        }
        Ok(())
    }

    fn end(&self) -> Result<()> {
        for table in [self.write.table].into_iter().chain(self.write.states) {
            table.core.version.fetch_add(1, Relaxed);
        }
        let written = &self.stores[0].counters.written;
        written.fetch_add(self.batch.len() as u64, Relaxed);
        for store in &self.stores {
            store.uses.after_write(&self.queue)?;
        }
        // A host view has no stream to wait in.
        if self.stores[0].on_host() {
            self.queue.drain()?;
        }
        Ok(())
    }
}
