//! One file of a table, in any format.

mod guard;
mod header;
mod reader;

pub(super) use guard::call_parser;
pub(super) use header::{Body, Header};
pub(super) use reader::PartReader;

use super::Files;
use super::format::Format;
use super::npz::Member;
use super::plain::Plain;
use super::source::Source;
use crate::Result;
use crate::base::{DType, RowFormat};
use std::fs::File;
use std::path::Path;

pub(crate) struct Part {
    pub(super) source: Source,
    pub(super) header: Header,
}

impl Part {
    /// `format` replaces the file's extension. `cast` is the dtype that the table will have.
    pub fn open(
        path: &Path,
        format: Option<&str>,
        files: &Files,
        cast: Option<DType>,
    ) -> Result<Self> {
        let source = Source::open(path)?;
        let file = source.file()?;
        let header = read_checked(&source, &file, || {
            let format = Format::of(path, format)?;
            let mut header = Header::read(&source, &file, format, files, cast)?;
            if files.edge_list {
                header.turn_edge_index(format)?;
            }
            header.check(files)?;
            Ok(header)
        })?;
        Ok(Self { source, header })
    }

    pub fn path(&self) -> &Path {
        &self.source.path
    }

    pub fn shape(&self) -> &[u64] {
        &self.header.shape
    }

    pub fn dtype(&self) -> DType {
        self.header.dtype
    }

    pub fn rows(&self) -> u64 {
        self.shape()[0]
    }

    pub fn dim(&self) -> usize {
        match self.shape().get(1) {
            Some(&columns) => columns as usize,
            None => 1,
        }
    }

    /// The size of a row in memory, in the part's dtype.
    pub fn row_bytes(&self) -> usize {
        RowFormat::new(self.dim(), self.dtype()).bytes()
    }

    pub fn plain(&self) -> Option<&Plain> {
        match &self.header.body {
            Body::Plain(plain) => Some(plain),
            _ => None,
        }
    }

    /// The array's place in the archive, if this is an `.npz` file.
    pub(super) fn member(&self) -> Option<&Member> {
        self.plain()?.member.as_ref()
    }

    pub(super) fn reader(&self) -> Result<PartReader<'_>> {
        PartReader::new(self)
    }

    /// Runs `read`, checks that `file` has not changed, and puts the path in front of any error.
    pub(super) fn checked<T>(&self, file: &File, read: impl FnOnce() -> Result<T>) -> Result<T> {
        read_checked(&self.source, file, read)
    }
}

fn read_checked<T>(source: &Source, file: &File, read: impl FnOnce() -> Result<T>) -> Result<T> {
    let result = read();
    // If the file has changed, that is the real cause of any other error.
    source.check(file)?;
    result.map_err(|error| error.prefixed(source.path.display()))
}
