//! Rows that follow from their ids, so that any rank can verify any row.

use anyhow::Result;
use rayon::prelude::*;
use wholemem_core::{Element, Table, bf16, f16};

pub fn mix(x: u64) -> u64 {
    let x = (x ^ 0x5555).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (x ^ x >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9)
}

/// An element type that holds the numbers below 128.
pub trait Value: Element + PartialEq {
    fn of(small: u8) -> Self;
}

macro_rules! values {
    ($($t:ty: $x:ident => $value:expr),+) => {$(
        impl Value for $t {
            fn of($x: u8) -> Self { $value }
        }
    )+};
}
values!(f16: x => x.into(), bf16: x => x.into(), f32: x => x.into(), f64: x => x.into(), i8: x => x as i8, u8: x => x,
    i16: x => x.into(), i32: x => x.into(), i64: x => x.into(), bool: x => x % 2 == 1);

/// An element of the row `id` after `version` writes.
pub fn element<T: Value>(id: i64, column: usize, version: usize) -> T {
    T::of(((mix(id as u64) >> (57 - 7 * (column % 8))) as usize + column + version) as u8 % 128)
}

pub fn rows<T: Value>(ids: &[i64], dim: usize, version: usize) -> Vec<T> {
    let mut rows = vec![T::of(0); ids.len() * dim];
    rows.par_chunks_mut(dim).zip(ids).for_each(|(row, &id)| {
        row.iter_mut()
            .enumerate()
            .for_each(|(column, x)| *x = element(id, column, version))
    });
    rows
}

/// Whether `rows` are those of `ids`, by `matches` for each element, its id and its column.
pub fn verify<T: Value>(
    rows: &[T],
    ids: &[i64],
    dim: usize,
    matches: impl Fn(T, i64, usize) -> bool + Sync,
) -> bool {
    rows.len() == ids.len() * dim
        && rows.par_chunks(dim).zip(ids).all(|(row, &id)| {
            row.iter()
                .enumerate()
                .all(|(column, &x)| matches(x, id, column))
        })
}

/// Gives each row its first version.
pub fn fill(table: &Table, progress: &indicatif::ProgressBar) -> Result<()> {
    let (edit, mut ids, window) = (
        table.edit()?,
        table.local_ids().flatten().map(|id| id as i64),
        (4usize << 20).div_ceil(table.dim()),
    );
    for first in progress.wrap_iter((0..table.local_rows()).step_by(window)) {
        let ids: Vec<i64> = ids.by_ref().take(window).collect();
        match table.dtype() {
            wholemem_core::DType::Bool => {
                edit.write_local(first, &rows::<bool>(&ids, table.dim(), 0))?
            }
            _ => edit.write_local(first, &rows::<u8>(&ids, table.dim(), 0))?,
        }
    }
    Ok(edit.finish()?)
}
