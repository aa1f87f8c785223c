//! Typed ranges of host or device memory, which kernels receive as they are.
//!
//! A [`Span`] may be read, and a [`SpanMut`] may also be written. Neither gives access to its
//! values: the host gets that from `on_host`, which refuses a device's memory.
//!
//! A span does not borrow, since a GPU uses it after the call that queued the work has returned.
//! Whoever makes one keeps its memory alive. Spans never leave this crate.

use super::{HostSpan, HostSpanMut};
use bytemuck::{Pod, Zeroable};
use std::fmt;
use std::marker::PhantomData;
use std::ops::Range;

/// The bit of a span's length that marks host memory, as in `common.cuh`. A device's span is a
/// plain pointer and length, which is what `wholemem::Table` shows to users' kernels.
const ON_HOST: usize = 1 << 63;

/// Values to be read. The default is null, which operations take as "absent".
#[repr(C)]
pub(crate) struct Span<T> {
    address: u64,
    /// The number of values, and [`ON_HOST`].
    tagged_len: usize,
    element: PhantomData<fn() -> T>,
}

/// Values to be read or written. The default is null, which operations take as "absent".
#[repr(C)]
pub(crate) struct SpanMut<T>(Span<T>);

impl<T: Pod> Span<T> {
    /// Where a kernel finds the length.
    pub const LEN_OFFSET: usize = std::mem::offset_of!(Self, tagged_len);

    /// # Safety
    /// `len` aligned values lie at `address` for as long as the span, or one made from it, is used.
    /// If `on_host`, they lie in host memory. Pinned memory is the host's, and managed is not.
    #[inline]
    pub unsafe fn from_raw(address: u64, len: usize, on_host: bool) -> Self {
        Self::new(address, len, on_host)
    }

    #[inline]
    fn new(address: u64, len: usize, on_host: bool) -> Self {
        assert!(len < ON_HOST);
        let tag = if on_host { ON_HOST } else { 0 };
        Self {
            address,
            tagged_len: len | tag,
            element: PhantomData,
        }
    }

    /// A span to be used while `values` stays borrowed.
    pub fn of(values: &[T]) -> Self {
        Self::new(values.as_ptr() as u64, values.len(), true)
    }

    #[inline]
    pub fn address(self) -> u64 {
        self.address
    }

    #[inline]
    pub fn len(self) -> usize {
        self.tagged_len & !ON_HOST
    }

    #[inline]
    pub fn is_empty(self) -> bool {
        self.len() == 0
    }

    #[inline]
    pub fn is_null(self) -> bool {
        self.address == 0
    }

    #[inline]
    pub fn is_on_host(self) -> bool {
        self.tagged_len & ON_HOST != 0
    }

    #[inline]
    #[track_caller]
    pub fn slice(self, range: Range<usize>) -> Self {
        assert!(range.start <= range.end && range.end <= self.len());
        let address = self.address + (range.start * size_of::<T>()) as u64;
        Self::new(address, range.len(), self.is_on_host())
    }

    #[inline]
    #[track_caller]
    pub fn first(self, len: usize) -> Self {
        self.slice(0..len)
    }

    /// The values of `rows`, each `width` long.
    #[track_caller]
    pub fn rows(self, rows: Range<usize>, width: usize) -> Self {
        self.slice(rows.start * width..rows.end * width)
    }

    pub fn cast<U: Pod>(self) -> Span<U> {
        let len = self.len() * size_of::<T>() / size_of::<U>();
        Span::new(self.address, len, self.is_on_host())
    }

    pub fn bytes(self) -> Span<u8> {
        self.cast()
    }

    /// Gives the host access to the values. Panics if there are any, and they are a device's.
    #[inline]
    #[track_caller]
    pub fn on_host(self) -> HostSpan<T> {
        self.assert_on_host();
        // SAFETY: the values, if any, lie in host memory, which the span's maker keeps alive.
        unsafe { HostSpan::from_raw(self.address, self.len()) }
    }

    #[inline]
    #[track_caller]
    fn assert_on_host(self) {
        assert!(
            self.is_on_host() || self.is_empty(),
            "the host cannot touch device memory"
        );
    }
}

/// Each method is that of [`Span`].
impl<T: Pod> SpanMut<T> {
    /// # Safety
    /// As for [`Span::from_raw`], and the values may be written.
    #[inline]
    pub unsafe fn from_raw(address: u64, len: usize, on_host: bool) -> Self {
        Self(Span::new(address, len, on_host))
    }

    pub fn of(values: &mut [T]) -> Self {
        Self(Span::new(values.as_mut_ptr() as u64, values.len(), true))
    }

    /// The same values, to be read only.
    #[inline]
    pub fn shared(self) -> Span<T> {
        self.0
    }

    #[inline]
    pub fn address(self) -> u64 {
        self.0.address()
    }

    #[inline]
    pub fn len(self) -> usize {
        self.0.len()
    }

    #[inline]
    pub fn is_empty(self) -> bool {
        self.0.is_empty()
    }

    #[inline]
    pub fn is_null(self) -> bool {
        self.0.is_null()
    }

    #[inline]
    pub fn is_on_host(self) -> bool {
        self.0.is_on_host()
    }

    #[inline]
    #[track_caller]
    pub fn slice(self, range: Range<usize>) -> Self {
        Self(self.0.slice(range))
    }

    #[inline]
    #[track_caller]
    pub fn first(self, len: usize) -> Self {
        Self(self.0.first(len))
    }

    #[track_caller]
    pub fn rows(self, rows: Range<usize>, width: usize) -> Self {
        Self(self.0.rows(rows, width))
    }

    pub fn cast<U: Pod>(self) -> SpanMut<U> {
        SpanMut(self.0.cast())
    }

    pub fn bytes(self) -> SpanMut<u8> {
        self.cast()
    }

    #[inline]
    #[track_caller]
    pub fn on_host(self) -> HostSpanMut<T> {
        self.0.assert_on_host();
        // SAFETY: the values, if any, lie in writable host memory, which the span's maker keeps
        // alive.
        unsafe { HostSpanMut::from_raw(self.address(), self.len()) }
    }
}

// Deriving these traits would ask the same of `T`.

impl<T> Clone for Span<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Clone for SpanMut<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Span<T> {}

impl<T> Copy for SpanMut<T> {}

impl<T> Default for Span<T> {
    fn default() -> Self {
        Self::zeroed()
    }
}

impl<T> Default for SpanMut<T> {
    fn default() -> Self {
        Self::zeroed()
    }
}

impl<T: Pod> fmt::Debug for Span<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Span")
            .field("address", &self.address)
            .field("len", &self.len())
            .field("on_host", &self.is_on_host())
            .finish()
    }
}

impl<T: Pod> fmt::Debug for SpanMut<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

// SAFETY: two integers without padding; zeros are the null span.
unsafe impl<T> Zeroable for Span<T> {}
// SAFETY: as above.
unsafe impl<T> Zeroable for SpanMut<T> {}
// SAFETY: as above.
unsafe impl<T: 'static> Pod for Span<T> {}
// SAFETY: as above.
unsafe impl<T: 'static> Pod for SpanMut<T> {}

#[cfg(test)]
mod tests {
    use super::*;

    fn device_span() -> Span<u32> {
        // SAFETY: nothing touches the values.
        unsafe { Span::from_raw(4096, 8, false) }
    }

    #[test]
    fn parts_of_a_host_span_stay_on_the_host() {
        let mut values = [1u32, 2, 3, 4];
        let span = SpanMut::of(&mut values);
        span.rows(1..2, 2).bytes().cast::<u32>().on_host().set(1, 9);
        assert_eq!(
            span.shared().slice(1..4).on_host().read(<[u32]>::to_vec),
            [2, 3, 9]
        );
    }

    #[test]
    fn a_device_span_is_a_plain_pointer_and_length() {
        assert_eq!(bytemuck::cast::<_, [u64; 2]>(device_span()), [4096, 8]);
    }

    #[test]
    fn empty_spans_work_on_the_host() {
        SpanMut::<u32>::default().on_host().fill(0);
        assert!(device_span().first(0).on_host().read(<[u32]>::is_empty));
    }

    #[test]
    #[should_panic(expected = "the host cannot touch device memory")]
    fn the_host_cannot_read_a_device_span() {
        device_span().on_host();
    }
}
