//! Moving bytes between ranks. A transport only sends and receives; groups are built on top.

mod in_process;
#[cfg(feature = "mpi")]
mod mpi;

#[cfg(feature = "mpi")]
pub use self::mpi::Mpi;
pub use in_process::InProcess;

use crate::cuda::Stream;
use crate::{Deadline, Result, error};

/// Tags stay below the least upper bound that MPI guarantees.
pub(crate) const TAGS: u32 = 32_767;

/// Bytes to send to a peer, or room for bytes from it.
#[derive(Clone, Copy, Debug)]
pub struct Message {
    /// The other rank.
    pub peer: usize,
    /// Messages between two ranks with the same tag match in order.
    pub tag: u32,
    /// Where the bytes lie.
    pub address: u64,
    /// Their count, on which both sides agree. Below 2 GiB.
    pub len: usize,
}

impl Message {
    /// A message whose tag the group fills in.
    pub fn new(peer: usize, address: u64, len: usize) -> Self {
        Self {
            peer,
            tag: 0,
            address,
            len,
        }
    }
}

/// Point-to-point messages between a fixed set of ranks, callable from several threads.
pub trait Transport: Send + Sync {
    /// A name for reports.
    fn name(&self) -> &'static str;

    /// This rank.
    fn rank(&self) -> usize;

    /// The number of ranks.
    fn size(&self) -> usize;

    /// Starts all sends and receives of host memory, and waits for them. An error blames the peer
    /// that was waited for, if there is one.
    ///
    /// # Safety
    /// The messages' memory is valid and not otherwise used until this returns. After an error it
    /// stays valid for good if [`Transport::keeps_buffers_on_failure`] says so.
    unsafe fn exchange(
        &self,
        sends: &[Message],
        receives: &[Message],
        deadline: &Deadline,
    ) -> Result<()>;

    /// Whether a failed exchange may go on touching its memory.
    fn keeps_buffers_on_failure(&self) -> bool {
        false
    }

    /// Whether the ranks are threads of this process, whose device memory moves without NCCL.
    fn in_process(&self) -> bool {
        false
    }

    /// As [`Transport::exchange`], for device memory, after the work queued on `stream`.
    ///
    /// # Safety
    /// As for [`Transport::exchange`].
    unsafe fn exchange_device(
        &self,
        _: &[Message],
        _: &[Message],
        _: Stream,
        _: &Deadline,
    ) -> Result<()> {
        Err(error!(
            Unsupported,
            "the {} transport moves no device memory",
            self.name()
        ))
    }
}
