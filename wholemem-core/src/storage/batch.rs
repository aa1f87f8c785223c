//! A call's arrays, checked and brought to where the back end can reach them.

use super::Table;
use crate::backend::Queue;
use crate::backend::ops::{Bucket, Ids, Locate, NO_INDEX};
use crate::base::limits::check_batch;
use crate::group::Lane;
use crate::memory::{Lease, Span};
use crate::{Array, DType, Error, Group, Result};
use wholemem_comm::{Call, ensure, error};

pub(crate) fn bad_id(id: i64, position: usize, rows: u64) -> Error {
    let hint = if id < 0 {
        ": ids do not count from the end"
    } else {
        ""
    };
    error!(
        OutOfRange,
        "id {id} at position {position} is out of range for a table of {rows} rows{hint}"
    )
}

/// An array in a queue's own memory: the caller's, or a stand-in for it.
pub(crate) struct Staged<'a> {
    pub array: Array<'a>,
    scratch: Option<Lease>,
}

impl<'a> Staged<'a> {
    pub fn new(group: &Group, queue: &Queue, len: usize, dtype: DType) -> Result<Self> {
        let (lease, bytes) = group
            .0
            .scratch
            .borrow(queue, |c| c.take(len * dtype.size()))?;
        Ok(Self {
            array: Array::in_queue(bytes, dtype, queue),
            scratch: Some(lease),
        })
    }

    /// Room for what is to end up in `array`.
    pub fn room(group: &Group, queue: &Queue, array: Array<'a>) -> Result<Self> {
        if array.is_in(queue) {
            Ok(Self {
                array,
                scratch: None,
            })
        } else {
            Self::new(group, queue, array.len(), array.dtype)
        }
    }

    /// The content of `array`. `mover` is the caller's queue, which `queue` is or is the host of.
    pub fn copy(group: &Group, mover: &Queue, queue: &Queue, array: Array<'a>) -> Result<Self> {
        let staged = Self::room(group, queue, array)?;
        if staged.scratch.is_some() {
            mover.transfer(array, staged.array, 1)?;
        }
        Ok(staged)
    }

    /// Moves the content of [`Staged::room`] to its `array`.
    pub fn deliver(self, queue: &Queue, array: Array) -> Result<()> {
        if self.scratch.is_some() {
            queue.transfer(self.array, array, 1)
        } else {
            Ok(())
        }
    }
}

/// The ids of one call, in the memory of its queue.
pub(crate) struct Batch<'a> {
    pub queue: Queue,
    pub ids: Ids,
    /// Whether they are known to be good. Those on a GPU are not, until a kernel has seen them.
    pub(crate) checked: bool,
    pub(crate) array: Array<'a>,
    rows: u64,
    _scratch: [Option<Lease>; 2],
}

impl Table {
    /// Checks that `rows` has one row for each of `ids`, and that both lie where the group can use them.
    pub(crate) fn check_arrays(
        &self,
        queue: &Queue,
        ids: &Array,
        rows: &Array,
        what: &str,
    ) -> Result<()> {
        ensure!(
            matches!(ids.dtype, DType::I32 | DType::I64),
            InvalidInput,
            "ids are int32 or int64, not {}",
            ids.dtype
        );
        check_batch(ids.len())?;
        let (count, dim) = (ids.len(), self.core.dim);
        ensure!(
            rows.len() == count * dim,
            InvalidInput,
            "the {what} have {} elements, but {count} ids of {dim} columns need {}",
            rows.len(),
            count * dim
        );
        ids.check_device("ids", queue)?;
        rows.check_device(what, queue)
    }
}

impl<'a> Batch<'a> {
    /// `mover` is the caller's queue, which `queue` is or is the host of.
    pub fn new(
        table: &Table,
        mover: &Queue,
        queue: Queue,
        array: Array<'a>,
        padding: bool,
    ) -> Result<Self> {
        let (group, rows) = (&table.group, table.rows());
        let first = if queue.gpu().is_none() {
            Staged::copy(group, mover, &queue, array)?
        } else {
            Staged {
                array,
                scratch: None,
            }
        };
        let checked = first.array.gpu.is_none();
        if checked {
            let ids = Ids::new(first.array.bytes, array.dtype, padding);
            if let Some(position) = ids.first_bad(rows) {
                return Err(bad_id(ids.get(position), position, rows));
            }
        }
        let Staged { array, scratch } = Staged::copy(group, mover, &queue, first.array)?;
        Ok(Self {
            queue,
            ids: Ids::new(array.bytes, array.dtype, padding),
            checked,
            array,
            rows,
            _scratch: [first.scratch, scratch],
        })
    }

    /// Some of the ids. It lives no longer than `self`.
    pub(crate) fn window(&self, positions: std::ops::Range<usize>) -> Batch<'_> {
        let array = self.array.rows(positions, 1);
        Batch {
            ids: Ids::new(array.bytes, array.dtype, !self.ids.forbids(-1)),
            array,
            _scratch: [None, None],
            ..*self
        }
    }

    pub fn bad_id(&self, position: usize) -> Error {
        let mut id = [0i64];
        let copied = self.queue.transfer(
            self.array.rows(position..position + 1, 1),
            crate::ArrayMut::from(&mut id[..]).0,
            1,
        );
        copied
            .err()
            .unwrap_or_else(|| bad_id(id[0], position, self.rows))
    }

    /// Queues the check of ids that are not known to be good. It leaves the first bad position in `bad`,
    /// and, if given, an id in `fault`.
    pub(crate) fn check(
        &self,
        store: &super::Store,
        bad: Span<u32>,
        fault: Span<u64>,
    ) -> Result<()> {
        self.queue.fill(bad, 0xff)?;
        self.queue.run(&Locate {
            ids: self.ids,
            table: store.map(&self.queue),
            bad,
            fault,
            ..Locate::default()
        })
    }

    /// Waits for the queue as it stands, and agrees that no rank's word `bad` holds a position.
    /// What `meanwhile` queues keeps the GPU busy during the wait.
    pub(crate) fn agree(
        &self,
        call: &Call,
        lane: &Lane,
        store: &super::Store,
        bad: Span<u32>,
        meanwhile: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let (starts, report) = (store.map(&self.queue).starts, lane.report.words);
        if !self.checked {
            self.queue.run(&Bucket {
                keys: Span::default(),
                starts,
                bad,
                report,
            })?;
        }
        let (mark, queued) = (self.queue.mark()?, meanwhile());
        if !self.checked || call.comm().size() > 1 {
            mark.reached(call)?;
        }
        let position = if self.checked {
            NO_INDEX
        } else {
            report.get(starts.len()) as u32
        };
        call.settle(if position == NO_INDEX {
            queued
        } else {
            Err(self.bad_id(position as usize))
        })
    }
}
