//! CSV and TSV. A file is read through once to count its rows, and then again up to a rank's last.

mod header;
mod number;
mod records;

use super::Files;
use super::part::{Body, Header};
use crate::backend::fit::Fit;
use crate::backend::ops::convert_slice;
use crate::{Array, DType, Element, Result};
use header::{FirstLine, Role};
use number::Parsed;
use records::{Dialect, Records};
use std::fs::File;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;
use wholemem_comm::{Deadline, ensure, error};

/// Fields that are converted, or passed over, at a time.
const BATCH_FIELDS: usize = 1 << 16;

pub(super) struct Text {
    dialect: Dialect,
    has_header: bool,
    /// The positions of the fields to read.
    columns: Vec<usize>,
    /// The fields of a line.
    width: usize,
    decimal_comma: bool,
    /// Whether the dtype is float32 only because nobody gave one.
    default_dtype: bool,
}

/// What reading a file through tells.
#[derive(Default)]
struct Scan {
    rows: u64,
    decimal_comma: bool,
    content: DefaultHasher,
    /// The first line of empty fields. Spreadsheets end a file with those; before a row it is an error.
    empty_line: Option<u64>,
}

impl Text {
    pub fn open(
        path: &Path,
        file: &Arc<File>,
        tabs: bool,
        gzipped: bool,
        files: &Files,
        cast: Option<DType>,
    ) -> Result<Header> {
        let dtype = files.raw_dtype.or(cast);
        let dialect = Dialect::of(file, tabs, gzipped)?;
        let mut text = Self {
            dialect,
            has_header: false,
            columns: Vec::new(),
            width: 0,
            decimal_comma: false,
            default_dtype: dtype.is_none(),
        };
        let mut records = dialect.records(file);
        ensure!(
            records.next_after_comments()?,
            InvalidInput,
            "it has neither a header nor a row"
        );
        let first = FirstLine::of(&records);
        let second = records.next()?.then_some(&records);
        text.has_header = match files.header {
            Some(header) => header,
            None => match first.role(second, files.names.as_deref())? {
                Role::Header => true,
                Role::Row => false,
                Role::Doubtful(warning) => {
                    files.warn(format!("{}: {warning}", path.display()));
                    false
                }
            },
        };
        let names: Vec<String>;
        (text.columns, names) = first
            .columns(text.has_header, files.names.as_deref())?
            .into_iter()
            .unzip();
        text.width = first.width();
        let column_names = (text.has_header && names.len() > 1).then(|| super::hash_of(&names));
        let scan = text.scan(file)?;
        text.decimal_comma = scan.decimal_comma;
        if let Some(line) = scan.empty_line {
            files.warn(format!(
                "{}: from line {line} on, the fields are empty, and are left out: if those are rows, write nan",
                path.display()
            ));
        }
        Ok(Header {
            shape: vec![scan.rows, text.columns.len() as u64],
            dtype: dtype.unwrap_or(DType::F32),
            column_names,
            fingerprint: scan.content.finish(),
            body: Body::Text(text),
        })
    }

    fn scan(&self, file: &Arc<File>) -> Result<Scan> {
        let mut reader = self.reader(file)?;
        let mut scan = Scan::default();
        while reader.advance()? {
            let records = &reader.records;
            let line = records.line;
            if records.len() > 1 && records.fields().all(<[u8]>::is_empty) {
                scan.empty_line = scan.empty_line.or(Some(line));
                continue;
            }
            let blank_line = records.blank_before.filter(|_| self.width == 1);
            if let Some(gap) = scan.empty_line.or(blank_line) {
                return Err(error!(
                    InvalidInput,
                    "line {gap} is empty, and may stand for a row of missing values: fill it in, or remove it"
                ));
            }
            ensure!(
                records.len() == self.width,
                InvalidInput,
                "line {line} has {} fields, but the first line has {}",
                records.len(),
                self.width
            );
            for field in self.columns.iter().map(|&column| records.field(column)) {
                field.hash(&mut scan.content);
                scan.decimal_comma |=
                    self.dialect.delimiter != b',' && number::has_decimal_comma(field);
            }
            scan.rows += 1;
            if scan
                .rows
                .is_multiple_of(BATCH_FIELDS.div_ceil(self.width) as u64 * 16)
            {
                Deadline::after(Duration::MAX).check_interrupt()?;
            }
        }
        Ok(scan)
    }

    pub fn reader(&self, file: &Arc<File>) -> Result<TextReader<'_>> {
        let mut reader = TextReader {
            text: self,
            records: self.dialect.records(file),
            started: false,
            next_row: 0,
        };
        if self.has_header {
            reader.advance()?;
            reader.next_row = 0;
        }
        Ok(reader)
    }
}

pub(super) struct TextReader<'a> {
    text: &'a Text,
    records: Records,
    started: bool,
    next_row: u64,
}

impl TextReader<'_> {
    /// Moves to the next row. False at the end.
    fn advance(&mut self) -> Result<bool> {
        self.next_row += 1;
        if std::mem::replace(&mut self.started, true) {
            self.records.next()
        } else {
            self.records.next_after_comments()
        }
    }

    /// Makes `row` the current one.
    fn seek(&mut self, row: u64) -> Result<()> {
        while self.next_row <= row {
            ensure!(self.advance()?, Io, "the file ends early");
        }
        Ok(())
    }

    /// Passes some of the rows before `row`. False when none is left.
    pub fn approach(&mut self, row: u64) -> Result<bool> {
        if self.next_row >= row {
            return Ok(false);
        }
        let step = 16 * BATCH_FIELDS.div_ceil(self.text.width) as u64;
        self.seek(row.min(self.next_row + step) - 1)?;
        Ok(true)
    }

    /// Reads the ascending `runs` of rows into `out`.
    pub fn read(&mut self, runs: &[Range<u64>], out: Array) -> Result<()> {
        match out.dtype {
            _ if self.text.default_dtype => self.read_as(number::float32, runs, out),
            dtype if dtype.is_float() => self.read_as(number::float, runs, out),
            _ => self.read_as(number::whole, runs, out),
        }
    }

    fn read_as<T: Element>(
        &mut self,
        parse: fn(&[u8], bool) -> Parsed<T>,
        runs: &[Range<u64>],
        out: Array,
    ) -> Result<()> {
        let dim = self.text.columns.len();
        let mut rows = runs.iter().cloned().flatten();
        let mut filled = 0;
        while filled < out.len() {
            let mut values = Vec::new();
            let mut lines = Vec::new();
            for row in rows.by_ref().take(BATCH_FIELDS.div_ceil(dim)) {
                self.seek(row)?;
                lines.push(self.records.line);
                for &column in &self.text.columns {
                    let parsed = parse(self.records.field(column), self.text.decimal_comma);
                    values.push(parsed.map_err(|cause| self.bad_field(column, cause))?);
                }
            }
            let values = Array::from(&values);
            if let Some(misfit) = Fit::Whole.first_misfit(values, out.dtype) {
                return Err(misfit.error(format_args!("line {}", lines[misfit.index / dim])));
            }
            let to = out.rows(filled..filled + values.len(), 1).bytes;
            values
                .bytes
                .read(|from| to.write(|to| convert_slice(from, T::DTYPE, to, out.dtype)));
            filled += values.len();
        }
        Ok(())
    }

    fn bad_field(&self, column: usize, cause: &str) -> crate::Error {
        let shown: String = String::from_utf8_lossy(self.records.field(column))
            .chars()
            .take(40)
            .collect();
        error!(
            InvalidInput,
            "line {}, field {}: {shown:?} {cause}",
            self.records.line,
            column + 1
        )
    }
}
