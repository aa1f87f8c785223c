//! The CPU's version of [`Pool`].

use super::bags::HostBounds;
use super::cast::converter;
use super::pool::{PIECE, Pieces};
use super::rows::HostRowMap;
use super::values::RowValues;
use super::{Pool, SKIP, ZEROS, racy, vectors};
use crate::base::{DType, Pooling, in_pieces};
use crate::memory::{HostSpan, HostSpanMut};
use bytemuck::{cast_slice, cast_slice_mut};
use std::iter::zip;
use std::ops::Range;

/// Bytes of rows that one task reads.
const TASK_BYTES: usize = 1 << 20;
/// Short bags are pooled in runs of at most this many rows, which keeps the pooling loop short.
const RUN_ROWS: usize = PIECE;
/// The results of a run are finished while they lie in the cache.
const RUN_VALUES: usize = 4096;
/// How far prefetching runs ahead.
const AHEAD_BYTES: usize = 4096;
const MIN_AHEAD_ROWS: usize = 8;
const MAX_AHEAD_ROWS: usize = 16;

/// The rows of some pieces that follow each other.
#[derive(Clone, Copy)]
pub(super) struct Terms<'a> {
    /// Where each piece begins among the rows, and where the last one ends.
    pub starts: &'a [usize],
    /// Some may be `SKIP` or `ZEROS`, which are no rows.
    pub addresses: &'a [u64],
    /// For each of them, an address to prefetch.
    pub later: &'a [u64],
    /// Absent without weights.
    pub weights: HostSpan<f32>,
}

/// A maximum keeps a NaN.
#[inline(always)]
fn join(result: &mut [f32], row: &[f32], weight: f32, pooling: Pooling) {
    for (result, &value) in zip(result, row) {
        if pooling != Pooling::Max {
            *result += value * weight;
        } else if value > *result || value.is_nan() {
            *result = value;
        }
    }
}

pub(super) fn run(pool: &Pool, pieces: Pieces) {
    let task_rows = TASK_BYTES / pool.rows.format().bytes().max(64);
    in_pieces(pieces.counts.len(), task_rows / PIECE, |windows| {
        Task::new(pool, pieces).pool_later_pieces(windows);
    });
    let usual_size = (pool.bounds.len / pool.bounds.count).clamp(1, PIECE);
    in_pieces(pool.bounds.count, task_rows / usual_size, |bags| {
        Task::new(pool, pieces).pool_bags(bags);
    });
}

struct Task<'a> {
    pool: &'a Pool,
    dim: usize,
    rows: HostRowMap,
    bounds: HostBounds,
    partials: HostSpanMut<f32>,
    partial_counts: HostSpanMut<u32>,
    ahead: usize,
    vectors: Option<vectors::Pooler>,
    values: RowValues,
    /// Those of the current run, as in [`Terms`].
    starts: Vec<usize>,
    addresses: [u64; RUN_ROWS + MAX_AHEAD_ROWS],
}

impl<'a> Task<'a> {
    fn new(pool: &'a Pool, pieces: Pieces) -> Self {
        let format = pool.rows.format();
        Self {
            pool,
            dim: format.dim,
            rows: pool.rows.on_host(),
            bounds: pool.bounds.on_host(),
            partials: pieces.rows.on_host(),
            partial_counts: pieces.counts.on_host(),
            ahead: (AHEAD_BYTES / format.bytes()).clamp(MIN_AHEAD_ROWS, MAX_AHEAD_ROWS),
            vectors: vectors::Pooler::new(format, pool.pooling, !pool.weights.is_null()),
            values: RowValues::new(format),
            starts: Vec::new(),
            addresses: [SKIP; _],
        }
    }

    /// Makes the run the piece that `positions` begin with.
    fn start_run(&mut self, positions: Range<usize>) {
        self.starts.clear();
        self.starts.extend([0, positions.len().min(PIECE)]);
    }

    /// Gives each piece of the run, whose `first` position this is, a row of `results`.
    fn pool_run(&mut self, first: usize, results: &mut [f32]) {
        let len = self.starts[self.starts.len() - 1];
        let end = self.pool.bounds.len.min(first + len + self.ahead);
        let addresses = &mut self.addresses[..len + self.ahead];
        self.rows.list(first..end, addresses);
        let mut weights = self.pool.weights.on_host();
        if !weights.is_null() {
            weights = weights.slice(first..first + len);
        }
        let terms = Terms {
            starts: &self.starts,
            addresses: &addresses[..len],
            later: &addresses[self.ahead..],
            weights,
        };
        match &self.vectors {
            // SAFETY: the addresses come from a `Rows` of the pooler's format.
            Some(vectors) => unsafe { vectors.pool(terms, results) },
            // SAFETY: as above.
            None => unsafe { pool_row_by_row(&mut self.values, terms, self.pool.pooling, results) },
        }
    }

    /// The number of rows in a piece of the run.
    fn count(&self, piece: usize) -> u32 {
        let addresses = &self.addresses[self.starts[piece]..self.starts[piece + 1]];
        addresses.iter().filter(|&&address| address > ZEROS).count() as u32
    }

    fn partial(&self, window: usize) -> HostSpanMut<f32> {
        self.partials
            .slice(window * self.dim..(window + 1) * self.dim)
    }

    fn pool_later_pieces(&mut self, windows: Range<usize>) {
        for window in windows {
            let Some(bag) = self.bounds.find(window * PIECE) else {
                continue;
            };
            let bag = self.bounds.of(bag);
            let begin = window * PIECE + bag.start % PIECE;
            if begin <= bag.start || begin >= bag.end {
                continue;
            }
            self.start_run(begin..bag.end);
            self.partial(window)
                .write(|partial| self.pool_run(begin, partial));
            self.partial_counts.set(window, self.count(0));
        }
    }

    fn pool_bags(&mut self, mut bags: Range<usize>) {
        let format = self.pool.to.format();
        let targets = self.pool.to.shared().on_host();
        let narrow = converter(DType::F32, format.dtype);
        let mut wide = Vec::new();
        while !bags.is_empty() {
            let run = self.next_run(&bags);
            bags.start = run.end;
            let address = targets.address(run.start);
            // SAFETY: whole rows of a dense `RowsMut`, which outlives the operation.
            let target = unsafe { HostSpanMut::from_raw(address, run.len() * format.bytes()) };
            // Pooled rows go to the caller's output or to working memory, never to a table.
            target.write(|target: &mut [u8]| {
                if format.dtype == DType::F32 {
                    return self.finish_run(run, cast_slice_mut(target));
                }
                wide.resize(run.len() * self.dim, 0.0);
                self.finish_run(run, &mut wide);
                narrow(cast_slice(&wide), target);
            });
        }
    }

    /// Makes a run of the first pieces of some of `bags`, and gives those. A long bag stays alone.
    fn next_run(&mut self, bags: &Range<usize>) -> Range<usize> {
        let first = self.bounds.of(bags.start);
        self.start_run(first.clone());
        for bag in bags.start + 1..bags.end.min(bags.start + RUN_VALUES / self.dim) {
            let end = self.bounds.start(bag + 1) - first.start;
            if end > RUN_ROWS {
                break;
            }
            self.starts.push(end);
        }
        bags.start..bags.start + self.starts.len() - 1
    }

    /// Makes `results` those of the whole `bags`, whose first pieces are the run.
    fn finish_run(&mut self, bags: Range<usize>, results: &mut [f32]) {
        let pooling = self.pool.pooling;
        let first = self.bounds.of(bags.start);
        self.pool_run(first.start, results);
        let mut later_rows = 0;
        for piece in 1..first.len().div_ceil(PIECE) {
            let window = first.start / PIECE + piece;
            self.partial(window)
                .read(|partial| join(results, partial, 1.0, pooling));
            later_rows += self.partial_counts.get(window);
        }
        if pooling == Pooling::Sum {
            return;
        }
        let divisors = self.pool.divisors.on_host();
        for (piece, result) in results.chunks_exact_mut(self.dim).enumerate() {
            let count = self.count(piece) + later_rows;
            if count == 0 {
                result.fill(0.0);
            } else if pooling == Pooling::Mean {
                let divisor = match divisors.is_null() {
                    true => count,
                    false => divisors.get(bags.start + piece),
                };
                result.iter_mut().for_each(|value| *value /= divisor as f32);
            }
        }
    }
}

/// Gives each piece of `terms` its sum or maximum in `results`, on any processor.
///
/// # Safety
/// Each row among the terms is a whole one in the format of `values`.
unsafe fn pool_row_by_row(
    values: &mut RowValues,
    terms: Terms,
    pooling: Pooling,
    results: &mut [f32],
) {
    let format = values.format();
    let prefetch_bytes = format.bytes().min(AHEAD_BYTES);
    results.fill(if pooling == Pooling::Max {
        f32::NEG_INFINITY
    } else {
        0.0
    });
    for (piece, result) in zip(
        terms.starts.windows(2),
        results.chunks_exact_mut(format.dim),
    ) {
        for i in piece[0]..piece[1] {
            racy::prefetch(terms.later[i], prefetch_bytes);
            if terms.addresses[i] <= ZEROS {
                continue;
            }
            let weight = if terms.weights.is_null() {
                1.0
            } else {
                terms.weights.get(i)
            };
            // SAFETY: passed on from the caller.
            join(
                result,
                unsafe { values.at(terms.addresses[i]) },
                weight,
                pooling,
            );
        }
    }
}
