//! Pools bags of rows in f32, as they are read.
//!
//! The order of operations depends on the bag alone, and both back ends follow it. A bag is cut
//! into pieces of [`PIECE`] positions. Each piece is pooled in order, and then the pieces are.
//!
//! A long bag would hold up the call, so its later pieces are pooled first, all in parallel. No
//! two of them begin in the same aligned window of `PIECE` positions, so each window has a slot
//! for one partial result.

use super::rows::{RowMap, VECTOR_BYTES};
use super::{Bounds, Op, Rows, RowsMut, pool_on_cpu};
use crate::Result;
use crate::backend::cuda::{
    GpuQueue, Grid, Module, PacketVariant, PoolVariant, THREADS, WARP, kernel_struct,
};
use crate::backend::{Queue, ScratchPool};
use crate::base::Pooling;
use crate::memory::{Carver, Span, SpanMut};

/// As in `pool.cu`.
pub(super) const PIECE: usize = 256;
/// The fewest threads that take a bag. Each finds one row's address at a time.
const MIN_TEAM: usize = 8;
/// Blocks that look for long bags. They fill a large GPU, and end at once if there is none.
const PIECE_BLOCKS: usize = 512;

/// One pooled row for each bag. A row that is skipped or zeros is no part of its bag, and a bag
/// without rows gives zeros.
#[derive(Clone, Copy)]
pub(crate) struct Pool {
    pub rows: Rows,
    pub bounds: Bounds,
    pub pooling: Pooling,
    /// A factor for each position. It may be absent.
    pub weights: Span<f32>,
    /// If present, what a mean divides each bag by, in place of the number of its rows.
    pub divisors: Span<u32>,
    /// Dense and plain.
    pub to: RowsMut,
}

/// The results of long bags' later pieces, by window.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub(super) struct Pieces {
    pub rows: SpanMut<f32>,
    /// The number of rows in each.
    pub counts: SpanMut<u32>,
}
kernel_struct!(Pieces: rows, counts);

impl Queue {
    pub fn pool(&self, scratch: &ScratchPool, pool: Pool) -> Result<()> {
        let dim = pool.rows.format().dim;
        assert!(pool.to.shared().is_dense() && pool.to.format().dim == dim);
        if pool.bounds.count == 0 {
            return Ok(());
        }
        if pool.bounds.longest() <= PIECE {
            return self.run(&PoolWith(pool, Pieces::default()));
        }
        let windows = pool.bounds.len.div_ceil(PIECE);
        let layout = |carver: &mut Carver| Pieces {
            rows: carver.take(windows * dim),
            counts: carver.take(windows),
        };
        let (_scratch, pieces) = scratch.borrow(self, layout)?;
        self.run(&PoolWith(pool, pieces))
    }
}

struct PoolWith(Pool, Pieces);

#[repr(C)]
pub(super) struct PoolArgs {
    rows: RowMap,
    bounds: Bounds,
    weights: Span<f32>,
    divisors: Span<u32>,
    pieces: Pieces,
    to: u64,
    /// Packets per row.
    width: u32,
    /// The teams that share a row.
    teams: u32,
    row_bytes: u32,
    takes_mean: u32,
}
kernel_struct!(
    PoolArgs: rows, bounds, weights, divisors, pieces, to, width, teams, row_bytes, takes_mean
);

impl Op for PoolWith {
    fn on_cpu(&self) {
        pool_on_cpu::run(&self.0, self.1);
    }

    fn on_gpu(&self, queue: &GpuQueue) -> Result<()> {
        let Self(pool, pieces) = *self;
        let from = pool.rows.format();
        let to = pool.to.shared();
        // A wide vector of results is stored in several parts.
        let stores_vectors = to.lanes() * to.format().dtype.size() == VECTOR_BYTES;
        let most_lanes = if stores_vectors { 8 } else { to.lanes() };
        let lanes = pool.rows.lanes().min(most_lanes);
        let width = from.dim / lanes;
        // Two bags in a warp wait less for their ids than one.
        let packets = if width > WARP / 2 { 2 } else { 1 };
        let team = width
            .div_ceil(packets)
            .next_power_of_two()
            .clamp(MIN_TEAM, WARP);
        let teams = width.div_ceil(team * packets);
        let module = Module::Pool(PoolVariant {
            from: PacketVariant::new(from, lanes),
            to: to.format().dtype,
            team,
            packets,
            takes_max: pool.pooling == Pooling::Max,
            weighted: !pool.weights.is_null(),
        });
        let args = PoolArgs {
            rows: pool.rows.map(),
            bounds: pool.bounds,
            weights: pool.weights,
            divisors: pool.divisors,
            pieces,
            to: to.dense_address(),
            width: width as u32,
            teams: teams as u32,
            row_bytes: from.bytes() as u32,
            takes_mean: (pool.pooling == Pooling::Mean).into(),
        };
        let blocks_for = |items: usize| (items * teams * team).div_ceil(THREADS);
        let piece_blocks = blocks_for(pieces.counts.len()).min(PIECE_BLOCKS);
        let grid = |blocks: usize| Grid::blocks(blocks.min(queue.max_blocks));
        queue.launch(module, "pool_pieces", grid(piece_blocks), &args)?;
        let mut bags = grid(blocks_for(pool.bounds.count));
        bags.starts_early = piece_blocks > 0 && queue.can_start_early()?;
        queue.launch(module, "pool_bags", bags, &args)
    }
}
