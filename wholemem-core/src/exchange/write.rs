//! Rows on their way to their owners. They are merged in the rank, then in the island, and then at
//! the owner.

use super::by_rank::ByRank;
use super::link::Link;
use super::plan::{Plan, Pull, pulled_keys, pulls};
use super::route::{Limits, Router};
use super::{Combine, KeySpace, MergeSpace, Merged, WriteService};
use crate::backend::Queue;
use crate::backend::ops::{DedupSpace, DistinctSpace, Rows, RowsMut, Segment};
use crate::group::Collective;
use crate::memory::{Carver, Span, SpanMut};
use crate::{Error, Result};

/// One rank's rows for a write.
pub(crate) struct Updates {
    pub rows: Rows,
    pub len: usize,
    /// The queue that can reach them. Host rows are merged by the CPU, and so never fill a GPU.
    pub queue: Queue,
    pub combine: Combine,
}

/// The working memory of one batch.
struct Workspace {
    bad: SpanMut<u32>,
    keys: SpanMut<u64>,
    distinct: DistinctSpace,
    dedup: DedupSpace,
    merge: MergeSpace,
    staging: Option<SpanMut<u8>>,
}

/// Brings `updates` to their owners, and returns once `service` has applied those of this rank's
/// keys. An agreement must be due. `bad_key` gives the error for a position that the service has
/// rejected.
pub(crate) fn write(
    call: &Collective,
    queue: Queue,
    space: KeySpace,
    service: &dyn WriteService,
    updates: Updates,
    bad_key: impl FnOnce(usize) -> Error,
) -> Result<()> {
    let Updates { len, combine, .. } = updates;
    let source = &updates.queue;
    let half = call.group().buffer_bytes() / 512 * 256;
    let capacity = half / combine.carried.bytes();
    let staged = queue.is_gpu() && !source.is_gpu();
    let layout = |carver: &mut Carver| Workspace {
        bad: carver.take(1),
        keys: carver.take(len),
        distinct: DistinctSpace::carve(carver, len),
        dedup: DedupSpace::carve(carver, source, len),
        merge: MergeSpace::carve(carver, len, &combine),
        staging: staged.then(|| carver.take(len.min(capacity) * combine.carried.bytes())),
    };
    let (_scratch, work) = call.group().scratch().borrow(source, layout)?;
    let limits = Limits {
        single_round: capacity,
        each_round: capacity,
        on_own_keys: true,
        repeats: false,
    };
    let mut router = Router::new(call, queue, space, limits)?;

    source.fill(work.bad, 0xff)?;
    service.locate(source, work.keys, work.bad)?;
    let limit = router.space.len();
    let distinct = work
        .dedup
        .run(source, work.keys.shared(), limit, work.distinct)?;
    let own_rows = work
        .merge
        .merge(source, combine, distinct.inverse, updates.rows, None)?;
    router.post(source, distinct.keys, work.bad.shared(), bad_key)?;

    let packed = router.buffers.own.packed;
    loop {
        let plan = router.relay()?;
        let round = Round {
            router: &router,
            plan: &plan,
            service,
            combine,
            outgoing: packed.rows(0..1, half),
            incoming: packed.rows(1..2, half),
        };
        round.run(&own_rows, work.staging)?;
        router.wait()?;
        if plan.last {
            return Ok(());
        }
    }
}

/// One round of a write.
struct Round<'a> {
    router: &'a Router,
    plan: &'a Plan,
    service: &'a dyn WriteService,
    combine: Combine,
    /// The halves of the private buffer.
    outgoing: SpanMut<u8>,
    incoming: SpanMut<u8>,
}

impl Round<'_> {
    /// `staging` is where the CPU puts merged rows on their way to a GPU.
    fn run(&self, own_rows: &Merged, staging: Option<SpanMut<u8>>) -> Result<()> {
        let Router { buffers, call, .. } = self.router;
        let island = self.router.island();
        if !island.any_has_peers() {
            self.emit(own_rows, staging, self.outgoing)?;
            return self.deliver(None);
        }
        self.emit(own_rows, staging, buffers.of(island.rank()).rows)?;
        self.router.wait()?;
        island.fence(call)?;

        let pulls = pulls(island, &self.plan.posted, island.rank());
        let merged = self.merge_island(&pulls)?;
        let keys = self.plan.asked.keys;
        if island.is_whole_group() {
            return self.service.apply(keys, &merged);
        }
        merged.emit(0..keys.len(), self.outgoing)?;
        // Where the islands interleave, the order of their rows does not tell the highest rank.
        let interleaved = !island.all().iter().flatten().is_sorted();
        match merged.winners() {
            Some(winners) if interleaved => self.deliver(Some(self.writers(&pulls, winners)?)),
            _ => self.deliver(None),
        }
    }

    /// Writes this rank's merged rows of the round back to back.
    fn emit(&self, rows: &Merged, staging: Option<SpanMut<u8>>, to: SpanMut<u8>) -> Result<()> {
        let _span = tracing::debug_span!("emit").entered();
        let row_bytes = self.combine.carried.bytes();
        let buffer = staging.unwrap_or(to);
        let runs = self.plan.own.runs();
        let places = ByRank::of_counts(runs.iter().map(|run| run.len()));
        for (run, place) in runs.into_iter().zip(places.parts()) {
            rows.emit(run, buffer.rows(place, row_bytes))?;
        }
        if let Some(staging) = staging {
            let filled = staging.first(places.total() * row_bytes);
            self.router.queue.upload(filled.shared(), to)?;
        }
        Ok(())
    }

    /// As a relay: merges the rows that the members have emitted.
    fn merge_island(&self, pulls: &[Pull]) -> Result<Merged> {
        let Router { queue, buffers, .. } = self.router;
        let row_bytes = self.combine.carried.bytes();
        let first_row = |pull: &Pull| {
            let emitted = buffers.of(pull.member).rows;
            emitted.address() + (pull.from.start * row_bytes) as u64
        };
        let addresses = self.per_pulled_key(pulls, first_row, row_bytes, buffers.own.addresses)?;
        let rows = Rows::by_address(addresses, 0, self.combine.carried);
        let inverse = self.plan.asked.inverse;
        buffers
            .own
            .merge
            .merge(queue, self.combine, inverse, rows, None)
    }

    /// For each key that this relay sends on, the rank whose row has won.
    fn writers(&self, pulls: &[Pull], winners: Span<u32>) -> Result<Span<u64>> {
        let own = &self.router.buffers.own;
        let members = self.per_pulled_key(pulls, |pull| pull.member as u64, 0, own.pulled)?;
        let from = Rows::words(members).via(winners);
        let to = RowsMut::words(own.outgoing_writers);
        self.router
            .queue
            .copy_rows(from, to, self.plan.asked.keys.len())?;
        Ok(own.outgoing_writers.shared())
    }

    /// Lists a number for each pulled key: `first` of its pull, plus `step` for each key before it
    /// there.
    fn per_pulled_key(
        &self,
        pulls: &[Pull],
        first: impl Fn(&Pull) -> u64,
        step: usize,
        out: SpanMut<u64>,
    ) -> Result<Span<u64>> {
        let Router { queue, buffers, .. } = self.router;
        let segment = |pull: &Pull| Segment {
            first: pull.to.start,
            end: pull.to.end,
            slots: Span::default(),
            base: first(pull),
        };
        let segments: Vec<Segment> = pulls.iter().map(segment).collect();
        let segments = queue.put(&segments, buffers.own.segments)?;
        let out = out.first(pulled_keys(pulls));
        queue.resolve(Span::default(), segments, step, false, out)?;
        Ok(out.shared())
    }

    /// Sends the outgoing half to the owners, and applies what comes in.
    fn deliver(&self, writers: Option<Span<u64>>) -> Result<()> {
        let Router { queue, buffers, .. } = self.router;
        let own = &buffers.own;
        let span = tracing::debug_span!("deliver").entered();
        let link = Link {
            call: &self.router.call,
            queue,
            sent: &self.plan.outgoing,
            received: &self.plan.incoming,
        };
        let send = |from: Span<u8>, to: SpanMut<u8>, item_bytes| {
            link.copy_own(from, to, item_bytes)?;
            link.swap(from, to, item_bytes)
        };
        let word = size_of::<u64>();
        send(self.plan.asked.keys.bytes(), own.inbox.bytes(), word)?;
        link.count_ids(self.service.traffic(), word);
        if let Some(writers) = writers {
            send(writers.bytes(), own.incoming_writers.bytes(), word)?;
            link.count_ids(self.service.traffic(), word);
        }
        let row_bytes = self.combine.carried.bytes();
        send(self.outgoing.shared(), self.incoming, row_bytes)?;
        link.count(self.service.traffic(), row_bytes);
        // A transfer that is aborted lets the stream run on, over rows that never came.
        self.router.wait()?;
        drop(span);

        let keys = own.inbox.first(self.plan.incoming.total()).shared();
        let distinct = own
            .dedup
            .run(queue, keys, self.router.space.len(), own.distinct)?;
        let rows = Rows::dense(self.incoming.shared(), self.combine.carried);
        let priorities = writers.map(|_| own.incoming_writers.shared());
        let merged = own
            .merge
            .merge(queue, self.combine, distinct.inverse, rows, priorities)?;
        self.service.apply(distinct.keys, &merged)
    }
}
