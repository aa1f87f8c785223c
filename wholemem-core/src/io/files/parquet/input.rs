//! A file as the Parquet library reads it.

use super::INVALID;
use crate::io::files::part::call_parser;
use crate::io::files::source::FileCursor;
use crate::{ErrorKind, Result};
use bytes::Bytes;
use parquet::file::metadata::{
    ParquetMetaData, ParquetMetaDataOptions, ParquetMetaDataReader, ParquetStatisticsPolicy,
};
use parquet::file::reader::{ChunkReader, Length};
use std::fs::File;
use std::io::{self, BufReader, Read};
use std::sync::Arc;
use wholemem_comm::Context;

/// Several threads can read it at once.
pub(super) struct Input {
    file: Arc<File>,
    len: u64,
}

impl Input {
    pub fn new(file: &Arc<File>, len: u64) -> Arc<Self> {
        Arc::new(Self {
            file: file.clone(),
            len,
        })
    }

    pub fn read_footer(&self) -> Result<ParquetMetaData> {
        let without_statistics = ParquetMetaDataOptions::new()
            .with_column_stats_policy(ParquetStatisticsPolicy::SkipAll)
            .with_encoding_stats_policy(ParquetStatisticsPolicy::SkipAll)
            .with_size_stats_policy(ParquetStatisticsPolicy::SkipAll);
        let reader = ParquetMetaDataReader::new().with_metadata_options(Some(without_statistics));
        call_parser(|| reader.parse_and_finish(self))?.context(ErrorKind::Io, INVALID)
    }
}

impl Length for Input {
    fn len(&self) -> u64 {
        self.len
    }
}

impl ChunkReader for Input {
    type T = BufReader<FileCursor>;

    fn get_read(&self, start: u64) -> parquet::errors::Result<Self::T> {
        Ok(BufReader::new(FileCursor::new(&self.file, start)))
    }

    fn get_bytes(&self, start: u64, len: usize) -> parquet::errors::Result<Bytes> {
        // A damaged length must not become an allocation.
        if start.saturating_add(len as u64) > self.len {
            return Err(io::Error::from(io::ErrorKind::UnexpectedEof).into());
        }
        let mut bytes = vec![0; len];
        FileCursor::new(&self.file, start).read_exact(&mut bytes)?;
        Ok(bytes.into())
    }
}
