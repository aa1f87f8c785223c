//! What the exchange needs to know of those who use it.

use super::{Merged, Traffic};
use crate::Result;
use crate::backend::Queue;
use crate::backend::ops::{Distinct, Segment};
use crate::group::Island;
use crate::memory::{Span, SpanMut};
use std::ops::Range;

/// Keys from 0 on, of which each rank owns one range.
#[derive(Clone)]
pub(crate) struct KeySpace {
    /// The ranks that dedup their keys together before any leaves them.
    pub island: Island,
    /// Each rank's first key, and then the number of keys. In host memory.
    pub host_starts: Span<u64>,
    /// The same, in the memory of the group's queue.
    pub starts: Span<u64>,
}

impl KeySpace {
    pub fn len(&self) -> u64 {
        self.host_starts.on_host().get(self.host_starts.len() - 1)
    }

    /// The keys that this rank owns.
    pub(super) fn own(&self) -> Range<u64> {
        let starts = self.host_starts.on_host();
        let rank = self.island.rank();
        starts.get(rank)..starts.get(rank + 1)
    }

    pub(super) fn starts_in(&self, queue: &Queue) -> Span<u64> {
        if queue.is_gpu() {
            self.starts
        } else {
            self.host_starts
        }
    }
}

/// One rank's part in an exchange whose owners reply to each key. The same value acts as
/// requester, as relay and as owner.
pub(crate) trait ReadService: Send + Sync {
    /// As requester: gives each position of the batch its key, or `NO_KEY` if nothing has to travel
    /// for it. Lowers `bad` to the first position that is an error.
    fn locate(&self, queue: &Queue, keys: SpanMut<u64>, bad: SpanMut<u32>) -> Result<()>;

    /// Where to count what crosses nodes.
    fn traffic(&self) -> &Traffic;

    /// The size of one reply.
    fn reply_bytes(&self) -> usize;

    /// As owner: writes the replies to `keys`, back to back.
    fn answer(&self, queue: &Queue, keys: Span<u64>, replies: SpanMut<u8>) -> Result<()>;

    /// As relay: sees the replies to its island's distinct `keys`. `scratch` has a word for each.
    fn relay(
        &self,
        _queue: &Queue,
        _keys: Span<u64>,
        _replies: Span<u8>,
        _scratch: SpanMut<u64>,
    ) -> Result<()> {
        Ok(())
    }

    /// As requester: does any work that needs no reply, while it would otherwise wait.
    fn fill_local(&self, _queue: &Queue) -> Result<()> {
        Ok(())
    }

    /// As requester: takes the replies of one round.
    fn fill(&self, queue: &Queue, replies: &Replies) -> Result<()>;

    /// The last of the work has been queued.
    fn finish(&self, _queue: &Queue) -> Result<()> {
        Ok(())
    }
}

/// Where the replies to one round of a rank's keys lie.
pub(crate) struct Replies {
    /// The keys that the rank has posted, and each position's index among them.
    pub posted: Distinct,
    /// The places of the replies, by that index. They are input to [`Queue::resolve`].
    pub segments: Span<Segment>,
}

/// One rank's part in an exchange whose owners get a row with each key.
pub(crate) trait WriteService {
    /// Where to count what crosses nodes.
    fn traffic(&self) -> &Traffic;

    /// As owner: takes one merged row for each of the distinct `keys`, up to the first `NO_KEY`.
    /// It writes nothing if `bad` holds a position by then.
    fn apply(&self, keys: Span<u64>, rows: &Merged, bad: Span<u32>) -> Result<()>;
}
