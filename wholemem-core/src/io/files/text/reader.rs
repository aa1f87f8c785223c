//! The second pass over a text file, which parses the numbers of some rows.

use super::number::{self, Parsed};
use super::records::{DataLines, Records};
use super::{BATCH_FIELDS, Text};
use crate::backend::Fit;
use crate::backend::ops::convert_slice;
use crate::base::{DType, Element, RowFormat};
use crate::{Error, Result};
use std::fs::File;
use std::ops::Range;
use std::sync::Arc;
use wholemem_comm::{ensure, error};

/// The most characters of a bad field that an error shows.
const MAX_SHOWN_CHARS: usize = 40;

/// Parses a field. The flag says whether the file has decimal commas.
type Parser<T> = fn(&[u8], bool) -> Parsed<T>;

/// Reads rows in ascending order.
pub(in crate::io::files) struct TextReader<'a> {
    text: &'a Text,
    lines: DataLines,
    /// The row that the next line holds.
    next_row: u64,
}

/// Some parsed rows.
struct Batch<T> {
    values: Vec<T>,
    /// The number of each row's line, for errors.
    line_numbers: Vec<u64>,
}

impl<'a> TextReader<'a> {
    pub(super) fn new(text: &'a Text, file: &Arc<File>) -> Result<Self> {
        Ok(Self {
            text,
            lines: text.layout.data_lines(file)?,
            next_row: 0,
        })
    }

    /// Moves forward to the line of `row`.
    fn seek(&mut self, row: u64) -> Result<()> {
        while self.next_row <= row {
            ensure!(self.lines.advance()?, Io, "the file ends early");
            self.next_row += 1;
        }
        Ok(())
    }

    /// Skips some of the rows before `row`. Returns false once there is nothing left to skip.
    pub fn approach(&mut self, row: u64) -> Result<bool> {
        if self.next_row >= row {
            return Ok(false);
        }
        let step_end = row.min(self.next_row + self.text.layout.rows_per_step());
        self.seek(step_end - 1)?;
        Ok(true)
    }

    /// Reads the ascending `runs` of rows into `out`, as `dtype`.
    pub fn read(&mut self, runs: &[Range<u64>], dtype: DType, out: &mut [u8]) -> Result<()> {
        if self.text.default_dtype {
            self.read_with(number::parse_default, runs, dtype, out)
        } else if dtype.is_float() {
            self.read_with(number::parse_float, runs, dtype, out)
        } else {
            self.read_with(number::parse_integer, runs, dtype, out)
        }
    }

    fn read_with<T: Element>(
        &mut self,
        parse: Parser<T>,
        runs: &[Range<u64>],
        dtype: DType,
        out: &mut [u8],
    ) -> Result<()> {
        let dim = self.text.layout.columns.len();
        let batch_rows = BATCH_FIELDS.div_ceil(dim);
        let mut rows = runs.iter().cloned().flatten();
        for batch_out in out.chunks_mut(batch_rows * RowFormat::new(dim, dtype).bytes()) {
            let batch = self.parse_rows(parse, rows.by_ref().take(batch_rows))?;
            let values = batch.values.as_slice();
            if let Some(misfit) = Fit::Whole.first_misfit(values.into(), dtype) {
                let line = batch.line_numbers[misfit.index / dim];
                return Err(misfit.error(format_args!("line {line}")));
            }
            convert_slice(bytemuck::cast_slice(values), T::DTYPE, batch_out, dtype);
        }
        Ok(())
    }

    fn parse_rows<T>(
        &mut self,
        parse: Parser<T>,
        rows: impl Iterator<Item = u64>,
    ) -> Result<Batch<T>> {
        let layout = &self.text.layout;
        let mut values = Vec::new();
        let mut line_numbers = Vec::new();
        for row in rows {
            self.seek(row)?;
            let line = self.lines.current();
            // The scan has checked this, but the file may have been rewritten since.
            line.check_width(layout.width)?;
            line_numbers.push(line.number);
            for &column in &layout.columns {
                match parse(line.field(column), self.text.decimal_comma) {
                    Ok(value) => values.push(value),
                    Err(problem) => return Err(bad_field(line, column, problem)),
                }
            }
        }
        Ok(Batch {
            values,
            line_numbers,
        })
    }
}

fn bad_field(line: &Records, column: usize, problem: &str) -> Error {
    let field = String::from_utf8_lossy(line.field(column));
    let shown: String = field.chars().take(MAX_SHOWN_CHARS).collect();
    error!(
        InvalidInput,
        "line {}, field {}: {shown:?} {problem}",
        line.number,
        column + 1
    )
}
