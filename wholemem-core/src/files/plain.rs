//! The formats whose elements lie in the file as they are: npy, safetensors and raw rows.

use super::part::{Body, Part};
use super::{at, each};
use crate::array::windows;
use crate::limits::check_shape;
use crate::memory::Span;
use crate::{Array, DType, ErrorKind, Result};
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};
use std::fs::File;
use std::io::Read;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use wholemem_comm::{Context, ensure, error};

/// As in numpy.
const MAX_NPY_HEADER: u64 = 10_012;
const MAX_SAFETENSORS_HEADER: u64 = 16 << 20;
/// Bytes that one thread reads at a time.
const TASK_BYTES: usize = 2 << 20;

/// By [`DType::ALL`].
pub(super) const NPY_TYPES: [&str; 10] = ["f2", "", "f4", "f8", "i1", "u1", "i2", "i4", "i8", "b1"];
const SAFETENSORS_TYPES: [Dtype; 10] = {
    use Dtype::*;
    [F16, BF16, F32, F64, I8, U8, I16, I32, I64, BOOL]
};

#[derive(Default)]
pub(crate) struct Plain {
    pub offset: u64,
    pub(super) big_endian: bool,
    pub(super) by_column: bool,
}

type Header = (Vec<u64>, DType, Body);

fn unsupported(dtype: impl std::fmt::Display) -> crate::Error {
    error!(InvalidInput, "its dtype {dtype} is none of {}", DType::ALL.map(DType::name).join(", "))
}

/// The start of a safetensors file that holds one tensor, called `rows`.
pub(crate) fn safetensors_header(shape: &[u64], dtype: DType) -> Result<Vec<u8>> {
    let shape: Vec<usize> = shape.iter().map(|&len| len as usize).collect();
    let data_offsets = (0, shape.iter().product::<usize>() * dtype.size());
    let tensors =
        vec![("rows".into(), TensorInfo { dtype: SAFETENSORS_TYPES[dtype as usize], shape, data_offsets })];
    let metadata = Metadata::new(None, tensors).context(ErrorKind::InvalidInput, "a safetensors header")?;
    let mut text = serde_json::to_vec(&metadata).context(ErrorKind::InvalidInput, "a safetensors header")?;
    // Rows then start on a page.
    text.resize((text.len() + 8).next_multiple_of(4096) - 8, b' ');
    Ok([&(text.len() as u64).to_le_bytes()[..], &text].concat())
}

impl Plain {
    pub(super) fn npy(file: &File) -> Result<Header> {
        let mut start = file.take(MAX_NPY_HEADER);
        let header = npyz::NpyHeader::from_reader(&mut start)
            .context(ErrorKind::InvalidInput, "not a valid .npy header")?;
        ensure!(
            !header.uses_pickled_array(),
            InvalidInput,
            "it holds pickled objects, which are never loaded"
        );
        let npyz::DType::Plain(code) = header.dtype() else {
            return Err(unsupported(header.dtype().descr()));
        };
        let found = NPY_TYPES
            .iter()
            .position(|name| code.to_string().get(1..) == Some(name))
            .ok_or_else(|| unsupported(&code))?;
        let plain = Self {
            offset: MAX_NPY_HEADER - start.limit(),
            big_endian: code.endianness() == npyz::Endianness::Big,
            by_column: header.order() == npyz::Order::Fortran
                && header.shape().iter().filter(|&&len| len > 1).count() > 1,
        };
        Ok((header.shape().into(), DType::ALL[found], Body::Plain(plain)))
    }

    pub(super) fn safetensors(mut file: &File, names: Option<&[String]>) -> Result<Header> {
        let (mut len, invalid) = ([0; 8], "not a valid safetensors header");
        file.read_exact(&mut len).context(ErrorKind::Io, invalid)?;
        let len = u64::from_le_bytes(len);
        ensure!(len <= MAX_SAFETENSORS_HEADER, Io, "{invalid}: it claims {len} bytes");
        let metadata: Metadata = serde_json::from_reader(std::io::BufReader::new(file.take(len)))
            .context(ErrorKind::Io, invalid)?;
        let all = metadata.offset_keys();
        let [name] = names.unwrap_or(&all) else {
            return Err(error!(InvalidInput, "it holds the tensors {all:?}: select one"));
        };
        let tensor = metadata
            .info(name)
            .ok_or_else(|| error!(InvalidInput, "it has no tensor {name:?}, only {all:?}"))?;
        let found = SAFETENSORS_TYPES
            .iter()
            .position(|&dtype| dtype == tensor.dtype)
            .ok_or_else(|| unsupported(tensor.dtype))?;
        let plain =
            Self { offset: (8 + len).saturating_add(tensor.data_offsets.0 as u64), ..Self::default() };
        Ok((tensor.shape.iter().map(|&len| len as u64).collect(), DType::ALL[found], Body::Plain(plain)))
    }

    pub(super) fn raw(file: &File, len: u64, row: Option<&[u64]>, dtype: Option<DType>) -> Result<Header> {
        let (Some(row), Some(dtype)) = (row, dtype) else {
            return Err(error!(
                InvalidInput,
                "its extension is none of .npy, .safetensors and .parquet; to read it as raw rows, give their dtype and width"
            ));
        };
        let mut start = Vec::new();
        file.take(6).read_to_end(&mut start).context(ErrorKind::Io, "reading")?;
        for (magic, format) in [
            (&b"\x93NUMPY"[..], "an .npy file"),
            (b"PAR1\x15", "a Parquet file"),
            (b"PK\x03\x04", "a zip archive, such as .npz or .pt"),
        ] {
            ensure!(
                !start.starts_with(magic),
                InvalidInput,
                "its name says raw rows, but it starts like {format}"
            );
        }
        let row_bytes = (check_shape(&[&[0], row].concat(), 1)?.1 * dtype.size()) as u64;
        ensure!(
            len.is_multiple_of(row_bytes),
            Io,
            "its {len} bytes are not whole rows of {row_bytes} bytes: it is cut short, or the dtype or width is wrong"
        );
        Ok(([&[len / row_bytes], row].concat(), dtype, Body::Plain(Self::default())))
    }

    /// Brings bytes as they were read into this machine's order.
    pub(super) fn to_native(&self, bytes: Span<u8>, dtype: DType) {
        if self.big_endian {
            bytes.write(|bytes| bytes.chunks_exact_mut(dtype.size()).for_each(<[u8]>::reverse));
        }
    }

    pub(super) fn read(&self, part: &Part, runs: &[Range<u64>], out: Array) -> Result<()> {
        let (file, dim, size, mut filled) =
            (at(&part.path, File::open(&part.path))?, part.dim(), part.dtype.size(), 0);
        // Columns are read one by one, so their tasks take more rows.
        let grain = if self.by_column { 4 * TASK_BYTES } else { TASK_BYTES } / part.row_bytes();
        let tasks = runs.iter().flat_map(|run| {
            windows((run.end - run.start) as usize, grain)
                .map(|rows| (run.start + rows.start as u64, rows.len()))
        });
        let tasks = tasks.map(|(first, count)| {
            filled += count;
            (first, count, out.rows(filled - count..filled, dim).bytes)
        });
        let read = |element: u64, to: &mut [u8]| {
            at(&part.path, file.read_exact_at(to, self.offset + element * size as u64))
        };
        each(tasks.collect(), |(first, count, to)| {
            to.write(|to| {
                if !self.by_column {
                    return read(first * dim as u64, to);
                }
                let mut values = vec![0; count * size];
                (0..dim).try_for_each(|column| {
                    read(column as u64 * part.rows() + first, &mut values)?;
                    let places = to.chunks_exact_mut(size).skip(column).step_by(dim);
                    places
                        .zip(values.chunks_exact(size))
                        .for_each(|(place, value)| place.copy_from_slice(value));
                    Ok(())
                })
            })?;
            self.to_native(to, part.dtype);
            Ok(())
        })
        .map(drop)
    }
}
