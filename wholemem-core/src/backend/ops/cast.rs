//! Conversions between element types on the CPU, by the same rules as `scalar.cuh`.
//!
//! Floats round to nearest. A float becomes an integer by truncation to i64 (NaN gives 0), and
//! integers wrap. Anything but zero is true.

use super::float8::Float8;
use super::racy;
use crate::base::DType;
use crate::memory::{HostSpan, HostSpanMut};
use bytemuck::{cast_slice, cast_slice_mut};
use half::{bf16, f16, slice::HalfFloatSliceExt};

/// A bool as it is stored: any byte.
#[repr(transparent)]
#[derive(Clone, Copy, Default, bytemuck::Pod, bytemuck::Zeroable)]
pub(super) struct Flag(u8);

/// An element type. Each widens without loss to f32, f64 or i64, and is made from any of them.
pub(super) trait Scalar: bytemuck::Pod + Default + Send + Sync {
    fn from_f32(x: f32) -> Self;
    fn from_f64(x: f64) -> Self;
    fn from_i64(x: i64) -> Self;
    fn convert<To: Scalar>(self) -> To;
    fn plus(self, other: Self) -> Self;
}

macro_rules! scalar {
    (
        types: $($type:ty),+;
        from_float: |$float:ident| $from_float:expr;
        from_integer: |$integer:ident| $from_integer:expr;
        convert: |$value:ident| To::$from_wide:ident($wide:expr);
        plus: |$a:ident, $b:ident| $sum:expr;
    ) => {$(
        #[allow(clippy::unnecessary_cast)]
        impl Scalar for $type {
            #[inline(always)]
            fn from_f32($float: f32) -> Self {
                $from_float
            }

            #[inline(always)]
            fn from_f64($float: f64) -> Self {
                $from_float
            }

            #[inline(always)]
            fn from_i64($integer: i64) -> Self {
                $from_integer
            }

            #[inline(always)]
            fn convert<To: Scalar>(self) -> To {
                let $value = self;
                To::$from_wide($wide)
            }

            #[inline(always)]
            fn plus(self, $b: Self) -> Self {
                let $a = self;
                $sum
            }
        }
    )+};
}

scalar! {
    types: i8, u8, i16, i32, i64;
    from_float: |x| x as i64 as Self;
    from_integer: |x| x as Self;
    convert: |x| To::from_i64(x as i64);
    plus: |a, b| a.wrapping_add(b);
}

scalar! {
    types: f32;
    from_float: |x| x as f32;
    from_integer: |x| x as f32;
    convert: |x| To::from_f32(x);
    plus: |a, b| a + b;
}

scalar! {
    types: f64;
    from_float: |x| x as f64;
    from_integer: |x| x as f64;
    convert: |x| To::from_f64(x);
    plus: |a, b| a + b;
}

scalar! {
    types: f16, bf16;
    from_float: |x| Self::from_f32(x as f32);
    from_integer: |x| Self::from_f32(x as f32);
    convert: |x| To::from_f32(x.to_f32());
    plus: |a, b| a + b;
}

scalar! {
    types: Float8;
    from_float: |x| Float8::from_f32(x as f32);
    from_integer: |x| Float8::from_f32(x as f32);
    convert: |x| To::from_f32(x.to_f32());
    plus: |a, b| Float8::from_f32(a.to_f32() + b.to_f32());
}

scalar! {
    types: Flag;
    from_float: |x| Flag(u8::from(x != 0.0));
    from_integer: |x| Flag(u8::from(x != 0));
    convert: |x| To::from_i64(i64::from(x.0 != 0));
    plus: |a, b| Flag(u8::from(a.0 | b.0 != 0));
}

/// Evaluates `$body` with `$alias` as the Rust type of `$dtype`.
macro_rules! with_scalar {
    ($dtype:expr, $alias:ident => $body:expr) => {
        with_scalar!(@arms $dtype, $alias, $body,
            F16 => half::f16,
            BF16 => half::bf16,
            F32 => f32,
            F64 => f64,
            I8 => i8,
            U8 => u8,
            I16 => i16,
            I32 => i32,
            I64 => i64,
            Bool => $crate::backend::ops::cast::Flag,
            F8E4M3 => $crate::backend::ops::float8::Float8
        )
    };
    (@arms $dtype:expr, $alias:ident, $body:expr, $($variant:ident => $type:ty),+) => {
        match $dtype {
            $($crate::base::DType::$variant => {
                type $alias = $type;
                $body
            })+
        }
    };
}
pub(super) use with_scalar;

/// Converts the elements of one aligned slice into another.
pub(super) type Converter = fn(&[u8], &mut [u8]);

fn convert_each<From: Scalar, To: Scalar>(from: &[u8], to: &mut [u8]) {
    let from: &[From] = cast_slice(from);
    let to: &mut [To] = cast_slice_mut(to);
    for (to, from) in to.iter_mut().zip(from) {
        *to = from.convert();
    }
}

fn f16_to_f32(from: &[u8], to: &mut [u8]) {
    cast_slice::<u8, f16>(from).convert_to_f32_slice(cast_slice_mut(to));
}

fn f32_to_f16(from: &[u8], to: &mut [u8]) {
    cast_slice_mut::<u8, f16>(to).convert_from_f32_slice(cast_slice(from));
}

pub(super) fn converter(from: DType, to: DType) -> Converter {
    match (from, to) {
        _ if from.copies_as(to) => |from, to| to.copy_from_slice(from),
        // These two have vector instructions.
        (DType::F16, DType::F32) => f16_to_f32,
        (DType::F32, DType::F16) => f32_to_f16,
        _ => with_scalar!(from, From => with_scalar!(to, To => convert_each::<From, To>)),
    }
}

/// Converts between two slices that are aligned for their types and hold equally many elements.
pub(crate) fn convert_slice(from: &[u8], from_type: DType, to: &mut [u8], to_type: DType) {
    if !from.is_empty() {
        converter(from_type, to_type)(from, to);
    }
}

/// Elements that a [`RowCast`] converts at once.
const CHUNK: usize = 256;

/// Holds a chunk of elements of any type.
#[repr(align(64))]
struct ChunkBuffer([u8; CHUNK * size_of::<u64>()]);

/// Casts rows that another thread may be writing. It converts private copies, a chunk at a time.
pub(super) struct RowCast {
    /// Absent if the bytes stay as they are.
    convert: Option<Converter>,
    from_size: usize,
    to_size: usize,
    input: ChunkBuffer,
    output: ChunkBuffer,
}

impl RowCast {
    pub fn new(from: DType, to: DType) -> Self {
        Self {
            convert: (!from.copies_as(to)).then(|| converter(from, to)),
            from_size: from.size(),
            to_size: to.size(),
            input: ChunkBuffer([0; _]),
            output: ChunkBuffer([0; _]),
        }
    }

    /// As [`RowCast::run`], into memory that no other thread touches, which saves one copy.
    #[inline]
    pub fn run_into(&mut self, mut from: HostSpan<u8>, to: &mut [u8]) {
        let Some(convert) = self.convert else {
            return racy::load(from, to);
        };
        for output in to.chunks_mut(CHUNK * self.to_size) {
            let input = &mut self.input.0[..from.len().min(CHUNK * self.from_size)];
            racy::load(from, input);
            convert(input, output);
            from = from.slice(input.len()..from.len());
        }
    }

    /// Casts `from` into `to`, which holds equally many elements.
    #[inline]
    pub fn run(&mut self, mut from: HostSpan<u8>, mut to: HostSpanMut<u8>) {
        let Some(convert) = self.convert else {
            return racy::copy(from, to);
        };
        while from.len() > 0 {
            let input = &mut self.input.0[..from.len().min(CHUNK * self.from_size)];
            let output = &mut self.output.0[..to.len().min(CHUNK * self.to_size)];
            racy::load(from, input);
            convert(input, output);
            racy::store(output, to);
            from = from.slice(input.len()..from.len());
            to = to.slice(output.len()..to.len());
        }
    }
}
