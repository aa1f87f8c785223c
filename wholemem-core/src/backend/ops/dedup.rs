//! Dedup by bitmap: mark each key's bit, count the bits before each word, and read each key's rank.
//!
//! Unlike a hash table, this yields the distinct keys sorted: grouped by owner, in address order, and
//! the same on every run. Where the table is too large for one bitmap the same step runs again on the
//! next five bits, with one word for each prefix that occurred. Time and memory follow the batch.

use super::{NO_INDEX, NO_KEY, Op, for_each_index};
use crate::Result;
use crate::backend::Queue;
use crate::backend::cuda::{GpuQueue, Grid, Module, THREADS};
use crate::memory::{Carver, Span};
use std::sync::atomic::Ordering::Relaxed;

const MAX_SCAN_BLOCKS: usize = 1024;

/// 32 keys: which of them occur, and how many lower keys do.
#[repr(C, align(8))]
#[derive(Clone, Copy, Debug, Default, bytemuck::Pod, bytemuck::Zeroable)]
pub(crate) struct Word {
    pub bits: u32,
    pub before: u32,
}

impl Word {
    #[inline]
    pub(super) fn rank(self, bit: u32) -> u32 {
        self.before + (self.bits & ((1 << bit) - 1)).count_ones()
    }
}

/// The result of a dedup. Both lists are as long as its input.
#[derive(Clone, Copy, Default)]
pub(crate) struct Distinct {
    /// The distinct keys in order, and then `NO_KEY`.
    pub keys: Span<u64>,
    /// For each input, the index of its key, or `NO_INDEX` for `NO_KEY`.
    pub inverse: Span<u32>,
}

impl Distinct {
    pub fn carve(carver: &mut Carver, len: usize) -> Self {
        Self {
            keys: carver.take(len),
            inverse: carver.take(len),
        }
    }
}

/// The working memory of a dedup.
#[derive(Clone, Copy, Default)]
pub(crate) struct DedupSpace {
    words: Span<Word>,
    prefixes: Span<u64>,
    totals: Span<u32>,
}

/// Scanning this many words costs less than another level would.
fn top_words(queue: &Queue, len: usize) -> usize {
    (2 * len).max(if queue.gpu().is_some() {
        1 << 19
    } else {
        1 << 10
    })
}

impl DedupSpace {
    pub fn carve(carver: &mut Carver, queue: &Queue, len: usize) -> Self {
        Self {
            words: carver.take(top_words(queue, len)),
            prefixes: carver.take(len),
            totals: carver.take(MAX_SCAN_BLOCKS),
        }
    }

    /// Dedups `keys`, which are below `limit` or `NO_KEY`, into the start of `room`.
    pub fn run(
        &self,
        queue: &Queue,
        keys: Span<u64>,
        limit: u64,
        room: Distinct,
    ) -> Result<Distinct> {
        let len = keys.len();
        let distinct = Distinct {
            keys: room.keys.first(len),
            inverse: room.inverse.first(len),
        };
        if len == 0 {
            return Ok(distinct);
        }
        let words_above = |shift: u64| (limit >> shift >> 5) as usize + 1;
        let levels = 1
            + (0..)
                .take_while(|level| words_above(5 * level) > top_words(queue, len))
                .count();
        let mut parents = Span::default();
        for level in (0..levels).rev() {
            let shift = 5 * level as u64;
            let words = self.words.first(if parents.is_null() {
                words_above(shift)
            } else {
                len
            });
            let found = if level % 2 == 0 {
                distinct.keys
            } else {
                self.prefixes
            };
            queue.fill(words, 0)?;
            if level == 0 {
                queue.fill(found, 0xff)?;
            }
            queue.run(&Level {
                keys,
                words,
                parents,
                found,
                inverse: distinct.inverse,
                totals: self.totals,
                shift,
            })?;
            parents = found;
        }
        Ok(distinct)
    }
}

#[repr(C)]
struct Level {
    keys: Span<u64>,
    words: Span<Word>,
    /// The prefix that each word stands for. At the top level that is its index.
    parents: Span<u64>,
    found: Span<u64>,
    inverse: Span<u32>,
    totals: Span<u32>,
    shift: u64,
}

impl Level {
    /// The word and bit of input `i`.
    #[inline]
    fn bit(&self, i: usize) -> Option<(usize, u32)> {
        let key = Some(self.keys.get(i)).filter(|&key| key != NO_KEY)? >> self.shift;
        Some((
            if self.parents.is_null() {
                (key >> 5) as usize
            } else {
                self.inverse.get(i) as usize
            },
            key as u32 & 31,
        ))
    }
}

impl Op for Level {
    fn on_cpu(&self) {
        let halves = self.words.cast::<u32>();
        for_each_index(self.keys.len(), |i| {
            let Some((word, bit)) = self.bit(i) else {
                return;
            };
            let bits = halves.atomic(2 * word);
            if bits.load(Relaxed) >> bit & 1 == 0 {
                bits.fetch_or(1 << bit, Relaxed);
            }
        });
        let mut next = 0;
        for w in 0..self.words.len() {
            let mut bits = self.words.get(w).bits;
            if bits == 0 {
                continue;
            }
            self.words.set(
                w,
                Word {
                    bits,
                    before: next as u32,
                },
            );
            let prefix = if self.parents.is_null() {
                w as u64
            } else {
                self.parents.get(w)
            } << 5;
            while bits != 0 {
                self.found.set(next, prefix | bits.trailing_zeros() as u64);
                (next, bits) = (next + 1, bits & (bits - 1));
            }
        }
        for_each_index(self.keys.len(), |i| {
            self.inverse.set(
                i,
                self.bit(i)
                    .map_or(NO_INDEX, |(word, bit)| self.words.get(word).rank(bit)),
            );
        });
    }

    fn on_gpu(&self, queue: &GpuQueue) -> Result<()> {
        let (keys, words) = (
            self.keys.len(),
            self.words.len().min(MAX_SCAN_BLOCKS * THREADS),
        );
        [
            ("mark_keys", keys),
            ("count_marks", words),
            ("list_marks", words),
            ("rank_keys", keys),
        ]
        .into_iter()
        .try_for_each(|(kernel, threads)| {
            queue.launch(Module::Routing, kernel, Grid::threads(threads), self)
        })
    }
}
