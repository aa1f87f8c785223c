//! Parquet: one column for each feature, or one column of lists.

use super::each;
use super::part::{Body, Part};
use crate::backend::Queue;
use crate::backend::ops::{Rows, convert_slice};
use crate::transfer::HostBuffer;
use crate::{Array, DType, ErrorKind, Result};
use parquet::basic::{ConvertedType, LogicalType, Type};
use parquet::column::reader::{ColumnReader, ColumnReaderImpl, get_column_reader};
use parquet::data_type::DataType;
use parquet::file::metadata::{ParquetMetaData, ParquetMetaDataReader};
use parquet::file::serialized_reader::SerializedPageReader;
use parquet::schema::types::ColumnDescriptor;
use std::fs::File;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use wholemem_comm::{Context, ensure, error};

/// Values that are decoded at a time.
const BATCH: usize = 1 << 16;
const INVALID: &str = "not a valid Parquet file";

pub(super) struct Columns {
    metadata: ParquetMetaData,
    /// The leaves to read, and their types.
    leaves: Vec<(usize, DType)>,
}

fn dtype_of(column: &ColumnDescriptor) -> Option<DType> {
    use ConvertedType::*;
    let plain = column.logical_type_ref().is_none();
    Some(match (column.physical_type(), column.converted_type()) {
        (Type::BOOLEAN, _) => DType::Bool,
        (Type::FLOAT, _) => DType::F32,
        (Type::DOUBLE, _) => DType::F64,
        (Type::INT32, INT_8) => DType::I8,
        (Type::INT32, UINT_8) => DType::U8,
        (Type::INT32, INT_16) => DType::I16,
        (Type::INT32, INT_32 | UINT_16) => DType::I32,
        (Type::INT32, NONE) if plain => DType::I32,
        (Type::INT32, UINT_32) | (Type::INT64, INT_64) => DType::I64,
        (Type::INT64, NONE) if plain => DType::I64,
        (Type::FIXED_LEN_BYTE_ARRAY, _) if column.logical_type_ref() == Some(&LogicalType::Float16) => {
            DType::F16
        }
        _ => return None,
    })
}

fn name_of(column: &ColumnDescriptor) -> &str {
    column.path().parts().first().map_or("", String::as_str)
}

/// The columns in which pandas keeps a frame's index.
fn index_columns(metadata: &ParquetMetaData) -> Vec<String> {
    let pandas =
        metadata.file_metadata().key_value_metadata().into_iter().flatten().find(|pair| pair.key == "pandas");
    let notes: serde_json::Value =
        pandas.and_then(|pair| serde_json::from_str(pair.value.as_ref()?).ok()).unwrap_or_default();
    let listed = notes["index_columns"].as_array().into_iter().flatten().filter_map(|name| name.as_str());
    listed.chain(["__index_level_0__"]).map(String::from).collect()
}

impl Columns {
    pub fn open(
        path: &Path,
        file: &File,
        names: Option<&[String]>,
        cast: Option<DType>,
    ) -> Result<(Vec<u64>, DType, Body)> {
        let metadata = ParquetMetaDataReader::new().parse_and_finish(file).context(ErrorKind::Io, INVALID)?;
        let (all, index) = (metadata.file_metadata().schema_descr().columns(), index_columns(&metadata));
        let find = |name: &String| {
            all.iter()
                .position(|column| name_of(column) == name)
                .ok_or_else(|| error!(InvalidInput, "it has no column {name:?}"))
        };
        let chosen: Vec<usize> = match names {
            Some(names) => names.iter().map(find).collect::<Result<_>>()?,
            None => {
                (0..all.len()).filter(|&leaf| !index.iter().any(|name| name == name_of(&all[leaf]))).collect()
            }
        };
        let rows = metadata
            .row_groups()
            .iter()
            .map(|group| group.num_rows().max(0) as u64)
            .fold(0, u64::saturating_add);
        let typed = |&leaf: &usize| {
            let (name, nesting) = (name_of(&all[leaf]), all[leaf].max_rep_level());
            ensure!(
                nesting == 0 || (nesting == 1 && chosen.len() == 1),
                InvalidInput,
                "the column {name:?} holds lists: select one column of flat lists, or columns of numbers"
            );
            // An empty frame's columns often have no type.
            let dtype = dtype_of(&all[leaf]).or((rows == 0).then_some(DType::F32));
            Ok((
                leaf,
                dtype.ok_or_else(|| {
                    error!(
                        InvalidInput,
                        "the column {name:?} holds no numbers of a table's dtypes: select the columns to read"
                    )
                })?,
            ))
        };
        let leaves: Vec<(usize, DType)> = chosen.iter().map(typed).collect::<Result<_>>()?;
        let Some(&(first, dtype)) = leaves.first() else {
            ensure!(rows == 0, InvalidInput, "it has no column to read");
            return Ok((vec![0, 0], DType::F32, Body::Parquet(Self { metadata, leaves })));
        };
        let dtype = match leaves.iter().find(|leaf| leaf.1 != dtype) {
            None => dtype,
            Some(&(other, odd)) => cast.ok_or_else(|| {
                error!(
                    InvalidInput,
                    "the column {:?} is {dtype}, but {:?} is {odd}: give the table's dtype",
                    name_of(&all[first]),
                    name_of(&all[other])
                )
            })?,
        };
        let (lists, mut dim) = (all[first].max_rep_level() == 1, leaves.len());
        let columns = Self { metadata, leaves };
        if let Some(group) =
            columns.metadata.row_groups().iter().position(|group| lists && group.num_rows() > 0)
        {
            columns.decode(path, group, first, std::slice::from_ref(&(0..1)), None, &mut |values, _| {
                dim = values.len();
                Ok(())
            })?;
        }
        Ok((vec![rows, dim as u64], dtype, Body::Parquet(columns)))
    }

    /// The names of the columns, unless there is only one.
    pub fn names(&self) -> Vec<&str> {
        let all = self.metadata.file_metadata().schema_descr().columns();
        self.leaves.iter().filter(|_| self.leaves.len() > 1).map(|leaf| name_of(&all[leaf.0])).collect()
    }

    pub fn read(&self, part: &Part, runs: &[Range<u64>], out: Array) -> Result<()> {
        let (dim, width, size) = (part.dim(), part.dim() / self.leaves.len(), part.dtype.size());
        let (mut first, mut filled, mut tasks) = (0, 0, Vec::new());
        for (group, rows) in
            self.metadata.row_groups().iter().map(|group| group.num_rows().max(0) as u64).enumerate()
        {
            let within = |run: &Range<u64>| {
                run.start.clamp(first, first + rows) - first..run.end.clamp(first, first + rows) - first
            };
            let runs: Arc<[Range<u64>]> = runs.iter().map(within).filter(|run| !run.is_empty()).collect();
            tasks.extend(
                self.leaves
                    .iter()
                    .enumerate()
                    .filter(|_| !runs.is_empty())
                    .map(|(column, leaf)| (group, column, leaf.0, runs.clone(), filled)),
            );
            (first, filled) =
                (first + rows, filled + runs.iter().map(|run| (run.end - run.start) as usize).sum::<usize>());
        }
        each(tasks, |(group, column, leaf, runs, mut row)| {
            let mut buffer = HostBuffer::default();
            self.decode(&part.path, group, leaf, &runs, Some(width), &mut |values, rows| {
                let cast = buffer.room(values.len(), part.dtype)?;
                values
                    .bytes
                    .read(|from| cast.bytes.write(|to| convert_slice(from, values.dtype, to, part.dtype)));
                let place = out.rows(row..row + rows, dim).bytes;
                let to =
                    Rows::dense(place.slice(column * width * size..place.len()), dim * size).of(part.dtype);
                row += rows;
                Queue::new(None, Default::default()).copy_rows(cast.dense(width), to, rows, width)
            })
        })
        .map(drop)
    }

    /// Hands `take` the values of `runs` of one row group and column, with their number of rows, each `width` long.
    fn decode(
        &self,
        path: &Path,
        group: usize,
        leaf: usize,
        runs: &[Range<u64>],
        width: Option<usize>,
        take: &mut dyn FnMut(Array, usize) -> Result<()>,
    ) -> Result<()> {
        // Clones of one descriptor would share its offset.
        let (file, groups) =
            (File::open(path).context(ErrorKind::Io, "opening")?, self.metadata.row_groups());
        let (chunk, first_row) =
            (groups[group].column(leaf), groups[..group].iter().map(|group| group.num_rows() as u64).sum());
        let pages = SerializedPageReader::new(Arc::new(file), chunk, groups[group].num_rows() as usize, None)
            .context(ErrorKind::Io, INVALID)?;
        let job = Decoding { column: chunk.column_descr(), first_row, runs, width };
        match get_column_reader(chunk.column_descr_ptr(), Box::new(pages)) {
            ColumnReader::BoolColumnReader(reader) => job.run(reader, |&x| x, take),
            ColumnReader::Int32ColumnReader(reader)
                if job.column.converted_type() == ConvertedType::UINT_32 =>
            {
                job.run(reader, |&x| x as u32 as i64, take)
            }
            ColumnReader::Int32ColumnReader(reader) => job.run(reader, |&x| x, take),
            ColumnReader::Int64ColumnReader(reader) => job.run(reader, |&x| x, take),
            ColumnReader::FloatColumnReader(reader) => job.run(reader, |&x| x, take),
            ColumnReader::DoubleColumnReader(reader) => job.run(reader, |&x| x, take),
            ColumnReader::FixedLenByteArrayColumnReader(reader) => {
                job.run(reader, |x| bytemuck::pod_read_unaligned::<half::f16>(x.data()), take)
            }
            _ => Err(error!(InvalidInput, "the column {:?} holds no numbers", name_of(job.column))),
        }
    }
}

struct Decoding<'a> {
    column: &'a ColumnDescriptor,
    first_row: u64,
    runs: &'a [Range<u64>],
    width: Option<usize>,
}

impl Decoding<'_> {
    fn run<T: DataType, E: crate::Element>(
        &self,
        mut reader: ColumnReaderImpl<T>,
        convert: impl Fn(&T::T) -> E,
        take: &mut dyn FnMut(Array, usize) -> Result<()>,
    ) -> Result<()> {
        let (name, mut next) = (name_of(self.column), 0);
        for run in self.runs {
            next += reader.skip_records((run.start - next) as usize).context(ErrorKind::Io, INVALID)? as u64;
            while next < run.end {
                let wanted = ((run.end - next) as usize).min(BATCH.div_ceil(self.width.unwrap_or(1)));
                let (mut present, mut repeats, mut values) = (Vec::new(), Vec::new(), Vec::new());
                let (rows, ..) = reader
                    .read_records(wanted, Some(&mut present), Some(&mut repeats), &mut values)
                    .context(ErrorKind::Io, INVALID)?;
                ensure!(rows > 0, Io, "the column {name:?} ends early");
                let mut position = 0;
                let lengths =
                    repeats.chunk_by(|_, &level| level != 0).map(<[i16]>::len).chain(std::iter::repeat(1));
                for (row, len) in (self.first_row + next..).zip(lengths).take(rows) {
                    let missing = present.get(position..position + len).is_some_and(|levels| {
                        levels.iter().any(|&level| level < self.column.max_def_level())
                    });
                    ensure!(
                        !missing,
                        InvalidInput,
                        "the column {name:?} has a null{} in row {row}",
                        if repeats.is_empty() { "" } else { " or an empty list" }
                    );
                    let width = self.width.unwrap_or(len);
                    ensure!(
                        len == width,
                        InvalidInput,
                        "the column {name:?} is ragged: row {row} has {len} values, and the first has {width}"
                    );
                    position += len;
                }
                take((&values.iter().map(&convert).collect::<Vec<E>>()).into(), rows)?;
                next += rows as u64;
            }
        }
        Ok(())
    }
}
