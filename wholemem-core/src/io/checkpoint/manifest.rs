//! `wholemem.json`: what a checkpoint holds.

use crate::base::limits::check_shape;
use crate::base::partition::Shards;
use crate::io::files::at;
use crate::{DType, ErrorKind, Method, Partition, Result};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::path::Path;
use twox_hash::XxHash3_64;
use wholemem_comm::{Context, MAX_RANKS, ensure};

pub(crate) const NAME: &str = "wholemem.json";
const FORMAT: &str = "wholemem checkpoint";
const VERSION: u64 = 1;
const MAX_BYTES: u64 = 32 << 20;
/// A block is read and checked as one, so this bounds a load's memory.
pub(super) const BLOCK_BYTES: usize = 8 << 20;

pub(super) fn checksum(bytes: &[u8]) -> String {
    format!("{:016x}", XxHash3_64::oneshot(bytes))
}

/// What every version starts with.
#[derive(Serialize, Deserialize)]
struct Head {
    format: String,
    version: u64,
}

#[derive(Serialize, Deserialize)]
struct Envelope {
    format: String,
    version: u64,
    /// Of `content` as compact JSON.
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

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Entry {
    pub shape: Vec<u64>,
    pub dtype: DType,
    pub partition: Partition,
    pub block_rows: usize,
    /// By the rank that wrote them.
    pub shards: Vec<Shard>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Shard {
    pub file: String,
    /// One for each block of rows.
    pub checksums: Vec<String>,
}

impl Entry {
    /// Checks the entry, and works out which shard holds which row.
    pub fn shards(&self) -> Result<Shards> {
        let (rows, dim) = check_shape(&self.shape, self.dtype.size())?;
        ensure!(
            (1..=MAX_RANKS).contains(&self.shards.len()),
            Io,
            "it lists {} shards",
            self.shards.len()
        );
        ensure!(
            (1..=BLOCK_BYTES / (dim * self.dtype.size())).contains(&self.block_rows),
            Io,
            "it has blocks of {} rows",
            self.block_rows
        );
        let shards = Shards::new(&self.partition, rows, self.shards.len())?;
        for (rank, Shard { file, checksums }) in self.shards.iter().enumerate() {
            ensure!(
                super::folder::is_ours(file),
                Io,
                "{file:?} is not the name of a shard"
            );
            ensure!(
                checksums.len() == shards.count(rank).div_ceil(self.block_rows),
                Io,
                "{file} has the wrong number of checksums"
            );
        }
        Ok(shards)
    }
}

impl Manifest {
    fn checksum(&self) -> Result<String> {
        serde_json::to_vec(self)
            .context(ErrorKind::InvalidInput, NAME)
            .map(|text| checksum(&text))
    }

    pub fn into_text(self) -> Result<Vec<u8>> {
        let envelope = Envelope {
            format: FORMAT.into(),
            version: VERSION,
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
        Self::parse_in(folder, &Self::read_text(folder)?)
    }

    /// Parses the `text` of the manifest in `folder`.
    pub fn parse_in(folder: &Path, text: &[u8]) -> Result<Self> {
        Self::parse(text).map_err(|error| error.prefixed(folder.join(NAME).display()))
    }

    pub fn read_text(folder: &Path) -> Result<Vec<u8>> {
        let path = folder.join(NAME);
        let file = at(&path, path.metadata())?;
        ensure!(
            file.is_file() && file.len() <= MAX_BYTES,
            Io,
            "{} is no file within a manifest's limit of {MAX_BYTES} bytes",
            path.display()
        );
        at(&path, std::fs::read(&path))
    }

    fn parse(text: &[u8]) -> Result<Self> {
        let damaged = "the manifest is damaged";
        let Head { format, version } =
            serde_json::from_slice(text).context(ErrorKind::Io, damaged)?;
        ensure!(
            format == FORMAT && version > 0,
            Io,
            "this is no wholemem checkpoint"
        );
        ensure!(
            version <= VERSION,
            Unsupported,
            "it has format version {version}, and this release reads up to {VERSION}: upgrade wholemem"
        );
        let Envelope {
            checksum, content, ..
        } = serde_json::from_slice(text).context(ErrorKind::Io, damaged)?;
        ensure!(
            checksum == content.checksum()?,
            Io,
            "{damaged}: its checksum does not match"
        );
        content
            .tables
            .values()
            .try_for_each(|entry| entry.shards().map(drop))
            .context(ErrorKind::Io, damaged)?;
        Ok(content)
    }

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

    /// A checksum stops chance damage early, so this sets it right, to reach the checks behind it.
    #[test]
    fn no_entry_panics_and_an_accepted_one_covers_its_rows() {
        let (mut random, mut accepted) = (fastrand::Rng::with_seed(3), 0);
        for _ in 0..20_000 {
            let mut number = || {
                if random.u8(..4) > 0 {
                    random.u64(..4)
                } else {
                    u64::MAX >> random.u32(..64)
                }
            };
            let shard = |count: u64| Shard {
                file: super::super::folder::shard_name(1, 0, 0),
                checksums: vec![String::new(); count as usize % 3],
            };
            let entry = Entry {
                shape: (0..number() % 4).map(|_| number()).collect(),
                dtype: DType::ALL[number() as usize % 10],
                partition: [
                    Partition::Even,
                    Partition::RoundRobin(number()),
                    Partition::Counts(vec![number(), number()]),
                ][number() as usize % 3]
                    .clone(),
                block_rows: number() as usize,
                shards: (0..number() % 3).map(|_| shard(number())).collect(),
            };
            let text = Manifest {
                tables: [("t".into(), entry)].into(),
                ..Manifest::default()
            }
            .into_text()
            .unwrap();
            if let Ok(manifest) = Manifest::parse(&text) {
                let entry = &manifest.tables["t"];
                assert!(
                    entry
                        .shards
                        .iter()
                        .map(|s| s.checksums.len() * entry.block_rows)
                        .sum::<usize>() as u64
                        >= entry.shape[0]
                );
                accepted += 1;
            }
        }
        assert!(accepted > 100);
    }
}
