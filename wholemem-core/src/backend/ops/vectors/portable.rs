//! Other processors use the plain loops.

use crate::backend::ops::pool_on_cpu::Terms;
use crate::base::{Pooling, RowFormat};
use crate::memory::{HostSpan, HostSpanMut};

pub enum Gatherer {}

impl Gatherer {
    pub fn new(_row_bytes: usize, _streams: bool) -> Option<Self> {
        None
    }

    /// # Safety
    /// There is no gatherer to call it on.
    pub unsafe fn gather(&self, _sources: &[u64], _later: &[u64], _to: HostSpanMut<u8>) {}
}

pub enum Reader {}

impl Reader {
    pub fn new(_format: RowFormat) -> Option<Self> {
        None
    }

    pub fn read(&self, _row: HostSpan<u8>, _values: &mut [f32]) {}
}

pub enum Pooler {}

impl Pooler {
    pub fn new(_format: RowFormat, _pooling: Pooling, _weighted: bool) -> Option<Self> {
        None
    }

    /// # Safety
    /// There is no pooler to call it on.
    pub unsafe fn pool(&self, _terms: Terms, _results: &mut [f32]) {}
}
