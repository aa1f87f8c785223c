//! The lines of a CSV or TSV file, split into fields.

use crate::io::files::source::FileCursor;
use crate::{ErrorKind, Result};
use csv::{ByteRecord, ReaderBuilder, Terminator};
use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::read::MultiGzDecoder;
use std::fs::File;
use std::io::{Read, Take};
use std::sync::Arc;
use wholemem_comm::{Context, ensure};

/// A quote that is never closed would otherwise take the rest of the file into memory.
const MAX_LINE_BYTES: u64 = 32 << 20;
/// The start of the text, from which its line ends are told.
const SAMPLE_BYTES: u64 = 1 << 20;

/// How a file's text is packed and split.
#[derive(Clone, Copy)]
pub(super) struct Dialect {
    gzipped: bool,
    pub delimiter: u8,
    line_end: u8,
}

fn text_of(file: &Arc<File>, gzipped: bool) -> impl Read + use<> {
    let bytes = FileCursor::new(file, 0);
    let bytes: Box<dyn Read> = if gzipped {
        Box::new(MultiGzDecoder::new(bytes))
    } else {
        Box::new(bytes)
    };
    DecodeReaderBytesBuilder::new()
        .utf8_passthru(true)
        .strip_bom(true)
        .build(bytes)
}

impl Dialect {
    /// Tabs if `tabs`, and otherwise the first of tabs, semicolons and commas that parts the first line.
    pub fn of(file: &Arc<File>, tabs: bool, gzipped: bool) -> Result<Self> {
        let mut start = Vec::new();
        text_of(file, gzipped)
            .take(SAMPLE_BYTES)
            .read_to_end(&mut start)
            .context(ErrorKind::Io, "reading")?;
        let line_end = if start.contains(&b'\r') && !start.contains(&b'\n') {
            b'\r'
        } else {
            b'\n'
        };
        let with = |delimiter| Self {
            gzipped,
            delimiter,
            line_end,
        };
        for dialect in [with(b'\t'), with(b';')] {
            let mut records = dialect.records(file);
            if tabs || (records.next_after_comments()? && records.len() > 1) {
                return Ok(dialect);
            }
        }
        Ok(with(b','))
    }

    pub fn records(&self, file: &Arc<File>) -> Records {
        // With an end after the last line too, the count of ends gives every line's number.
        let text: Box<dyn Read> =
            Box::new(text_of(file, self.gzipped).chain(std::io::repeat(self.line_end).take(1)));
        let reader = ReaderBuilder::new()
            .has_headers(false)
            .flexible(true)
            .delimiter(self.delimiter)
            .terminator(Terminator::Any(self.line_end))
            .buffer_capacity(64 << 10)
            .from_reader(text.take(MAX_LINE_BYTES));
        Records {
            reader,
            record: ByteRecord::new(),
            line: 0,
            blank_before: None,
        }
    }
}

pub(super) struct Records {
    reader: csv::Reader<Take<Box<dyn Read>>>,
    record: ByteRecord,
    /// The number of the current line, from 1.
    pub line: u64,
    /// The first of the blank lines just above it.
    pub blank_before: Option<u64>,
}

impl Records {
    /// Moves to the next line that is not blank. False at the end.
    pub fn next(&mut self) -> Result<bool> {
        let next_line = self.line + 1;
        loop {
            let before = self.reader.position().clone();
            self.reader.get_mut().set_limit(MAX_LINE_BYTES);
            let found = self.reader.read_byte_record(&mut self.record);
            let found = found.context(ErrorKind::Io, format_args!("after line {}", self.line))?;
            ensure!(
                self.reader.get_ref().limit() > 0,
                InvalidInput,
                "line {} is longer than {MAX_LINE_BYTES} bytes, or opens a quote that it never closes",
                self.line + 1
            );
            let after = self.reader.position();
            let lines = after.line() - before.line();
            self.line = (self.line + 1).max(after.line() - 1);
            // A missing value alone on its line is written as "", whose quotes are in no field.
            let unquoted =
                |field: &[u8]| after.byte() - before.byte() == field.len() as u64 + lines;
            let blank = self.len() == 1 && self.field(0).is_empty() && unquoted(&self.record[0]);
            self.blank_before = Some(next_line).filter(|&line| line < self.line);
            if !found || !blank {
                return Ok(found);
            }
        }
    }

    /// As [`Records::next`], and passes lines such as those that `numpy.savetxt` puts first.
    pub fn next_after_comments(&mut self) -> Result<bool> {
        while self.next()? {
            if !(self.field(0).starts_with(b"# ") || (self.len() == 1 && self.field(0) == b"#")) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    pub fn len(&self) -> usize {
        self.record.len()
    }

    /// A field, without the blanks around it.
    pub fn field(&self, index: usize) -> &[u8] {
        self.record[index].trim_ascii()
    }

    pub fn fields(&self) -> impl Iterator<Item = &[u8]> {
        self.record.iter().map(<[u8]>::trim_ascii)
    }
}
