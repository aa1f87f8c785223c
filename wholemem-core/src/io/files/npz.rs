//! `.npz`: a zip archive of `.npy` files, each stored as it is or deflated.

use super::part::Header;
use super::plain::Stored;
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
/// Bytes that are passed over in one step.
const STEP_BYTES: u64 = 32 << 20;
/// Deflated columns cannot be read side by side, so they are inflated whole, up to this size.
const MAX_WHOLE_BYTES: u64 = 64 << 20;

/// Where one array lies in the archive.
#[derive(Clone, Copy)]
pub(super) struct Member {
    start: u64,
    packed_len: u64,
    crc: u32,
    pub deflated: bool,
}

impl Member {
    fn reader(&self, file: &Arc<File>) -> Box<dyn Read> {
        let packed = FileCursor::new(file, self.start).take(self.packed_len);
        if self.deflated {
            Box::new(DeflateDecoder::new(packed))
        } else {
            Box::new(packed)
        }
    }
}

pub(super) fn open(file: &Arc<File>, names: Option<&[String]>) -> Result<Header> {
    let mut archive = ZipArchive::new(BufReader::new(FileCursor::new(file, 0)))
        .context(ErrorKind::Io, INVALID)?;
    let mut all = Vec::new();
    for index in 0..archive.len() {
        let entry = archive
            .by_index_raw(index)
            .context(ErrorKind::Io, INVALID)?;
        all.push(
            String::from_utf8_lossy(entry.name_raw())
                .trim_end_matches(".npy")
                .to_owned(),
        );
    }
    let is_sparse = ["data", "format", "shape"]
        .iter()
        .all(|name| all.iter().any(|other| other == name));
    let [name] = names.unwrap_or(&all) else {
        ensure!(
            !is_sparse,
            Unsupported,
            "it holds a sparse matrix of SciPy's: save its dense form"
        );
        return Err(error!(
            InvalidInput,
            "it holds the arrays {all:?}: select one with `columns`"
        ));
    };
    let index = all
        .iter()
        .position(|other| other == name.trim_end_matches(".npy"));
    let index =
        index.ok_or_else(|| error!(InvalidInput, "it has no array {name:?}, only {all:?}"))?;
    let entry = archive
        .by_index_raw(index)
        .context(ErrorKind::Io, INVALID)?;
    let deflated = entry.compression() == CompressionMethod::DEFLATE;
    ensure!(
        (deflated || entry.compression() == CompressionMethod::STORE) && !entry.encrypted(),
        Unsupported,
        "{name:?} is encrypted, or packed by a method that numpy does not use"
    );
    let start = entry.data_start().ok_or_else(|| error!(Io, "{INVALID}"))?;
    let member = Member {
        start,
        packed_len: entry.compressed_size(),
        crc: entry.crc32(),
        deflated,
    };

    let mut stored = Stored::npy(member.reader(file)).map_err(|error| error.prefixed(name))?;
    stored.end(if deflated {
        entry.size()
    } else {
        member.packed_len
    })?;
    ensure!(
        !(deflated && stored.plain.by_column && entry.size() > MAX_WHOLE_BYTES),
        Unsupported,
        "{name:?} is compressed column by column, so its rows cannot be read in turn: \
         save numpy.ascontiguousarray of it, or save it with numpy.savez"
    );
    stored.plain.offset += if deflated { 0 } else { start };
    stored.plain.member = Some(member);
    Ok(stored.into_header(member.crc.into()))
}

/// Reads a member's bytes, from the first to the last.
pub(super) struct Inflater {
    reader: CrcReader<Box<dyn Read>>,
    position: u64,
    crc: u32,
    /// All of them, where they are needed in any order.
    whole: Option<Vec<u8>>,
}

impl Inflater {
    pub fn new(file: &Arc<File>, member: &Member, any_order: bool) -> Result<Self> {
        let mut reader = CrcReader::new(member.reader(file));
        let mut whole = any_order.then(Vec::new);
        if let Some(bytes) = &mut whole {
            (&mut reader)
                .take(MAX_WHOLE_BYTES)
                .read_to_end(bytes)
                .context(ErrorKind::Io, INVALID)?;
        }
        Ok(Self {
            reader,
            position: 0,
            crc: member.crc,
            whole,
        })
    }

    /// Passes up to `len` bytes, and says how many there were.
    fn skip(&mut self, len: u64) -> Result<u64> {
        let skipped = io::copy(&mut (&mut self.reader).take(len), &mut io::sink())
            .context(ErrorKind::Io, INVALID)?;
        self.position += skipped;
        Ok(skipped)
    }

    /// Passes some of the bytes before `position`. False when none is left.
    pub fn approach(&mut self, position: u64) -> Result<bool> {
        Ok(self.whole.is_none()
            && self.skip(position.saturating_sub(self.position).min(STEP_BYTES))? > 0)
    }

    pub fn read_at(&mut self, position: u64, to: &mut [u8]) -> Result<()> {
        if let Some(whole) = &self.whole {
            let mut rest = whole.get(position as usize..).unwrap_or_default();
            return rest.read_exact(to).context(ErrorKind::Io, INVALID);
        }
        self.skip(position - self.position)?;
        self.position += to.len() as u64;
        self.reader.read_exact(to).context(ErrorKind::Io, INVALID)
    }

    /// Passes some bytes, and compares the checksum once there are no more. False when that is done.
    pub fn verify_some(&mut self) -> Result<bool> {
        let more = self.skip(STEP_BYTES)? > 0;
        ensure!(
            more || self.reader.crc().sum() == self.crc,
            Io,
            "the file is damaged: its CRC does not match"
        );
        Ok(more)
    }
}
