//! The caller's arrays, in host or device memory.

use super::Queue;
use super::ops::{Rows, RowsMut};
use crate::Result;
use crate::base::{DType, Element, RowFormat};
use crate::memory::{Span, SpanMut};
use std::marker::PhantomData;
use std::ops::Range;
use wholemem_comm::{ensure, error};

/// Elements to be read, back to back. Slices, vectors and [`DeviceBuffer`](crate::DeviceBuffer)s
/// convert into it.
#[derive(Clone, Copy, Debug)]
pub struct Array<'a> {
    pub(crate) bytes: Span<u8>,
    pub(crate) dtype: DType,
    pub(crate) gpu: Option<usize>,
    /// The format of its rows, if they are encoded. A caller's never are.
    encoded: Option<RowFormat>,
    borrowed: PhantomData<&'a [u8]>,
}

/// Elements to be written, back to back. Slices, vectors and
/// [`DeviceBuffer`](crate::DeviceBuffer)s convert into it.
#[derive(Debug)]
pub struct ArrayMut<'a>(pub(crate) Output<'a>);

/// An [`ArrayMut`] inside the crate, where it may be copied and cut into windows.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Output<'a> {
    pub bytes: SpanMut<u8>,
    pub dtype: DType,
    pub gpu: Option<usize>,
    encoded: Option<RowFormat>,
    borrowed: PhantomData<&'a [u8]>,
}

/// The ordinal of the GPU that runs `queue`.
fn gpu_of(queue: &Queue) -> Option<usize> {
    queue.stream().map(|stream| stream.gpu().ordinal)
}

impl Array<'_> {
    /// Memory that something else owns: on the host, or on the GPU with the ordinal `gpu`.
    ///
    /// # Safety
    /// `len` aligned elements lie at `address`. They stay there, unchanged, during each call
    /// that gets the array and, on a GPU, until the call's stream has passed its work.
    pub unsafe fn from_raw(address: u64, len: usize, dtype: DType, gpu: Option<usize>) -> Self {
        // SAFETY: passed on from the caller.
        let bytes = unsafe { Span::from_raw(address, len * dtype.size(), gpu.is_none()) };
        Self::over(bytes, dtype, gpu)
    }

    pub(crate) fn over(bytes: Span<u8>, dtype: DType, gpu: Option<usize>) -> Self {
        Self {
            bytes,
            dtype,
            gpu,
            encoded: None,
            borrowed: PhantomData,
        }
    }

    pub(crate) fn empty(dtype: DType) -> Self {
        Self::over(Span::default(), dtype, None)
    }

    pub(crate) fn len(&self) -> usize {
        let unit = self.unit();
        self.bytes.len() / unit.bytes() * unit.dim
    }

    /// The least of it that can be copied: one element, or one encoded row.
    pub(crate) fn unit(&self) -> RowFormat {
        self.encoded.unwrap_or(RowFormat::new(1, self.dtype))
    }

    /// That of its rows of `dim` elements.
    pub(crate) fn format(&self, dim: usize) -> RowFormat {
        let format = self.encoded.unwrap_or(RowFormat::new(dim, self.dtype));
        assert_eq!(format.dim, dim);
        format
    }

    /// Some of its rows, each of `dim` elements.
    pub(crate) fn rows(&self, rows: Range<usize>, dim: usize) -> Self {
        let bytes = self.bytes.rows(rows, self.format(dim).bytes());
        Self { bytes, ..*self }
    }

    /// The source of a copy of rows of `dim` elements.
    pub(crate) fn dense(&self, dim: usize) -> Rows {
        Rows::dense(self.bytes, self.format(dim))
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
        self.gpu.is_some() == queue.is_gpu()
    }

    /// Refuses all but 32-bit and 64-bit integers that `queue` can get at. `what` names them.
    pub(crate) fn check_integers(&self, what: &str, queue: &Queue) -> Result<()> {
        ensure!(
            matches!(self.dtype, DType::I32 | DType::I64),
            InvalidInput,
            "the {what} must be int32 or int64, not {}",
            self.dtype
        );
        self.check_device(what, queue)
    }

    /// Refuses memory of a GPU that is not `queue`'s. `what` names the elements, in the plural.
    pub(crate) fn check_device(&self, what: &str, queue: &Queue) -> Result<()> {
        let Some(theirs) = self.gpu else {
            return Ok(());
        };
        let Some(ours) = gpu_of(queue) else {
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

/// Each method is that of [`Array`].
impl<'a> Output<'a> {
    pub fn over(bytes: SpanMut<u8>, dtype: DType, gpu: Option<usize>) -> Self {
        Self::of_rows(bytes, RowFormat::new(1, dtype), gpu)
    }

    /// Rows that may be encoded.
    pub fn of_rows(bytes: SpanMut<u8>, format: RowFormat, gpu: Option<usize>) -> Self {
        Self {
            bytes,
            dtype: format.dtype,
            gpu,
            encoded: format.is_encoded().then_some(format),
            borrowed: PhantomData,
        }
    }

    pub fn empty(dtype: DType) -> Self {
        Self::over(SpanMut::default(), dtype, None)
    }

    pub fn in_queue(bytes: SpanMut<u8>, format: RowFormat, queue: &Queue) -> Self {
        Self::of_rows(bytes, format, gpu_of(queue))
    }

    /// The same elements, to be read only.
    pub fn shared(&self) -> Array<'a> {
        Array {
            encoded: self.encoded,
            ..Array::over(self.bytes.shared(), self.dtype, self.gpu)
        }
    }

    pub fn len(&self) -> usize {
        self.shared().len()
    }

    pub fn format(&self, dim: usize) -> RowFormat {
        self.shared().format(dim)
    }

    pub fn rows(&self, rows: Range<usize>, dim: usize) -> Self {
        let bytes = self.bytes.rows(rows, self.format(dim).bytes());
        Self { bytes, ..*self }
    }

    pub fn dense(&self, dim: usize) -> RowsMut {
        RowsMut::dense(self.bytes, self.format(dim))
    }

    pub fn queue(&self, queue: &Queue) -> Queue {
        self.shared().queue(queue)
    }

    pub fn is_in(&self, queue: &Queue) -> bool {
        self.shared().is_in(queue)
    }

    pub fn check_device(&self, what: &str, queue: &Queue) -> Result<()> {
        self.shared().check_device(what, queue)
    }
}

impl ArrayMut<'_> {
    /// As [`Array::from_raw`].
    ///
    /// # Safety
    /// As there, and nothing else touches the elements meanwhile.
    pub unsafe fn from_raw(address: u64, len: usize, dtype: DType, gpu: Option<usize>) -> Self {
        // SAFETY: passed on from the caller.
        let bytes = unsafe { SpanMut::from_raw(address, len * dtype.size(), gpu.is_none()) };
        Self(Output::over(bytes, dtype, gpu))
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
