//! The status of every rank of a node, in host memory that all of their GPUs reach.

use super::{Collective, Island, Pages, Region};
use crate::Result;
use crate::backend::ops::{Fault, Heed, Status};
use crate::memory::{HostSpanMut, Space, SpanMut};
use std::mem::offset_of;
use std::sync::atomic::Ordering::{Acquire, Release};
use wholemem_comm::cuda::Gpu;

const TICKET: usize = offset_of!(Status, ticket) / size_of::<u32>();
const GAVE_UP: usize = offset_of!(Status, gave_up) / size_of::<u32>();
const FAULT_COUNT: usize = offset_of!(Status, fault_count) / size_of::<u64>();
const RAISED: usize = offset_of!(Status, raised) / size_of::<u64>();

pub(super) struct Statuses {
    region: Region,
    pub ranks: usize,
}

impl Statuses {
    /// For a group on one node. Collective.
    pub fn create(call: &Collective, gpu: &'static Gpu) -> Result<Self> {
        let node = Island::of_host_memory(call.group());
        let len = |_| size_of::<Status>();
        Ok(Self {
            region: node.share(call, Space::Pinned(gpu), Pages::AtOnce, len)?,
            ranks: call.group().size(),
        })
    }

    pub fn of(&self, rank: usize) -> SpanMut<Status> {
        self.region.part(rank).first(size_of::<Status>()).cast()
    }

    fn words(&self, rank: usize) -> HostSpanMut<u32> {
        self.of(rank).cast().on_host()
    }

    pub fn ticket_address(&self, rank: usize) -> u64 {
        self.of(rank).address() + offset_of!(Status, ticket) as u64
    }

    /// Whether the queue of `rank` has reached `ticket`, counting in a circle as a GPU does.
    pub fn has_reached(&self, rank: usize, ticket: u32) -> bool {
        let reached = self.words(rank).atomic(TICKET).load(Acquire);
        reached.wrapping_sub(ticket) as i32 >= 0
    }

    /// Ends the waits of `rank` for the `ticket` of `peer`. No rank writes a row after that.
    pub fn give_up(&self, rank: usize, peer: usize, ticket: u32) {
        self.words(rank).atomic(GAVE_UP).store(1, Release);
        self.words(peer).atomic(TICKET).store(ticket, Release);
    }

    /// The first rank that has given up on a peer, if any has.
    pub fn first_to_give_up(&self) -> Option<usize> {
        (0..self.ranks).find(|&rank| self.words(rank).atomic(GAVE_UP).load(Acquire) != 0)
    }

    pub fn fault_count(&self, rank: usize) -> u64 {
        let words = self.of(rank).cast::<u64>().on_host();
        words.atomic(FAULT_COUNT).load(Acquire)
    }

    pub fn set_raised(&self, rank: usize, count: u64) {
        let words = self.of(rank).cast::<u64>().on_host();
        words.atomic(RAISED).store(count, Release);
    }

    /// The fault that has raised the count of `rank` to `count`.
    pub fn fault(&self, rank: usize, count: u64) -> Fault {
        self.of(rank).on_host().get(0).faults[count as usize % 2]
    }

    pub fn heed(&self, bad: SpanMut<u32>, overflow: SpanMut<f32>) -> Heed {
        Heed {
            statuses: self.of(0).address(),
            stride: self.region.part(0).len() as u64,
            ranks: self.ranks as u64,
            bad,
            overflow,
        }
    }
}
