//! Splits a CSV or TSV file into lines and fields.

use crate::io::files::format::TextFormat;
use crate::io::files::source::FileCursor;
use crate::{ErrorKind, Result};
use csv::{ByteRecord, ReaderBuilder, Terminator};
use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::read::MultiGzDecoder;
use std::fs::File;
use std::io::{self, Read, Take};
use std::sync::Arc;
use wholemem_comm::{Context, ensure};

/// Without a limit, a quote that is never closed would pull the rest of the file into memory.
const MAX_LINE_BYTES: u64 = 32 << 20;
/// How much text is looked at to find the line terminator.
const SAMPLE_BYTES: u64 = 1 << 20;
const BUFFER_BYTES: usize = 64 << 10;

/// How a file's text is compressed and split.
#[derive(Clone, Copy)]
pub(super) struct Dialect {
    gzipped: bool,
    pub delimiter: u8,
    terminator: u8,
    edge_list: bool,
}

/// The text of `file`: unzipped, without a byte order mark, and in UTF-8 if it was in UTF-16.
fn decoded_text(file: &Arc<File>, gzipped: bool) -> impl Read + use<> {
    let cursor = FileCursor::new(file, 0);
    let bytes: Box<dyn Read> = if gzipped {
        Box::new(MultiGzDecoder::new(cursor))
    } else {
        Box::new(cursor)
    };
    DecodeReaderBytesBuilder::new()
        .utf8_passthru(true)
        .strip_bom(true)
        .build(bytes)
}

fn detect_terminator(file: &Arc<File>, gzipped: bool) -> Result<u8> {
    let mut sample = Vec::new();
    decoded_text(file, gzipped)
        .take(SAMPLE_BYTES)
        .read_to_end(&mut sample)
        .context(ErrorKind::Io, "reading")?;
    if sample.contains(&b'\r') && !sample.contains(&b'\n') {
        Ok(b'\r')
    } else {
        Ok(b'\n')
    }
}

impl Dialect {
    /// The delimiter of TSV is a tab. That of CSV is a tab or else a semicolon, if one of those
    /// splits the first line, and otherwise a comma. See [`Records::loosen`] for an `edge_list`.
    pub fn detect(file: &Arc<File>, format: TextFormat, edge_list: bool) -> Result<Self> {
        let terminator = detect_terminator(file, format.gzipped)?;
        let with_delimiter = |delimiter| Self {
            gzipped: format.gzipped,
            delimiter,
            terminator,
            edge_list,
        };
        if format.tabs {
            return Ok(with_delimiter(b'\t'));
        }
        for delimiter in [b'\t', b';'] {
            let dialect = with_delimiter(delimiter);
            let mut records = dialect.records(file);
            if records.advance_past_comments()? && records.is_delimited {
                return Ok(dialect);
            }
        }
        Ok(with_delimiter(b','))
    }

    pub fn records(&self, file: &Arc<File>) -> Records {
        // Lines are numbered by counting terminators, so the last line needs one too.
        let last_terminator = io::repeat(self.terminator).take(1);
        let text: Box<dyn Read> = Box::new(decoded_text(file, self.gzipped).chain(last_terminator));
        let reader = ReaderBuilder::new()
            .has_headers(false)
            .flexible(true)
            .delimiter(self.delimiter)
            .terminator(Terminator::Any(self.terminator))
            .buffer_capacity(BUFFER_BYTES)
            .from_reader(text.take(MAX_LINE_BYTES));
        Records {
            edge_list: self.edge_list,
            is_delimited: false,
            first_width: 0,
            reader,
            record: ByteRecord::new(),
            number: 0,
            blank_before: None,
        }
    }
}

/// Such as `#N/A` or `#DIV/0!`, which stand for a value that is missing.
fn is_spreadsheet_error(field: &[u8]) -> bool {
    let is_one_word = !field.contains(&b' ');
    field == b"#N/A" || (is_one_word && matches!(field.last(), Some(b'!' | b'?')))
}

/// A cursor over the lines of a file. It starts before the first line.
pub(super) struct Records {
    edge_list: bool,
    /// Whether the delimiter splits the current line.
    is_delimited: bool,
    /// The fields of an edge list's first line, once that has been read.
    first_width: usize,
    reader: csv::Reader<Take<Box<dyn Read>>>,
    record: ByteRecord,
    /// The number of the current line, counted from 1.
    pub number: u64,
    /// If there are blank lines just above the current one, the number of the first.
    pub blank_before: Option<u64>,
}

impl Records {
    /// Moves to the next line that is not blank. Returns false at the end of the file.
    pub fn advance(&mut self) -> Result<bool> {
        let next_number = self.number + 1;
        loop {
            let before = self.reader.position().clone();
            let found = self.read_record()?;
            self.blank_before = (self.number > next_number).then_some(next_number);
            if !found || !self.is_blank(&before) {
                return Ok(found);
            }
        }
    }

    /// As [`Records::advance`], but also skips comments, which `numpy.savetxt` puts first.
    pub fn advance_past_comments(&mut self) -> Result<bool> {
        while self.advance()? {
            if !self.is_comment() {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// The library skips lines without any byte, but returns those that hold only whitespace.
    fn read_record(&mut self) -> Result<bool> {
        self.reader.get_mut().set_limit(MAX_LINE_BYTES);
        let found = self
            .reader
            .read_byte_record(&mut self.record)
            .context(ErrorKind::Io, format_args!("after line {}", self.number))?;
        ensure!(
            self.reader.get_ref().limit() > 0,
            InvalidInput,
            "line {} is longer than {MAX_LINE_BYTES} bytes, or opens a quote that it never closes",
            self.number + 1
        );
        self.is_delimited = self.len() > 1;
        if self.edge_list {
            self.loosen();
        }
        // The library counts only "\n", so its count stands still where lines end with "\r".
        let lines_read = self.reader.position().line() - 1;
        self.number = lines_read.max(self.number + 1);
        Ok(found)
    }

    /// Edge lists are written more freely than tables. A line that the delimiter leaves whole is
    /// split at blanks and at any other delimiter, and a line may end with one. A comment may stand
    /// anywhere, and becomes a line without fields.
    fn loosen(&mut self) {
        let first = self.fields().next().unwrap_or_default();
        let is_comment = matches!(first.first(), Some(b'#' | b'%')) && !is_spreadsheet_error(first);
        if is_comment || self.fields().all(<[u8]>::is_empty) {
            self.record.clear();
        } else if !self.is_delimited {
            let words = first.split(|byte| b" \t,;".contains(byte));
            let words = words.take_while(|word| !word.starts_with(b"#"));
            self.record = words.filter(|word| !word.is_empty()).collect();
        } else if self.len() > self.first_width && self.field(self.len() - 1).is_empty() {
            self.record.truncate(self.len() - 1);
        }
        if self.first_width == 0 {
            self.first_width = self.len();
        }
    }

    /// Whether the record that was read from `start` on holds only whitespace.
    fn is_blank(&self, start: &csv::Position) -> bool {
        if self.len() != 1 || !self.field(0).is_empty() {
            return self.len() == 0;
        }
        // A missing value alone on its line is written as "". That line is not blank: it has more
        // bytes than the field and the terminators account for.
        let end = self.reader.position();
        let bytes_read = end.byte() - start.byte();
        let terminators = end.line() - start.line();
        bytes_read == self.record[0].len() as u64 + terminators
    }

    fn is_comment(&self) -> bool {
        let first = self.field(0);
        first.starts_with(b"# ") || (self.len() == 1 && first == b"#")
    }

    /// The number of fields in the current line.
    pub fn len(&self) -> usize {
        self.record.len()
    }

    /// Checks that the current line has `width` fields, like the first.
    pub fn check_width(&self, width: usize) -> Result<()> {
        ensure!(
            self.len() == width,
            InvalidInput,
            "line {} has {} fields, but the first line has {width}",
            self.number,
            self.len()
        );
        Ok(())
    }

    /// A field of the current line, without the whitespace around it.
    pub fn field(&self, index: usize) -> &[u8] {
        self.record[index].trim_ascii()
    }

    pub fn fields(&self) -> impl Iterator<Item = &[u8]> {
        self.record.iter().map(<[u8]>::trim_ascii)
    }
}

/// A cursor over the lines that follow a file's comments and header.
pub(super) struct DataLines {
    records: Records,
    /// Comments are allowed only at the start.
    at_start: bool,
}

impl DataLines {
    pub fn new(records: Records, has_header: bool) -> Result<Self> {
        let mut lines = Self {
            records,
            at_start: true,
        };
        if has_header {
            lines.advance()?;
        }
        Ok(lines)
    }

    /// Moves to the next line. Returns false at the end of the file.
    pub fn advance(&mut self) -> Result<bool> {
        if self.at_start {
            self.at_start = false;
            return self.records.advance_past_comments();
        }
        self.records.advance()
    }

    pub fn current(&self) -> &Records {
        &self.records
    }
}
