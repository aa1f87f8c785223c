//! Parquet: one column for each feature, or one column of lists or of Spark ML's dense vectors.

mod decode;
mod schema;

use super::part::{Body, Header};
use super::{each, hash_of};
use crate::backend::Queue;
use crate::backend::fit::Fit;
use crate::backend::ops::{Rows, convert_slice};
use crate::backend::transfer::HostBuffer;
use crate::{Array, DType, ErrorKind, Result};
use decode::{Decoder, Input};
use parking_lot::Mutex;
use parquet::file::metadata::{
    ParquetMetaData, ParquetMetaDataOptions, ParquetMetaDataReader,
    ParquetStatisticsPolicy::SkipAll,
};
use parquet::file::reader::ChunkReader;
use schema::{Leaf, Selection};
use std::collections::HashMap;
use std::fs::File;
use std::ops::Range;
use std::sync::Arc;
use wholemem_comm::{Context, ensure, error};

const INVALID: &str = "not a valid Parquet file";
/// The first bytes of a file, which go into its fingerprint.
const SAMPLE_BYTES: u64 = 4096;
/// Up to this many leaves keep their decoders, and so a page each, from one read to the next. Finding
/// a row again is quick in a column of numbers, but in one of lists it takes decoding all before it.
const MAX_KEPT_DECODERS: usize = 4;

/// A file that has been looked into. Its footer is read again with its rows, since those of a
/// thousand wide files would take more memory than the load may.
pub(super) struct Columns {
    selected: Option<Vec<String>>,
}

pub(super) struct ColumnsReader {
    input: Arc<Input>,
    metadata: ParquetMetaData,
    selection: Selection,
    /// For each row group, the rows before it; then all rows.
    starts: Vec<u64>,
    /// By row group, and by position among the selected leaves.
    kept: Mutex<HashMap<(usize, usize), Decoder>>,
}

/// The rows that a read takes from one row group.
struct Share {
    group: usize,
    runs: Vec<Range<u64>>,
    /// The place of the first in the output.
    first: usize,
}

impl Columns {
    pub fn open(
        file: &Arc<File>,
        len: u64,
        names: Option<&[String]>,
        cast: Option<DType>,
    ) -> Result<Header> {
        let columns = Self {
            selected: names.map(Vec::from),
        };
        let reader = columns.reader(file, len)?;
        let leaves = &reader.selection.leaves;
        ensure!(
            reader.rows() == 0 || !leaves.is_empty(),
            InvalidInput,
            "it has no column to read"
        );
        let names: Vec<&str> = leaves.iter().map(|leaf| leaf.name.as_str()).collect();
        let start = reader
            .input
            .get_bytes(0, len.min(SAMPLE_BYTES) as usize)
            .context(ErrorKind::Io, INVALID)?;
        Ok(Header {
            shape: vec![reader.rows(), reader.dim()? as u64],
            dtype: reader.selection.dtype(cast)?,
            column_names: (names.len() > 1).then(|| hash_of(&names)),
            fingerprint: hash_of(&(&names, len, start)),
            body: Body::Parquet(columns),
        })
    }

    pub fn reader(&self, file: &Arc<File>, len: u64) -> Result<ColumnsReader> {
        let input = Arc::new(Input {
            file: file.clone(),
            len,
        });
        let without_statistics = ParquetMetaDataOptions::new()
            .with_column_stats_policy(SkipAll)
            .with_encoding_stats_policy(SkipAll)
            .with_size_stats_policy(SkipAll);
        let metadata = ParquetMetaDataReader::new()
            .with_metadata_options(Some(without_statistics))
            .parse_and_finish(&*input)
            .context(ErrorKind::Io, INVALID)?;
        let mut starts = vec![0u64];
        for group in metadata.row_groups() {
            starts.push(starts[starts.len() - 1].saturating_add(group.num_rows().max(0) as u64));
        }
        let selection = Selection::new(
            &metadata,
            self.selected.as_deref(),
            starts.last() == Some(&0),
        )?;
        Ok(ColumnsReader {
            input,
            metadata,
            selection,
            starts,
            kept: Mutex::default(),
        })
    }
}

impl ColumnsReader {
    fn rows(&self) -> u64 {
        self.starts[self.starts.len() - 1]
    }

    fn group_of(&self, row: u64) -> usize {
        self.starts.partition_point(|&start| start <= row) - 1
    }

    fn decoder(&self, group: usize, leaf: &Leaf) -> Result<Decoder> {
        Decoder::new(
            &self.input,
            self.metadata.row_group(group),
            self.starts[group],
            leaf,
        )
    }

    /// The number of columns, or the length of the first list.
    fn dim(&self) -> Result<usize> {
        let mut dim = self.selection.leaves.len();
        if let Some(leaf) = self
            .selection
            .leaves
            .iter()
            .find(|leaf| leaf.lists && self.rows() > 0)
        {
            let group = self.group_of(0);
            self.check_dense(group, std::slice::from_ref(&(0..1)))?;
            self.decoder(group, leaf)?
                .read(0..1, None, &mut |values, _| {
                    dim = values.len();
                    Ok(())
                })?;
        }
        Ok(dim)
    }

    /// The values of a sparse vector can have the length of a dense one's, so only its kind tells.
    fn check_dense(&self, group: usize, runs: &[Range<u64>]) -> Result<()> {
        let Some(leaf) = &self.selection.vector_kinds else {
            return Ok(());
        };
        let mut check = |kinds: Array, rows: Range<u64>| {
            let sparse = kinds
                .bytes
                .cast::<i32>()
                .read(|kinds| kinds.iter().position(|&kind| kind != 1));
            match sparse.map(|index| rows.start + index as u64) {
                Some(row) => Err(error!(
                    InvalidInput,
                    "the column {:?} has a sparse vector in row {row}: write it with Spark's vector_to_array",
                    leaf.name
                )),
                None => Ok(()),
            }
        };
        let mut decoder = self.decoder(group, leaf)?;
        runs.iter()
            .try_for_each(|run| decoder.read(run.clone(), Some(1), &mut check))
    }

    fn shares(&self, runs: &[Range<u64>]) -> Vec<Share> {
        let mut shares = Vec::<Share>::new();
        let mut filled = 0;
        for mut rest in runs.iter().cloned() {
            while !rest.is_empty() {
                let group = self.group_of(rest.start);
                let run = rest.start..rest.end.min(self.starts[group + 1]);
                let first = filled;
                filled += (run.end - run.start) as usize;
                rest.start = run.end;
                match shares.last_mut() {
                    Some(share) if share.group == group => share.runs.push(run),
                    _ => shares.push(Share {
                        group,
                        runs: vec![run],
                        first,
                    }),
                }
            }
        }
        shares
    }

    /// Reads the ascending `runs` of rows, each of `dim` elements, into `out`.
    pub fn read(&self, runs: &[Range<u64>], dim: usize, out: Array) -> Result<()> {
        let shares = self.shares(runs);
        shares
            .iter()
            .try_for_each(|share| self.check_dense(share.group, &share.runs))?;
        let columns = self.selection.leaves.len();
        let tasks = shares
            .iter()
            .flat_map(|share| (0..columns).map(move |column| (share, column)));
        let last_group = shares.last().map(|share| share.group);
        each(tasks.collect(), |(share, column)| {
            let kept = self.kept.lock().remove(&(share.group, column));
            let leaf = &self.selection.leaves[column];
            let mut decoder = kept.map_or_else(|| self.decoder(share.group, leaf), Ok)?;
            self.fill_column(&mut decoder, share, column, dim, out)?;
            if columns <= MAX_KEPT_DECODERS && Some(share.group) == last_group {
                self.kept.lock().insert((share.group, column), decoder);
            }
            Ok(())
        })?;
        self.kept
            .lock()
            .retain(|&(group, _), _| Some(group) == last_group);
        Ok(())
    }

    /// Writes the values of one of the selected leaves to their places in the rows of `out`.
    fn fill_column(
        &self,
        decoder: &mut Decoder,
        share: &Share,
        column: usize,
        dim: usize,
        out: Array,
    ) -> Result<()> {
        let name = &self.selection.leaves[column].name;
        let width = dim / self.selection.leaves.len();
        let size = out.dtype.size();
        let mut buffer = HostBuffer::default();
        let mut filled = share.first;
        let mut place = |values: Array, rows: Range<u64>| {
            if let Some(misfit) = Fit::Whole.first_misfit(values, out.dtype) {
                let row = rows.start + (misfit.index / width) as u64;
                return Err(misfit.error(format_args!("row {row} of the column {name:?}")));
            }
            let cast = buffer.room(values.len(), out.dtype)?;
            values.bytes.read(|from| {
                cast.bytes
                    .write(|to| convert_slice(from, values.dtype, to, out.dtype))
            });
            let count = (rows.end - rows.start) as usize;
            let whole_rows = out.rows(filled..filled + count, dim).bytes;
            filled += count;
            let to = Rows::dense(
                whole_rows.slice(column * width * size..whole_rows.len()),
                dim * size,
            );
            Queue::new(None, Default::default()).copy_rows(
                cast.dense(width),
                to.of(out.dtype),
                count,
                width,
            )
        };
        share
            .runs
            .iter()
            .try_for_each(|run| decoder.read(run.clone(), Some(width), &mut place))
    }
}
