//! Tables out to `.npy` and to WholeGraph's part files, in id order.

use super::at;
use super::plain::NPY_TYPES;
use super::replace::Replacement;
use crate::backend::{HostBuffer, WINDOW_BYTES};
use crate::base::{Partition, RowFormat, Shards, windows};
use crate::group::{Collective, Operation};
use crate::storage::Store;
use crate::table::{Access, Table, TableName};
use crate::{ErrorKind, Result};
use npyz::WriterBuilder;
use serde::Serialize;
use std::fs::{File, OpenOptions};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use wholemem_comm::{Context, ensure, error};

/// A client of a network file system writes whole pages back, with its own idea of the bytes that
/// it did not change. So two nodes never write into the same extent of this size at the same time.
const EXTENT_BYTES: u64 = 1 << 20;
const MAX_WINDOW_ROWS: usize = 1 << 20;

impl Table {
    /// Writes the table as one `.npy` file, which every rank must be able to reach. Collective.
    pub fn export_npy(&self, path: impl AsRef<Path>) -> Result<()> {
        export(self, Form::Npy, path.as_ref())
    }

    /// Writes raw rows as WholeGraph does: rank i of n writes `{prefix}_part_{i}_of_{n}`. If that
    /// is cut short, there are the old parts, the new ones, or a set that lacks part 0. Collective.
    pub fn export_parts(&self, prefix: impl AsRef<Path>) -> Result<()> {
        export(self, Form::Parts, prefix.as_ref())
    }
}

#[derive(Clone, Copy, Serialize)]
enum Form {
    Npy,
    Parts,
}

#[derive(Serialize)]
struct Export<'a> {
    table: &'a TableName,
    form: Form,
}

impl std::fmt::Display for Export<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.form {
            Form::Npy => write!(f, "export {} as an .npy file", self.table),
            Form::Parts => write!(f, "export {} as parts", self.table),
        }
    }
}

impl Operation for Export<'_> {}

/// A file to be written: by the rank with its index, and by any other that holds some of its rows.
struct Target {
    path: PathBuf,
    header: Vec<u8>,
    ids: Range<u64>,
}

/// Each file takes its name only once all are whole.
fn export(table: &Table, form: Form, path: &Path) -> Result<()> {
    let prepare = |call: &Collective| {
        let targets = match form {
            Form::Npy => vec![npy_target(table, path)?],
            Form::Parts => part_targets(table, path)?,
        };
        let store = table.hold_in(call, Access::Read)?;
        store.uses.follow_all(&call.group().queue().host())?;
        Ok((targets, store))
    };
    let operation = Export {
        table: table.name(),
        form,
    };
    table
        .group()
        .collective(&operation, prepare, |call, (targets, store)| {
            let paths = targets.iter().map(|target| target.path.as_path());
            let files = Replacement::begin(call, paths.collect())?;
            let writer = Writer {
                call,
                store: &store,
                targets: &targets,
                files: &files,
            };
            call.try_all(|| writer.write_header())?;
            writer.write_rows()?;
            files.commit()
        })
}

fn npy_target(table: &Table, path: &Path) -> Result<Target> {
    let dtype = table.dtype();
    let code = NPY_TYPES[dtype as usize];
    ensure!(
        !code.is_empty(),
        Unsupported,
        ".npy has no {dtype}: convert the table, or save a checkpoint"
    );
    let byte_order = if dtype.size() == 1 { '|' } else { '<' };
    let parsed = format!("{byte_order}{code}").parse();
    let npy_dtype = npyz::DType::Plain(parsed.context(ErrorKind::InvalidInput, code)?);
    let mut header = Vec::new();
    npyz::WriteOptions::new_header_only()
        .dtype(npy_dtype)
        .shape(table.shape())
        .writer(&mut header)
        .write_header_only()
        .context(ErrorKind::Io, "an .npy header")?;
    Ok(Target {
        path: path.into(),
        header,
        ids: 0..table.rows(),
    })
}

fn part_targets(table: &Table, prefix: &Path) -> Result<Vec<Target>> {
    let ranks = table.group().size();
    let mut shards = table.spec().shards.clone();
    if !shards.in_id_order() {
        shards = Shards::new(&Partition::Even, table.rows(), ranks)?;
    }
    let part = |rank: usize| {
        let mut path = prefix.as_os_str().to_owned();
        path.push(format!("_part_{rank}_of_{ranks}"));
        Target {
            path: path.into(),
            header: Vec::new(),
            ids: shards.starts[rank]..shards.starts[rank + 1],
        }
    };
    Ok((0..ranks).map(part).collect())
}

/// One rank's part in an export.
struct Writer<'a> {
    call: &'a Collective<'a>,
    store: &'a Arc<Store>,
    targets: &'a [Target],
    files: &'a Replacement<'a>,
}

/// Bytes of a window of the shard, and where they go.
struct Stretch {
    target: usize,
    in_file: Range<u64>,
    in_window: usize,
}

/// Ids rise through the shard, so a file is done with when the next one comes.
struct OpenTarget {
    index: usize,
    file: File,
}

/// The whole extents within `bytes`.
fn whole_extents(bytes: Range<u64>) -> Range<u64> {
    let start = bytes.start.next_multiple_of(EXTENT_BYTES);
    start..(bytes.end / EXTENT_BYTES * EXTENT_BYTES).max(start)
}

impl Writer<'_> {
    /// That of the rows in the files, which are decoded.
    fn format(&self) -> RowFormat {
        let stored = self.store.spec.format;
        stored.cast(stored.dtype)
    }

    fn open(&self, index: usize) -> Result<OpenTarget> {
        let path = self.targets[index].path.display();
        match OpenOptions::new()
            .write(true)
            .open(self.files.partial(index))
        {
            Ok(file) => Ok(OpenTarget { index, file }),
            Err(cause) if cause.kind() == std::io::ErrorKind::NotFound => Err(error!(
                Io,
                "{path}: rank {index} has begun it, but this rank cannot see that: export to a \
                 shared folder"
            )),
            Err(cause) => Err(error!(Io, "{path}: {cause}")),
        }
    }

    /// Makes a file durable, if there is one.
    fn close(&self, open: Option<OpenTarget>) -> Result<()> {
        match open {
            Some(open) => at(&self.targets[open.index].path, open.file.sync_all()),
            None => Ok(()),
        }
    }

    /// Where the row `id` starts in the file `index`.
    fn position(&self, index: usize, id: u64) -> u64 {
        let target = &self.targets[index];
        let row_bytes = self.format().bytes() as u64;
        target.header.len() as u64 + (id - target.ids.start) * row_bytes
    }

    fn write_header(&self) -> Result<()> {
        let rank = self.store.spec.rank();
        let Some(target) = self.targets.get(rank) else {
            return Ok(());
        };
        let open = self.open(rank)?;
        at(
            &target.path,
            open.file.set_len(self.position(rank, target.ids.end)),
        )?;
        at(&target.path, open.file.write_all_at(&target.header, 0))?;
        self.close(Some(open))
    }

    /// All ranks write the extents that are theirs alone. The nodes then take turns with the rest.
    fn write_rows(&self) -> Result<()> {
        let group = self.call.group();
        let shards = &self.store.spec.shards;
        if group.nodes().len() == 1 || (shards.in_id_order() && self.targets.len() > 1) {
            return self.write(std::slice::from_ref(&(0..u64::MAX)));
        }
        let mut own = 0..0;
        if shards.in_id_order() {
            let start = self.position(0, shards.starts[group.rank()]);
            let end = self.position(0, shards.starts[group.rank() + 1]);
            own = whole_extents(start..end);
        }
        self.write(std::slice::from_ref(&own))?;
        let rest = [0..own.start, own.end..u64::MAX];
        for node in group.nodes() {
            let own_turn = node.contains(&group.rank());
            self.write(if own_turn { &rest } else { &[] })?;
        }
        Ok(())
    }

    /// Writes what falls `within` these bytes of the files, and makes it durable. Collective.
    fn write(&self, within: &[Range<u64>]) -> Result<()> {
        let spec = &self.store.spec;
        let row_bytes = self.format().bytes();
        let rows = match within {
            [] => 0,
            _ => spec.shards.count(spec.rank()),
        };
        let mut windows = windows(rows, (WINDOW_BYTES / row_bytes).min(MAX_WINDOW_ROWS));
        let mut buffer = HostBuffer::default();
        let mut open = None;
        let mut step = || {
            let Some(window) = windows.next() else {
                self.close(open.take())?;
                return Ok(None);
            };
            self.write_window(window.clone(), within, &mut buffer, &mut open)?;
            Ok(Some((window.len() * row_bytes) as u64))
        };
        let steps = std::iter::from_fn(|| step().transpose());
        self.call
            .run_steps("exporting", (rows * row_bytes) as u64, steps)
    }

    fn write_window(
        &self,
        rows: Range<usize>,
        within: &[Range<u64>],
        buffer: &mut HostBuffer,
        open: &mut Option<OpenTarget>,
    ) -> Result<()> {
        let stretches = self.stretches(rows.clone(), within);
        if stretches.is_empty() {
            return Ok(());
        }
        let queue = self.call.group().queue();
        let window = self
            .store
            .own_rows_on_host(&queue, rows, self.format(), buffer)?
            .bytes;
        for stretch in stretches {
            self.close(open.take_if(|open| open.index != stretch.target))?;
            let file = match open {
                Some(open) => &open.file,
                None => &open.insert(self.open(stretch.target)?).file,
            };
            let len = (stretch.in_file.end - stretch.in_file.start) as usize;
            let bytes = window.slice(stretch.in_window..stretch.in_window + len);
            let written = bytes
                .on_host()
                .read(|bytes| file.write_all_at(bytes, stretch.in_file.start));
            at(&self.targets[stretch.target].path, written)?;
        }
        Ok(())
    }

    /// The stretches of the shard's `rows` that fall `within` these bytes of the files.
    fn stretches(&self, rows: Range<usize>, within: &[Range<u64>]) -> Vec<Stretch> {
        let spec = &self.store.spec;
        let mut stretches = Vec::new();
        let mut passed = 0;
        for mut ids in spec.shards.runs(spec.rank(), rows) {
            while !ids.is_empty() {
                let target = self
                    .targets
                    .partition_point(|target| target.ids.end <= ids.start);
                let end = ids.end.min(self.targets[target].ids.end);
                let run = self.position(target, ids.start)..self.position(target, end);
                for bytes in within {
                    let in_file = run.start.max(bytes.start)..run.end.min(bytes.end);
                    if !in_file.is_empty() {
                        let in_window = passed + (in_file.start - run.start) as usize;
                        stretches.push(Stretch {
                            target,
                            in_file,
                            in_window,
                        });
                    }
                }
                passed += (run.end - run.start) as usize;
                ids.start = end;
            }
        }
        stretches
    }
}
