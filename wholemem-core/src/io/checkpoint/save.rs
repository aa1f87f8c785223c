//! Saving: every rank writes its shards, and rank 0 the manifest.

use super::Checkpoint;
use super::folder::{Folder, shard_name};
use super::manifest::{BLOCK_BYTES, Entry, Manifest, SavedOptimizer, Shard, checksum};
use crate::backend::array::windows;
use crate::backend::transfer::{HostBuffer, WINDOW_BYTES};
use crate::group::Request;
use crate::io::files::{at, each, safetensors_header};
use crate::table::{Access, Held};
use crate::{Result, Table};
use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;
use wholemem_comm::{Call, Vote};

impl Checkpoint {
    /// Saves to a folder that all ranks share. Whatever fails and whenever, the folder holds its earlier
    /// checkpoint or this one, whole, and any other file in it stays. While another job saves there, it
    /// fails as [`Busy`](crate::ErrorKind::Busy). Collective.
    pub fn save(&self, folder: impl AsRef<Path>) -> Result<()> {
        let (path, group, what) = (folder.as_ref(), self.group()?, self.describe("save"));
        let mut turn = group.turn(&Request::Other)?;
        let stores: Vec<Held> = self
            .tables
            .iter()
            .map(|(_, table)| table.hold_in(&mut turn, &what, Access::Read))
            .collect::<Result<_>>()?;
        turn.call(what, |call, _| {
            call.settle(
                stores
                    .iter()
                    .try_for_each(|store| store.uses.before_write(&group.queue().host())),
            )?;
            let folder = call.settle(
                (group.rank() == 0)
                    .then(|| Folder::begin(path, self.tables.len(), group.size()))
                    .transpose(),
            )?;
            let save = call
                .agree(Ok(Vote {
                    load: folder.as_ref().map_or(0, |folder| folder.save),
                    ..Vote::default()
                }))?
                .load;
            let mut manifest = Manifest {
                note: self.note.clone(),
                ..Manifest::default()
            };
            for (name, optimizer) in &self.optimizers {
                manifest.optimizers.insert(
                    name.clone(),
                    SavedOptimizer {
                        method: optimizer.method(),
                        steps: optimizer.0.steps.load(Relaxed),
                    },
                );
            }
            for (index, ((name, table), store)) in self.tables.iter().zip(&stores).enumerate() {
                manifest.tables.insert(
                    name.clone(),
                    table.save_shard(call, store, path, shard_name(save, index, group.rank()))?,
                );
            }
            // The folder clears up when it is dropped, which the other ranks wait for.
            call.settle(folder.map_or(Ok(()), |folder| folder.commit(manifest)))
        })
    }
}

/// Has the system start on a part of the file, so that the disk works while we hash the next.
fn start_writeback(file: &File, offset: usize, len: usize) {
    // SAFETY: takes an open descriptor and numbers. A refusal only costs speed.
    unsafe {
        libc::sync_file_range(
            file.as_raw_fd(),
            offset as i64,
            len as i64,
            libc::SYNC_FILE_RANGE_WRITE,
        )
    };
}

impl Table {
    fn save_shard(&self, call: &Call, store: &Held, folder: &Path, name: String) -> Result<Entry> {
        let (path, rows, row_bytes) =
            (folder.join(&name), self.local_rows(), self.core.row_bytes());
        let (block_rows, mut buffer, mut checksums) =
            (BLOCK_BYTES / row_bytes, HostBuffer::default(), Vec::new());
        let (file, header) = call.settle(
            safetensors_header(&[&[rows as u64], &self.shape()[1..]].concat(), self.dtype())
                .and_then(|header| {
                    at(
                        &path,
                        File::create_new(&path).and_then(|file| {
                            file.write_all_at(&header, 0).map(|()| (file, header.len()))
                        }),
                    )
                }),
        )?;
        let steps = windows(rows, WINDOW_BYTES / BLOCK_BYTES * block_rows).map(|window| {
            let bytes = self
                .local_on_host(store, window.clone(), &mut buffer)?
                .bytes;
            checksums.extend(each(
                windows(window.len(), block_rows).collect(),
                |block| {
                    let offset = header + (window.start + block.start) * row_bytes;
                    bytes.rows(block, row_bytes).read(|block| {
                        let sum = checksum(block);
                        at(&path, file.write_all_at(block, offset as u64))?;
                        start_writeback(&file, offset, block.len());
                        Ok(sum)
                    })
                },
            )?);
            Ok(bytes.len() as u64)
        });
        let sync = std::iter::once_with(|| at(&path, file.sync_all()).map(|()| 0));
        self.group
            .in_step(call, "saving", (rows * row_bytes) as u64, steps.chain(sync))?;
        let shards = call.all_gather(&Shard {
            file: name,
            checksums,
        })?;
        Ok(Entry {
            shape: self.shape().into(),
            dtype: self.dtype(),
            partition: self.partition().clone(),
            block_rows,
            shards,
        })
    }
}
