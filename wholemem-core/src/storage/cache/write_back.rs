//! A cache that training writes. A shard's hot rows lie in its owner's fastest memory, with their
//! optimizer states, and the shard's copies of them are out of date.

use super::{Cache, chosen};
use crate::Result;
use crate::backend::ops::{
    ClaimSlots, DedupSpace, DistinctSpace, FindRows, Moves, NO_INDEX, NO_KEY, Plane, Residents,
    Rows, RowsMut, TableMap, Word,
};
use crate::backend::{Lease, Queue};
use crate::base::{DType, RowFormat};
use crate::memory::{Allocation, Carver, Span, SpanMut, zeroed};
use crate::storage::Store;
use parking_lot::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak};

/// A slot's number, as a row.
const SLOT: RowFormat = RowFormat::new(1, DType::I32);

/// Which rows have slots. A table and the states of its optimizers share one.
struct Directory {
    residents: Residents,
    /// The bitmap of the keys that it holds for good. Without one, it learns.
    chosen: Option<Vec<Word>>,
    members: Mutex<Vec<Weak<Store>>>,
    pauses: Mutex<Pauses>,
    queue: Queue,
    _memory: Allocation,
}

/// While there is a pause, the slots are empty and locked, and the shard has every row.
struct Pauses {
    open: usize,
    /// Whether they still are.
    is_locked: bool,
    /// Whether one of them never ends.
    is_retired: bool,
}

/// One table's slots.
pub(crate) struct WriteBack {
    directory: Arc<Directory>,
    plane: Plane,
    /// Whether any slot may differ from the shard.
    dirty: AtomicBool,
    memory: Allocation,
}

/// The working memory of one step's moves.
struct Workspace {
    moves: Moves,
    sorted: DistinctSpace,
    dedup: DedupSpace,
    /// Those of the sorted rows.
    slots: SpanMut<u32>,
}

#[derive(Clone, Copy)]
enum Direction {
    ToShard,
    ToSlots,
}

/// Keeps every row in the shard until it is dropped.
pub(crate) struct Pause(Arc<Directory>);

impl Drop for Pause {
    fn drop(&mut self) {
        self.0.pauses.lock().open -= 1;
    }
}

impl Directory {
    fn members(&self) -> Vec<Arc<Store>> {
        let mut members = self.members.lock();
        members.retain(|member| member.strong_count() > 0);
        members.iter().filter_map(Weak::upgrade).collect()
    }

    /// Empties and locks the slots.
    fn lock_slots(&self) -> Result<()> {
        self.queue.fill(self.residents.slot_of, 0xff)?;
        self.queue.fill(self.residents.row_in, 0xff)?;
        self.queue.fill(self.residents.credits, 0xff)?;
        self.queue.drain()
    }

    /// Gives the `chosen` keys their slots. The shard starts at the key `first`.
    fn fill_slots(&self, chosen: &[Word], first: u64) -> Result<()> {
        let Residents {
            slot_of, row_in, ..
        } = self.residents;
        let mut rows = vec![NO_KEY; row_in.len()];
        let mut slots = zeroed::<u32>(slot_of.len())?;
        slots.fill(NO_INDEX);
        for (slot, key) in chosen::keys(chosen).enumerate() {
            rows[slot] = key - first;
            slots[(key - first) as usize] = slot as u32;
        }
        self.queue.put(&rows, row_in)?;
        for member in self.members() {
            let Some(cache) = &member.write_back else {
                continue;
            };
            let (in_shard, in_slots) = cache.resident_rows(&member);
            self.queue
                .copy_rows(in_shard.shared(), in_slots, row_in.len())?;
        }
        // Last, so that a read in another stream finds no slot before its row.
        self.queue.put(&slots, slot_of)?;
        Ok(())
    }
}

impl WriteBack {
    /// It starts paused, until [`WriteBack::resume`].
    pub(in crate::storage) fn create(queue: &Queue, cache: &Cache, store: &Store) -> Result<Self> {
        let spec = &store.spec;
        let rows = spec.shards.count(spec.rank());
        let slots = rows.min(cache.share(spec, spec.rank()) as usize);
        let choose = |hotness| chosen::hottest(&spec.shards, hotness, &[spec.rank()], slots);
        let layout = |carver: &mut Carver| Residents {
            slot_of: carver.take(rows),
            row_in: carver.take(slots),
            credits: carver.take(slots),
        };
        let memory = Allocation::new(queue.space(), Carver::measure(layout).max(1))?;
        let directory = Arc::new(Directory {
            residents: Carver::cut(memory.bytes(), layout),
            chosen: cache.hotness.as_deref().map(choose).transpose()?,
            members: Mutex::default(),
            pauses: Mutex::new(Pauses {
                open: 0,
                is_locked: true,
                is_retired: false,
            }),
            queue: *queue,
            _memory: memory,
        });
        directory.lock_slots()?;
        Self::in_directory(directory, store)
    }

    /// Slots for the same rows of a `state` that holds only zeros.
    pub(in crate::storage) fn for_state(&self, state: &Store) -> Result<Self> {
        Self::in_directory(self.directory.clone(), state)
    }

    fn in_directory(directory: Arc<Directory>, store: &Store) -> Result<Self> {
        let queue = directory.queue;
        let row_bytes = store.spec.format.bytes();
        let bytes = directory.residents.row_in.len() * row_bytes;
        let memory = Allocation::new(queue.space(), bytes.max(1))?;
        queue.fill(memory.bytes(), 0)?;
        queue.drain()?;
        Ok(Self {
            directory,
            plane: Plane {
                shard: store.own_shard()?.bytes.address(),
                slots: memory.bytes().address(),
                row_bytes: row_bytes as u64,
            },
            dirty: false.into(),
            memory,
        })
    }

    /// Has the rows of `store`, whose cache this is, move with those of the others.
    pub fn enrol(&self, store: &Arc<Store>) {
        self.directory.members.lock().push(Arc::downgrade(store));
    }

    /// The stores whose rows move together.
    pub fn members(&self) -> Vec<Arc<Store>> {
        self.directory.members()
    }

    pub fn slot_of(&self) -> Span<u32> {
        self.directory.residents.slot_of.shared()
    }

    /// The address of its first slot.
    pub fn slots(&self) -> u64 {
        self.plane.slots
    }

    pub(in crate::storage) fn note_write(&self) {
        self.dirty.store(true, Relaxed);
    }

    /// For each slot, its row in the shard and in the slot.
    fn resident_rows(&self, store: &Store) -> (RowsMut, RowsMut) {
        let format = store.spec.format;
        let rows = self.directory.residents.row_in.shared();
        let in_slots = RowsMut::per_key(self.memory.bytes(), rows, format);
        (RowsMut::by_key(self.shard(), rows, format), in_slots)
    }

    /// Where the rows of `keys` lie now. The list of them lasts as long as the lease.
    pub(in crate::storage) fn find(
        &self,
        store: &Store,
        queue: &Queue,
        keys: Span<u64>,
        hits: SpanMut<u64>,
    ) -> Result<(Lease, RowsMut)> {
        let layout = |carver: &mut Carver| carver.take(keys.len());
        let (lease, addresses) = store.scratch.borrow(queue, layout)?;
        queue.run(&FindRows {
            slot_of: self.slot_of(),
            plane: self.plane,
            keys,
            first: store.spec.first_key(),
            addresses,
            hits,
        })?;
        let rows = RowsMut::by_address(addresses.shared(), 0, store.spec.format);
        Ok((lease, rows))
    }

    /// Learns from the distinct `keys` of a step, among which the shard starts at `first`. The
    /// caller treats that as a write to all [`WriteBack::members`].
    pub fn learn(&self, store: &Store, queue: &Queue, keys: Span<u64>, first: u64) -> Result<()> {
        let residents = self.directory.residents;
        if self.directory.chosen.is_some() || residents.row_in.is_empty() {
            return Ok(());
        }
        let len = keys.len();
        let layout = |carver: &mut Carver| Workspace {
            moves: Moves {
                residents,
                slots: carver.take(len),
                entering: carver.take(len),
                leaving: carver.take(len),
            },
            sorted: DistinctSpace::carve(carver, len),
            dedup: DedupSpace::carve(carver, queue, len),
            slots: carver.take(len),
        };
        let (_scratch, work) = store.scratch.borrow(queue, layout)?;
        let moves = work.moves;
        queue.run(&ClaimSlots { moves, keys, first })?;
        self.move_rows(queue, &work, Direction::ToShard)?;
        queue.run(&moves)?;
        self.move_rows(queue, &work, Direction::ToSlots)
    }

    /// Copies every member's leaving or entering rows, which have slots now. They go in the order
    /// of their addresses, since random access to host memory waits on address translation.
    fn move_rows(&self, queue: &Queue, work: &Workspace, direction: Direction) -> Result<()> {
        let slot_of = self.slot_of();
        let listed = match direction {
            Direction::ToShard => work.moves.leaving,
            Direction::ToSlots => work.moves.entering,
        };
        let limit = slot_of.len() as u64;
        let rows = work
            .dedup
            .run(queue, listed.shared(), limit, work.sorted)?
            .keys;
        let slots = TableMap::flat(slot_of.address(), 0, SLOT.bytes());
        let from = Rows::by_key(slots, rows, SLOT);
        queue.fill(work.slots, 0xff)?;
        queue.copy_rows(from, RowsMut::dense(work.slots.bytes(), SLOT), rows.len())?;

        for member in self.members() {
            let Some(cache) = &member.write_back else {
                continue;
            };
            let format = member.spec.format;
            let in_shard = RowsMut::by_key(cache.shard(), rows, format);
            let in_slots = RowsMut::dense(cache.memory.bytes(), format).via(work.slots.shared());
            match direction {
                Direction::ToShard => queue.copy_rows(in_slots.shared(), in_shard, rows.len())?,
                Direction::ToSlots => queue.copy_rows(in_shard.shared(), in_slots, rows.len())?,
            }
        }
        Ok(())
    }

    /// The shard, by row.
    fn shard(&self) -> TableMap {
        TableMap::flat(self.plane.shard, 0, self.plane.row_bytes as usize)
    }

    /// Brings the shard of `store` up to date, and waits for that. The rows keep their slots.
    pub(in crate::storage) fn flush(&self, store: &Store) -> Result<()> {
        if !self.dirty.load(Relaxed) && !store.uses.is_captured() {
            return Ok(());
        }
        let queue = &self.directory.queue;
        store.uses.before_read(queue)?;
        let (in_shard, in_slots) = self.resident_rows(store);
        let slots = self.directory.residents.row_in.len();
        queue.copy_rows(in_slots.shared(), in_shard, slots)?;
        queue.drain()?;
        self.dirty.store(false, Relaxed);
        Ok(())
    }

    /// Moves every member's rows to its shard, for as long as the pause lasts.
    pub fn pause(&self) -> Result<Pause> {
        let directory = &self.directory;
        let mut pauses = directory.pauses.lock();
        if !pauses.is_locked {
            for member in self.members() {
                member.uses.follow_all(&directory.queue)?;
                if let Some(cache) = &member.write_back {
                    cache.flush(&member)?;
                }
            }
            directory.lock_slots()?;
            pauses.is_locked = true;
        }
        pauses.open += 1;
        Ok(Pause(directory.clone()))
    }

    /// Pauses for good.
    pub fn retire(&self) -> Result<()> {
        let _pause = self.pause()?;
        self.directory.pauses.lock().is_retired = true;
        Ok(())
    }

    pub fn is_retired(&self) -> bool {
        self.directory.pauses.lock().is_retired
    }

    /// Uses the slots again, if the last pause has ended since they were emptied.
    pub fn resume(&self, store: &Store) -> Result<()> {
        let directory = &self.directory;
        let mut pauses = directory.pauses.lock();
        if pauses.open > 0 || pauses.is_retired || !pauses.is_locked {
            return Ok(());
        }
        for member in self.members() {
            member.uses.follow_all(&directory.queue)?;
        }
        pauses.is_locked = false;
        match &directory.chosen {
            Some(chosen) => directory.fill_slots(chosen, store.spec.first_key())?,
            None => directory.queue.fill(directory.residents.credits, 0)?,
        }
        directory.queue.drain()
    }
}
