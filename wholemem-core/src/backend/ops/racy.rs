//! The CPU's instructions for moving one row.

use crate::memory::Span;
#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::*;

const LINE: u64 = 64;

/// Asks for the cache lines of `len` bytes. Any address is harmless.
#[inline(always)]
pub(super) fn prefetch(address: u64, len: usize) {
    let mut line = address & !(LINE - 1);
    while line < address + len as u64 {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: a prefetch never faults.
        unsafe {
            _mm_prefetch::<_MM_HINT_T0>(line as *const i8)
        };
        line += LINE;
    }
}

/// A copy whose length is known to the compiler.
#[inline(always)]
pub(super) fn fixed<const BYTES: usize>(from: Span<u8>, to: Span<u8>) {
    to.first(BYTES).copy_from(from.first(BYTES));
}

/// Copies whole words to a word-aligned target, past the cache. That saves reading the target first.
#[inline(always)]
pub(super) fn streaming(from: Span<u8>, to: Span<u8>) {
    #[cfg(not(target_arch = "x86_64"))]
    to.copy_from(from);
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every access stays inside the two spans, and the 16-byte stores are aligned.
    unsafe {
        let (from, len, to) = (
            from.address() as *const u8,
            to.len().min(from.len()),
            to.address() as *mut u8,
        );
        let word = |at: usize| {
            _mm_stream_si32(
                to.add(at).cast(),
                from.add(at).cast::<i32>().read_unaligned(),
            )
        };
        let vector =
            |at: usize| _mm_stream_si128(to.add(at).cast(), _mm_loadu_si128(from.add(at).cast()));
        let mut at = 0;
        while !(to as usize + at).is_multiple_of(16) && at + 4 <= len {
            word(at);
            at += 4;
        }
        while at + 64 <= len {
            (0..4).for_each(|i| vector(at + 16 * i));
            at += 64;
        }
        while at + 16 <= len {
            vector(at);
            at += 16;
        }
        while at + 4 <= len {
            word(at);
            at += 4;
        }
    }
}

/// As [`streaming`], for rows of several cache lines: one store fills a line, where the CPU can.
#[inline(always)]
pub(super) fn streaming_lines(from: Span<u8>, to: Span<u8>) {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx512f") {
        // SAFETY: the CPU has the instructions.
        return unsafe { with_avx512(from, to) };
    }
    streaming(from, to)
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx512f")]
fn with_avx512(from: Span<u8>, to: Span<u8>) {
    let (len, line) = (to.len().min(from.len()), LINE as usize);
    let mut at = len.min((to.address().wrapping_neg() % LINE) as usize);
    streaming(from.first(at), to.first(at));
    while at + line <= len {
        // SAFETY: the line lies inside both spans, and is aligned in the target.
        unsafe {
            _mm512_stream_si512(
                (to.address() as usize + at) as _,
                _mm512_loadu_si512((from.address() as usize + at) as _),
            )
        };
        at += line;
    }
    streaming(from.slice(at..len), to.slice(at..len));
}

/// Makes this thread's streaming stores visible to the others.
pub(super) fn finish_streaming() {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: SSE is part of x86-64.
    unsafe {
        _mm_sfence()
    };
}
