//! A gather that involves no other rank.

use super::batch::Staged;
use super::{Batch, Store, Table};
use crate::backend::ops::{DedupSpace, Distinct, Locate, Rows, Segment};
use crate::memory::Span;
use crate::{Array, Result};

/// Below this size, sorting the ids of a host table costs more than it saves on the link.
const SORT_FROM: usize = 1 << 20;

impl Table {
    /// Queues the copy of the batch's rows to `out`, which lies in the queue's memory.
    pub(crate) fn read_alone(
        &self,
        store: &Store,
        batch: &Batch,
        out: Array,
        fault: Span<u64>,
    ) -> Result<()> {
        let (queue, dim) = (&batch.queue, self.core.dim);
        store.uses.before_read(queue)?;
        // The CPU reads a host table in place even if the group has GPUs.
        let near = store.files.is_none() && (store.all_near || queue.gpu().is_none());
        let small = store.files.is_none() && store.cache.is_none() && out.bytes.len() < SORT_FROM;
        if near
            || small
            || (store.files.is_none()
                && queue
                    .stream()
                    .map_or(Ok(false), |stream| stream.is_capturing())?)
        {
            let rows = Rows::by_id(store.map(queue), batch.ids, fault).of(self.core.dtype);
            queue.copy_rows(rows, out.dense(dim), batch.ids.len(), dim)?;
        } else if out.dtype == self.core.dtype {
            self.read_far(store, batch, out, fault)?;
        } else {
            let exact = Staged::new(&self.group, queue, out.len(), self.core.dtype)?;
            self.read_far(store, batch, exact.array, fault)?;
            queue.transfer(exact.array, out, dim)?;
        }
        store.after_read(queue)
    }

    /// Reads slow memory or files: each distinct row once, in address order, into one of its places in
    /// `out`. The other places are filled from there, and from the cache.
    fn read_far(&self, store: &Store, batch: &Batch, out: Array, fault: Span<u64>) -> Result<()> {
        let (queue, core, ids, len) = (&batch.queue, &self.core, batch.ids, batch.ids.len());
        let (_scratch, ([keys, addresses], distinct, dedup, winners, segment)) =
            self.group.0.scratch.borrow(queue, |c| {
                (
                    [c.take(len), c.take(len)],
                    Distinct::carve(c, len),
                    DedupSpace::carve(c, queue, len),
                    c.take(len),
                    c.take(1),
                )
            })?;
        let visit = self
            .cache_of(store)
            .filter(|_| queue.gpu().is_some() == self.group.gpu().is_some())
            .and_then(|cache| cache.visit(queue));
        let cache = visit.as_ref().map(|visit| visit.index).unwrap_or_default();

        queue.run(&Locate {
            ids,
            table: store.near(queue),
            cache,
            keys,
            addresses,
            hits: store.hits(),
            fault,
            ..Locate::default()
        })?;
        let distinct = dedup.run(queue, keys, core.rows(), distinct)?;
        let winners = queue.pick(distinct.inverse, None, winners)?;
        let read = out.dense(core.dim).via(winners);
        store.read(queue, distinct.keys, read)?;

        let base = out.bytes.address();
        let segment = queue.put(
            &[Segment {
                first: 0,
                end: len,
                slots: winners,
                base,
            }],
            segment,
        )?;
        queue.resolve(distinct.inverse, segment, core.row_bytes(), true, addresses)?;
        queue.copy_rows(
            Rows::by_address(addresses, base, core.row_bytes()).of(core.dtype),
            out.dense(core.dim),
            len,
            core.dim,
        )?;
        cache.admit(
            queue,
            store.map(queue),
            distinct.keys,
            read,
            core.dtype,
            keys,
        )?;
        visit.map_or(Ok(()), |visit| visit.end(queue))
    }
}
