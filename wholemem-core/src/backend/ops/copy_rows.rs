//! Copies rows from anywhere to anywhere, with a cast. Every gather and scatter ends here.

use super::cast::RowCast;
use super::rows::{HostRowMap, RowMap, lanes_at};
use super::{Op, Rows, RowsMut, SKIP, ZEROS, racy};
use crate::Result;
use crate::backend::Queue;
use crate::backend::cuda::{CopyVariant, GpuQueue, Grid, Module, THREADS, kernel_struct};
use crate::base::{DType, RowFormat, in_pieces};
use crate::memory::{HostSpan, HostSpanMut};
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

impl Queue {
    /// Copies `count` rows. A row that is its own target stays as it is.
    pub fn copy_rows(&self, from: Rows, to: RowsMut, count: usize) -> Result<()> {
        assert_eq!(from.format().dim, to.format().dim);
        if count == 0 {
            return Ok(());
        }
        self.run(&CopyRows { from, to, count })
    }

    /// Loads the kernels that gather rows of `format`, which travel as `wire`. Loading may wait for
    /// running kernels, so it should not happen behind one that waits for a peer.
    pub fn preload_gather(&self, format: RowFormat, wire: DType) -> Result<()> {
        let Some(gpu) = self.gpu() else {
            return Ok(());
        };
        gpu.preload(Module::Routing)?;
        let on_wire = format.cast(wire);
        for (from, to) in [(format, format), (format, on_wire), (on_wire, format)] {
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
}
kernel_struct!(CopyRowsArgs: from, to, count, width, reciprocal);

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
        if from.dtype.copies_as(to.dtype) {
            let streams = self.streams();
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
        let variant = CopyVariant::new(self.from.format(), to.format().dtype, lanes);
        let width = to.format().dim / lanes;
        let args = CopyRowsArgs {
            from: self.from.map(),
            to: to.map(),
            count: self.count as u64,
            width: width as u32,
            reciprocal: (1u32 << 31).div_ceil(width as u32),
        };
        let tile_vectors = THREADS * variant.unroll;
        // A tile may begin and end inside a row. Each of its rows has a source and a target.
        let tile_rows = tile_vectors / width + 2;
        let grid = Grid {
            blocks: (self.count * width)
                .div_ceil(tile_vectors)
                .min(queue.max_blocks),
            batches: 1,
            shared_bytes: tile_rows * 2 * size_of::<u64>(),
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
                from: DType::U8,
                to: DType::U8,
                cast: false,
                lanes: vector_bytes,
                unroll,
            };
        }
        Self {
            from: from.dtype,
            to,
            cast: true,
            lanes,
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

    /// Calls `copy` with the source and target of each row, and prefetches the sources.
    #[inline(always)]
    fn for_each_row(self, rows: Range<usize>, mut copy: impl FnMut(HostSpan<u8>, HostSpanMut<u8>)) {
        let prefetch_bytes = self.from_bytes.min(AHEAD_BYTES);
        let ahead = (AHEAD_BYTES / prefetch_bytes).min(MAX_AHEAD_ROWS);
        let mut sources = [SKIP; BLOCK + MAX_AHEAD_ROWS];
        for first in rows.clone().step_by(BLOCK) {
            for (i, source) in (first..).zip(&mut sources[..BLOCK + ahead]) {
                *source = if i < rows.end {
                    self.from.address(i)
                } else {
                    SKIP
                };
            }
            for k in 0..BLOCK.min(rows.end - first) {
                if sources[k + ahead] > ZEROS {
                    racy::prefetch(sources[k + ahead], prefetch_bytes);
                }
                let source = sources[k];
                let target = self.to.address(first + k);
                if source == SKIP || target <= ZEROS || source == target {
                    continue;
                }
                // SAFETY: a whole row of a `RowsMut`, which outlives the operation.
                let target = unsafe { HostSpanMut::from_raw(target, self.to_bytes) };
                if source == ZEROS {
                    racy::fill(target, 0);
                } else {
                    // SAFETY: a whole row, which outlives the operation.
                    copy(
                        unsafe { HostSpan::from_raw(source, self.from_bytes) },
                        target,
                    );
                }
            }
        }
    }
}
