//! Reads a row as f32.

use super::loads::{ForFormat, LANES, choose, scaling_of, store, values};
use crate::base::RowFormat;
use crate::memory::HostSpan;

type Read = unsafe fn(HostSpan<u8>, &mut [f32]);

/// Exists only where the processor has the instructions, and a row has a vector's values.
pub struct Reader {
    format: RowFormat,
    read: Read,
}

struct Reading;

impl ForFormat for Reading {
    type Loops = Read;

    fn loops<const FORMAT: u8>(self) -> Read {
        read::<FORMAT>
    }
}

impl Reader {
    pub fn new(format: RowFormat) -> Option<Self> {
        let read = choose(format, Reading)?;
        Some(Self { format, read })
    }

    /// Fills `values` from one row.
    #[inline]
    pub fn read(&self, row: HostSpan<u8>, values: &mut [f32]) {
        assert!(row.len() == self.format.bytes() && values.len() == self.format.dim);
        // SAFETY: the processor has the instructions, and the row has that many values.
        unsafe { (self.read)(row, values) }
    }
}

/// # Safety
/// `row` has as many values as `to`, which is a vector's at least.
#[target_feature(enable = "avx2,f16c")]
unsafe fn read<const FORMAT: u8>(row: HostSpan<u8>, to: &mut [f32]) {
    let scaling = scaling_of::<FORMAT>(row);
    // The last vector may overlap the one before it.
    let last = to.len() - LANES;
    for column in (0..last).step_by(LANES).chain([last]) {
        // SAFETY: the vector ends within the row.
        let vector = unsafe { values::<FORMAT>(row.address(), column, scaling) };
        store(vector, to, column);
    }
}
