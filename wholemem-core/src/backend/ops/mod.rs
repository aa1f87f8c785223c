//! The operations that the algorithms are made of.
//!
//! Each is a plain struct that both back ends read: the CPU's version stands beside it, and the
//! kernel of the same name under `kernels` receives it by value.

mod cache;
mod cast;
mod copy_batch;
mod copy_rows;
mod dedup;
mod host_copy;
mod reduce;
mod route;
mod rows;
mod sort;

pub(crate) use cache::{CacheIndex, Policy, WAYS};
pub(crate) use cast::convert_slice;
pub(crate) use copy_batch::Piece;
pub(crate) use dedup::{DedupSpace, Distinct, Word};
pub(crate) use reduce::{Formula, Grouped, Update};
pub(crate) use route::{Bucket, Locate, Segment};
pub(crate) use rows::{Ids, Rows, TableMap, Typed};
pub(crate) use sort::{SortSpace, Sorted};

use super::cuda::GpuQueue;
use crate::Result;
use rayon::prelude::*;
use std::ops::Range;

/// In a list of indices: none.
pub(crate) const NO_INDEX: u32 = u32::MAX;
/// In a list of keys: none. It sorts last.
pub(crate) const NO_KEY: u64 = u64::MAX;
/// In a list of addresses: leave this row alone.
const SKIP: u64 = 0;
/// In a list of addresses: a row of zeros.
const ZEROS: u64 = 1;

/// One step, on either back end.
pub(crate) trait Op {
    fn on_cpu(&self);
    fn on_gpu(&self, queue: &GpuQueue) -> Result<()>;
}

/// Whether this thread may hand work to rayon. A forked process has no pool, and a pool's own thread
/// would steal the caller's other jobs while it holds a table's locks.
pub(crate) fn may_fan_out() -> bool {
    rayon::current_thread_index().is_none() && !wholemem_comm::Process::any_fork()
}

/// Runs `work` over `0..len` in pieces of `grain`, in parallel where that pays.
pub(crate) fn in_pieces(len: usize, grain: usize, work: impl Fn(Range<usize>) + Sync) {
    let grain = grain.max(1);
    if len <= 2 * grain || !may_fan_out() || rayon::current_num_threads() == 1 {
        return work(0..len);
    }
    (0..len.div_ceil(grain))
        .into_par_iter()
        .for_each(|piece| work(piece * grain..len.min((piece + 1) * grain)));
}

/// Runs `work` for each index, where it takes nanoseconds.
fn for_each_index(len: usize, work: impl Fn(usize) + Sync) {
    in_pieces(len, 1 << 15, |piece| piece.for_each(&work));
}

/// SplitMix64's finalizer.
pub(crate) fn mix(mut x: u64) -> u64 {
    x = (x ^ (x >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    x = (x ^ (x >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ (x >> 31)
}
