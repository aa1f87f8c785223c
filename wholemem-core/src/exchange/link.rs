//! One all-to-all between relays and owners.

use crate::Result;
use crate::backend::Queue;
use crate::memory::Span;
use crate::table::Counters;
use std::ops::Range;
use wholemem_comm::{Call, Message};

/// For each rank, the part of a list that concerns it.
#[derive(Clone, Debug)]
pub(super) struct Parts(pub Vec<Range<usize>>);

impl Parts {
    /// Parts of these lengths, back to back.
    pub fn of_counts(counts: impl IntoIterator<Item = usize>) -> Self {
        let next = |end: &mut usize, count| Some(std::mem::replace(end, *end + count)..*end);
        Self(counts.into_iter().scan(0, next).collect())
    }

    pub fn counts(&self) -> impl Iterator<Item = usize> {
        self.0.iter().map(Range::len)
    }

    pub fn total(&self) -> usize {
        self.counts().sum()
    }

    /// The same parts back to back, with none for `rank`.
    pub fn without(&self, rank: usize) -> Self {
        Self::of_counts(
            self.counts()
                .enumerate()
                .map(|(other, count)| if other == rank { 0 } else { count }),
        )
    }
}

/// The transfers of one call, in one queue.
pub(super) struct Link<'a> {
    pub call: &'a Call,
    pub queue: &'a Queue,
}

impl Link<'_> {
    /// Sends each other rank its part of `from`, and receives its part of `to`, in items of `item_bytes`.
    /// Both lie in the group's buffers.
    pub fn swap(
        &self,
        from: (Span<u8>, &Parts),
        to: (Span<u8>, &Parts),
        item_bytes: usize,
    ) -> Result<()> {
        let messages = |(bytes, parts): (Span<u8>, &Parts)| -> Vec<Message> {
            let others = parts
                .0
                .iter()
                .enumerate()
                .filter(|(peer, part)| *peer != self.call.comm().rank() && !part.is_empty());
            others
                .map(|(peer, part)| (peer, bytes.rows(part.clone(), item_bytes)))
                .map(|(peer, b)| Message::new(peer, b.address(), b.len()))
                .collect()
        };
        let (sends, receives) = (messages(from), messages(to));
        if sends.is_empty() && receives.is_empty() {
            return Ok(());
        }
        // SAFETY: the buffers are freed only behind the GPU's work, and never if a transfer was abandoned.
        unsafe { self.call.exchange(&sends, &receives, self.queue.stream()) }
    }

    /// As [`Link::swap`], counting the rows that cross nodes.
    pub fn swap_rows(
        &self,
        from: (Span<u8>, &Parts),
        to: (Span<u8>, &Parts),
        row_bytes: usize,
        counters: &Counters,
    ) -> Result<()> {
        let (nodes, me) = (&self.call.comm().topology().nodes, self.call.comm().rank());
        let crossing = |parts: &Parts| {
            parts
                .counts()
                .enumerate()
                .filter(|&(peer, _)| nodes.index(peer) != nodes.index(me))
                .map(|(_, count)| count)
                .sum()
        };
        self.swap(from, to, row_bytes)?;
        counters.crossed(crossing(from.1), crossing(to.1), row_bytes);
        Ok(())
    }
}
