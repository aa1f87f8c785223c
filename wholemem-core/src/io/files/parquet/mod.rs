//! Parquet: one column for each feature, or a single column of lists or of Spark ML's vectors.

mod decode;
mod input;
mod output;
mod reader;
mod schema;

pub(super) use reader::ParquetReader;

use super::hash_of;
use super::part::{Body, Header};
use crate::base::DType;
use crate::{ErrorKind, Result};
use input::Input;
use parquet::file::reader::ChunkReader;
use std::fs::File;
use std::sync::Arc;
use wholemem_comm::{Context, ensure};

const INVALID: &str = "not a valid Parquet file";
/// This much of a file's start goes into its fingerprint.
const SAMPLE_BYTES: u64 = 4096;

/// A Parquet file that has been checked.
///
/// Its footer is not kept, but read again with the rows. The footers of a thousand wide files
/// would take more memory than a load may use.
pub(super) struct Parquet {
    selected: Option<Vec<String>>,
}

impl Parquet {
    /// `cast` is the dtype that the table will have.
    pub fn open(
        file: &Arc<File>,
        file_len: u64,
        selected: Option<&[String]>,
        cast: Option<DType>,
    ) -> Result<Header> {
        let input = Input::new(file, file_len);
        let reader = ParquetReader::new(input.clone(), selected)?;
        let selection = reader.selection();
        let names = selection.names();
        ensure!(
            reader.rows() == 0 || !names.is_empty(),
            InvalidInput,
            "it has no column to read"
        );
        let sample = input
            .get_bytes(0, file_len.min(SAMPLE_BYTES) as usize)
            .context(ErrorKind::Io, INVALID)?;
        Ok(Header {
            shape: vec![reader.rows(), reader.dim()? as u64],
            dtype: selection.dtype(cast)?,
            column_names: (names.len() > 1).then(|| hash_of(&names)),
            fingerprint: hash_of(&(&names, file_len, sample)),
            body: Body::Parquet(Self {
                selected: selected.map(Vec::from),
            }),
        })
    }

    pub fn reader(&self, file: &Arc<File>, file_len: u64) -> Result<ParquetReader> {
        ParquetReader::new(Input::new(file, file_len), self.selected.as_deref())
    }
}
