//! The ways to store a row in fewer bytes.

use super::named;
use serde::{Deserialize, Serialize};

/// How a table stores its rows. An encoded row has a short code for each value, and its own scale.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Encoding {
    /// As elements of the table's dtype.
    #[default]
    Plain,
    /// A `float8_e4m3fn` for each value, times the row's f32 scale.
    Fp8,
    /// One of 256 even steps from the row's least value to its greatest.
    Int8,
    /// One of 16 such steps.
    Int4,
}

named!(Encoding, "encoding": Plain "plain", Fp8 "fp8", Int8 "int8", Int4 "int4");

/// An encoded row is a multiple of this long, so that it can be read in whole vectors.
const ROW_ALIGN: usize = 8;

impl Encoding {
    pub(crate) fn is_plain(&self) -> bool {
        *self == Self::Plain
    }

    /// The bytes that the codes of `dim` values take, at the start of a row.
    pub(crate) fn code_bytes(self, dim: usize) -> usize {
        match self {
            Self::Int4 => dim.div_ceil(2),
            _ => dim,
        }
    }

    /// The bytes at the end of a row: its scale, and for integer codes then its bias.
    pub(crate) fn scaling_bytes(self) -> usize {
        match self {
            Self::Fp8 => size_of::<f32>(),
            _ => 2 * size_of::<f32>(),
        }
    }

    /// The size of a row of `dim` values. Zeros fill the gap between its codes and its scale.
    pub(super) fn row_bytes(self, dim: usize) -> usize {
        (self.code_bytes(dim) + self.scaling_bytes()).next_multiple_of(ROW_ALIGN)
    }
}
