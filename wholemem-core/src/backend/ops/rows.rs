//! Ways to say where the i-th row of a batch lies.

use super::{NO_INDEX, NO_KEY, SKIP, ZEROS, in_pieces};
use crate::DType;
use crate::base::partition::place;
use crate::memory::Span;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// A table as kernels see it: `wholemem::Table` of `wholemem.cuh`.
///
/// A row's *key* is its position when the shards are laid end to end. It differs from the id only
/// under a round-robin partition. Sorting by key groups rows by owner, in address order.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, bytemuck::Pod, bytemuck::Zeroable)]
pub(crate) struct TableMap {
    pub rows: u64,
    pub row_bytes: u64,
    /// The address that key 0 would have, where `shards` is empty.
    pub base: u64,
    pub block: u64,
    pub starts: Span<u64>,
    pub shards: Span<u64>,
}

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

    /// The owner and local row of an id; with `block` 0, of a key.
    #[inline]
    pub(super) fn place(&self, index: u64, block: u64) -> (usize, u64) {
        place(index, block, self.starts.len() - 1, |rank| {
            self.starts.get(rank)
        })
    }

    #[inline]
    fn address(&self, index: u64, block: u64) -> u64 {
        if self.shards.is_null() {
            return self.base.wrapping_add(index * self.row_bytes);
        }
        let (owner, local) = self.place(index, block);
        self.shards.get(owner) + local * self.row_bytes
    }
}

/// The caller's ids.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Ids {
    /// With `wide`, this counts i64 values all the same.
    narrow: Span<i32>,
    wide: u64,
    padding: u64,
}

impl Ids {
    pub fn new(bytes: Span<u8>, dtype: DType, padding: bool) -> Self {
        let narrow = bytes.cast::<i32>().first(bytes.len() / dtype.size());
        Self {
            narrow,
            wide: (dtype == DType::I64) as u64,
            padding: padding as u64,
        }
    }

    pub fn len(&self) -> usize {
        self.narrow.len()
    }

    #[inline]
    pub fn get(&self, i: usize) -> i64 {
        if self.wide == 0 {
            self.narrow.get(i).into()
        } else {
            self.wide().get(i)
        }
    }

    #[inline]
    fn wide(&self) -> Span<i64> {
        // SAFETY: only called with `wide`, where `new` took the length from a span of that many i64.
        unsafe { Span::from_raw(self.narrow.address(), self.len()) }
    }

    /// The position of the first id that a table of `rows` refuses. The ids lie on the host.
    pub fn first_bad(&self, rows: u64) -> Option<usize> {
        let bad = |id: i64| id as u64 >= rows && self.forbids(id);
        let first = AtomicUsize::new(usize::MAX);
        in_pieces(self.len(), 1 << 17, |mut piece| {
            // Without an early exit, the common case compiles to vector instructions.
            let any = match self.wide {
                0 => self
                    .narrow
                    .slice(piece.clone())
                    .read(|ids| ids.iter().fold(false, |any, &id| any | bad(id.into()))),
                _ => self
                    .wide()
                    .slice(piece.clone())
                    .read(|ids| ids.iter().fold(false, |any, &id| any | bad(id))),
            };
            if let Some(position) = any.then(|| piece.find(|&i| bad(self.get(i)))).flatten() {
                first.fetch_min(position, Relaxed);
            }
        });
        Some(first.into_inner()).filter(|&position| position != usize::MAX)
    }

    /// Whether `id`, which is outside the table, is an error.
    #[inline]
    pub fn forbids(&self, id: i64) -> bool {
        id >= 0 || self.padding == 0
    }
}

#[repr(u64)]
#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum Kind {
    #[default]
    Dense,
    ById,
    ByKey,
    ByAddress,
}

/// A sequence of rows.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Rows {
    kind: Kind,
    table: TableMap,
    ids: Ids,
    pub(super) list: Span<u64>,
    via: Span<u32>,
    guard: Span<u32>,
    fault: Span<u64>,
}

impl Rows {
    /// Rows back to back.
    pub fn dense(bytes: Span<u8>, row_bytes: usize) -> Self {
        Self {
            table: TableMap::flat(bytes.address(), 0, row_bytes),
            ..Self::default()
        }
    }

    /// A table's rows. A bad id reads as zeros; on a GPU it leaves itself and its position + 1 in `fault`.
    pub fn by_id(table: TableMap, ids: Ids, fault: Span<u64>) -> Self {
        Self {
            kind: Kind::ById,
            table,
            ids,
            fault,
            ..Self::default()
        }
    }

    pub fn by_key(table: TableMap, keys: Span<u64>) -> Self {
        Self {
            kind: Kind::ByKey,
            table,
            list: keys,
            ..Self::default()
        }
    }

    /// Listed addresses, none of them less aligned than both `like` and `row_bytes`.
    pub fn by_address(addresses: Span<u64>, like: u64, row_bytes: usize) -> Self {
        Self {
            kind: Kind::ByAddress,
            table: TableMap::flat(like, 0, row_bytes),
            list: addresses,
            ..Self::default()
        }
    }

    /// The rows that `indices` select.
    pub fn via(self, indices: Span<u32>) -> Self {
        Self {
            via: indices,
            ..self
        }
    }

    /// No rows at all if `bad` holds a position by the time they are used.
    pub fn unless(self, bad: Span<u32>) -> Self {
        Self { guard: bad, ..self }
    }

    pub fn of(self, dtype: DType) -> Typed {
        Typed { rows: self, dtype }
    }

    /// The rows from the `count`-th on, of rows that are dense or selected.
    pub fn skip(mut self, count: usize) -> Self {
        if self.via.is_null() {
            assert_eq!(self.kind, Kind::Dense);
            self.table.base += count as u64 * self.table.row_bytes;
        } else {
            self.via = self.via.slice(count..self.via.len());
        }
        self
    }

    pub(super) fn is_dense(&self) -> bool {
        self.kind == Kind::Dense && self.via.is_null()
    }

    #[inline(always)]
    pub(super) fn address(&self, mut i: usize) -> u64 {
        if !self.guard.is_null() && self.guard.get(0) != NO_INDEX {
            return SKIP;
        }
        if !self.via.is_null() {
            match self.via.get(i) {
                NO_INDEX => return SKIP,
                index => i = index as usize,
            }
        }
        match self.kind {
            Kind::Dense => self.table.base + i as u64 * self.table.row_bytes,
            Kind::ById => match self.ids.get(i) as u64 {
                id if id < self.table.rows => self.table.address(id, self.table.block),
                _ => ZEROS,
            },
            Kind::ByKey => match self.list.get(i) {
                NO_KEY => SKIP,
                key => self.table.address(key, 0),
            },
            Kind::ByAddress => self.list.get(i),
        }
    }
}

/// Rows, and the type of their elements.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Typed {
    pub rows: Rows,
    pub dtype: DType,
}

impl Typed {
    pub fn via(self, indices: Span<u32>) -> Self {
        self.rows.via(indices).of(self.dtype)
    }

    /// The most elements, up to 16 bytes, that one aligned access can move.
    pub(super) fn lanes(&self) -> usize {
        let bytes = 1 << (self.rows.table.base | self.rows.table.row_bytes | 16).trailing_zeros();
        (bytes / self.dtype.size()).max(1)
    }
}
