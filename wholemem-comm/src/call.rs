//! One collective call, from its start to its end or the poisoning of the group.

use crate::channel::Traffic;
use crate::cuda::{Event, Stream, nccl::Nccl};
use crate::{Communicator, Deadline, Error, ErrorKind, Message, Result, Vote, error};
use serde::{Serialize, de::DeserializeOwned};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

/// A collective call in progress.
///
/// It starts with [`Call::agree`], perhaps after [`Call::meet`]. An error from those is raised by
/// every rank and leaves the group usable. [`Call::finish`] poisons the group on any other.
pub struct Call {
    pub(crate) comm: Arc<Communicator>,
    pub(crate) number: u64,
    pub(crate) what: String,
    deadline: Deadline,
    /// Whether every rank has come to this call.
    pub(crate) attended: AtomicBool,
    /// What to tell the user if one does not.
    advice: OnceLock<&'static str>,
    /// Whether this rank, or after an agreement any rank, has more to do than fits this call.
    pub(crate) continues: AtomicBool,
}

impl Call {
    pub(crate) fn new(comm: Arc<Communicator>, number: u64, what: String) -> Self {
        let deadline = comm
            .deadline()
            .of_call(comm.node.as_ref().map(|node| &node.board), number);
        Self {
            comm,
            number,
            what,
            deadline,
            attended: false.into(),
            advice: OnceLock::new(),
            continues: false.into(),
        }
    }

    /// Adds `advice` to the error, should a rank never come to this call.
    pub fn advise_on_absence(&self, advice: &'static str) {
        self.advice.get_or_init(|| advice);
    }

    /// Tells the other ranks, with the next agreement, that another call of this kind must follow.
    pub fn ask_to_continue(&self) {
        self.continues.store(true, Relaxed);
    }

    /// After an agreement, whether any rank has asked for that.
    pub fn continues(&self) -> bool {
        self.continues.load(Relaxed)
    }

    /// The group.
    pub fn comm(&self) -> &Arc<Communicator> {
        &self.comm
    }

    /// The count of calls on this group so far, which is the same on every rank.
    pub fn number(&self) -> u64 {
        self.number
    }

    /// The deadline of this call's waits. They also end when a rank of the node fails.
    pub fn deadline(&self) -> &Deadline {
        &self.deadline
    }

    /// Ends the call with its outcome.
    pub fn finish<T>(&self, outcome: Result<T>) -> Result<T> {
        // Alone, a rank has nobody to fall out of step with.
        let in_step =
            outcome.as_ref().err().is_none_or(|error| error.agreed) || self.comm.size() == 1;
        if let (true, Some(node)) = (in_step, &self.comm.node) {
            node.board.finish_call(self.number);
        }
        outcome.map_err(|mut error| {
            if !in_step {
                self.comm.poison(&error);
            }
            let absence = matches!(error.kind(), ErrorKind::Timeout | ErrorKind::PeerLost)
                && error.rank().is_some_and(|rank| rank != self.comm.rank())
                && !self.attended.load(Relaxed);
            if let (true, Some(advice)) = (absence, self.advice.get()) {
                error = error.suffixed(advice);
            }
            if error.kind() == ErrorKind::Timeout {
                let (rank, calls) = (self.comm.rank(), self.comm.latest_calls());
                error = error.suffixed(format_args!("the last calls of rank {rank} were {calls}"));
            }
            // An outer call that passes this error on has agreed on nothing.
            error.agreed = false;
            error.prefixed(crate::error::shorten(&self.what, 160))
        })
    }

    /// Returns `outcome` if every rank's is good, and otherwise an error on every rank.
    pub fn settle<T>(&self, outcome: Result<T>) -> Result<T> {
        self.agree(
            outcome
                .as_ref()
                .map(|_| Vote::default())
                .map_err(Error::clone),
        )?;
        outcome
    }

    /// Waits until every rank of the node has come this far.
    pub fn fence(&self) -> Result<()> {
        self.node_all_gather(Vec::new()).map(drop)
    }

    pub(crate) fn node_all_gather(&self, note: Vec<u8>) -> Result<Vec<Vec<u8>>> {
        match &self.comm.node {
            Some(node) => node.board.all_gather(&note, &self.deadline),
            None => Ok(vec![note]),
        }
    }

    /// Every rank's value. For set-up, after an agreement.
    pub fn all_gather<T: Serialize + DeserializeOwned>(&self, value: &T) -> Result<Vec<T>> {
        self.comm.channel.all_gather(value, &self.deadline)
    }

    /// The descriptors of the node's ranks, by position. After an agreement.
    pub fn share_handle(&self, mine: Option<BorrowedFd>) -> Result<Vec<Option<OwnedFd>>> {
        match &self.comm.node {
            Some(node) => node.handles.share(mine, &self.deadline),
            None => Ok(vec![None]),
        }
    }

    /// A new group of the ranks that give the same `colour`, ordered by `key`. After an agreement.
    pub fn split(&self, colour: u64, key: i64) -> Result<Arc<Communicator>> {
        Communicator::over(
            self.comm.channel.split(colour, key, &self.deadline)?,
            self.comm.options.clone(),
        )
    }

    /// Readies [`Call::exchange`] for device memory, starting NCCL if it is needed. After an agreement.
    pub fn connect_devices(&self) -> Result<()> {
        let mut nccl = self.comm.nccl.lock();
        if let (Some(gpu), None, false) =
            (self.comm.gpu(), &*nccl, self.comm.transport().in_process())
        {
            *nccl = Some(Nccl::connect(self, gpu)?);
        }
        Ok(())
    }

    /// One all-to-all. Without a stream it moves host memory and returns when done. With one it
    /// moves device memory in stream order; [`Call::wait_for`] an event behind it.
    ///
    /// # Safety
    /// The memory is valid, and not otherwise used until the transfer ends. After a failure it is
    /// never freed if [`Communicator::buffers_abandoned`] says so.
    pub unsafe fn exchange(
        &self,
        sends: &[Message],
        receives: &[Message],
        stream: Option<Stream>,
    ) -> Result<()> {
        match stream {
            Some(stream) if !self.comm.transport().in_process() => {
                let nccl = self.comm.nccl.lock();
                let nccl = nccl
                    .as_ref()
                    .ok_or_else(|| error!(Poisoned, "NCCL has been shut down"))?;
                // SAFETY: passed on from the caller.
                unsafe { nccl.exchange(sends, receives, stream, &self.deadline) }
            }
            // SAFETY: passed on from the caller.
            _ => unsafe {
                self.comm
                    .channel
                    .exchange(Traffic::Bulk, sends, receives, stream, &self.deadline)
            },
        }
    }

    /// Waits for GPU work, polling NCCL for errors meanwhile.
    pub fn wait_for(&self, event: &Event) -> Result<()> {
        let mut polls = 0u32;
        let outcome = self.deadline.until(|| {
            polls = polls.wrapping_add(1);
            if polls.is_multiple_of(64) {
                self.comm
                    .nccl
                    .try_lock()
                    .as_ref()
                    .and_then(|nccl| nccl.as_ref())
                    .map(Nccl::ready)
                    .transpose()?;
            }
            event.is_done()
        });
        outcome.map_err(|e| {
            if e.from_board {
                e
            } else {
                e.prefixed("waiting for the GPU")
            }
        })?;
        // Another thread's abort ends a transfer too.
        self.comm.check()
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.comm
                .poison(&error!(PeerLost, "it panicked in {}", self.what));
        }
    }
}
