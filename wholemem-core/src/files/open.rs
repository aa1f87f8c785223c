//! A table that stays in its files. Rows are read, never mapped, so a failing file is an error.

use super::reads::{Read, read_all};
use super::{Parts, at};
use crate::array::windows;
use crate::backend::Queue;
use crate::backend::ops::{NO_KEY, Rows, Typed};
use crate::memory::{ScratchPool, Span};
use crate::partition::Shards;
use crate::table::Core;
use crate::transfer::{HostBuffer, WINDOW_BYTES};
use crate::{Array, DType, Group, Result};
use std::fs::File;
use std::ops::Range;
use std::sync::Arc;
use wholemem_comm::ensure;

/// Neighbouring rows are read as one, up to this size.
const MAX_READ_BYTES: usize = 1 << 20;

pub(crate) struct OpenFiles {
    parts: Arc<Parts>,
    files: Vec<File>,
    shards: Shards,
    dim: usize,
    dtype: DType,
    scratch: ScratchPool,
}

impl OpenFiles {
    pub fn new(parts: Arc<Parts>, core: &Core, group: &Group) -> Result<Self> {
        let open = |part: &super::Part| {
            let by_row = part.plain().is_some_and(|plain| !plain.by_column);
            ensure!(
                by_row,
                Unsupported,
                "{} stores columns, not rows, so it cannot be served in place: load it, and export it to .npy",
                part.path.display()
            );
            let file = at(&part.path, File::open(&part.path))?;
            // Reading ahead would fetch rows that nobody asked for.
            _ = rustix::fs::fadvise(&file, 0, None, rustix::fs::Advice::Random);
            Ok(file)
        };
        let files = parts.parts.iter().map(open).collect::<Result<_>>()?;
        Ok(Self {
            parts,
            files,
            shards: core.shards.clone(),
            dim: core.dim,
            dtype: core.dtype,
            scratch: group.0.scratch.clone(),
        })
    }

    /// Copies the rows of `keys`, up to the first `NO_KEY`.
    pub fn read_keys(&self, queue: &Queue, keys: Span<u64>, to: Typed) -> Result<()> {
        let _span = tracing::debug_span!("read_files").entered();
        let mut ids = queue.to_vec(keys)?;
        ids.truncate(ids.iter().position(|&key| key == NO_KEY).unwrap_or(ids.len()));
        ids.iter_mut().for_each(|key| *key = self.shards.id_of_key(*key));
        let (dim, stored, host) = (self.dim, self.parts.dtype(), queue.host());
        for window in
            windows(ids.len(), (WINDOW_BYTES / (dim * stored.size().max(self.dtype.size()))).min(1 << 20))
        {
            let mut distinct = ids[window.clone()].to_vec();
            distinct.sort_unstable();
            distinct.dedup();
            let order: Vec<u32> = ids[window.clone()]
                .iter()
                .map(|&id| distinct.partition_point(|&other| other < id) as u32)
                .collect();
            let (_read, bytes) =
                self.scratch.borrow(&host, |c| c.take(distinct.len() * dim * stored.size()))?;
            self.read_ids(&distinct, bytes)?;

            let in_place = queue.gpu().is_none() && stored == self.dtype;
            let (_moved, (room, indices)) = self.scratch.borrow(queue, |c| {
                (
                    c.take(if in_place { 0 } else { distinct.len() * dim * self.dtype.size() }),
                    c.take(order.len()),
                )
            })?;
            if !in_place {
                queue.transfer(
                    Array::over(bytes, stored, None),
                    Array::in_queue(room, self.dtype, queue),
                    dim,
                )?;
            }
            let rows = Rows::dense(if in_place { bytes } else { room }, dim * self.dtype.size())
                .via(queue.put(&order, indices)?);
            queue.copy_rows(
                rows.of(self.dtype),
                to.rows.skip(window.start).of(to.dtype),
                order.len(),
                dim,
            )?;
        }
        Ok(())
    }

    /// Reads the rows of the ascending, distinct `ids`, in the files' dtype.
    fn read_ids(&self, ids: &[u64], to: Span<u8>) -> Result<()> {
        let Parts { parts, starts } = &*self.parts;
        let (row_bytes, mut reads, mut filled) = (parts[0].row_bytes(), Vec::new(), 0);
        let neighbours = ids.chunk_by(|&a, &b| b == a + 1 && starts.binary_search(&b).is_err());
        for run in neighbours.flat_map(|run| run.chunks(MAX_READ_BYTES.div_ceil(row_bytes))) {
            let part = self.parts.find(run[0]);
            let offset = parts[part].plain().map_or(0, |plain| plain.offset)
                + (run[0] - starts[part]) * row_bytes as u64;
            reads.push(Read { file: part, offset, to: to.rows(filled..filled + run.len(), row_bytes) });
            filled += run.len();
        }
        read_all(&self.files, &reads).or_else(|(file, cause)| at(&parts[file].path, Err(cause)))?;
        reads.iter().for_each(|read| {
            parts[read.file].plain().into_iter().for_each(|plain| plain.to_native(read.to, parts[0].dtype))
        });
        Ok(())
    }

    /// Copies `rows` of the shard of `rank`.
    pub fn read_local(&self, queue: &Queue, rank: usize, rows: Range<usize>, out: Array) -> Result<()> {
        let (mut stored, mut cast) = (HostBuffer::default(), HostBuffer::default());
        windows(rows.len(), WINDOW_BYTES / (8 * self.dim)).try_for_each(|window| {
            let len = window.len() * self.dim;
            let (stored, cast) = (stored.room(len, self.parts.dtype())?, cast.room(len, self.dtype)?);
            self.parts
                .read(self.shards.runs(rank, rows.start + window.start..rows.start + window.end), stored)?;
            queue.transfer(stored, cast, self.dim)?;
            queue.transfer(cast, out.rows(window, self.dim), self.dim)
        })
    }
}
