//! The caller's arrays, in host or device memory.

use crate::backend::Queue;
use crate::backend::ops::{Rows, Typed};
use crate::memory::{Allocation, Span, check_available};
use crate::{DType, Element, Group, Result};
use std::marker::PhantomData;
use std::ops::Range;
use wholemem_comm::{ensure, error};

/// A vector of zeros, or an error where `vec!` would abort.
pub(crate) fn zeroed<T: bytemuck::Zeroable>(len: usize) -> Result<Vec<T>> {
    let bytes = len.saturating_mul(size_of::<T>());
    if bytes >= 1 << 30 {
        check_available(bytes as u64)?;
    }
    bytemuck::try_zeroed_vec(len)
        .map_err(|()| error!(OutOfMemory, "cannot allocate {bytes} bytes of host memory"))
}

/// `0..len` in consecutive pieces of `size`.
pub(crate) fn windows(len: usize, size: usize) -> impl Iterator<Item = Range<usize>> + Clone {
    (0..len)
        .step_by(size.max(1))
        .map(move |start| start..len.min(start + size.max(1)))
}

/// Elements to be read, back to back. Slices, vectors and [`DeviceBuffer`]s convert into it.
#[derive(Clone, Copy, Debug)]
pub struct Array<'a> {
    pub(crate) bytes: Span<u8>,
    pub(crate) dtype: DType,
    pub(crate) gpu: Option<usize>,
    borrowed: PhantomData<&'a [u8]>,
}

/// Elements to be written, back to back. Slices, vectors and [`DeviceBuffer`]s convert into it.
#[derive(Debug)]
pub struct ArrayMut<'a>(pub(crate) Array<'a>);

impl Array<'_> {
    /// Memory that something else owns: on the host, or on the GPU with the ordinal `gpu`.
    ///
    /// # Safety
    /// `len` aligned elements lie at `address`. They stay there, unchanged, during each call that gets
    /// the array and, on a GPU, until the call's stream has passed its work.
    pub unsafe fn from_raw(address: u64, len: usize, dtype: DType, gpu: Option<usize>) -> Self {
        // SAFETY: passed on from the caller.
        Self::over(
            unsafe { Span::from_raw(address, len * dtype.size()) },
            dtype,
            gpu,
        )
    }

    pub(crate) fn over(bytes: Span<u8>, dtype: DType, gpu: Option<usize>) -> Self {
        Self {
            bytes,
            dtype,
            gpu,
            borrowed: PhantomData,
        }
    }

    pub(crate) fn empty(dtype: DType) -> Self {
        Self::over(Span::default(), dtype, None)
    }

    /// Elements in `queue`'s own memory.
    pub(crate) fn in_queue(bytes: Span<u8>, dtype: DType, queue: &Queue) -> Self {
        Self::over(
            bytes,
            dtype,
            queue.stream().map(|stream| stream.gpu().ordinal),
        )
    }

    pub(crate) fn len(&self) -> usize {
        self.bytes.len() / self.dtype.size()
    }

    /// Some of its rows, each of `dim` elements.
    pub(crate) fn rows(&self, rows: Range<usize>, dim: usize) -> Self {
        Self {
            bytes: self.bytes.rows(rows, dim * self.dtype.size()),
            ..*self
        }
    }

    pub(crate) fn dense(&self, dim: usize) -> Typed {
        Rows::dense(self.bytes, dim * self.dtype.size()).of(self.dtype)
    }

    /// The queue that can touch it: `queue` itself, or the CPU's.
    pub(crate) fn queue(&self, queue: &Queue) -> Queue {
        if self.gpu.is_some() {
            *queue
        } else {
            queue.host()
        }
    }

    /// Whether it lies in `queue`'s own memory.
    pub(crate) fn is_in(&self, queue: &Queue) -> bool {
        self.gpu.is_some() == queue.gpu().is_some()
    }

    pub(crate) fn check_device(&self, what: &str, queue: &Queue) -> Result<()> {
        let Some(theirs) = self.gpu else {
            return Ok(());
        };
        let Some(ours) = queue.stream().map(|stream| stream.gpu().ordinal) else {
            return Err(error!(
                InvalidInput,
                "the {what} are on GPU {theirs}, but the group runs on the CPU"
            ));
        };
        ensure!(
            ours == theirs,
            InvalidInput,
            "the {what} are on GPU {theirs}, but this rank uses GPU {ours}"
        );
        Ok(())
    }
}

impl ArrayMut<'_> {
    /// As [`Array::from_raw`].
    ///
    /// # Safety
    /// As there, and nothing else touches the elements meanwhile.
    pub unsafe fn from_raw(address: u64, len: usize, dtype: DType, gpu: Option<usize>) -> Self {
        // SAFETY: passed on from the caller.
        Self(unsafe { Array::from_raw(address, len, dtype, gpu) })
    }
}

impl<'a, T: Element> From<&'a [T]> for Array<'a> {
    fn from(values: &'a [T]) -> Self {
        Self::over(Span::of(bytemuck::cast_slice(values)), T::DTYPE, None)
    }
}

impl<'a, T: Element> From<&'a Vec<T>> for Array<'a> {
    fn from(values: &'a Vec<T>) -> Self {
        values[..].into()
    }
}

impl<'a, T: Element, const N: usize> From<&'a [T; N]> for Array<'a> {
    fn from(values: &'a [T; N]) -> Self {
        values[..].into()
    }
}

impl<'a, T: Element> From<&'a mut [T]> for ArrayMut<'a> {
    fn from(values: &'a mut [T]) -> Self {
        // SAFETY: borrowed for 'a. Only 0 and 1 are ever written as a bool.
        unsafe { Self::from_raw(values.as_mut_ptr() as u64, values.len(), T::DTYPE, None) }
    }
}

impl<'a, T: Element> From<&'a mut Vec<T>> for ArrayMut<'a> {
    fn from(values: &'a mut Vec<T>) -> Self {
        values.as_mut_slice().into()
    }
}

impl<'a> From<&'a mut ArrayMut<'_>> for ArrayMut<'a> {
    fn from(array: &'a mut ArrayMut<'_>) -> Self {
        Self(array.0)
    }
}

/// Elements in the memory that a group computes in: its GPU's, or the host's for a group on CPUs.
pub struct DeviceBuffer<T> {
    block: Allocation,
    len: usize,
    queue: Queue,
    element: PhantomData<T>,
}

impl<T: Element> DeviceBuffer<T> {
    /// `len` zeros.
    pub fn zeros(group: &Group, len: usize) -> Result<Self> {
        Self::allocate(group.queue(), len)
    }

    fn allocate(queue: Queue, len: usize) -> Result<Self> {
        let block = Allocation::new(
            queue.space(),
            len.saturating_mul(size_of::<T>()).min(isize::MAX as usize),
        )?;
        queue.fill(block.bytes(), 0).and_then(|()| queue.drain())?;
        Ok(Self {
            block,
            len,
            queue,
            element: PhantomData,
        })
    }

    /// A copy of `values`.
    pub fn from_slice(group: &Group, values: &[T]) -> Result<Self> {
        let buffer = Self::zeros(group, values.len())?;
        buffer
            .queue
            .upload(Array::from(values).bytes, buffer.block.bytes())?;
        buffer.queue.drain().map(|()| buffer)
    }

    /// Makes it `len` elements long, to be filled again: what they hold is not defined. Its memory never
    /// shrinks and grows with room to spare, so batches of varying size soon stop allocating.
    pub fn reuse(&mut self, len: usize) -> Result<()> {
        if len > self.block.bytes().len() / size_of::<T>() {
            *self = Self::allocate(self.queue, len.saturating_add(len / 4))?;
        }
        self.len = len;
        Ok(())
    }

    /// A copy of the elements, after the work in the default stream.
    pub fn to_vec(&self) -> Result<Vec<T>> {
        let mut values = zeroed(self.len)?;
        self.queue
            .download(Array::from(self).bytes, ArrayMut::from(&mut values).0.bytes)?;
        Ok(values)
    }

    /// The address of the first element, for the caller's own kernels.
    pub fn address(&self) -> u64 {
        self.block.bytes().address()
    }
}

impl<'a, T: Element> From<&'a DeviceBuffer<T>> for Array<'a> {
    fn from(buffer: &'a DeviceBuffer<T>) -> Self {
        Self::in_queue(
            buffer.block.bytes().first(buffer.len * size_of::<T>()),
            T::DTYPE,
            &buffer.queue,
        )
    }
}

impl<'a, T: Element> From<&'a mut DeviceBuffer<T>> for ArrayMut<'a> {
    fn from(buffer: &'a mut DeviceBuffer<T>) -> Self {
        Self(Array::from(&*buffer))
    }
}
