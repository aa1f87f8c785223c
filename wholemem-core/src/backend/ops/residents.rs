//! Which rows of a shard lie in a write-back cache, and which are to move in and out.
//!
//! A row that a step uses earns credit. A missing one looks at eight slots. It takes an empty one
//! at once. Otherwise it acts only one time in 32, since a move costs more than a miss: it
//! takes a slot without credit, or else costs each of them one.

use super::{NO_INDEX, NO_KEY, Op, SKIP};
use crate::Result;
use crate::backend::cuda::{GpuQueue, Grid, Module, kernel_struct};
use crate::base::derive;
use crate::memory::{HostSpan, HostSpanMut, Span, SpanMut};
use std::sync::atomic::Ordering::Relaxed;

const WAYS: u64 = 8;
const ONE_IN: u64 = 32;
const EMPTY: u32 = 0;
const NO_CREDIT: u32 = 1;
const MAX_CREDIT: u32 = 15;
const CREDIT_PER_USE: u32 = 2;
/// A slot with this credit or more is not to be taken.
const LOCKED: u32 = 1 << 31;

#[repr(C)]
#[derive(Clone, Copy)]
pub(crate) struct Residents {
    /// For each row of the shard, its slot or `NO_INDEX`.
    pub slot_of: SpanMut<u32>,
    /// For each slot, its row or `NO_KEY`.
    pub row_in: SpanMut<u64>,
    /// Zeros empty the slots, and bytes of 0xff lock them.
    pub credits: SpanMut<u32>,
}
kernel_struct!(Residents: slot_of, row_in, credits);

/// The same rows of one array, in the shard and in the slots.
#[repr(C)]
#[derive(Clone, Copy)]
pub(crate) struct Plane {
    pub shard: u64,
    pub slots: u64,
    pub row_bytes: u64,
}
kernel_struct!(Plane: shard, slots, row_bytes);

fn slot_for(slot_of: HostSpan<u32>, row: u64) -> Option<u32> {
    Some(slot_of.get(row as usize)).filter(|&slot| slot != NO_INDEX)
}

/// Finds where the row of each key lies. `NO_KEY` is skipped.
#[repr(C)]
pub(crate) struct FindRows {
    pub slot_of: Span<u32>,
    pub plane: Plane,
    pub keys: Span<u64>,
    /// The key of the shard's first row.
    pub first: u64,
    pub addresses: SpanMut<u64>,
    /// If present, raised by the number of rows in slots.
    pub hits: SpanMut<u64>,
}
kernel_struct!(FindRows: slot_of, plane, keys, first, addresses, hits);

impl Op for FindRows {
    fn on_cpu(&self) {
        let slot_of = self.slot_of.on_host();
        let keys = self.keys.on_host();
        let addresses = self.addresses.on_host();
        let mut hits = 0;
        for i in 0..keys.len() {
            let row = keys.get(i).wrapping_sub(self.first);
            let address = if row >= slot_of.len() as u64 {
                SKIP
            } else if let Some(slot) = slot_for(slot_of, row) {
                hits += 1;
                self.plane.slots + u64::from(slot) * self.plane.row_bytes
            } else {
                self.plane.shard + row * self.plane.row_bytes
            };
            addresses.set(i, address);
        }
        if !self.hits.is_null() {
            self.hits.on_host().atomic(0).fetch_add(hits, Relaxed);
        }
    }

    fn on_gpu(&self, queue: &GpuQueue) -> Result<()> {
        let grid = Grid::threads(self.keys.len());
        queue.launch(Module::Training, "find_rows", grid, self)
    }
}

/// For each key of a step: the slot that its row is about to enter, that row, and the one that
/// leaves. Most are `NO_INDEX` and `NO_KEY`.
#[repr(C)]
#[derive(Clone, Copy)]
pub(crate) struct Moves {
    pub residents: Residents,
    pub slots: SpanMut<u32>,
    pub entering: SpanMut<u64>,
    pub leaving: SpanMut<u64>,
}
kernel_struct!(Moves: residents, slots, entering, leaving);

/// Gives credit to the resident rows among the distinct `keys`, and lists moves for some others.
/// It ignores the keys of other shards.
#[repr(C)]
pub(crate) struct ClaimSlots {
    pub moves: Moves,
    pub keys: Span<u64>,
    /// The key of the shard's first row.
    pub first: u64,
}
kernel_struct!(ClaimSlots: moves, keys, first);

/// Locks a slot for a missing row, if it is to get one.
fn claim(credits: HostSpanMut<u32>, random: u64) -> Option<usize> {
    let slots = credits.len() as u64;
    let first = ((random as u128 * slots as u128) >> 64) as u64;
    let ways = (0..WAYS.min(slots)).map(|way| ((first + way) % slots) as usize);
    let poorest = ways.clone().min_by_key(|&slot| credits.get(slot))?;
    let least = credits.get(poorest);
    if least != EMPTY && !random.is_multiple_of(ONE_IN) {
        return None;
    }
    if least <= NO_CREDIT {
        credits.set(poorest, LOCKED);
        return Some(poorest);
    }
    for slot in ways.filter(|&slot| credits.get(slot) < LOCKED) {
        credits.set(slot, credits.get(slot) - 1);
    }
    None
}

impl Op for ClaimSlots {
    fn on_cpu(&self) {
        let Moves { residents, .. } = self.moves;
        let slot_of = residents.slot_of.shared().on_host();
        let row_in = residents.row_in.on_host();
        let credits = residents.credits.on_host();
        let keys = self.keys.on_host();
        let slots = self.moves.slots.on_host();
        let entering = self.moves.entering.on_host();
        let leaving = self.moves.leaving.on_host();
        slots.fill(0xff);
        entering.fill(0xff);
        leaving.fill(0xff);
        for i in 0..keys.len() {
            let row = keys.get(i).wrapping_sub(self.first);
            if row >= slot_of.len() as u64 {
                continue;
            }
            if let Some(slot) = slot_for(slot_of, row) {
                let credit = credits.get(slot as usize);
                if credit < MAX_CREDIT {
                    credits.set(slot as usize, credit + CREDIT_PER_USE);
                }
            } else if let Some(slot) = claim(credits, derive(row, i as u64)) {
                slots.set(i, slot as u32);
                entering.set(i, row);
                leaving.set(i, row_in.get(slot));
            }
        }
    }

    fn on_gpu(&self, queue: &GpuQueue) -> Result<()> {
        let grid = Grid::threads(self.keys.len());
        queue.launch(Module::Training, "claim_slots", grid, self)
    }
}

/// Gives each entering row its slot.
impl Op for Moves {
    fn on_cpu(&self) {
        let slot_of = self.residents.slot_of.on_host();
        let row_in = self.residents.row_in.on_host();
        let credits = self.residents.credits.on_host();
        let slots = self.slots.on_host();
        let entering = self.entering.on_host();
        let leaving = self.leaving.on_host();
        for i in (0..slots.len()).filter(|&i| slots.get(i) != NO_INDEX) {
            if leaving.get(i) != NO_KEY {
                slot_of.set(leaving.get(i) as usize, NO_INDEX);
            }
            let slot = slots.get(i);
            slot_of.set(entering.get(i) as usize, slot);
            row_in.set(slot as usize, entering.get(i));
            credits.set(slot as usize, NO_CREDIT);
        }
    }

    fn on_gpu(&self, queue: &GpuQueue) -> Result<()> {
        let grid = Grid::threads(self.slots.len());
        queue.launch(Module::Training, "note_moves", grid, self)
    }
}
