//! Conversions between element types on the CPU, by the same rules as `scalar.cuh`.
//!
//! Floats round to nearest. A float becomes an integer by truncation to i64 (NaN gives 0), and
//! integers wrap. Anything but zero is true.

use crate::DType;
use half::{bf16, f16, slice::HalfFloatSliceExt};

/// A bool as it is stored: any byte.
#[repr(transparent)]
#[derive(Clone, Copy, Default, bytemuck::Pod, bytemuck::Zeroable)]
pub(super) struct Flag(u8);

pub(super) trait Scalar: bytemuck::Pod + Default + Send + Sync {
    fn from_f32(x: f32) -> Self;
    fn from_f64(x: f64) -> Self;
    fn from_i64(x: i64) -> Self;
    fn convert<To: Scalar>(self) -> To;
    fn plus(self, other: Self) -> Self;
}

macro_rules! scalar {
    ($($t:ty),+: $x:ident => $from_float:expr, $from_int:expr; $widen:ident($wide:expr); $y:ident => $sum:expr) => {$(
        #[allow(clippy::unnecessary_cast)]
        impl Scalar for $t {
            #[inline(always)]
            fn from_f32($x: f32) -> Self { $from_float }
            #[inline(always)]
            fn from_f64($x: f64) -> Self { $from_float }
            #[inline(always)]
            fn from_i64($x: i64) -> Self { $from_int }
            #[inline(always)]
            fn convert<To: Scalar>(self) -> To { let $x = self; To::$widen($wide) }
            #[inline(always)]
            fn plus(self, $y: Self) -> Self { let $x = self; $sum }
        }
    )+};
}

scalar!(i8, u8, i16, i32, i64: x => x as i64 as Self, x as Self; from_i64(x as i64); y => x.wrapping_add(y));
scalar!(f32: x => x as f32, x as f32; from_f32(x); y => x + y);
scalar!(f64: x => x as f64, x as f64; from_f64(x); y => x + y);
scalar!(f16, bf16: x => Self::from_f32(x as f32), Self::from_f32(x as f32); from_f32(x.to_f32()); y => x + y);
scalar!(Flag: x => Flag((x != 0.0) as u8), Flag((x != 0) as u8); from_i64((x.0 != 0) as i64); y => Flag((x.0 | y.0 != 0) as u8));

/// Evaluates `$body` with `$t` as the Rust type of `$dtype`.
macro_rules! with_scalar {
    ($dtype:expr, $t:ident => $body:expr) => {
        with_scalar!(@ $dtype, $t, $body, F16 half::f16, BF16 half::bf16, F32 f32, F64 f64, I8 i8, U8 u8,
            I16 i16, I32 i32, I64 i64, Bool $crate::backend::ops::cast::Flag)
    };
    (@ $dtype:expr, $t:ident, $body:expr, $($name:ident $rust:ty),+) => {
        match $dtype { $($crate::DType::$name => { type $t = $rust; $body })+ }
    };
}
pub(super) use with_scalar;

/// Converts the elements of one aligned slice into another.
pub(super) type Converter = fn(&[u8], &mut [u8]);

fn convert_each<From: Scalar, To: Scalar>(from: &[u8], to: &mut [u8]) {
    let (from, to) = (
        bytemuck::cast_slice::<u8, From>(from),
        bytemuck::cast_slice_mut::<u8, To>(to),
    );
    to.iter_mut()
        .zip(from)
        .for_each(|(to, from)| *to = from.convert());
}

pub(super) fn converter(from: DType, to: DType) -> Converter {
    use bytemuck::{cast_slice, cast_slice_mut};
    match (from, to) {
        _ if from.copies_as(to) => |from, to| to.copy_from_slice(from),
        // These two have vector instructions.
        (DType::F16, DType::F32) => {
            |from, to| cast_slice::<u8, f16>(from).convert_to_f32_slice(cast_slice_mut(to))
        }
        (DType::F32, DType::F16) => {
            |from, to| cast_slice_mut::<u8, f16>(to).convert_from_f32_slice(cast_slice(from))
        }
        _ => with_scalar!(from, From => with_scalar!(to, To => convert_each::<From, To>)),
    }
}

/// Converts between two slices that are aligned for their types and hold equally many elements.
pub(crate) fn convert_slice(from: &[u8], from_type: DType, to: &mut [u8], to_type: DType) {
    if !from.is_empty() {
        converter(from_type, to_type)(from, to);
    }
}
