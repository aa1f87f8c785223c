//! Which rows of a shard lie in a write-back cache, and moving them in and out.
//!
//! A row that a step uses earns credit. A missing one looks at eight slots. It takes an empty one
//! at once. Otherwise it acts only one time in four, so that rare rows seldom move anything: it
//! takes a slot without credit, or else costs each of them one.

use super::{NO_INDEX, NO_KEY, Op, SKIP, for_each_index, racy};
use crate::Result;
use crate::backend::cuda::{GpuQueue, Grid, Module, kernel_struct};
use crate::base::derive;
use crate::memory::{HostSpan, HostSpanMut, Span, SpanMut};
use bytemuck::{Pod, Zeroable};
use std::sync::atomic::Ordering::Relaxed;

const WAYS: u64 = 8;
const ONE_IN: u64 = 4;
const EMPTY: u32 = 0;
const NO_CREDIT: u32 = 1;
const MAX_CREDIT: u32 = 15;
const CREDIT_PER_USE: u32 = 2;
/// A slot with this credit or more is not to be taken.
const LOCKED: u32 = 1 << 31;
/// Enough to fill the link to the host.
const SWAP_BLOCKS: usize = 512;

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

/// A row that is about to enter a slot.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(crate) struct Move {
    row: u64,
    slot: u64,
}
kernel_struct!(Move: row, slot);

/// A list of moves, and its length.
#[repr(C)]
#[derive(Clone, Copy)]
pub(crate) struct Moves {
    pub residents: Residents,
    pub list: SpanMut<Move>,
    pub count: SpanMut<u32>,
}
kernel_struct!(Moves: residents, list, count);

impl Moves {
    fn for_each(&self, work: impl Fn(Move) + Sync) {
        let list = self.list.on_host();
        let count = self.count.on_host().get(0) as usize;
        for_each_index(count, |i| work(list.get(i)));
    }
}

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
        let slot_of = self.moves.residents.slot_of.on_host();
        let credits = self.moves.residents.credits.on_host();
        let keys = self.keys.on_host();
        let mut count = 0;
        for i in 0..keys.len() {
            let row = keys.get(i).wrapping_sub(self.first);
            if row >= slot_of.len() as u64 {
                continue;
            }
            if let Some(slot) = slot_for(slot_of.shared(), row) {
                let credit = credits.get(slot as usize);
                if credit < MAX_CREDIT {
                    credits.set(slot as usize, credit + CREDIT_PER_USE);
                }
            } else if let Some(slot) = claim(credits, derive(row, i as u64)) {
                let slot = slot as u64;
                self.moves.list.on_host().set(count, Move { row, slot });
                count += 1;
            }
        }
        self.moves.count.on_host().set(0, count as u32);
    }

    fn on_gpu(&self, queue: &GpuQueue) -> Result<()> {
        queue.fill(self.moves.count.bytes(), 0)?;
        let grid = Grid::threads(self.keys.len());
        queue.launch(Module::Training, "claim_slots", grid, self)
    }
}

/// For each move, writes the slot's old row back to the shard, and reads the new one.
#[repr(C)]
pub(crate) struct SwapRows {
    pub moves: Moves,
    pub plane: Plane,
}
kernel_struct!(SwapRows: moves, plane);

impl Op for SwapRows {
    fn on_cpu(&self) {
        let row_in = self.moves.residents.row_in.on_host();
        let Plane {
            shard,
            slots,
            row_bytes,
        } = self.plane;
        // SAFETY: a plane has every row and every slot, and outlives the operation.
        let at = |array: u64, index: u64| unsafe {
            HostSpanMut::<u8>::from_raw(array + index * row_bytes, row_bytes as usize)
        };
        self.moves.for_each(|Move { row, slot }| {
            let old = row_in.get(slot as usize);
            if old != NO_KEY {
                racy::copy(at(slots, slot).shared(), at(shard, old));
            }
            racy::copy(at(shard, row).shared(), at(slots, slot));
        });
    }

    fn on_gpu(&self, queue: &GpuQueue) -> Result<()> {
        let grid = Grid::blocks(SWAP_BLOCKS.min(self.moves.list.len()));
        queue.launch(Module::Training, "swap_rows", grid, self)
    }
}

/// Notes the moves, once every plane has made them.
impl Op for Moves {
    fn on_cpu(&self) {
        let slot_of = self.residents.slot_of.on_host();
        let row_in = self.residents.row_in.on_host();
        let credits = self.residents.credits.on_host();
        self.for_each(|Move { row, slot }| {
            let old = row_in.get(slot as usize);
            if old != NO_KEY {
                slot_of.set(old as usize, NO_INDEX);
            }
            slot_of.set(row as usize, slot as u32);
            row_in.set(slot as usize, row);
            credits.set(slot as usize, NO_CREDIT);
        });
    }

    fn on_gpu(&self, queue: &GpuQueue) -> Result<()> {
        let grid = Grid::threads(self.list.len());
        queue.launch(Module::Training, "note_moves", grid, self)
    }
}
