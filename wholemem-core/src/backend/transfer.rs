//! Copies between arrays, wherever they lie and whatever their types.

use super::{Array, ArrayMut, Output, Queue};
use crate::Result;
use crate::base::{DType, Element, RowFormat, windows};
use crate::memory::{SpanMut, zeroed};

/// The most that passes through working memory at once.
pub(crate) const WINDOW_BYTES: usize = 32 << 20;

/// Host memory that is aligned for any element.
#[derive(Default)]
pub(crate) struct HostBuffer(Vec<u64>);

impl HostBuffer {
    /// An array of `len` elements, which is valid until the next call.
    pub fn take(&mut self, len: usize, dtype: DType) -> Result<Output<'_>> {
        self.take_rows(len, RowFormat::new(1, dtype))
    }

    /// As [`HostBuffer::take`], for rows that may be encoded.
    pub fn take_rows(&mut self, count: usize, format: RowFormat) -> Result<Output<'_>> {
        let bytes = count * format.bytes();
        let words = bytes.div_ceil(size_of::<u64>());
        if self.0.len() < words {
            self.0 = zeroed(words)?;
        }
        let span = SpanMut::of(&mut self.0).bytes().first(bytes);
        Ok(Output::of_rows(span, format, None))
    }
}

impl Queue {
    /// Copies rows of `dim` elements, into the format of `to`. Host memory is free again on return.
    pub fn transfer(&self, from: Array, to: Output, dim: usize) -> Result<()> {
        let casts = !from.format(dim).copies_as(to.format(dim));
        if from.gpu.is_some() == to.gpu.is_some() {
            let queue = from.queue(self);
            if casts {
                queue.copy_rows(from.dense(dim), to.dense(dim), from.len() / dim)
            } else {
                queue.copy(from.bytes, to.bytes)
            }
        } else if casts {
            self.transfer_through_buffer(from, to, dim)
        } else if from.gpu.is_some() {
            self.download(from.bytes, to.bytes)
        } else {
            self.upload(from.bytes, to.bytes)?;
            Ok(())
        }
    }

    /// A copy of `from` on the host, cast to `T`.
    pub fn cast_to_vec<T: Element>(self, from: Array) -> Result<Vec<T>> {
        let mut values = zeroed(from.len())?;
        self.transfer(from, ArrayMut::from(&mut values).0, 1)?;
        Ok(values)
    }

    /// Copies between the host and the GPU. The host casts, so the GPU needs no memory for it.
    fn transfer_through_buffer(&self, from: Array, to: Output, dim: usize) -> Result<()> {
        let from_gpu = from.gpu.is_some();
        let gpu_format = if from_gpu {
            from.format(dim)
        } else {
            to.format(dim)
        };
        let window_rows = WINDOW_BYTES / gpu_format.bytes();
        let mut buffer = HostBuffer::default();
        for window in windows(from.len() / dim, window_rows) {
            let staged = buffer.take_rows(window.len(), gpu_format)?;
            let from = from.rows(window.clone(), dim);
            let to = to.rows(window, dim);
            if from_gpu {
                self.download(from.bytes, staged.bytes)?;
                self.transfer(staged.shared(), to, dim)?;
            } else {
                self.transfer(from, staged, dim)?;
                self.upload(staged.bytes.shared(), to.bytes)?;
            }
        }
        Ok(())
    }
}
