//! What is known of a file before any of its rows is loaded.

use crate::Result;
use crate::base::{DType, Extent, check_shape};
use crate::io::files::format::Format;
#[cfg(feature = "parquet")]
use crate::io::files::parquet::Parquet;
use crate::io::files::plain::{self, Plain};
use crate::io::files::source::Source;
use crate::io::files::text::Text;
use crate::io::files::{Files, npz};
use std::fs::File;
use std::sync::Arc;
use wholemem_comm::{ensure, error};

pub(in crate::io::files) struct Header {
    pub shape: Vec<u64>,
    pub dtype: DType,
    pub body: Body,
    /// A hash of the column names in their order, if there are several columns and they have names.
    pub column_names: Option<u64>,
    /// A hash of as much of the content as is cheap to read. Copies of a file have the same one.
    pub fingerprint: u64,
}

/// How the rows are stored.
pub(in crate::io::files) enum Body {
    Plain(Plain),
    Text(Text),
    #[cfg(feature = "parquet")]
    Parquet(Parquet),
}

impl Header {
    /// `cast` is the dtype that the table will have.
    pub(super) fn read(
        source: &Source,
        file: &Arc<File>,
        format: Format,
        files: &Files,
        cast: Option<DType>,
    ) -> Result<Self> {
        check_options(files, format)?;
        let len = source.len();
        let selected = files.names.as_deref();
        let dtype = files.raw_dtype.or(cast);
        match format {
            Format::Npy => plain::npy::open(file, len),
            Format::Npz => npz::open(file, selected),
            Format::Safetensors => plain::safetensors::open(file, len, selected),
            Format::Raw { explicit } if files.edge_list => {
                ensure!(
                    files.raw_dtype.is_some(),
                    InvalidInput,
                    "its name gives no format: pass format=\"txt\" for text, or the `raw_dtype` of \
                     raw pairs of a source and a target"
                );
                plain::raw::open(file, len, explicit, Some(&[2]), files.raw_dtype)
            }
            Format::Raw { explicit } => {
                plain::raw::open(file, len, explicit, files.row.as_deref(), dtype)
            }
            Format::Text(format) => Text::open(&source.path, file, format, files, dtype),
            #[cfg(feature = "parquet")]
            Format::Parquet => Parquet::open(file, len, selected, cast),
            #[cfg(not(feature = "parquet"))]
            Format::Parquet => Err(error!(
                Unsupported,
                "reading Parquet needs the crate's `parquet` feature"
            )),
        }
    }

    /// Reads an array of two rows, as PyG's `edge_index` is, with an edge in each column.
    pub(super) fn turn_edge_index(&mut self, format: Format) -> Result<()> {
        let (Body::Plain(plain), &[2, edges]) = (&mut self.body, &self.shape[..]) else {
            return Ok(());
        };
        if matches!(format, Format::Raw { .. }) {
            return Ok(());
        }
        ensure!(
            edges != 2,
            InvalidInput,
            "it has the shape 2 x 2, so its edges may be its rows or its columns: load the array, \
             and build the graph from that"
        );
        plain.by_column = !plain.by_column;
        self.shape = vec![edges, 2];
        Ok(())
    }

    /// Checks the shape and dtype against the limits, and against what the user has given.
    pub(super) fn check(&self, files: &Files) -> Result<()> {
        // An empty part says nothing reliable about its columns.
        if matches!(self.shape[..], [0, _]) {
            return Ok(());
        }
        let Extent { rows, dim } = check_shape(&self.shape, self.dtype.size())?;
        if let Some(row_shape) = &files.row {
            let given = plain::element_count(row_shape);
            ensure!(
                rows == 0 || given == dim as u64,
                InvalidInput,
                "its rows have {dim} columns, not {given}"
            );
        }
        if let Some(given) = files.raw_dtype
            && given != self.dtype
        {
            return Err(error!(
                InvalidInput,
                "it holds {}, but `raw_dtype` says {given}: to cast the rows, give the table's \
                 `dtype`",
                self.dtype
            ));
        }
        Ok(())
    }
}

/// Refuses the options that do not apply to `format`.
fn check_options(files: &Files, format: Format) -> Result<()> {
    let is_text = matches!(format, Format::Text(_));
    ensure!(
        files.header.is_none() || is_text,
        InvalidInput,
        "`header` is for CSV and TSV files"
    );
    let has_names = !matches!(format, Format::Npy | Format::Raw { .. });
    ensure!(
        files.names.is_none() || has_names,
        InvalidInput,
        "its columns have no names to select by: load them all, and take the columns from the rows"
    );
    Ok(())
}
