//! A call's ids, checked and brought to where a queue can reach them.

use super::{Staged, Store};
use crate::backend::ops::{Bucket, Ids, Locate, NO_INDEX};
use crate::backend::{Array, ArrayMut, Queue};
use crate::base::{DType, check_batch};
use crate::group::Collective;
use crate::memory::{Span, SpanMut};
use crate::{Error, Result};
use std::ops::Range;
use wholemem_comm::{ensure, error};

pub(super) fn bad_id(id: i64, position: usize, rows: u64) -> Error {
    let hint = match id {
        ..0 => ": ids do not count from the end",
        _ => "",
    };
    error!(
        OutOfRange,
        "id {id} at position {position} is out of range for a table of {rows} rows{hint}"
    )
}

impl Store {
    /// Checks that `rows`, which the caller knows as `name`, has one row for each of `ids`, and
    /// that both lie where the group can use them.
    pub fn check_arrays(&self, queue: &Queue, ids: Array, rows: Array, name: &str) -> Result<()> {
        ensure!(
            matches!(ids.dtype, DType::I32 | DType::I64),
            InvalidInput,
            "ids are int32 or int64, not {}",
            ids.dtype
        );
        let count = ids.len();
        let dim = self.spec.format.dim;
        check_batch(count)?;
        ensure!(
            rows.len() == count * dim,
            InvalidInput,
            "the {name} have {} elements, but {count} ids of {dim} columns need {}",
            rows.len(),
            count * dim
        );
        ids.check_device("ids", queue)?;
        rows.check_device(name, queue)
    }
}

/// The ids of one call, in the memory of its queue.
pub(crate) struct Batch<'a> {
    pub queue: Queue,
    /// Whether they are known to be good. Those on a GPU are not, until a kernel has seen them.
    pub(super) checked: bool,
    pub(super) array: Array<'a>,
    pub(super) padding: bool,
    table_rows: u64,
    /// Holds the ids if the caller's lie elsewhere.
    _copy: Option<Staged<'a>>,
}

impl<'a> Batch<'a> {
    /// The ids for work in `queue`, which is the `caller`'s queue or else the CPU's.
    pub fn new(
        store: &Store,
        caller: &Queue,
        queue: Queue,
        ids: Array<'a>,
        padding: bool,
    ) -> Result<Self> {
        let table_rows = store.spec.rows();
        let check = |on_host: Array| {
            let ids = Ids::new(on_host.bytes, on_host.dtype, padding);
            match ids.first_bad(table_rows) {
                Some(position) => Err(bad_id(ids.get(position), position, table_rows)),
                None => Ok(()),
            }
        };
        let mut batch = Self {
            queue,
            checked: ids.gpu.is_none(),
            array: ids,
            padding,
            table_rows,
            _copy: None,
        };
        if batch.checked {
            check(ids)?;
        }
        if !ids.is_in(&queue) {
            let copy = Staged::new(&store.scratch, &queue, ids.len(), ids.dtype)?;
            caller.transfer(ids, copy.out, 1)?;
            batch.array = copy.out.shared();
            batch._copy = Some(copy);
        }
        if !batch.checked && !queue.is_gpu() {
            check(batch.array)?;
            batch.checked = true;
        }
        Ok(batch)
    }

    pub fn len(&self) -> usize {
        self.array.len()
    }

    pub(super) fn ids(&self) -> Ids {
        self.window(0..self.len())
    }

    pub(super) fn window(&self, positions: Range<usize>) -> Ids {
        let array = self.array.rows(positions, 1);
        Ids::new(array.bytes, array.dtype, self.padding)
    }

    /// The error for the id at `position`.
    pub fn bad_id(&self, position: usize) -> Error {
        let mut id = [0i64];
        let ArrayMut(out) = ArrayMut::from(&mut id[..]);
        let from = self.array.rows(position..position + 1, 1);
        match self.queue.transfer(from, out, 1) {
            Ok(()) => bad_id(id[0], position, self.table_rows),
            Err(error) => error,
        }
    }

    /// Queues the check of ids that are not known to be good. Gives the word in which it leaves the
    /// first bad position, or a null span if there is nothing to check. The id goes to `fault`.
    pub(super) fn queue_check(
        &self,
        store: &Store,
        bad: SpanMut<u32>,
        fault: SpanMut<u64>,
    ) -> Result<Span<u32>> {
        if self.checked {
            return Ok(Span::default());
        }
        self.queue.fill(bad, 0xff)?;
        self.queue.run(&Locate {
            ids: self.ids(),
            table: store.map(&self.queue),
            bad,
            fault,
            ..Locate::default()
        })?;
        Ok(bad.shared())
    }

    /// Holds the agreement that is due, on which no rank has a bad id, and runs `work` on mapped
    /// rows. `work` gets the word of [`Batch::queue_check`].
    pub fn agree_then(
        &self,
        call: &Collective,
        store: &Store,
        work: impl FnOnce(Span<u32>) -> Result<()>,
    ) -> Result<()> {
        let queue = &self.queue;
        let (_scratch, bad) = store.scratch.borrow(queue, |carver| carver.take(1))?;
        let bad = self.queue_check(store, bad, SpanMut::default())?;
        let starts = store.map(queue).starts;
        let report = call.report();
        if !self.checked {
            queue.run(&Bucket {
                keys: Span::default(),
                starts,
                bad,
                report,
            })?;
        }
        let raise_bad_id = || match report.shared().on_host().get(starts.len()) as u32 {
            position if position != NO_INDEX && !self.checked => {
                Err(self.bad_id(position as usize))
            }
            _ => Ok(()),
        };
        if call.group().size() > 1 {
            // A peer may have written its shard through a view, on its way to this call.
            queue.mark()?.reached(call)?;
            raise_bad_id()?;
            call.confirm()?;
            return work(bad);
        }
        if self.checked {
            return work(bad);
        }
        // Alone, a rank keeps its GPU busy during the wait. After a bad id, kernels write no row.
        let checked = queue.mark()?;
        let queued = work(bad);
        checked.reached(call)?;
        raise_bad_id()?;
        queued
    }
}
