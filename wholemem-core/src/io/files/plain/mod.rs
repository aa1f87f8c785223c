//! The formats whose elements lie in the file as they are: npy, safetensors and raw rows.

use super::each;
use super::format::{check_raw, recognize};
use super::npz::{Inflater, Member};
use super::part::{Body, Header, Part};
use super::source::FileCursor;
use crate::backend::array::windows;
use crate::base::limits::check_shape;
use crate::memory::Span;
use crate::{Array, DType, ErrorKind, Result};
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};
use std::fs::File;
use std::io::Read;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use twox_hash::XxHash3_64;
use wholemem_comm::{Context, ensure, error};

/// Bytes at each end of the rows that go into a fingerprint, and at a file's start that tell its format.
const SAMPLE_BYTES: u64 = 4096;
const NPY_MAGIC: &[u8] = b"\x93NUMPY";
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
    /// Where the elements start: in the file, or in a deflated member.
    pub offset: u64,
    pub(super) big_endian: bool,
    pub(super) by_column: bool,
    /// The size of a stored element.
    element_bytes: usize,
    /// That size again, for an unsigned type that no table has. It is read as the next signed one.
    pub(super) unsigned_bytes: Option<usize>,
    pub(super) member: Option<Member>,
}

/// An array whose place in its file is known.
pub(super) struct Stored {
    pub plain: Plain,
    pub shape: Vec<u64>,
    pub dtype: DType,
}

/// Rows that are read at once, and their place.
struct Task {
    rows: Range<u64>,
    to: Span<u8>,
}

fn unsupported(dtype: impl std::fmt::Display) -> crate::Error {
    error!(
        InvalidInput,
        "its dtype {dtype} is none of {}",
        DType::ALL.map(DType::name).join(", ")
    )
}

/// The start of a safetensors file that holds one tensor, called `rows`.
pub(crate) fn safetensors_header(shape: &[u64], dtype: DType) -> Result<Vec<u8>> {
    let shape: Vec<usize> = shape.iter().map(|&len| len as usize).collect();
    let data_offsets = (0, shape.iter().product::<usize>() * dtype.size());
    let tensors = vec![(
        "rows".into(),
        TensorInfo {
            dtype: SAFETENSORS_TYPES[dtype as usize],
            shape,
            data_offsets,
        },
    )];
    let metadata =
        Metadata::new(None, tensors).context(ErrorKind::InvalidInput, "a safetensors header")?;
    let mut text =
        serde_json::to_vec(&metadata).context(ErrorKind::InvalidInput, "a safetensors header")?;
    // Rows then start on a page.
    text.resize((text.len() + 8).next_multiple_of(4096) - 8, b' ');
    Ok([&(text.len() as u64).to_le_bytes()[..], &text].concat())
}

/// Up to [`SAMPLE_BYTES`] from `position` on.
fn sample(file: &Arc<File>, position: u64, len: u64) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let mut reader = FileCursor::new(file, position).take(len.min(SAMPLE_BYTES));
    reader
        .read_to_end(&mut bytes)
        .context(ErrorKind::Io, "reading")?;
    Ok(bytes)
}

impl Stored {
    fn new(shape: Vec<u64>, dtype: DType, offset: u64) -> Self {
        Self {
            plain: Plain {
                offset,
                element_bytes: dtype.size(),
                ..Plain::default()
            },
            shape,
            dtype,
        }
    }

    fn unsigned(shape: Vec<u64>, bytes: usize, offset: u64) -> Self {
        let plain = Plain {
            offset,
            element_bytes: bytes,
            unsigned_bytes: Some(bytes),
            ..Plain::default()
        };
        Self {
            plain,
            shape,
            dtype: if bytes == 2 { DType::I32 } else { DType::I64 },
        }
    }

    /// Reads an npy header.
    pub fn npy(reader: impl Read) -> Result<Self> {
        let mut start = reader.take(MAX_NPY_HEADER);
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
        let shape = header.shape().to_vec();
        let offset = MAX_NPY_HEADER - start.limit();
        let mut stored = match code.to_string().get(1..).unwrap_or_default() {
            "u2" => Self::unsigned(shape, 2, offset),
            "u4" => Self::unsigned(shape, 4, offset),
            "u8" => Self::unsigned(shape, 8, offset),
            name => {
                let found = NPY_TYPES
                    .iter()
                    .position(|known| *known == name)
                    .ok_or_else(|| unsupported(&code))?;
                Self::new(shape, DType::ALL[found], offset)
            }
        };
        stored.plain.big_endian = code.endianness() == npyz::Endianness::Big;
        stored.plain.by_column = header.order() == npyz::Order::Fortran
            && header.shape().iter().filter(|&&len| len > 1).count() > 1;
        Ok(stored)
    }

    /// Where the elements end, which must be within the `len` bytes that hold them.
    pub fn end(&self, len: u64) -> Result<u64> {
        let bytes = self
            .shape
            .iter()
            .fold(self.plain.element_bytes as u64, |bytes, &n| {
                bytes.saturating_mul(n)
            });
        let end = self.plain.offset.saturating_add(bytes);
        ensure!(
            end <= len,
            Io,
            "the file is too short: it has {len} bytes, and its shape {:?} needs {end}",
            self.shape
        );
        Ok(end)
    }

    pub fn into_header(self, fingerprint: u64) -> Header {
        let Self {
            plain,
            shape,
            dtype,
        } = self;
        Header {
            shape,
            dtype,
            body: Body::Plain(plain),
            column_names: None,
            fingerprint,
        }
    }

    /// The header of a file of `len` bytes.
    fn in_file(self, file: &Arc<File>, len: u64) -> Result<Header> {
        let bytes = self.end(len)? - self.plain.offset;
        let first = sample(file, self.plain.offset, bytes)?;
        let last = sample(file, self.plain.offset + bytes - first.len() as u64, bytes)?;
        Ok(self.into_header(XxHash3_64::oneshot(&[first, last].concat())))
    }
}

impl Plain {
    pub(super) fn npy(file: &Arc<File>, len: u64) -> Result<Header> {
        let start = sample(file, 0, len)?;
        if !start.is_empty() && !start.starts_with(NPY_MAGIC) && !NPY_MAGIC.starts_with(&start) {
            let cause = match (recognize(&start), check_raw(&start, false)) {
                (Some(known), _) => known,
                (None, Err(other)) => other.to_string(),
                (None, Ok(())) => {
                    "if it holds raw rows, pass format=\"raw\" with their `dim` and `dtype`".into()
                }
            };
            return Err(error!(InvalidInput, "it has no .npy header; {cause}"));
        }
        let stored = Stored::npy(FileCursor::new(file, 0))?;
        ensure!(
            sample(file, stored.end(len)?, NPY_MAGIC.len() as u64)? != NPY_MAGIC,
            InvalidInput,
            "it holds several arrays, one after another: save each to a file of its own"
        );
        stored.in_file(file, len)
    }

    pub(super) fn safetensors(
        file: &Arc<File>,
        len: u64,
        names: Option<&[String]>,
    ) -> Result<Header> {
        let invalid = "not a valid safetensors header";
        let mut reader = FileCursor::new(file, 0);
        let mut header_len = [0; 8];
        reader
            .read_exact(&mut header_len)
            .context(ErrorKind::Io, invalid)?;
        let header_len = u64::from_le_bytes(header_len);
        ensure!(
            header_len <= MAX_SAFETENSORS_HEADER,
            Io,
            "{invalid}: it claims {header_len} bytes"
        );
        let metadata: Metadata =
            serde_json::from_reader(std::io::BufReader::new(reader.take(header_len)))
                .context(ErrorKind::Io, invalid)?;
        let all = metadata.offset_keys();
        let [name] = names.unwrap_or(&all) else {
            return Err(error!(
                InvalidInput,
                "it holds the tensors {all:?}: select one with `columns`"
            ));
        };
        let tensor = metadata
            .info(name)
            .ok_or_else(|| error!(InvalidInput, "it has no tensor {name:?}, only {all:?}"))?;
        let shape = tensor.shape.iter().map(|&len| len as u64).collect();
        let offset = (8 + header_len).saturating_add(tensor.data_offsets.0 as u64);
        let stored = match tensor.dtype {
            Dtype::U16 => Stored::unsigned(shape, 2, offset),
            Dtype::U32 => Stored::unsigned(shape, 4, offset),
            Dtype::U64 => Stored::unsigned(shape, 8, offset),
            dtype => {
                let found = SAFETENSORS_TYPES.iter().position(|&known| known == dtype);
                Stored::new(
                    shape,
                    DType::ALL[found.ok_or_else(|| unsupported(dtype))?],
                    offset,
                )
            }
        };
        stored.in_file(file, len)
    }

    /// `named` says that the user has asked for this format.
    pub(super) fn raw(
        file: &Arc<File>,
        len: u64,
        named: bool,
        row: Option<&[u64]>,
        dtype: Option<DType>,
    ) -> Result<Header> {
        check_raw(&sample(file, 0, len)?, named)?;
        let (Some(row), Some(dtype)) = (row, dtype) else {
            return Err(error!(
                InvalidInput,
                "{}raw rows need their dtype and width: give `dtype` and `dim`",
                if named {
                    ""
                } else {
                    "its extension names no format, so give `format`; if it has none, its "
                }
            ));
        };
        let row_bytes = (check_shape(&[&[0], row].concat(), 1)?.1 * dtype.size()) as u64;
        ensure!(
            len.is_multiple_of(row_bytes),
            Io,
            "its {len} bytes are not whole rows of {row_bytes} bytes: it is cut short, or the dtype or width is wrong"
        );
        Stored::new([&[len / row_bytes], row].concat(), dtype, 0).in_file(file, len)
    }

    /// Where `row` starts, unless columns are stored.
    pub(super) fn position(&self, row: u64, dim: usize) -> u64 {
        self.offset + row * (dim * self.element_bytes) as u64
    }

    /// The start of `room`, into which the stored form of its elements is read.
    pub(super) fn stored_part(&self, room: Span<u8>, dtype: DType) -> Span<u8> {
        room.first(room.len() / dtype.size() * self.element_bytes)
    }

    /// Turns the elements in [`Plain::stored_part`] into those of the part, whose rows from `first` on they are.
    pub(super) fn decode(&self, room: Span<u8>, part: &Part, first: u64) -> Result<()> {
        let size = part.dtype().size();
        if self.big_endian {
            let reverse = |bytes: &mut [u8]| {
                bytes
                    .chunks_exact_mut(self.element_bytes)
                    .for_each(<[u8]>::reverse)
            };
            self.stored_part(room, part.dtype()).write(reverse);
        }
        match self.unsigned_bytes {
            Some(8) => {
                let too_large = room
                    .cast::<u64>()
                    .read(|values| values.iter().position(|&x| x > i64::MAX as u64));
                if let Some(index) = too_large {
                    let (row, value) = (
                        first + (index / part.dim()) as u64,
                        room.cast::<u64>().get(index),
                    );
                    return Err(error!(
                        InvalidInput,
                        "row {row} holds {value}, which does not fit int64"
                    ));
                }
            }
            // From the end, so that no element is overwritten before it has moved.
            Some(narrow) => room.write(|bytes| {
                for index in (0..bytes.len() / size).rev() {
                    bytes.copy_within(index * narrow..(index + 1) * narrow, index * size);
                    bytes[index * size + narrow..(index + 1) * size].fill(0);
                }
            }),
            None => {}
        }
        Ok(())
    }

    pub(super) fn read(
        &self,
        file: &File,
        part: &Part,
        runs: &[Range<u64>],
        out: Array,
    ) -> Result<()> {
        let read = |position, to: &mut [u8]| {
            file.read_exact_at(to, position)
                .context(ErrorKind::Io, "reading")
        };
        each(self.tasks(part, runs, out).collect(), |task| {
            self.run(task, part, read)
        })
        .map(drop)
    }

    pub(super) fn read_deflated(
        &self,
        inflater: &mut Inflater,
        part: &Part,
        runs: &[Range<u64>],
        out: Array,
    ) -> Result<()> {
        self.tasks(part, runs, out).try_for_each(|task| {
            self.run(task, part, |position, to| inflater.read_at(position, to))
        })
    }

    fn tasks(&self, part: &Part, runs: &[Range<u64>], out: Array) -> impl Iterator<Item = Task> {
        let dim = part.dim();
        // Columns are read one by one, so their tasks take more rows.
        let grain = if self.by_column {
            4 * TASK_BYTES
        } else {
            TASK_BYTES
        } / (dim * part.dtype().size());
        let pieces = runs.iter().flat_map(move |run| {
            windows((run.end - run.start) as usize, grain)
                .map(|rows| run.start + rows.start as u64..run.start + rows.end as u64)
        });
        let mut filled = 0;
        pieces.map(move |rows| {
            let first = filled;
            filled += (rows.end - rows.start) as usize;
            Task {
                rows,
                to: out.rows(first..filled, dim).bytes,
            }
        })
    }

    fn run(
        &self,
        task: Task,
        part: &Part,
        mut read: impl FnMut(u64, &mut [u8]) -> Result<()>,
    ) -> Result<()> {
        let (dim, size) = (part.dim(), self.element_bytes);
        self.stored_part(task.to, part.dtype()).write(|to| {
            if !self.by_column {
                return read(self.position(task.rows.start, dim), to);
            }
            let mut values = vec![0; to.len() / dim];
            for column in 0..dim {
                read(
                    self.position(column as u64 * part.rows() + task.rows.start, 1),
                    &mut values,
                )?;
                let places = to.chunks_exact_mut(size).skip(column).step_by(dim);
                places
                    .zip(values.chunks_exact(size))
                    .for_each(|(place, value)| place.copy_from_slice(value));
            }
            Ok(())
        })?;
        self.decode(task.to, part, task.rows.start)
    }
}
