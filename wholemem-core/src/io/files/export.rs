//! Tables out to `.npy` and to WholeGraph's part files, in id order.

use super::at;
use super::plain::NPY_TYPES;
use super::replace::Replacement;
use crate::backend::array::windows;
use crate::backend::transfer::{HostBuffer, WINDOW_BYTES};
use crate::base::partition::Shards;
use crate::group::Request;
use crate::table::{Access, Store};
use crate::{Array, ErrorKind, Partition, Result, Table};
use npyz::WriterBuilder;
use std::fs::{File, OpenOptions};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use wholemem_comm::{Call, Context, ensure, error};

/// A client of a network file system writes whole pages back, with its own idea of the bytes that it
/// did not change. So two nodes never write into the same block of this size at the same time.
const BLOCK_BYTES: u64 = 1 << 20;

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
            let options = npyz::WriteOptions::new_header_only()
                .dtype(dtype)
                .shape(self.shape());
            options
                .writer(&mut header)
                .write_header_only()
                .context(ErrorKind::Io, "an .npy header")?;
            Ok(vec![Output {
                path: path.as_ref().into(),
                header,
                ids: 0..self.rows(),
            }])
        };
        self.export("an .npy file", header())
    }

    /// Writes raw rows as WholeGraph does: rank i of n writes `{prefix}_part_{i}_of_{n}`. If that is cut
    /// short, there are the old parts, the new ones, or a set that lacks part 0. Collective.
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
        self.export(
            "parts",
            shards.map(|shards| shards.starts.windows(2).enumerate().map(part).collect()),
        )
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
    fn export(&self, form: &str, outputs: Result<Vec<Output>>) -> Result<()> {
        let what = format!("export {} as {form}", self.core.name);
        let mut turn = self.group.turn(&Request::Other)?;
        let outputs = turn.check(&what, outputs)?;
        let store = self.hold_in(&mut turn, &what, Access::Read)?;
        turn.call(what, |call, _| {
            call.settle(store.uses.before_write(&self.group.queue().host()))?;
            let files = Replacement::begin(
                call,
                outputs.iter().map(|output| output.path.as_path()).collect(),
            )?;
            let writer = Writer {
                table: self,
                store: &store,
                outputs: &outputs,
                files: &files,
            };
            call.settle(writer.write_header())?;
            writer.write_rows(call)?;
            files.commit()
        })
    }
}

/// One rank's part in an export.
struct Writer<'a> {
    table: &'a Table,
    store: &'a Store,
    outputs: &'a [Output],
    files: &'a Replacement<'a>,
}

/// Bytes of a window of the shard, and where they go.
struct Piece {
    output: usize,
    in_file: Range<u64>,
    in_window: usize,
}

/// The whole blocks within `bytes`.
fn whole_blocks(bytes: Range<u64>) -> Range<u64> {
    let start = bytes.start.next_multiple_of(BLOCK_BYTES);
    start..(bytes.end / BLOCK_BYTES * BLOCK_BYTES).max(start)
}

impl Writer<'_> {
    fn open(&self, index: usize) -> Result<File> {
        OpenOptions::new().write(true).open(self.files.partial(index)).map_err(|cause| {
            let path = self.outputs[index].path.display();
            match cause.kind() {
                std::io::ErrorKind::NotFound => {
                    error!(Io, "{path}: rank {index} has begun it, but this rank cannot see that: export to a shared folder")
                }
                _ => error!(Io, "{path}: {cause}"),
            }
        })
    }

    /// Where the row `id` starts in the file `index`.
    fn position(&self, index: usize, id: u64) -> u64 {
        let output = &self.outputs[index];
        output.header.len() as u64 + (id - output.ids.start) * self.table.core.row_bytes() as u64
    }

    fn write_header(&self) -> Result<()> {
        let rank = self.table.group.rank();
        let Some(output) = self.outputs.get(rank) else {
            return Ok(());
        };
        let file = self.open(rank)?;
        at(
            &output.path,
            file.set_len(self.position(rank, output.ids.end)),
        )?;
        at(
            &output.path,
            file.write_all_at(&output.header, 0)
                .and_then(|()| file.sync_all()),
        )
    }

    /// All ranks write the blocks that are theirs alone, and then the nodes take turns with the rest.
    fn write_rows(&self, call: &Call) -> Result<()> {
        let Table { core, group } = self.table;
        let in_id_order = core.shards.in_id_order();
        if group.nodes().len() == 1 || (in_id_order && self.outputs.len() > 1) {
            return self.write(call, std::slice::from_ref(&(0..u64::MAX)));
        }
        let mut own = 0..0;
        if in_id_order {
            let ids = &core.shards.starts[group.rank()..];
            own = whole_blocks(self.position(0, ids[0])..self.position(0, ids[1]));
        }
        self.write(call, std::slice::from_ref(&own))?;
        let rest = [0..own.start, own.end..u64::MAX];
        for node in group.nodes() {
            self.write(
                call,
                if node.contains(&group.rank()) {
                    &rest
                } else {
                    &[]
                },
            )?;
        }
        Ok(())
    }

    /// Writes what falls `within` these bytes of the files, and makes it durable. Collective.
    fn write(&self, call: &Call, within: &[Range<u64>]) -> Result<()> {
        let row_bytes = self.table.core.row_bytes();
        let rows = if within.is_empty() {
            0
        } else {
            self.table.local_rows()
        };
        let mut windows = windows(rows, (WINDOW_BYTES / row_bytes).min(1 << 20));
        let mut buffer = HostBuffer::default();
        // Ids rise through the shard, so a file is done with when the next one comes.
        let mut open = None::<(usize, File)>;
        let sync = |open: Option<(usize, File)>| {
            open.map_or(Ok(()), |(index, file)| {
                at(&self.outputs[index].path, file.sync_all())
            })
        };
        let mut step = || {
            let Some(window) = windows.next() else {
                return sync(open.take()).map(|()| None);
            };
            let pieces = self.pieces(window.clone(), within);
            if !pieces.is_empty() {
                let bytes = self
                    .table
                    .local_on_host(self.store, window.clone(), &mut buffer)?
                    .bytes;
                for Piece {
                    output,
                    in_file,
                    in_window,
                } in pieces
                {
                    sync(open.take_if(|(index, _)| *index != output))?;
                    let (_, file) = match &mut open {
                        Some(open) => open,
                        None => open.insert((output, self.open(output)?)),
                    };
                    let piece =
                        bytes.slice(in_window..in_window + (in_file.end - in_file.start) as usize);
                    at(
                        &self.outputs[output].path,
                        piece.read(|piece| file.write_all_at(piece, in_file.start)),
                    )?;
                }
            }
            Ok(Some((window.len() * row_bytes) as u64))
        };
        let steps = std::iter::from_fn(|| step().transpose());
        self.table
            .group
            .in_step(call, "exporting", (rows * row_bytes) as u64, steps)
    }

    /// The pieces of the shard's `rows` that fall `within` these bytes of the files.
    fn pieces(&self, rows: Range<usize>, within: &[Range<u64>]) -> Vec<Piece> {
        let mut pieces = Vec::new();
        let mut passed = 0;
        for mut ids in self.table.core.shards.runs(self.table.group.rank(), rows) {
            while !ids.is_empty() {
                let output = self
                    .outputs
                    .partition_point(|output| output.ids.end <= ids.start);
                let end = ids.end.min(self.outputs[output].ids.end);
                let run = self.position(output, ids.start)..self.position(output, end);
                for bytes in within {
                    let in_file = run.start.max(bytes.start)..run.end.min(bytes.end);
                    if !in_file.is_empty() {
                        let in_window = passed + (in_file.start - run.start) as usize;
                        pieces.push(Piece {
                            output,
                            in_file,
                            in_window,
                        });
                    }
                }
                passed += (run.end - run.start) as usize;
                ids.start = end;
            }
        }
        pieces
    }
}
