//! The fixed memory of a group's exchanges. A batch that does not fit goes in rounds.

use super::MergeSpace;
use crate::Result;
use crate::backend::ops::{ByteCopy, DedupSpace, DistinctSpace, Segment};
use crate::backend::{Mark, Queue};
use crate::group::{Collective, Group, Island, Pages, Region};
use crate::memory::{Allocation, Carver, SpanMut};
use parking_lot::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use wholemem_comm::{Communicator, Description, Named, ensure, error};

/// Rows below this size are limited by the number of keys that fit, not by their own bytes.
const BYTES_PER_KEY: usize = 128;

/// What a rank shows to its island. Pairs alternate between rounds, so that two can be under way.
#[derive(Clone, Copy)]
pub(super) struct Mapped {
    /// The rank's distinct keys, which their relays pull.
    pub outbox: SpanMut<u64>,
    /// For each key that it pulled as a relay, the index among those that it asks for.
    pub asked_indices: [SpanMut<u32>; 2],
    /// Where replies land, and where written rows wait for their relay.
    pub rows: SpanMut<u8>,
}

/// What a rank needs as relay and as owner.
pub(super) struct Private {
    pub pulled: SpanMut<u64>,
    /// The distinct keys that it asks the owners for.
    pub asked: [SpanMut<u64>; 2],
    /// The keys that it is asked for.
    pub inbox: SpanMut<u64>,
    /// Rows on their way out; for a write, in the second half, on their way in.
    pub packed: SpanMut<u8>,
    pub addresses: SpanMut<u64>,
    /// For each written row, the rank that it comes from.
    pub outgoing_writers: SpanMut<u64>,
    pub incoming_writers: SpanMut<u64>,
    pub distinct: DistinctSpace,
    pub dedup: DedupSpace,
    pub merge: MergeSpace,
    pub copies: SpanMut<ByteCopy>,
    pub segments: SpanMut<Segment>,
}

pub(super) struct Buffers {
    /// The keys that each list takes.
    pub keys: usize,
    /// The size of each buffer of rows.
    pub bytes: usize,
    pub own: Private,
    /// The end of the last call's work on the island's buffers.
    pub last_use: Mutex<Mark>,
    /// Whether no peer can still be reading this rank's, once `last_use` has passed.
    pub are_quiet: AtomicBool,
    island: Island,
    /// By position in the island.
    mapped: Vec<Mapped>,
    comm: Arc<Communicator>,
    memory: Option<(Region, Allocation)>,
}

/// What a group has set up for its exchanges so far.
#[derive(Default)]
struct Connection {
    buffers: OnceLock<Arc<Buffers>>,
    devices_connected: AtomicBool,
}

/// Sets up what an exchange between such islands needs, unless an earlier call has. Collective.
pub(crate) fn connect(call: &Collective, island: &Island) -> Result<()> {
    if island.is_whole_group() {
        call.prepare_to_defer()?;
    }
    if call.group().size() == 1 {
        return Ok(());
    }
    let connection = call.group().attachment::<Connection>();
    let set_up = || Description::of(&Named("set up the exchange"));
    if connection.buffers.get().is_none() {
        let buffers = call.step(set_up(), || Buffers::create(call))?;
        connection.buffers.get_or_init(|| Arc::new(buffers));
    }
    if !island.is_whole_group() && !connection.devices_connected.load(Relaxed) {
        call.step(set_up(), || call.connect_devices())?;
        connection.devices_connected.store(true, Relaxed);
    }
    Ok(())
}

fn key_capacity(bytes: usize) -> usize {
    (bytes / BYTES_PER_KEY).max(256)
}

/// The most lists of keys that one rank may have to hold: its own for each owner, or as a relay
/// those of each member for each owner that it serves.
pub(super) fn most_lists(island: &Island) -> usize {
    let sizes = || island.all().iter().map(Vec::len);
    let lists_of_relay = |members: usize| {
        let owners: usize = sizes().map(|other| other.div_ceil(members)).sum();
        members * owners
    };
    sizes().map(lists_of_relay).max().unwrap_or(1)
}

/// Checks that every round can take at least one row of `row_bytes` for each owner.
pub(crate) fn check_capacity(group: &Group, island: &Island, row_bytes: usize) -> Result<()> {
    let bytes = group.buffer_bytes();
    let rows = 2 * most_lists(island);
    let mut needed = rows * row_bytes + 1024;
    if rows > key_capacity(bytes) {
        needed = needed.max(BYTES_PER_KEY * rows);
    }
    ensure!(
        needed <= bytes,
        InvalidInput,
        "rows of {row_bytes} bytes on this many ranks need a group with buffer_bytes of {needed}, \
         not {bytes}"
    );
    Ok(())
}

impl Mapped {
    fn carve(carver: &mut Carver, bytes: usize) -> Self {
        let keys = key_capacity(bytes);
        Self {
            outbox: carver.take(keys),
            asked_indices: [carver.take(keys), carver.take(keys)],
            rows: carver.take(bytes),
        }
    }
}

impl Private {
    fn carve(carver: &mut Carver, queue: &Queue, bytes: usize, lists: usize) -> Self {
        let keys = key_capacity(bytes);
        Self {
            pulled: carver.take(keys),
            asked: [carver.take(keys), carver.take(keys)],
            inbox: carver.take(keys),
            packed: carver.take(bytes),
            addresses: carver.take(keys),
            outgoing_writers: carver.take(keys),
            incoming_writers: carver.take(keys),
            distinct: DistinctSpace::carve(carver, keys),
            dedup: DedupSpace::carve(carver, queue, keys),
            merge: MergeSpace::for_short_runs(carver, keys),
            copies: carver.take(lists),
            segments: carver.take(lists),
        }
    }
}

impl Buffers {
    /// Those of a group that has been through [`connect`].
    pub fn of_group(group: &Group) -> Result<Arc<Self>> {
        let buffers = group.attachment::<Connection>().buffers.get().cloned();
        buffers.ok_or_else(|| error!(Poisoned, "the group has no buffers"))
    }

    fn create(call: &Collective) -> Result<Self> {
        let queue = call.group().queue();
        let bytes = call.group().buffer_bytes();
        let island = Island::of_peers(call.group());
        let lists = most_lists(&island);

        let private = |carver: &mut Carver| Private::carve(carver, &queue, bytes, lists);
        let allocate = || Allocation::new(queue.space(), Carver::measure(private));
        let allocation = call.try_all(allocate)?;

        let mapped = |carver: &mut Carver| Mapped::carve(carver, bytes);
        let mapped_bytes = Carver::measure(mapped);
        let region = island.share(call, queue.space(), Pages::WhenTouched, |_| mapped_bytes)?;
        let parts = (0..island.members().len()).map(|position| region.part(position));
        Ok(Self {
            keys: key_capacity(bytes),
            bytes,
            own: Carver::cut(allocation.bytes(), private),
            last_use: Mutex::default(),
            are_quiet: true.into(),
            mapped: parts.map(|part| Carver::cut(part, mapped)).collect(),
            island,
            comm: call.comm().clone(),
            memory: Some((region, allocation)),
        })
    }

    /// The keys that it takes with a row of `row_bytes` for each.
    pub fn capacity(&self, row_bytes: usize) -> usize {
        self.keys.min(self.bytes / row_bytes)
    }

    /// What `rank`, a member of this rank's island, shows.
    pub fn of(&self, rank: usize) -> Mapped {
        self.mapped[self.island.position(rank)]
    }
}

impl Drop for Buffers {
    fn drop(&mut self) {
        if self.comm.buffers_abandoned() {
            std::mem::forget(self.memory.take());
        }
    }
}
