//! The formats that store a plain array of elements: `.npy`, safetensors and raw rows.

pub(super) mod npy;
pub(super) mod raw;
mod read;
pub(super) mod safetensors;

pub(super) use npy::NPY_TYPES;
pub(crate) use safetensors::safetensors_header;

use super::npz::Member;
use super::part::{Body, Header};
use super::source::FileCursor;
use crate::base::DType;
use crate::{Error, ErrorKind, Result};
use std::fmt::Display;
use std::fs::File;
use std::io::Read;
use std::sync::Arc;
use twox_hash::XxHash3_64;
use wholemem_comm::{Context, ensure, error};

/// The size of the samples that tell a file's format, and that make up its fingerprint.
const SAMPLE_BYTES: u64 = 4096;

/// How the elements of an array lie in its file.
pub(crate) struct Plain {
    /// Where the elements start: in the file, or in the inflated bytes of a deflated member.
    pub offset: u64,
    pub(super) big_endian: bool,
    /// Whether the elements are in column-major order.
    pub(super) by_column: bool,
    /// The size of an element in the file.
    element_bytes: usize,
    /// The same size if the type is uint16, uint32 or uint64. See [`StoredType::Unsigned`].
    pub(super) unsigned_bytes: Option<usize>,
    /// The array's place in the archive, if the file is an `.npz` file.
    pub(super) member: Option<Member>,
}

/// The type of the elements in a file.
#[derive(Clone, Copy)]
enum StoredType {
    /// A type that a table can have.
    Native(DType),
    /// No table has uint16, uint32 or uint64. The first is read as int32, and the others as int64.
    Unsigned { bytes: usize },
}

impl StoredType {
    /// The dtype that the elements have once they are read.
    fn dtype(self) -> DType {
        match self {
            Self::Native(dtype) => dtype,
            Self::Unsigned { bytes: 2 } => DType::I32,
            Self::Unsigned { .. } => DType::I64,
        }
    }

    fn size(self) -> usize {
        match self {
            Self::Native(dtype) => dtype.size(),
            Self::Unsigned { bytes } => bytes,
        }
    }
}

/// An array whose place in its file is known.
pub(super) struct StoredArray {
    pub plain: Plain,
    shape: Vec<u64>,
    dtype: DType,
}

impl StoredArray {
    /// A little-endian, row-major array that starts at `offset`.
    fn new(shape: Vec<u64>, stored_type: StoredType, offset: u64) -> Self {
        let unsigned_bytes = match stored_type {
            StoredType::Native(_) => None,
            StoredType::Unsigned { bytes } => Some(bytes),
        };
        let plain = Plain {
            offset,
            big_endian: false,
            by_column: false,
            element_bytes: stored_type.size(),
            unsigned_bytes,
            member: None,
        };
        Self {
            plain,
            shape,
            dtype: stored_type.dtype(),
        }
    }

    fn data_bytes(&self) -> u64 {
        element_count(&self.shape).saturating_mul(self.plain.element_bytes as u64)
    }

    /// The position after the last element.
    fn end(&self) -> u64 {
        self.plain.offset.saturating_add(self.data_bytes())
    }

    /// Checks that a file of `file_len` bytes holds all the elements.
    pub fn check_len(&self, file_len: u64) -> Result<()> {
        ensure!(
            self.end() <= file_len,
            Io,
            "the file is too short: it has {file_len} bytes, and its shape {:?} needs {}",
            self.shape,
            self.end()
        );
        Ok(())
    }

    /// A hash of the first and the last elements. [`StoredArray::check_len`] must have passed.
    fn fingerprint(&self, file: &Arc<File>) -> Result<u64> {
        let len = self.data_bytes().min(SAMPLE_BYTES);
        let first = read_up_to(file, self.plain.offset, len)?;
        let last = read_up_to(file, self.end() - len, len)?;
        Ok(XxHash3_64::oneshot(&[first, last].concat()))
    }

    pub fn into_header(self, fingerprint: u64) -> Header {
        Header {
            shape: self.shape,
            dtype: self.dtype,
            body: Body::Plain(self.plain),
            column_names: None,
            fingerprint,
        }
    }
}

/// The number of elements in an array of this shape, or `u64::MAX` if that overflows.
pub(super) fn element_count(shape: &[u64]) -> u64 {
    let mut count: u64 = 1;
    for &len in shape {
        count = count.saturating_mul(len);
    }
    count
}

/// Reads `len` bytes at `position`, or fewer if the file ends first.
fn read_up_to(file: &Arc<File>, position: u64, len: u64) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    FileCursor::new(file, position)
        .take(len)
        .read_to_end(&mut bytes)
        .context(ErrorKind::Io, "reading")?;
    Ok(bytes)
}

fn unsupported_dtype(name: impl Display) -> Error {
    let supported = DType::ALL.map(DType::name).join(", ");
    error!(InvalidInput, "its dtype {name} is not one of {supported}")
}
