//! Frees memory once the GPU has finished with it.

use super::device::DeviceRange;
use crate::Result;
use std::mem::ManuallyDrop;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;
use wholemem_comm::cuda::{Gpu, RelaxedCapture};
use wholemem_comm::{Deadline, cu};

/// How long a drop waits for the GPU before it leaves the release to a thread.
const DROP_PATIENCE: Duration = Duration::from_millis(50);

static PENDING_RELEASES: AtomicU64 = AtomicU64::new(0);

/// Drops `memory` behind the work so far in every stream of `gpu`, since any of them may still use
/// it through a view. That wait has no deadline and may depend on a peer, so a thread does it.
pub(super) fn release_behind_gpu(gpu: &'static Gpu, memory: impl Send + 'static) {
    // If the wait cannot take place, the memory leaks.
    let memory = ManuallyDrop::new(memory);
    if gpu.enter().is_err() {
        return;
    }
    PENDING_RELEASES.fetch_add(1, Ordering::AcqRel);
    let release = move || {
        let _context = gpu.enter();
        let _relaxed = RelaxedCapture::enter();
        await_all_streams(gpu);
        drop(ManuallyDrop::into_inner(memory));
        PENDING_RELEASES.fetch_sub(1, Ordering::AcqRel);
    };
    let builder = std::thread::Builder::new().name("wholemem-release".into());
    let Ok(thread) = builder.spawn(release) else {
        PENDING_RELEASES.fetch_sub(1, Ordering::AcqRel);
        return;
    };
    _ = Deadline::after(DROP_PATIENCE).until(|| Ok(thread.is_finished()));
}

/// Waits for the work so far in every stream. Synchronizing the context would spoil a graph that
/// some thread is capturing, and the driver cannot be asked whether one is. Freeing memory waits
/// as well, and leaves captures alone.
fn await_all_streams(gpu: &'static Gpu) {
    // The driver keeps smaller allocations for reuse, without a wait.
    if let Ok(range) = DeviceRange::plain(gpu, 2 << 20) {
        drop(range);
    } else if let Ok(_context) = gpu.enter() {
        // SAFETY: takes no arguments. After a failure, the context runs nothing any more.
        _ = unsafe { cu!(cuCtxSynchronize()) };
    }
}

/// Whether some dropped allocation has yet to be freed.
pub(super) fn is_releasing() -> bool {
    PENDING_RELEASES.load(Ordering::Acquire) > 0
}

/// Waits until every dropped allocation has been freed.
pub(crate) fn await_releases(deadline: &Deadline) -> Result<()> {
    deadline
        .until(|| Ok(!is_releasing()))
        .map_err(|error| error.prefixed("waiting for the GPU"))
}
