//! An owned allocation in any kind of memory.

use super::device::DeviceRange;
use super::host::Mapping;
use super::release::release_behind_gpu;
use super::{SharedPart, Space, SpanMut, check_available};
use crate::Result;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// Smaller host allocations are not worth reading the system's limits for.
const CHECK_FROM: usize = 256 << 20;

static DEVICE_ALLOCATIONS: AtomicU64 = AtomicU64::new(0);
static PINNED_ALLOCATIONS: AtomicU64 = AtomicU64::new(0);

/// How many allocations this process has made through wholemem. In steady state they stand still.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Allocations {
    /// Of device and managed memory.
    pub device: u64,
    /// Of pinned host memory.
    pub pinned: u64,
}

/// The allocations so far.
pub fn allocations() -> Allocations {
    Allocations {
        device: DEVICE_ALLOCATIONS.load(Relaxed),
        pinned: PINNED_ALLOCATIONS.load(Relaxed),
    }
}

enum Memory {
    Host(Mapping),
    Device(DeviceRange),
}

/// Memory that is freed only once the GPU has finished with it.
pub(crate) struct Allocation {
    /// Absent only during the drop.
    memory: Option<Memory>,
    bytes: SpanMut<u8>,
    space: Space,
    kept: Option<Box<dyn Send + Sync>>,
}

impl Allocation {
    /// Memory of this rank alone. On the host it starts as zeros.
    pub fn new(space: Space, len: usize) -> Result<Self> {
        space.attempt(len, || {
            if space.is_host() && len >= CHECK_FROM {
                check_available(len as u64)?;
            }
            let mut allocation = Self::unpinned(space, len)?;
            if matches!(space, Space::Pinned(_)) {
                allocation.populate(0..len);
            }
            allocation.pin()?;
            Ok(allocation)
        })
    }

    /// As [`Allocation::new`], but `populate` and `pin` are left to the caller.
    pub fn unpinned(space: Space, len: usize) -> Result<Self> {
        let memory = match space {
            Space::Host => Memory::Host(Mapping::private(len)?),
            Space::Pinned(_) => Memory::Host(Mapping::pinnable(len)?),
            Space::Device(gpu) => Memory::Device(DeviceRange::plain(gpu, len)?),
            Space::Managed(gpu) => Memory::Device(DeviceRange::managed(gpu, len)?),
        };
        Ok(Self::holding(memory, space, len))
    }

    /// One range of `len` bytes that maps each of the `parts`. It is not pinned yet.
    pub fn of_parts(space: Space, len: usize, parts: &[SharedPart]) -> Result<Self> {
        let memory = match space {
            Space::Host | Space::Pinned(_) => Memory::Host(Mapping::of_parts(len, parts)?),
            Space::Device(gpu) | Space::Managed(gpu) => {
                Memory::Device(DeviceRange::of_parts(gpu, len, parts)?)
            }
        };
        Ok(Self::holding(memory, space, len))
    }

    fn holding(memory: Memory, space: Space, len: usize) -> Self {
        let address = match &memory {
            Memory::Host(mapping) => mapping.address,
            Memory::Device(range) => {
                DEVICE_ALLOCATIONS.fetch_add(1, Relaxed);
                range.address
            }
        };
        // SAFETY: the allocation owns these bytes, and its holders keep it for as long as they use
        // the span.
        let bytes = unsafe { SpanMut::from_raw(address, len, space.is_host()) };
        Self {
            memory: Some(memory),
            bytes,
            space,
            kept: None,
        }
    }

    /// Takes the host pages of `part` now, on the GPU's NUMA node. Device memory needs none.
    pub fn populate(&self, part: Range<usize>) {
        if let Some(Memory::Host(mapping)) = &self.memory {
            mapping.populate(part, self.space.gpu());
        }
    }

    /// Pins the memory, if its space is [`Space::Pinned`].
    pub fn pin(&mut self) -> Result<()> {
        if let Space::Pinned(gpu) = self.space
            && let Some(Memory::Host(mapping)) = &mut self.memory
        {
            PINNED_ALLOCATIONS.fetch_add(1, Relaxed);
            mapping.pin(gpu)?;
        }
        Ok(())
    }

    /// Keeps `other` until the memory is freed, which is after the GPU's work.
    pub fn keep(&mut self, other: impl Send + Sync + 'static) {
        self.kept = Some(Box::new(other));
    }

    pub fn bytes(&self) -> SpanMut<u8> {
        self.bytes
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        if let Some(gpu) = self.space.gpu() {
            release_behind_gpu(gpu, (self.memory.take(), self.kept.take()));
        }
    }
}
