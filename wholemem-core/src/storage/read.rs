//! Reads that involve no other rank.

use super::store::Backing;
use super::{AccessPath, Batch, HotRows, Staged, Store};
use crate::Result;
use crate::backend::ops::{ByteCopy, DedupSpace, DistinctSpace, Locate, Rows, RowsMut, Segment};
use crate::backend::{Array, HostBuffer, Output, Queue, WINDOW_BYTES};
use crate::base::windows;
use crate::memory::{Carver, Span, SpanMut};
use std::ops::Range;
use std::sync::Arc;

/// Below this size, sorting the ids of a host table costs more than it saves on the link.
const SORT_FROM: usize = 1 << 20;
/// Enough to fill the link to the host. More rows in flight only crowd out each other's address
/// translations.
const HOST_READ_BLOCKS: usize = 128;
/// The most copies in one batch, which bounds its list.
const MAX_COPIES: usize = 1 << 20;

/// Gathers from a table whose every row this rank can reach by itself.
pub(crate) struct LocalRead<'a> {
    pub store: &'a Arc<Store>,
    /// The store's cache, if this caller may use it.
    pub cache: Option<&'a HotRows>,
}

/// The working memory of a read from slow memory or files.
struct Workspace {
    keys: SpanMut<u64>,
    addresses: SpanMut<u64>,
    distinct: DistinctSpace,
    dedup: DedupSpace,
    winners: SpanMut<u32>,
    segment: SpanMut<Segment>,
}

impl LocalRead<'_> {
    /// Gathers into an output in any memory. A kernel that meets a bad id leaves it as a fault.
    pub fn gather(&self, queue: &Queue, ids: Array, out: Output, padding: bool) -> Result<()> {
        let store = self.store;
        if out.is_in(queue) {
            let batch = Batch::new(store, queue, *queue, ids, padding)?;
            return self.copy(&batch, out, store.fault);
        }
        let on_host = Batch::new(store, queue, queue.host(), ids, padding)?;
        let cpu_reads = match store.path {
            AccessPath::Pinned => true,
            AccessPath::Files => store.cache.is_none(),
            AccessPath::InPlace | AccessPath::Exchange => false,
        };
        if cpu_reads {
            return self.gather_checked(&on_host, out);
        }
        let format = store.spec.format.cast(out.dtype);
        for window in windows(ids.len(), WINDOW_BYTES / format.bytes()) {
            let ids = on_host.array.rows(window.clone(), 1);
            let batch = Batch::new(store, queue, *queue, ids, padding)?;
            let staged = Staged::for_output(&store.scratch, queue, out.rows(window, format.dim))?;
            self.gather_checked(&batch, staged.out)?;
            staged.deliver(queue)?;
        }
        Ok(())
    }

    /// Queues the copy of a batch that the caller checks, to `out` in the batch's memory.
    pub fn gather_checked(&self, batch: &Batch, out: Output) -> Result<()> {
        self.copy(batch, out, SpanMut::default())
    }

    fn copy(&self, batch: &Batch, out: Output, fault: SpanMut<u64>) -> Result<()> {
        let store = self.store;
        let queue = &batch.queue;
        let format = store.spec.format;
        store.uses.before_read(queue)?;
        let row_by_row = match store.path {
            AccessPath::InPlace => true,
            AccessPath::Pinned => {
                let small = store.cache.is_none() && out.bytes.len() < SORT_FROM;
                small || !queue.is_gpu() || queue.is_capturing()?
            }
            AccessPath::Files | AccessPath::Exchange => false,
        };
        if row_by_row {
            let rows = Rows::by_id(store.map(queue), batch.ids(), fault, format);
            queue.copy_rows(rows, out.dense(format.dim), batch.len())?;
        } else if out.dtype == format.dtype {
            self.copy_distinct(batch, out, fault)?;
        } else {
            let uncast = Staged::new(&store.scratch, queue, out.len(), format.dtype)?;
            self.copy_distinct(batch, uncast.out, fault)?;
            queue.transfer(uncast.out.shared(), out, format.dim)?;
        }
        store.uses.after_read(queue, store)
    }

    /// Reads slow memory or files: each distinct row once, in address order, into one of its places
    /// in `out`. The other places are filled from there, and from the cache.
    fn copy_distinct(&self, batch: &Batch, out: Output, fault: SpanMut<u64>) -> Result<()> {
        let store = self.store;
        let queue = &batch.queue;
        let format = store.spec.format;
        let len = batch.len();
        let layout = |carver: &mut Carver| Workspace {
            keys: carver.take(len),
            addresses: carver.take(len),
            distinct: DistinctSpace::carve(carver, len),
            dedup: DedupSpace::carve(carver, queue, len),
            winners: carver.take(len),
            segment: carver.take(1),
        };
        let (_scratch, work) = store.scratch.borrow(queue, layout)?;
        let visit = self.cache.and_then(|cache| cache.visit(queue));
        let cache = visit.as_ref().map(|visit| visit.index).unwrap_or_default();

        queue.run(&Locate {
            ids: batch.ids(),
            table: store.near(queue),
            cache,
            keys: work.keys,
            addresses: work.addresses,
            hits: store.hits(queue),
            fault,
            ..Locate::default()
        })?;
        let limit = store.spec.rows();
        let distinct = work
            .dedup
            .run(queue, work.keys.shared(), limit, work.distinct)?;
        let winners = queue.pick(distinct.inverse, work.winners)?;
        let first_copies = out.dense(format.dim).via(winners);
        store.read_keys(queue, distinct.keys, first_copies)?;

        let base = out.bytes.address();
        let segment = Segment {
            first: 0,
            end: len,
            slots: winners,
            base,
        };
        let segments = queue.put(&[segment], work.segment)?;
        queue.resolve(
            distinct.inverse,
            segments,
            format.bytes(),
            true,
            work.addresses,
        )?;
        let sources = Rows::by_address(work.addresses.shared(), base, format);
        queue.copy_rows(sources, out.dense(format.dim), len)?;

        let table = store.map(queue);
        cache.admit(
            queue,
            table,
            distinct.keys,
            first_copies.shared(),
            format,
            work.keys,
        )?;
        match visit {
            Some(visit) => visit.end(queue),
            None => Ok(()),
        }
    }
}

impl Store {
    /// Copies the rows of `keys`, which this rank can reach by itself.
    pub(super) fn read_keys(&self, queue: &Queue, keys: Span<u64>, to: RowsMut) -> Result<()> {
        if let Backing::Files(files) = &self.backing {
            return files.read_keys(queue, keys, to);
        }
        let queue = match self.on_host() {
            true => queue.narrowed(HOST_READ_BLOCKS),
            false => *queue,
        };
        let rows = Rows::by_key(self.map(&queue), keys, self.spec.format);
        queue.copy_rows(rows, to, keys.len())
    }

    /// Copies rows of this rank's shard, from its `first` on, until `out` is full.
    pub fn read_own(self: &Arc<Self>, queue: &Queue, first: usize, out: Output) -> Result<()> {
        let dim = self.spec.format.dim;
        let rows = first..first + out.len() / dim;
        if let Backing::Files(files) = &self.backing {
            return files.read_own(queue, rows, out);
        }
        self.uses.before_read(queue)?;
        queue.transfer(self.own_shard()?.rows(rows, dim).shared(), out, dim)?;
        self.uses.after_read(queue, self)
    }

    /// Lends `rows` of this rank's shard in host memory: where they lie, or else in `buffer`.
    pub fn own_rows_on_host<'a>(
        self: &Arc<Self>,
        queue: &Queue,
        rows: Range<usize>,
        buffer: &'a mut HostBuffer,
    ) -> Result<Array<'a>> {
        let format = self.spec.format;
        if self.on_host() && matches!(self.backing, Backing::Memory(_)) {
            return Ok(self.own_shard()?.rows(rows, format.dim).shared());
        }
        let out = buffer.take(rows.len() * format.dim, format.dtype)?;
        self.read_own(queue, rows.start, out)?;
        Ok(out.shared())
    }

    /// Whether [`Store::copy_ranges`] can fill `out`.
    pub fn can_copy_ranges(&self, out: &Output) -> bool {
        matches!(self.path, AccessPath::InPlace | AccessPath::Pinned)
            && self.spec.format.dtype.copies_as(out.dtype)
    }

    /// Copies `ranges` of ids to `out` in batches of plain copies. Both lie where `queue` or the
    /// CPU can reach them.
    pub fn copy_ranges(
        self: &Arc<Self>,
        queue: &Queue,
        ranges: impl Iterator<Item = Range<u64>>,
        out: Output,
    ) -> Result<()> {
        let shards = &self.spec.shards;
        let run_batch = |copies: Vec<ByteCopy>| {
            let count = copies.len();
            let (_scratch, list) = self.scratch.borrow(queue, |carver| carver.take(count))?;
            queue.copy_batch(copies, list)
        };
        self.uses.before_read(queue)?;
        let mut copies = Vec::new();
        let mut filled = 0;
        for mut ids in ranges {
            while !ids.is_empty() {
                let place = shards.place(ids.start);
                let count = shards.run(place.rank, place.row).min(ids.end - ids.start);
                let rows = place.row as usize..(place.row + count) as usize;
                let from = self
                    .shard(place.rank)?
                    .rows(rows, self.spec.format.dim)
                    .bytes;
                let to = out.bytes.slice(filled..filled + from.len());
                copies.push(ByteCopy::new(from.shared(), to));
                filled += from.len();
                ids.start += count;
                if copies.len() == MAX_COPIES {
                    run_batch(std::mem::take(&mut copies))?;
                }
            }
        }
        if !copies.is_empty() {
            run_batch(copies)?;
        }
        self.uses.after_read(queue, self)
    }
}
