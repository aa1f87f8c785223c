//! A batch's bags, divided into parts.

use crate::Result;
use crate::backend::ops::{
    Bounds, Bucket, DedupSpace, DistinctSpace, LabelParts, ListParts, Pool, Rows, RowsMut,
    SortSpace,
};
use crate::backend::{Array, Queue};
use crate::base::{DType, Pooling, RowFormat};
use crate::exchange::TransferLease;
use crate::group::{Collective, Island};
use crate::memory::{Carver, Span, SpanMut};
use crate::storage::{BagBatch, Store};
use std::ops::Range;

const WEIGHT: RowFormat = RowFormat::new(1, DType::F32);

struct Workspace {
    island_of_rank: SpanMut<u64>,
    /// Each island's first key, and then the number of keys.
    first_keys: SpanMut<u64>,
    keys: SpanMut<u64>,
    sorted_keys: SpanMut<u64>,
    distinct: DistinctSpace,
    dedup: DedupSpace,
    sort: SortSpace,
    /// Two reports of [`Bucket`].
    reports: SpanMut<u64>,
    weights: SpanMut<f32>,
    addresses: SpanMut<u64>,
    counts: SpanMut<u32>,
}

/// What one island owns of a batch.
pub(super) struct Share {
    pub parts: Range<usize>,
    /// Among the sorted positions.
    pub positions: Range<usize>,
}

/// The parts lie island by island, and then bag by bag. Each keeps the order of its ids.
pub(super) struct Parts {
    queue: Queue,
    /// By island.
    pub shares: Vec<Share>,
    keys: Span<u64>,
    /// The batch's positions, part by part.
    pub order: Span<u32>,
    /// Where each part begins in `order`, and where the last one ends.
    pub starts: Span<u32>,
    /// In that order. Absent without weights.
    pub weights: Span<f32>,
    work: Workspace,
    _scratch: TransferLease,
}

/// The sets of ranks whose rows make one part. They set the order of a sum, which a write-back cache
/// must not change.
pub(super) fn owners_of_parts<'a>(store: &'a Store, queue: &Queue) -> &'a Island {
    match store.write_back.is_some() && !queue.is_gpu() {
        true => &store.spec.island,
        false => &store.sharers,
    }
}

impl Parts {
    /// It waits for the queue.
    pub fn new(call: &Collective, store: &Store, bags: &BagBatch) -> Result<Self> {
        let queue = bags.batch.queue;
        let owners = owners_of_parts(store, &queue);
        let islands = owners.all().len();
        let ranks = call.group().size();
        let count = bags.list.bounds.count;
        let len = bags.batch.len();
        let report_len = islands + 2;
        let layout = |carver: &mut Carver| Workspace {
            island_of_rank: carver.take(ranks),
            first_keys: carver.take(islands + 1),
            keys: carver.take(len),
            sorted_keys: carver.take(len),
            distinct: DistinctSpace::carve(carver, len),
            dedup: DedupSpace::carve(carver, &queue, len),
            sort: SortSpace::carve(carver, len),
            reports: carver.take(2 * report_len),
            weights: carver.take(len),
            addresses: carver.take(count * islands),
            counts: carver.take(count),
        };
        let (scratch, work) = TransferLease::borrow(call, &queue, layout)?;

        let island_of = |rank| owners.index(rank) as u64;
        let island_of_rank: Vec<u64> = (0..ranks).map(island_of).collect();
        queue.run(&LabelParts {
            ids: bags.list.ids,
            table: store.map(&queue),
            bounds: bags.list.bounds,
            islands: queue.put(&island_of_rank, work.island_of_rank)?,
            keys: work.keys,
        })?;
        let keys = work.keys.shared();
        let limit = (islands * count) as u64;
        let distinct = work.dedup.run(&queue, keys, limit, work.distinct)?;
        let sorted = work.sort.run(&queue, distinct.inverse)?;
        let sorted_keys = Rows::words(keys).via(sorted.order);
        queue.copy_rows(sorted_keys, RowsMut::words(work.sorted_keys), len)?;

        let first_keys: Vec<u64> = (0..=islands)
            .map(|island| (island * count) as u64)
            .collect();
        let starts = queue.put(&first_keys, work.first_keys)?;
        for (index, keys) in [distinct.keys, work.sorted_keys.shared()]
            .into_iter()
            .enumerate()
        {
            queue.run(&Bucket {
                keys,
                starts,
                bad: Span::default(),
                report: work.reports.rows(index..index + 1, report_len),
            })?;
        }
        let reports = queue.to_vec(work.reports.shared())?;
        let (of_parts, of_positions) = reports.split_at(report_len);
        let range =
            |bounds: &[u64], island: usize| bounds[island] as usize..bounds[island + 1] as usize;
        let share = |island| Share {
            parts: range(of_parts, island),
            positions: range(of_positions, island),
        };
        let part_count = of_parts[islands] as usize;

        let mut parts = Self {
            queue,
            shares: (0..islands).map(share).collect(),
            keys: distinct.keys.first(part_count),
            order: sorted.order.first(of_positions[islands] as usize),
            starts: sorted.starts.first(part_count + 1),
            weights: Span::default(),
            work,
            _scratch: scratch,
        };
        if !bags.list.weights.is_null() {
            let weights = parts.work.weights.first(parts.order.len());
            let from = Rows::dense(bags.list.weights.bytes(), WEIGHT).via(parts.order);
            queue.copy_rows(from, RowsMut::dense(weights.bytes(), WEIGHT), weights.len())?;
            parts.weights = weights.shared();
        }
        Ok(parts)
    }

    pub fn count(&self) -> usize {
        self.keys.len()
    }

    /// Gives a batch without weights some that change nothing.
    pub fn weigh_evenly(&mut self) -> Result<()> {
        let ones = vec![1.0; self.order.len()];
        self.weights = self.queue.put(&ones, self.work.weights)?;
        Ok(())
    }

    /// Writes `ids`, which are the batch's, part by part.
    pub fn sort_ids(&self, ids: Array, to: RowsMut) -> Result<()> {
        let from = ids.dense(1).via(self.order);
        self.queue.copy_rows(from, to, self.order.len())
    }

    /// How some of the parts divide `order`.
    pub fn bounds(&self, parts: Range<usize>) -> Bounds {
        let starts = self.starts.slice(parts.start..parts.end + 1);
        Bounds::of_starts(starts, self.order.len())
    }

    /// Pools each bag's parts, whose `results` lie in order.
    pub fn combine(
        &self,
        store: &Store,
        results: Span<u8>,
        pooling: Pooling,
        to: RowsMut,
    ) -> Result<()> {
        let format = result_format(store);
        let islands = self.shares.len();
        let Workspace {
            addresses, counts, ..
        } = self.work;
        self.queue.run(&ListParts {
            keys: self.keys,
            starts: self.starts,
            base: results.address(),
            stride: format.bytes() as u64,
            islands,
            addresses,
            counts,
        })?;
        let pool = Pool {
            rows: Rows::by_address(addresses.shared(), 0, format),
            bounds: Bounds::of_size(islands, counts.len()),
            pooling,
            weights: Span::default(),
            divisors: counts.shared(),
            to,
        };
        self.queue.pool(&store.scratch, pool)
    }
}

/// That of a pooled part.
pub(super) fn result_format(store: &Store) -> RowFormat {
    store.spec.format.cast(DType::F32)
}

/// How a part is pooled, in a bag that is pooled by `pooling`.
pub(super) fn part_pooling(pooling: Pooling) -> Pooling {
    match pooling {
        Pooling::Mean => Pooling::Sum,
        other => other,
    }
}
