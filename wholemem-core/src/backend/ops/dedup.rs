//! Dedup by bitmap: mark each key's bit, count the bits before each word, and read each key's rank.
//!
//! Unlike a hash table, this yields the distinct keys sorted: grouped by owner, in address order,
//! and the same on every run. Where the table is too large for one bitmap, the same step runs again
//! on the next five bits, with one word for each prefix that occurred. Time and memory follow the
//! batch.

use super::{NO_INDEX, NO_KEY, Op, for_each_index};
use crate::Result;
use crate::backend::Queue;
use crate::backend::cuda::{GpuQueue, Grid, Module, THREADS, kernel_struct};
use crate::memory::{Carver, HostSpan, HostSpanMut, Span, SpanMut};
use std::sync::atomic::Ordering::Relaxed;

const MAX_SCAN_BLOCKS: usize = 1024;
/// The bits of a key that choose its bit in a word.
const LEVEL_BITS: u64 = 5;

/// 32 keys: which of them occur, and how many lower keys do.
#[repr(C, align(8))]
#[derive(Clone, Copy, Debug, Default, bytemuck::Pod, bytemuck::Zeroable)]
pub(crate) struct Word {
    pub bits: u32,
    pub before: u32,
}
kernel_struct!(Word: bits, before);

impl Word {
    /// How many keys occur below that of `bit`.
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

/// Memory for a [`Distinct`].
#[derive(Clone, Copy, Default)]
pub(crate) struct DistinctSpace {
    pub keys: SpanMut<u64>,
    pub inverse: SpanMut<u32>,
}

impl DistinctSpace {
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
    words: SpanMut<Word>,
    prefixes: SpanMut<u64>,
    totals: SpanMut<u32>,
}

/// The most words that the top level may have. Scanning them costs less than another level would.
fn max_top_words(queue: &Queue, len: usize) -> usize {
    let always_cheap = if queue.is_gpu() { 1 << 19 } else { 1 << 10 };
    (2 * len).max(always_cheap)
}

/// The words of a bitmap of all keys below `limit`, at `level`.
fn bitmap_words(limit: u64, level: u64) -> usize {
    (limit >> (LEVEL_BITS * level) >> LEVEL_BITS) as usize + 1
}

impl DedupSpace {
    pub fn carve(carver: &mut Carver, queue: &Queue, len: usize) -> Self {
        Self {
            words: carver.take(max_top_words(queue, len)),
            prefixes: carver.take(len),
            totals: carver.take(MAX_SCAN_BLOCKS),
        }
    }

    /// Dedups `keys`, which are below `limit` or `NO_KEY`, into the start of `out`.
    pub fn run(
        &self,
        queue: &Queue,
        keys: Span<u64>,
        limit: u64,
        out: DistinctSpace,
    ) -> Result<Distinct> {
        let len = keys.len();
        let out_keys = out.keys.first(len);
        let inverse = out.inverse.first(len);
        let distinct = Distinct {
            keys: out_keys.shared(),
            inverse: inverse.shared(),
        };
        if len == 0 {
            return Ok(distinct);
        }
        let mut top = 0;
        while bitmap_words(limit, top) > max_top_words(queue, len) {
            top += 1;
        }
        let mut parents = Span::default();
        for level in (0..=top).rev() {
            let word_count = if level == top {
                bitmap_words(limit, top)
            } else {
                len
            };
            let words = self.words.first(word_count);
            // The levels alternate between two lists, so that the last one writes the result.
            let found = if level % 2 == 0 {
                out_keys
            } else {
                self.prefixes
            };
            queue.fill(words, 0)?;
            queue.run(&Level {
                keys,
                words,
                parents,
                found,
                inverse,
                totals: self.totals,
                shift: LEVEL_BITS * level,
            })?;
            parents = found.shared();
        }
        Ok(distinct)
    }
}

/// Finds the distinct values of `key >> shift`.
#[repr(C)]
pub(super) struct Level {
    keys: Span<u64>,
    words: SpanMut<Word>,
    /// The prefix that each word stands for. Absent at the top level, where that is its index.
    parents: Span<u64>,
    /// As long as the keys at least. `NO_KEY` fills it up.
    found: SpanMut<u64>,
    /// Below the top level, it starts as the index of each key's word.
    inverse: SpanMut<u32>,
    totals: SpanMut<u32>,
    shift: u64,
}
kernel_struct!(Level: keys, words, parents, found, inverse, totals, shift);

impl Op for Level {
    fn on_cpu(&self) {
        let level = HostLevel {
            keys: self.keys.on_host(),
            words: self.words.on_host(),
            half_words: self.words.cast().on_host(),
            parents: self.parents.on_host(),
            found: self.found.on_host(),
            inverse: self.inverse.on_host(),
            shift: self.shift,
        };
        for_each_index(self.keys.len(), |i| level.mark_key(i));
        level.list_marks();
        for_each_index(self.keys.len(), |i| level.rank_key(i));
    }

    fn on_gpu(&self, queue: &GpuQueue) -> Result<()> {
        let keys = Grid::threads(self.keys.len());
        let words = Grid::threads(self.words.len().min(MAX_SCAN_BLOCKS * THREADS));
        queue.launch(Module::Routing, "mark_keys", keys, self)?;
        queue.launch(Module::Routing, "count_marks", words, self)?;
        queue.launch(Module::Routing, "list_marks", words, self)?;
        queue.launch(Module::Routing, "rank_keys", keys, self)
    }
}

/// A [`Level`] that the CPU can run.
struct HostLevel {
    keys: HostSpan<u64>,
    words: HostSpanMut<Word>,
    /// The same memory as `words`. Each word's `bits` come first.
    half_words: HostSpanMut<u32>,
    parents: HostSpan<u64>,
    found: HostSpanMut<u64>,
    inverse: HostSpanMut<u32>,
    shift: u64,
}

/// Where a key is marked.
struct BitPosition {
    word: usize,
    bit: u32,
}

impl HostLevel {
    #[inline]
    fn position(&self, i: usize) -> Option<BitPosition> {
        let key = self.keys.get(i);
        if key == NO_KEY {
            return None;
        }
        let prefix = key >> self.shift;
        let word = if self.parents.is_null() {
            (prefix >> LEVEL_BITS) as usize
        } else {
            self.inverse.get(i) as usize
        };
        Some(BitPosition {
            word,
            bit: prefix as u32 % u32::BITS,
        })
    }

    #[inline]
    fn mark_key(&self, i: usize) {
        self.found.set(i, NO_KEY);
        let Some(BitPosition { word, bit }) = self.position(i) else {
            return;
        };
        let bits = self.half_words.atomic(2 * word);
        // Reading first keeps the threads from fighting over a hot key's word.
        if bits.load(Relaxed) & (1 << bit) == 0 {
            bits.fetch_or(1 << bit, Relaxed);
        }
    }

    /// Lists the marked prefixes in order, and tells each word how many lie before it.
    fn list_marks(&self) {
        let mut listed = 0;
        for word in 0..self.words.len() {
            let mut bits = self.words.get(word).bits;
            if bits == 0 {
                continue;
            }
            let before = listed as u32;
            self.words.set(word, Word { bits, before });
            let parent = if self.parents.is_null() {
                word as u64
            } else {
                self.parents.get(word)
            };
            while bits != 0 {
                let lowest = u64::from(bits.trailing_zeros());
                self.found.set(listed, parent << LEVEL_BITS | lowest);
                listed += 1;
                bits &= bits - 1;
            }
        }
    }

    #[inline]
    fn rank_key(&self, i: usize) {
        let rank = match self.position(i) {
            Some(BitPosition { word, bit }) => self.words.get(word).rank(bit),
            None => NO_INDEX,
        };
        self.inverse.set(i, rank);
    }
}
