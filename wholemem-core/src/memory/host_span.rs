//! Spans that are known to lie in host memory. Every access is checked against the length.
//!
//! These are plain accesses, which must not race with a write. A table's rows may be written at any
//! time, so the back end moves them by other means.

use bytemuck::Pod;
use std::marker::PhantomData;
use std::ops::Range;
use std::sync::atomic::{AtomicU32, AtomicU64};

/// Values that the host may read.
#[derive(Clone, Copy)]
pub(crate) struct HostSpan<T> {
    address: u64,
    len: usize,
    element: PhantomData<fn() -> T>,
}

/// Values that the host may read and write.
#[derive(Clone, Copy)]
pub(crate) struct HostSpanMut<T>(HostSpan<T>);

impl<T: Pod> HostSpan<T> {
    /// # Safety
    /// `len` aligned values lie at `address`, in host memory, for as long as the span is used.
    #[inline(always)]
    pub unsafe fn from_raw(address: u64, len: usize) -> Self {
        Self {
            address,
            len,
            element: PhantomData,
        }
    }

    #[inline(always)]
    pub fn address(self) -> u64 {
        self.address
    }

    #[inline(always)]
    pub fn len(self) -> usize {
        self.len
    }

    #[inline(always)]
    pub fn is_null(self) -> bool {
        self.address == 0
    }

    #[inline(always)]
    pub fn slice(self, range: Range<usize>) -> Self {
        assert!(range.start <= range.end && range.end <= self.len);
        Self {
            address: self.address + (range.start * size_of::<T>()) as u64,
            len: range.len(),
            element: PhantomData,
        }
    }

    #[inline(always)]
    pub fn first(self, len: usize) -> Self {
        self.slice(0..len)
    }

    #[inline(always)]
    fn pointer(self, i: usize) -> *mut T {
        assert!(i < self.len);
        (self.address as *mut T).wrapping_add(i)
    }

    #[inline(always)]
    pub fn get(self, i: usize) -> T {
        // SAFETY: inside the span.
        unsafe { self.pointer(i).read() }
    }

    /// Lends the values as a slice. Nobody may write them meanwhile.
    #[inline(always)]
    pub fn read<R>(self, work: impl FnOnce(&[T]) -> R) -> R {
        if self.len == 0 {
            return work(&[]);
        }
        // SAFETY: the whole span, and the slice does not outlive the call.
        work(unsafe { std::slice::from_raw_parts(self.pointer(0), self.len) })
    }

    /// The number of leading values for which `before` holds, where it fails for all the rest.
    pub fn partition_point(self, before: impl Fn(T) -> bool) -> usize {
        self.read(|values| values.partition_point(|&value| before(value)))
    }
}

impl<T: Pod> HostSpanMut<T> {
    /// # Safety
    /// As for [`HostSpan::from_raw`], and the values may be written.
    #[inline(always)]
    pub unsafe fn from_raw(address: u64, len: usize) -> Self {
        // SAFETY: passed on from the caller.
        Self(unsafe { HostSpan::from_raw(address, len) })
    }

    /// The same values, to be read only.
    #[inline(always)]
    pub fn shared(self) -> HostSpan<T> {
        self.0
    }

    #[inline(always)]
    pub fn address(self) -> u64 {
        self.0.address
    }

    #[inline(always)]
    pub fn len(self) -> usize {
        self.0.len
    }

    #[inline(always)]
    pub fn is_null(self) -> bool {
        self.0.is_null()
    }

    #[inline(always)]
    pub fn slice(self, range: Range<usize>) -> Self {
        Self(self.0.slice(range))
    }

    #[inline(always)]
    pub fn first(self, len: usize) -> Self {
        Self(self.0.first(len))
    }

    #[inline(always)]
    pub fn get(self, i: usize) -> T {
        self.0.get(i)
    }

    /// As [`HostSpan::read`].
    #[inline(always)]
    pub fn read<R>(self, work: impl FnOnce(&[T]) -> R) -> R {
        self.0.read(work)
    }

    #[inline(always)]
    pub fn set(self, i: usize, value: T) {
        // SAFETY: inside the span, which is writable.
        unsafe { self.0.pointer(i).write(value) }
    }

    /// Sets every byte.
    #[inline]
    pub fn fill(self, byte: u8) {
        if self.len() > 0 {
            // SAFETY: the whole span, which is writable.
            unsafe { self.0.pointer(0).write_bytes(byte, self.len()) }
        }
    }

    /// Lends the values as a slice. Nobody else may touch them meanwhile.
    #[inline(always)]
    pub fn write<R>(self, work: impl FnOnce(&mut [T]) -> R) -> R {
        if self.len() == 0 {
            return work(&mut []);
        }
        // SAFETY: the whole span, which is writable, and the slice does not outlive the call.
        work(unsafe { std::slice::from_raw_parts_mut(self.0.pointer(0), self.len()) })
    }
}

impl HostSpanMut<u32> {
    #[inline(always)]
    pub fn atomic(&self, i: usize) -> &AtomicU32 {
        // SAFETY: inside the span, aligned and writable.
        unsafe { AtomicU32::from_ptr(self.0.pointer(i)) }
    }
}

impl HostSpanMut<u64> {
    #[inline(always)]
    pub fn atomic(&self, i: usize) -> &AtomicU64 {
        // SAFETY: inside the span, aligned and writable.
        unsafe { AtomicU64::from_ptr(self.0.pointer(i)) }
    }
}
