//! Ways to say where the i-th row of a batch lies.

use super::ids::HostIds;
use super::table_map::HostTableMap;
use super::{Ids, NO_INDEX, NO_KEY, SKIP, TableMap, ZEROS};
use crate::backend::cuda::kernel_struct;
use crate::base::{DType, RowFormat};
use crate::memory::{HostSpan, Span, SpanMut};
use std::iter::zip;
use std::ops::Range;

/// The format of a list of keys or other 64-bit words.
const WORD: RowFormat = RowFormat::new(1, DType::I64);
/// The most that one access of a kernel moves.
pub(super) const VECTOR_BYTES: usize = 16;

#[repr(u64)]
#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum Kind {
    #[default]
    Dense,
    ById,
    ByKey,
    ByAddress,
    PerKey,
}

/// The addresses of a sequence of rows, as kernels find them.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct RowMap {
    kind: Kind,
    table: TableMap,
    ids: Ids,
    /// The keys or the addresses.
    list: Span<u64>,
    /// If present, row `i` is the one that would otherwise be row `via[i]`.
    via: Span<u32>,
    /// If present and not `NO_INDEX`, every row is skipped.
    guard: Span<u32>,
    fault: SpanMut<u64>,
}
kernel_struct!(RowMap: kind, table, ids, list, via, guard, fault);

/// A sequence of rows to be read.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Rows {
    map: RowMap,
    format: RowFormat,
    /// Whether the rows are known to lie on a device. Only dense rows come with that knowledge.
    on_device: bool,
    /// See [`Rows::times`].
    factors: Span<f32>,
}

/// A sequence of rows to be written.
#[derive(Clone, Copy, Debug)]
pub(crate) struct RowsMut(Rows);

impl Rows {
    fn new(kind: Kind, table: TableMap, format: RowFormat) -> Self {
        Self {
            map: RowMap {
                kind,
                table,
                ..RowMap::default()
            },
            format,
            on_device: false,
            factors: Span::default(),
        }
    }

    /// Rows back to back.
    pub fn dense(bytes: Span<u8>, format: RowFormat) -> Self {
        let table = TableMap::flat(bytes.address(), 0, format.bytes());
        let mut rows = Self::new(Kind::Dense, table, format);
        rows.on_device = !bytes.is_on_host() && !bytes.is_empty();
        rows
    }

    /// Each word as a row.
    pub fn words(words: Span<u64>) -> Self {
        Self::dense(words.bytes(), WORD)
    }

    /// A table's rows. A bad id reads as zeros. On a GPU, it also leaves itself and its position
    /// plus one in `fault`.
    pub fn by_id(table: TableMap, ids: Ids, fault: SpanMut<u64>, format: RowFormat) -> Self {
        let mut rows = Self::new(Kind::ById, table, format);
        rows.map.ids = ids;
        rows.map.fault = fault;
        rows
    }

    /// A table's rows. `NO_KEY` is skipped.
    pub fn by_key(table: TableMap, keys: Span<u64>, format: RowFormat) -> Self {
        let mut rows = Self::new(Kind::ByKey, table, format);
        rows.map.list = keys;
        rows
    }

    /// Rows at listed addresses. Each is as well aligned as `like` or as the size of a row.
    pub fn by_address(addresses: Span<u64>, like: u64, format: RowFormat) -> Self {
        let table = TableMap::flat(like, 0, format.bytes());
        let mut rows = Self::new(Kind::ByAddress, table, format);
        rows.map.list = addresses;
        rows
    }

    /// The rows that `indices` select. `NO_INDEX` is skipped.
    pub fn via(mut self, indices: Span<u32>) -> Self {
        self.map.via = indices;
        self
    }

    /// For rows that will be summed by key: each counts as itself times its factor.
    pub fn times(self, factors: Span<f32>) -> Self {
        Self { factors, ..self }
    }

    pub(super) fn factors(&self) -> Span<f32> {
        self.factors
    }

    /// The same rows, where encoded ones are just bytes.
    pub(super) fn raw(mut self) -> Self {
        self.format = self.format.raw();
        self
    }

    pub fn format(&self) -> RowFormat {
        self.format
    }

    /// Where dense rows begin.
    pub(super) fn dense_address(&self) -> u64 {
        self.map.table.base
    }

    pub(super) fn map(&self) -> RowMap {
        self.map
    }

    /// Whether the rows lie back to back, in order.
    pub(super) fn is_dense(&self) -> bool {
        self.map.kind == Kind::Dense
            && self.map.via.is_null()
            && self.map.table.row_bytes == self.format.bytes() as u64
    }

    /// The most elements that one aligned access can move.
    pub(super) fn lanes(&self) -> usize {
        lanes_at(self.map.table.base | self.map.table.row_bytes, self.format)
    }

    /// Panics unless the CPU can follow the rows.
    pub(super) fn on_host(&self) -> HostRowMap {
        assert!(!self.on_device, "the host cannot touch device memory");
        let map = &self.map;
        HostRowMap {
            skips_all: !map.guard.is_null() && map.guard.on_host().get(0) != NO_INDEX,
            kind: map.kind,
            table: map.table.on_host(),
            ids: map.ids.on_host(),
            list: map.list.on_host(),
            via: map.via.on_host(),
        }
    }
}

/// The most elements that one aligned access can move, in rows that are aligned like `address`.
pub(super) fn lanes_at(address: u64, format: RowFormat) -> usize {
    if format.is_encoded() {
        // Such rows are always aligned for the codes of eight values.
        return 1 << (format.dim | 8).trailing_zeros();
    }
    let alignment = 1 << (address as usize | format.bytes() | VECTOR_BYTES).trailing_zeros();
    (alignment / format.dtype.size()).max(1)
}

/// Where a method has no comment, it is that of [`Rows`].
impl RowsMut {
    pub fn dense(bytes: SpanMut<u8>, format: RowFormat) -> Self {
        Self(Rows::dense(bytes.shared(), format))
    }

    /// Rows that begin `stride` bytes apart, such as some columns of wider rows.
    pub fn strided(bytes: SpanMut<u8>, stride: usize, format: RowFormat) -> Self {
        let mut rows = Rows::dense(bytes.shared(), format);
        rows.map.table.row_bytes = stride as u64;
        Self(rows)
    }

    pub fn words(words: SpanMut<u64>) -> Self {
        Self::dense(words.bytes(), WORD)
    }

    /// A table's rows. A bad id is skipped.
    pub fn by_id(table: TableMap, ids: Ids, format: RowFormat) -> Self {
        Self(Rows::by_id(table, ids, SpanMut::default(), format))
    }

    pub fn by_key(table: TableMap, keys: Span<u64>, format: RowFormat) -> Self {
        Self(Rows::by_key(table, keys, format))
    }

    pub fn by_address(addresses: Span<u64>, like: u64, format: RowFormat) -> Self {
        Self(Rows::by_address(addresses, like, format))
    }

    /// Rows back to back, one for each of `keys`. `NO_KEY` is skipped.
    pub fn per_key(bytes: SpanMut<u8>, keys: Span<u64>, format: RowFormat) -> Self {
        let mut rows = Rows::dense(bytes.shared(), format);
        rows.map.kind = Kind::PerKey;
        rows.map.list = keys;
        Self(rows)
    }

    pub fn via(self, indices: Span<u32>) -> Self {
        Self(self.0.via(indices))
    }

    /// No rows at all if `bad` holds a position by the time they are used.
    pub fn unless(mut self, bad: Span<u32>) -> Self {
        self.0.map.guard = bad;
        self
    }

    /// The rows from the `count`-th on, of rows that are dense or selected.
    pub fn skip(mut self, count: usize) -> Self {
        let map = &mut self.0.map;
        if map.via.is_null() {
            assert_eq!(map.kind, Kind::Dense);
            map.table.base += count as u64 * map.table.row_bytes;
        } else {
            map.via = map.via.slice(count..map.via.len());
        }
        self
    }

    pub(super) fn raw(self) -> Self {
        Self(self.0.raw())
    }

    pub fn format(&self) -> RowFormat {
        self.0.format
    }

    /// The same rows, to be read only.
    pub fn shared(self) -> Rows {
        self.0
    }
}

/// A [`RowMap`] that the CPU can follow.
#[derive(Clone, Copy)]
pub(super) struct HostRowMap {
    skips_all: bool,
    kind: Kind,
    table: HostTableMap,
    ids: HostIds,
    list: HostSpan<u64>,
    via: HostSpan<u32>,
}

impl HostRowMap {
    /// The address of a whole row that outlives the operation, or else `SKIP` or `ZEROS`.
    #[inline(always)]
    pub fn address(&self, mut i: usize) -> u64 {
        if self.skips_all {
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
                id if id < self.table.rows => self.table.address_of_id(id),
                _ => ZEROS,
            },
            Kind::ByKey => match self.list.get(i) {
                NO_KEY => SKIP,
                key => self.table.address_of_key(key),
            },
            Kind::ByAddress => self.list.get(i),
            Kind::PerKey => match self.list.get(i) {
                NO_KEY => SKIP,
                _ => self.table.base + i as u64 * self.table.row_bytes,
            },
        }
    }

    /// Writes the address of each of `rows` to the start of `out`, and `SKIP` to the rest.
    #[inline]
    pub fn list(&self, rows: Range<usize>, out: &mut [u64]) {
        let (out, rest) = out.split_at_mut(rows.len());
        rest.fill(SKIP);
        let table = &self.table;
        let is_plain = self.via.is_null() && !self.skips_all;
        if !(is_plain && self.kind == Kind::ById && table.shards.is_null()) {
            return zip(out, rows).for_each(|(out, i)| *out = self.address(i));
        }
        // The usual case has a loop without branches.
        let address = |id: i64| match (id as u64) < table.rows {
            true => table
                .base
                .wrapping_add((id as u64).wrapping_mul(table.row_bytes)),
            false => ZEROS,
        };
        match self.ids {
            HostIds::Narrow(ids) => ids.slice(rows).read(|ids| {
                zip(out, ids).for_each(|(out, &id)| *out = address(id.into()));
            }),
            HostIds::Wide(ids) => ids.slice(rows).read(|ids| {
                zip(out, ids).for_each(|(out, &id)| *out = address(id));
            }),
        }
    }
}
