//! Device memory: plain, managed, or virtual ranges that map the allocations of peers.

use super::Span;
use crate::Result;
use std::ops::Range;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use wholemem_comm::cuda::{Gpu, Stream, sys};
use wholemem_comm::{cu, ensure};

const DESCRIPTOR: sys::CUmemAllocationHandleType =
    sys::CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

/// A range of device memory, with any content.
pub(super) struct DeviceRange {
    gpu: &'static Gpu,
    pub address: u64,
    len: usize,
    /// The mapped parts of a virtual range.
    parts: Option<Vec<Range<usize>>>,
}

fn location(gpu: &Gpu) -> sys::CUmemLocation {
    sys::CUmemLocation {
        type_: sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE,
        id: gpu.device,
    }
}

fn shareable_on(gpu: &Gpu) -> sys::CUmemAllocationProp {
    sys::CUmemAllocationProp {
        type_: sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
        requestedHandleTypes: DESCRIPTOR,
        location: location(gpu),
        // SAFETY: the other fields are integers and a pointer, for which zero means "none".
        ..unsafe { std::mem::zeroed() }
    }
}

/// The unit in which device memory is shared.
pub(super) fn granularity(gpu: &Gpu) -> Result<usize> {
    let (_context, mut bytes) = (gpu.enter()?, 0);
    let minimum = sys::CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_MINIMUM;
    // SAFETY: writes one integer.
    unsafe {
        cu!(cuMemGetAllocationGranularity(
            &mut bytes,
            &shareable_on(gpu),
            minimum
        ))
    }?;
    Ok(bytes)
}

impl DeviceRange {
    pub fn plain(gpu: &'static Gpu, len: usize) -> Result<Self> {
        let (_context, mut address) = (gpu.enter()?, 0);
        // SAFETY: writes one address.
        unsafe { cu!(cuMemAlloc_v2(&mut address, len.max(1))) }?;
        Ok(Self {
            gpu,
            address,
            len,
            parts: None,
        })
    }

    pub fn managed(gpu: &'static Gpu, len: usize) -> Result<Self> {
        let (_context, mut address, (free, _)) = (gpu.enter()?, 0, gpu.memory()?);
        ensure!(
            len <= free,
            OutOfMemory,
            "the GPU has {free} bytes free, and managed memory beyond that thrashes: use host memory with a cache"
        );
        let global = sys::CUmemAttach_flags::CU_MEM_ATTACH_GLOBAL as u32;
        // SAFETY: writes one address.
        unsafe { cu!(cuMemAllocManaged(&mut address, len.max(1), global)) }?;
        Ok(Self {
            gpu,
            address,
            len,
            parts: None,
        })
    }

    /// Memory for others to map. It is freed when the last descriptor and mapping have gone.
    pub fn shareable(gpu: &'static Gpu, len: usize) -> Result<OwnedFd> {
        let (_context, mut handle, mut descriptor) = (gpu.enter()?, 0, -1i32);
        // SAFETY: the calls write to the locals. The descriptor is new, and holds the memory by itself.
        unsafe {
            cu!(cuMemCreate(&mut handle, len, &shareable_on(gpu), 0))?;
            let exported = cu!(cuMemExportToShareableHandle(
                (&raw mut descriptor).cast(),
                handle,
                DESCRIPTOR,
                0
            ));
            let descriptor = exported.map(|()| OwnedFd::from_raw_fd(descriptor));
            cu!(cuMemRelease(handle)).and(descriptor)
        }
    }

    /// One virtual range in which each allocation lies at its offsets.
    pub fn of_parts(
        gpu: &'static Gpu,
        len: usize,
        parts: &[(Range<usize>, OwnedFd)],
    ) -> Result<Self> {
        let (_context, mut address, len) = (gpu.enter()?, 0, len.max(granularity(gpu)?));
        // SAFETY: writes one address.
        unsafe { cu!(cuMemAddressReserve(&mut address, len, 0, 0, 0)) }?;
        let mut range = Self {
            gpu,
            address,
            len,
            parts: Some(Vec::new()),
        };
        let flags = sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
        let access = sys::CUmemAccessDesc {
            location: location(gpu),
            flags,
        };
        for (part, descriptor) in parts {
            let (start, mut handle) = (address + part.start as u64, 0);
            // SAFETY: the part lies in our reservation, and the mapping holds the memory by itself.
            // Granting access to this GPU is all the peer access that a virtual range needs.
            unsafe {
                cu!(cuMemImportFromShareableHandle(
                    &mut handle,
                    descriptor.as_raw_fd() as usize as _,
                    DESCRIPTOR
                ))?;
                let mapped = cu!(cuMemMap(start, part.len(), 0, handle, 0));
                range
                    .parts
                    .get_or_insert_default()
                    .extend(mapped.is_ok().then(|| part.clone()));
                mapped.and(cu!(cuMemRelease(handle)))?;
                cu!(cuMemSetAccess(start, part.len(), &access, 1))?;
            }
        }
        Ok(range)
    }
}

impl Drop for DeviceRange {
    fn drop(&mut self) {
        let Ok(_context) = self.gpu.enter() else {
            return;
        };
        // SAFETY: the range is ours, and its owner has waited for the GPU.
        unsafe {
            let Some(parts) = &self.parts else {
                return drop(cu!(cuMemFree_v2(self.address)));
            };
            parts
                .iter()
                .for_each(|part| _ = cu!(cuMemUnmap(self.address + part.start as u64, part.len())));
            _ = cu!(cuMemAddressFree(self.address, self.len));
        }
    }
}

/// Waits for the work so far in every stream. Synchronizing the context would spoil a graph that some
/// thread is capturing, and the driver cannot be asked whether one is. Freeing memory waits as well, and
/// leaves captures alone.
pub(super) fn await_all_streams(gpu: &'static Gpu) {
    // The driver keeps smaller allocations for reuse, without a wait.
    if DeviceRange::plain(gpu, 2 << 20).is_err()
        && let Ok(_context) = gpu.enter()
    {
        // SAFETY: takes no arguments. After a failure, the context runs nothing any more.
        _ = unsafe { cu!(cuCtxSynchronize()) };
    }
}

fn managed_location(gpu: &Gpu, on_gpu: bool) -> sys::CUmemLocation {
    if on_gpu {
        location(gpu)
    } else {
        sys::CUmemLocation {
            type_: sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_HOST,
            id: 0,
        }
    }
}

/// Queues the move of managed pages to the GPU or the host.
pub(crate) fn prefetch_managed(bytes: Span<u8>, stream: Stream, to_gpu: bool) -> Result<()> {
    let (_context, to) = (
        stream.gpu().enter()?,
        managed_location(stream.gpu(), to_gpu),
    );
    // SAFETY: the span is live; the driver checks that it is managed.
    unsafe {
        cu!(cuMemPrefetchAsync_v2(
            bytes.address(),
            bytes.len(),
            to,
            0,
            stream.raw()
        ))
    }
}

/// Says where managed pages should stay, and whether each reader may keep a copy.
pub(crate) fn advise_managed(
    bytes: Span<u8>,
    gpu: &Gpu,
    on_gpu: bool,
    read_mostly: bool,
) -> Result<()> {
    use sys::CUmem_advise::*;
    let _context = gpu.enter()?;
    let copies = if read_mostly {
        CU_MEM_ADVISE_SET_READ_MOSTLY
    } else {
        CU_MEM_ADVISE_UNSET_READ_MOSTLY
    };
    [
        (copies, true),
        (CU_MEM_ADVISE_SET_PREFERRED_LOCATION, on_gpu),
        (CU_MEM_ADVISE_SET_ACCESSED_BY, true),
    ]
    .into_iter()
    // SAFETY: the span is live; the driver checks that it is managed.
    .try_for_each(|(advice, on_gpu)| unsafe {
        cu!(cuMemAdvise_v2(
            bytes.address(),
            bytes.len(),
            advice,
            managed_location(gpu, on_gpu)
        ))
    })
}
