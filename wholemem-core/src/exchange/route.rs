//! The route of a batch's keys: from each rank to their relays, and on to their owners, in rounds that
//! fit the buffers. Gathers and writes share it.

use super::Buffers;
use super::buffers::{fan, key_capacity};
use super::link::Parts;
use crate::Result;
use crate::backend::Queue;
use crate::backend::ops::{Bucket, Distinct, NO_INDEX, NO_KEY, Piece};
use crate::memory::Span;
use crate::table::{Core, Store};
use std::sync::Arc;
use wholemem_comm::{Call, Error, Grouping, Vote, ensure, error};

/// Checks that every round can take at least one row of `row_bytes` for each owner.
pub(crate) fn min_capacity(
    islands: &Grouping,
    buffer_bytes: usize,
    row_bytes: usize,
) -> Result<()> {
    let rows = 2 * fan(islands);
    let needed = (rows * row_bytes + 1024).max(if rows > key_capacity(buffer_bytes) {
        128 * rows
    } else {
        0
    });
    ensure!(
        needed <= buffer_bytes,
        InvalidInput,
        "rows of {row_bytes} bytes on this many ranks need a group with buffer_bytes of {needed}, not {buffer_bytes}"
    );
    Ok(())
}

/// How many rows the buffers take.
#[derive(Clone, Copy)]
pub(super) struct Capacity {
    /// If the batch goes in one round.
    pub whole: usize,
    /// In each of several.
    pub round: usize,
    /// Whether a rank's own rows take up room too, as a write's do.
    pub posts_rows: bool,
}

/// What all ranks have agreed to move at once.
pub(super) struct Round {
    /// By owner, the indices of this rank's keys.
    pub mine: Parts,
    /// For each member of the island, by owner, the places of its keys in its outbox.
    pub posted: Vec<Parts>,
    /// As a relay: the keys that it asks for, and the index of each key that it pulled.
    pub asked: Distinct,
    /// By owner, the places in `asked`.
    pub outgoing: Parts,
    /// As an owner: by relay, the places of the keys that come in.
    pub incoming: Parts,
    /// Which of each pair of buffers it uses.
    pub parity: usize,
    pub last: bool,
}

pub(super) struct Route {
    pub call: Arc<Call>,
    pub queue: Queue,
    pub buffers: Arc<Buffers>,
    pub table: Arc<Core>,
    capacity: Capacity,
    starts: Span<u64>,
    report: Span<u64>,
    /// This rank's sorted keys, in the memory of the queue beside them.
    keys: (Span<u64>, Queue),
    /// By owner, those that no round has taken yet.
    rest: Parts,
    /// A host copy of the keys, once it is clear that they need several rounds.
    listed: Option<Vec<u64>>,
    rounds: usize,
}

impl Route {
    pub fn new(
        call: &Arc<Call>,
        queue: Queue,
        lane: &crate::group::Lane,
        table: &Arc<Core>,
        store: &Store,
        capacity: Capacity,
    ) -> Result<Self> {
        let buffers = lane
            .buffers
            .clone()
            .ok_or_else(|| error!(Poisoned, "the group has no buffers"))?;
        // Peers learn that this rank has finished with their buffers from its next wait.
        queue.follow(&lane.done)?;
        let capacity = Capacity {
            whole: capacity.whole.min(buffers.keys),
            round: capacity.round.min(buffers.keys),
            ..capacity
        };
        let (starts, report, keys) = (
            store.map(&queue).starts,
            lane.report.words,
            (Span::default(), queue),
        );
        let (call, table) = (call.clone(), table.clone());
        Ok(Self {
            call,
            queue,
            buffers,
            table,
            capacity,
            starts,
            report,
            keys,
            rest: Parts(Vec::new()),
            listed: None,
            rounds: 0,
        })
    }

    pub fn me(&self) -> usize {
        self.call.comm().rank()
    }

    pub fn members(&self) -> &[usize] {
        self.table.islands.members(self.me())
    }

    /// Whether keys pass through relays. Where every rank is an island, each is its own.
    pub fn relayed(&self) -> bool {
        self.table.islands.sets().len() < self.call.comm().size()
    }

    fn outbox(&self) -> Span<u64> {
        if self.relayed() {
            self.buffers.of(self.me()).outbox
        } else {
            self.buffers.own.asked[self.rounds % 2]
        }
    }

    /// Waits for the queue, and reads how the sorted `keys` divide among the owners, and the word `bad`.
    fn bucket(
        &self,
        queue: &Queue,
        keys: Span<u64>,
        starts: Span<u64>,
        bad: Span<u32>,
    ) -> Result<(Parts, u32)> {
        queue.run(&Bucket {
            keys,
            starts,
            bad,
            report: self.report,
        })?;
        self.queue.mark()?.reached(&self.call)?;
        let bound = |rank| self.report.get(rank) as usize;
        let ranks = self.call.comm().size();
        Ok((
            Parts(
                (0..ranks)
                    .map(|rank| bound(rank)..bound(rank + 1))
                    .collect(),
            ),
            bound(ranks + 1) as u32,
        ))
    }

    /// Posts the sorted `keys`, which `source` has made, or as many as fit. If `bad` holds a position,
    /// `blame` turns it into the error that every rank gets.
    pub fn post(
        &mut self,
        source: &Queue,
        keys: Span<u64>,
        bad: Span<u32>,
        blame: impl FnOnce(usize) -> Error,
    ) -> Result<()> {
        let _span = tracing::debug_span!("post").entered();
        let (first, on_host) = (
            keys.first(keys.len().min(self.buffers.keys)),
            source.gpu().is_none(),
        );
        let starts = if on_host {
            Span::of(&self.table.shards.starts)
        } else {
            self.starts
        };
        if on_host {
            self.queue.upload(
                first.first(first.partition_point(|key| key != NO_KEY)),
                self.outbox(),
            )?;
        } else {
            self.queue.copy(first, self.outbox())?;
        }
        let bad = self.bucket(source, keys, starts, bad).map(|(parts, bad)| {
            (self.keys, self.rest) = ((keys, *source), parts);
            bad
        })?;
        if bad == NO_INDEX {
            Ok(())
        } else {
            self.call.settle(Err(blame(bad as usize)))
        }
    }

    /// Agrees on the next round.
    pub fn next(&mut self) -> Result<Round> {
        if self.listed.is_none() {
            if let Some(round) = self.relay(self.rest.clone(), self.capacity.whole, true)? {
                return Ok(round);
            }
            self.listed = Some(self.keys.1.to_vec(self.keys.0.first(self.rest.total()))?);
        }
        let (mine, last) = self.cut()?;
        self.post_again(&mine)?;
        let round = self.relay(mine, self.capacity.round, last)?;
        self.rounds += 1;
        round.ok_or_else(|| error!(Mismatch, "a round does not fit the buffers"))
    }

    /// Takes each owner's keys below a threshold that all ranks share, so that equal keys meet in one round.
    fn cut(&mut self) -> Result<(Parts, bool)> {
        let (keys, quota) = (
            self.listed.as_deref().unwrap_or_default(),
            self.capacity.round / fan(&self.table.islands),
        );
        let first_left_out = |rest: &std::ops::Range<usize>| {
            keys[rest.clone()].get(quota).copied().unwrap_or(NO_KEY)
        };
        let thresholds = self
            .call
            .minimum(self.rest.0.iter().map(first_left_out).collect())?;
        let take = |(rest, &threshold): (&mut std::ops::Range<usize>, &u64)| {
            // Only the plain gather keeps repeats, of which one key may have more than a round takes.
            let below = if self.table.dedup || self.capacity.posts_rows {
                keys[rest.clone()].partition_point(|&key| key < threshold)
            } else {
                quota.min(rest.len())
            };
            rest.start += below;
            rest.start - below..rest.start
        };
        let mine = Parts(self.rest.0.iter_mut().zip(&thresholds).map(take).collect());
        Ok((
            mine,
            thresholds.iter().all(|&threshold| threshold == NO_KEY),
        ))
    }

    fn post_again(&self, mine: &Parts) -> Result<()> {
        let _span = tracing::debug_span!("post").entered();
        let keys = self.listed.as_deref().unwrap_or_default();
        let taken: Vec<u64> = mine
            .0
            .iter()
            .flat_map(|part| &keys[part.clone()])
            .copied()
            .collect();
        self.queue.put(&taken, self.outbox())?;
        self.queue.mark()?.reached(&self.call)
    }

    /// The lists that `relay` pulls, in order: for each owner that it serves, each member's.
    pub fn pulls<'a>(
        &'a self,
        relay: usize,
        posted: &'a [Parts],
    ) -> impl Iterator<Item = Pull> + 'a {
        let owners = (0..self.call.comm().size())
            .filter(move |&owner| self.table.islands.relay(relay, owner) == relay);
        let lists = owners.flat_map(move |owner| {
            self.members()
                .iter()
                .zip(posted)
                .map(move |(&member, parts)| (owner, member, parts.0[owner].clone()))
        });
        lists
            .filter(|list| !list.2.is_empty())
            .scan(0, |end, (owner, member, from)| {
                let to = std::mem::replace(end, *end + from.len())..*end;
                Some(Pull {
                    owner,
                    member,
                    from,
                    to,
                })
            })
    }

    /// Dedups the island's keys for the owners that this rank serves, and agrees with all ranks on the
    /// counts. Gives nothing if some rank would have more than `capacity` rows.
    fn relay(&self, mine: Parts, capacity: usize, last: bool) -> Result<Option<Round>> {
        let (own, me, parity) = (&self.buffers.own, self.me(), self.rounds % 2);
        let (mut posted, mut outgoing) = (Vec::new(), Parts::of_counts(mine.counts()));
        let mut asked = Distinct {
            keys: own.asked[parity],
            inverse: self.buffers.of(me).slots[parity],
        };
        let mut fits = mine.total()
            <= if self.capacity.posts_rows {
                capacity
            } else {
                self.buffers.keys
            };
        if self.relayed() {
            let counts = self.call.meet(Ok(mine.counts().collect::<Vec<_>>()))?;
            let _span = tracing::debug_span!("relay").entered();
            let nodes = &self.call.comm().topology().nodes;
            posted = self
                .members()
                .iter()
                .map(|&member| Parts::of_counts(counts[nodes.position(member)].clone()))
                .collect();
            let pulls: Vec<_> = self.pulls(me, &posted).collect();
            let pulled = pulls.last().map_or(0, |pull| pull.to.end);
            fits &= posted
                .iter()
                .map(Parts::total)
                .chain([pulled])
                .all(|count| count <= self.buffers.keys);
            if fits {
                let piece = |pull: Pull| {
                    Piece::new(
                        self.buffers.of(pull.member).outbox.slice(pull.from),
                        own.pulled.slice(pull.to),
                    )
                };
                self.queue
                    .copy_batch(pulls.into_iter().map(piece).collect(), own.pieces)?;
                asked = own.dedup.run(
                    &self.queue,
                    own.pulled.first(pulled),
                    self.table.rows(),
                    asked,
                )?;
                outgoing = self
                    .bucket(&self.queue, asked.keys, self.starts, Span::default())?
                    .0;
            }
        }
        let load = if fits {
            outgoing.total() as u64
        } else {
            u64::MAX
        };
        let counts = outgoing.counts().map(|count| count as u64).collect();
        let tally = self.call.agree(Ok(Vote {
            counts,
            load,
            notice: None,
        }))?;
        if tally.load.max(tally.inflow) > capacity as u64 {
            return Ok(None);
        }
        asked.keys = asked.keys.first(outgoing.total());
        let incoming = Parts::of_counts(tally.counts.into_iter().map(|count| count as usize));
        Ok(Some(Round {
            mine,
            posted,
            asked,
            outgoing,
            incoming,
            parity,
            last,
        }))
    }
}

/// One member's keys for one owner: their places in its outbox, and in the relay's list.
pub(super) struct Pull {
    pub owner: usize,
    pub member: usize,
    pub from: std::ops::Range<usize>,
    pub to: std::ops::Range<usize>,
}
