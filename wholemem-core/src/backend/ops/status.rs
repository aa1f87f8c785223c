//! How a GPU tells the host, and the other ranks' GPUs, of input that it has found to be bad.
//!
//! These operations do nothing on the CPU, which checks its input before it starts.

use super::{Few, Ids, Op, Source};
use crate::Result;
use crate::backend::cuda::{GpuQueue, Grid, Module, kernel_struct};
use crate::memory::{Span, SpanMut};
use bytemuck::{Pod, Zeroable};

/// A bad id or offset.
#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub(crate) struct Fault {
    /// The number of its table.
    pub table: u64,
    pub value: i64,
    pub position: u64,
    pub is_offset: u64,
}
kernel_struct!(Fault: table, value, position, is_offset);

/// What one rank shows to the others, in host memory that all of their GPUs reach.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(crate) struct Status {
    /// The last fence that its queue has reached.
    pub ticket: u32,
    /// Set by its host once it has stopped waiting for a peer.
    pub gave_up: u32,
    /// Whether its latest call has had bad input, or gradients that are not finite.
    pub is_bad: u32,
    pub overflowed: u32,
    /// The number of its faults so far. The latest lies at that number, modulo 2.
    pub fault_count: u64,
    /// How many of them its host has raised.
    pub raised: u64,
    pub faults: [Fault; 2],
}
kernel_struct!(Status: ticket, gave_up, is_bad, overflowed, fault_count, raised, faults);

/// Moves the faults of some tables to this rank's status.
#[repr(C)]
pub(crate) struct Publish {
    pub sources: Few<Source>,
    /// For a write: it becomes `NO_INDEX`, or 0 if nothing is to be written.
    pub bad: SpanMut<u32>,
    /// If present, a number that is 0 unless the gradients have overflowed.
    pub overflow: Span<f32>,
    pub status: SpanMut<Status>,
    /// A step is also forbidden by a fault that a read of its tables has published, unless the
    /// caller knew of that.
    pub is_step: u64,
    /// How many faults the host had raised when it made the call.
    pub raised: u64,
}
kernel_struct!(Publish: sources, bad, overflow, status, is_step, raised);

impl Publish {
    /// In place of a number of raised faults, for a CUDA graph.
    pub const AS_IN_STATUS: u64 = u64::MAX;
}

impl Op for Publish {
    fn on_cpu(&self) {}

    fn on_gpu(&self, queue: &GpuQueue) -> Result<()> {
        queue.launch(Module::Training, "publish", Grid::blocks(1), self)
    }
}

/// Sets `bad` to 0 if any rank's status forbids the write, and `overflow` to 1 if that is why.
#[repr(C)]
pub(crate) struct Heed {
    /// The address of rank 0's status, and the distance from each to the next.
    pub statuses: u64,
    pub stride: u64,
    pub ranks: u64,
    pub bad: SpanMut<u32>,
    pub overflow: SpanMut<f32>,
}
kernel_struct!(Heed: statuses, stride, ranks, bad, overflow);

impl Op for Heed {
    fn on_cpu(&self) {}

    fn on_gpu(&self, queue: &GpuQueue) -> Result<()> {
        let grid = Grid::threads(self.ranks as usize);
        queue.launch(Module::Training, "heed", grid, self)
    }
}

/// Checks a short batch in one launch. `bad` and `report` both get the position of the first bad
/// id, or `NO_INDEX`.
#[repr(C)]
pub(crate) struct CheckShort {
    pub ids: Ids,
    pub rows: u64,
    pub bad: SpanMut<u32>,
    pub report: SpanMut<u64>,
}
kernel_struct!(CheckShort: ids, rows, bad, report);

impl CheckShort {
    /// One block checks this many ids sooner than the host could launch more kernels.
    pub const MAX_IDS: usize = 8192;
}

impl Op for CheckShort {
    fn on_cpu(&self) {}

    fn on_gpu(&self, queue: &GpuQueue) -> Result<()> {
        queue.launch(Module::Routing, "check_short", Grid::blocks(1), self)
    }
}
