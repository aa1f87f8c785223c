//! A gather through the exchange, for one table or for several that share a route.

use super::fetch::{Fetch, Flight};
use super::route::{Capacity, Round, Route};
use crate::backend::Queue;
use crate::backend::ops::{
    CacheIndex, DedupSpace, Distinct, Ids, Locate, Rows, Segment, SortSpace, Typed,
};
use crate::group::Lane;
use crate::memory::{Lease, Span};
use crate::table::{Batch, Core, Store};
use crate::{DType, Group, Result};
use std::sync::Arc;
use wholemem_comm::Call;

/// One table of a gather, and where its rows go.
pub(crate) struct Target {
    pub table: Arc<Core>,
    pub store: Arc<Store>,
    /// The type in which its rows travel.
    pub wire: DType,
    pub cache: CacheIndex,
    /// Whether each rank admits rows to the cache for itself. Otherwise their relay does.
    pub private_cache: bool,
    pub out: Typed,
}

impl Target {
    pub(super) fn wire_bytes(&self) -> usize {
        self.table.dim * self.wire.size()
    }
}

/// The working memory of one batch.
struct Work {
    bad: Span<u32>,
    keys: Span<u64>,
    /// For each target, where each id's row is to be read.
    addresses: Vec<Span<u64>>,
    distinct: Distinct,
    dedup: DedupSpace,
    /// For the plain all-to-all, which sorts keys and keeps their repeats.
    sort: SortSpace,
    /// For a private cache: where each distinct row has landed, and where it is to be kept.
    admitted: [Span<u64>; 2],
    segments: Span<Segment>,
}

/// A gather whose last round is under way.
pub(crate) struct Gather {
    flight: Option<(Arc<Round>, Flight)>,
    route: Route,
    link: Queue,
    targets: Arc<[Target]>,
    work: Work,
    /// The rows that one buffer takes, of all targets together.
    capacity: usize,
    /// Whether the rows that lie near have yet to be copied.
    near_pending: bool,
    _scratch: Lease,
}

/// Each target's rows start at a multiple of this.
const ALIGN: usize = 256;

impl Gather {
    /// Runs every round but the last, and launches that. `more_to_do` says that the caller would rather not wait for it.
    pub fn start(
        call: &Arc<Call>,
        group: &Group,
        lane: &Lane,
        batch: &Batch,
        targets: Vec<Target>,
        more_to_do: bool,
    ) -> Result<Self> {
        let (queue, len, first) = (batch.queue, batch.ids.len(), &targets[0]);
        let borrowed = group.0.scratch.borrow(&queue, |c| Work {
            bad: c.take(1),
            keys: c.take(len),
            addresses: targets.iter().map(|_| c.take(len)).collect(),
            distinct: Distinct::carve(c, len),
            dedup: DedupSpace::carve(c, &queue, len),
            sort: SortSpace::carve(c, if first.table.dedup { 0 } else { len }),
            admitted: [(); 2].map(|()| c.take(if first.private_cache { len } else { 0 })),
            segments: c.take(group.size()),
        });
        let (_scratch, work) = borrowed.or_else(|error| call.settle(Err(error)))?;
        let room = group.0.settings.buffer_bytes - ALIGN * (targets.len() - 1);
        let capacity = room / targets.iter().map(Target::wire_bytes).sum::<usize>();
        let limits = Capacity {
            whole: capacity,
            round: capacity / 2,
            posts_rows: false,
        };
        let route = Route::new(call, queue, lane, &first.table, &first.store, limits)?;
        let (link, targets) = (group.link(&queue), targets.into());
        let mut gather = Self {
            flight: None,
            route,
            link,
            targets,
            work,
            capacity,
            near_pending: true,
            _scratch,
        };

        gather.locate(batch.ids)?;
        let keys = gather.dedup()?;
        gather
            .route
            .post(&queue, keys, gather.work.bad, |position| {
                batch.bad_id(position)
            })?;
        loop {
            let round = Arc::new(gather.route.next()?);
            let landed = gather.land()?;
            let flight = gather
                .fetch(&round)
                .launch(more_to_do || landed.is_some() || !round.last)?;
            gather.flight = Some((round.clone(), flight));
            if let Some(landed) = landed {
                gather.fill(&landed)?;
            }
            if round.last {
                return Ok(gather);
            }
            gather.copy_near()?;
        }
    }

    /// Waits for the last round, and queues the copy of its rows.
    pub fn finish(mut self, lane: &mut Lane) -> Result<()> {
        if let Some(round) = self.land()? {
            self.fill(&round)?;
        }
        lane.done = self.route.queue.mark()?;
        self.targets
            .iter()
            .try_for_each(|target| target.store.after_read(&self.route.queue))
    }

    /// Checks the ids, and finds the address of each row that lies near and the key of each other.
    fn locate(&self, ids: Ids) -> Result<()> {
        let _span = tracing::debug_span!("locate").entered();
        let (queue, Work { bad, keys, .. }) = (&self.route.queue, &self.work);
        queue.fill(*bad, 0xff)?;
        for (Target { store, cache, .. }, &addresses) in
            self.targets.iter().zip(&self.work.addresses)
        {
            store.uses.before_read(queue)?;
            let (table, hits) = (store.near(queue), store.hits());
            queue.run(&Locate {
                ids,
                table,
                cache: *cache,
                keys: *keys,
                addresses,
                bad: *bad,
                hits,
                ..Locate::default()
            })?;
        }
        Ok(())
    }

    /// The keys to post, in order. `work.distinct.inverse` then gives each id's index among them.
    fn dedup(&mut self) -> Result<Span<u64>> {
        let _span = tracing::debug_span!("dedup").entered();
        let (queue, work) = (&self.route.queue, &mut self.work);
        work.distinct = work
            .dedup
            .run(queue, work.keys, self.route.table.rows(), work.distinct)?;
        if !self.route.table.dedup {
            let order = work.sort.run(queue, work.distinct.inverse)?.order;
            let list = |keys: Span<u64>| Rows::dense(keys.bytes(), size_of::<u64>()).of(DType::I64);
            queue.copy_rows(
                list(work.keys).via(order),
                list(work.distinct.keys),
                order.len(),
                1,
            )?;
            queue.pick(order, None, work.distinct.inverse)?;
        }
        Ok(work.distinct.keys)
    }

    /// For each target, where in a relay's buffer the rows of `round` land.
    fn offsets(&self, round: &Round) -> Vec<usize> {
        let place = |end: &mut usize, target: &Target| {
            let start = std::mem::replace(
                end,
                (*end + self.capacity * target.wire_bytes()).next_multiple_of(ALIGN),
            );
            Some(start + round.parity * (self.capacity / 2) * target.wire_bytes())
        };
        self.targets.iter().scan(0, place).collect()
    }

    fn fetch(&self, round: &Arc<Round>) -> Fetch {
        let (call, buffers, targets) = (
            self.route.call.clone(),
            self.route.buffers.clone(),
            self.targets.clone(),
        );
        Fetch {
            call,
            queue: self.link,
            buffers,
            targets,
            round: round.clone(),
            offsets: self.offsets(round),
        }
    }

    fn land(&mut self) -> Result<Option<Arc<Round>>> {
        self.flight
            .take()
            .map(|(round, flight)| flight.land(&self.route.call).map(|()| round))
            .transpose()
    }

    /// Where the rows of this rank's keys have landed, `offset` bytes into their relays' buffers.
    fn segments(&self, round: &Round, offset: usize, row_bytes: usize) -> Vec<Segment> {
        let (route, me) = (&self.route, self.route.me());
        let segment = |owner: usize, slots, base| Segment {
            first: round.mine.0[owner].start,
            end: round.mine.0[owner].end,
            slots,
            base,
        };
        let landing = |relay: usize| route.buffers.of(relay).rows.address() + offset as u64;
        if !route.relayed() {
            let base = |(owner, part): (usize, &std::ops::Range<usize>)| {
                segment(
                    owner,
                    Span::default(),
                    landing(me) + (part.start * row_bytes) as u64,
                )
            };
            return round
                .outgoing
                .0
                .iter()
                .enumerate()
                .map(base)
                .filter(|s| s.first < s.end)
                .collect();
        }
        let through = |&relay: &usize| {
            let slots = route.buffers.of(relay).slots[round.parity];
            let ours = route
                .pulls(relay, &round.posted)
                .filter(move |pull| pull.member == me);
            ours.map(move |pull| segment(pull.owner, slots.slice(pull.to), landing(relay)))
        };
        let mut segments: Vec<_> = route.members().iter().flat_map(through).collect();
        segments.sort_unstable_by_key(|segment| segment.first);
        segments
    }

    fn copy(&self, target: &Target, addresses: Span<u64>, dtype: DType) -> Result<()> {
        let (dim, queue) = (target.table.dim, &self.route.queue);
        queue.copy_rows(
            Rows::by_address(addresses, 0, dim * dtype.size()).of(dtype),
            target.out,
            addresses.len(),
            dim,
        )
    }

    fn copy_near(&mut self) -> Result<()> {
        if std::mem::take(&mut self.near_pending) {
            let mut targets = self.targets.iter().zip(&self.work.addresses);
            targets.try_for_each(|(target, &addresses)| {
                self.copy(target, addresses, target.table.dtype)
            })?;
        }
        Ok(())
    }

    /// Writes the rows of a round that has landed here, once it has on the whole island. Where it is the
    /// only round, one kernel copies them together with those that lie near.
    fn fill(&mut self, round: &Round) -> Result<()> {
        if self.route.relayed() {
            tracing::debug_span!("fence").in_scope(|| self.route.call.fence())?;
        }
        let _span = tracing::debug_span!("fill").entered();
        if self
            .targets
            .iter()
            .any(|Target { table, wire, .. }| *wire != table.dtype || !table.dedup)
        {
            self.copy_near()?;
        }
        let (queue, work, with_near) = (
            &self.route.queue,
            &self.work,
            std::mem::take(&mut self.near_pending),
        );
        for ((target, &addresses), offset) in self
            .targets
            .iter()
            .zip(&work.addresses)
            .zip(self.offsets(round))
        {
            let (
                Target {
                    table,
                    store,
                    cache,
                    ..
                },
                row_bytes,
            ) = (target, target.wire_bytes());
            let segments = queue.put(&self.segments(round, offset, row_bytes), work.segments)?;
            queue.resolve(
                work.distinct.inverse,
                segments,
                row_bytes,
                with_near,
                addresses,
            )?;
            self.copy(target, addresses, target.wire)?;
            if target.private_cache {
                let [landed, room] = work.admitted;
                queue.resolve(Span::default(), segments, row_bytes, false, landed)?;
                let rows = Rows::by_address(landed, 0, row_bytes).of(target.wire);
                cache.admit(
                    queue,
                    store.map(queue),
                    work.distinct.keys,
                    rows,
                    table.dtype,
                    room,
                )?;
            }
        }
        Ok(())
    }
}
