//! The header of an `.npy` file.

use super::{SAMPLE_BYTES, StoredArray, StoredType, read_up_to, unsupported_dtype};
use crate::base::DType;
use crate::io::files::format::{NPY_MAGIC, check_raw, describe_magic};
use crate::io::files::part::{Header, call_parser};
use crate::io::files::source::FileCursor;
use crate::{ErrorKind, Result};
use npyz::{Endianness, NpyHeader, Order, TypeStr};
use std::fs::File;
use std::io::Read;
use std::sync::Arc;
use wholemem_comm::{Context, ensure, error};

/// The limit that numpy has too.
const MAX_HEADER_BYTES: u64 = 10_012;

/// numpy's type codes, in the order of [`DType::ALL`]. It has none for bfloat16 and float8.
pub(crate) const NPY_TYPES: [&str; 11] =
    ["f2", "", "f4", "f8", "i1", "u1", "i2", "i4", "i8", "b1", ""];

pub(in crate::io::files) fn open(file: &Arc<File>, file_len: u64) -> Result<Header> {
    check_magic(&read_up_to(file, 0, SAMPLE_BYTES)?)?;
    let array = read_header(FileCursor::new(file, 0))?;
    array.check_len(file_len)?;

    let after_array = read_up_to(file, array.end(), NPY_MAGIC.len() as u64)?;
    ensure!(
        after_array != NPY_MAGIC,
        InvalidInput,
        "it holds several arrays, one after another: save each to a file of its own"
    );
    let fingerprint = array.fingerprint(file)?;
    Ok(array.into_header(fingerprint))
}

/// Refuses a file that does not start like an `.npy` file, and says what it seems to be.
fn check_magic(start: &[u8]) -> Result<()> {
    // The parser reports a file that ends within the magic number.
    if start.starts_with(NPY_MAGIC) || NPY_MAGIC.starts_with(start) {
        return Ok(());
    }
    let advice = if let Some(description) = describe_magic(start) {
        description.to_owned()
    } else if let Err(not_raw) = check_raw(start, false) {
        not_raw.to_string()
    } else {
        "if it holds raw rows, pass format=\"raw\" with their `dim` and `dtype`".to_owned()
    };
    Err(error!(InvalidInput, "it has no .npy header; {advice}"))
}

/// Reads the header that `reader` starts with.
pub(in crate::io::files) fn read_header(reader: impl Read) -> Result<StoredArray> {
    let mut reader = reader.take(MAX_HEADER_BYTES);
    let header = call_parser(|| NpyHeader::from_reader(&mut reader))?
        .context(ErrorKind::InvalidInput, "not a valid .npy header")?;
    let header_bytes = MAX_HEADER_BYTES - reader.limit();

    ensure!(
        !header.uses_pickled_array(),
        InvalidInput,
        "it holds pickled objects, which are never loaded"
    );
    let npyz::DType::Plain(code) = header.dtype() else {
        let description = call_parser(|| header.dtype().descr())?;
        return Err(unsupported_dtype(description));
    };

    let shape = header.shape();
    // With a single row or a single column, both orders are the same.
    let order_matters = shape.iter().filter(|&&len| len > 1).count() > 1;
    let mut array = StoredArray::new(shape.to_vec(), stored_type(&code)?, header_bytes);
    array.plain.big_endian = code.endianness() == Endianness::Big;
    array.plain.by_column = order_matters && header.order() == Order::Fortran;
    Ok(array)
}

fn stored_type(code: &TypeStr) -> Result<StoredType> {
    // The first character gives the byte order, as in "<f4".
    let text = code.to_string();
    match text.get(1..).unwrap_or_default() {
        "u2" => Ok(StoredType::Unsigned { bytes: 2 }),
        "u4" => Ok(StoredType::Unsigned { bytes: 4 }),
        "u8" => Ok(StoredType::Unsigned { bytes: 8 }),
        name => match NPY_TYPES.iter().position(|&known| known == name) {
            Some(index) => Ok(StoredType::Native(DType::ALL[index])),
            None => Err(unsupported_dtype(code)),
        },
    }
}
