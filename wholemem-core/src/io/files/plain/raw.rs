//! Raw rows. The file has no header, so the user gives the dtype and the shape of a row.

use super::{SAMPLE_BYTES, StoredArray, StoredType, read_up_to};
use crate::base::{DType, RowFormat, check_shape};
use crate::io::files::format::check_raw;
use crate::io::files::part::Header;
use crate::{Error, Result};
use std::fs::File;
use std::sync::Arc;
use wholemem_comm::{ensure, error};

/// `explicit` says that raw rows were asked for, and are not just a guess.
pub(in crate::io::files) fn open(
    file: &Arc<File>,
    file_len: u64,
    explicit: bool,
    row_shape: Option<&[u64]>,
    dtype: Option<DType>,
) -> Result<Header> {
    check_raw(&read_up_to(file, 0, SAMPLE_BYTES)?, explicit)?;
    let row_shape = row_shape.ok_or_else(|| missing_options(explicit))?;
    let dtype = dtype.ok_or_else(|| missing_options(explicit))?;

    let dim = check_shape(&table_shape(0, row_shape), dtype.size())?.dim;
    let row_bytes = RowFormat::new(dim, dtype).bytes() as u64;
    ensure!(
        file_len.is_multiple_of(row_bytes),
        Io,
        "its {file_len} bytes are not whole rows of {row_bytes} bytes: it is cut short, or the \
         dtype or width is wrong"
    );

    let shape = table_shape(file_len / row_bytes, row_shape);
    let array = StoredArray::new(shape, StoredType::Native(dtype), 0);
    let fingerprint = array.fingerprint(file)?;
    Ok(array.into_header(fingerprint))
}

fn table_shape(rows: u64, row_shape: &[u64]) -> Vec<u64> {
    let mut shape = vec![rows];
    shape.extend(row_shape);
    shape
}

fn missing_options(explicit: bool) -> Error {
    if explicit {
        error!(
            InvalidInput,
            "raw rows need their dtype and width: give `dtype` and `dim`"
        )
    } else {
        error!(
            InvalidInput,
            "its extension names no format: give `format`, or if it holds raw rows, give their \
             dtype and width as `dtype` and `dim`"
        )
    }
}
