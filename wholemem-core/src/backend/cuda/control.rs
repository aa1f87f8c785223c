//! The fixed block of pinned memory through which kernels report counts and bad ids.

use crate::Result;
use crate::backend::Queue;
use crate::memory::{Allocation, Space, SpanMut};
use parking_lot::Mutex;
use std::ops::Range;
use wholemem_comm::cuda::Gpu;
use wholemem_comm::error;

const CELL_WORDS: usize = 8;
const CELLS: usize = 16 << 10;

pub(super) struct ControlBlock {
    memory: Allocation,
    /// For each cell, whether it is in use.
    taken: Mutex<Vec<bool>>,
}

impl ControlBlock {
    pub fn new(gpu: &'static Gpu) -> Result<Self> {
        let bytes = CELLS * CELL_WORDS * size_of::<u64>();
        Ok(Self {
            memory: Allocation::new(Space::Pinned(gpu), bytes)?,
            taken: Mutex::new(vec![false; CELLS]),
        })
    }

    /// Takes `count` consecutive cells.
    fn take(&self, count: usize) -> Result<Range<usize>> {
        let mut taken = self.taken.lock();
        let free = taken
            .windows(count)
            .position(|cells| !cells.contains(&true));
        let Some(first) = free else {
            return Err(error!(
                OutOfMemory,
                "a GPU serves at most {CELLS} tables and groups at once"
            ));
        };
        let cells = first..first + count;
        taken[cells.clone()].fill(true);
        Ok(cells)
    }
}

enum Owner {
    Cells(&'static ControlBlock, Range<usize>),
    Heap(#[expect(dead_code, reason = "owns the words")] Vec<u64>),
}

/// Zeroed words that a queue writes and the host reads. Their holder must outlive the kernels that
/// write them.
pub(crate) struct HostWords {
    pub words: SpanMut<u64>,
    owner: Owner,
}

impl HostWords {
    pub fn new(queue: &Queue, len: usize) -> Result<Self> {
        let Some(gpu) = queue.gpu() else {
            let mut heap = vec![0; len];
            return Ok(Self {
                words: SpanMut::of(&mut heap),
                owner: Owner::Heap(heap),
            });
        };
        let control = &gpu.resources.control;
        let cells = control.take(len.div_ceil(CELL_WORDS))?;
        let all_words = control.memory.bytes().cast::<u64>();
        let words = all_words.rows(cells.clone(), CELL_WORDS).first(len);
        words.on_host().fill(0);
        Ok(Self {
            words,
            owner: Owner::Cells(control, cells),
        })
    }
}

impl Drop for HostWords {
    fn drop(&mut self) {
        if let Owner::Cells(control, cells) = &self.owner {
            control.taken.lock()[cells.clone()].fill(false);
        }
    }
}
