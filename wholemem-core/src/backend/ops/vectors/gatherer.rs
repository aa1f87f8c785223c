//! Gathers rows of a few cache lines. It uses inline assembly, for the reasons in `racy.rs`.
//!
//! Such a gather waits on memory, and a branch that the processor guesses wrong stops it from
//! asking for more. So the loops here run equally often for every row.

use crate::backend::ops::{SKIP, ZEROS, racy};
use crate::memory::HostSpanMut;
use std::arch::asm;
use std::arch::x86_64::__m256;

const VECTOR: u64 = 32;
const LINE: u64 = racy::LINE as u64;
/// Below this size, rows are not worth streaming. A Xeon then gains by prefetching their output,
/// and an EPYC without AVX-512 loses.
const SHORT_ROW: u64 = 256;
/// How far the prefetching of their output runs ahead.
const OUTPUT_AHEAD: u64 = 512;

/// Exists only where the processor has the instructions, and they are the fastest way.
pub struct Gatherer {
    row_bytes: u64,
    prefetches_output: bool,
}

impl Gatherer {
    /// `streams` says whether the output is large enough to be written past the cache.
    pub fn new(row_bytes: usize, streams: bool) -> Option<Self> {
        let row_bytes = row_bytes as u64;
        let has_avx512 = is_x86_feature_detected!("avx512f");
        // Streaming pays for long rows, and for shorter ones where one store fills a line.
        let limit = match streams && has_avx512 {
            true => SHORT_ROW,
            false => 2048,
        };
        let suits = LINE < row_bytes && row_bytes < limit;
        (suits && is_x86_feature_detected!("avx")).then_some(Self {
            row_bytes,
            prefetches_output: has_avx512 && row_bytes < SHORT_ROW,
        })
    }

    /// Copies the rows at `sources` to `to`, back to back, and prefetches those at `later`.
    ///
    /// # Safety
    /// Each source is `SKIP`, `ZEROS` or the address of a whole row, and `later` is as long.
    pub unsafe fn gather(&self, sources: &[u64], later: &[u64], to: HostSpanMut<u8>) {
        assert_eq!(to.len() as u64, sources.len() as u64 * self.row_bytes);
        // SAFETY: the processor has the instructions, and the caller vouches for the rows.
        unsafe { gather(self, sources, later, to) }
    }
}

/// # Safety
/// As for [`Gatherer::gather`]. `to` holds the rows, each of which is longer than a vector.
#[target_feature(enable = "avx")]
unsafe fn gather(gatherer: &Gatherer, sources: &[u64], later: &[u64], to: HostSpanMut<u8>) {
    let Gatherer {
        row_bytes,
        prefetches_output,
    } = *gatherer;
    for (k, (&source, &later)) in sources.iter().zip(later).enumerate() {
        let row = to.slice(k * row_bytes as usize..(k + 1) * row_bytes as usize);
        let target = row.address();
        let mut at = 0;
        while at < row_bytes {
            racy::prefetch_line(later + at);
            if prefetches_output {
                racy::prefetch_line(target + OUTPUT_AHEAD + at);
            }
            at += LINE;
        }
        racy::prefetch_line(later + row_bytes - 1);
        if source == ZEROS {
            racy::fill(row, 0);
        } else if source != SKIP && source != target {
            // The last vector may overlap the one before it.
            let last = row_bytes - VECTOR;
            let mut at = 0;
            // SAFETY: every vector ends within both rows.
            unsafe {
                while at < last {
                    move_vector(source + at, target + at);
                    at += VECTOR;
                }
                move_vector(source + last, target + last);
            }
        }
    }
}

/// # Safety
/// A vector can be read at `from`, and written at `to`.
#[inline]
#[target_feature(enable = "avx")]
unsafe fn move_vector(from: u64, to: u64) {
    // The value is typed, so that the compiler clears the upper halves before any SSE code.
    let _value: __m256;
    // SAFETY: passed on from the caller.
    unsafe {
        asm!(
            "vmovups {value}, [{from}]",
            "vmovups [{to}], {value}",
            from = in(reg) from,
            to = in(reg) to,
            value = out(ymm_reg) _value,
            options(nostack, preserves_flags),
        )
    };
}
