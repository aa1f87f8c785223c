//! Ranks that are threads. A receiver copies straight from the sender's memory.

use super::{Message, Transport, blame_if_unknown};
use crate::cuda::{Gpu, Stream};
use crate::{Deadline, Result, ensure, error};
use parking_lot::Mutex;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::*};

/// A send that waits for its receiver.
struct PostedSend {
    sender: usize,
    receiver: usize,
    tag: u32,
    /// The sender's GPU, for device memory.
    gpu: Option<&'static Gpu>,
    /// The receiver takes it, and holds the lock while it copies. A sender that gives up clears it.
    message: Mutex<Option<Message>>,
}

impl PostedSend {
    fn is_delivered(&self) -> bool {
        match self.message.try_lock() {
            Some(message) => message.is_none(),
            None => false,
        }
    }
}

#[derive(Default)]
struct Mailbox {
    /// The sends to this rank, in order.
    sends: Mutex<Vec<Arc<PostedSend>>>,
    has_left: AtomicBool,
}

/// One rank's end of the in-process transport.
pub struct InProcess {
    rank: usize,
    mailboxes: Arc<[Mailbox]>,
}

impl InProcess {
    /// The ends of `size` connected ranks.
    pub fn mesh(size: usize) -> Vec<Self> {
        let mailboxes: Arc<[Mailbox]> = (0..size).map(|_| Mailbox::default()).collect();
        (0..size)
            .map(|rank| Self {
                rank,
                mailboxes: mailboxes.clone(),
            })
            .collect()
    }

    fn post(&self, message: Message, gpu: Option<&'static Gpu>) -> Arc<PostedSend> {
        let send = Arc::new(PostedSend {
            sender: self.rank,
            receiver: message.peer,
            tag: message.tag,
            gpu,
            message: Mutex::new(Some(message)),
        });
        self.mailboxes[message.peer].sends.lock().push(send.clone());
        send
    }

    /// Takes the first send that matches `receive` out of this rank's mailbox.
    fn take_match(&self, receive: &Message) -> Option<Arc<PostedSend>> {
        let mut sends = self.mailboxes[self.rank].sends.lock();
        let index = sends
            .iter()
            .position(|send| send.sender == receive.peer && send.tag == receive.tag)?;
        Some(sends.remove(index))
    }

    fn has_left(&self, peer: usize) -> bool {
        self.mailboxes[peer].has_left.load(Acquire)
    }

    /// # Safety
    /// As for [`Transport::exchange`]. With a stream, the memory is device memory.
    unsafe fn start_and_wait(
        &self,
        sends: &[Message],
        receives: &[Message],
        stream: Option<Stream>,
        deadline: &Deadline,
    ) -> Result<()> {
        let mut exchange = Exchange {
            transport: self,
            stream,
            deadline,
            sends: Vec::with_capacity(sends.len()),
            receives: receives.to_vec(),
            awaited_peer: 0,
        };
        let gpu = stream.map(Stream::gpu);
        for &message in sends {
            exchange.sends.push(self.post(message, gpu));
        }
        let result = deadline.until(|| exchange.poll());
        // After a failure, no receiver may start to read our memory. The lock waits for any that
        // has started.
        for send in &exchange.sends {
            *send.message.lock() = None;
        }
        result.map_err(|error| blame_if_unknown(error, exchange.awaited_peer))
    }
}

/// The unfinished messages of one exchange.
struct Exchange<'a> {
    transport: &'a InProcess,
    stream: Option<Stream>,
    deadline: &'a Deadline,
    sends: Vec<Arc<PostedSend>>,
    receives: Vec<Message>,
    /// The rank to blame for an error.
    awaited_peer: usize,
}

impl Exchange<'_> {
    /// Receives what has been posted, and says whether the exchange has finished.
    fn poll(&mut self) -> Result<bool> {
        // Read this first: a peer that has left by now has done all that it will ever do.
        let departed = self.peers().find(|&peer| self.transport.has_left(peer));
        self.receive_posted()?;
        self.sends.retain(|send| !send.is_delivered());

        if let Some(departed) = departed
            && self.peers().any(|peer| peer == departed)
        {
            self.awaited_peer = departed;
            return Err(error!(PeerLost, "it has left the group"));
        }
        let Some(peer) = self.peers().next() else {
            return Ok(true);
        };
        self.awaited_peer = peer;
        Ok(false)
    }

    /// The peer of each unfinished message.
    fn peers(&self) -> impl Iterator<Item = usize> {
        let senders = self.receives.iter().map(|receive| receive.peer);
        let receivers = self.sends.iter().map(|send| send.receiver);
        senders.chain(receivers)
    }

    fn receive_posted(&mut self) -> Result<()> {
        for receive in std::mem::take(&mut self.receives) {
            // The messages of one peer match in order.
            let is_next = self.receives.iter().all(|other| other.peer != receive.peer);
            if is_next && let Some(send) = self.transport.take_match(&receive) {
                self.awaited_peer = receive.peer;
                self.copy(&send, &receive)?;
            } else {
                self.receives.push(receive);
            }
        }
        Ok(())
    }

    fn copy(&self, send: &PostedSend, receive: &Message) -> Result<()> {
        let mut locked = send.message.lock();
        let Some(sent) = locked.take() else {
            return Err(error!(PeerLost, "it gave up on this call"));
        };
        ensure!(
            sent.len == receive.len,
            Mismatch,
            "it sent {} bytes, not {}",
            sent.len,
            receive.len
        );
        let Some(stream) = self.stream else {
            let source = sent.address as *const u8;
            let destination = receive.address as *mut u8;
            // SAFETY: the sender cannot return while we hold the lock, and the lengths are equal.
            unsafe { std::ptr::copy_nonoverlapping(source, destination, receive.len) };
            return Ok(());
        };
        let source_gpu = send.gpu.unwrap_or(stream.gpu());
        // SAFETY: as above, and the copy has ended before the lock is released.
        unsafe { stream.copy_from_peer(receive.address, source_gpu, sent.address, receive.len) }?;
        stream.drain(&Deadline::after(self.deadline.limit()))
    }
}

impl Drop for InProcess {
    fn drop(&mut self) {
        self.mailboxes[self.rank].has_left.store(true, Release);
    }
}

impl Transport for InProcess {
    fn name(&self) -> &'static str {
        "in-process"
    }

    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.mailboxes.len()
    }

    fn in_process(&self) -> bool {
        true
    }

    unsafe fn exchange(
        &self,
        sends: &[Message],
        receives: &[Message],
        deadline: &Deadline,
    ) -> Result<()> {
        // SAFETY: passed on from the caller.
        unsafe { self.start_and_wait(sends, receives, None, deadline) }
    }

    unsafe fn exchange_device(
        &self,
        sends: &[Message],
        receives: &[Message],
        stream: Stream,
        deadline: &Deadline,
    ) -> Result<()> {
        stream.drain(deadline)?;
        // SAFETY: passed on from the caller.
        unsafe { self.start_and_wait(sends, receives, Some(stream), deadline) }
    }
}
