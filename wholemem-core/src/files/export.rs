//! Tables out to `.npy` and to WholeGraph's part files, in id order.

use super::at;
use super::plain::NPY_TYPES;
use crate::array::windows;
use crate::group::Request;
use crate::partition::Shards;
use crate::table::{Access, Store};
use crate::transfer::{HostBuffer, WINDOW_BYTES};
use crate::{Array, ErrorKind, Partition, Result, Table};
use npyz::WriterBuilder;
use std::fs::{File, OpenOptions};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use wholemem_comm::{Context, ensure};

/// A file to be written: by the rank with its index, and by any other that holds some of its rows.
struct Output {
    path: PathBuf,
    header: Vec<u8>,
    ids: Range<u64>,
}

fn with_suffix(path: &Path, suffix: &str) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push(suffix);
    name.into()
}

impl Table {
    /// Writes the table as one `.npy` file, which every rank must be able to reach. Collective.
    pub fn export_npy(&self, path: impl AsRef<Path>) -> Result<()> {
        let header = || {
            let (code, mut header) = (NPY_TYPES[self.dtype() as usize], Vec::new());
            ensure!(
                !code.is_empty(),
                Unsupported,
                ".npy has no {}: convert the table, or save a checkpoint",
                self.dtype()
            );
            let dtype = npyz::DType::Plain(
                format!("{}{code}", if self.dtype().size() == 1 { '|' } else { '<' })
                    .parse()
                    .context(ErrorKind::InvalidInput, code)?,
            );
            let options = npyz::WriteOptions::new_header_only().dtype(dtype).shape(self.shape());
            options.writer(&mut header).write_header_only().context(ErrorKind::Io, "an .npy header")?;
            Ok(vec![Output { path: path.as_ref().into(), header, ids: 0..self.rows() }])
        };
        self.export(header())
    }

    /// Writes raw rows as WholeGraph does: rank i of n writes `{prefix}_part_{i}_of_{n}`. Collective.
    pub fn export_parts(&self, prefix: impl AsRef<Path>) -> Result<()> {
        let (ranks, own) = (self.group.size(), &self.core.shards);
        let shards = if own.in_id_order() {
            Ok(own.clone())
        } else {
            Shards::new(&Partition::Even, self.rows(), ranks)
        };
        let part = |(rank, ends): (usize, &[u64])| Output {
            path: with_suffix(prefix.as_ref(), &format!("_part_{rank}_of_{ranks}")),
            header: Vec::new(),
            ids: ends[0]..ends[1],
        };
        self.export(shards.map(|shards| shards.starts.windows(2).enumerate().map(part).collect()))
    }

    /// Lends `rows` of this rank's shard in host memory: where they lie, or else in `buffer`.
    pub(crate) fn local_on_host<'a>(
        &self,
        store: &Store,
        rows: Range<usize>,
        buffer: &'a mut HostBuffer,
    ) -> Result<Array<'a>> {
        if store.on_host() && store.files.is_none() {
            return Ok(store.own_shard()?.rows(rows, self.dim()));
        }
        let room = buffer.room(rows.len() * self.dim(), self.dtype())?;
        self.copy_local(store, rows.start, room).map(|()| room)
    }

    /// Each file takes its name only once all are whole.
    fn export(&self, outputs: Result<Vec<Output>>) -> Result<()> {
        let (what, mut turn) = (format!("export {}", self.core.name), self.group.turn(&Request::Other)?);
        let (outputs, store) = (turn.check(&what, outputs)?, self.hold_in(&mut turn, &what, Access::Read)?);
        let (me, row_bytes, mut buffer) = (self.group.rank(), self.core.row_bytes(), HostBuffer::default());
        turn.call(what, |call, _| {
            call.settle(store.uses.before_write(&self.group.queue().host()))?;
            let suffix = call
                .all_gather(&format!(".{:016x}.partial", crate::checkpoint::unique_number()))?
                .swap_remove(0);
            let (own, partial) = (outputs.get(me), |output: &Output| with_suffix(&output.path, &suffix));
            let steps = windows(self.local_rows(), WINDOW_BYTES / row_bytes).map(|rows| {
                let (bytes, mut open) =
                    (self.local_on_host(&store, rows.clone(), &mut buffer)?.bytes, None::<(usize, File)>);
                let mut rest = bytes;
                for mut ids in self.core.shards.runs(me, rows) {
                    while !ids.is_empty() {
                        let index = outputs.partition_point(|output| output.ids.end <= ids.start);
                        let (output, first) = (&outputs[index], ids.start);
                        let file = match open.take().filter(|open| open.0 == index) {
                            Some((_, file)) => file,
                            None => at(&output.path, OpenOptions::new().write(true).open(partial(output)))?,
                        };
                        ids.start = ids.end.min(output.ids.end);
                        let (len, offset) = (
                            (ids.start - first) as usize * row_bytes,
                            output.header.len() as u64 + (first - output.ids.start) * row_bytes as u64,
                        );
                        at(&output.path, rest.first(len).read(|rows| file.write_all_at(rows, offset)))?;
                        (rest, open) = (rest.slice(len..rest.len()), Some((index, file)));
                    }
                }
                Ok(bytes.len() as u64)
            });
            let on_own = |work: &dyn Fn(&Output) -> std::io::Result<()>| {
                call.settle(own.map_or(Ok(()), |output| at(&output.path, work(output))))
            };
            let outcome = on_own(&|output| std::fs::write(partial(output), &output.header))
                .and_then(|()| {
                    self.group.in_step(call, "exporting", (self.local_rows() * row_bytes) as u64, steps)
                })
                .and_then(|()| on_own(&|output| File::open(partial(output))?.sync_all()))
                .and_then(|()| on_own(&|output| std::fs::rename(partial(output), &output.path)));
            outcome
                .inspect_err(|_| own.into_iter().for_each(|output| _ = std::fs::remove_file(partial(output))))
        })
    }
}
