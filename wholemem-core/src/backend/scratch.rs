//! Working memory that calls borrow. It grows to fit, so steady state allocates nothing.

use super::{Allocation, Span};
use crate::Result;
use crate::backend::Queue;
use bytemuck::Pod;
use parking_lot::{Mutex, MutexGuard};
use std::sync::Arc;
use wholemem_comm::Process;
use wholemem_comm::cuda::{Event, Stream};

const ALIGN: usize = 256;
/// A larger block is given back after its call.
const KEEP_BYTES: usize = 1 << 30;

/// Cuts one block into arrays. A layout is written once, and runs twice: to measure, then to cut.
pub(crate) struct Carver {
    base: u64,
    used: usize,
}

impl Carver {
    pub fn measure<T>(layout: impl FnOnce(&mut Self) -> T) -> usize {
        let mut carver = Self {
            base: ALIGN as u64,
            used: 0,
        };
        layout(&mut carver);
        carver.used
    }

    /// Cuts up `bytes`, which is at least as long as `layout` measured.
    pub fn cut<T>(bytes: Span<u8>, layout: impl FnOnce(&mut Self) -> T) -> T {
        let mut carver = Self {
            base: bytes.address(),
            used: 0,
        };
        let arrays = layout(&mut carver);
        assert!(carver.used <= bytes.len());
        arrays
    }

    pub fn take<T: Pod>(&mut self, len: usize) -> Span<T> {
        let address = self.base + self.used as u64;
        self.used += (len * size_of::<T>()).next_multiple_of(ALIGN);
        // SAFETY: `cut` checks the total before it hands out any span, and `measure` hands out none.
        unsafe { Span::from_raw(address, len) }
    }
}

struct Scratch {
    block: Allocation,
    /// On a GPU, the stream that used it last and the end of that use.
    last: Option<(Stream, Event)>,
}

/// The idle blocks of a group: one for each thread or stream that has been busy at the same time.
#[derive(Clone, Default)]
pub(crate) struct ScratchPool(Arc<Mutex<Vec<Scratch>>>);

/// A borrowed block. It returns to the pool behind the work queued so far.
pub(crate) struct Lease {
    pool: ScratchPool,
    scratch: Option<Scratch>,
}

impl ScratchPool {
    /// Nothing in a forked process whose parent held the lock, on a thread that the child has not.
    fn lock(&self) -> Option<MutexGuard<'_, Vec<Scratch>>> {
        if Process::any_fork() {
            self.0.try_lock()
        } else {
            Some(self.0.lock())
        }
    }

    pub fn borrow<T>(
        &self,
        queue: &Queue,
        layout: impl Fn(&mut Carver) -> T,
    ) -> Result<(Lease, T)> {
        let (len, stream) = (Carver::measure(&layout), queue.stream());
        let free = |scratch: &Scratch| match (&scratch.last, stream) {
            (Some((last, end)), Some(stream)) => *last == stream || end.is_done().unwrap_or(false),
            (last, stream) => last.is_none() && stream.is_none(),
        };
        let found = self.lock().and_then(|mut idle| {
            // The smallest that fits, or else the largest, which is replaced.
            let size = |i: &usize| idle[*i].block.bytes().len();
            let best = (0..idle.len())
                .filter(|&i| free(&idle[i]))
                .min_by_key(|i| (size(i) < len, size(i).abs_diff(len)));
            best.map(|i| idle.swap_remove(i))
        });
        let mut scratch = match found.filter(|scratch| scratch.block.bytes().len() >= len) {
            Some(scratch) => scratch,
            None => {
                let roomy = if len > KEEP_BYTES {
                    len
                } else {
                    (len + len / 4).clamp(1 << 20, KEEP_BYTES)
                };
                let last =
                    stream.map(|stream| Ok::<_, crate::Error>((stream, Event::new(stream.gpu())?)));
                Scratch {
                    block: Allocation::new(queue.space(), roomy)?,
                    last: last.transpose()?,
                }
            }
        };
        if let (Some((last, end)), Some(stream)) = (&mut scratch.last, stream) {
            // A destroyed stream's handle may have gone to a new one.
            if !stream.is_legacy() {
                stream.wait(end)?;
            }
            *last = stream;
        }
        let arrays = Carver::cut(scratch.block.bytes(), layout);
        Ok((
            Lease {
                pool: self.clone(),
                scratch: Some(scratch),
            },
            arrays,
        ))
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let Some(scratch) = self
            .scratch
            .take()
            .filter(|scratch| scratch.block.bytes().len() <= KEEP_BYTES)
        else {
            return;
        };
        if scratch
            .last
            .iter()
            .all(|(stream, end)| stream.record(end).is_ok())
            && let Some(mut idle) = self.pool.lock()
        {
            idle.push(scratch);
        }
    }
}
