//! Copies rows from anywhere to anywhere, and casts, decodes or encodes them. Every gather and
//! scatter ends here.

use super::cast::{RowCast, converter};
use super::encode::Encode;
use super::rows::{HostRowMap, RowMap, VECTOR_BYTES, lanes_at};
use super::values::RowValues;
use super::vectors::Gatherer;
use super::{Op, Rows, RowsMut, SKIP, ZEROS, racy};
use crate::Result;
use crate::backend::Queue;
use crate::backend::cuda::{
    CopyVariant, GpuQueue, Grid, Module, PacketVariant, THREADS, kernel_struct,
};
use crate::base::{DType, RowFormat, in_pieces};
use crate::memory::{HostSpan, HostSpanMut};
use bytemuck::{cast_slice, cast_slice_mut};
use std::iter::zip;
use std::ops::Range;

/// Bytes that one CPU task copies.
const TASK_BYTES: usize = 256 << 10;
const MAX_TASK_ROWS: usize = 8192;
/// An output of this size would only push the table's hot rows out of the cache.
const STREAM_FROM: usize = 16 << 20;
/// Addresses are found this many rows at a time, which keeps the copying loop short.
const BLOCK: usize = 256;
/// How far prefetching runs ahead of the copy.
const AHEAD_BYTES: usize = 4096;
const MAX_AHEAD_ROWS: usize = 32;
/// The vectors that a thread has in flight, where few blocks must fill the link to the host.
const BACKGROUND_UNROLL: usize = 16;

impl Queue {
    /// Copies `count` rows. A row that is its own target stays as it is.
    pub fn copy_rows(&self, from: Rows, to: RowsMut, count: usize) -> Result<()> {
        assert_eq!(from.format().dim, to.format().dim);
        if count == 0 {
            return Ok(());
        }
        if from.format().copies_as(to.format()) {
            let (from, to) = (from.raw(), to.raw());
            return self.run(&CopyRows { from, to, count });
        }
        if to.format().is_encoded() {
            return self.run(&Encode { from, to, count });
        }
        self.run(&CopyRows { from, to, count })
    }

    /// Loads the kernels that gather rows of `format`, which travel as `wire`. Loading may wait for
    /// running kernels, so it should not happen behind one that waits for a peer.
    pub fn preload_gather(&self, format: RowFormat, wire: RowFormat) -> Result<()> {
        let Some(gpu) = self.gpu() else {
            return Ok(());
        };
        gpu.preload(Module::Routing)?;
        let gathered = format.cast(format.dtype);
        for (from, to) in [
            (format.raw(), wire.raw()),
            (format, gathered),
            (wire, gathered),
        ] {
            let lanes = lanes_at(0, from).min(lanes_at(0, to));
            gpu.preload(Module::CopyRows(CopyVariant::new(from, to.dtype, lanes)))?;
        }
        Ok(())
    }
}

struct CopyRows {
    from: Rows,
    to: RowsMut,
    count: usize,
}

#[repr(C)]
pub(super) struct CopyRowsArgs {
    from: RowMap,
    to: RowMap,
    count: u64,
    /// Vectors per row.
    width: u32,
    /// ceil(2^31 / width), with which the kernel divides.
    reciprocal: u32,
    from_bytes: u32,
}
kernel_struct!(CopyRowsArgs: from, to, count, width, reciprocal, from_bytes);

impl Op for CopyRows {
    fn on_cpu(&self) {
        let from = self.from.format();
        let to = self.to.format();
        let task = HostCopy {
            from: self.from.on_host(),
            to: self.to.shared().on_host(),
            from_bytes: from.bytes(),
            to_bytes: to.bytes(),
        };
        let grain = (TASK_BYTES / to.bytes()).clamp(1, MAX_TASK_ROWS);
        if from.is_encoded() {
            in_pieces(self.count, grain, |rows| task.decode(rows, from, to.dtype));
        } else if from.copies_as(to) {
            let streams = self.streams();
            let gatherer = Gatherer::new(to.bytes(), streams);
            if let Some(gatherer) = gatherer.filter(|_| self.to.shared().is_dense()) {
                return in_pieces(self.count, grain, |rows| task.gather(rows, &gatherer));
            }
            in_pieces(self.count, grain, |rows| task.copy_plain(rows, streams));
        } else {
            in_pieces(self.count, grain, |rows| {
                let cast = RowCast::new(from.dtype, to.dtype);
                match (self.from.is_dense(), self.to.shared().is_dense()) {
                    (true, true) => task.cast_as_one_row(rows, cast),
                    (false, true) => task.cast_gathered(rows, cast),
                    (_, false) => task.cast_each(rows, cast),
                }
            });
        }
    }

    fn on_gpu(&self, queue: &GpuQueue) -> Result<()> {
        let to = self.to.shared();
        let lanes = self.from.lanes().min(to.lanes());
        let mut variant = CopyVariant::new(self.from.format(), to.format().dtype, lanes);
        let width = to.format().dim / lanes;
        if queue.in_background && lanes * to.format().dtype.size() == VECTOR_BYTES && width >= 16 {
            variant.unroll = BACKGROUND_UNROLL;
        }
        let args = CopyRowsArgs {
            from: self.from.map(),
            to: to.map(),
            count: self.count as u64,
            width: width as u32,
            reciprocal: (1u32 << 31).div_ceil(width as u32),
            from_bytes: self.from.format().bytes() as u32,
        };
        let tile_vectors = THREADS * variant.unroll;
        // A tile may begin and end inside a row. Each of its rows has a source and a target.
        let tile_rows = tile_vectors / width + 2;
        let grid = Grid {
            blocks: (self.count * width)
                .div_ceil(tile_vectors)
                .min(queue.max_blocks),
            shared_bytes: tile_rows * 2 * size_of::<u64>(),
            ..Grid::blocks(0)
        };
        let kernel = if to.is_dense() {
            "gather_rows"
        } else {
            "copy_rows"
        };
        queue.launch(Module::CopyRows(variant), kernel, grid, &args)
    }
}

impl CopyRows {
    /// Whether the CPU should write the target past its cache.
    fn streams(&self) -> bool {
        let to = self.to.shared();
        let whole_words = to.lanes() * to.format().dtype.size() >= 4;
        whole_words && to.is_dense() && self.count * to.format().bytes() >= STREAM_FROM
    }
}

impl CopyVariant {
    /// The variant that moves rows of the format `from`, `lanes` elements at a time.
    pub fn new(from: RowFormat, to: DType, lanes: usize) -> Self {
        if from.is_encoded() {
            return Self {
                from: PacketVariant::new(from, lanes),
                to,
                cast: true,
                unroll: 4,
            };
        }
        let vector_bytes = lanes * from.dtype.size();
        // Narrow loads need more of them in flight, and short rows more to pay for finding them.
        let unroll = match vector_bytes {
            16.. if from.bytes() >= 1024 => 2,
            8.. => 4,
            _ => 8,
        };
        if from.dtype.copies_as(to) {
            // All types share the variants that move bytes.
            return Self {
                from: PacketVariant::new(from.cast(DType::U8), vector_bytes),
                to: DType::U8,
                cast: false,
                unroll,
            };
        }
        Self {
            from: PacketVariant::new(from, lanes),
            to,
            cast: true,
            unroll,
        }
    }
}

/// A [`CopyRows`] that the CPU can follow.
#[derive(Clone, Copy)]
struct HostCopy {
    from: HostRowMap,
    to: HostRowMap,
    from_bytes: usize,
    to_bytes: usize,
}

impl HostCopy {
    /// Each arm compiles to a loop of its own.
    fn copy_plain(&self, rows: Range<usize>, streams: bool) {
        match self.to_bytes {
            4 => self.for_each_row(rows, racy::fixed::<4>),
            8 => self.for_each_row(rows, racy::fixed::<8>),
            256.. if streams => {
                self.for_each_row(rows, racy::streaming_lines);
                racy::finish_streaming();
            }
            _ if streams => {
                self.for_each_row(rows, racy::streaming);
                racy::finish_streaming();
            }
            16 => self.for_each_row(rows, racy::fixed::<16>),
            32 => self.for_each_row(rows, racy::fixed::<32>),
            64 => self.for_each_row(rows, racy::fixed::<64>),
            _ => self.for_each_row(rows, racy::copy),
        }
    }

    /// For a dense target.
    fn gather(&self, rows: Range<usize>, gatherer: &Gatherer) {
        self.for_each_block(rows, |block, sources, later| {
            let address = self.to.address(block.start);
            if address == SKIP {
                return;
            }
            // SAFETY: whole rows of a dense `RowsMut`, which outlives the operation.
            let target = unsafe { HostSpanMut::from_raw(address, block.len() * self.to_bytes) };
            // SAFETY: the addresses come from a `Rows` of the same size.
            unsafe { gatherer.gather(sources, later, target) };
        });
    }

    /// Decoded rows go to the caller's output, to working memory or to a table that nobody uses.
    fn decode(&self, rows: Range<usize>, from: RowFormat, to: DType) {
        let mut reader = RowValues::new(from);
        let narrow = converter(DType::F32, to);
        self.for_each_row(rows, |row, target| {
            target.write(|target| match to {
                DType::F32 => reader.read_into(row, cast_slice_mut(target)),
                _ => narrow(cast_slice(reader.of(row)), target),
            });
        });
    }

    fn cast_each(&self, rows: Range<usize>, mut cast: RowCast) {
        self.for_each_row(rows, |from, to| cast.run(from, to));
    }

    /// Gathered rows go to the caller's output or to working memory, never to a table in use.
    fn cast_gathered(&self, rows: Range<usize>, mut cast: RowCast) {
        self.for_each_row(rows, |from, to| to.write(|to| cast.run_into(from, to)));
    }

    fn cast_as_one_row(&self, rows: Range<usize>, mut cast: RowCast) {
        let as_one_row = Self {
            from_bytes: rows.len() * self.from_bytes,
            to_bytes: rows.len() * self.to_bytes,
            ..*self
        };
        as_one_row.for_each_row(rows.start..rows.start + 1, |from, to| cast.run(from, to));
    }

    /// Calls `work` with each block of rows, their sources, and for each a source to prefetch.
    #[inline(always)]
    fn for_each_block(
        &self,
        rows: Range<usize>,
        mut work: impl FnMut(Range<usize>, &[u64], &[u64]),
    ) {
        let ahead = (AHEAD_BYTES / self.from_bytes).clamp(1, MAX_AHEAD_ROWS);
        let mut sources = [SKIP; BLOCK + MAX_AHEAD_ROWS];
        for first in rows.clone().step_by(BLOCK) {
            self.from
                .list(first..rows.end.min(first + BLOCK + ahead), &mut sources);
            let block = first..rows.end.min(first + BLOCK);
            let len = block.len();
            work(block, &sources[..len], &sources[ahead..][..len]);
        }
    }

    /// Calls `copy` with the source and target of each row, and prefetches the sources.
    #[inline(always)]
    fn for_each_row(self, rows: Range<usize>, mut copy: impl FnMut(HostSpan<u8>, HostSpanMut<u8>)) {
        let prefetch_bytes = self.from_bytes.min(AHEAD_BYTES);
        self.for_each_block(rows, |block, sources, later| {
            for (i, (&source, &later)) in block.zip(zip(sources, later)) {
                if later > ZEROS {
                    racy::prefetch(later, prefetch_bytes);
                }
                let target = self.to.address(i);
                if source == SKIP || target <= ZEROS || source == target {
                    continue;
                }
                // SAFETY: a whole row of a `RowsMut`, which outlives the operation.
                let target = unsafe { HostSpanMut::from_raw(target, self.to_bytes) };
                if source == ZEROS {
                    racy::fill(target, 0);
                } else {
                    // SAFETY: a whole row, which outlives the operation.
                    let source = unsafe { HostSpan::from_raw(source, self.from_bytes) };
                    copy(source, target);
                }
            }
        });
    }
}
