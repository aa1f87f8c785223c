//! Saving: every rank writes its shards, and rank 0 the manifest.

use super::folder::{Folder, shard_name};
use super::manifest::{BLOCK_BYTES, Entry, Manifest, SavedOptimizer, Shard, checksum, shard_shape};
use super::{Blob, Checkpoint, Direction};
use crate::Result;
use crate::backend::{HostBuffer, WINDOW_BYTES};
use crate::base::{DType, each, windows};
use crate::group::Collective;
use crate::io::files::{at, safetensors_header};
use crate::memory::Span;
use crate::storage::Store;
use crate::table::Access;
use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use wholemem_comm::ensure;

impl Checkpoint {
    /// Saves to a folder that all ranks share. Whatever fails and whenever, the folder holds its
    /// earlier checkpoint or this one, whole, and any other file in it stays. While another job
    /// saves there, it fails as [`Busy`](crate::ErrorKind::Busy). Collective.
    pub fn save(&self, folder: impl AsRef<Path>) -> Result<()> {
        self.save_with_blobs(folder.as_ref(), &[])
    }

    /// For the Python package: as [`Checkpoint::save`], with `blobs` of the same names on all ranks.
    #[doc(hidden)]
    pub fn save_with_blobs(&self, path: &Path, blobs: &[Blob]) -> Result<()> {
        let group = self.group()?;
        let prepare = |call: &Collective| {
            self.check_tables()?;
            for Blob { name, .. } in blobs {
                ensure!(
                    self.tables.iter().all(|table| table.name != *name),
                    InvalidInput,
                    "a table cannot be called {name:?}"
                );
            }
            let mut stores = Vec::new();
            for table in &self.tables {
                let store = table.item.hold_in(call, Access::Read)?;
                store.uses.follow_all(&group.queue().host())?;
                stores.push(store);
            }
            Ok(stores)
        };
        group.collective(&self.describe(Direction::Save), prepare, |call, stores| {
            let folder = call.try_all(|| match group.rank() {
                0 => Folder::begin(path, self.tables.len() + blobs.len(), group.size()).map(Some),
                _ => Ok(None),
            })?;
            let save = call.maximum(folder.as_ref().map_or(0, |folder| folder.save))?;
            let mut manifest = call.try_all(|| self.manifest_without_tables())?;
            for (index, (table, store)) in self.tables.iter().zip(&stores).enumerate() {
                let entry = save_table(call, store, path, shard_name(save, index, group.rank()))?;
                manifest.tables.insert(table.name.clone(), entry);
            }
            for (index, blob) in (self.tables.len()..).zip(blobs) {
                let entry = blob.save(call, path, shard_name(save, index, group.rank()))?;
                manifest.tables.insert(blob.name.into(), entry);
            }
            // The folder clears up when it is dropped, which the other ranks wait for.
            call.try_all(|| match folder {
                Some(folder) => folder.commit(manifest),
                None => Ok(()),
            })
        })
    }

    fn manifest_without_tables(&self) -> Result<Manifest> {
        let mut manifest = Manifest {
            note: self.note.clone(),
            ..Manifest::default()
        };
        for optimizer in &self.optimizers {
            let saved = SavedOptimizer {
                method: optimizer.item.method(),
                steps: optimizer.item.steps()?,
            };
            manifest.optimizers.insert(optimizer.name.clone(), saved);
        }
        Ok(manifest)
    }
}

/// Writes this rank's shard as `name`, and lists those of all ranks. Collective.
fn save_table(call: &Collective, store: &Arc<Store>, folder: &Path, name: String) -> Result<Entry> {
    let spec = &store.spec;
    let queue = call.group().queue();
    let rows = spec.shards.count(spec.rank());
    let row_bytes = spec.format.bytes();
    let block_rows = BLOCK_BYTES / row_bytes;
    let shape = shard_shape(&spec.shape, spec.format, rows);
    let dtype = spec.format.raw().dtype;
    let file = call.try_all(|| ShardFile::create(folder.join(&name), &shape, dtype))?;

    let mut buffer = HostBuffer::default();
    let mut checksums = Vec::new();
    let write_window = |window: std::ops::Range<usize>| {
        let bytes = store
            .own_rows_on_host(&queue, window.clone(), spec.format, &mut buffer)?
            .bytes;
        let blocks = windows(window.len(), block_rows).collect();
        checksums.extend(each(blocks, |block| {
            let offset = (window.start + block.start) * row_bytes;
            file.write_block(offset, bytes.rows(block, row_bytes))
        })?);
        Ok(bytes.len() as u64)
    };
    let writes = windows(rows, WINDOW_BYTES / BLOCK_BYTES * block_rows).map(write_window);
    let steps = writes.chain(std::iter::once_with(|| file.sync()));
    call.run_steps("saving", (rows * row_bytes) as u64, steps)?;

    let shard = Shard {
        file: name,
        checksums,
    };
    Ok(Entry {
        shape: spec.shape.clone(),
        dtype: spec.format.dtype,
        encoding: spec.format.encoding,
        partition: spec.partition.clone(),
        block_rows,
        shards: call.all_gather(&shard)?,
    })
}

/// A shard that is being written.
pub(super) struct ShardFile {
    path: PathBuf,
    file: File,
    header_bytes: usize,
}

impl ShardFile {
    pub fn create(path: PathBuf, shape: &[u64], dtype: DType) -> Result<Self> {
        let header = safetensors_header(shape, dtype)?;
        let file = at(&path, File::create_new(&path))?;
        at(&path, file.write_all_at(&header, 0))?;
        Ok(Self {
            path,
            file,
            header_bytes: header.len(),
        })
    }

    /// Writes a block, `offset` bytes into the rows, and gives its checksum.
    pub fn write_block(&self, offset: usize, block: Span<u8>) -> Result<String> {
        let position = self.header_bytes + offset;
        block.on_host().read(|block| {
            let sum = checksum(block);
            at(&self.path, self.file.write_all_at(block, position as u64))?;
            self.start_writeback(position, block.len());
            Ok(sum)
        })
    }

    /// Makes the file durable. As a step of a save, it counts for no bytes.
    pub fn sync(&self) -> Result<u64> {
        at(&self.path, self.file.sync_all())?;
        Ok(0)
    }

    /// Has the system start on a part of the file, so that the disk works while we hash the next.
    fn start_writeback(&self, position: usize, len: usize) {
        let descriptor = self.file.as_raw_fd();
        let flags = libc::SYNC_FILE_RANGE_WRITE;
        // SAFETY: takes an open descriptor and numbers. A refusal only costs speed.
        unsafe { libc::sync_file_range(descriptor, position as i64, len as i64, flags) };
    }
}
