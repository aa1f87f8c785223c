//! The kinds of memory, and how each is shared between processes.

use super::device::{DeviceRange, granularity};
use super::host::{HUGE_PAGE, Mapping};
use super::release::{await_releases, is_releasing};
use crate::{ErrorKind, Result};
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::time::Duration;
use wholemem_comm::Deadline;
use wholemem_comm::cuda::Gpu;

/// How long a failed allocation waits for memory that is being freed.
const RELEASE_PATIENCE: Duration = Duration::from_secs(5);

/// A kind of memory.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Space {
    Host,
    Pinned(&'static Gpu),
    Device(&'static Gpu),
    Managed(&'static Gpu),
}

/// Memory from [`Space::shareable`], and where it is to lie in a larger range.
pub(crate) struct SharedPart {
    pub bytes: Range<usize>,
    pub file: OwnedFd,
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

    fn name(self) -> &'static str {
        match self {
            Self::Host => "host",
            Self::Pinned(_) => "pinned host",
            Self::Device(_) => "device",
            Self::Managed(_) => "managed",
        }
    }

    /// Runs an allocation of `len` bytes, and names it in any error. If memory ran out while some
    /// was being freed, it waits for that and tries once more.
    pub fn attempt<T>(self, len: usize, allocate: impl Fn() -> Result<T>) -> Result<T> {
        let was_releasing = is_releasing();
        let mut result = allocate();
        if let Err(error) = &result
            && error.kind() == ErrorKind::OutOfMemory
            && was_releasing
            && await_releases(&Deadline::after(RELEASE_PATIENCE)).is_ok()
        {
            result = allocate();
        }
        let kind = self.name();
        result.map_err(|error| {
            error.prefixed(format_args!("cannot allocate {len} bytes of {kind} memory"))
        })
    }

    /// Memory that other processes can map. `len` is a multiple of [`page_bytes`]. Managed memory
    /// cannot be shared.
    pub fn shareable(self, len: usize) -> Result<OwnedFd> {
        match self {
            Self::Device(gpu) => DeviceRange::shareable(gpu, len),
            _ => Mapping::shareable(len),
        }
    }
}

/// The unit in which shared parts of about `len` bytes are laid out.
pub(crate) fn page_bytes(space: Space, len: usize) -> Result<usize> {
    match space {
        Space::Device(gpu) | Space::Managed(gpu) => granularity(gpu),
        _ if len >= HUGE_PAGE => Ok(HUGE_PAGE),
        _ => Ok(rustix::param::page_size()),
    }
}
