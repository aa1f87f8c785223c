//! The fixed block of pinned memory through which kernels report counts and bad ids to the host.

use crate::Result;
use crate::backend::Queue;
use crate::memory::{Allocation, Space, Span};
use parking_lot::Mutex;
use std::ops::Range;
use wholemem_comm::cuda::Gpu;
use wholemem_comm::error;

const CELL_WORDS: usize = 8;
const CELLS: usize = 16 << 10;

pub(super) struct ControlBlock {
    block: Allocation,
    taken: Mutex<Vec<bool>>,
}

impl ControlBlock {
    pub fn new(gpu: &'static Gpu) -> Result<Self> {
        let block = Allocation::new(Space::Pinned(gpu), 8 * CELL_WORDS * CELLS)?;
        Ok(Self {
            block,
            taken: Mutex::new(vec![false; CELLS]),
        })
    }
}

enum Owner {
    Cells(&'static ControlBlock, Range<usize>),
    Heap(#[expect(dead_code, reason = "owns the words")] Vec<u64>),
}

/// Zeroed words that a queue writes and the host reads. Their holder outlives the kernels that write them.
pub(crate) struct HostWords {
    pub words: Span<u64>,
    owner: Owner,
}

impl HostWords {
    pub fn new(queue: &Queue, len: usize) -> Result<Self> {
        let Some(gpu) = queue.gpu() else {
            let mut heap = vec![0; len];
            return Ok(Self {
                words: Span::of_mut(&mut heap),
                owner: Owner::Heap(heap),
            });
        };
        let (control, count) = (&gpu.resources.control, len.div_ceil(CELL_WORDS));
        let mut taken = control.taken.lock();
        let first = taken
            .windows(count)
            .position(|cells| !cells.contains(&true));
        let first = first.ok_or_else(|| {
            error!(
                OutOfMemory,
                "a GPU serves at most {CELLS} tables and groups at once"
            )
        })?;
        taken[first..first + count].fill(true);
        let words = control
            .block
            .bytes()
            .cast::<u64>()
            .rows(first..first + count, CELL_WORDS)
            .first(len);
        words.fill(0);
        Ok(Self {
            words,
            owner: Owner::Cells(control, first..first + count),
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
