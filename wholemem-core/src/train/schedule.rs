//! An optimizer's count of steps, which moves to the GPU once a CUDA graph takes steps.

use crate::Result;
use crate::backend::Queue;
use crate::backend::ops::{Constants, Schedule};
use crate::memory::{Allocation, SpanMut};
use std::mem::offset_of;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use wholemem_comm::cuda::RelaxedCapture;

#[derive(Default)]
pub(super) struct Clock {
    /// It seeds the rounding, so a resumed run repeats an unbroken one.
    steps: AtomicU64,
    /// A [`Schedule`], which then counts in place of `steps`.
    on_device: OnceLock<Allocation>,
}

impl Clock {
    /// Absent until a graph has captured a step.
    pub fn on_device(&self) -> SpanMut<Schedule> {
        let schedule = |memory: &Allocation| memory.bytes().cast();
        self.on_device.get().map(schedule).unwrap_or_default()
    }

    fn steps_on_device(&self) -> Option<SpanMut<u64>> {
        let bytes = self.on_device.get()?.bytes();
        Some(bytes.slice(offset_of!(Schedule, steps)..bytes.len()).cast())
    }

    /// The schedule of the step that `queue` is about to get.
    pub fn next(&self, queue: &Queue, constants: Constants, is_captured: bool) -> Result<Schedule> {
        let steps = self.steps.load(Relaxed);
        if is_captured && self.on_device.get().is_none() {
            let _relaxed = RelaxedCapture::enter()?;
            let memory = Allocation::new(queue.space(), size_of::<Schedule>())?;
            queue.put_constant(&[Schedule { constants, steps }], memory.bytes().cast())?;
            self.on_device.get_or_init(|| memory);
        }
        self.set_constants(queue, constants)?;
        Ok(Schedule {
            constants,
            steps: steps + 1,
        })
    }

    /// Has the later replays of a captured step use these.
    pub fn set_constants(&self, queue: &Queue, constants: Constants) -> Result<()> {
        if let Some(memory) = self.on_device.get() {
            let to = memory.bytes().first(size_of::<Constants>());
            queue.put_constant(&[constants], to.cast())?;
        }
        Ok(())
    }

    pub fn tick(&self) {
        self.steps.fetch_add(1, Relaxed);
    }

    pub fn steps(&self, queue: &Queue) -> Result<u64> {
        match self.steps_on_device() {
            Some(steps) => Ok(queue.to_vec(steps.shared())?[0]),
            None => Ok(self.steps.load(Relaxed)),
        }
    }

    pub fn set_steps(&self, queue: &Queue, steps: u64) -> Result<()> {
        self.steps.store(steps, Relaxed);
        if let Some(on_device) = self.steps_on_device() {
            queue.put(&[steps], on_device)?;
            queue.drain()?;
        }
        Ok(())
    }
}
