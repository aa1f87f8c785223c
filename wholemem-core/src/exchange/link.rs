//! One all-to-all between relays and owners.

use super::by_rank::ByRank;
use crate::Result;
use crate::backend::Queue;
use crate::memory::{Span, SpanMut};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use wholemem_comm::{Call, Message};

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
}

/// Transfers in one direction of a plan, in one queue.
pub(super) struct Link<'a> {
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
    /// `item_bytes`. Both lie in the group's buffers.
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
