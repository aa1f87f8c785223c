//! Work on a thread of its own, which never outlives its handle.

use crate::{ErrorKind, Result};
use std::thread::JoinHandle;
use std::time::Duration;
use wholemem_comm::{Context, Deadline, FORK_ADVICE, Helper, Process, ensure, error};

pub(crate) struct Background<T> {
    thread: Option<JoinHandle<Result<T>>>,
    /// The deadline of the work's waits. A drop ends them by abandoning it.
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
            .spawn(counted)
            .context(ErrorKind::Io, "starting a thread")?;
        Ok(Self {
            thread: Some(thread),
            deadline,
            process: Process::current(),
        })
    }

    /// The work's result. Its own waits have deadlines, so this one only listens for an interrupt.
    pub fn join(mut self) -> Result<T> {
        ensure!(
            !self.process.forked(),
            Unsupported,
            "a forked process cannot wait for a prefetch of its parent: {FORK_ADVICE}"
        );
        Deadline::after(Duration::MAX)
            .until(|| Ok(self.thread.as_ref().is_none_or(JoinHandle::is_finished)))?;
        match self.thread.take().map(JoinHandle::join) {
            Some(Ok(result)) => result,
            _ => Err(error!(Poisoned, "a helper thread panicked")),
        }
    }
}

impl<T> Drop for Background<T> {
    fn drop(&mut self) {
        let Some(thread) = self.thread.take() else {
            return;
        };
        if self.process.forked() {
            std::mem::forget(thread);
            return;
        }
        self.deadline.abandon();
        _ = thread.join();
    }
}
