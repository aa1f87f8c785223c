//! One table of a checkpoint. Each rank reads and checks the blocks that hold its rows, however
//! they were partitioned.

use super::Snapshot;
use super::manifest::{self, BLOCK_BYTES, Entry, checksum, shard_shape};
use super::moves::{Moves, RowMove};
use crate::Result;
use crate::backend::ops::NO_KEY;
use crate::backend::{Array, Fit, HostBuffer, Output, Queue, WINDOW_BYTES};
use crate::base::{DType, Encoding, RowFormat, Shards, each, windows};
use crate::group::Collective;
use crate::io::files::{Files, Lock, Part, at};
use crate::storage::{Spec, Staged, Store};
use crate::table::{Content, Origin, Table, rewrite};
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;
use wholemem_comm::{ensure, error};

/// Rows that are dealt to another partition at a time.
const DEAL_ROWS: usize = 1 << 18;
/// Blocks that go straight to their place need no buffer, so this many are read at once.
const IN_PLACE_BLOCKS: usize = 32;

/// One table of a checkpoint, whose files are all there.
pub(super) struct Saved {
    entry: Entry,
    format: RowFormat,
    shards: Shards,
    files: Vec<SavedShard>,
    moves: Moves,
    name: String,
    _lock: Option<Arc<Lock>>,
}

struct SavedShard {
    path: PathBuf,
    /// Where its rows start.
    offset: u64,
}

/// Rows of a saved shard that have one checksum.
struct SavedBlock {
    shard: usize,
    rows: Range<usize>,
    /// Absent where this rank's rows are scattered, by a round-robin partition or by several moves.
    own: Option<OwnRun>,
}

/// Those rows of a block that this rank owns.
struct OwnRun {
    in_block: Range<usize>,
    in_shard: Range<usize>,
}

impl Saved {
    /// The table called `name`, or else the only one.
    pub fn choose(snapshot: &Snapshot, name: Option<&str>) -> Result<Self> {
        let manifest = &snapshot.manifest;
        let is_state = |name: &str| {
            name.rsplit_once('/')
                .is_some_and(|(owner, _)| manifest.optimizers.contains_key(owner))
        };
        let names = manifest.tables.keys().map(String::as_str);
        let names: Vec<&str> = names.filter(|name| !is_state(name)).collect();
        match (name, &names[..]) {
            (Some(name), _) | (None, &[name]) => Self::open(snapshot, name),
            _ => Err(error!(
                InvalidInput,
                "{} holds the tables {names:?}: name one",
                snapshot.folder.display()
            )),
        }
    }

    pub fn open(snapshot: &Snapshot, name: &str) -> Result<Self> {
        let folder = &snapshot.folder;
        let Some(entry) = snapshot.manifest.tables.get(name).cloned() else {
            let path = folder.join(manifest::NAME);
            return Err(error!(
                InvalidInput,
                "{} has no table {name:?}",
                path.display()
            ));
        };
        let shards = entry.shards()?;
        let format = entry.format()?;
        let mut files = Vec::new();
        for (rank, shard) in entry.shards.iter().enumerate() {
            let shape = shard_shape(&entry.shape, format, shards.count(rank));
            files.push(SavedShard::open(
                folder.join(&shard.file),
                &shape,
                format.raw().dtype,
            )?);
        }
        Ok(Self {
            moves: Moves::identity(shards.rows()),
            entry,
            format,
            shards,
            files,
            name: name.into(),
            _lock: snapshot.lock.clone(),
        })
    }

    /// Has the rows go where `moves` say, in a table of `target_rows` rows.
    pub fn move_rows(&mut self, moves: &[RowMove], target_rows: u64) -> Result<()> {
        self.moves = Moves::new(moves, self.shards.rows(), target_rows)?;
        Ok(())
    }

    pub fn block_rows(&self) -> usize {
        self.entry.block_rows
    }

    /// The bytes that `rank` saved, if this is a blob.
    pub fn blob_len(&self, rank: usize) -> Result<usize> {
        ensure!(
            self.format.bytes() == 1 && rank < self.shards.ranks(),
            InvalidInput,
            "the table {:?} holds no bytes of rank {rank}",
            self.name
        );
        Ok(self.shards.count(rank))
    }

    /// Reads the block `rows` of `shard` into `bytes`, and compares its checksum.
    pub fn read_checked(&self, shard: usize, rows: &Range<usize>, bytes: &mut [u8]) -> Result<()> {
        let SavedShard { path, offset } = &self.files[shard];
        let position = offset + (rows.start * self.format.bytes()) as u64;
        let expected = &self.entry.shards[shard].checksums[rows.start / self.entry.block_rows];
        let file = at(path, File::open(path))?;
        at(path, file.read_exact_at(bytes, position))?;
        ensure!(
            checksum(bytes) == *expected,
            Io,
            "{}: the file is damaged: the checksum of its rows {rows:?} does not match",
            path.display()
        );
        Ok(())
    }

    /// Reads and checks this rank's rows of `table`, and writes none. Collective.
    pub fn check(&self, call: &Collective, table: &Table) -> Result<()> {
        self.pass(call, table, None).run("checking")
    }

    fn pass<'a>(
        &'a self,
        call: &'a Collective,
        table: &'a Table,
        store: Option<&'a Store>,
    ) -> Pass<'a> {
        Pass {
            call,
            saved: self,
            spec: table.spec(),
            format: self.format,
            store,
        }
    }

    /// The blocks that may hold rows of this rank.
    fn blocks(&self, spec: &Spec) -> Vec<SavedBlock> {
        let same_places =
            self.shards == spec.shards && self.moves == Moves::identity(self.shards.rows());
        let mut blocks = Vec::new();
        for shard in 0..self.shards.ranks() {
            for rows in windows(self.shards.count(shard), self.entry.block_rows) {
                if !same_places {
                    blocks.extend(self.block_if_needed(spec, shard, rows));
                } else if shard == spec.rank() {
                    let own = Some(OwnRun {
                        in_block: 0..rows.len(),
                        in_shard: rows.clone(),
                    });
                    blocks.push(SavedBlock { shard, rows, own });
                }
            }
        }
        blocks
    }

    fn block_if_needed(&self, spec: &Spec, shard: usize, rows: Range<usize>) -> Option<SavedBlock> {
        let first_id = self.shards.id(shard, rows.start as u64);
        let last_id = self.shards.id(shard, rows.end as u64 - 1);
        let own_rows = |moved: &RowMove| spec.shards.locals(spec.rank(), moved.targets());
        let moves = self.moves.within(first_id..last_id + 1);
        let mut needed = moves.filter(|moved| !own_rows(moved).is_empty());
        let moved = needed.next()?;

        let in_order = self.shards.in_id_order() && spec.shards.in_id_order();
        let mut own = None;
        if in_order && needed.next().is_none() {
            let in_shard = own_rows(&moved);
            let saved_id = moved.saved.start + (spec.own_id(in_shard.start) - moved.target);
            let first = (saved_id - first_id) as usize;
            own = Some(OwnRun {
                in_block: first..first + in_shard.len(),
                in_shard,
            });
        }
        Some(SavedBlock { shard, rows, own })
    }

    fn id(&self, block: &SavedBlock, row: usize) -> u64 {
        self.shards.id(block.shard, (block.rows.start + row) as u64)
    }
}

impl SavedShard {
    fn open(path: PathBuf, shape: &[u64], dtype: DType) -> Result<Self> {
        let files = Files::new([&path]).select(["rows"]);
        let part = Part::open(&path, None, &files, None).map_err(|error| error!(Io, "{error}"))?;
        match part.plain() {
            Some(plain) if part.shape() == shape && part.dtype() == dtype => Ok(Self {
                offset: plain.offset,
                path,
            }),
            _ => Err(error!(
                Io,
                "{}: it does not hold {shape:?} of {dtype}, as the manifest says",
                path.display()
            )),
        }
    }
}

impl Content for Saved {
    fn shape(&self) -> Vec<u64> {
        self.entry.shape.clone()
    }

    fn dtype(&self) -> DType {
        self.entry.dtype
    }

    fn encoding(&self) -> Encoding {
        self.entry.encoding
    }

    fn origin(&self) -> Origin {
        let name = self.name.clone();
        Origin::Checkpoint { name }
    }

    fn fill(&self, call: &Collective, table: &Table) -> Result<()> {
        rewrite(call, table, |store| {
            self.pass(call, table, Some(store)).run("loading")
        })
    }
}

/// One reading of a rank's blocks.
struct Pass<'a> {
    call: &'a Collective<'a>,
    saved: &'a Saved,
    spec: &'a Spec,
    /// Of the saved rows.
    format: RowFormat,
    /// Where the rows go, unless they are only checked.
    store: Option<&'a Store>,
}

impl Pass<'_> {
    fn run(&self, activity: &str) -> Result<()> {
        let blocks = self.saved.blocks(self.spec);
        let goes_in_place = |block: &SavedBlock| self.place_of(block).is_some();
        let alike = blocks.chunk_by(|a, b| goes_in_place(a) == goes_in_place(b));
        let batches = alike.flat_map(|blocks| match goes_in_place(&blocks[0]) {
            true => blocks.chunks(IN_PLACE_BLOCKS),
            false => blocks.chunks(WINDOW_BYTES / BLOCK_BYTES),
        });
        let mut buffer = HostBuffer::default();
        let steps = batches.map(|blocks| self.load(blocks, &mut buffer));
        self.call.run_steps(activity, self.bytes(&blocks), steps)
    }

    fn bytes(&self, blocks: &[SavedBlock]) -> u64 {
        let rows: usize = blocks.iter().map(|block| block.rows.len()).sum();
        (rows * self.format.bytes()) as u64
    }

    /// The rows of the shard into which all of `block` can be read as it is, if there are such.
    fn place_of(&self, block: &SavedBlock) -> Option<Output<'static>> {
        let own = block.own.as_ref()?;
        let shard = self.store?.own_shard().ok()?;
        let whole = own.in_block.len() == block.rows.len();
        let as_it_is = shard.gpu.is_none() && self.format.copies_as(self.spec.format);
        (whole && as_it_is).then(|| shard.rows(own.in_shard.clone(), self.format.dim))
    }

    /// Takes `blocks` that all go in place, or all through `buffer`.
    fn load(&self, blocks: &[SavedBlock], buffer: &mut HostBuffer) -> Result<u64> {
        let dim = self.format.dim;
        let in_place: Option<Vec<Output>> =
            blocks.iter().map(|block| self.place_of(block)).collect();
        let buffered = in_place.is_none();
        let outs = match in_place {
            Some(outs) => outs,
            None => {
                let rows: usize = blocks.iter().map(|block| block.rows.len()).sum();
                let all = buffer.take_rows(rows, self.format)?;
                let mut outs = Vec::new();
                let mut start = 0;
                for block in blocks {
                    outs.push(all.rows(start..start + block.rows.len(), dim));
                    start += block.rows.len();
                }
                outs
            }
        };
        let reads: Vec<_> = blocks.iter().zip(outs).collect();
        let Self { saved, spec, .. } = *self;
        let host = self.call.group().queue().host();
        each(reads.clone(), |(block, out)| {
            read_block(&host, saved, spec, block, out)
        })?;
        if let Some(store) = self.store
            && buffered
        {
            for (block, rows) in reads {
                self.write(store, block, rows.shared())?;
            }
        }
        Ok(self.bytes(blocks))
    }

    /// Writes those of a block's `rows` that this rank owns.
    fn write(&self, store: &Store, block: &SavedBlock, rows: Array) -> Result<()> {
        let dim = self.format.dim;
        let queue = self.call.group().queue();
        if let Some(own) = &block.own {
            let to = store.own_shard()?.rows(own.in_shard.clone(), dim);
            return queue.transfer(rows.rows(own.in_block.clone(), dim), to, dim);
        }
        let queue = if store.on_host() { queue.host() } else { queue };
        for window in windows(block.rows.len(), DEAL_ROWS) {
            let ids = window.clone().map(|row| self.saved.id(block, row));
            let keys: Vec<u64> = ids.map(|id| self.own_key(id)).collect();
            self.deal(&queue, store, &keys, rows.rows(window, dim))?;
        }
        Ok(())
    }

    /// The key that the row `saved_id` goes to if this rank owns that, and otherwise `NO_KEY`.
    fn own_key(&self, saved_id: u64) -> u64 {
        let Some(id) = self.saved.moves.target_of(saved_id) else {
            return NO_KEY;
        };
        let place = self.spec.shards.place(id);
        if place.rank != self.spec.rank() {
            return NO_KEY;
        }
        self.spec.shards.starts[place.rank] + place.row
    }

    fn deal(&self, queue: &Queue, store: &Store, keys: &[u64], rows: Array) -> Result<()> {
        let scratch = self.call.group().scratch();
        let staged = Staged::for_rows(scratch, queue, keys.len(), self.format)?;
        queue.upload(rows.bytes, staged.out.bytes)?;
        let (_scratch, list) = scratch.borrow(queue, |carver| carver.take(keys.len()))?;
        let to = store.own_rows(queue.put(keys, list)?)?;
        queue.copy_rows(staged.out.shared().dense(self.format.dim), to, keys.len())
    }
}

/// Reads `block` into host memory, and checks its checksum and that its values fit the table.
fn read_block(
    host: &Queue,
    saved: &Saved,
    spec: &Spec,
    block: &SavedBlock,
    out: Output,
) -> Result<()> {
    let read = |bytes: &mut [u8]| saved.read_checked(block.shard, &block.rows, bytes);
    out.bytes.on_host().write(read)?;
    let Some(misfit) = Fit::Whole.first_misfit_in(host, out.shared(), spec.format)? else {
        return Ok(());
    };
    let id = saved.id(block, misfit.index / spec.format.dim);
    Err(misfit.error(format_args!("row {id} of {}", saved.origin())))
}
