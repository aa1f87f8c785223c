//! Device memory: plain, managed, or virtual ranges that map the allocations of peers.

use super::SharedPart;
use crate::Result;
use std::ffi::c_void;
use std::ops::Range;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use wholemem_comm::cuda::{Gpu, sys};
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

pub(super) fn location(gpu: &Gpu) -> sys::CUmemLocation {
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
    let _context = gpu.enter()?;
    let properties = shareable_on(gpu);
    let mut bytes = 0;
    let minimum = sys::CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_MINIMUM;
    // SAFETY: writes one integer.
    unsafe {
        cu!(cuMemGetAllocationGranularity(
            &mut bytes,
            &properties,
            minimum
        ))
    }?;
    Ok(bytes)
}

impl DeviceRange {
    pub fn plain(gpu: &'static Gpu, len: usize) -> Result<Self> {
        let _context = gpu.enter()?;
        let mut address = 0;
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
        let _context = gpu.enter()?;
        let (free, _total) = gpu.memory()?;
        ensure!(
            len <= free,
            OutOfMemory,
            "the GPU has {free} bytes free, and managed memory beyond that thrashes: \
             use host memory with a cache"
        );
        let global = sys::CUmemAttach_flags::CU_MEM_ATTACH_GLOBAL as u32;
        let mut address = 0;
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
        let _context = gpu.enter()?;
        let mut handle = 0;
        // SAFETY: writes one handle.
        unsafe { cu!(cuMemCreate(&mut handle, len, &shareable_on(gpu), 0)) }?;
        let file = export(handle);
        // SAFETY: the handle is ours. The descriptor holds the memory by itself.
        unsafe { cu!(cuMemRelease(handle)) }?;
        file
    }

    /// One virtual range in which each allocation lies at its offsets.
    pub fn of_parts(gpu: &'static Gpu, len: usize, parts: &[SharedPart]) -> Result<Self> {
        let _context = gpu.enter()?;
        let len = len.max(granularity(gpu)?);
        let mut address = 0;
        // SAFETY: writes one address.
        unsafe { cu!(cuMemAddressReserve(&mut address, len, 0, 0, 0)) }?;
        let mut range = Self {
            gpu,
            address,
            len,
            parts: Some(Vec::new()),
        };
        for part in parts {
            range.map(part)?;
        }
        Ok(range)
    }

    /// Maps `part` into this virtual range. The caller has entered the GPU's context.
    fn map(&mut self, part: &SharedPart) -> Result<()> {
        assert!(part.bytes.end <= self.len);
        let start = self.address + part.bytes.start as u64;
        let len = part.bytes.len();
        let descriptor = part.file.as_raw_fd() as usize as *mut c_void;
        let mut handle = 0;
        // SAFETY: writes one handle.
        unsafe {
            cu!(cuMemImportFromShareableHandle(
                &mut handle,
                descriptor,
                DESCRIPTOR
            ))
        }?;
        // SAFETY: the part lies in our reservation.
        let mapped = unsafe { cu!(cuMemMap(start, len, 0, handle, 0)) };
        // SAFETY: the handle is ours. The mapping holds the memory by itself.
        let released = unsafe { cu!(cuMemRelease(handle)) };
        mapped?;
        self.parts.get_or_insert_default().push(part.bytes.clone());
        released?;

        // Granting access to this GPU is all the peer access that a virtual range needs.
        let access = sys::CUmemAccessDesc {
            location: location(self.gpu),
            flags: sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
        };
        // SAFETY: the part is mapped, and there is one description.
        unsafe { cu!(cuMemSetAccess(start, len, &access, 1)) }
    }
}

/// A new file descriptor for the allocation `handle`.
fn export(handle: sys::CUmemGenericAllocationHandle) -> Result<OwnedFd> {
    let mut descriptor = -1i32;
    let output = (&raw mut descriptor).cast();
    // SAFETY: writes one descriptor.
    unsafe { cu!(cuMemExportToShareableHandle(output, handle, DESCRIPTOR, 0)) }?;
    // SAFETY: the descriptor is new, so nothing else owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(descriptor) })
}

impl Drop for DeviceRange {
    fn drop(&mut self) {
        let Ok(_context) = self.gpu.enter() else {
            return;
        };
        let Some(parts) = &self.parts else {
            // SAFETY: the range is ours, and its owner has waited for the GPU.
            _ = unsafe { cu!(cuMemFree_v2(self.address)) };
            return;
        };
        for part in parts {
            // SAFETY: as above, and the part is mapped.
            _ = unsafe { cu!(cuMemUnmap(self.address + part.start as u64, part.len())) };
        }
        // SAFETY: the reservation is ours, and nothing is mapped in it any more.
        _ = unsafe { cu!(cuMemAddressFree(self.address, self.len)) };
    }
}
