//! The fixed memory of a group's exchanges. A batch that does not fit goes in rounds.

use super::MergeSpace;
use crate::Result;
use crate::backend::Queue;
use crate::backend::ops::{DedupSpace, Distinct, Piece, Segment};
use crate::memory::{Allocation, Carver, Region, Span};
use std::sync::Arc;
use wholemem_comm::{Call, Communicator, Grouping};

/// Rows below this size are limited by their keys' room, not their own.
const BYTES_PER_KEY: usize = 128;

/// What a rank shows to its island. Pairs alternate between rounds, so that two can be under way.
#[derive(Clone, Copy)]
pub(super) struct Mapped {
    /// The rank's distinct keys, which their relays pull.
    pub outbox: Span<u64>,
    /// For each key that it pulled as a relay, the index of its row.
    pub slots: [Span<u32>; 2],
    /// Where fetched rows land, and where written rows wait for their relay.
    pub rows: Span<u8>,
}

/// What a rank needs as relay and as owner.
pub(super) struct Private {
    pub pulled: Span<u64>,
    /// The distinct keys that it asks the owners for.
    pub asked: [Span<u64>; 2],
    /// The keys that it is asked for.
    pub inbox: Span<u64>,
    /// Rows on their way out; for a write, in the second half, on their way in.
    pub packed: Span<u8>,
    pub addresses: Span<u64>,
    pub priorities: [Span<u64>; 2],
    pub distinct: Distinct,
    pub dedup: DedupSpace,
    pub merge: MergeSpace,
    pub pieces: Span<Piece>,
    pub segments: Span<Segment>,
}

pub(crate) struct Buffers {
    pub(super) keys: usize,
    pub(super) bytes: usize,
    pub(super) own: Private,
    mapped: Vec<Mapped>,
    comm: Arc<Communicator>,
    memory: Option<(Region, Allocation)>,
}

pub(super) fn key_capacity(bytes: usize) -> usize {
    (bytes / BYTES_PER_KEY).max(256)
}

/// The most lists of keys that one rank may have to hold: its own for each owner, or as a relay those
/// of each member for each owner that it serves.
pub(super) fn fan(islands: &Grouping) -> usize {
    let sizes = || islands.sets().iter().map(Vec::len);
    sizes()
        .map(|members| members * sizes().map(|other| other.div_ceil(members)).sum::<usize>())
        .max()
        .unwrap_or(1)
}

impl Buffers {
    /// Collective, after an agreement.
    pub fn create(call: &Call, queue: &Queue, bytes: usize) -> Result<Self> {
        let (comm, keys) = (call.comm().clone(), key_capacity(bytes));
        let islands = &comm.topology().islands;
        let mapped = |c: &mut Carver| Mapped {
            outbox: c.take(keys),
            slots: [c.take(keys), c.take(keys)],
            rows: c.take(bytes),
        };
        let private = |c: &mut Carver| Private {
            pulled: c.take(keys),
            asked: [c.take(keys), c.take(keys)],
            inbox: c.take(keys),
            packed: c.take(bytes),
            addresses: c.take(keys),
            priorities: [c.take(keys), c.take(keys)],
            distinct: Distinct::carve(c, keys),
            dedup: DedupSpace::carve(c, queue, keys),
            merge: MergeSpace::for_short_runs(c, keys),
            pieces: c.take(fan(islands)),
            segments: c.take(fan(islands)),
        };
        let block = call.settle(Allocation::new(queue.space(), Carver::measure(private)))?;
        let region = Region::create(
            call,
            queue,
            queue.space(),
            islands,
            |_| Carver::measure(mapped),
            false,
        )?;
        let mapped = (0..islands.members(comm.rank()).len())
            .map(|position| Carver::cut(region.part(position), mapped))
            .collect();
        Ok(Self {
            keys,
            bytes,
            own: Carver::cut(block.bytes(), private),
            mapped,
            memory: Some((region, block)),
            comm,
        })
    }

    /// What `rank`, a member of this rank's island, shows.
    pub(super) fn of(&self, rank: usize) -> Mapped {
        self.mapped[self.comm.topology().islands.position(rank)]
    }
}

impl Drop for Buffers {
    fn drop(&mut self) {
        if self.comm.buffers_abandoned() {
            std::mem::forget(self.memory.take());
        }
    }
}
