//! One all-to-all between relays and owners.

use super::by_rank::ByRank;
use crate::Result;
use crate::backend::{Lease, Queue};
use crate::group::Collective;
use crate::memory::{Carver, Span, SpanMut};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use wholemem_comm::{Call, Communicator, Message};

/// A running count of rows and their bytes.
#[derive(Default)]
pub(crate) struct RowCount {
    pub rows: AtomicU64,
    pub bytes: AtomicU64,
}

impl RowCount {
    fn add(&self, rows: usize, row_bytes: usize) {
        self.rows.fetch_add(rows as u64, Relaxed);
        self.bytes.fetch_add((rows * row_bytes) as u64, Relaxed);
    }
}

/// What one rank has sent to other nodes, and received from them.
#[derive(Default)]
pub(crate) struct Traffic {
    pub sent: RowCount,
    pub received: RowCount,
    /// The bytes that it has sent to say which rows it means.
    pub id_bytes_sent: AtomicU64,
}

/// Working memory that transfers may use.
pub(crate) struct TransferLease {
    /// Absent only during the drop.
    lease: Option<Lease>,
    comm: Arc<Communicator>,
}

impl TransferLease {
    /// As [`ScratchPool::borrow`](crate::backend::ScratchPool::borrow).
    pub fn borrow<T>(
        call: &Collective,
        queue: &Queue,
        layout: impl Fn(&mut Carver) -> T,
    ) -> Result<(Self, T)> {
        let (lease, arrays) = call.group().scratch().borrow(queue, layout)?;
        let lease = Self {
            lease: Some(lease),
            comm: call.comm().clone(),
        };
        Ok((lease, arrays))
    }
}

impl Drop for TransferLease {
    fn drop(&mut self) {
        if self.comm.buffers_abandoned() {
            std::mem::forget(self.lease.take());
        }
    }
}

/// Transfers in one direction of a plan, in one queue.
pub(crate) struct Link<'a> {
    pub call: &'a Call,
    pub queue: &'a Queue,
    pub sent: &'a ByRank,
    pub received: &'a ByRank,
}

impl Link<'_> {
    /// The way back.
    pub fn reversed(&self) -> Self {
        Self {
            sent: self.received,
            received: self.sent,
            ..*self
        }
    }

    /// Sends each other rank its part of `from`, and receives its part of `to`, in items of
    /// `item_bytes`. Both lie in the group's buffers, or in a [`TransferLease`].
    pub fn swap(&self, from: Span<u8>, to: SpanMut<u8>, item_bytes: usize) -> Result<()> {
        let sends = self.messages(from, self.sent, item_bytes);
        let receives = self.messages(to.shared(), self.received, item_bytes);
        if sends.is_empty() && receives.is_empty() {
            return Ok(());
        }
        // SAFETY: the buffers are freed only behind the GPU's work, and never if a transfer was
        // abandoned.
        unsafe { self.call.exchange(&sends, &receives, self.queue.stream()) }
    }

    /// Copies the part that this rank sends to itself, which [`Link::swap`] leaves out.
    pub fn copy_own(&self, from: Span<u8>, to: SpanMut<u8>, item_bytes: usize) -> Result<()> {
        let rank = self.call.comm().rank();
        let from = from.rows(self.sent.of(rank), item_bytes);
        let to = to.rows(self.received.of(rank), item_bytes);
        self.queue.copy(from, to)
    }

    /// Counts those rows of a swap that cross nodes.
    pub fn count(&self, traffic: &Traffic, row_bytes: usize) {
        traffic.sent.add(self.crossing(self.sent), row_bytes);
        let received = self.crossing(self.received);
        traffic.received.add(received, row_bytes);
    }

    /// As [`Link::count`], for a swap of ids, or of what goes with them.
    pub fn count_ids(&self, traffic: &Traffic, item_bytes: usize) {
        let bytes = self.crossing(self.sent) * item_bytes;
        traffic.id_bytes_sent.fetch_add(bytes as u64, Relaxed);
    }

    fn messages(&self, bytes: Span<u8>, parts: &ByRank, item_bytes: usize) -> Vec<Message> {
        let mut messages = Vec::new();
        for (peer, part) in parts.parts().enumerate() {
            if peer != self.call.comm().rank() && !part.is_empty() {
                let part = bytes.rows(part, item_bytes);
                messages.push(Message::new(peer, part.address(), part.len()));
            }
        }
        messages
    }

    fn crossing(&self, parts: &ByRank) -> usize {
        let comm = self.call.comm();
        let node = comm.topology().nodes.members(comm.rank());
        let within: usize = node.iter().map(|&rank| parts.of(rank).len()).sum();
        parts.total() - within
    }
}
