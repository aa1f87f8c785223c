//! Decodes the values of one leaf in one row group.

use super::INVALID;
use super::input::Input;
use super::schema::Leaf;
use crate::io::files::part::call_parser;
use crate::{ErrorKind, Result};
use half::f16;
use parquet::basic::ConvertedType;
use parquet::column::reader::{ColumnReader, ColumnReaderImpl, get_column_reader};
use parquet::data_type::{DataType, FixedLenByteArray};
use parquet::file::metadata::RowGroupMetaData;
use parquet::file::serialized_reader::SerializedPageReader;
use parquet::schema::types::ColumnDescPtr;
use std::ops::Range;
use std::sync::Arc;
use wholemem_comm::{Context, ensure, error};

/// The values that are decoded at a time.
const BATCH_VALUES: usize = 1 << 16;

pub(super) enum Values {
    Bool(Vec<bool>),
    I32(Vec<i32>),
    I64(Vec<i64>),
    F16(Vec<f16>),
    F32(Vec<f32>),
    F64(Vec<f64>),
}

/// The values of one or more consecutive rows.
pub(super) struct Batch {
    /// The numbers of those rows in the file.
    pub rows: Range<u64>,
    pub values: Values,
}

impl Batch {
    pub fn row_count(&self) -> usize {
        (self.rows.end - self.rows.start) as usize
    }

    pub fn value_count(&self) -> usize {
        match &self.values {
            Values::Bool(values) => values.len(),
            Values::I32(values) => values.len(),
            Values::I64(values) => values.len(),
            Values::F16(values) => values.len(),
            Values::F32(values) => values.len(),
            Values::F64(values) => values.len(),
        }
    }
}

/// Reads the rows of a column chunk in ascending order.
pub(super) struct Decoder {
    reader: ColumnReader,
    cursor: Cursor,
}

/// The part of a decoder that does not depend on the type of the values.
struct Cursor {
    column: ColumnDescPtr,
    /// What the user calls the column.
    name: String,
    /// The number of the next row in the file.
    next_row: u64,
}

/// Parquet's description of the structure of some rows. Each has one entry for each value or null.
#[derive(Default)]
struct Levels {
    /// Below the column's maximum for a null or an empty list. Empty if the column can have none.
    definition: Vec<i16>,
    /// Zero at the start of a row. Empty if the column holds no lists.
    repetition: Vec<i16>,
}

impl Decoder {
    /// `first_row` is the number of the group's first row in the file.
    pub fn new(
        input: &Arc<Input>,
        group: &RowGroupMetaData,
        first_row: u64,
        leaf: &Leaf,
    ) -> Result<Self> {
        let chunk = call_parser(|| group.column(leaf.index))?;
        let rows = group.num_rows() as usize;
        let pages = call_parser(|| SerializedPageReader::new(input.clone(), chunk, rows, None))?
            .context(ErrorKind::Io, INVALID)?;
        let column = chunk.column_descr_ptr();
        Ok(Self {
            reader: call_parser(|| get_column_reader(column.clone(), Box::new(pages)))?,
            cursor: Cursor {
                column,
                name: leaf.name.clone(),
                next_row: first_row,
            },
        })
    }

    /// Reads the first batch of `rows`, which must not be empty. If `width` is given, each row must
    /// have that many values.
    pub fn read_batch(&mut self, rows: Range<u64>, width: Option<usize>) -> Result<Batch> {
        let first_row = rows.start;
        let cursor = &mut self.cursor;
        // The library hands over unsigned integers as signed ones with the same bits.
        let converted_type = cursor.column.converted_type();
        let values = match &mut self.reader {
            ColumnReader::BoolColumnReader(reader) => {
                Values::Bool(cursor.read(reader, rows, width)?)
            }
            ColumnReader::Int32ColumnReader(reader) => {
                let values = cursor.read(reader, rows, width)?;
                if converted_type == ConvertedType::UINT_32 {
                    Values::I64(values.iter().map(|&bits| i64::from(bits as u32)).collect())
                } else {
                    Values::I32(values)
                }
            }
            ColumnReader::Int64ColumnReader(reader) => {
                let values = cursor.read(reader, rows, width)?;
                if converted_type == ConvertedType::UINT_64 {
                    check_fits_int64(&values, first_row..cursor.next_row, &cursor.name)?;
                }
                Values::I64(values)
            }
            ColumnReader::FloatColumnReader(reader) => {
                Values::F32(cursor.read(reader, rows, width)?)
            }
            ColumnReader::DoubleColumnReader(reader) => {
                Values::F64(cursor.read(reader, rows, width)?)
            }
            ColumnReader::FixedLenByteArrayColumnReader(reader) => {
                Values::F16(to_float16(&cursor.read(reader, rows, width)?)?)
            }
            _ => {
                let name = &cursor.name;
                return Err(error!(InvalidInput, "the column {name:?} holds no numbers"));
            }
        };
        Ok(Batch {
            rows: first_row..cursor.next_row,
            values,
        })
    }
}

impl Cursor {
    /// Skips to the start of `rows`, and reads up to a batch of them.
    fn read<T: DataType>(
        &mut self,
        reader: &mut ColumnReaderImpl<T>,
        rows: Range<u64>,
        width: Option<usize>,
    ) -> Result<Vec<T::T>> {
        let name = &self.name;
        let invalid = format_args!("{INVALID}: in the column {name:?}");

        let gap = (rows.start - self.next_row) as usize;
        let skipped = call_parser(|| reader.skip_records(gap))?.context(ErrorKind::Io, invalid)?;
        ensure!(skipped == gap, Io, "the column {name:?} ends early");

        let batch_rows = BATCH_VALUES.div_ceil(width.unwrap_or(1));
        let wanted = batch_rows.min((rows.end - rows.start) as usize);
        let mut levels = Levels::default();
        let mut values = Vec::new();
        let definition = Some(&mut levels.definition);
        let repetition = Some(&mut levels.repetition);
        let (count, ..) =
            call_parser(|| reader.read_records(wanted, definition, repetition, &mut values))?
                .context(ErrorKind::Io, invalid)?;
        ensure!(count > 0, Io, "the column {name:?} ends early");

        let read_rows = rows.start..rows.start + count as u64;
        let expected_values = self.check_levels(read_rows.clone(), &levels, width)?;
        ensure!(
            count <= wanted && values.len() == expected_values,
            Io,
            "{invalid}: the number of values does not match the number of rows"
        );
        self.next_row = read_rows.end;
        Ok(values)
    }

    /// Checks that each of `rows` has `width` values and no null. Returns the number of values.
    fn check_levels(
        &self,
        rows: Range<u64>,
        levels: &Levels,
        width: Option<usize>,
    ) -> Result<usize> {
        let name = &self.name;
        let max_level = self.column.max_def_level();
        let absent_value = if levels.repetition.is_empty() {
            "a null"
        } else {
            "a null or an empty list"
        };
        let mut lists = levels.repetition.chunk_by(|_, &level| level != 0);
        let mut position = 0;
        for row in rows {
            let len = lists.next().map_or(1, <[i16]>::len);
            let row_levels = levels.definition.get(position..position + len);
            let row_levels = row_levels.unwrap_or_default();
            ensure!(
                row_levels.iter().all(|&level| level >= max_level),
                InvalidInput,
                "the column {name:?} has {absent_value} in row {row}"
            );
            if let Some(width) = width {
                ensure!(
                    len == width,
                    InvalidInput,
                    "the column {name:?} is ragged: row {row} has {len} values, and the first row \
                     has {width}"
                );
            }
            position += len;
        }
        Ok(position)
    }
}

/// Checks that the uint64 values of `rows` mean the same when they are read as int64.
fn check_fits_int64(values: &[i64], rows: Range<u64>, name: &str) -> Result<()> {
    let Some(index) = values.iter().position(|&bits| bits < 0) else {
        return Ok(());
    };
    let width = values.len() as u64 / (rows.end - rows.start);
    let row = rows.start + index as u64 / width;
    let value = values[index] as u64;
    Err(error!(
        InvalidInput,
        "row {row} of the column {name:?} holds {value}, which does not fit int64"
    ))
}

fn to_float16(values: &[FixedLenByteArray]) -> Result<Vec<f16>> {
    let mut floats = Vec::with_capacity(values.len());
    for value in values {
        let Ok(bytes) = call_parser(|| value.data())?.try_into() else {
            return Err(error!(Io, "{INVALID}: a float16 does not have two bytes"));
        };
        floats.push(f16::from_le_bytes(bytes));
    }
    Ok(floats)
}
