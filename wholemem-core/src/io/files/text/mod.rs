//! CSV and TSV. A file is read once to count its rows, and then again up to a rank's last row.

mod header;
mod number;
mod reader;
mod records;
mod scan;

pub(super) use reader::TextReader;

use super::format::TextFormat;
use super::part::{Body, Header};
use super::{Files, hash_of};
use crate::Result;
use crate::base::DType;
use header::{FirstLine, Role};
use records::{DataLines, Dialect, Records};
use scan::Scan;
use std::fs::File;
use std::path::Path;
use std::sync::Arc;
use wholemem_comm::ensure;

/// The fields that are converted at a time.
const BATCH_FIELDS: usize = 1 << 16;
/// The batches that are scanned or skipped before the user can interrupt.
const BATCHES_PER_STEP: usize = 16;

/// A text file that has been scanned.
pub(super) struct Text {
    layout: Layout,
    /// Whether one and a half is written as `1,5`.
    decimal_comma: bool,
    /// Whether the dtype is float32 only because the user gave none.
    default_dtype: bool,
}

/// What the first lines of a file tell about all of them.
struct Layout {
    dialect: Dialect,
    has_header: bool,
    /// The number of fields in a line.
    width: usize,
    /// The positions of the fields to read.
    columns: Vec<usize>,
}

impl Layout {
    fn data_lines(&self, file: &Arc<File>) -> Result<DataLines> {
        DataLines::new(self.dialect.records(file), self.has_header)
    }

    /// The rows that are scanned or skipped before the user can interrupt.
    fn rows_per_step(&self) -> u64 {
        (BATCHES_PER_STEP * BATCH_FIELDS.div_ceil(self.width)) as u64
    }
}

impl Text {
    /// `dtype` is what the numbers are to be read as, if the user has said so.
    pub fn open(
        path: &Path,
        file: &Arc<File>,
        format: TextFormat,
        files: &Files,
        dtype: Option<DType>,
    ) -> Result<Header> {
        let dialect = Dialect::detect(file, format, files.edge_list)?;
        let mut records = dialect.records(file);
        ensure!(
            records.advance_past_comments()?,
            InvalidInput,
            "it has neither a header nor a row"
        );
        let first_line = FirstLine::of(&records);
        let second_line = records.advance()?.then_some(&records);
        let has_header = is_header(&first_line, second_line, path, files)?;
        let layout = Layout {
            dialect,
            has_header,
            width: first_line.width(),
            columns: first_line.select_columns(has_header, files.names.as_deref())?,
        };

        let scan = Scan::run(file, &layout)?;
        if let Some(line) = scan.first_empty_line {
            files.warn(format!(
                "{}: from line {line} on, all fields are empty, so those lines are skipped: if \
                 they are rows, write nan in them",
                path.display()
            ));
        }

        let dim = layout.columns.len();
        let has_names = has_header && dim > 1;
        Ok(Header {
            shape: vec![scan.rows, dim as u64],
            dtype: dtype.unwrap_or(DType::F32),
            column_names: has_names.then(|| hash_of(&first_line.names_of(&layout.columns))),
            fingerprint: scan.fingerprint(),
            body: Body::Text(Self {
                layout,
                decimal_comma: scan.decimal_comma,
                default_dtype: dtype.is_none(),
            }),
        })
    }

    pub fn reader(&self, file: &Arc<File>) -> Result<TextReader<'_>> {
        TextReader::new(self, file)
    }
}

/// Whether the first line names the columns: as the user says, or else as it looks.
fn is_header(
    first_line: &FirstLine,
    second_line: Option<&Records>,
    path: &Path,
    files: &Files,
) -> Result<bool> {
    if let Some(is_header) = files.header {
        return Ok(is_header);
    }
    match first_line.guess_role(second_line, files.names.as_deref())? {
        Role::Header => Ok(true),
        Role::Row => Ok(false),
        // pandas writes no comments.
        Role::ProbablyRow { .. } if files.edge_list && first_line.number > 1 => Ok(false),
        Role::ProbablyRow { warning } => {
            files.warn(format!("{}: {warning}", path.display()));
            Ok(false)
        }
    }
}
