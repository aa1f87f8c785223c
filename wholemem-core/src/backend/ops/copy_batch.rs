//! Copies many byte ranges at once.

use super::{Op, in_pieces};
use crate::Result;
use crate::backend::Queue;
use crate::backend::cuda::{GpuQueue, Grid, Module};
use crate::memory::Span;

/// Bytes per warp, as in the kernel.
const TILE: usize = 2048;

/// One range of a batch.
#[repr(C)]
#[derive(Clone, Copy, Debug, bytemuck::Pod, bytemuck::Zeroable)]
pub(crate) struct Piece {
    pub from: u64,
    pub to: u64,
    pub len: usize,
    first_tile: usize,
}

impl Piece {
    /// A copy of all of `from` to the start of `to`.
    pub fn new<T: bytemuck::Pod>(from: Span<T>, to: Span<T>) -> Self {
        Self {
            from: from.address(),
            to: to.first(from.len()).address(),
            len: from.bytes().len(),
            first_tile: 0,
        }
    }
}

impl Queue {
    /// Copies `pieces`, which do not overlap. `table` has room for them in the back end's memory.
    pub fn copy_batch(&self, mut pieces: Vec<Piece>, table: Span<Piece>) -> Result<()> {
        pieces.retain(|piece| piece.len > 0);
        let mut tiles = 0;
        for piece in &mut pieces {
            piece.first_tile = tiles;
            tiles += piece.len.div_ceil(TILE);
        }
        match self.gpu() {
            _ if pieces.is_empty() => Ok(()),
            Some(gpu) if gpu.driver_copies(&pieces)? => Ok(()),
            _ => self.run(&CopyPieces {
                pieces: self.put(&pieces, table)?,
                tiles,
            }),
        }
    }
}

#[repr(C)]
struct CopyPieces {
    pieces: Span<Piece>,
    tiles: usize,
}

impl Op for CopyPieces {
    fn on_cpu(&self) {
        in_pieces(self.tiles, 512, |tiles| {
            let first = self
                .pieces
                .partition_point(|piece| piece.first_tile <= tiles.start)
                - 1;
            let pieces = (first..self.pieces.len()).map(|i| self.pieces.get(i));
            for piece in pieces.take_while(|piece| piece.first_tile < tiles.end) {
                let offset =
                    |tile: usize| (tile.saturating_sub(piece.first_tile) * TILE).min(piece.len);
                let part = offset(tiles.start)..offset(tiles.end);
                // SAFETY: the piece was made from two spans of this length.
                let [from, to] =
                    [piece.from, piece.to].map(|at| unsafe { Span::<u8>::from_raw(at, piece.len) });
                to.slice(part.clone()).copy_from(from.slice(part));
            }
        });
    }

    fn on_gpu(&self, queue: &GpuQueue) -> Result<()> {
        queue.launch(
            Module::Routing,
            "copy_pieces",
            Grid::threads(32 * self.tiles),
            self,
        )
    }
}
