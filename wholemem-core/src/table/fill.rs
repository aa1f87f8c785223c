//! Filling each rank's shard from a source of rows, window by window.

use super::{Table, TableName, rewrite};
use crate::Result;
use crate::backend::{HostBuffer, Misfit, Output, WINDOW_BYTES};
use crate::base::{DType, RowFormat, in_pieces, mix, windows};
use crate::group::{Collective, Operation};
use crate::storage::Spec;
use serde::Serialize;
use std::ops::Range;

/// The most rows in a window. Narrow rows cost more in lists about them than in bytes.
const WINDOW_ROWS: usize = 1 << 20;

/// What gives the rows of a rank's shard.
pub(crate) trait RowSource {
    /// Does one step of what must come before the shard's row `first` is read. False when none is
    /// left.
    fn prepare(&mut self, _first: usize) -> Result<bool> {
        Ok(false)
    }

    /// Writes `rows` of the shard into the host memory `out`.
    fn read(&mut self, rows: Range<usize>, out: Output) -> Result<()>;
}

impl<F: FnMut(Range<usize>, Output) -> Result<()>> RowSource for F {
    fn read(&mut self, rows: Range<usize>, out: Output) -> Result<()> {
        self(rows, out)
    }
}

/// Fills this rank's shard from `source`, whose rows are of `dtype`. Collective.
pub(crate) fn fill_rows<S: RowSource>(
    call: &Collective,
    table: &Table,
    dtype: DType,
    mut source: S,
) -> Result<()> {
    let dim = table.dim();
    let queue = table.group.queue();
    let mut buffer = HostBuffer::default();
    rewrite(call, table, |store| {
        let shard = store.own_shard()?;
        let fill = |source: &mut S, rows: Range<usize>| {
            let to = shard.rows(rows.clone(), dim);
            if store.on_host() && RowFormat::new(dim, dtype).copies_as(to.format(dim)) {
                source.read(rows, to)?;
            } else {
                let on_host = buffer.take(to.len(), dtype)?;
                source.read(rows, on_host)?;
                queue.transfer(on_host.shared(), to, dim)?;
            }
            Ok(to.bytes.len() as u64)
        };
        let steps = steps_over(table, &mut source, dtype, fill);
        call.run_steps("filling", shard.bytes.len() as u64, steps)
    })
}

/// Reads this rank's rows from `source` and keeps none, to learn whether that fails. Collective.
pub(crate) fn check_rows<S: RowSource>(
    call: &Collective,
    table: &Table,
    dtype: DType,
    mut source: S,
) -> Result<()> {
    let mut buffer = HostBuffer::default();
    let check = |source: &mut S, rows: Range<usize>| {
        let out = buffer.take(rows.len() * table.dim(), dtype)?;
        source.read(rows, out)?;
        Ok(out.bytes.len() as u64)
    };
    let total = table.local_rows() * table.spec().format.cast(dtype).bytes();
    let steps = steps_over(table, &mut source, dtype, check);
    call.run_steps("checking", total as u64, steps)
}

/// Steps that prepare `source` for each window of this rank's rows, and then run `work` on it.
fn steps_over<S: RowSource>(
    table: &Table,
    source: &mut S,
    dtype: DType,
    mut work: impl FnMut(&mut S, Range<usize>) -> Result<u64>,
) -> impl Iterator<Item = Result<u64>> {
    let row_bytes = table.spec().format.cast(dtype).bytes();
    let window_rows = (WINDOW_BYTES / row_bytes).min(WINDOW_ROWS);
    let mut windows = windows(table.local_rows(), window_rows).peekable();
    std::iter::from_fn(move || match source.prepare(windows.peek()?.start) {
        Ok(true) => Some(Ok(0)),
        Ok(false) => Some(work(source, windows.next()?)),
        Err(error) => Some(Err(error)),
    })
}

/// A normal distribution, whose draws depend on the seed and an element's place alone.
#[derive(Clone, Copy, Serialize)]
pub(crate) struct Normal {
    pub seed: u64,
    pub mean: f32,
    pub deviation: f32,
}

impl Normal {
    /// Fills `table`. Collective.
    pub fn fill(self, call: &Collective, table: &Table) -> Result<()> {
        let draw = |rows: Range<usize>, out: Output| {
            let spec = table.spec();
            self.draw_rows(spec, rows, out);
            let queue = table.group.queue();
            match Misfit::first_unencodable(&queue, out.shared(), spec.format, |_| true)? {
                Some(misfit) => Err(misfit.error("a drawn row")),
                None => Ok(()),
            }
        };
        fill_rows(call, table, DType::F32, draw)
    }

    fn draw_rows(&self, spec: &Spec, rows: Range<usize>, out: Output) {
        let dim = spec.format.dim;
        let seed = mix(self.seed);
        in_pieces(rows.len(), (1 << 14) / dim, |piece| {
            for row in piece {
                let first = spec.own_id(rows.start + row) * dim as u64;
                let values = out.bytes.cast::<f32>().rows(row..row + 1, dim);
                values.on_host().write(|values| {
                    for (element, value) in (first..).zip(values) {
                        *value = self.draw(seed, element);
                    }
                });
            }
        });
    }

    /// By the Box-Muller transform.
    fn draw(&self, mixed_seed: u64, element: u64) -> f32 {
        if self.deviation == 0.0 {
            return self.mean;
        }
        let bits = mix(mixed_seed.wrapping_add(element.wrapping_mul(0x9e37_79b9_7f4a_7c15)));
        let uniform = |bits: u64| (bits as f32 + 0.5) / (1 << 24) as f32;
        let radius = (-2.0 * uniform(bits >> 40).min(1.0).ln()).sqrt();
        let angle = std::f32::consts::TAU * uniform(bits & 0xff_ffff);
        self.mean + self.deviation * (radius * angle.cos())
    }
}

#[derive(Serialize)]
struct Draw<'a> {
    table: &'a TableName,
    normal: Normal,
}

impl std::fmt::Display for Draw<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Normal {
            seed,
            mean,
            deviation,
        } = self.normal;
        write!(
            f,
            "draw with seed {seed}, mean {mean} and deviation {deviation} the rows of {}",
            self.table
        )
    }
}

impl Operation for Draw<'_> {}

impl Table {
    /// Fills the table from a normal distribution. Each element depends on `seed` and its place in
    /// the table alone, whatever the ranks and partition. Collective.
    pub fn fill_normal(&self, seed: u64, mean: f32, deviation: f32) -> Result<()> {
        let normal = Normal {
            seed,
            mean,
            deviation,
        };
        let operation = Draw {
            table: self.name(),
            normal,
        };
        self.group
            .collective(&operation, |_| Ok(()), |call, ()| normal.fill(call, self))
    }
}
