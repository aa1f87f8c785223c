//! The 8-bit float with four bits of exponent and three of fraction, as in `scalar.cuh`.
//!
//! It has no infinities. Its greatest value is 448, and all ones after the sign are NaN.

/// torch's `float8_e4m3fn`.
#[repr(transparent)]
#[derive(Clone, Copy, Default, bytemuck::Pod, bytemuck::Zeroable)]
pub(super) struct Float8(pub u8);

const NAN: u8 = 0x7f;
const SIGN: u8 = 0x80;
/// The least normal value.
const MIN_NORMAL: f32 = 1.0 / 64.0;
/// The distance between subnormal values.
const SUBNORMAL_STEP: f32 = 1.0 / 512.0;
/// The bits of fraction that an f32 has more.
const DROPPED_BITS: u32 = 20;
/// The difference between the two types' exponent biases, in the place of our exponent.
const REBIAS: u32 = (127 - 7) << 3;

impl Float8 {
    pub const MAX: f32 = 448.0;

    /// Rounds to the nearest value, and a tie to the even one. What is too large becomes NaN.
    #[inline(always)]
    pub fn from_f32(x: f32) -> Self {
        let magnitude = x.abs();
        let bits = magnitude.to_bits();
        let code = if magnitude < MIN_NORMAL {
            // The sum has steps of the right size, so the addition rounds.
            let shifter = SUBNORMAL_STEP * (1 << 23) as f32;
            (magnitude + shifter).to_bits() - shifter.to_bits()
        } else {
            let half_or_less = (1 << (DROPPED_BITS - 1)) - 1 + (bits >> DROPPED_BITS & 1);
            ((bits + half_or_less) >> DROPPED_BITS) - REBIAS
        };
        let sign = (x.to_bits() >> 24) as u8 & SIGN;
        Self(sign | code.min(NAN.into()) as u8)
    }

    #[inline(always)]
    pub fn to_f32(self) -> f32 {
        let code = self.0 & !SIGN;
        let magnitude = match code {
            NAN => f32::NAN,
            ..8 => f32::from(code) * SUBNORMAL_STEP,
            _ => f32::from_bits((u32::from(code) + REBIAS) << DROPPED_BITS),
        };
        f32::from_bits(magnitude.to_bits() | u32::from(self.0 & SIGN) << 24)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_value_survives_and_ties_go_to_the_even_code() {
        let value = |code: u8| Float8(code).to_f32();
        assert_eq!(value(0x7e), Float8::MAX);
        assert_eq!(value(0x38), 1.0);
        for code in 0..0x7e {
            assert_eq!(Float8::from_f32(value(code)).0, code);
            assert_eq!(Float8::from_f32(-value(code)).0, code | SIGN);
            let tie = (value(code) + value(code + 1)) / 2.0;
            assert_eq!(Float8::from_f32(tie).0, code + code % 2);
            assert_eq!(Float8::from_f32(tie.next_down()).0, code);
            assert_eq!(Float8::from_f32(tie.next_up()).0, code + 1);
        }
        assert_eq!(Float8::from_f32(464.0).0, 0x7e);
        for too_large in [464f32.next_up(), 1e30, f32::INFINITY, f32::NAN] {
            assert!(Float8::from_f32(too_large).to_f32().is_nan());
        }
    }
}
