//! What one row holds.

use super::{DType, Encoding};

/// The number and type of a row's elements, and how they are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct RowFormat {
    pub dim: usize,
    /// For an encoded row, the type that it is decoded to unless the reader names another.
    pub dtype: DType,
    pub encoding: Encoding,
}

impl RowFormat {
    pub const fn new(dim: usize, dtype: DType) -> Self {
        Self {
            dim,
            dtype,
            encoding: Encoding::Plain,
        }
    }

    pub fn encoded(self, encoding: Encoding) -> Self {
        Self { encoding, ..self }
    }

    pub fn is_encoded(self) -> bool {
        !self.encoding.is_plain()
    }

    /// The size of a row.
    #[inline]
    pub fn bytes(self) -> usize {
        match self.encoding {
            Encoding::Plain => self.dim * self.dtype.size(),
            encoding => encoding.row_bytes(self.dim),
        }
    }

    /// The same values as plain elements of another type.
    pub fn cast(self, dtype: DType) -> Self {
        Self::new(self.dim, dtype)
    }

    /// The row as plain elements, where an encoded one is just bytes.
    pub fn raw(self) -> Self {
        if self.is_encoded() {
            return Self::new(self.bytes(), DType::U8);
        }
        self
    }

    /// Whether copying the bytes gives the same row in the format `to`.
    pub fn copies_as(self, to: Self) -> bool {
        self.encoding == to.encoding && (self.is_encoded() || self.dtype.copies_as(to.dtype))
    }
}
