//! `.npz`: a zip archive of `.npy` files, each of which is either uncompressed or deflated.

use super::part::{Header, call_parser};
use super::plain::npy;
use super::source::FileCursor;
use crate::{ErrorKind, Result};
use flate2::CrcReader;
use flate2::read::DeflateDecoder;
use std::fs::File;
use std::io::{self, BufReader, Read};
use std::sync::Arc;
use wholemem_comm::{Context, ensure, error};
use zip::{CompressionMethod, ZipArchive};

const INVALID: &str = "not a valid .npz file";
/// The most bytes that are skipped in one step.
const STEP_BYTES: u64 = 32 << 20;
/// A deflated column-major array must be inflated whole to get at its rows. This limits its size.
const MAX_IN_MEMORY_BYTES: u64 = 64 << 20;
/// The arrays that `scipy.sparse.save_npz` writes for every kind of matrix.
const SPARSE_ARRAYS: [&str; 3] = ["data", "format", "shape"];

type Archive = ZipArchive<BufReader<FileCursor>>;

/// Where one array lies in the archive.
#[derive(Clone, Copy)]
pub(super) struct Member {
    start: u64,
    /// Its size in the archive.
    packed_len: u64,
    /// Its size as an `.npy` file.
    unpacked_len: u64,
    crc: u32,
    pub deflated: bool,
}

impl Member {
    /// The member at `index`, which the user calls `name`.
    fn locate(archive: &mut Archive, index: usize, name: &str) -> Result<Self> {
        let entry =
            call_parser(move || archive.by_index_raw(index))?.context(ErrorKind::Io, INVALID)?;
        let deflated = entry.compression() == CompressionMethod::DEFLATE;
        let uncompressed = entry.compression() == CompressionMethod::STORE;
        ensure!(
            (deflated || uncompressed) && !entry.encrypted(),
            Unsupported,
            "{name:?} is encrypted, or compressed by a method that numpy does not use"
        );
        let start = entry.data_start().ok_or_else(|| error!(Io, "{INVALID}"))?;
        let packed_len = entry.compressed_size();
        Ok(Self {
            start,
            packed_len,
            unpacked_len: if deflated { entry.size() } else { packed_len },
            crc: entry.crc32(),
            deflated,
        })
    }

    /// Reads the member as an `.npy` file.
    fn reader(&self, file: &Arc<File>) -> Box<dyn Read> {
        let packed = FileCursor::new(file, self.start).take(self.packed_len);
        if self.deflated {
            Box::new(DeflateDecoder::new(packed))
        } else {
            Box::new(packed)
        }
    }
}

/// Opens the `selected` array, or else the only one.
pub(super) fn open(file: &Arc<File>, selected: Option<&[String]>) -> Result<Header> {
    let reader = BufReader::new(FileCursor::new(file, 0));
    let mut archive = call_parser(|| ZipArchive::new(reader))?.context(ErrorKind::Io, INVALID)?;
    let names = array_names(&mut archive)?;
    let name = select_name(&names, selected)?;
    let index = names
        .iter()
        .position(|known| known == name.trim_end_matches(".npy"))
        .ok_or_else(|| error!(InvalidInput, "it has no array {name:?}, only {names:?}"))?;
    let member = Member::locate(&mut archive, index, name)?;

    let mut array = npy::read_header(member.reader(file)).map_err(|error| error.prefixed(name))?;
    array.check_len(member.unpacked_len)?;
    if member.deflated {
        ensure!(
            !array.plain.by_column || member.unpacked_len <= MAX_IN_MEMORY_BYTES,
            Unsupported,
            "{name:?} is compressed column by column, so its rows cannot be read in order: \
             save numpy.ascontiguousarray of it, or save it with numpy.savez"
        );
    } else {
        // An uncompressed member is read straight from the file.
        array.plain.offset += member.start;
    }
    array.plain.member = Some(member);
    Ok(array.into_header(member.crc.into()))
}

/// The names of all members, without `.npy`.
fn array_names(archive: &mut Archive) -> Result<Vec<String>> {
    let mut names = Vec::new();
    for index in 0..archive.len() {
        let entry = call_parser(|| archive.by_index_raw(index))?.context(ErrorKind::Io, INVALID)?;
        let file_name = String::from_utf8_lossy(entry.name_raw());
        names.push(file_name.trim_end_matches(".npy").to_owned());
    }
    Ok(names)
}

fn select_name<'a>(names: &'a [String], selected: Option<&'a [String]>) -> Result<&'a str> {
    if let [name] = selected.unwrap_or(names) {
        return Ok(name);
    }
    let is_sparse = SPARSE_ARRAYS
        .iter()
        .all(|array| names.iter().any(|name| name == array));
    ensure!(
        !is_sparse,
        Unsupported,
        "it holds a SciPy sparse matrix: save its dense form"
    );
    Err(error!(
        InvalidInput,
        "it holds the arrays {names:?}: select one with `columns`"
    ))
}

/// Reads a member's bytes from first to last, and computes their CRC.
pub(super) struct Inflater {
    reader: CrcReader<Box<dyn Read>>,
    position: u64,
    expected_crc: u32,
    /// The whole member, if it is to be read in any order.
    in_memory: Option<Vec<u8>>,
}

impl Inflater {
    pub fn new(file: &Arc<File>, member: &Member, any_order: bool) -> Result<Self> {
        let mut reader = CrcReader::new(member.reader(file));
        let mut in_memory = None;
        if any_order {
            let mut bytes = Vec::new();
            reader
                .by_ref()
                .take(MAX_IN_MEMORY_BYTES)
                .read_to_end(&mut bytes)
                .context(ErrorKind::Io, INVALID)?;
            in_memory = Some(bytes);
        }
        Ok(Self {
            reader,
            position: 0,
            expected_crc: member.crc,
            in_memory,
        })
    }

    /// Skips up to `len` bytes, and returns how many it skipped.
    fn skip(&mut self, len: u64) -> Result<u64> {
        let mut bytes = self.reader.by_ref().take(len);
        let skipped = io::copy(&mut bytes, &mut io::sink()).context(ErrorKind::Io, INVALID)?;
        self.position += skipped;
        Ok(skipped)
    }

    /// Skips some of the bytes before `position`. Returns false once there is nothing left to skip.
    pub fn approach(&mut self, position: u64) -> Result<bool> {
        if self.in_memory.is_some() {
            return Ok(false);
        }
        let distance = position.saturating_sub(self.position);
        let skipped = self.skip(distance.min(STEP_BYTES))?;
        Ok(skipped > 0)
    }

    /// Positions must ascend from one call to the next, unless the member is in memory.
    pub fn read_at(&mut self, position: u64, to: &mut [u8]) -> Result<()> {
        if let Some(bytes) = &self.in_memory {
            let mut rest = bytes.get(position as usize..).unwrap_or_default();
            return rest.read_exact(to).context(ErrorKind::Io, INVALID);
        }
        self.skip(position - self.position)?;
        self.position += to.len() as u64;
        self.reader.read_exact(to).context(ErrorKind::Io, INVALID)
    }

    /// Takes one step through the member. At its end, checks the CRC and returns false.
    pub fn verify_some(&mut self) -> Result<bool> {
        if self.skip(STEP_BYTES)? > 0 {
            return Ok(true);
        }
        ensure!(
            self.reader.crc().sum() == self.expected_crc,
            Io,
            "the file is damaged: its CRC does not match"
        );
        Ok(false)
    }
}
