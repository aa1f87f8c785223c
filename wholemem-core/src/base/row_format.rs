//! What one row holds.

use super::DType;

/// The number and type of a row's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct RowFormat {
    pub dim: usize,
    pub dtype: DType,
}

impl RowFormat {
    pub const fn new(dim: usize, dtype: DType) -> Self {
        Self { dim, dtype }
    }

    /// The size of a row.
    #[inline]
    pub fn bytes(self) -> usize {
        self.dim * self.dtype.size()
    }

    /// The same row with elements of another type.
    pub fn cast(self, dtype: DType) -> Self {
        Self::new(self.dim, dtype)
    }
}
