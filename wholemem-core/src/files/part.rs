//! One file of a table, in any format.

use super::plain::Plain;
use super::{Files, at};
use crate::limits::check_shape;
use crate::{Array, DType, Result};
use std::fs::File;
use std::ops::Range;
use std::path::{Path, PathBuf};
use wholemem_comm::{ensure, error};

pub(super) enum Body {
    Plain(Plain),
    #[cfg(feature = "parquet")]
    Parquet(super::parquet::Columns),
}

/// What a file's header says.
pub(crate) struct Part {
    pub path: PathBuf,
    pub shape: Vec<u64>,
    pub dtype: DType,
    pub(super) body: Body,
}

impl Part {
    pub fn open(path: &Path, files: &Files, cast: Option<DType>) -> Result<Self> {
        // Opening a pipe would wait for its writer.
        ensure!(
            at(path, path.metadata())?.is_file(),
            InvalidInput,
            "{} is not a regular file: give a file, or a glob of files",
            path.display()
        );
        let extension = files
            .format
            .as_ref()
            .map(AsRef::as_ref)
            .or(path.extension())
            .unwrap_or_default()
            .to_ascii_lowercase();
        let file = at(path, File::open(path))?;
        let (len, names) = (at(path, file.metadata())?.len(), files.names.as_deref());
        let parse = || {
            let (shape, dtype, body) = match extension.to_str() {
                Some("npy") => Plain::npy(&file)?,
                Some("safetensors") => Plain::safetensors(&file, names)?,
                #[cfg(feature = "parquet")]
                Some("parquet" | "pq") => super::parquet::Columns::open(path, &file, names, cast)?,
                #[cfg(not(feature = "parquet"))]
                Some("parquet" | "pq") => {
                    return Err(error!(Unsupported, "reading Parquet needs the crate's `parquet` feature"));
                }
                _ => Plain::raw(&file, len, files.raw_row.as_deref(), files.raw_dtype.or(cast))?,
            };
            let part = Self { path: path.into(), shape, dtype, body };
            if part.rows() > 0 || part.shape.len() != 2 {
                check_shape(&part.shape, dtype.size())?;
            }
            if let Some(plain) = part.plain() {
                let needed = plain.offset.saturating_add(part.rows() * part.row_bytes() as u64);
                ensure!(
                    len >= needed,
                    Io,
                    "the file is too short: it has {len} bytes, and its shape {:?} needs {needed}",
                    part.shape
                );
            }
            let given = files.raw_row.as_ref().map_or(part.dim() as u64, |row| row.iter().product());
            ensure!(
                part.rows() == 0 || given == part.dim() as u64,
                InvalidInput,
                "its rows have {} columns, not {given}",
                part.dim()
            );
            Ok(part)
        };
        contained(parse).map_err(|error| error.prefixed(path.display()))
    }

    pub fn rows(&self) -> u64 {
        self.shape.first().copied().unwrap_or(0)
    }

    pub fn dim(&self) -> usize {
        self.shape.get(1).map_or(1, |&columns| columns as usize)
    }

    pub fn row_bytes(&self) -> usize {
        self.dim().saturating_mul(self.dtype.size())
    }

    pub fn plain(&self) -> Option<&Plain> {
        match &self.body {
            Body::Plain(plain) => Some(plain),
            #[cfg(feature = "parquet")]
            _ => None,
        }
    }

    /// Reads the ascending `runs` of its rows, back to back, in its own dtype.
    pub(super) fn read(&self, runs: &[Range<u64>], out: Array) -> Result<()> {
        match &self.body {
            Body::Plain(plain) => plain.read(self, runs, out),
            #[cfg(feature = "parquet")]
            Body::Parquet(columns) => {
                contained(|| columns.read(self, runs, out)).map_err(|e| e.prefixed(self.path.display()))
            }
        }
    }
}

/// The formats' libraries panic on some damaged files.
fn contained<T>(parse: impl FnOnce() -> Result<T>) -> Result<T> {
    std::panic::catch_unwind(std::panic::AssertUnwindSafe(parse))
        .unwrap_or_else(|_| Err(error!(Io, "the file is damaged")))
}
