//! `wholemem.json`, which says what a checkpoint holds.
//!
//! The names and the order of the fields in these structs are part of the stored format.

use super::folder::is_ours;
use crate::base::{DType, Encoding, Extent, Partition, RowFormat, Shards, check_shape};
use crate::io::files::at;
use crate::train::Method;
use crate::{ErrorKind, Result};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::path::Path;
use twox_hash::XxHash3_64;
use wholemem_comm::{Context, MAX_RANKS, ensure};

pub(crate) const NAME: &str = "wholemem.json";
const FORMAT: &str = "wholemem checkpoint";
/// The latest version. It adds encodings, float8 and row-wise Adagrad to version 1.
const VERSION: u64 = 2;
const MAX_BYTES: u64 = 32 << 20;
const DAMAGED: &str = "the manifest is damaged";
/// A block is read and checked as a whole, so its size bounds the memory of a load.
pub(super) const BLOCK_BYTES: usize = 8 << 20;

pub(super) fn checksum(bytes: &[u8]) -> String {
    format!("{:016x}", XxHash3_64::oneshot(bytes))
}

/// The fields that the file has in every version.
#[derive(Deserialize)]
struct Head {
    format: String,
    version: u64,
}

/// The whole file.
#[derive(Serialize, Deserialize)]
struct Envelope {
    format: String,
    version: u64,
    /// The checksum of `content` as compact JSON.
    checksum: String,
    content: Manifest,
}

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Manifest {
    pub note: String,
    pub optimizers: BTreeMap<String, SavedOptimizer>,
    pub tables: BTreeMap<String, Entry>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct SavedOptimizer {
    pub method: Method,
    pub steps: u64,
}

/// One saved table.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Entry {
    pub shape: Vec<u64>,
    pub dtype: DType,
    #[serde(default, skip_serializing_if = "Encoding::is_plain")]
    pub encoding: Encoding,
    pub partition: Partition,
    pub block_rows: usize,
    /// In the order of the ranks that wrote them.
    pub shards: Vec<Shard>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Shard {
    pub file: String,
    /// One for each block of rows.
    pub checksums: Vec<String>,
}

/// The shape in which a shard's file holds `rows` of a table. Encoded rows are bytes there.
pub(super) fn shard_shape(table_shape: &[u64], format: RowFormat, rows: usize) -> Vec<u64> {
    if format.is_encoded() {
        return vec![rows as u64, format.bytes() as u64];
    }
    [&[rows as u64], &table_shape[1..]].concat()
}

impl Entry {
    pub fn format(&self) -> Result<RowFormat> {
        let Extent { dim, .. } = check_shape(&self.shape, self.dtype.size())?;
        Ok(RowFormat::new(dim, self.dtype).encoded(self.encoding))
    }

    /// The first version that can hold it.
    fn version(&self) -> u64 {
        if self.encoding.is_plain() && self.dtype != DType::F8E4M3 {
            1
        } else {
            2
        }
    }

    /// Checks the entry, and works out which shard holds which row.
    pub fn shards(&self) -> Result<Shards> {
        let row_bytes = self.format()?.bytes();
        let rows = self.shape[0];
        let ranks = self.shards.len();
        ensure!(
            (1..=MAX_RANKS).contains(&ranks),
            Io,
            "it lists {ranks} shards"
        );
        let max_block_rows = BLOCK_BYTES / row_bytes;
        ensure!(
            (1..=max_block_rows).contains(&self.block_rows),
            Io,
            "it has blocks of {} rows",
            self.block_rows
        );

        let shards = Shards::new(&self.partition, rows, ranks)?;
        for (rank, shard) in self.shards.iter().enumerate() {
            let file = &shard.file;
            ensure!(is_ours(file), Io, "{file:?} is not the name of a shard");
            let blocks = shards.count(rank).div_ceil(self.block_rows);
            ensure!(
                shard.checksums.len() == blocks,
                Io,
                "{file} has the wrong number of checksums"
            );
        }
        Ok(shards)
    }
}

impl Manifest {
    fn checksum(&self) -> Result<String> {
        let json = serde_json::to_vec(self).context(ErrorKind::InvalidInput, NAME)?;
        Ok(checksum(&json))
    }

    /// The first version that can hold it.
    fn version(&self) -> u64 {
        let is_new = |saved: &SavedOptimizer| saved.method == Method::RowwiseAdagrad;
        if self.optimizers.values().any(is_new) {
            return 2;
        }
        self.tables.values().map(Entry::version).max().unwrap_or(1)
    }

    /// The content of the manifest's file.
    pub fn into_text(self) -> Result<Vec<u8>> {
        let envelope = Envelope {
            format: FORMAT.to_owned(),
            version: self.version(),
            checksum: self.checksum()?,
            content: self,
        };
        let text = serde_json::to_vec(&envelope).context(ErrorKind::InvalidInput, NAME)?;
        ensure!(
            text.len() as u64 <= MAX_BYTES,
            InvalidInput,
            "the manifest would take {} bytes, over the limit of {MAX_BYTES}",
            text.len()
        );
        Ok(text)
    }

    pub fn read(folder: &Path) -> Result<Self> {
        let text = Self::read_text(folder)?;
        Self::parse_in(folder, &text)
    }

    pub fn read_text(folder: &Path) -> Result<Vec<u8>> {
        let path = folder.join(NAME);
        let metadata = at(&path, path.metadata())?;
        ensure!(
            metadata.is_file() && metadata.len() <= MAX_BYTES,
            Io,
            "{} is not a regular file, or is over a manifest's limit of {MAX_BYTES} bytes",
            path.display()
        );
        at(&path, std::fs::read(&path))
    }

    /// Parses `text`. An error names the manifest in `folder`.
    pub fn parse_in(folder: &Path, text: &[u8]) -> Result<Self> {
        Self::parse(text).map_err(|error| error.prefixed(folder.join(NAME).display()))
    }

    fn parse(text: &[u8]) -> Result<Self> {
        // The version is checked first, since a later one may have other fields.
        let head: Head = serde_json::from_slice(text).context(ErrorKind::Io, DAMAGED)?;
        ensure!(
            head.format == FORMAT && head.version > 0,
            Io,
            "this is not a wholemem checkpoint"
        );
        ensure!(
            head.version <= VERSION,
            Unsupported,
            "it has format version {}, and this release reads up to {VERSION}: upgrade wholemem",
            head.version
        );

        let envelope: Envelope = serde_json::from_slice(text).context(ErrorKind::Io, DAMAGED)?;
        let manifest = envelope.content;
        ensure!(
            envelope.checksum == manifest.checksum()?,
            Io,
            "{DAMAGED}: its checksum does not match"
        );
        for entry in manifest.tables.values() {
            entry.shards().context(ErrorKind::Io, DAMAGED)?;
        }
        Ok(manifest)
    }

    /// The names of all shards.
    pub fn files(&self) -> impl Iterator<Item = &String> {
        self.tables
            .values()
            .flat_map(|entry| &entry.shards)
            .map(|shard| &shard.file)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::io::checkpoint::folder::shard_name;
    use fastrand::Rng;

    /// Mostly a small number, and sometimes one of any size.
    fn random_number(random: &mut Rng) -> u64 {
        if random.u8(..4) > 0 {
            random.u64(..4)
        } else {
            u64::MAX >> random.u32(..64)
        }
    }

    fn random_numbers(random: &mut Rng, count: usize) -> Vec<u64> {
        (0..count).map(|_| random_number(random)).collect()
    }

    fn random_entry(random: &mut Rng) -> Entry {
        let dimensions = random.usize(..4);
        let partition = match random.u8(..3) {
            0 => Partition::Even,
            1 => Partition::RoundRobin(random_number(random)),
            _ => Partition::Counts(random_numbers(random, 2)),
        };
        let mut shards = Vec::new();
        for _ in 0..random.usize(..3) {
            shards.push(Shard {
                file: shard_name(1, 0, 0),
                checksums: vec![String::new(); random.usize(..3)],
            });
        }
        Entry {
            shape: random_numbers(random, dimensions),
            dtype: DType::ALL[random.usize(..DType::ALL.len())],
            encoding: [Encoding::Plain, Encoding::Int4][random.usize(..2)],
            partition,
            block_rows: random_number(random) as usize,
            shards,
        }
    }

    /// Random damage stops at the manifest's checksum. These manifests have a correct one, so they
    /// reach the checks behind it.
    #[test]
    fn no_entry_panics_and_an_accepted_one_covers_its_rows() {
        let mut random = Rng::with_seed(3);
        let mut accepted = 0;
        for _ in 0..20_000 {
            let mut manifest = Manifest::default();
            let entry = random_entry(&mut random);
            manifest.tables.insert("t".to_owned(), entry);
            let Ok(parsed) = Manifest::parse(&manifest.into_text().unwrap()) else {
                continue;
            };
            let entry = &parsed.tables["t"];
            let blocks: usize = entry.shards.iter().map(|shard| shard.checksums.len()).sum();
            assert!((blocks * entry.block_rows) as u64 >= entry.shape[0]);
            accepted += 1;
        }
        assert!(accepted > 100, "only {accepted} were accepted");
    }
}
