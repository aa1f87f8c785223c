//! The values of one leaf in one row group.

use super::INVALID;
use super::schema::Leaf;
use crate::io::files::source::FileCursor;
use crate::{Array, Element, ErrorKind, Result};
use parquet::basic::ConvertedType;
use parquet::column::reader::{ColumnReader, ColumnReaderImpl, get_column_reader};
use parquet::data_type::DataType;
use parquet::file::metadata::RowGroupMetaData;
use parquet::file::reader::{ChunkReader, Length};
use parquet::file::serialized_reader::SerializedPageReader;
use parquet::schema::types::ColumnDescPtr;
use std::fs::File;
use std::io::{BufReader, Read};
use std::ops::Range;
use std::sync::Arc;
use wholemem_comm::{Context, ensure, error};

/// Values that are decoded at a time.
const BATCH: usize = 1 << 16;

/// A file as the library reads it, from any thread.
pub(super) struct Input {
    pub file: Arc<File>,
    pub len: u64,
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

    fn get_bytes(&self, start: u64, len: usize) -> parquet::errors::Result<bytes::Bytes> {
        // A damaged length must not become an allocation.
        if start.saturating_add(len as u64) > self.len {
            return Err(std::io::Error::from(std::io::ErrorKind::UnexpectedEof).into());
        }
        let mut bytes = vec![0; len];
        FileCursor::new(&self.file, start).read_exact(&mut bytes)?;
        Ok(bytes.into())
    }
}

/// Takes the values of some rows, and the numbers of those rows in the file.
pub(super) type Sink<'a> = &'a mut dyn FnMut(Array, Range<u64>) -> Result<()>;

/// Reads the rows of a column chunk in ascending order.
pub(super) struct Decoder {
    reader: ColumnReader,
    progress: Progress,
}

struct Progress {
    column: ColumnDescPtr,
    name: String,
    /// In the file.
    next_row: u64,
}

impl Decoder {
    /// `first_row` is that of `group` in the file.
    pub fn new(
        input: &Arc<Input>,
        group: &RowGroupMetaData,
        first_row: u64,
        leaf: &Leaf,
    ) -> Result<Self> {
        let chunk = group.column(leaf.index);
        let pages =
            SerializedPageReader::new(input.clone(), chunk, group.num_rows() as usize, None)
                .context(ErrorKind::Io, INVALID)?;
        Ok(Self {
            reader: get_column_reader(chunk.column_descr_ptr(), Box::new(pages)),
            progress: Progress {
                column: chunk.column_descr_ptr(),
                name: leaf.name.clone(),
                next_row: first_row,
            },
        })
    }

    /// Hands `sink` the values of the file's `rows`, each `width` long.
    pub fn read(&mut self, rows: Range<u64>, width: Option<usize>, sink: Sink) -> Result<()> {
        let progress = &mut self.progress;
        let converted_type = progress.column.converted_type();
        match &mut self.reader {
            ColumnReader::BoolColumnReader(reader) => {
                progress.read(reader, rows, width, |&x| x, sink)
            }
            ColumnReader::Int32ColumnReader(reader) if converted_type == ConvertedType::UINT_32 => {
                progress.read(reader, rows, width, |&x| x as u32 as i64, sink)
            }
            ColumnReader::Int32ColumnReader(reader) => {
                progress.read(reader, rows, width, |&x| x, sink)
            }
            ColumnReader::Int64ColumnReader(reader) if converted_type == ConvertedType::UINT_64 => {
                let name = progress.name.clone();
                let mut checked = |values: Array, rows: Range<u64>| {
                    check_signed(values, &rows, &name)?;
                    sink(values, rows)
                };
                progress.read(reader, rows, width, |&x| x, &mut checked)
            }
            ColumnReader::Int64ColumnReader(reader) => {
                progress.read(reader, rows, width, |&x| x, sink)
            }
            ColumnReader::FloatColumnReader(reader) => {
                progress.read(reader, rows, width, |&x| x, sink)
            }
            ColumnReader::DoubleColumnReader(reader) => {
                progress.read(reader, rows, width, |&x| x, sink)
            }
            ColumnReader::FixedLenByteArrayColumnReader(reader) => progress.read(
                reader,
                rows,
                width,
                |x| bytemuck::pod_read_unaligned::<half::f16>(x.data()),
                sink,
            ),
            _ => Err(error!(
                InvalidInput,
                "the column {:?} holds no numbers", progress.name
            )),
        }
    }
}

/// Checks that the uint64 `values` of `rows` mean the same as int64.
fn check_signed(values: Array, rows: &Range<u64>, name: &str) -> Result<()> {
    let values = values.bytes.cast::<u64>();
    let Some(index) = values.read(|values| values.iter().position(|&x| x > i64::MAX as u64)) else {
        return Ok(());
    };
    let row = rows.start + index as u64 / (values.len() as u64 / (rows.end - rows.start));
    Err(error!(
        InvalidInput,
        "row {row} of the column {name:?} holds {}, which does not fit int64",
        values.get(index)
    ))
}

impl Progress {
    fn read<T: DataType, E: Element>(
        &mut self,
        reader: &mut ColumnReaderImpl<T>,
        rows: Range<u64>,
        width: Option<usize>,
        convert: impl Fn(&T::T) -> E,
        sink: Sink,
    ) -> Result<()> {
        let invalid = format!("{INVALID}: in the column {:?}", self.name);
        let skipped = reader
            .skip_records((rows.start - self.next_row) as usize)
            .context(ErrorKind::Io, &invalid)?;
        self.next_row += skipped as u64;
        while self.next_row < rows.end {
            let wanted =
                ((rows.end - self.next_row) as usize).min(BATCH.div_ceil(width.unwrap_or(1)));
            let mut present = Vec::new();
            let mut repeats = Vec::new();
            let mut values = Vec::new();
            let (count, ..) = reader
                .read_records(wanted, Some(&mut present), Some(&mut repeats), &mut values)
                .context(ErrorKind::Io, &invalid)?;
            ensure!(count > 0, Io, "the column {:?} ends early", self.name);
            let read = self.next_row..self.next_row + count as u64;
            self.check_levels(read.clone(), &present, &repeats, width)?;
            self.next_row = read.end;
            sink(
                (&values.iter().map(&convert).collect::<Vec<E>>()).into(),
                read,
            )?;
        }
        Ok(())
    }

    /// Checks that each of `rows` has `width` values, by Parquet's definition and repetition levels.
    fn check_levels(
        &self,
        rows: Range<u64>,
        present: &[i16],
        repeats: &[i16],
        width: Option<usize>,
    ) -> Result<()> {
        let name = &self.name;
        let lengths = repeats
            .chunk_by(|_, &level| level != 0)
            .map(<[i16]>::len)
            .chain(std::iter::repeat(1));
        let mut position = 0;
        for (row, len) in rows.zip(lengths) {
            let levels = present.get(position..position + len).unwrap_or_default();
            ensure!(
                levels
                    .iter()
                    .all(|&level| level >= self.column.max_def_level()),
                InvalidInput,
                "the column {name:?} has a null{} in row {row}",
                if repeats.is_empty() {
                    ""
                } else {
                    " or an empty list"
                }
            );
            let width = width.unwrap_or(len);
            ensure!(
                len == width,
                InvalidInput,
                "the column {name:?} is ragged: row {row} has {len} values, and the first has {width}"
            );
            position += len;
        }
        Ok(())
    }
}
