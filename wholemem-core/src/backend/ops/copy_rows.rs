//! Copies rows from anywhere to anywhere, with a cast. Every gather and scatter ends here.

use super::cast::converter;
use super::{Op, Rows, SKIP, Typed, ZEROS, host_copy, in_pieces};
use crate::backend::Queue;
use crate::backend::cuda::{GpuQueue, Grid, Module, THREADS};
use crate::memory::Span;
use crate::{DType, Result};
use std::ops::Range;

impl Queue {
    /// Copies `count` rows of `dim` elements. A row that is its own target stays as it is.
    pub fn copy_rows(&self, from: Typed, to: Typed, count: usize, dim: usize) -> Result<()> {
        if count == 0 {
            Ok(())
        } else {
            self.run(&CopyRows {
                from,
                to,
                count,
                dim,
            })
        }
    }
}

struct CopyRows {
    from: Typed,
    to: Typed,
    count: usize,
    dim: usize,
}

/// Bytes that one CPU task copies.
const TASK_BYTES: usize = 256 << 10;
/// An output of this size would only push the table's hot rows out of the cache.
const STREAM_FROM: usize = 16 << 20;
/// Addresses are found this many rows at a time, which keeps the copying loop short.
const BLOCK: usize = 256;
/// How far prefetching runs ahead of the copy.
const AHEAD_BYTES: usize = 4096;
const MAX_AHEAD: usize = 32;

impl CopyRows {
    #[inline(always)]
    fn copy_piece(&self, piece: Range<usize>, copy: impl Fn(Span<u8>, Span<u8>)) {
        let (from_bytes, to_bytes) = (
            self.dim * self.from.dtype.size(),
            self.dim * self.to.dtype.size(),
        );
        let prefetch_bytes = from_bytes.min(AHEAD_BYTES);
        let ahead = (AHEAD_BYTES / prefetch_bytes).min(MAX_AHEAD);
        let (mut sources, from, to) = ([SKIP; BLOCK + MAX_AHEAD], self.from.rows, self.to.rows);
        for first in piece.clone().step_by(BLOCK) {
            for (i, source) in (first..).zip(&mut sources[..BLOCK + ahead]) {
                *source = if i < piece.end { from.address(i) } else { SKIP };
            }
            for k in 0..BLOCK.min(piece.end - first) {
                if sources[k + ahead] > ZEROS {
                    host_copy::prefetch(sources[k + ahead], prefetch_bytes);
                }
                let (source, target) = (sources[k], to.address(first + k));
                if source == SKIP || target <= ZEROS || source == target {
                    continue;
                }
                // SAFETY: `Rows` yields the addresses of whole rows in memory that outlives the operation.
                let (row, room) = unsafe {
                    (
                        Span::from_raw(source, from_bytes),
                        Span::from_raw(target, to_bytes),
                    )
                };
                if source == ZEROS {
                    room.fill(0)
                } else {
                    copy(row, room)
                }
            }
        }
    }
}

/// The kernel's argument.
#[repr(C)]
struct Launch {
    from: Rows,
    to: Rows,
    count: u64,
    width: u32,
    reciprocal: u32,
}

impl Op for CopyRows {
    fn on_cpu(&self) {
        let row_bytes = self.dim * self.to.dtype.size();
        let plain = self.from.dtype.copies_as(self.to.dtype);
        let whole_words = self.to.lanes() * self.to.dtype.size() >= 4;
        let stream = plain
            && whole_words
            && self.to.rows.is_dense()
            && self.count * row_bytes >= STREAM_FROM;
        let convert = converter(self.from.dtype, self.to.dtype);
        in_pieces(
            self.count,
            (TASK_BYTES / row_bytes).clamp(1, 8192),
            |piece| match row_bytes {
                _ if !plain => self.copy_piece(piece, |from, to| to.write_with(from, convert)),
                4 => self.copy_piece(piece, host_copy::fixed::<4>),
                8 => self.copy_piece(piece, host_copy::fixed::<8>),
                256.. if stream => {
                    self.copy_piece(piece, host_copy::streaming_lines);
                    host_copy::finish_streaming();
                }
                _ if stream => {
                    self.copy_piece(piece, host_copy::streaming);
                    host_copy::finish_streaming();
                }
                16 => self.copy_piece(piece, host_copy::fixed::<16>),
                32 => self.copy_piece(piece, host_copy::fixed::<32>),
                64 => self.copy_piece(piece, host_copy::fixed::<64>),
                _ => self.copy_piece(piece, |from, to| to.copy_from(from)),
            },
        );
    }

    fn on_gpu(&self, queue: &GpuQueue) -> Result<()> {
        let lanes = self.from.lanes().min(self.to.lanes());
        let width = self.dim / lanes;
        let module = Module::copy_rows(self.from.dtype, self.to.dtype, lanes, self.dim);
        let tile = THREADS * module.unroll();
        let launch = Launch {
            from: self.from.rows,
            to: self.to.rows,
            count: self.count as u64,
            width: width as u32,
            reciprocal: (1u32 << 31).div_ceil(width as u32),
        };
        let blocks = (self.count * width).div_ceil(tile).min(queue.max_blocks);
        let kernel = if self.to.rows.is_dense() {
            "gather_rows"
        } else {
            "copy_rows"
        };
        queue.launch(
            module,
            kernel,
            Grid {
                blocks,
                shared_bytes: 16 * (tile / width + 2),
            },
            &launch,
        )
    }
}

impl Module {
    /// The variant of the kernel that moves rows of `dim` elements, `lanes` at a time.
    pub(crate) fn copy_rows(from: DType, to: DType, lanes: usize, dim: usize) -> Self {
        let long = dim * from.size() >= 1024;
        let cast = !from.copies_as(to);
        let (from, to, lanes) = if cast {
            (from, to, lanes)
        } else {
            (DType::U8, DType::U8, lanes * from.size())
        };
        // Narrow loads need more of them in flight, and short rows more to pay for finding them.
        let unroll = match lanes * from.size() {
            16.. if long => 2,
            8.. => 4,
            _ => 8,
        };
        Self::CopyRows {
            from,
            to,
            cast,
            lanes,
            unroll,
        }
    }

    fn unroll(self) -> usize {
        if let Self::CopyRows { unroll, .. } = self {
            unroll
        } else {
            1
        }
    }
}
