//! Element types.

use crate::{Error, Result};
use serde::{Deserialize, Serialize};
use std::fmt;
use wholemem_comm::error;

/// The type of a table's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum DType {
    F16,
    BF16,
    F32,
    F64,
    I8,
    U8,
    I16,
    I32,
    I64,
    Bool,
    /// torch's `float8_e4m3fn`. It has no Rust type here: read and write it through a cast.
    F8E4M3,
}

impl DType {
    pub(crate) const ALL: [Self; 11] = {
        use DType::*;
        [F16, BF16, F32, F64, I8, U8, I16, I32, I64, Bool, F8E4M3]
    };

    /// Bytes per element.
    pub fn size(self) -> usize {
        match self {
            Self::I8 | Self::U8 | Self::Bool | Self::F8E4M3 => 1,
            Self::F16 | Self::BF16 | Self::I16 => 2,
            Self::F32 | Self::I32 => 4,
            Self::F64 | Self::I64 => 8,
        }
    }

    /// The name that numpy and torch use, such as `float32`.
    pub fn name(self) -> &'static str {
        match self {
            Self::F16 => "float16",
            Self::BF16 => "bfloat16",
            Self::F32 => "float32",
            Self::F64 => "float64",
            Self::I8 => "int8",
            Self::U8 => "uint8",
            Self::I16 => "int16",
            Self::I32 => "int32",
            Self::I64 => "int64",
            Self::Bool => "bool",
            Self::F8E4M3 => "float8_e4m3fn",
        }
    }

    pub(crate) fn is_float(self) -> bool {
        matches!(
            self,
            Self::F8E4M3 | Self::F16 | Self::BF16 | Self::F32 | Self::F64
        )
    }

    /// Whether copying the bytes gives a valid `to`. A stored bool may be any byte.
    pub(crate) fn copies_as(self, to: Self) -> bool {
        self == to && self != Self::Bool
    }

    /// The type in which repeated rows are summed.
    pub(crate) fn sum_type(self) -> Self {
        if matches!(self, Self::F8E4M3 | Self::F16 | Self::BF16) {
            Self::F32
        } else {
            self
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// Reads `float32` or `f32`, and likewise for the others.
impl std::str::FromStr for DType {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        for dtype in Self::ALL {
            if dtype.name() == name || format!("{dtype:?}").eq_ignore_ascii_case(name) {
                return Ok(dtype);
            }
        }
        let names = Self::ALL.map(Self::name).join(", ");
        Err(error!(InvalidInput, "the dtype {name} is none of {names}"))
    }
}

mod sealed {
    pub trait Sealed {}
}

/// A Rust type that tables hold.
pub trait Element: sealed::Sealed + bytemuck::NoUninit + bytemuck::Zeroable + Send + Sync {
    /// Its dtype.
    const DTYPE: DType;
}

macro_rules! elements {
    ($($t:ty: $dtype:ident,)+) => {$(
        impl sealed::Sealed for $t {}
        impl Element for $t {
            const DTYPE: DType = DType::$dtype;
        }
    )+};
}

elements! {
    half::f16: F16,
    half::bf16: BF16,
    f32: F32,
    f64: F64,
    i8: I8,
    u8: U8,
    i16: I16,
    i32: I32,
    i64: I64,
    bool: Bool,
}
