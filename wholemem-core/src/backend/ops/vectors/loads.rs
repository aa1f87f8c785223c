//! Loads eight values of a row as f32. It uses inline assembly, for the reasons in `racy.rs`.

use crate::backend::ops::encode::Scaling;
use crate::base::{DType, Encoding, RowFormat};
use crate::memory::HostSpan;
use std::arch::asm;
use std::arch::x86_64::*;

pub(super) const LANES: usize = 8;

// The formats that have loops of their own.
const F32: u8 = 0;
const F16: u8 = 1;
const BF16: u8 = 2;
const FP8: u8 = 3;
const INT8: u8 = 4;
const INT4: u8 = 5;

/// Something whose loops are compiled for each format.
pub(super) trait ForFormat {
    type Loops;

    fn loops<const FORMAT: u8>(self) -> Self::Loops;
}

/// The loops for `format`, if it has a vector's values and the processor has the instructions.
pub(super) fn choose<T: ForFormat>(format: RowFormat, wanted: T) -> Option<T::Loops> {
    let supported = is_x86_feature_detected!("avx2") && is_x86_feature_detected!("f16c");
    if !supported || format.dim < LANES {
        return None;
    }
    Some(match (format.encoding, format.dtype) {
        (Encoding::Plain, DType::F32) => wanted.loops::<F32>(),
        (Encoding::Plain, DType::F16) => wanted.loops::<F16>(),
        (Encoding::Plain, DType::BF16) => wanted.loops::<BF16>(),
        (Encoding::Plain, _) => return None,
        (Encoding::Fp8, _) => wanted.loops::<FP8>(),
        (Encoding::Int8, _) => wanted.loops::<INT8>(),
        (Encoding::Int4, _) => wanted.loops::<INT4>(),
    })
}

/// The bytes that the values before `column` take.
#[inline(always)]
pub(super) fn offset<const FORMAT: u8>(column: usize) -> u64 {
    let bits = match FORMAT {
        F32 => 32,
        F16 | BF16 => 16,
        INT4 => 4,
        _ => 8,
    };
    (column * bits / 8) as u64
}

#[inline(always)]
pub(super) fn scaling_of<const FORMAT: u8>(row: HostSpan<u8>) -> Scaling {
    match FORMAT {
        FP8 => Scaling::read(row, Encoding::Fp8),
        INT8 => Scaling::read(row, Encoding::Int8),
        INT4 => Scaling::read(row, Encoding::Int4),
        _ => Scaling::default(),
    }
}

/// Loads a register from `$address` with one instruction.
macro_rules! load {
    ($instruction:literal, $class:ident, $type:ty, $address:expr) => {{
        let value: $type;
        asm!(
            concat!($instruction, " [{address}]"),
            address = in(reg) $address,
            value = out($class) value,
            options(nostack, preserves_flags, readonly),
        );
        value
    }};
}

/// The eight values of `row` from `column` on.
///
/// # Safety
/// The row has them. An encoded row ends with its scaling, so a word from any code lies in it.
#[inline]
#[target_feature(enable = "avx2,f16c")]
pub(super) unsafe fn values<const FORMAT: u8>(row: u64, column: usize, scaling: Scaling) -> __m256 {
    let at = row + offset::<FORMAT>(column);
    let scale = _mm256_set1_ps(scaling.scale);
    let scaled = |codes| {
        let product = _mm256_mul_ps(_mm256_cvtepi32_ps(codes), scale);
        _mm256_add_ps(product, _mm256_set1_ps(scaling.bias))
    };
    // SAFETY: passed on from the caller.
    unsafe {
        match FORMAT {
            F32 => load!("vmovups {value},", ymm_reg, __m256, at),
            F16 => load!("vcvtph2ps {value}, xmmword ptr", ymm_reg, __m256, at),
            BF16 => {
                let bits = load!("vpmovzxwd {value}, xmmword ptr", ymm_reg, __m256i, at);
                _mm256_castsi256_ps(_mm256_slli_epi32::<16>(bits))
            }
            FP8 => {
                // With its bits in the places of an f16's, a code is 256 times too small.
                let codes = load!("vpmovsxbw {value}, qword ptr", xmm_reg, __m128i, at);
                let second_sign = _mm_set1_epi16(0x4000);
                let halves = _mm_andnot_si128(second_sign, _mm_slli_epi16::<7>(codes));
                let unscaled = _mm256_mul_ps(_mm256_cvtph_ps(halves), _mm256_set1_ps(256.0));
                _mm256_mul_ps(unscaled, scale)
            }
            INT8 => scaled(load!("vpmovzxbd {value}, qword ptr", ymm_reg, __m256i, at)),
            _ => {
                let word = load!("mov {value}, qword ptr", reg, u64, at) >> (column % 2 * 4);
                let shifts = _mm256_setr_epi32(0, 4, 8, 12, 16, 20, 24, 28);
                let shifted = _mm256_srlv_epi32(_mm256_set1_epi32(word as i32), shifts);
                scaled(_mm256_and_si256(shifted, _mm256_set1_epi32(15)))
            }
        }
    }
}

#[inline]
#[target_feature(enable = "avx2,f16c")]
pub(super) fn store(vector: __m256, to: &mut [f32], column: usize) {
    let values: [f32; LANES] = bytemuck::cast(vector);
    to[column..column + LANES].copy_from_slice(&values);
}
