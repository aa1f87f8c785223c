//! Copies between arrays, wherever they lie and whatever their types.

use crate::backend::Queue;
use crate::backend::array::{windows, zeroed};
use crate::memory::Span;
use crate::{Array, DType, Result};

/// The most that passes through working memory at once.
pub(crate) const WINDOW_BYTES: usize = 32 << 20;

/// Host memory that is aligned for any element.
#[derive(Default)]
pub(crate) struct HostBuffer(Vec<u64>);

impl HostBuffer {
    /// Room for `len` elements, valid until the next call.
    pub fn room(&mut self, len: usize, dtype: DType) -> Result<Array<'_>> {
        let bytes = len * dtype.size();
        if self.0.len() < bytes.div_ceil(8) {
            self.0 = zeroed(bytes.div_ceil(8))?;
        }
        Ok(Array::over(
            Span::of_mut(&mut self.0).bytes().first(bytes),
            dtype,
            None,
        ))
    }
}

impl Queue {
    /// Copies rows of `dim` elements, with a cast. Host memory is done with on return.
    pub fn transfer(&self, from: Array, to: Array, dim: usize) -> Result<()> {
        let rows = from.len() / dim;
        match (
            from.gpu.is_some(),
            to.gpu.is_some(),
            from.dtype.copies_as(to.dtype),
        ) {
            (false, true, true) => self.upload(from.bytes, to.bytes).map(drop),
            (true, false, true) => self.download(from.bytes, to.bytes),
            (a, b, true) if a == b => from.queue(self).copy(from.bytes, to.bytes),
            (a, b, false) if a == b => {
                from.queue(self)
                    .copy_rows(from.dense(dim), to.dense(dim), rows, dim)
            }
            // The cast happens on the host, so the GPU needs no room for it.
            (from_gpu, ..) => {
                let (mut buffer, dtype) = (
                    HostBuffer::default(),
                    if from_gpu { from.dtype } else { to.dtype },
                );
                windows(rows, WINDOW_BYTES / (dim * dtype.size())).try_for_each(|window| {
                    let (from, to, middle) = (
                        from.rows(window.clone(), dim),
                        to.rows(window.clone(), dim),
                        buffer.room(window.len() * dim, dtype)?,
                    );
                    if from_gpu {
                        self.download(from.bytes, middle.bytes)
                            .and_then(|()| self.transfer(middle, to, dim))
                    } else {
                        self.transfer(from, middle, dim)
                            .and_then(|()| self.upload(middle.bytes, to.bytes))
                            .map(drop)
                    }
                })
            }
        }
    }
}
