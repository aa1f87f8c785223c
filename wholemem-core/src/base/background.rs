//! Work on a thread of its own, which never outlives its handle.

use crate::{ErrorKind, Result};
use std::thread::JoinHandle;
use std::time::Duration;
use wholemem_comm::{Context, Deadline, FORK_ADVICE, Helper, Process, ensure, error};

pub(crate) struct Background<T> {
    thread: Option<JoinHandle<Result<T>>>,
    /// That of the work's waits.
    deadline: Deadline,
    /// A fork of this process has the handle, but not the thread.
    process: Process,
}

impl<T: Send + 'static> Background<T> {
    pub fn spawn(
        deadline: Deadline,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<Self> {
        let helper = Helper::enter();
        let counted = move || {
            let _helper = helper;
            work()
        };
        let thread = std::thread::Builder::new()
            .name("wholemem".into())
            .spawn(counted);
        Ok(Self {
            thread: Some(thread.context(ErrorKind::Io, "starting a thread")?),
            deadline,
            process: Process::current(),
        })
    }

    /// The work's outcome. Its own waits have deadlines, so this one only listens for an interrupt.
    pub fn join(mut self) -> Result<T> {
        ensure!(
            !self.process.forked(),
            Unsupported,
            "a forked process cannot wait for a prefetch of its parent: {FORK_ADVICE}"
        );
        Deadline::after(Duration::MAX)
            .until(|| Ok(self.thread.as_ref().is_none_or(JoinHandle::is_finished)))?;
        self.thread
            .take()
            .and_then(|thread| thread.join().ok())
            .unwrap_or_else(|| Err(error!(Poisoned, "a helper thread panicked")))
    }
}

impl<T> Drop for Background<T> {
    fn drop(&mut self) {
        let Some(thread) = self.thread.take() else {
            return;
        };
        if self.process.forked() {
            return std::mem::forget(thread);
        }
        self.deadline.abandon();
        _ = thread.join();
    }
}
