//! The exchange of a group that is one island, in which no host waits for its GPU.
//!
//! No host learns how many keys are distinct, or who owns them. So each rank shows all of its own,
//! filled up with `NO_KEY`, and each owner picks its range from every rank's. Fences order the
//! ranks' queues. Rows are merged in the same order as in a routed write.

use super::buffers::Buffers;
use super::{Combine, KeySpace, MergeSpace, ReadService, Replies, Updates, WriteService};
use crate::Result;
use crate::backend::ops::{
    DedupSpace, Distinct, DistinctSpace, Divide, Outbox, PullOwn, Rows, Segment,
};
use crate::backend::{Lease, Queue};
use crate::group::{Collective, Group, Guard};
use crate::memory::{Carver, SpanMut};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use wholemem_comm::Vote;

/// What a rank says of a direct exchange. The greatest of all ranks' counts.
#[derive(Clone, Copy)]
enum Stance {
    Ready,
    /// Its buffers may still be in use.
    NeedsFence,
    Refuses,
}

/// A direct exchange that every rank has agreed to.
pub(crate) struct Direct<'a> {
    call: &'a Collective<'a>,
    queue: Queue,
    buffers: Arc<Buffers>,
    /// By rank, the most keys that it shows at once.
    bounds: Vec<usize>,
    /// Whether no rank is reading another's buffers.
    is_quiet: bool,
}

/// An owner's working memory.
struct Inbox {
    outboxes: SpanMut<Outbox>,
    keys: SpanMut<u64>,
    addresses: SpanMut<u64>,
    distinct: DistinctSpace,
    dedup: DedupSpace,
    merge: MergeSpace,
}

/// A requester's.
struct Request {
    keys: SpanMut<u64>,
    posted: DistinctSpace,
    dedup: DedupSpace,
    segments: SpanMut<Segment>,
}

impl<'a> Direct<'a> {
    /// Whether a rank's buffers take a write of `len` distinct keys.
    pub fn takes_write(group: &Group, len: usize, combine: Combine) -> bool {
        let fits = |buffers: Arc<Buffers>| len <= buffers.capacity(combine.carried.bytes());
        Buffers::of_group(group).is_ok_and(fits)
    }

    /// Holds an agreement, after which another is due. A rank gives the most keys that it will
    /// show at once, or nothing to refuse.
    pub fn agree(
        call: &'a Collective<'a>,
        queue: Queue,
        bound: Option<usize>,
    ) -> Result<Option<Self>> {
        let buffers = Buffers::of_group(call.group())?;
        let stance = match bound {
            None => Stance::Refuses,
            Some(_) if buffers.are_quiet.load(Relaxed) => Stance::Ready,
            Some(_) => Stance::NeedsFence,
        };
        let tally = call.agree(Vote {
            counts: vec![bound.unwrap_or(0) as u64; call.group().size()],
            load: stance as u64,
            notice: None,
        })?;
        call.expect_agreement();
        if tally.load == Stance::Refuses as u64 {
            return Ok(None);
        }
        queue.follow(&buffers.last_use.lock())?;
        buffers.are_quiet.store(false, Relaxed);
        Ok(Some(Self {
            call,
            queue,
            buffers,
            bounds: tally.counts.iter().map(|&count| count as usize).collect(),
            is_quiet: tally.load == Stance::Ready as u64,
        }))
    }

    /// Whether one owner's buffers would take the replies to all ranks' keys.
    pub fn takes_fetch(&self, reply_bytes: usize) -> bool {
        self.total() <= self.buffers.capacity(reply_bytes)
    }

    fn total(&self) -> usize {
        self.bounds.iter().sum()
    }

    fn fence(&self, number: usize) -> Result<Vec<usize>> {
        Ok(self.call.fence_queues(&self.queue, true, number)?.numbers)
    }

    fn borrow_inbox(&self) -> Result<(Lease, Inbox)> {
        let len = self.total();
        let layout = |carver: &mut Carver| Inbox {
            outboxes: carver.take(self.bounds.len()),
            keys: carver.take(len),
            addresses: carver.take(len),
            distinct: DistinctSpace::carve(carver, len),
            dedup: DedupSpace::carve(carver, &self.queue, len),
            merge: MergeSpace::for_short_runs(carver, len),
        };
        self.call.group().scratch().borrow(&self.queue, layout)
    }

    /// Dedups those of all ranks' keys that this rank owns. Each has shown `lens` of them.
    fn pull(
        &self,
        space: &KeySpace,
        lens: &[usize],
        row_bytes: usize,
        inbox: &Inbox,
        out: DistinctSpace,
    ) -> Result<Distinct> {
        let mut outboxes = Vec::new();
        let mut first = 0;
        for (rank, &len) in lens.iter().enumerate() {
            let shown = self.buffers.of(rank);
            outboxes.push(Outbox {
                keys: shown.outbox.first(len).shared(),
                first,
                rows: shown.rows.address(),
            });
            first += len;
        }
        let keys = inbox.keys.first(first);
        self.queue.run(&PullOwn {
            outboxes: self.queue.put(&outboxes, inbox.outboxes)?,
            low: space.own().start,
            high: space.own().end,
            row_bytes: row_bytes as u64,
            keys,
            addresses: inbox.addresses,
        })?;
        inbox
            .dedup
            .run(&self.queue, keys.shared(), space.len(), out)
    }

    /// Queues a write of `updates`, which lie in the group's memory. The caller has published
    /// `guard`, and calls [`Direct::finish_writes`] after its last. An agreement must be due.
    pub fn write(
        &mut self,
        space: &KeySpace,
        service: &dyn WriteService,
        updates: Updates,
        guard: Guard,
    ) -> Result<()> {
        let queue = &self.queue;
        let combine = updates.combine;
        let (_scratch, inbox) = self.borrow_inbox()?;
        let own = updates.merge(self.call.group().scratch(), space.len())?;
        if !std::mem::take(&mut self.is_quiet) {
            self.fence(0)?;
        }
        let keys = own.keys.first(own.keys.len().min(space.len() as usize));
        let shown = self.buffers.of(space.island.rank());
        queue.copy(keys, shown.outbox)?;
        own.rows.emit_all(keys, shown.rows)?;
        let lens = self.fence(keys.len())?;

        if !guard.bad.is_null() {
            self.call.heed(queue, guard)?;
        }
        let pulled = self.pull(
            space,
            &lens,
            combine.carried.bytes(),
            &inbox,
            inbox.distinct,
        )?;
        let rows = Rows::by_address(inbox.addresses.shared(), 0, combine.carried);
        let merged = inbox
            .merge
            .merge(queue, combine, pulled.inverse, rows, None)?;
        service.apply(pulled.keys, &merged, guard.bad.shared())
    }

    /// Makes the queue follow every rank's writes.
    pub fn finish_writes(self) -> Result<()> {
        self.fence(0)?;
        *self.buffers.last_use.lock() = self.queue.mark()?;
        self.buffers.are_quiet.store(true, Relaxed);
        Ok(())
    }

    /// Queues the fetch of a batch of `len` positions. `located` runs once they have been checked.
    /// An agreement must be due.
    pub fn fetch(
        self,
        space: &KeySpace,
        service: &dyn ReadService,
        len: usize,
        located: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let queue = &self.queue;
        let layout = |carver: &mut Carver| Request {
            keys: carver.take(len),
            posted: DistinctSpace::carve(carver, len),
            dedup: DedupSpace::carve(carver, queue, len),
            segments: carver.take(self.bounds.len()),
        };
        let (_scratch, request) = self.call.group().scratch().borrow(queue, layout)?;
        let (_scratch, inbox) = self.borrow_inbox()?;
        let rank = space.island.rank();
        let shown = self.buffers.of(rank);

        service.locate(queue, request.keys, SpanMut::default())?;
        located()?;
        let keys = request.keys.shared();
        let posted = request
            .dedup
            .run(queue, keys, space.len(), request.posted)?;
        let keys = posted.keys.first(self.bounds[rank]);
        queue.copy(keys, shown.outbox)?;
        self.fence(0)?;

        let out = DistinctSpace {
            inverse: shown.asked_indices[0],
            ..inbox.distinct
        };
        let asked = self.pull(space, &self.bounds, 0, &inbox, out)?;
        service.answer(queue, asked.keys, shown.rows)?;
        service.relay(queue, asked.keys, shown.rows.shared(), inbox.addresses)?;
        self.fence(0)?;

        queue.put(&self.reply_segments(rank), request.segments)?;
        queue.run(&Divide {
            keys,
            starts: space.starts_in(queue),
            segments: request.segments,
        })?;
        let segments = request.segments.shared();
        service.fill(queue, &Replies { posted, segments })?;
        *self.buffers.last_use.lock() = queue.mark()?;
        service.finish(queue)
    }

    /// For each owner, where its replies to all of this `rank`'s keys would lie.
    fn reply_segments(&self, rank: usize) -> Vec<Segment> {
        let first: usize = self.bounds[..rank].iter().sum();
        let places = first..first + self.bounds[rank];
        let segment = |owner| {
            let shown = self.buffers.of(owner);
            Segment {
                first: 0,
                end: places.len(),
                slots: shown.asked_indices[0].slice(places.clone()).shared(),
                base: shown.rows.address(),
            }
        };
        (0..self.bounds.len()).map(segment).collect()
    }
}
