//! Host memory: private or shared mappings, huge pages, NUMA placement and pinning.

use crate::backend::ops::in_pieces;
use crate::{ErrorKind, Result};
use rustix::fs::{MemfdFlags, ftruncate, memfd_create};
use rustix::mm::{self, MapFlags, ProtFlags};
use std::ffi::c_void;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::path::Path;
use wholemem_comm::cuda::{Gpu, sys};
use wholemem_comm::{Context, cu, ensure};

pub(super) const HUGE_PAGE: usize = 2 << 20;
const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

/// A range of zeroed host memory.
pub(crate) struct Mapping {
    pub address: u64,
    len: usize,
    /// What `mmap` returned, which is more where the range was aligned.
    reserved: (u64, usize),
    shared: bool,
    pinned_by: Option<&'static Gpu>,
}

impl Mapping {
    fn anonymous(len: usize, flags: MapFlags) -> Result<Self> {
        let align = if len >= HUGE_PAGE { HUGE_PAGE } else { 1 };
        let reserved = len.max(1) + align - 1;
        // SAFETY: a new mapping at an address of the kernel's choice.
        let start = unsafe { mm::mmap_anonymous(std::ptr::null_mut(), reserved, READ_WRITE, flags) }
            .context(ErrorKind::OutOfMemory, "mmap")? as u64;
        Ok(Self {
            address: start.next_multiple_of(align as u64),
            len,
            reserved: (start, reserved),
            shared: flags.contains(MapFlags::SHARED),
            pinned_by: None,
        })
    }

    /// Memory of this process alone, in huge pages where the system gives them.
    pub fn private(len: usize) -> Result<Self> {
        let mapping = Self::anonymous(len, MapFlags::PRIVATE)?;
        mapping.advise(0..len, libc::MADV_HUGEPAGE);
        Ok(mapping)
    }

    /// Memory of this process alone that is to be pinned. It is mapped as shared all the same, because
    /// Linux copies pinned private pages at every fork.
    pub fn pinnable(len: usize) -> Result<Self> {
        let len = len.max(1);
        Self::of_parts(len, &[(0..len, Self::shareable(len)?)])
    }

    /// Memory that forked children go on sharing.
    pub fn inherited(len: usize) -> Result<Self> {
        Self::anonymous(len, MapFlags::SHARED)
    }

    /// Memory for others to map. It returns to the system when the last of them lets go.
    pub(super) fn shareable(len: usize) -> Result<OwnedFd> {
        let file =
            memfd_create("wholemem", MemfdFlags::CLOEXEC).context(ErrorKind::Io, "memfd_create")?;
        ftruncate(&file, len as u64).context(ErrorKind::OutOfMemory, "ftruncate")?;
        Ok(file)
    }

    /// One range in which each file lies at its offsets.
    pub(super) fn of_parts(len: usize, parts: &[(Range<usize>, OwnedFd)]) -> Result<Self> {
        let mut mapping = Self::anonymous(len, MapFlags::PRIVATE | MapFlags::NORESERVE)?;
        mapping.shared = true;
        for (part, file) in parts {
            let flags = MapFlags::SHARED | MapFlags::FIXED;
            // SAFETY: replaces a part of the range that we have just reserved.
            unsafe {
                mm::mmap(
                    mapping.at(part.start),
                    part.len(),
                    READ_WRITE,
                    flags,
                    file,
                    0,
                )
            }
            .context(ErrorKind::OutOfMemory, "mmap")?;
        }
        Ok(mapping)
    }

    fn at(&self, offset: usize) -> *mut c_void {
        (self.address as usize + offset) as *mut c_void
    }

    /// Whether the kernel took the advice.
    fn advise(&self, part: Range<usize>, advice: i32) -> bool {
        // SAFETY: the part is ours, and none of the advice that we give changes its content.
        unsafe { libc::madvise(self.at(part.start), part.len(), advice) == 0 }
    }

    /// Takes the pages of `part`, which nobody has used yet, on the NUMA node of `gpu`.
    pub(super) fn populate(&self, part: Range<usize>, gpu: Option<&Gpu>) {
        if let Some(node) = gpu.and_then(Gpu::numa_node).filter(|&node| node < 63) {
            let (start, mask) = (self.at(part.start), 1u64 << node);
            // SAFETY: the part is ours, and the mask is as long as we say. A refusal only costs speed.
            unsafe {
                libc::syscall(
                    libc::SYS_mbind,
                    start,
                    part.len(),
                    libc::MPOL_PREFERRED,
                    &mask,
                    64usize,
                    0,
                )
            };
        }
        in_pieces(part.len().div_ceil(HUGE_PAGE), 8, |pages| {
            for start in pages.map(|page| part.start + page * HUGE_PAGE) {
                let page = start..part.end.min(start + HUGE_PAGE);
                // Shared memory gets a huge page only when asked to collapse one that it has begun.
                if self.shared
                    && page.len() == HUGE_PAGE
                    && self.advise(start..start + 1, libc::MADV_POPULATE_WRITE)
                {
                    self.advise(page.clone(), MADV_COLLAPSE);
                }
                self.advise(page, libc::MADV_POPULATE_WRITE);
            }
        });
    }

    /// Lets every GPU of this process read and write the range, at the same address.
    pub(super) fn pin(&mut self, gpu: &'static Gpu) -> Result<()> {
        let (_context, mut seen_at) = (gpu.enter()?, 0);
        let flags = sys::CU_MEMHOSTREGISTER_PORTABLE | sys::CU_MEMHOSTREGISTER_DEVICEMAP;
        // SAFETY: the range is mapped until `drop`, which unregisters it first.
        unsafe { cu!(cuMemHostRegister_v2(self.at(0), self.len.max(1), flags)) }?;
        self.pinned_by = Some(gpu);
        // SAFETY: writes one address.
        unsafe { cu!(cuMemHostGetDevicePointer_v2(&mut seen_at, self.at(0), 0)) }?;
        ensure!(
            seen_at == self.address,
            Unsupported,
            "this GPU cannot use host addresses for pinned memory"
        );
        Ok(())
    }
}

/// Linux 6.1 has it; not every libc names it.
const MADV_COLLAPSE: i32 = 25;

impl Drop for Mapping {
    fn drop(&mut self) {
        if let Some(Ok(_context)) = self.pinned_by.map(Gpu::enter) {
            // SAFETY: `pin` registered it, and its owner has waited for the GPU.
            _ = unsafe { cu!(cuMemHostUnregister(self.at(0))) };
        }
        // SAFETY: the mapping is ours, and nothing points into it any more.
        _ = unsafe { mm::munmap(self.reserved.0 as *mut c_void, self.reserved.1) };
    }
}

/// The number after `key` in a file of such lines, or the file's only number.
fn number_in(path: impl AsRef<Path>, key: &str) -> Option<u64> {
    let text = std::fs::read_to_string(path).ok()?;
    text.lines().find_map(|line| {
        line.strip_prefix(key)?
            .split_whitespace()
            .next()?
            .parse()
            .ok()
    })
}

/// Refuses `bytes` unless the machine and this process's control groups have them. Linux would grant
/// the mapping, and kill the process when it is touched.
pub(crate) fn check_available(bytes: u64) -> Result<()> {
    let own = std::fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let own = Path::new("/sys/fs/cgroup").join(
        own.lines()
            .find_map(|line| line.strip_prefix("0::/"))
            .unwrap_or(""),
    );
    let under_limit = |group: &Path| {
        let cached = |key| number_in(group.join("memory.stat"), key).unwrap_or(0);
        let limit = number_in(group.join("memory.max"), "")?
            + cached("active_file ")
            + cached("inactive_file ");
        Some(limit.saturating_sub(number_in(group.join("memory.current"), "")?))
    };
    let machine = number_in("/proc/meminfo", "MemAvailable:").map(|kib| kib << 10);
    let available = own
        .ancestors()
        .filter_map(under_limit)
        .chain(machine)
        .min()
        .unwrap_or(u64::MAX);
    ensure!(
        bytes <= available,
        OutOfMemory,
        "this machine needs {bytes} bytes and has {available} available"
    );
    Ok(())
}
