//! A table that stays in its files. Rows are read, never mapped, so a failing file is an error.

use super::part::{Body, Part};
use super::plain::Plain;
use super::reads::{Read, read_all};
use super::{FileSet, at};
use crate::backend::Queue;
use crate::backend::array::windows;
use crate::backend::ops::{NO_KEY, Rows, Typed};
use crate::backend::transfer::{HostBuffer, WINDOW_BYTES};
use crate::base::partition::Shards;
use crate::memory::{ScratchPool, Span};
use crate::table::Core;
use crate::{Array, DType, Group, Result};
use std::fs::File;
use std::ops::Range;
use std::sync::Arc;
use wholemem_comm::error;

/// Neighbouring rows are read as one, up to this size.
const MAX_READ_BYTES: usize = 1 << 20;
/// The most files that a gather opens at a time, of those that are not kept open.
const MAX_REOPENED: usize = 32;

pub(crate) struct OpenFiles {
    parts: Arc<FileSet>,
    shards: Shards,
    dim: usize,
    dtype: DType,
    scratch: ScratchPool,
}

/// How the rows of `part` lie in its file, if they can be read there.
fn in_place(part: &Part) -> Result<&Plain> {
    let obstacle = match &part.header.body {
        Body::Plain(plain) if plain.member.is_some_and(|member| member.deflated) => "is compressed",
        Body::Plain(plain) if !plain.by_column => return Ok(plain),
        Body::Text(_) => "is text",
        _ => "stores columns, not rows",
    };
    Err(error!(
        Unsupported,
        "{} {obstacle}, so it cannot be served in place: load it, and export it to .npy",
        part.path().display()
    ))
}

fn for_random_reads(part: &Part) -> Result<Arc<File>> {
    let file = part.source.file()?;
    // Reading ahead would fetch rows that nobody asked for.
    _ = rustix::fs::fadvise(&file, 0, None, rustix::fs::Advice::Random);
    Ok(file)
}

/// Reads that are to run together.
#[derive(Default)]
struct Pending<'a> {
    /// The parts that they read, and the open file of each.
    parts: Vec<&'a Part>,
    files: Vec<Arc<File>>,
    reopened: usize,
    reads: Vec<Read>,
    /// For each read, its first row in the part, and the room for its rows once they are decoded.
    rows: Vec<(u64, Span<u8>)>,
}

impl Pending<'_> {
    fn run(self) -> Result<()> {
        let outcome = read_all(&self.files, &self.reads);
        self.parts
            .iter()
            .zip(&self.files)
            .try_for_each(|(part, file)| part.source.check(file))?;
        outcome.or_else(|(file, cause)| at(self.parts[file].path(), Err(cause)))?;
        for (read, &(first, room)) in self.reads.iter().zip(&self.rows) {
            let part = self.parts[read.file];
            in_place(part)?
                .decode(room, part, first)
                .map_err(|error| error.prefixed(part.path().display()))?;
        }
        Ok(())
    }
}

impl OpenFiles {
    pub fn new(parts: Arc<FileSet>, core: &Core, group: &Group) -> Result<Self> {
        parts
            .parts
            .iter()
            .try_for_each(|part| in_place(part).map(drop))?;
        Ok(Self {
            parts,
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
        ids.truncate(
            ids.iter()
                .position(|&key| key == NO_KEY)
                .unwrap_or(ids.len()),
        );
        ids.iter_mut()
            .for_each(|key| *key = self.shards.id_of_key(*key));
        let (dim, stored, host) = (self.dim, self.parts.dtype(), queue.host());
        for window in windows(
            ids.len(),
            (WINDOW_BYTES / (dim * stored.size().max(self.dtype.size()))).min(1 << 20),
        ) {
            let mut distinct = ids[window.clone()].to_vec();
            distinct.sort_unstable();
            distinct.dedup();
            let order: Vec<u32> = ids[window.clone()]
                .iter()
                .map(|&id| distinct.partition_point(|&other| other < id) as u32)
                .collect();
            let (_read, bytes) = self
                .scratch
                .borrow(&host, |c| c.take(distinct.len() * dim * stored.size()))?;
            self.read_ids(&distinct, bytes)?;
            self.parts.check_fit(
                Array::over(bytes, stored, None),
                distinct.iter().copied(),
                self.dtype,
            )?;

            let in_place = queue.gpu().is_none() && stored == self.dtype;
            let (_moved, (room, indices)) = self.scratch.borrow(queue, |c| {
                (
                    c.take(if in_place {
                        0
                    } else {
                        distinct.len() * dim * self.dtype.size()
                    }),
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
        let dtype = self.parts.dtype();
        let row_bytes = self.dim * dtype.size();
        let mut pending = Pending::default();
        let mut filled = 0;
        while let Some(&id) = ids.get(filled) {
            let index = self.parts.find(id);
            let part = &self.parts.parts[index];
            let plain = in_place(part)?;
            if pending.reopened == MAX_REOPENED {
                std::mem::take(&mut pending).run()?;
            }
            pending.reopened += usize::from(!part.source.is_kept_open());
            pending.parts.push(part);
            pending.files.push(for_random_reads(part)?);

            let in_part =
                &ids[filled..ids.partition_point(|&id| id < self.parts.starts[index + 1])];
            let neighbours = in_part.chunk_by(|&a, &b| b == a + 1);
            for run in neighbours.flat_map(|run| run.chunks(MAX_READ_BYTES.div_ceil(row_bytes))) {
                let row = run[0] - self.parts.starts[index];
                let room = to.rows(filled..filled + run.len(), row_bytes);
                pending.reads.push(Read {
                    file: pending.files.len() - 1,
                    offset: plain.position(row, self.dim),
                    to: plain.stored_part(room, dtype),
                });
                pending.rows.push((row, room));
                filled += run.len();
            }
        }
        pending.run()
    }

    /// Copies `rows` of the shard of `rank`.
    pub fn read_local(
        &self,
        queue: &Queue,
        rank: usize,
        rows: Range<usize>,
        out: Array,
    ) -> Result<()> {
        let (mut stored, mut cast) = (HostBuffer::default(), HostBuffer::default());
        let mut reader = self.parts.reader(self.dtype);
        windows(rows.len(), WINDOW_BYTES / (8 * self.dim)).try_for_each(|window| {
            let len = window.len() * self.dim;
            let (stored, cast) = (
                stored.room(len, self.parts.dtype())?,
                cast.room(len, self.dtype)?,
            );
            reader.read(
                self.shards
                    .runs(rank, rows.start + window.start..rows.start + window.end),
                stored,
            )?;
            queue.transfer(stored, cast, self.dim)?;
            queue.transfer(cast, out.rows(window, self.dim), self.dim)
        })
    }
}
