//! The header of a safetensors file: its length in 8 bytes, and then JSON.

use super::{StoredArray, StoredType, unsupported_dtype};
use crate::base::DType;
use crate::io::files::part::{Header, call_parser};
use crate::io::files::source::FileCursor;
use crate::{ErrorKind, Result};
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};
use std::fs::File;
use std::io::{BufReader, Read};
use std::sync::Arc;
use wholemem_comm::{Context, ensure, error};

const INVALID: &str = "not a valid safetensors header";
const LENGTH_BYTES: usize = size_of::<u64>();
const MAX_JSON_BYTES: u64 = 16 << 20;
const PAGE_BYTES: usize = 4096;

/// The format's types, in the order of [`DType::ALL`].
const SAFETENSORS_TYPES: [Dtype; 11] = {
    use Dtype::*;
    [F16, BF16, F32, F64, I8, U8, I16, I32, I64, BOOL, F8_E4M3]
};

/// Opens the `selected` tensor, or else the only one.
pub(in crate::io::files) fn open(
    file: &Arc<File>,
    file_len: u64,
    selected: Option<&[String]>,
) -> Result<Header> {
    let mut reader = FileCursor::new(file, 0);
    let json_bytes = read_json_length(&mut reader)?;
    let json = BufReader::new(reader.take(json_bytes));
    let metadata: Metadata =
        call_parser(|| serde_json::from_reader(json))?.context(ErrorKind::Io, INVALID)?;
    let tensor = select_tensor(&metadata, selected)?;

    let shape = tensor.shape.iter().map(|&len| len as u64).collect();
    let header_bytes = LENGTH_BYTES as u64 + json_bytes;
    let (start, _end) = tensor.data_offsets;
    let offset = header_bytes.saturating_add(start as u64);
    let array = StoredArray::new(shape, stored_type(tensor.dtype)?, offset);
    array.check_len(file_len)?;
    let fingerprint = array.fingerprint(file)?;
    Ok(array.into_header(fingerprint))
}

fn read_json_length(reader: &mut FileCursor) -> Result<u64> {
    let mut bytes = [0; LENGTH_BYTES];
    reader
        .read_exact(&mut bytes)
        .context(ErrorKind::Io, INVALID)?;
    let length = u64::from_le_bytes(bytes);
    ensure!(
        length <= MAX_JSON_BYTES,
        Io,
        "{INVALID}: it claims {length} bytes"
    );
    Ok(length)
}

fn select_tensor<'a>(
    metadata: &'a Metadata,
    selected: Option<&[String]>,
) -> Result<&'a TensorInfo> {
    let names = metadata.offset_keys();
    let [name] = selected.unwrap_or(&names) else {
        return Err(error!(
            InvalidInput,
            "it holds the tensors {names:?}: select one with `columns`"
        ));
    };
    metadata
        .info(name)
        .ok_or_else(|| error!(InvalidInput, "it has no tensor {name:?}, only {names:?}"))
}

fn stored_type(dtype: Dtype) -> Result<StoredType> {
    match dtype {
        Dtype::U16 => Ok(StoredType::Unsigned { bytes: 2 }),
        Dtype::U32 => Ok(StoredType::Unsigned { bytes: 4 }),
        Dtype::U64 => Ok(StoredType::Unsigned { bytes: 8 }),
        _ => match SAFETENSORS_TYPES.iter().position(|&known| known == dtype) {
            Some(index) => Ok(StoredType::Native(DType::ALL[index])),
            None => Err(unsupported_dtype(dtype)),
        },
    }
}

/// The header of a safetensors file that holds one tensor, called `rows`.
pub(crate) fn safetensors_header(shape: &[u64], dtype: DType) -> Result<Vec<u8>> {
    let shape: Vec<usize> = shape.iter().map(|&len| len as usize).collect();
    let data_bytes = shape.iter().product::<usize>() * dtype.size();
    let tensor = TensorInfo {
        dtype: SAFETENSORS_TYPES[dtype as usize],
        shape,
        data_offsets: (0, data_bytes),
    };
    let what = "a safetensors header";
    let metadata = Metadata::new(None, vec![("rows".to_owned(), tensor)])
        .context(ErrorKind::InvalidInput, what)?;
    let mut json = serde_json::to_vec(&metadata).context(ErrorKind::InvalidInput, what)?;

    // Spaces after the JSON make the rows start at a page boundary.
    let header_bytes = (LENGTH_BYTES + json.len()).next_multiple_of(PAGE_BYTES);
    json.resize(header_bytes - LENGTH_BYTES, b' ');

    let mut header = (json.len() as u64).to_le_bytes().to_vec();
    header.extend(json);
    Ok(header)
}
