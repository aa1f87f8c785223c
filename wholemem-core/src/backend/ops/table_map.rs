//! Where a table's rows lie.

use crate::backend::cuda::{Field, KernelStruct, StructLayout};
use crate::base::{Place, place};
use crate::memory::{HostSpan, Span};
use std::mem::offset_of;

/// A table as kernels see it: `wholemem::Table` of `wholemem.cuh`. For a kernel, its lists must lie
/// in device memory.
///
/// A row's *key* is its position when the shards are laid end to end. It differs from the id only
/// under a round-robin partition. Sorting by key groups rows by owner, in address order.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, bytemuck::Pod, bytemuck::Zeroable)]
pub(crate) struct TableMap {
    pub rows: u64,
    pub row_bytes: u64,
    /// The address that key 0 would have, where `shards` is absent.
    pub base: u64,
    /// The length of the blocks that are dealt in turn, or 0 for explicit counts.
    pub block: u64,
    /// For each rank, the rows that lower ranks hold; then all rows.
    pub starts: Span<u64>,
    /// For each rank, the address of its shard.
    pub shards: Span<u64>,
}

/// The public header spells each span out as a pointer and a length.
impl KernelStruct for TableMap {
    const LAYOUT: StructLayout = StructLayout {
        name: "Table",
        size: size_of::<Self>(),
        fields: &[
            Field::new("rows", offset_of!(Self, rows)),
            Field::new("row_bytes", offset_of!(Self, row_bytes)),
            Field::new("base", offset_of!(Self, base)),
            Field::new("block", offset_of!(Self, block)),
            Field::new("starts", offset_of!(Self, starts)),
            Field::new("starts_len", offset_of!(Self, starts) + LEN_OFFSET),
            Field::new("shards", offset_of!(Self, shards)),
            Field::new("ranks", offset_of!(Self, shards) + LEN_OFFSET),
        ],
    };
}

const LEN_OFFSET: usize = Span::<u64>::LEN_OFFSET;

impl TableMap {
    /// One shard, at `address`, whose first row has the key `first`.
    pub fn flat(address: u64, first: u64, row_bytes: usize) -> Self {
        let row_bytes = row_bytes as u64;
        Self {
            base: address.wrapping_sub(first * row_bytes),
            row_bytes,
            ..Self::default()
        }
    }

    /// The same rows, with their keys as their ids.
    pub fn by_key(self) -> Self {
        Self { block: 0, ..self }
    }

    pub(super) fn on_host(&self) -> HostTableMap {
        HostTableMap {
            rows: self.rows,
            row_bytes: self.row_bytes,
            base: self.base,
            block: self.block,
            starts: self.starts.on_host(),
            shards: self.shards.on_host(),
        }
    }
}

/// A [`TableMap`] that the CPU can read.
#[derive(Clone, Copy)]
pub(super) struct HostTableMap {
    pub rows: u64,
    pub row_bytes: u64,
    pub base: u64,
    block: u64,
    pub starts: HostSpan<u64>,
    pub shards: HostSpan<u64>,
}

impl HostTableMap {
    #[inline]
    pub fn place_of_id(&self, id: u64) -> Place {
        self.place(id, self.block)
    }

    #[inline]
    pub fn place_of_key(&self, key: u64) -> Place {
        self.place(key, 0)
    }

    #[inline]
    pub fn address_of_id(&self, id: u64) -> u64 {
        self.address(id, self.block)
    }

    #[inline]
    pub fn address_of_key(&self, key: u64) -> u64 {
        self.address(key, 0)
    }

    #[inline]
    fn place(&self, index: u64, block: u64) -> Place {
        let ranks = self.starts.len() - 1;
        place(index, block, ranks, |rank| self.starts.get(rank))
    }

    #[inline]
    fn address(&self, index: u64, block: u64) -> u64 {
        if self.shards.is_null() {
            return self.base.wrapping_add(index * self.row_bytes);
        }
        let Place { rank, row } = self.place(index, block);
        self.shards.get(rank) + row * self.row_bytes
    }
}
