//! Finds the values that a cast would turn into others, such as a NaN on its way to an integer table.

use crate::backend::Queue;
use crate::backend::array::windows;
use crate::backend::ops::{convert_slice, in_pieces};
use crate::backend::transfer::{HostBuffer, WINDOW_BYTES};
use crate::{Array, DType, Error, Result};
use bytemuck::{Pod, cast_slice_mut};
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
    value: String,
    dtype: DType,
}

impl Misfit {
    /// `place` is where the user finds the value, such as "row 7".
    pub fn error(&self, place: impl std::fmt::Display) -> Error {
        error!(
            InvalidInput,
            "{place} holds {}, which does not fit {}", self.value, self.dtype
        )
    }
}

impl Fit {
    /// Whether any value of the type `from` can fail to fit `to`.
    pub fn can_fail(self, from: DType, to: DType) -> bool {
        use DType::*;
        match (from, to) {
            _ if from == to || from == Bool => false,
            (_, Bool) => from.is_float() || self == Self::Exact,
            _ if from.is_float() => !to.is_float() || to.size() <= from.size(),
            (I32 | I64, F16) => true,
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
            let misfit = windows(piece.len(), CHUNK).find_map(|chunk| {
                let chunk = piece.start + chunk.start..piece.start + chunk.end;
                let bytes = values.rows(chunk.clone(), 1).bytes;
                Some(chunk.start + bytes.read(|bytes| self.search(bytes, values.dtype, to))?)
            });
            first.fetch_min(misfit.unwrap_or(usize::MAX), Relaxed);
        });
        let index = Some(first.into_inner()).filter(|&index| index < values.len())?;
        let value = values
            .rows(index..index + 1, 1)
            .bytes
            .read(|bytes| match values.dtype {
                DType::F64 => format!("{:?}", converted::<f64>(bytes, DType::F64, DType::F64)[0]),
                dtype if dtype.is_float() => {
                    format!("{:?}", converted::<f32>(bytes, dtype, DType::F32)[0])
                }
                dtype => converted::<i64>(bytes, dtype, DType::I64)[0].to_string(),
            });
        Some(Misfit {
            index,
            value,
            dtype: to,
        })
    }

    /// As [`Fit::first_misfit`], for values that may lie on the GPU of `queue`.
    pub fn first_misfit_in(
        self,
        queue: &Queue,
        values: Array,
        to: DType,
    ) -> Result<Option<Misfit>> {
        if values.gpu.is_none() || !self.can_fail(values.dtype, to) {
            return Ok(self.first_misfit(values, to));
        }
        let mut buffer = HostBuffer::default();
        for window in windows(values.len(), WINDOW_BYTES / values.dtype.size()) {
            let on_host = buffer.room(window.len(), values.dtype)?;
            queue.transfer(values.rows(window.clone(), 1), on_host, 1)?;
            if let Some(misfit) = self.first_misfit(on_host, to) {
                return Ok(Some(Misfit {
                    index: window.start + misfit.index,
                    ..misfit
                }));
            }
        }
        Ok(None)
    }

    fn search(self, bytes: &[u8], from: DType, to: DType) -> Option<usize> {
        let floats = || converted::<f64>(bytes, from, DType::F64);
        if self != Self::Exact && to == DType::Bool {
            return floats().iter().position(|value| value.is_nan());
        }
        if to.is_float() && (from.is_float() || self != Self::Exact) {
            let limit = overflow_from(to);
            return floats()
                .iter()
                .position(|value| (limit..f64::INFINITY).contains(&value.abs()));
        }
        let mut cast = vec![0u64; bytes.len() / from.size()];
        let cast = &mut cast_slice_mut(&mut cast)[..bytes.len() / from.size() * to.size()];
        convert_slice(bytes, from, cast, to);
        if !from.is_float() {
            let after = converted::<i64>(cast, to, DType::I64);
            return converted::<i64>(bytes, from, DType::I64)
                .iter()
                .zip(after)
                .position(|(&a, b)| a != b);
        }
        let kept = |before: f64, after: f64| match self {
            // The cast saturates at 2^63 - 1, which reads back as 2^63.
            _ if before >= i64::MAX as f64 => false,
            Self::Truncated => before.trunc() == after,
            _ => before == after,
        };
        floats()
            .iter()
            .zip(converted::<f64>(cast, to, DType::F64))
            .position(|(&a, b)| !kept(a, b))
    }
}

/// The least magnitude that rounds to infinity in a float type.
fn overflow_from(dtype: DType) -> f64 {
    match dtype {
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

    fn misfit<T: crate::Element>(fit: Fit, values: &[T], to: DType) -> Option<usize> {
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
        (many[900_001], many[300_007]) = (0.5, 0.5);
        assert_eq!(misfit(Whole, &many, I32), Some(300_007));
    }
}
