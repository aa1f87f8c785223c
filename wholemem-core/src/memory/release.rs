//! Frees memory once the GPU has finished with it.

use super::device::DeviceRange;
use crate::Result;
use std::mem::ManuallyDrop;
use std::sync::Once;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};
use wholemem_comm::cuda::{Gpu, RelaxedCapture};
use wholemem_comm::{Deadline, Process, cu};

/// How long a drop waits for the GPU before it leaves the release to a thread.
const DROP_PATIENCE: Duration = Duration::from_millis(50);

/// How long an exit waits for releases. A GPU that hangs must not keep the process alive.
const EXIT_PATIENCE: Duration = Duration::from_secs(2);

static PENDING_RELEASES: AtomicU64 = AtomicU64::new(0);

/// Drops `memory` behind the work so far in every stream of `gpu`, since any of them may still use
/// it through a view. That wait has no deadline and may depend on a peer, so a thread does it.
pub(super) fn release_behind_gpu(gpu: &'static Gpu, memory: impl Send + 'static) {
    // If the wait cannot take place, the memory leaks.
    let memory = ManuallyDrop::new(memory);
    if gpu.enter().is_err() {
        return;
    }
    await_releases_at_exit();
    PENDING_RELEASES.fetch_add(1, Ordering::AcqRel);
    let release = move || {
        {
            let _context = gpu.enter();
            let _relaxed = RelaxedCapture::enter();
            await_all_streams(gpu);
            drop(ManuallyDrop::into_inner(memory));
        }
        PENDING_RELEASES.fetch_sub(1, Ordering::AcqRel);
    };
    let builder = std::thread::Builder::new().name("wholemem-release".into());
    let Ok(thread) = builder.spawn(release) else {
        PENDING_RELEASES.fetch_sub(1, Ordering::AcqRel);
        return;
    };
    _ = Deadline::after(DROP_PATIENCE).until(|| Ok(thread.is_finished()));
}

/// A thread that is inside the driver while that shuts down can crash the process. Exit handlers
/// run in reverse order, so ours runs before the driver's.
fn await_releases_at_exit() {
    // It uses no `Deadline`, which asks Python for interrupts: Python has ended by then.
    extern "C" fn wait() {
        let start = Instant::now();
        while is_releasing() && !Process::any_fork() && start.elapsed() < EXIT_PATIENCE {
            std::thread::sleep(Duration::from_millis(1));
        }
    }

    static REGISTER: Once = Once::new();
    REGISTER.call_once(|| {
        // SAFETY: the handler only reads atomics and sleeps.
        unsafe { libc::atexit(wait) };
    });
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
