//! Reads the rows of a plain array, and decodes them to the part's dtype.

use super::Plain;
use crate::base::{DType, windows};
use crate::io::files::each;
use crate::io::files::npz::Inflater;
use crate::io::files::part::Part;
use crate::memory::SpanMut;
use crate::{ErrorKind, Result};
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use wholemem_comm::{Context, ensure};

/// The bytes that one thread reads at a time.
const TASK_BYTES: usize = 2 << 20;
/// A column-major array takes one read for each column, so its tasks are larger.
const COLUMN_MAJOR_TASK_BYTES: usize = 4 * TASK_BYTES;

/// Consecutive rows that are read together.
struct Task<'a> {
    first_row: u64,
    out: &'a mut [u8],
}

impl Plain {
    /// Where `row` starts in a row-major array.
    pub fn position(&self, row: u64, dim: usize) -> u64 {
        self.offset + row * (dim * self.element_bytes) as u64
    }

    /// The bytes that elements take in the file, if they take `decoded_bytes` as `dtype`.
    fn stored_bytes(&self, decoded_bytes: usize, dtype: DType) -> usize {
        decoded_bytes / dtype.size() * self.element_bytes
    }

    /// The start of `buffer`, into which its elements are read before they are decoded.
    pub fn stored_part(&self, buffer: SpanMut<u8>, dtype: DType) -> SpanMut<u8> {
        buffer.first(self.stored_bytes(buffer.len(), dtype))
    }

    /// Decodes the elements in [`Plain::stored_part`] in place, so that they fill `buffer`.
    /// `first_row` is the number of the buffer's first row in the part.
    pub fn decode(&self, buffer: SpanMut<u8>, part: &Part, first_row: u64) -> Result<()> {
        buffer
            .on_host()
            .write(|buffer| self.decode_bytes(buffer, part, first_row))
    }

    fn decode_bytes(&self, buffer: &mut [u8], part: &Part, first_row: u64) -> Result<()> {
        if self.big_endian {
            let stored_bytes = self.stored_bytes(buffer.len(), part.dtype());
            for element in buffer[..stored_bytes].chunks_exact_mut(self.element_bytes) {
                element.reverse();
            }
        }
        match self.unsigned_bytes {
            Some(8) => check_fits_int64(buffer, part.dim(), first_row)?,
            Some(stored_size) => zero_extend(buffer, stored_size, part.dtype().size()),
            None => {}
        }
        Ok(())
    }

    /// Reads the `runs` of rows into `out`, back to back, on several threads.
    pub fn read(
        &self,
        file: &File,
        part: &Part,
        runs: &[Range<u64>],
        out: &mut [u8],
    ) -> Result<()> {
        let read_at = |position, to: &mut [u8]| {
            file.read_exact_at(to, position)
                .context(ErrorKind::Io, "reading")
        };
        let tasks = self.split_into_tasks(part, runs, out);
        each(tasks, |task| self.run(task, part, read_at))?;
        Ok(())
    }

    /// As [`Plain::read`], for a deflated member of an `.npz` file. That takes one thread.
    pub(in crate::io::files) fn read_deflated(
        &self,
        inflater: &mut Inflater,
        part: &Part,
        runs: &[Range<u64>],
        out: &mut [u8],
    ) -> Result<()> {
        for task in self.split_into_tasks(part, runs, out) {
            self.run(task, part, |position, to| inflater.read_at(position, to))?;
        }
        Ok(())
    }

    fn split_into_tasks<'a>(
        &self,
        part: &Part,
        runs: &[Range<u64>],
        mut out: &'a mut [u8],
    ) -> Vec<Task<'a>> {
        let row_bytes = part.row_bytes();
        let task_bytes = if self.by_column {
            COLUMN_MAJOR_TASK_BYTES
        } else {
            TASK_BYTES
        };
        let mut tasks = Vec::new();
        for run in runs {
            let run_len = (run.end - run.start) as usize;
            for window in windows(run_len, task_bytes / row_bytes) {
                let (task_out, rest) = out.split_at_mut(window.len() * row_bytes);
                out = rest;
                tasks.push(Task {
                    first_row: run.start + window.start as u64,
                    out: task_out,
                });
            }
        }
        tasks
    }

    /// `read_at` fills a buffer with the bytes at a position.
    fn run(
        &self,
        task: Task,
        part: &Part,
        mut read_at: impl FnMut(u64, &mut [u8]) -> Result<()>,
    ) -> Result<()> {
        let stored_bytes = self.stored_bytes(task.out.len(), part.dtype());
        let stored = &mut task.out[..stored_bytes];
        if self.by_column {
            self.read_columns(part, task.first_row, stored, read_at)?;
        } else {
            read_at(self.position(task.first_row, part.dim()), stored)?;
        }
        self.decode_bytes(task.out, part, task.first_row)
    }

    /// Fills `out` with rows of a column-major array, one column at a time.
    fn read_columns(
        &self,
        part: &Part,
        first_row: u64,
        out: &mut [u8],
        mut read_at: impl FnMut(u64, &mut [u8]) -> Result<()>,
    ) -> Result<()> {
        let dim = part.dim();
        let size = self.element_bytes;
        let mut values = vec![0; out.len() / dim];
        for column in 0..dim {
            let first_element = column as u64 * part.rows() + first_row;
            read_at(self.offset + first_element * size as u64, &mut values)?;
            let cells = out.chunks_exact_mut(size).skip(column).step_by(dim);
            for (cell, value) in cells.zip(values.chunks_exact(size)) {
                cell.copy_from_slice(value);
            }
        }
        Ok(())
    }
}

/// Checks that rows of uint64 mean the same when they are read as int64.
fn check_fits_int64(rows: &[u8], dim: usize, first_row: u64) -> Result<()> {
    let (elements, _) = rows.as_chunks::<8>();
    for (index, &element) in elements.iter().enumerate() {
        let value = u64::from_le_bytes(element);
        ensure!(
            value <= i64::MAX as u64,
            InvalidInput,
            "row {} holds {value}, which does not fit int64",
            first_row + (index / dim) as u64
        );
    }
    Ok(())
}

/// Widens the unsigned elements at the start of `buffer` from `narrow` to `wide` bytes each.
fn zero_extend(buffer: &mut [u8], narrow: usize, wide: usize) {
    // Going backwards, no element is overwritten before it has moved.
    for index in (0..buffer.len() / wide).rev() {
        let from = index * narrow;
        let to = index * wide;
        buffer.copy_within(from..from + narrow, to);
        buffer[to + narrow..to + wide].fill(0);
    }
}
