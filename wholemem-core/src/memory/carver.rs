//! Cuts one allocation into arrays.

use super::SpanMut;
use bytemuck::Pod;

const ALIGN: usize = 256;

/// Hands out consecutive arrays. A layout is written once, and runs twice: to measure, then to cut.
pub(crate) struct Carver {
    base: u64,
    on_host: bool,
    used: usize,
}

impl Carver {
    /// The bytes that `layout` takes.
    pub fn measure<T>(layout: impl FnOnce(&mut Self) -> T) -> usize {
        let mut carver = Self {
            base: ALIGN as u64,
            on_host: false,
            used: 0,
        };
        layout(&mut carver);
        carver.used
    }

    /// Cuts up `bytes`, which is at least as long as `layout` measured.
    pub fn cut<T>(bytes: SpanMut<u8>, layout: impl FnOnce(&mut Self) -> T) -> T {
        let mut carver = Self {
            base: bytes.address(),
            on_host: bytes.is_on_host(),
            used: 0,
        };
        let arrays = layout(&mut carver);
        assert!(carver.used <= bytes.len());
        arrays
    }

    pub fn take<T: Pod>(&mut self, len: usize) -> SpanMut<T> {
        let address = self.base + self.used as u64;
        self.used += (len * size_of::<T>()).next_multiple_of(ALIGN);
        // SAFETY: `cut` checks the total before it returns any span, and `measure` returns none.
        unsafe { SpanMut::from_raw(address, len, self.on_host) }
    }
}
