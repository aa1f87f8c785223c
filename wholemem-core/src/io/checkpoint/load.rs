//! Loading: each rank reads and checks the blocks that hold its rows, however they were partitioned.

use super::manifest::{self, BLOCK_BYTES, Entry, checksum};
use super::{Checkpoint, Snapshot};
use crate::backend::array::windows;
use crate::backend::fit::Fit;
use crate::backend::ops::NO_KEY;
use crate::backend::transfer::{HostBuffer, WINDOW_BYTES};
use crate::base::partition::Shards;
use crate::group::{Request, Turn};
use crate::io::files::{Lock, Part, at, each};
use crate::table::Store;
use crate::{Array, DType, Files, Result, Table};
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use wholemem_comm::{Call, ensure, error};

/// Rows that are dealt to another partition at a time.
const SCATTER_ROWS: usize = 1 << 18;

/// One table of a checkpoint, whose files are all there.
pub(crate) struct Saved {
    entry: Entry,
    shards: Shards,
    /// Each shard's file, and where its rows start.
    files: Vec<(PathBuf, u64)>,
    name: String,
    _lock: Option<Arc<Lock>>,
}

/// Rows of a saved shard that have one checksum.
struct Block {
    shard: usize,
    rows: Range<usize>,
    /// Those of them that this rank owns, and the first's place in its shard, where they are in one piece.
    wanted: Option<(Range<usize>, usize)>,
}

impl Saved {
    /// The table called `name`, or else the only one.
    pub fn choose(snapshot: &Snapshot, name: Option<&str>) -> Result<Self> {
        let manifest = &snapshot.manifest;
        let is_state = |name: &str| {
            name.rsplit_once('/')
                .is_some_and(|(owner, _)| manifest.optimizers.contains_key(owner))
        };
        let names: Vec<&str> = manifest
            .tables
            .keys()
            .map(String::as_str)
            .filter(|name| !is_state(name))
            .collect();
        match (name, &names[..]) {
            (Some(name), _) | (None, &[name]) => Self::open(snapshot, name),
            _ => Err(error!(
                InvalidInput,
                "{} holds the tables {names:?}: name one",
                snapshot.folder.display()
            )),
        }
    }

    fn open(
        Snapshot {
            folder,
            manifest,
            lock,
        }: &Snapshot,
        name: &str,
    ) -> Result<Self> {
        let entry = manifest.tables.get(name).cloned().ok_or_else(|| {
            error!(
                InvalidInput,
                "{} has no table {name:?}",
                folder.join(manifest::NAME).display()
            )
        })?;
        let shards = entry.shards()?;
        let mut files = Vec::new();
        for (rank, shard) in entry.shards.iter().enumerate() {
            let path = folder.join(&shard.file);
            let part = Part::open(&path, None, &Files::new([&path]).select(["rows"]), None)
                .map_err(|error| error!(Io, "{error}"))?;
            let shape = [&[shards.count(rank) as u64], &entry.shape[1..]].concat();
            let as_listed = part.shape() == shape && part.dtype() == entry.dtype;
            let Some(plain) = part.plain().filter(|_| as_listed) else {
                return Err(error!(
                    Io,
                    "{}: it does not hold {shape:?} of {}, as the manifest says",
                    path.display(),
                    entry.dtype
                ));
            };
            files.push((path, plain.offset));
        }
        Ok(Self {
            entry,
            shards,
            files,
            name: name.into(),
            _lock: lock.clone(),
        })
    }

    /// What ranks compare, to learn whether they load the same table.
    pub fn describe(&self) -> String {
        format!("the checkpoint's {:?}", self.name)
    }

    pub fn shape(&self) -> &[u64] {
        &self.entry.shape
    }

    pub fn dtype(&self) -> DType {
        self.entry.dtype
    }

    /// The blocks that may hold rows of this rank.
    fn blocks(&self, table: &Table) -> Vec<Block> {
        let (theirs, ours, me) = (&self.shards, &table.core.shards, table.group.rank());
        let all = (0..theirs.ranks()).flat_map(|shard| {
            windows(theirs.count(shard), self.entry.block_rows).map(move |rows| (shard, rows))
        });
        let block = |(shard, rows): (usize, Range<usize>)| {
            if theirs == ours {
                return (shard == me).then(|| Block {
                    shard,
                    wanted: Some((0..rows.len(), rows.start)),
                    rows,
                });
            }
            let ids =
                theirs.id(shard, rows.start as u64)..theirs.id(shard, rows.end as u64 - 1) + 1;
            let locals = Some(ours.locals(me, ids.clone())).filter(|locals| !locals.is_empty())?;
            let first = (ours.id(me, locals.start as u64) - ids.start) as usize;
            Some(Block {
                shard,
                rows,
                wanted: (theirs.in_id_order() && ours.in_id_order())
                    .then(|| (first..first + locals.len(), locals.start)),
            })
        };
        all.filter_map(block).collect()
    }

    fn read(&self, Block { shard, rows, .. }: &Block, to: Array) -> Result<()> {
        let ((path, start), row_bytes) = (&self.files[*shard], to.bytes.len() / rows.len());
        to.bytes.write(|bytes| {
            at(
                path,
                File::open(path).and_then(|file| {
                    file.read_exact_at(bytes, start + (rows.start * row_bytes) as u64)
                }),
            )?;
            let whole = checksum(bytes)
                == self.entry.shards[*shard].checksums[rows.start / self.entry.block_rows];
            ensure!(
                whole,
                Io,
                "{}: the file is damaged: the checksum of its rows {rows:?} does not match",
                path.display()
            );
            Ok(())
        })
    }

    fn check_fit(&self, block: &Block, rows: Array, table: &Table) -> Result<()> {
        let Some(misfit) = Fit::Whole.first_misfit(rows, table.dtype()) else {
            return Ok(());
        };
        let id = self.shards.id(
            block.shard,
            (block.rows.start + misfit.index / table.dim()) as u64,
        );
        Err(misfit.error(format_args!("row {id} of {}", self.describe())))
    }

    /// Reads and checks this rank's rows, and writes them to `store` if there is one.
    fn pass(&self, call: &Call, table: &Table, store: Option<&Store>) -> Result<()> {
        let (blocks, dim, dtype, queue) = (
            self.blocks(table),
            table.dim(),
            self.dtype(),
            table.group.queue(),
        );
        let (shard, mut buffer) = (
            store.map(Store::own_shard).transpose()?,
            HostBuffer::default(),
        );
        let in_place = |block: &Block| {
            let (rows, first) = block
                .wanted
                .clone()
                .filter(|(rows, _)| rows.len() == block.rows.len())?;
            Some(
                shard
                    .filter(|shard| shard.gpu.is_none() && dtype.copies_as(shard.dtype))?
                    .rows(first..first + rows.len(), dim),
            )
        };
        // Blocks that go straight to their place need no room, so more of them are read at once.
        let alike = blocks.chunk_by(|a, b| in_place(a).is_some() == in_place(b).is_some());
        let steps = alike
            .flat_map(|blocks| {
                blocks.chunks(if in_place(&blocks[0]).is_some() {
                    32
                } else {
                    WINDOW_BYTES / BLOCK_BYTES
                })
            })
            .map(|blocks| {
                let each_rows = self.entry.block_rows.min(table.rows() as usize);
                let room = buffer.room(
                    if in_place(&blocks[0]).is_some() {
                        0
                    } else {
                        blocks.len() * each_rows * dim
                    },
                    dtype,
                )?;
                let place = |(i, block)| {
                    (
                        block,
                        in_place(block).unwrap_or_else(|| {
                            room.rows(i * each_rows..i * each_rows + block.rows.len(), dim)
                        }),
                    )
                };
                let read = each(
                    blocks.iter().enumerate().map(place).collect(),
                    |(block, to)| {
                        self.read(block, to)?;
                        self.check_fit(block, to, table)?;
                        Ok((block, to))
                    },
                )?;
                for &(block, rows) in &read {
                    match (store.zip(shard), &block.wanted) {
                        (Some((_, shard)), Some((wanted, first))) if in_place(block).is_none() => {
                            queue.transfer(
                                rows.rows(wanted.clone(), dim),
                                shard.rows(*first..first + wanted.len(), dim),
                                dim,
                            )?
                        }
                        (Some((store, _)), None) => self.deal(table, store, block, rows)?,
                        _ => {}
                    }
                }
                Ok(read.iter().map(|(_, rows)| rows.bytes.len() as u64).sum())
            });
        let total = blocks
            .iter()
            .map(|block| (block.rows.len() * dim * dtype.size()) as u64)
            .sum();
        table.group.in_step(
            call,
            if store.is_some() {
                "loading"
            } else {
                "checking"
            },
            total,
            steps,
        )
    }

    /// Writes those of a block's `rows` that this rank owns, where one of the partitions is round-robin.
    fn deal(&self, table: &Table, store: &Store, block: &Block, rows: Array) -> Result<()> {
        let (ours, dim, mover) = (&table.core.shards, table.dim(), table.group.queue());
        let queue = if store.on_host() { mover.host() } else { mover };
        windows(block.rows.len(), SCATTER_ROWS).try_for_each(|window| {
            let key = |row: usize| match ours
                .place(self.shards.id(block.shard, (block.rows.start + row) as u64))
            {
                (owner, local) if owner == table.group.rank() => ours.starts[owner] + local,
                _ => NO_KEY,
            };
            let (keys, rows): (Vec<u64>, _) =
                (window.clone().map(key).collect(), rows.rows(window, dim));
            let (_scratch, (list, room)) = table
                .group
                .0
                .scratch
                .borrow(&queue, |c| (c.take(keys.len()), c.take(rows.bytes.len())))?;
            let from = Array::in_queue(queue.upload(rows.bytes, room)?, rows.dtype, &queue);
            queue.copy_rows(
                from.dense(dim),
                store.own_rows(queue.put(&keys, list)?),
                keys.len(),
                dim,
            )
        })
    }

    /// Collective.
    pub fn load_into(&self, turn: &mut Turn, table: &Table) -> Result<()> {
        table.rewrite(turn, "load a checkpoint into", |call, store| {
            self.pass(call, table, Some(store))
        })
    }
}

impl Checkpoint {
    /// Loads the tables and optimizers of the same names, whatever ranks and layout saved them, and gives
    /// the note. Every file is checked first, so a damaged checkpoint changes nothing. Collective.
    pub fn load(&self, folder: impl AsRef<Path>) -> Result<String> {
        let snapshot = Snapshot::open(self.group()?, folder.as_ref())?;
        self.load_from(&snapshot)?;
        Ok(snapshot.manifest.note)
    }

    /// For the Python package: as [`Checkpoint::load`], from a checkpoint that has been opened.
    #[doc(hidden)]
    pub fn load_from(&self, snapshot: &Snapshot) -> Result<()> {
        let Snapshot {
            folder, manifest, ..
        } = snapshot;
        let what = self.describe("load");
        let mut turn = self.group()?.turn(&Request::Other)?;
        let open = || {
            for (name, optimizer) in &self.optimizers {
                let (saved, method) = (
                    manifest.optimizers.get(name).map(|saved| saved.method),
                    optimizer.method(),
                );
                let described = saved.map_or("no optimizer".into(), |saved| saved.to_string());
                ensure!(
                    saved.map(|saved| saved.state_names()) == Some(method.state_names()),
                    InvalidInput,
                    "{} has {described} for {name:?}, not {method}",
                    folder.display()
                );
            }
            let take = |(name, table): &(String, Table)| {
                let saved = Saved::open(snapshot, name)?;
                ensure!(
                    saved.shape() == table.shape(),
                    InvalidInput,
                    "{} has {name:?} in the shape {:?}, not {:?}",
                    folder.display(),
                    saved.shape(),
                    table.shape()
                );
                Ok(saved)
            };
            self.tables.iter().map(take).collect::<Result<Vec<_>>>()
        };
        let saved = turn.check("load a checkpoint", open())?;
        let pairs = || saved.iter().zip(self.tables.iter().map(|named| &named.1));
        turn.call(what, |call, _| {
            pairs().try_for_each(|(saved, table)| saved.pass(call, table, None))
        })?;
        pairs().try_for_each(|(saved, table)| saved.load_into(&mut turn, table))?;
        self.optimizers.iter().for_each(|(name, optimizer)| {
            optimizer
                .0
                .steps
                .store(manifest.optimizers[name].steps, Relaxed)
        });
        Ok(())
    }
}
