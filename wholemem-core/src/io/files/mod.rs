//! Tables from and to the files that users have.

mod edges;
mod export;
mod file_set;
mod format;
mod load;
mod lock;
mod npz;
mod numbered;
mod open;
#[cfg(feature = "parquet")]
mod parquet;
mod part;
mod paths;
mod plain;
mod reads;
mod replace;
mod source;
mod text;

pub(super) use lock::{Lock, LockFile};
pub(super) use part::Part;
pub(super) use plain::safetensors_header;

use crate::Result;
use crate::base::{DType, each};
use file_set::FileSet;
use format::is_text_of_edges;
use parking_lot::Mutex;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::path::{Path, PathBuf};
use std::sync::Arc;

/// Files that hold a table's rows, one after another. The extension gives the format: `.npy`,
/// `.npz`, `.safetensors`, `.csv` and `.tsv` (also gzipped), or `.parquet` and `.pq` (with the
/// `parquet` feature). Other well-known formats are refused, and any other name stands for raw
/// rows.
#[derive(Clone, Debug)]
#[must_use]
pub struct Files {
    paths: Vec<PathBuf>,
    row: Option<Vec<u64>>,
    raw_dtype: Option<DType>,
    names: Option<Vec<String>>,
    format: Option<String>,
    header: Option<bool>,
    /// Whether they hold a graph's edges, which are saved in some ways that tables are not.
    edge_list: bool,
    warnings: Arc<Mutex<Vec<String>>>,
}

impl Files {
    /// These files or folders of Parquet parts, in this order. A path that does not exist is a
    /// glob, in which `part_10` follows `part_9`.
    pub fn new(paths: impl IntoIterator<Item = impl Into<PathBuf>>) -> Self {
        Self {
            paths: paths.into_iter().map(Into::into).collect(),
            row: None,
            raw_dtype: None,
            names: None,
            format: None,
            header: None,
            edge_list: false,
            warnings: Arc::default(),
        }
    }

    /// The shape of one row: `[columns]`, or `[]` for a 1-D table. Raw files need it; others are
    /// checked against it.
    pub fn row_shape(self, shape: &[u64]) -> Self {
        Self {
            row: Some(shape.into()),
            ..self
        }
    }

    /// The type of the elements of raw files and text, where it is not the table's. Other files are
    /// checked against it.
    pub fn raw_dtype(self, dtype: DType) -> Self {
        Self {
            raw_dtype: Some(dtype),
            ..self
        }
    }

    /// The Parquet or CSV columns to read, in order, or the one array of a safetensors or `.npz`
    /// file. `a.b` is the field `b` of the Parquet column `a`. Without a header, CSV columns are
    /// `0`, `1` and so on.
    pub fn select(self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self {
            names: Some(names.into_iter().map(Into::into).collect()),
            ..self
        }
    }

    /// Reads the files as if their names had this extension. `raw` stands for raw rows.
    pub fn format(self, extension: &str) -> Self {
        Self {
            format: Some(extension.into()),
            ..self
        }
    }

    /// Whether the first line of CSV and TSV files names the columns. By default it does if it
    /// holds no number.
    pub fn header(self, header: bool) -> Self {
        Self {
            header: Some(header),
            ..self
        }
    }

    /// The shape and dtype that the files hold. Text is read through for that.
    pub fn describe(&self) -> Result<(Vec<u64>, DType)> {
        self.describe_for(None)
    }

    /// For the Python package: as [`Files::describe`], for a table that is to have the dtype
    /// `cast`.
    #[doc(hidden)]
    pub fn describe_for(&self, cast: Option<DType>) -> Result<(Vec<u64>, DType)> {
        let set = self.open(cast)?;
        Ok((set.shape(), set.dtype()))
    }

    /// For the Python package: the warnings about these files so far.
    #[doc(hidden)]
    pub fn take_warnings(&self) -> Vec<String> {
        std::mem::take(&mut self.warnings.lock())
    }

    fn warn(&self, message: String) {
        tracing::warn!("{message}");
        self.warnings.lock().push(message);
    }

    /// Reads the headers. `cast` is the dtype that the table is to have.
    fn open(&self, cast: Option<DType>) -> Result<FileSet> {
        let mut parts = Vec::new();
        for found in paths::expand(&self.paths, self.format.as_deref())? {
            let format = if found.in_dataset {
                Some("parquet")
            } else if self.edge_list && self.format.is_none() && is_text_of_edges(&found.path) {
                Some("csv")
            } else {
                self.format.as_deref()
            };
            parts.push(Part::open(&found.path, format, self, cast)?);
        }
        FileSet::new(parts, self.row.as_deref())
    }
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

/// A hash that is the same on every rank.
fn hash_of(value: &impl std::hash::Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(value)
}
