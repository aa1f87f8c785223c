//! A write through the exchange. Rows are merged in the rank, then in the island, and then at their owner.

use super::link::{Link, Parts};
use super::merge::Merged;
use super::route::{Capacity, Pull, Round, Route};
use super::{Combine, MergeSpace};
use crate::backend::Queue;
use crate::backend::ops::{DedupSpace, Distinct, Locate, Rows, Segment, Typed};
use crate::group::Lane;
use crate::memory::Span;
use crate::table::{Batch, Core, Store};
use crate::{DType, Group, Result};
use std::sync::Arc;
use wholemem_comm::Call;

pub(crate) struct RoutedWrite<'a> {
    pub table: &'a Arc<Core>,
    pub store: &'a Store,
    pub combine: Combine,
    /// In the queue that can reach `values`: the CPU's for host values, which so never fill a GPU.
    pub batch: &'a Batch<'a>,
    pub values: Typed,
}

/// A routed write, once its batch is posted.
struct Rounds<'a> {
    route: Route,
    store: &'a Store,
    combine: Combine,
    own_rows: Merged,
    /// Where the CPU puts merged rows on their way to a GPU.
    staging: Span<u8>,
    /// The outgoing and the incoming half of the private buffer.
    halves: [Span<u8>; 2],
}

impl RoutedWrite<'_> {
    /// Returns once this rank's shard has been written.
    pub fn run(self, call: &Arc<Call>, group: &Group, lane: &Lane, queue: Queue) -> Result<()> {
        let Self {
            table,
            store,
            combine,
            batch,
            values,
        } = self;
        let (source, len, half) = (
            batch.queue,
            batch.ids.len(),
            group.0.settings.buffer_bytes / 512 * 256,
        );
        let (capacity, staged) = (
            half / combine.row_bytes(),
            source.gpu().is_none() && queue.gpu().is_some(),
        );
        let borrowed = group.0.scratch.borrow(&source, |c| {
            let staging = c.take(if staged {
                len.min(capacity) * combine.row_bytes()
            } else {
                0
            });
            let spaces = (
                Distinct::carve(c, len),
                DedupSpace::carve(c, &source, len),
                MergeSpace::carve(c, len, &combine),
            );
            (
                c.take(1),
                c.take(len),
                spaces,
                if staged { staging } else { Span::default() },
            )
        });
        let (_scratch, (bad, keys, (distinct, dedup, merge), staging)) =
            borrowed.or_else(|error| call.settle(Err(error)))?;
        let mut route = Route::new(
            call,
            queue,
            lane,
            table,
            store,
            Capacity {
                whole: capacity,
                round: capacity,
                posts_rows: true,
            },
        )?;

        source.fill(bad, 0xff)?;
        source.run(&Locate {
            ids: batch.ids,
            table: store.map(&source),
            keys,
            bad,
            ..Locate::default()
        })?;
        let distinct = dedup.run(&source, keys, table.rows(), distinct)?;
        let own_rows = merge.merge(&source, combine, distinct.inverse, values, None)?;
        route.post(&source, distinct.keys, bad, |position| {
            batch.bad_id(position)
        })?;

        let halves = [0, 1].map(|i| route.buffers.own.packed.rows(i..i + 1, half));
        let mut rounds = Rounds {
            route,
            store,
            combine,
            own_rows,
            staging,
            halves,
        };
        loop {
            let round = rounds.route.next()?;
            rounds.run(&round)?;
            queue.mark()?.reached(call)?;
            if round.last {
                return Ok(());
            }
        }
    }
}

impl Rounds<'_> {
    fn run(&self, round: &Round) -> Result<()> {
        let Route {
            queue,
            buffers,
            call,
            table,
            ..
        } = &self.route;
        if !self.route.relayed() {
            self.emit_own(&round.mine, self.halves[0])?;
            return self.deliver(round, false);
        }
        self.emit_own(&round.mine, buffers.of(self.route.me()).rows)?;
        queue.mark()?.reached(call)?;
        tracing::debug_span!("fence").in_scope(|| call.fence())?;

        let (pulls, row_bytes): (Vec<Pull>, _) = (
            self.route.pulls(self.route.me(), &round.posted).collect(),
            self.combine.row_bytes(),
        );
        let posted_at = |pull: &Pull| {
            buffers.of(pull.member).rows.address() + (pull.from.start * row_bytes) as u64
        };
        let addresses = self.per_pulled_key(&pulls, posted_at, row_bytes, buffers.own.addresses)?;
        let rows = Rows::by_address(addresses, 0, row_bytes).of(self.combine.carried);
        let merged =
            buffers
                .own
                .merge
                .merge(queue, self.combine, round.asked.inverse, rows, None)?;
        let count = round.asked.keys.len();
        if table.islands.sets().len() == 1 {
            return merged.apply(count, self.store.own_rows(round.asked.keys));
        }
        merged.emit(0..count, self.halves[0])?;
        // Where the islands interleave, the order of their rows does not tell which rank is the highest.
        let ranked = !self.combine.sums() && !table.islands.sets().iter().flatten().is_sorted();
        if ranked {
            let ranks =
                self.per_pulled_key(&pulls, |pull| pull.member as u64, 0, buffers.own.pulled)?;
            let list =
                |ranks: Span<u64>| Rows::dense(ranks.bytes(), size_of::<u64>()).of(DType::I64);
            queue.copy_rows(
                list(ranks).via(merged.winners()),
                list(buffers.own.priorities[0]),
                count,
                1,
            )?;
        }
        self.deliver(round, ranked)
    }

    /// Writes this rank's merged rows of `parts` back to back.
    fn emit_own(&self, parts: &Parts, to: Span<u8>) -> Result<()> {
        let _span = tracing::debug_span!("emit").entered();
        let (room, row_bytes) = (
            if self.staging.is_null() {
                to
            } else {
                self.staging
            },
            self.combine.row_bytes(),
        );
        let mut runs = parts.0.clone();
        runs.dedup_by(|next, run| {
            (run.end == next.start)
                .then(|| run.end = next.end)
                .is_some()
        });
        for (run, place) in runs
            .iter()
            .zip(Parts::of_counts(runs.iter().map(|run| run.len())).0)
        {
            self.own_rows
                .emit(run.clone(), room.rows(place, row_bytes))?;
        }
        if !self.staging.is_null() {
            self.route
                .queue
                .upload(room.first(parts.total() * row_bytes), to)?;
        }
        Ok(())
    }

    /// Lists a number for each pulled key: `first` of its list, plus `step` for each key before it there.
    fn per_pulled_key(
        &self,
        pulls: &[Pull],
        first: impl Fn(&Pull) -> u64,
        step: usize,
        room: Span<u64>,
    ) -> Result<Span<u64>> {
        let (queue, list) = (
            &self.route.queue,
            room.first(pulls.last().map_or(0, |pull| pull.to.end)),
        );
        let segment = |pull: &Pull| Segment {
            first: pull.to.start,
            end: pull.to.end,
            slots: Span::default(),
            base: first(pull),
        };
        let segments = queue.put(
            &pulls.iter().map(segment).collect::<Vec<_>>(),
            self.route.buffers.own.segments,
        )?;
        queue
            .resolve(Span::default(), segments, step, false, list)
            .map(|()| list)
    }

    /// Sends the outgoing half to the owners, and applies what comes in.
    fn deliver(&self, round: &Round, ranked: bool) -> Result<()> {
        let Route {
            queue,
            buffers,
            call,
            table,
            ..
        } = &self.route;
        let (
            Round {
                asked,
                outgoing,
                incoming,
                ..
            },
            own,
            me,
        ) = (round, &buffers.own, self.route.me());
        let (span, link, count) = (
            tracing::debug_span!("deliver").entered(),
            Link { call, queue },
            incoming.total(),
        );
        let to_itself = |from: Span<u8>, to: Span<u8>, bytes| {
            queue.copy(
                from.rows(outgoing.0[me].clone(), bytes),
                to.rows(incoming.0[me].clone(), bytes),
            )
        };
        let lists = [
            (asked.keys, own.inbox),
            (own.priorities[0], own.priorities[1]),
        ];
        for (from, to) in lists.into_iter().take(1 + ranked as usize) {
            to_itself(from.bytes(), to.bytes(), size_of::<u64>())?;
            link.swap(
                (from.bytes(), outgoing),
                (to.bytes(), incoming),
                size_of::<u64>(),
            )?;
        }
        let [from, to] = self.halves;
        to_itself(from, to, self.combine.row_bytes())?;
        link.swap_rows(
            (from, outgoing),
            (to, incoming),
            self.combine.row_bytes(),
            &table.counters,
        )?;
        // A transfer that is aborted lets the stream run on, over rows that never came.
        queue.mark()?.reached(call)?;
        drop(span);

        let distinct = own
            .dedup
            .run(queue, own.inbox.first(count), table.rows(), own.distinct)?;
        let merged = own.merge.merge(
            queue,
            self.combine,
            distinct.inverse,
            self.combine.dense(to),
            ranked.then_some(own.priorities[1]),
        )?;
        merged.apply(count, self.store.own_rows(distinct.keys))
    }
}
