//! Looking rows up in a hot-row cache, and finding slots for them.
//!
//! A cache has one part per rank that shares it: an entry for each slot, then the slots' rows.
//!
//! - A *fixed* cache has a bitmap of the chosen keys. A key's rank in it is its slot, whose entry
//!   says whether the row has been filled since the last write.
//! - A *learning* cache has sets of eight ways. An entry holds key + 1, the stamp of the batch that
//!   last used it, and a credit that hits raise. A new row replaces only one without credit, and
//!   credits fall only when a set has no such row left. A scan earns no credit, so it churns one
//!   way and leaves the rest. A row stamped by the current batch is being read, and is never
//!   replaced.
//!
//! A write empties a cache without touching it, by raising its `floor`. An entry counts only if it
//! lies above that: a fixed cache's entry is floor + 1, and a learning cache adds the floor to its
//! keys.

use super::rows::RowMap;
use super::{NO_KEY, Op, Rows, RowsMut, SKIP, TableMap, Word, for_each_index};
use crate::Result;
use crate::backend::Queue;
use crate::backend::cuda::{GpuQueue, Grid, Module, kernel_struct};
use crate::base::{RowFormat, mix};
use crate::memory::{HostSpan, Span, SpanMut};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

pub(crate) const WAYS: u64 = 8;
const MAX_CREDIT: u64 = 7;
const CREDIT_PER_HIT: u64 = 2;

// From the top, a learning cache's entry has 44 bits of tag, 16 of stamp and 4 of credit.
const TAG_SHIFT: u32 = 20;
const STAMP_SHIFT: u32 = 4;
const STAMP_MASK: u64 = 0xffff;
const CREDIT_MASK: u64 = 0xf;
/// An empty way counts as older than any other.
const EMPTY_AGE: u64 = STAMP_MASK + 1;

#[repr(u64)]
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum Policy {
    #[default]
    None,
    Fixed,
    Learning,
    /// A learning cache whose hits earn no credit, so that each set keeps its latest rows.
    Warming,
    /// A learning cache that takes no new rows.
    Settled,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct CacheIndex {
    pub policy: Policy,
    /// The bitmap of a fixed cache.
    pub chosen: Span<Word>,
    /// The address of each part.
    pub parts: Span<u64>,
    /// For each owner, the part that learns its rows: that of its relay.
    pub part_of: Span<u64>,
    /// The slots of one part.
    pub slots: u64,
    /// Where the rows begin in a part.
    pub rows_offset: u64,
    pub row_bytes: u64,
    /// 16 bits that name the batch.
    pub stamp: u64,
    pub floor: u64,
}
kernel_struct!(
    CacheIndex: policy, chosen, parts, part_of, slots, rows_offset, row_bytes, stamp, floor
);

impl CacheIndex {
    /// Offers the cache the `rows` of the distinct `keys`, except for skipped ones. It keeps them
    /// in the format `stored`. `addresses` is working memory, with one word per key.
    pub fn admit(
        &self,
        queue: &Queue,
        table: TableMap,
        keys: Span<u64>,
        rows: Rows,
        stored: RowFormat,
        addresses: SpanMut<u64>,
    ) -> Result<()> {
        if matches!(self.policy, Policy::None | Policy::Settled) {
            return Ok(());
        }
        assert_eq!(stored.bytes() as u64, self.row_bytes);
        let addresses = addresses.first(keys.len());
        let admit = Admit {
            cache: *self,
            table,
            rows,
            keys,
            addresses,
            filled: false,
        };
        queue.run(&admit)?;
        let slots = RowsMut::by_address(addresses.shared(), 0, stored);
        queue.copy_rows(rows, slots, keys.len())?;
        // Peers may look into a fixed cache at any time, so a slot is marked only once it is whole.
        if self.policy == Policy::Fixed {
            queue.run(&Admit {
                filled: true,
                ..admit
            })?;
        }
        Ok(())
    }

    pub(super) fn on_host(&self) -> HostCache {
        HostCache {
            index: *self,
            chosen: self.chosen.on_host(),
            parts: self.parts.on_host(),
            part_of: self.part_of.on_host(),
        }
    }
}

#[derive(Clone, Copy)]
struct Slot {
    /// The address of its part.
    part: u64,
    index: u64,
}

/// A slot of a learning cache, and what its entry was seen to hold.
#[derive(Clone, Copy)]
struct Way {
    slot: Slot,
    seen: u64,
}

/// A [`CacheIndex`] that the CPU can follow.
pub(super) struct HostCache {
    index: CacheIndex,
    chosen: HostSpan<Word>,
    parts: HostSpan<u64>,
    part_of: HostSpan<u64>,
}

impl HostCache {
    fn entry(&self, slot: Slot) -> &AtomicU64 {
        let entries = slot.part as *mut u64;
        // SAFETY: a part starts with one entry per slot, and outlives the index.
        unsafe { AtomicU64::from_ptr(entries.add(slot.index as usize)) }
    }

    /// The address of the slot's row.
    fn row(&self, slot: Slot) -> u64 {
        slot.part + self.index.rows_offset + slot.index * self.index.row_bytes
    }

    /// The address of the row of `key`, if the cache holds it.
    pub fn find(&self, key: u64, owner: usize) -> Option<u64> {
        match self.index.policy {
            Policy::None => None,
            Policy::Fixed => self.find_fixed(key),
            _ => self.find_learned(key, owner),
        }
    }

    fn fixed_slot(&self, key: u64) -> Option<Slot> {
        let word = self.chosen.get((key / 32) as usize);
        let bit = (key % 32) as u32;
        if word.bits & (1 << bit) == 0 {
            return None;
        }
        // The chosen keys are dealt to the parts in turn.
        let rank = word.rank(bit) as usize;
        let parts = self.parts.len();
        Some(Slot {
            part: self.parts.get(rank % parts),
            index: (rank / parts) as u64,
        })
    }

    fn find_fixed(&self, key: u64) -> Option<u64> {
        let slot = self.fixed_slot(key)?;
        let is_filled = self.entry(slot).load(Acquire) > self.index.floor;
        is_filled.then(|| self.row(slot))
    }

    /// The address for the row of `key`, if it is chosen. With `filled`, it also marks the slot.
    fn admit_fixed(&self, key: u64, filled: bool) -> Option<u64> {
        let slot = self.fixed_slot(key)?;
        if filled {
            self.entry(slot).store(self.index.floor + 1, Release);
        }
        Some(self.row(slot))
    }

    /// The slots of a learning cache in which `key` may lie.
    fn set_of(&self, key: u64, owner: usize) -> [Slot; WAYS as usize] {
        let part = self.parts.get(self.part_of.get(owner) as usize);
        let sets = self.index.slots / WAYS;
        let set = ((mix(key) as u128 * sets as u128) >> 64) as u64;
        std::array::from_fn(|way| Slot {
            part,
            index: set * WAYS + way as u64,
        })
    }

    fn look_at(&self, slot: Slot) -> Way {
        Way {
            slot,
            seen: self.entry(slot).load(Relaxed),
        }
    }

    fn tag(&self, key: u64) -> u64 {
        self.index.floor + key + 1
    }

    fn holds(&self, way: Way, key: u64) -> bool {
        way.seen >> TAG_SHIFT == self.tag(key)
    }

    fn is_empty(&self, way: Way) -> bool {
        way.seen >> TAG_SHIFT <= self.index.floor
    }

    /// The number of batches since the way was last used.
    fn age(&self, way: Way) -> u64 {
        self.index.stamp.wrapping_sub(way.seen >> STAMP_SHIFT) & STAMP_MASK
    }

    /// The entry of a row that the current batch uses.
    fn new_entry(&self, key: u64, credit: u64) -> u64 {
        self.tag(key) << TAG_SHIFT | self.index.stamp << STAMP_SHIFT | credit
    }

    /// Sets the way's entry, unless it has changed since it was seen. Says whether it did.
    fn replace(&self, way: Way, entry: u64) -> bool {
        self.entry(way.slot)
            .compare_exchange(way.seen, entry, Relaxed, Relaxed)
            .is_ok()
    }

    fn find_learned(&self, key: u64, owner: usize) -> Option<u64> {
        for slot in self.set_of(key, owner) {
            let way = self.look_at(slot);
            if !self.holds(way, key) {
                continue;
            }
            // A batch earns a row credit once, however often it reads it.
            if self.index.policy != Policy::Settled && self.age(way) != 0 {
                let earned = CREDIT_PER_HIT * u64::from(self.index.policy == Policy::Learning);
                let credit = ((way.seen & CREDIT_MASK) + earned).min(MAX_CREDIT);
                self.entry(slot).store(self.new_entry(key, credit), Relaxed);
            }
            return Some(self.row(slot));
        }
        None
    }

    /// Takes a way for `key`, and gives the address of its row. It gives none if the cache holds
    /// the key already, or has no way to spare.
    fn claim(&self, key: u64, owner: usize) -> Option<u64> {
        let idle_for = |way: Way| {
            if self.is_empty(way) {
                EMPTY_AGE
            } else {
                self.age(way)
            }
        };
        for _attempt in 0..WAYS {
            let ways = self.set_of(key, owner).map(|slot| self.look_at(slot));
            if ways.iter().any(|&way| self.holds(way, key)) {
                return None;
            }
            let oldest_without_credit = ways
                .into_iter()
                .filter(|&way| self.is_empty(way) || way.seen & CREDIT_MASK == 0)
                .max_by_key(|&way| idle_for(way));
            let Some(victim) = oldest_without_credit else {
                self.lower_credits(&ways);
                continue;
            };
            if idle_for(victim) == 0 {
                return None;
            }
            if self.replace(victim, self.new_entry(key, 0)) {
                return Some(self.row(victim.slot));
            }
        }
        None
    }

    /// Takes one credit from each of `ways` that the current batch has not used. All have some.
    fn lower_credits(&self, ways: &[Way]) {
        for &way in ways {
            if self.age(way) != 0 {
                self.replace(way, way.seen - 1);
            }
        }
    }
}

/// Finds the address at which the cache will keep each row, or `SKIP`.
struct Admit {
    cache: CacheIndex,
    table: TableMap,
    rows: Rows,
    keys: Span<u64>,
    addresses: SpanMut<u64>,
    /// Whether the rows have been copied, so that a fixed cache's slots are to be marked.
    filled: bool,
}

/// An [`Admit`] as the kernel receives it.
#[repr(C)]
pub(super) struct AdmitArgs {
    cache: CacheIndex,
    table: TableMap,
    rows: RowMap,
    keys: Span<u64>,
    addresses: SpanMut<u64>,
    filled: u64,
}
kernel_struct!(AdmitArgs: cache, table, rows, keys, addresses, filled);

impl Op for Admit {
    fn on_cpu(&self) {
        let cache = self.cache.on_host();
        let table = self.table.on_host();
        let rows = self.rows.on_host();
        let keys = self.keys.on_host();
        let addresses = self.addresses.on_host();
        for_each_index(keys.len(), |i| {
            let key = keys.get(i);
            let address = if key == NO_KEY || rows.address(i) == SKIP {
                None
            } else if self.cache.policy != Policy::Fixed {
                cache.claim(key, table.place_of_key(key).rank)
            } else {
                cache.admit_fixed(key, self.filled)
            };
            addresses.set(i, address.unwrap_or(SKIP));
        });
    }

    fn on_gpu(&self, queue: &GpuQueue) -> Result<()> {
        let args = AdmitArgs {
            cache: self.cache,
            table: self.table,
            rows: self.rows.map(),
            keys: self.keys,
            addresses: self.addresses,
            filled: self.filled.into(),
        };
        let grid = Grid::threads(self.keys.len());
        queue.launch(Module::Routing, "admit", grid, &args)
    }
}
