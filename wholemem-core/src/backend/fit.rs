//! Finds the values that a cast would change, such as a NaN on its way to an integer table.

use super::ops::{convert_slice, first_unencodable};
use super::{Array, HostBuffer, Queue, WINDOW_BYTES};
use crate::base::{DType, RowFormat, in_pieces, windows};
use crate::{Error, Result};
use bytemuck::{Pod, cast_slice_mut};
use std::iter::zip;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use wholemem_comm::error;

/// Values that are looked at together. They stay in the processor's cache.
const CHUNK: usize = 2048;

/// How much a cast may change a value. None may leave the range of its new type.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Fit {
    /// Floats are rounded, and lose their fraction in an integer type.
    Truncated,
    /// Floats are rounded, and only whole numbers become integers.
    Whole,
    /// As `Whole`, and no integer changes.
    Exact,
}

/// A value that does not fit.
pub(crate) struct Misfit {
    /// Its position among the values.
    pub index: usize,
    /// What is wrong, as it reads after "holds".
    problem: String,
}

impl Misfit {
    /// `place` is where the user finds the value, such as "row 7".
    pub fn error(&self, place: impl std::fmt::Display) -> Error {
        error!(InvalidInput, "{place} holds {}", self.problem)
    }

    /// The first of the rows `values` that `counts`, and that the encoding of `to` cannot hold.
    /// They may lie on the GPU of `queue`, which this then waits for.
    pub fn first_unencodable(
        queue: &Queue,
        values: Array,
        to: RowFormat,
        counts: impl Fn(usize) -> bool + Sync,
    ) -> Result<Option<Self>> {
        let dim = to.dim;
        let count = values.len() / dim;
        if !to.is_encoded()
            || values
                .queue(queue)
                .finds_encodable(values.dense(dim), count, to)?
        {
            return Ok(None);
        }
        search_on_host(queue, values, dim, |first_row, rows| {
            Self::unencodable(rows, to, |row| counts(first_row + row))
        })
    }

    /// As [`Misfit::first_unencodable`], for values on the host.
    fn unencodable(
        values: Array,
        to: RowFormat,
        counts: impl Fn(usize) -> bool + Sync,
    ) -> Option<Self> {
        let RowFormat { dim, encoding, .. } = to;
        let row = first_unencodable(values.dense(dim), values.len() / dim, encoding, counts)?;
        let bytes = values.rows(row..row + 1, dim).bytes.on_host();
        let widened = bytes.read(|bytes| converted::<f32>(bytes, values.dtype, DType::F32));
        let column = widened.iter().position(|value| !value.is_finite());
        let index = row * dim + column.unwrap_or(0);
        let problem = match column {
            Some(_) => format!(
                "{}, which {encoding} cannot encode",
                value_at(values, index)
            ),
            None => format!("values that are too large or too far apart for {encoding} to encode"),
        };
        Some(Self { index, problem })
    }
}

/// Has `search` look at the rows of `values` as plain ones on the host, window by window. It also
/// gets the number of a window's first row.
fn search_on_host(
    queue: &Queue,
    values: Array,
    dim: usize,
    search: impl Fn(usize, Array) -> Option<Misfit>,
) -> Result<Option<Misfit>> {
    let mut format = values.format(dim);
    if format.is_encoded() {
        format = format.cast(DType::F32);
    } else if values.gpu.is_none() {
        return Ok(search(0, values));
    }
    let mut buffer = HostBuffer::default();
    for window in windows(values.len() / dim, WINDOW_BYTES / format.bytes()) {
        let on_host = buffer.take_rows(window.len(), format)?;
        queue.transfer(values.rows(window.clone(), dim), on_host, dim)?;
        if let Some(misfit) = search(window.start, on_host.shared()) {
            let index = window.start * dim + misfit.index;
            return Ok(Some(Misfit { index, ..misfit }));
        }
    }
    Ok(None)
}

impl Fit {
    /// Whether any value of the type `from` can fail to fit `to`.
    pub fn can_fail(self, from: DType, to: DType) -> bool {
        use DType::*;
        match (from, to) {
            _ if from == to || from == Bool => false,
            (_, Bool) => from.is_float() || self == Self::Exact,
            _ if from.is_float() => !to.is_float() || to.size() <= from.size(),
            (I32 | I64, F16) | (I16 | I32 | I64, F8E4M3) => true,
            _ if to.is_float() => self == Self::Exact,
            _ => to == U8 || to.size() <= from.size(),
        }
    }

    /// The first of the host's `values` that does not fit `to`.
    pub fn first_misfit(self, values: Array, to: DType) -> Option<Misfit> {
        if !self.can_fail(values.dtype, to) {
            return None;
        }
        let first = AtomicUsize::new(usize::MAX);
        in_pieces(values.len(), 64 * CHUNK, |piece| {
            for chunk in windows(piece.len(), CHUNK) {
                let start = piece.start + chunk.start;
                let bytes = values.rows(start..start + chunk.len(), 1).bytes.on_host();
                if let Some(offset) = bytes.read(|bytes| self.search(bytes, values.dtype, to)) {
                    first.fetch_min(start + offset, Relaxed);
                    return;
                }
            }
        });
        let index = first.into_inner();
        if index == usize::MAX {
            return None;
        }
        let problem = format!("{}, which does not fit {to}", value_at(values, index));
        Some(Misfit { index, problem })
    }

    /// Whether any row of the format `from` can fail to fit `to`.
    pub fn rows_can_fail(self, from: RowFormat, to: RowFormat) -> bool {
        self.can_fail(from.dtype, to.dtype) || (to.is_encoded() && to.encoding != from.encoding)
    }

    /// As [`Fit::first_misfit`], for rows that must also fit the encoding of `to`.
    pub fn first_misfit_of_rows(self, values: Array, to: RowFormat) -> Option<Misfit> {
        let misfit = self.first_misfit(values, to.dtype);
        if misfit.is_some() || !to.is_encoded() {
            return misfit;
        }
        Misfit::unencodable(values, to, |_| true)
    }

    /// As [`Fit::first_misfit_of_rows`], for rows that may be encoded or on `queue`'s GPU.
    pub fn first_misfit_in(
        self,
        queue: &Queue,
        values: Array,
        to: RowFormat,
    ) -> Result<Option<Misfit>> {
        let from = values.format(to.dim);
        if self.can_fail(from.dtype, to.dtype) {
            let search = |_, rows: Array| self.first_misfit(rows, to.dtype);
            if let Some(misfit) = search_on_host(queue, values, to.dim, search)? {
                return Ok(Some(misfit));
            }
        }
        if from.encoding == to.encoding {
            return Ok(None);
        }
        Misfit::first_unencodable(queue, values, to, |_| true)
    }

    /// The position of the first value in `bytes` that does not fit.
    fn search(self, bytes: &[u8], from: DType, to: DType) -> Option<usize> {
        if to == DType::Bool && self != Self::Exact {
            let values = converted::<f64>(bytes, from, DType::F64);
            return values.iter().position(|value| value.is_nan());
        }
        if to.is_float() && (from.is_float() || self != Self::Exact) {
            // An infinity stays one, in the types that have it.
            let greatest = if to == DType::F8E4M3 {
                f64::INFINITY
            } else {
                f64::MAX
            };
            let overflowing = overflow_from(to)..=greatest;
            let values = converted::<f64>(bytes, from, DType::F64);
            return values
                .iter()
                .position(|value| overflowing.contains(&value.abs()));
        }
        self.search_by_casting(bytes, from, to)
    }

    /// Casts the values, and compares each with what it has become.
    fn search_by_casting(self, bytes: &[u8], from: DType, to: DType) -> Option<usize> {
        let len = bytes.len() / from.size();
        let mut buffer = vec![0u64; len];
        let cast = &mut cast_slice_mut(&mut buffer)[..len * to.size()];
        convert_slice(bytes, from, cast, to);
        if from.is_float() {
            let before = converted::<f64>(bytes, from, DType::F64);
            let after = converted::<f64>(cast, to, DType::F64);
            zip(before, after).position(|(before, after)| !self.allows(before, after))
        } else {
            let before = converted::<i64>(bytes, from, DType::I64);
            let after = converted::<i64>(cast, to, DType::I64);
            zip(before, after).position(|(before, after)| before != after)
        }
    }

    /// Whether the float `before` may become the whole number `after`.
    fn allows(self, before: f64, after: f64) -> bool {
        // The cast saturates at 2^63 - 1, which reads back as 2^63.
        if before >= i64::MAX as f64 {
            return false;
        }
        match self {
            Self::Truncated => before.trunc() == after,
            Self::Whole | Self::Exact => before == after,
        }
    }
}

/// One of the host's `values`, as an error message shows it.
fn value_at(values: Array, index: usize) -> String {
    let bytes = values.rows(index..index + 1, 1).bytes.on_host();
    bytes.read(|bytes| value_text(bytes, values.dtype))
}

fn value_text(bytes: &[u8], dtype: DType) -> String {
    if dtype == DType::F64 {
        format!("{:?}", converted::<f64>(bytes, dtype, DType::F64)[0])
    } else if dtype.is_float() {
        format!("{:?}", converted::<f32>(bytes, dtype, DType::F32)[0])
    } else {
        converted::<i64>(bytes, dtype, DType::I64)[0].to_string()
    }
}

/// The least magnitude that rounds past the greatest finite value of a float type.
fn overflow_from(dtype: DType) -> f64 {
    match dtype {
        DType::F8E4M3 => 464f64.next_up(),
        DType::F16 => 65_520.0,
        DType::BF16 => 2f64.powi(128) - 2f64.powi(119),
        DType::F32 => 2f64.powi(128) - 2f64.powi(103),
        _ => f64::INFINITY,
    }
}

/// `bytes` of the type `from`, as `T`, whose dtype is `to`.
fn converted<T: Pod>(bytes: &[u8], from: DType, to: DType) -> Vec<T> {
    let mut values = vec![T::zeroed(); bytes.len() / from.size()];
    convert_slice(bytes, from, cast_slice_mut(&mut values), to);
    values
}

#[cfg(test)]
mod tests {
    use super::*;

    fn misfit<T: crate::base::Element>(fit: Fit, values: &[T], to: DType) -> Option<usize> {
        fit.first_misfit(values.into(), to)
            .map(|misfit| misfit.index)
    }

    #[test]
    fn each_rule_finds_the_first_value_that_it_forbids() {
        use {DType::*, Fit::*};
        assert_eq!(misfit(Truncated, &[3.0, -2.5, f32::NAN], I64), Some(2));
        assert_eq!(misfit(Whole, &[3.0f32, -2.5], I64), Some(1));
        assert_eq!(
            misfit(Whole, &[-(2f64.powi(63)), 2f64.powi(63)], I64),
            Some(1)
        );
        assert_eq!(misfit(Truncated, &[255.9f32, 256.0], U8), Some(1));
        assert_eq!(misfit(Whole, &[127i64, -128, 128], I8), Some(2));
        assert_eq!(misfit(Whole, &[0i8, -1], U8), Some(1));
        assert_eq!(
            misfit(Whole, &[f32::NAN, f32::INFINITY, 65_519.0, -65_520.0], F16),
            Some(3)
        );
        assert_eq!(misfit(Whole, &[16_777_217i64], F32), None);
        assert_eq!(misfit(Exact, &[16_777_216i64, 16_777_217], F32), Some(1));
        assert_eq!(misfit(Exact, &[0.1, f64::NAN, 1e39], F32), Some(2));
        assert_eq!(misfit(Whole, &[7.0, f32::NAN], Bool), Some(1));
        let mut many = vec![1f32; 1 << 20];
        many[900_001] = 0.5;
        many[300_007] = 0.5;
        assert_eq!(misfit(Whole, &many, I32), Some(300_007));
    }
}
