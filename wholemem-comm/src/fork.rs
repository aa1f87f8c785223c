//! Tells a forked child from its parent. The child has none of the parent's threads or CUDA state.

use std::sync::Once;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

/// What to do about a call that a forked process cannot make.
pub const FORK_ADVICE: &str = "use tables and graphs in the main process, and let a DataLoader's \
                               workers only sample from tensors; for PyG's loaders, pass \
                               filter_per_worker=False";

/// How many forks separate this process from the first that used the library.
static FORKS: AtomicU32 = AtomicU32::new(0);

extern "C" fn count_fork() {
    FORKS.fetch_add(1, Relaxed);
}

/// The process in which something was made.
#[derive(Clone, Copy, Debug)]
pub struct Process {
    forks: u32,
}

impl Process {
    /// This process.
    pub fn current() -> Self {
        static REGISTER: Once = Once::new();
        REGISTER.call_once(|| {
            // SAFETY: the handler only touches an atomic, which is allowed after a fork.
            unsafe { libc::pthread_atfork(None, None, Some(count_fork)) };
        });
        Self {
            forks: FORKS.load(Relaxed),
        }
    }

    /// Whether we now run in a fork of that process.
    pub fn forked(self) -> bool {
        self.forks != FORKS.load(Relaxed)
    }

    /// Whether we run in a fork of any process that had used this library.
    pub fn any_fork() -> bool {
        FORKS.load(Relaxed) != 0
    }
}
