//! What all operations have in common.

use crate::Result;
use crate::backend::cuda::GpuQueue;
use crate::base::in_pieces;

/// In a list of indices: none.
pub(crate) const NO_INDEX: u32 = u32::MAX;
/// In a list of keys: none. It sorts last.
pub(crate) const NO_KEY: u64 = u64::MAX;
/// In a list of addresses: leave this row alone.
pub(super) const SKIP: u64 = 0;
/// In a list of addresses: a row of zeros.
pub(super) const ZEROS: u64 = 1;

/// One step, on either back end.
pub(crate) trait Op {
    fn on_cpu(&self);
    fn on_gpu(&self, queue: &GpuQueue) -> Result<()>;
}

/// Runs `work` for each index, where it takes nanoseconds.
pub(super) fn for_each_index(len: usize, work: impl Fn(usize) + Sync) {
    in_pieces(len, 1 << 15, |piece| piece.for_each(&work));
}
