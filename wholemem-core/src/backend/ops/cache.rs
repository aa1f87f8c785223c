//! Looking rows up in a hot-row cache, and making room for them.
//!
//! A cache has one part per rank that shares it: an entry for each slot, then the slots' rows.
//!
//! - A *fixed* cache has a bitmap of the chosen keys. A key's rank in it is its slot, whose entry says
//!   whether the row has been filled since the last write.
//! - A *learning* cache has sets of eight ways. An entry holds key + 1, the stamp of the batch that last
//!   used it, and a credit that hits raise. A new row replaces only one without credit, and credits fall
//!   only when a set has no such row left. A scan earns no credit, so it churns one way and leaves the
//!   rest. A row stamped by the current batch is being read, and is never replaced.
//!
//! A write empties a cache without touching it, by raising its `floor`. An entry counts only if it lies
//! above that: a fixed cache's entry is floor + 1, and a learning cache adds the floor to its keys.

use super::{NO_KEY, Op, Rows, SKIP, TableMap, Typed, Word, for_each_index, mix};
use crate::backend::Queue;
use crate::backend::cuda::{GpuQueue, Grid, Module};
use crate::memory::Span;
use crate::{DType, Result};
use std::sync::atomic::{AtomicU64, Ordering::*};

pub(crate) const WAYS: u64 = 8;
const MAX_CREDIT: u64 = 7;

#[repr(u64)]
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum Policy {
    #[default]
    None,
    Fixed,
    Learning,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct CacheIndex {
    pub policy: Policy,
    pub chosen: Span<Word>,
    /// The address of each part.
    pub parts: Span<u64>,
    /// For each owner, the part that learns its rows: that of its relay.
    pub part_of: Span<u64>,
    pub slots: u64,
    pub rows_offset: u64,
    pub row_bytes: u64,
    /// 16 bits that name the batch.
    pub stamp: u64,
    pub floor: u64,
}

/// A part's address, and a slot in it.
type Slot = (u64, u64);

impl CacheIndex {
    fn entry(&self, (part, index): Slot) -> &AtomicU64 {
        // SAFETY: a part starts with one entry per slot, and outlives the index.
        unsafe { AtomicU64::from_ptr((part + 8 * index) as *mut u64) }
    }

    fn row(&self, (part, index): Slot) -> u64 {
        part + self.rows_offset + index * self.row_bytes
    }

    fn fixed_slot(&self, key: u64) -> Option<Slot> {
        let (word, bit) = (self.chosen.get((key >> 5) as usize), key as u32 & 31);
        let (rank, count) = (word.rank(bit) as usize, self.parts.len());
        (word.bits >> bit & 1 == 1).then(|| (self.parts.get(rank % count), (rank / count) as u64))
    }

    fn ways(&self, key: u64, owner: usize) -> [Slot; WAYS as usize] {
        let part = self.parts.get(self.part_of.get(owner) as usize);
        let set = ((mix(key) as u128 * (self.slots / WAYS) as u128) >> 64) as u64;
        std::array::from_fn(|way| (part, set * WAYS + way as u64))
    }

    fn tag(&self, key: u64) -> u64 {
        self.floor + key + 1
    }

    fn stamped(&self, key: u64, credit: u64) -> u64 {
        self.tag(key) << 20 | self.stamp << 4 | credit
    }

    fn age(&self, entry: u64) -> u64 {
        self.stamp.wrapping_sub(entry >> 4) & 0xffff
    }

    pub(super) fn find(&self, key: u64, owner: usize) -> Option<u64> {
        if self.policy == Policy::Fixed {
            return self
                .fixed_slot(key)
                .filter(|&slot| self.entry(slot).load(Acquire) > self.floor)
                .map(|s| self.row(s));
        }
        let mut ways = self
            .ways(key, owner)
            .into_iter()
            .map(|slot| (slot, self.entry(slot).load(Relaxed)));
        let (slot, seen) = ways.find(|(_, seen)| seen >> 20 == self.tag(key))?;
        if self.age(seen) != 0 {
            self.entry(slot).store(
                self.stamped(key, ((seen & 15) + 2).min(MAX_CREDIT)),
                Relaxed,
            );
        }
        Some(self.row(slot))
    }

    fn claim(&self, key: u64, owner: usize) -> Option<u64> {
        let swap = |slot, old, new| {
            self.entry(slot)
                .compare_exchange(old, new, Relaxed, Relaxed)
                .is_ok()
        };
        for _attempt in 0..WAYS {
            let ways = self
                .ways(key, owner)
                .map(|slot| (slot, self.entry(slot).load(Relaxed)));
            if ways.iter().any(|(_, seen)| seen >> 20 == self.tag(key)) {
                return None;
            }
            let empty = |seen: u64| seen >> 20 <= self.floor;
            let idle = |seen: u64| if empty(seen) { 0x10000 } else { self.age(seen) };
            let without_credit = ways
                .into_iter()
                .filter(|&(_, seen)| empty(seen) || seen & 15 == 0);
            match without_credit.max_by_key(|&(_, seen)| idle(seen)) {
                Some((_, seen)) if idle(seen) == 0 => return None,
                Some((slot, seen)) if swap(slot, seen, self.stamped(key, 0)) => {
                    return Some(self.row(slot));
                }
                Some(_) => {}
                None => ways
                    .into_iter()
                    .filter(|w| self.age(w.1) != 0)
                    .for_each(|(s, e)| _ = swap(s, e, e - 1)),
            }
        }
        None
    }

    /// Offers the cache the rows of the distinct `keys`, unless they are skipped. `addresses` is room for one per key.
    pub fn admit(
        &self,
        queue: &Queue,
        table: TableMap,
        keys: Span<u64>,
        rows: Typed,
        dtype: DType,
        addresses: Span<u64>,
    ) -> Result<()> {
        if self.policy == Policy::None {
            return Ok(());
        }
        let (addresses, row_bytes) = (addresses.first(keys.len()), self.row_bytes as usize);
        let admit = Admit {
            cache: *self,
            table,
            rows: rows.rows,
            keys,
            addresses,
            filled: 0,
        };
        queue.run(&admit)?;
        let slots = Rows::by_address(addresses, 0, row_bytes).of(dtype);
        queue.copy_rows(rows, slots, keys.len(), row_bytes / dtype.size())?;
        // Peers may look into a fixed cache at any time, so a slot is marked only once its row is whole.
        if self.policy == Policy::Fixed {
            queue.run(&Admit { filled: 1, ..admit })
        } else {
            Ok(())
        }
    }
}

#[repr(C)]
struct Admit {
    cache: CacheIndex,
    table: TableMap,
    rows: Rows,
    keys: Span<u64>,
    addresses: Span<u64>,
    filled: u64,
}

impl Op for Admit {
    fn on_cpu(&self) {
        for_each_index(self.keys.len(), |i| {
            let address = match self.keys.get(i) {
                NO_KEY => None,
                _ if self.rows.address(i) == SKIP => None,
                key if self.cache.policy == Policy::Learning => {
                    self.cache.claim(key, self.table.place(key, 0).0)
                }
                key => self.cache.fixed_slot(key).map(|slot| {
                    if self.filled != 0 {
                        self.cache.entry(slot).store(self.cache.floor + 1, Release);
                    }
                    self.cache.row(slot)
                }),
            };
            self.addresses.set(i, address.unwrap_or(SKIP));
        });
    }

    fn on_gpu(&self, queue: &GpuQueue) -> Result<()> {
        queue.launch(
            Module::Routing,
            "admit",
            Grid::threads(self.keys.len()),
            self,
        )
    }
}
