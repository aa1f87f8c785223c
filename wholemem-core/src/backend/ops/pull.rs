//! Moving keys inside an island, where the host does not know how many each owner gets.

use super::{NO_KEY, Op, Segment, for_each_index};
use crate::Result;
use crate::backend::cuda::{GpuQueue, Grid, Module, kernel_struct};
use crate::memory::{Span, SpanMut};
use bytemuck::{Pod, Zeroable};

/// One member's sorted keys, which `NO_KEY` fills up.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(crate) struct Outbox {
    pub keys: Span<u64>,
    /// The place of its first key, when all members' lie back to back.
    pub first: usize,
    /// The address of its rows, one for each key.
    pub rows: u64,
}
kernel_struct!(Outbox: keys, first, rows);

/// Lists all members' keys back to back, with `NO_KEY` for those that other ranks own.
#[repr(C)]
pub(crate) struct PullOwn {
    pub outboxes: Span<Outbox>,
    /// This rank owns the keys from `low` to below `high`.
    pub low: u64,
    pub high: u64,
    pub row_bytes: u64,
    pub keys: SpanMut<u64>,
    /// If present, gets the address of each key's row.
    pub addresses: SpanMut<u64>,
}
kernel_struct!(PullOwn: outboxes, low, high, row_bytes, keys, addresses);

impl Op for PullOwn {
    fn on_cpu(&self) {
        let keys = self.keys.on_host();
        let addresses = self.addresses.on_host();
        for outbox in self.outboxes.on_host().read(<[Outbox]>::to_vec) {
            let posted = outbox.keys.on_host();
            for_each_index(posted.len(), |i| {
                let key = posted.get(i);
                let is_own = (self.low..self.high).contains(&key);
                keys.set(outbox.first + i, if is_own { key } else { NO_KEY });
                if !addresses.is_null() {
                    addresses.set(outbox.first + i, outbox.rows + i as u64 * self.row_bytes);
                }
            });
        }
    }

    fn on_gpu(&self, queue: &GpuQueue) -> Result<()> {
        let grid = Grid::threads(self.keys.len());
        queue.launch(Module::Training, "pull_own", grid, self)
    }
}

/// Narrows each owner's segment, which stands for all of the sorted `keys`, to that owner's.
#[repr(C)]
pub(crate) struct Divide {
    pub keys: Span<u64>,
    /// Each owner's first key, and then the number of keys.
    pub starts: Span<u64>,
    pub segments: SpanMut<Segment>,
}
kernel_struct!(Divide: keys, starts, segments);

impl Op for Divide {
    fn on_cpu(&self) {
        let keys = self.keys.on_host();
        let starts = self.starts.on_host();
        let segments = self.segments.on_host();
        let bound = |owner| keys.partition_point(|key| key < starts.get(owner));
        for owner in 0..segments.len() {
            let mut segment = segments.get(owner);
            segment.first = bound(owner);
            segment.end = bound(owner + 1);
            segment.slots = segment.slots.slice(segment.first..segment.end);
            segments.set(owner, segment);
        }
    }

    fn on_gpu(&self, queue: &GpuQueue) -> Result<()> {
        let grid = Grid::threads(self.segments.len());
        queue.launch(Module::Training, "divide", grid, self)
    }
}
