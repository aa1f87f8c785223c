//! Writes decoded columns into rows.

use super::decode::{Batch, Values};
use crate::Result;
use crate::backend::ops::{RowsMut, convert_slice};
use crate::backend::{Array, BulkCopy, Fit, HostBuffer, Queue, Staging};
use crate::base::{DType, RowFormat};
use crate::io::files::part::Part;
use crate::memory::SpanMut;
use std::marker::PhantomData;
use std::time::Duration;

/// The rows that a read fills. Several threads write to them at once, each to its own columns or
/// rows, which is why this holds a span and not a slice.
#[derive(Clone, Copy)]
pub(super) struct RowBuffer<'a> {
    bytes: SpanMut<u8>,
    dtype: DType,
    row_bytes: usize,
    borrowed: PhantomData<&'a mut [u8]>,
}

impl<'a> RowBuffer<'a> {
    /// `bytes` is to hold rows of `part`.
    pub fn new(bytes: &'a mut [u8], part: &Part) -> Self {
        Self {
            bytes: SpanMut::of(bytes),
            dtype: part.dtype(),
            row_bytes: part.row_bytes(),
            borrowed: PhantomData,
        }
    }

    /// A writer of `width` columns from `first_column` on, which starts in the row `first_row`.
    pub fn writer(self, first_row: usize, first_column: usize, width: usize) -> ColumnWriter<'a> {
        ColumnWriter {
            output: self,
            next_row: first_row,
            first_column,
            width,
            buffer: HostBuffer::default(),
        }
    }
}

/// Writes the values of one leaf to consecutive rows of the output.
pub(super) struct ColumnWriter<'a> {
    output: RowBuffer<'a>,
    next_row: usize,
    first_column: usize,
    /// The values that the leaf has in each row.
    width: usize,
    buffer: HostBuffer,
}

impl ColumnWriter<'_> {
    /// Casts `batch` to the output's dtype, and writes it. `name` is the leaf's, for errors.
    pub fn write(&mut self, batch: &Batch, name: &str) -> Result<()> {
        let output = self.output;
        let values = as_array(&batch.values);
        if let Some(misfit) = Fit::Whole.first_misfit(values, output.dtype) {
            let row = batch.rows.start + (misfit.index / self.width) as u64;
            return Err(misfit.error(format_args!("row {row} of the column {name:?}")));
        }

        let cast = self.buffer.take(values.len(), output.dtype)?;
        values.bytes.on_host().read(|from| {
            cast.bytes
                .on_host()
                .write(|to| convert_slice(from, values.dtype, to, output.dtype))
        });

        let count = batch.row_count();
        let rows = self.next_row..self.next_row + count;
        self.next_row = rows.end;
        let whole_rows = output.bytes.rows(rows, output.row_bytes);
        let column_offset = self.first_column * output.dtype.size();
        let cells = whole_rows.slice(column_offset..whole_rows.len());
        let to = RowsMut::strided(
            cells,
            output.row_bytes,
            RowFormat::new(self.width, output.dtype),
        );
        let host = Queue::new(
            None,
            Staging::default(),
            BulkCopy::default(),
            Duration::ZERO,
        )?;
        host.copy_rows(cast.shared().dense(self.width), to, count)
    }
}

fn as_array(values: &Values) -> Array<'_> {
    match values {
        Values::Bool(values) => values.into(),
        Values::I32(values) => values.into(),
        Values::I64(values) => values.into(),
        Values::F16(values) => values.into(),
        Values::F32(values) => values.into(),
        Values::F64(values) => values.into(),
    }
}
