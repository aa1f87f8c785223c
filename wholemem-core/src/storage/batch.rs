//! A call's ids, checked and brought to where a queue can reach them.

use super::{Spec, Staged, Store};
use crate::backend::ops::{Bucket, CheckShort, Few, Ids, Locate, NO_INDEX};
use crate::backend::{Array, ArrayMut, Queue};
use crate::base::{DType, check_batch};
use crate::group::{Collective, Guard};
use crate::memory::{Span, SpanMut};
use crate::{Error, Result};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::time::{Duration, Instant};
use wholemem_comm::ensure;

/// In the host word of a check: it has yet to run.
const UNREPORTED: u64 = u64::MAX;
const SPIN_FOR: Duration = Duration::from_micros(30);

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
    pub checked: bool,
    pub(super) array: Array<'a>,
    pub(super) padding: bool,
    spec: Arc<Spec>,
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
        let spec = &store.spec;
        let check = |on_host: Array| {
            let ids = Ids::new(on_host.bytes, on_host.dtype, padding);
            match ids.first_bad(spec.rows()) {
                Some(position) => Err(spec.bad_id(ids.get(position), position)),
                None => Ok(()),
            }
        };
        let mut batch = Self {
            queue,
            checked: ids.gpu.is_none(),
            array: ids,
            padding,
            spec: spec.clone(),
            _copy: None,
        };
        if batch.checked {
            check(ids)?;
        }
        if !ids.is_in(&queue) && ids.len() > 0 {
            ensure!(
                !caller.is_capturing()?,
                Unsupported,
                "a call in a CUDA graph needs its ids on the GPU"
            );
            let copy = Staged::new(&store.scratch, &queue, ids.len(), ids.dtype)?;
            caller.transfer(ids, copy.out, 1)?;
            batch.array = copy.out.shared();
            batch._copy = Some(copy);
        }
        if ids.len() == 0 {
            batch.array = Array::empty(ids.dtype);
            batch.checked = true;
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

    pub fn ids(&self) -> Ids {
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
            Ok(()) => self.spec.bad_id(id[0], position),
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

    /// Queues the same check, for the host.
    fn queue_report(&self, call: &Collective, store: &Store, bad: SpanMut<u32>) -> Result<Report> {
        let starts = store.map(&self.queue).starts;
        let report = call.report();
        let word = report.slice(starts.len()..starts.len() + 1);
        word.on_host().atomic(0).store(UNREPORTED, Relaxed);
        if self.len() <= CheckShort::MAX_IDS {
            self.queue.run(&CheckShort {
                ids: self.ids(),
                rows: store.spec.rows(),
                bad,
                report: word,
            })?;
        } else {
            self.queue.run(&Bucket {
                keys: Span::default(),
                starts,
                bad: self.queue_check(store, bad, SpanMut::default())?,
                report,
            })?;
        }
        Ok(Report {
            bad: bad.shared(),
            word,
        })
    }

    fn raise_reported(&self, report: Report) -> Result<()> {
        if report.word.is_null() {
            return Ok(());
        }
        match report.position() as u32 {
            NO_INDEX => Ok(()),
            position => Err(self.bad_id(position as usize)),
        }
    }

    /// Holds the agreement that is due, on which no rank has a bad id, and runs `work` on mapped
    /// rows. `work` gets the word of [`Batch::queue_check`]. Says whether any rank is
    /// [ahead](Collective::fence_queues).
    pub fn agree_then(
        &self,
        call: &Collective,
        store: &Store,
        work: impl FnOnce(Span<u32>) -> Result<()>,
    ) -> Result<bool> {
        let queue = &self.queue;
        let (_scratch, bad) = store.scratch.borrow(queue, |carver| carver.take(1))?;
        let report = match self.checked {
            true => Report::default(),
            false => self.queue_report(call, store, bad)?,
        };
        if call.group().size() > 1 {
            // A peer may have written its shard through a view, on its way to this call.
            queue.mark()?.reached(call)?;
            self.raise_reported(report)?;
            let any_ahead = call.fence_queues(queue, false, 0)?.any_ahead;
            work(report.bad)?;
            return Ok(any_ahead);
        }
        if self.checked {
            work(report.bad)?;
            return Ok(false);
        }
        // Alone, a rank keeps its GPU busy during the wait. After a bad id, kernels write no row.
        let queued = work(report.bad);
        report.wait(call, queue)?;
        self.raise_reported(report)?;
        queued?;
        Ok(false)
    }

    /// Holds the agreement that is due, and runs `read` on the mapped rows of `store`. If
    /// `deferred`, nothing waits, and `read` leaves a bad id as a fault.
    pub fn read_together(
        &self,
        call: &Collective,
        store: &Arc<Store>,
        deferred: bool,
        read: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let queue = &self.queue;
        let any_ahead = if deferred {
            let any_ahead = call.fence_queues(queue, true, 0)?.any_ahead;
            read()?;
            call.publish(queue, Few::one(store.source(queue)), Guard::default())?;
            any_ahead
        } else {
            self.agree_then(call, store, |_| read())?
        };
        // Every rank's `synchronize` then sees every rank's fault.
        if any_ahead {
            call.fence_queues(queue, deferred, 0)?;
        }
        store.uses.after_read(queue, store)
    }
}

/// Where a check leaves the position of the first bad id. Both are absent if there is no check.
#[derive(Clone, Copy, Default)]
struct Report {
    bad: Span<u32>,
    word: SpanMut<u64>,
}

impl Report {
    fn position(&self) -> u64 {
        self.word.on_host().atomic(0).load(Acquire)
    }

    /// Waits for the check. An idle GPU has done it sooner than an event could say so.
    fn wait(&self, call: &Collective, queue: &Queue) -> Result<()> {
        let start = Instant::now();
        while self.position() == UNREPORTED {
            if start.elapsed() > SPIN_FOR {
                // The event is there to tell of a GPU that has failed.
                let end = queue.mark()?;
                let is_over = || Ok(self.position() != UNREPORTED || end.is_reached()?);
                let waited = call.deadline().until(is_over);
                return waited.map_err(|error| error.prefixed("waiting for the GPU"));
            }
            std::hint::spin_loop();
        }
        Ok(())
    }
}
