//! Small functions of integers.

use std::ops::Range;

/// `0..len` in consecutive pieces of `size`.
pub(crate) fn windows(len: usize, size: usize) -> impl Iterator<Item = Range<usize>> + Clone {
    let size = size.max(1);
    (0..len)
        .step_by(size)
        .map(move |start| start..len.min(start + size))
}

/// SplitMix64's finalizer.
pub(crate) fn mix(mut x: u64) -> u64 {
    x = (x ^ (x >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    x = (x ^ (x >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ (x >> 31)
}
