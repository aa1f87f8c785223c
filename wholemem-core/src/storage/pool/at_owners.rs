//! The second way: each part goes to a member of the island that owns it, and one row comes back.

use super::parts::{Parts, Share, result_format};
use crate::Result;
use crate::backend::Queue;
use crate::backend::ops::{Bounds, Ids, RowsMut, Segment};
use crate::base::{DType, Pooling, RowFormat};
use crate::exchange::{ByRank, Link, TransferLease};
use crate::group::Collective;
use crate::memory::{Carver, Span, SpanMut};
use crate::storage::bags::BagList;
use crate::storage::{Batch, LocalRead, Store};
use std::ops::Range;
use std::sync::Arc;
use wholemem_comm::{Call, Vote};

/// A vote has one count for each rank, which holds the number of parts in this many bits.
const PART_BITS: u32 = 31;

/// Ids travel in the narrowest type that holds them all.
fn id_type(store: &Store) -> DType {
    match i32::try_from(store.spec.rows()) {
        Ok(_) => DType::I32,
        Err(_) => DType::I64,
    }
}

/// For each of the other islands, the rank that pools this rank's parts, and what those are.
pub(super) fn servers<'p>(store: &Store, parts: &'p Parts) -> Vec<(usize, &'p Share)> {
    let rank = store.spec.rank();
    let islands = store.sharers.all().iter();
    let servers = islands.map(|members| store.sharers.relay_in(members[0], rank));
    servers
        .zip(&parts.shares)
        .filter(|&(server, _)| server != rank)
        .collect()
}

/// The bytes that `share` takes on its way out and back.
pub(super) fn cost(store: &Store, parts: &Parts, share: &Share) -> usize {
    let weight_bytes = if parts.weights.is_null() {
        0
    } else {
        size_of::<f32>()
    };
    let per_id = id_type(store).size() + weight_bytes;
    let per_part = size_of::<u32>() + result_format(store).bytes();
    share.positions.len() * per_id + share.parts.len() * per_part
}

/// By rank, the places of ids and of parts.
struct Places {
    ids: ByRank,
    parts: ByRank,
}

struct Workspace {
    /// This rank's, part by part.
    ids: SpanMut<u8>,
    results: SpanMut<u8>,
    /// What the other ranks send, back to back, and what they get for it.
    their_ids: SpanMut<u8>,
    their_weights: SpanMut<f32>,
    their_starts: SpanMut<u32>,
    their_results: SpanMut<u8>,
    /// Where their parts begin in `their_ids`, and where the last one ends.
    offsets: SpanMut<u64>,
    segments: SpanMut<Segment>,
}

/// Parts that every rank has agreed to send and to serve.
pub(super) struct AtOwners {
    call: Arc<Call>,
    queue: Queue,
    weighted: bool,
    sent: Places,
    served: Places,
    /// For each rank, the sorted position at which the parts that it sends here begin.
    origins: Vec<u64>,
    work: Workspace,
    _scratch: TransferLease,
}

impl AtOwners {
    /// `weighted` says whether any rank has weights. An agreement must be due.
    pub fn agree(
        call: &Collective,
        store: &Store,
        batch: &Batch,
        parts: &mut Parts,
        weighted: bool,
    ) -> Result<Self> {
        let queue = batch.queue;
        let ranks = call.group().size();
        if weighted && parts.weights.is_null() {
            parts.weigh_evenly()?;
        }
        let mut positions = vec![Range::default(); ranks];
        let mut sent_parts = positions.clone();
        let mut counts = vec![0; ranks];
        for (server, share) in servers(store, parts) {
            positions[server] = share.positions.clone();
            sent_parts[server] = share.parts.clone();
            counts[server] = (share.positions.len() << PART_BITS | share.parts.len()) as u64;
        }
        let swap_counts = |counts| {
            call.agree(Vote {
                counts,
                ..Vote::default()
            })
        };
        let counts = swap_counts(counts)?.counts;
        let counts = counts.iter().map(|&count| count as usize);
        let served = Places {
            ids: ByRank::of_counts(counts.clone().map(|count| count >> PART_BITS)),
            parts: ByRank::of_counts(counts.map(|count| count % (1 << PART_BITS))),
        };

        // Should a rank lack the memory, all of them hear of it.
        call.expect_agreement();
        let id_format = RowFormat::new(1, id_type(store));
        let row_bytes = result_format(store).bytes();
        let layout = |carver: &mut Carver| Workspace {
            ids: carver.take(parts.order.len() * id_format.bytes()),
            results: carver.take(parts.count() * row_bytes),
            their_ids: carver.take(served.ids.total() * id_format.bytes()),
            their_weights: carver.take(if weighted { served.ids.total() } else { 0 }),
            their_starts: carver.take(served.parts.total()),
            their_results: carver.take(served.parts.total() * row_bytes),
            offsets: carver.take(served.parts.total() + 1),
            segments: carver.take(ranks + 1),
        };
        let (scratch, work) = TransferLease::borrow(call, &queue, layout)?;
        parts.sort_ids(batch.array, RowsMut::dense(work.ids, id_format))?;
        let origins = positions.iter().map(|range| range.start as u64).collect();
        Ok(Self {
            call: call.handle(),
            queue,
            weighted,
            origins: swap_counts(origins)?.counts,
            sent: Places {
                ids: ByRank::from_iter(positions),
                parts: ByRank::from_iter(sent_parts),
            },
            served,
            work,
            _scratch: scratch,
        })
    }

    /// Sends this rank's parts, pools those of the others and its own island's, and queues the
    /// replies.
    pub fn exchange(&self, store: &Arc<Store>, parts: &Parts, pooling: Pooling) -> Result<()> {
        let Self { queue, work, .. } = self;
        let traffic = &store.counters.traffic;
        let link = |sent, received| Link {
            call: &self.call,
            queue,
            sent,
            received,
        };
        let of_ids = link(&self.sent.ids, &self.served.ids);
        let of_parts = link(&self.sent.parts, &self.served.parts);
        let send = |link: &Link, from: Span<u8>, to: SpanMut<u8>, item_bytes| {
            link.count_ids(traffic, item_bytes);
            link.swap(from, to, item_bytes)
        };
        send(
            &of_ids,
            work.ids.shared(),
            work.their_ids,
            id_type(store).size(),
        )?;
        if self.weighted {
            send(
                &of_ids,
                parts.weights.bytes(),
                work.their_weights.bytes(),
                size_of::<f32>(),
            )?;
        }
        send(
            &of_parts,
            parts.starts.bytes(),
            work.their_starts.bytes(),
            size_of::<u32>(),
        )?;
        // A transfer that is aborted lets the stream run on, over ids that never came.
        queue.mark()?.reached(&self.call)?;

        // Pooling may load a kernel, which must not happen behind a transfer that waits for a peer.
        self.pool_theirs(store, pooling)?;
        self.pool_own(store, parts, pooling)?;
        let row_bytes = result_format(store).bytes();
        let back = of_parts.reversed();
        back.swap(work.their_results.shared(), work.results, row_bytes)?;
        back.count(traffic, row_bytes);
        Ok(())
    }

    /// Waits for the replies, and gives the result of every part.
    pub fn results(&self) -> Result<Span<u8>> {
        self.queue.mark()?.reached(&self.call)?;
        Ok(self.work.results.shared())
    }

    fn pool_theirs(&self, store: &Arc<Store>, pooling: Pooling) -> Result<()> {
        let Self {
            queue,
            work,
            served,
            ..
        } = self;
        let len = served.ids.total();
        let count = served.parts.total();
        // Each rank's starts count from its own origin. One more offset ends the last part.
        let mut segments = Vec::new();
        for (rank, parts) in served.parts.parts().enumerate() {
            segments.push(Segment {
                first: parts.start,
                end: parts.end,
                slots: work.their_starts.shared().slice(parts),
                base: (served.ids.of(rank).start as u64).wrapping_sub(self.origins[rank]),
            });
        }
        segments.push(Segment {
            first: count,
            end: count + 1,
            slots: Span::default(),
            base: len as u64,
        });
        let segments = queue.put(&segments, work.segments)?;
        queue.resolve(Span::default(), segments, 1, false, work.offsets)?;

        let offsets = Ids::new(work.offsets.bytes().shared(), DType::I64, false);
        let bags = BagList {
            ids: Ids::new(work.their_ids.shared(), id_type(store), false),
            bounds: Bounds::of_offsets(offsets, len, SpanMut::default()),
            weights: if self.weighted {
                work.their_weights.shared()
            } else {
                Span::default()
            },
            ..BagList::default()
        };
        self.pool(store, bags, pooling, work.their_results, store.spec.wire)
    }

    fn pool_own(&self, store: &Arc<Store>, parts: &Parts, pooling: Pooling) -> Result<()> {
        let rank = store.spec.rank();
        let Share {
            parts: own,
            positions,
        } = &parts.shares[store.sharers.index(rank)];
        let id_type = id_type(store);
        let ids = self
            .work
            .ids
            .shared()
            .rows(positions.clone(), id_type.size());
        let bags = BagList {
            ids: Ids::new(ids, id_type, false),
            bounds: parts.bounds(own.clone()).within(positions.clone()),
            weights: match self.weighted {
                true => parts.weights.slice(positions.clone()),
                false => Span::default(),
            },
            ..BagList::default()
        };
        // A fetch would round the rows that do not lie near, too.
        let seen_as = match store.is_near(rank) {
            true => store.spec.format,
            false => store.spec.wire,
        };
        let results = self
            .work
            .results
            .rows(own.clone(), result_format(store).bytes());
        self.pool(store, bags, pooling, results, seen_as)
    }

    fn pool(
        &self,
        store: &Arc<Store>,
        bags: BagList,
        pooling: Pooling,
        results: SpanMut<u8>,
        seen_as: RowFormat,
    ) -> Result<()> {
        let to = RowsMut::dense(results, result_format(store));
        let read = LocalRead { store, cache: None };
        read.pool_list(&self.queue, bags, pooling, to, seen_as)
    }
}
