//! Moves managed memory between the GPU and the host.

use super::Span;
use super::device::location;
use crate::Result;
use wholemem_comm::cu;
use wholemem_comm::cuda::{Gpu, Stream, sys};

const HOST: sys::CUmemLocation = sys::CUmemLocation {
    type_: sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_HOST,
    id: 0,
};

/// Queues the move of managed pages to the GPU or the host.
pub(crate) fn prefetch_managed(bytes: Span<u8>, stream: Stream, to_gpu: bool) -> Result<()> {
    let _context = stream.gpu().enter()?;
    let to = if to_gpu { location(stream.gpu()) } else { HOST };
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
    let advise = |advice, location| {
        // SAFETY: the span is live; the driver checks that it is managed.
        unsafe {
            cu!(cuMemAdvise_v2(
                bytes.address(),
                bytes.len(),
                advice,
                location
            ))
        }
    };
    let copies = if read_mostly {
        CU_MEM_ADVISE_SET_READ_MOSTLY
    } else {
        CU_MEM_ADVISE_UNSET_READ_MOSTLY
    };
    let home = if on_gpu { location(gpu) } else { HOST };
    advise(copies, location(gpu))?;
    advise(CU_MEM_ADVISE_SET_PREFERRED_LOCATION, home)?;
    advise(CU_MEM_ADVISE_SET_ACCESSED_BY, location(gpu))
}
