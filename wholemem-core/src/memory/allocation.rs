//! An owned allocation in any kind of memory, which is freed only once the GPU has finished with it.

use super::device::{DeviceRange, await_all_streams};
use super::{Mapping, Span, check_available};
use crate::{Error, ErrorKind, Result};
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicU64, Ordering::*};
use std::time::Duration;
use wholemem_comm::Deadline;
use wholemem_comm::cuda::{Gpu, RelaxedCapture};

/// How long a drop waits for the GPU before it leaves the release to a thread.
const DROP_PATIENCE: Duration = Duration::from_millis(50);
/// Smaller host blocks are not worth reading the system's limits for.
const CHECK_FROM: usize = 256 << 20;

static DEVICE_ALLOCATIONS: AtomicU64 = AtomicU64::new(0);
static PINNED_ALLOCATIONS: AtomicU64 = AtomicU64::new(0);
static PENDING_RELEASES: AtomicU64 = AtomicU64::new(0);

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

/// A kind of memory.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Space {
    Host,
    Pinned(&'static Gpu),
    Device(&'static Gpu),
    Managed(&'static Gpu),
}

impl Space {
    pub fn gpu(self) -> Option<&'static Gpu> {
        match self {
            Self::Host => None,
            Self::Pinned(gpu) | Self::Device(gpu) | Self::Managed(gpu) => Some(gpu),
        }
    }

    pub fn is_host(self) -> bool {
        matches!(self, Self::Host | Self::Pinned(_))
    }

    /// Runs an allocation of `len` bytes; again, if memory that was on its way back may have been missing.
    pub(super) fn attempt<T>(self, len: usize, allocate: impl Fn() -> Result<T>) -> Result<T> {
        let releasing = PENDING_RELEASES.load(Acquire) > 0;
        let again = |error: Error| match error.kind() {
            ErrorKind::OutOfMemory
                if releasing && await_releases(&Deadline::after(100 * DROP_PATIENCE)).is_ok() =>
            {
                allocate()
            }
            _ => Err(error),
        };
        let kind = match self {
            Self::Host => "host",
            Self::Pinned(_) => "pinned host",
            Self::Device(_) => "device",
            Self::Managed(_) => "managed",
        };
        allocate()
            .or_else(again)
            .map_err(|e| e.prefixed(format_args!("cannot allocate {len} bytes of {kind} memory")))
    }
}

enum Memory {
    Host(Mapping),
    Device(DeviceRange),
}

pub(crate) struct Allocation {
    memory: Option<Memory>,
    bytes: Span<u8>,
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
            let mut block = Self::unpinned(space, len)?;
            if matches!(space, Space::Pinned(_)) {
                block.populate(0..len);
            }
            block.pin()?;
            Ok(block)
        })
    }

    pub(super) fn unpinned(space: Space, len: usize) -> Result<Self> {
        let memory = match space {
            Space::Host => Memory::Host(Mapping::private(len)?),
            Space::Pinned(_) => Memory::Host(Mapping::pinnable(len)?),
            Space::Device(gpu) => Memory::Device(DeviceRange::plain(gpu, len)?),
            Space::Managed(gpu) => Memory::Device(DeviceRange::managed(gpu, len)?),
        };
        Ok(Self::holding(memory, space, len))
    }

    pub(super) fn of_parts(
        space: Space,
        len: usize,
        parts: &[(Range<usize>, OwnedFd)],
    ) -> Result<Self> {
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
        // SAFETY: the block owns these bytes; its holders keep it for as long as they use the span.
        Self {
            memory: Some(memory),
            bytes: unsafe { Span::from_raw(address, len) },
            space,
            kept: None,
        }
    }

    pub(super) fn populate(&self, part: Range<usize>) {
        if let Some(Memory::Host(mapping)) = &self.memory {
            mapping.populate(part, self.space.gpu());
        }
    }

    pub(super) fn pin(&mut self) -> Result<()> {
        if let (Some(Memory::Host(mapping)), Space::Pinned(gpu)) = (&mut self.memory, self.space) {
            PINNED_ALLOCATIONS.fetch_add(1, Relaxed);
            mapping.pin(gpu)?;
        }
        Ok(())
    }

    /// Keeps `other` until the block is freed, which is after the GPU's work.
    pub fn keep(&mut self, other: impl Send + Sync + 'static) {
        self.kept = Some(Box::new(other));
    }

    pub fn bytes(&self) -> Span<u8> {
        self.bytes
    }
}

impl Drop for Allocation {
    /// Any stream may still use the memory, through a view. Waiting for them all has no deadline, and
    /// may depend on a peer, so a thread does it.
    fn drop(&mut self) {
        let Some(gpu) = self.space.gpu() else { return };
        let memory = std::mem::ManuallyDrop::new((self.memory.take(), self.kept.take()));
        if gpu.enter().is_err() {
            return;
        }
        PENDING_RELEASES.fetch_add(1, AcqRel);
        let release = move || {
            let _context = gpu.enter();
            let _relaxed = RelaxedCapture::enter();
            await_all_streams(gpu);
            drop(std::mem::ManuallyDrop::into_inner(memory));
            PENDING_RELEASES.fetch_sub(1, AcqRel);
        };
        match std::thread::Builder::new()
            .name("wholemem-release".into())
            .spawn(release)
        {
            Ok(thread) => _ = Deadline::after(DROP_PATIENCE).until(|| Ok(thread.is_finished())),
            Err(_) => _ = PENDING_RELEASES.fetch_sub(1, AcqRel),
        }
    }
}

/// Waits until every dropped block has been freed.
pub(crate) fn await_releases(deadline: &Deadline) -> Result<()> {
    deadline
        .until(|| Ok(PENDING_RELEASES.load(Acquire) == 0))
        .map_err(|e| e.prefixed("waiting for the GPU"))
}
