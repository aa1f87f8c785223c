//! Small functions of integers.

use std::hash::{BuildHasher, RandomState};
use std::ops::Range;

/// A number that no other call draws, in this process or any other.
pub(crate) fn unique_number() -> u64 {
    RandomState::new().hash_one((std::time::SystemTime::now(), std::process::id()))
}

/// `0..len` in consecutive pieces of `size`.
pub(crate) fn windows(len: usize, size: usize) -> impl Iterator<Item = Range<usize>> + Clone {
    let size = size.max(1);
    (0..len)
        .step_by(size)
        .map(move |start| start..len.min(start + size))
}

/// The value `number` of the SplitMix64 sequence that starts at `key`.
#[inline]
pub(crate) fn derive(key: u64, number: u64) -> u64 {
    let step = number.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    mix(key.wrapping_add(step))
}

/// The bits that every number below `count` fits in.
pub(crate) fn bits_below(count: u64) -> u64 {
    u64::from(u64::BITS - count.saturating_sub(1).leading_zeros())
}

/// SplitMix64's finalizer.
#[inline]
pub(crate) fn mix(mut x: u64) -> u64 {
    x = (x ^ (x >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    x = (x ^ (x >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ (x >> 31)
}
