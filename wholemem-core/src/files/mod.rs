//! Tables from and to the files that users have.

mod export;
mod load;
mod open;
#[cfg(feature = "parquet")]
mod parquet;
mod part;
mod plain;
mod reads;

pub(crate) use load::Parts;
pub(crate) use open::OpenFiles;
pub(crate) use part::Part;
pub(crate) use plain::safetensors_header;

use crate::{DType, ErrorKind, Result};
use std::path::{Path, PathBuf};
use wholemem_comm::{Context, ensure};

/// Files that hold a table's rows, one after another. The extension gives the format: `.npy`,
/// `.safetensors`, `.parquet` or `.pq` (with the `parquet` feature), and raw rows for any other.
#[derive(Clone, Debug)]
#[must_use]
pub struct Files {
    paths: Vec<PathBuf>,
    raw_row: Option<Vec<u64>>,
    raw_dtype: Option<DType>,
    names: Option<Vec<String>>,
    format: Option<String>,
}

impl Files {
    /// These files, in this order. A path that does not exist is a glob, in which `part_10` follows `part_9`.
    pub fn new(paths: impl IntoIterator<Item = impl Into<PathBuf>>) -> Self {
        Self {
            paths: paths.into_iter().map(Into::into).collect(),
            raw_row: None,
            raw_dtype: None,
            names: None,
            format: None,
        }
    }

    /// The shape of one row: `[columns]`, or `[]` for a 1-D table. Raw files need it; others are checked against it.
    pub fn row_shape(self, shape: &[u64]) -> Self {
        Self { raw_row: Some(shape.into()), ..self }
    }

    /// The type of the elements of raw files, where it is not the table's.
    pub fn raw_dtype(self, dtype: DType) -> Self {
        Self { raw_dtype: Some(dtype), ..self }
    }

    /// The Parquet columns to read, in order, or the one tensor of a safetensors file.
    pub fn select(self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { names: Some(names.into_iter().map(Into::into).collect()), ..self }
    }

    /// Reads the files as if their names had this extension.
    pub fn format(self, extension: &str) -> Self {
        Self { format: Some(extension.into()), ..self }
    }

    /// The shape and dtype that the headers give.
    pub fn describe(&self) -> Result<(Vec<u64>, DType)> {
        self.open(None).map(|parts| (parts.shape(), parts.dtype()))
    }

    /// Reads the headers. `cast` is the dtype that the table is to have.
    pub(crate) fn open(&self, cast: Option<DType>) -> Result<Parts> {
        let mut parts = Vec::new();
        for path in &self.paths {
            for path in expand(path)? {
                parts.push(Part::open(&path, self, cast)?);
            }
        }
        Parts::new(parts)
    }
}

fn expand(path: &Path) -> Result<Vec<PathBuf>> {
    let Some(pattern) = path.to_str().filter(|text| text.contains(['*', '?', '[']) && !path.exists()) else {
        return Ok(vec![path.into()]);
    };
    let options = glob::MatchOptions { require_literal_leading_dot: true, ..glob::MatchOptions::new() };
    let matches = glob::glob_with(pattern, options).context(ErrorKind::InvalidInput, pattern)?;
    let mut paths = matches.collect::<Result<Vec<_>, _>>().context(ErrorKind::Io, pattern)?;
    ensure!(!paths.is_empty(), Io, "{pattern}: no file matches");
    paths.sort_by(|a, b| natord::compare(&a.to_string_lossy(), &b.to_string_lossy()));
    Ok(paths)
}

/// Names `path` in the error of an operation on it.
pub(crate) fn at<T>(path: &Path, outcome: std::io::Result<T>) -> Result<T> {
    outcome.map_err(|cause| match cause.kind() {
        std::io::ErrorKind::UnexpectedEof => {
            wholemem_comm::error!(Io, "{}: the file is too short", path.display())
        }
        _ => wholemem_comm::error!(Io, "{}: {cause}", path.display()),
    })
}

/// Maps `items`, in parallel where this thread may.
pub(crate) fn each<T: Send, R: Send>(
    items: Vec<T>,
    work: impl Fn(T) -> Result<R> + Send + Sync,
) -> Result<Vec<R>> {
    use rayon::prelude::*;
    if crate::backend::ops::may_fan_out() {
        items.into_par_iter().map(work).collect()
    } else {
        items.into_iter().map(work).collect()
    }
}
