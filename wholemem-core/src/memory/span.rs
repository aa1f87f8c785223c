//! A typed range of host or device memory, which kernels receive as it is.

use bytemuck::{Pod, Zeroable};
use std::marker::PhantomData;
use std::ops::Range;
use std::sync::atomic::{AtomicU32, AtomicU64};

/// An address and a length. The default is null, which operations read as "absent".
///
/// Every access is checked against the length. That the memory is live, and is host memory where the
/// host touches it, is the promise of whoever made the span; spans never leave this crate.
#[repr(C)]
#[derive(Debug)]
pub(crate) struct Span<T> {
    address: u64,
    len: usize,
    element: PhantomData<fn() -> T>,
}

impl<T> Clone for Span<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Span<T> {}

impl<T> Default for Span<T> {
    fn default() -> Self {
        Self {
            address: 0,
            len: 0,
            element: PhantomData,
        }
    }
}

// SAFETY: two integers without padding; zeros are the null span.
unsafe impl<T> Zeroable for Span<T> {}
// SAFETY: as above.
unsafe impl<T: 'static> Pod for Span<T> {}

impl<T: Pod> Span<T> {
    /// # Safety
    /// `len` aligned values lie at `address` for as long as the span, or one made from it, is used.
    #[inline(always)]
    pub unsafe fn from_raw(address: u64, len: usize) -> Self {
        Self {
            address,
            len,
            element: PhantomData,
        }
    }

    /// A span to be read while `values` stays borrowed.
    pub fn of(values: &[T]) -> Self {
        Self {
            address: values.as_ptr() as u64,
            len: values.len(),
            element: PhantomData,
        }
    }

    /// A span to be read and written while `values` stays borrowed.
    pub fn of_mut(values: &mut [T]) -> Self {
        Self {
            address: values.as_mut_ptr() as u64,
            len: values.len(),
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
            ..self
        }
    }

    #[inline(always)]
    pub fn first(self, len: usize) -> Self {
        self.slice(0..len)
    }

    /// The elements of `rows`, each `width` long.
    pub fn rows(self, rows: Range<usize>, width: usize) -> Self {
        self.slice(rows.start * width..rows.end * width)
    }

    pub fn cast<U: Pod>(self) -> Span<U> {
        Span {
            address: self.address,
            len: self.len * size_of::<T>() / size_of::<U>(),
            element: PhantomData,
        }
    }

    pub fn bytes(self) -> Span<u8> {
        self.cast()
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

    #[inline(always)]
    pub fn set(self, i: usize, value: T) {
        // SAFETY: inside the span.
        unsafe { self.pointer(i).write(value) }
    }

    /// Sets every byte.
    #[inline]
    pub fn fill(self, byte: u8) {
        if self.len > 0 {
            // SAFETY: the whole span.
            unsafe { self.pointer(0).write_bytes(byte, self.len) }
        }
    }

    /// Copies all of `from` to the start of this span.
    #[inline(always)]
    pub fn copy_from(self, from: Self) {
        assert!(from.len <= self.len);
        if from.len > 0 {
            // SAFETY: inside both spans.
            unsafe { (self.address as *mut T).copy_from(from.address as *const T, from.len) }
        }
    }

    /// Lends the values as a slice. Nobody may write them meanwhile.
    #[inline(always)]
    pub fn read<R>(self, work: impl FnOnce(&[T]) -> R) -> R {
        work(if self.len == 0 {
            &[]
        } else {
            // SAFETY: the whole span, and the slice does not outlive the call.
            unsafe { std::slice::from_raw_parts(self.pointer(0), self.len) }
        })
    }

    /// Lends the values as a slice. Nobody else may touch them meanwhile.
    #[inline(always)]
    pub fn write<R>(self, work: impl FnOnce(&mut [T]) -> R) -> R {
        if self.len == 0 {
            return work(&mut []);
        }
        // SAFETY: the whole span, and the slice does not outlive the call.
        work(unsafe { std::slice::from_raw_parts_mut(self.pointer(0), self.len) })
    }

    #[inline(always)]
    pub fn write_with(self, from: Self, convert: fn(&[T], &mut [T])) {
        from.read(|from| self.write(|to| convert(from, to)));
    }

    pub fn partition_point(self, before: impl Fn(T) -> bool) -> usize {
        self.read(|values| values.partition_point(|&value| before(value)))
    }
}

impl Span<u32> {
    #[inline(always)]
    pub fn atomic(&self, i: usize) -> &AtomicU32 {
        // SAFETY: inside the span, and aligned.
        unsafe { AtomicU32::from_ptr(self.pointer(i)) }
    }
}

impl Span<u64> {
    #[inline(always)]
    pub fn atomic(&self, i: usize) -> &AtomicU64 {
        // SAFETY: inside the span, and aligned.
        unsafe { AtomicU64::from_ptr(self.pointer(i)) }
    }
}
