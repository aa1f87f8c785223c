//! Bytes that ranks save beside their tables, such as dense weights.
//!
//! A blob is stored as a 1-D table of uint8, whose shards are the bytes that each rank gave. So it
//! needs nothing new of the format. Unlike a table's rows, any rank can read any of its bytes.

use super::Snapshot;
use super::manifest::{BLOCK_BYTES, Entry, Shard};
use super::save::ShardFile;
use super::saved::Saved;
use crate::Result;
use crate::backend::{Array, ArrayMut};
use crate::base::{DType, Encoding, Partition, windows};
use crate::group::{Collective, Group};
use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;
use wholemem_comm::{Named, ensure};

/// For the Python package: this rank's bytes of a blob, in host memory.
pub struct Blob<'a> {
    /// Its name among the checkpoint's tables.
    pub name: &'a str,
    /// Of any length, which may differ by rank.
    pub bytes: Array<'a>,
}

/// For the Python package: some bytes of a saved blob, to be read.
pub struct BlobRead<'a> {
    /// The rank that saved them.
    pub rank: usize,
    /// Where they start among that rank's bytes.
    pub offset: usize,
    /// Host memory of their length.
    pub out: ArrayMut<'a>,
}

impl Blob<'_> {
    /// Writes this rank's shard as `name`, and lists those of all ranks. Collective.
    pub(super) fn save(&self, call: &Collective, folder: &Path, name: String) -> Result<Entry> {
        let len = self.bytes.bytes.len();
        let file = call.try_all(|| {
            ensure_on_host(self.bytes.gpu)?;
            ShardFile::create(folder.join(&name), &[len as u64], DType::U8)
        })?;

        let mut checksums = Vec::new();
        let write_block = |block: Range<usize>| {
            let bytes = self.bytes.bytes.rows(block.clone(), 1);
            checksums.push(file.write_block(block.start, bytes)?);
            Ok(block.len() as u64)
        };
        let writes = windows(len, BLOCK_BYTES).map(write_block);
        let steps = writes.chain(std::iter::once_with(|| file.sync()));
        call.run_steps("saving", len as u64, steps)?;

        let counts = call.all_gather(&(len as u64))?;
        let shard = Shard {
            file: name,
            checksums,
        };
        Ok(Entry {
            shape: vec![counts.iter().sum()],
            dtype: DType::U8,
            encoding: Encoding::Plain,
            partition: Partition::Counts(counts),
            block_rows: BLOCK_BYTES,
            shards: call.all_gather(&shard)?,
        })
    }
}

fn ensure_on_host(gpu: Option<usize>) -> Result<()> {
    ensure!(gpu.is_none(), InvalidInput, "a blob lies in host memory");
    Ok(())
}

impl BlobRead<'_> {
    fn range(&self) -> Range<usize> {
        self.offset..self.offset.saturating_add(self.out.0.bytes.len())
    }

    /// Takes its part of `bytes`, which are the saved `block`.
    fn copy_from(&self, block: &Range<usize>, bytes: &[u8]) {
        let range = self.range();
        let start = range.start.max(block.start);
        let end = range.end.min(block.end);
        let from = &bytes[start - block.start..end - block.start];
        let in_out = start - range.start..end - range.start;
        let to = self.out.0.bytes.rows(in_out, 1);
        to.on_host().write(|to| to.copy_from_slice(from));
    }
}

/// Bytes of a saved blob that have one checksum, with the reads that need some of them.
struct NeededBlock<'a> {
    rank: usize,
    bytes: Range<usize>,
    reads: Vec<&'a BlobRead<'a>>,
}

impl NeededBlock<'_> {
    fn read(&self, saved: &Saved) -> Result<u64> {
        let mut buffer = vec![0; self.bytes.len()];
        saved.read_checked(self.rank, &self.bytes, &mut buffer)?;
        for read in &self.reads {
            read.copy_from(&self.bytes, &buffer);
        }
        Ok(buffer.len() as u64)
    }
}

fn needed_blocks<'a>(saved: &Saved, reads: &'a [BlobRead]) -> Result<Vec<NeededBlock<'a>>> {
    let block_bytes = saved.block_rows();
    let mut blocks = BTreeMap::new();
    for read in reads {
        ensure_on_host(read.out.0.gpu)?;
        let rank = read.rank;
        let range = read.range();
        let len = saved.blob_len(rank)?;
        ensure!(
            range.end <= len,
            Io,
            "rank {rank} saved {len} bytes, which do not hold {range:?}"
        );
        for index in range.start / block_bytes..range.end.div_ceil(block_bytes) {
            let start = index * block_bytes;
            let block = blocks.entry((rank, index)).or_insert_with(|| NeededBlock {
                rank,
                bytes: start..len.min(start + block_bytes),
                reads: Vec::new(),
            });
            block.reads.push(read);
        }
    }
    Ok(blocks.into_values().collect())
}

impl Snapshot {
    /// The number of bytes that `rank` saved in the blob `name`.
    pub fn blob_len(&self, name: &str, rank: usize) -> Result<usize> {
        Saved::open(self, name)?.blob_len(rank)
    }

    /// Reads and checks parts of the blob `name`, which may differ by rank. Collective.
    pub fn read_blob(&self, group: &Group, name: &str, reads: &[BlobRead]) -> Result<()> {
        let prepare = |_: &Collective| {
            let saved = Saved::open(self, name)?;
            let blocks = needed_blocks(&saved, reads)?;
            Ok((saved, blocks))
        };
        let operation = Named("read a checkpoint");
        group.collective(&operation, prepare, |call, (saved, blocks)| {
            let total = blocks.iter().map(|block| block.bytes.len() as u64).sum();
            let steps = blocks.iter().map(|block| block.read(&saved));
            call.run_steps("loading", total, steps)
        })
    }
}
