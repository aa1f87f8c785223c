//! A lookahead's memory. It is reused in stream order, so the host never waits for it.

use super::plan::Planned;
use crate::Result;
use crate::backend::{Mark, Queue};
use crate::memory::{Allocation, Space, SpanMut};
use crate::storage::WindowPlan;
use crate::table::Table;
use std::sync::Arc;

/// Where fetched rows land.
#[derive(Default)]
struct Buffer {
    memory: Option<Allocation>,
    last_read: Arc<Mark>,
}

impl Buffer {
    fn bytes(&self) -> SpanMut<u8> {
        let memory = self.memory.as_ref();
        memory.map(Allocation::bytes).unwrap_or_default()
    }
}

/// The arrays of a plan that has ended, and the ends of the work on them.
struct Retired {
    memory: Allocation,
    uses: [Arc<Mark>; 3],
}

pub(super) struct Memory {
    pub budget: usize,
    space: Space,
    /// Through the exchange, one window is fetched while another is read, so there are two.
    buffers: Vec<Buffer>,
    latest_buffer: usize,
    retired: Vec<Retired>,
}

/// What is allocated for `bytes`, so that a somewhat larger window fits too.
fn with_margin(bytes: usize) -> usize {
    bytes + bytes / 8
}

impl Memory {
    pub fn new(table: &Table) -> Self {
        let buffers = if table.needs_peers() { 2 } else { 1 };
        Self {
            budget: usize::MAX,
            space: table.group().queue().space(),
            buffers: (0..buffers).map(|_| Buffer::default()).collect(),
            latest_buffer: 0,
            retired: Vec::new(),
        }
    }

    /// The least budget under which `plan` fits.
    pub fn needed_for(&self, plan: &WindowPlan) -> usize {
        plan.bytes() * self.buffers.len()
    }

    /// Makes the next buffer large enough for `plan`, and gives its index.
    pub fn next_buffer(&mut self, plan: &WindowPlan) -> Result<usize> {
        let share = self.budget / self.buffers.len();
        self.latest_buffer = (self.latest_buffer + 1) % self.buffers.len();
        let buffer = &mut self.buffers[self.latest_buffer];
        let most = share.max(plan.bytes());
        if !(plan.bytes()..=most).contains(&buffer.bytes().len()) {
            buffer.memory = None;
            let bytes = with_margin(plan.bytes()).min(most);
            buffer.memory = Some(Allocation::new(self.space, bytes.max(1))?);
        }
        Ok(self.latest_buffer)
    }

    pub fn buffer(&self, index: usize) -> SpanMut<u8> {
        self.buffers[index].bytes()
    }

    /// Lets `queue` overwrite what batches have read from the buffer at `index`.
    pub fn follow_reads(&self, index: usize, queue: &Queue) -> Result<()> {
        queue.follow(&self.buffers[index].last_read)
    }

    pub fn note_read(&mut self, planned: &Planned) {
        self.buffers[planned.buffer].last_read = planned.last_read.clone();
    }

    /// At least `bytes` for a plan's arrays, which no queued work uses.
    pub fn for_plan(&mut self, bytes: usize) -> Result<Allocation> {
        let is_usable = |each: &Retired| {
            each.memory.bytes().len() >= bytes && each.uses.iter().all(|end| end.is_past())
        };
        match self.retired.iter().position(is_usable) {
            Some(index) => Ok(self.retired.swap_remove(index).memory),
            None => Allocation::new(self.space, with_margin(bytes)),
        }
    }

    pub fn retire(&mut self, planned: Planned) {
        self.retired.push(Retired {
            memory: planned.memory,
            uses: [planned.ready, planned.landed, planned.last_read],
        });
    }
}
