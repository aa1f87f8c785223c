//! One file of a table, in any format.

use super::Files;
use super::format::Format;
use super::npz::{Inflater, Member};
#[cfg(feature = "parquet")]
use super::parquet::{Columns, ColumnsReader};
use super::plain::Plain;
use super::source::Source;
use super::text::{Text, TextReader};
use crate::base::limits::check_shape;
use crate::{Array, DType, Result};
use std::fs::File;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use wholemem_comm::{ensure, error};

pub(super) enum Body {
    Plain(Plain),
    Text(Text),
    #[cfg(feature = "parquet")]
    Parquet(Columns),
}

/// What a format makes of a file before any row is loaded.
pub(super) struct Header {
    pub shape: Vec<u64>,
    pub dtype: DType,
    pub body: Body,
    /// A hash of the names of several columns, in their order, if they have names.
    pub column_names: Option<u64>,
    /// A hash of what is cheap to read of the content. Copies of a file have the same.
    pub fingerprint: u64,
}

pub(crate) struct Part {
    pub(super) source: Source,
    pub(super) header: Header,
}

impl Part {
    /// `format` takes the place of the extension, and `cast` is the dtype that the table is to have.
    pub fn open(
        path: &Path,
        format: Option<&str>,
        files: &Files,
        cast: Option<DType>,
    ) -> Result<Self> {
        let source = Source::open(path)?;
        let file = source.file()?;
        let header = contained(|| {
            let header = read_header(&source, &file, Format::of(path, format)?, files, cast)?;
            check_header(&header, files)?;
            Ok(header)
        });
        source.check(&file)?;
        Ok(Self {
            header: header.map_err(|error| error.prefixed(path.display()))?,
            source,
        })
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
        self.shape().get(1).map_or(1, |&columns| columns as usize)
    }

    pub fn plain(&self) -> Option<&Plain> {
        match &self.header.body {
            Body::Plain(plain) => Some(plain),
            _ => None,
        }
    }

    /// The array's place in an `.npz` file.
    pub(super) fn member(&self) -> Option<&Member> {
        self.plain()?.member.as_ref()
    }

    pub(super) fn reader(&self) -> Result<PartReader<'_>> {
        let file = self.source.file()?;
        let start = || {
            Ok(match &self.header.body {
                Body::Plain(plain) => {
                    match plain.member.as_ref().filter(|member| member.deflated) {
                        Some(member) => {
                            State::Deflated(plain, Inflater::new(&file, member, plain.by_column)?)
                        }
                        None => State::Plain(plain),
                    }
                }
                Body::Text(text) => State::Text(text.reader(&file)?),
                #[cfg(feature = "parquet")]
                Body::Parquet(columns) => State::Parquet(columns.reader(&file, self.source.len())?),
            })
        };
        let state = self.checked(&file, start)?;
        Ok(PartReader {
            part: self,
            file,
            state,
        })
    }

    /// Runs `read` on `file`. A file that has changed is the cause of whatever else went wrong.
    pub(super) fn checked<T>(&self, file: &File, read: impl FnOnce() -> Result<T>) -> Result<T> {
        let outcome = contained(read);
        self.source.check(file)?;
        outcome.map_err(|error| error.prefixed(self.path().display()))
    }
}

fn read_header(
    source: &Source,
    file: &Arc<File>,
    format: Format,
    files: &Files,
    cast: Option<DType>,
) -> Result<Header> {
    let names = files.names.as_deref();
    ensure!(
        files.header.is_none() || matches!(format, Format::Text { .. }),
        InvalidInput,
        "`header` is for CSV and TSV files"
    );
    ensure!(
        names.is_none() || !matches!(format, Format::Npy | Format::Raw { .. }),
        InvalidInput,
        "its columns have no names to select by: load them all, and take the columns from the rows"
    );
    match format {
        Format::Npy => Plain::npy(file, source.len()),
        Format::Npz => super::npz::open(file, names),
        Format::Safetensors => Plain::safetensors(file, source.len(), names),
        Format::Raw { named } => Plain::raw(
            file,
            source.len(),
            named,
            files.row.as_deref(),
            files.raw_dtype.or(cast),
        ),
        Format::Text { tabs, gzipped } => {
            Text::open(&source.path, file, tabs, gzipped, files, cast)
        }
        #[cfg(feature = "parquet")]
        Format::Parquet => Columns::open(file, source.len(), names, cast),
        #[cfg(not(feature = "parquet"))]
        Format::Parquet => Err(error!(
            Unsupported,
            "reading Parquet needs the crate's `parquet` feature"
        )),
    }
}

/// Checks what a file holds against the limits, and against what the user has said of it.
fn check_header(Header { shape, dtype, .. }: &Header, files: &Files) -> Result<()> {
    if matches!(shape[..], [0, _]) {
        return Ok(());
    }
    let (rows, dim) = check_shape(shape, dtype.size())?;
    let given = files
        .row
        .as_ref()
        .map_or(dim as u64, |row| row.iter().product());
    ensure!(
        rows == 0 || given == dim as u64,
        InvalidInput,
        "its rows have {dim} columns, not {given}"
    );
    match files.raw_dtype {
        Some(given) if given != *dtype => Err(error!(
            InvalidInput,
            "it holds {dtype}, but `raw_dtype` says {given}: to cast the rows, give the table's `dtype`"
        )),
        _ => Ok(()),
    }
}

enum State<'a> {
    Plain(&'a Plain),
    Deflated(&'a Plain, Inflater),
    Text(TextReader<'a>),
    #[cfg(feature = "parquet")]
    Parquet(ColumnsReader),
}

/// Reads a part's rows in ascending order.
pub(super) struct PartReader<'a> {
    part: &'a Part,
    file: Arc<File>,
    state: State<'a>,
}

impl PartReader<'_> {
    /// Where rows can only be read in turn, passes some of those before `row`. False when none is left.
    pub fn approach(&mut self, row: u64) -> Result<bool> {
        self.part.checked(&self.file, || match &mut self.state {
            State::Deflated(plain, inflater) => {
                inflater.approach(plain.position(row, self.part.dim()))
            }
            State::Text(reader) => reader.approach(row),
            _ => Ok(false),
        })
    }

    /// Reads the ascending `runs` of rows, back to back, in the part's own dtype.
    pub fn read(&mut self, runs: &[Range<u64>], out: Array) -> Result<()> {
        let part = self.part;
        part.checked(&self.file, || match &mut self.state {
            State::Plain(plain) => plain.read(&self.file, part, runs, out),
            State::Deflated(plain, inflater) => plain.read_deflated(inflater, part, runs, out),
            State::Text(reader) => reader.read(runs, out),
            #[cfg(feature = "parquet")]
            State::Parquet(reader) => reader.read(runs, part.dim(), out),
        })
    }
}

/// The formats' libraries panic on some damaged files.
fn contained<T>(parse: impl FnOnce() -> Result<T>) -> Result<T> {
    std::panic::catch_unwind(std::panic::AssertUnwindSafe(parse))
        .unwrap_or_else(|_| Err(error!(Io, "the file is damaged")))
}
