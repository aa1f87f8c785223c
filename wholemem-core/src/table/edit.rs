//! Edits, in which the caller writes a table's memory directly.

use super::shard::ShardWriter;
use super::{Access, Core, Table, TableName, rewrite};
use crate::backend::{Array, Fit, Queue};
use crate::group::{Block, Collective, Operation, Options};
use crate::storage::{Pause, Store, WriteBack};
use crate::{Error, Result};
use serde::Serialize;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// A stretch in which each rank may write the table's memory: through its views, or with the
/// methods here. Gathers read past the cache until an edit is finished or dropped.
///
/// If a rank drops it unfinished, the other ranks' collective calls inside it fail, and so does
/// their [`Edit::finish`]. Once every rank has left it, the group goes on as before.
#[must_use = "call `finish`, which shows the writes to the other ranks"]
pub struct Edit {
    /// Dropped before the block, since the others may read the rows once they hear of its end.
    open: Option<OpenEdit>,
    block: Block,
    table: Table,
    queue: Queue,
    fit: Fit,
}

/// The edits of one table, which may be nested.
#[derive(Default)]
pub(super) struct Edits {
    open: AtomicU64,
    /// How often the outermost has ended.
    ended: AtomicU64,
}

impl Edits {
    /// The number of the outermost edit, if one is open.
    pub fn current(&self) -> Option<u64> {
        (self.open.load(Relaxed) > 0).then(|| self.ended.load(Relaxed))
    }
}

/// Counts among a table's [`Edits`] until it is dropped.
struct OpenEdit {
    core: Arc<Core>,
    queue: Queue,
    _pause: Option<Pause>,
}

impl OpenEdit {
    fn new(table: &Table, store: &Store, queue: Queue) -> Result<Self> {
        let pause = store
            .write_back
            .as_ref()
            .map(WriteBack::pause)
            .transpose()?;
        table.core.edits.open.fetch_add(1, Relaxed);
        Ok(Self {
            core: table.core.clone(),
            queue,
            _pause: pause,
        })
    }
}

impl Drop for OpenEdit {
    /// The cache has been empty since the edit began, so it can start again with what was written.
    fn drop(&mut self) {
        _ = self.queue.drain();
        let edits = &self.core.edits;
        if edits.open.fetch_sub(1, Relaxed) == 1 {
            edits.ended.fetch_add(1, Relaxed);
        }
    }
}

#[derive(Serialize)]
enum EditCall<'a> {
    Start(&'a TableName),
    Finish(&'a TableName),
}

impl std::fmt::Display for EditCall<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Start(table) => write!(f, "start an edit of {table}"),
            Self::Finish(table) => write!(f, "finish an edit of {table}"),
        }
    }
}

impl Operation for EditCall<'_> {}

impl Table {
    /// Starts an [`Edit`], after every rank's earlier gathers. Collective.
    pub fn edit(&self) -> Result<Edit> {
        self.edit_with(&Options::default())
    }

    /// As [`Table::edit`], for writes in the stream of `options`.
    pub fn edit_with(&self, options: &Options) -> Result<Edit> {
        let queue = self.group.queue_for(options);
        let open =
            |call: &Collective, ()| rewrite(call, self, |store| OpenEdit::new(self, store, queue));
        let await_replays = |_: &Collective| match self.is_replayed() {
            true => queue.drain(),
            false => Ok(()),
        };
        let open = self
            .group
            .collective(&EditCall::Start(self.name()), await_replays, open)?;
        Ok(Edit {
            open: Some(open),
            block: Block::new(&self.group, "edit"),
            table: self.clone(),
            queue,
            fit: Fit::Truncated,
        })
    }
}

impl Edit {
    /// For the Python package: has later writes refuse a cast that would change an integer, or cut
    /// a fraction off.
    #[doc(hidden)]
    pub fn require_exact(&mut self) {
        self.fit = Fit::Exact;
    }

    /// Writes `values`, with a cast, to this rank's shard from its row `first` on. A value beyond
    /// the range of the table's dtype is an error, and so is a NaN for a table that is not of
    /// floats.
    pub fn write_local<'a>(&self, first: usize, values: impl Into<Array<'a>>) -> Result<()> {
        self.write(|writer| writer.write_local(first, values.into()))
    }

    /// Takes the rows with the ids from `first` on, and writes those that this rank owns.
    pub fn write_rows<'a>(&self, first: u64, values: impl Into<Array<'a>>) -> Result<()> {
        self.write(|writer| writer.write_rows(first, values.into()))
    }

    fn write(&self, work: impl FnOnce(ShardWriter) -> Result<()>) -> Result<()> {
        let store = self.table.core.hold(Access::Write)?;
        work(ShardWriter {
            store: &store,
            queue: self.queue,
            fit: self.fit,
        })
    }

    /// Waits for this rank's writes, and then for every rank. Collective.
    pub fn finish(mut self) -> Result<()> {
        let table = &self.table;
        let end = |call: &Collective, ()| {
            self.block.close();
            rewrite(call, table, |_| {
                self.open = None;
                Ok(())
            })
        };
        let operation = EditCall::Finish(table.name());
        let outcome = table
            .group
            .collective(&operation, |_| self.queue.drain(), end);
        if let Err(error) = &outcome {
            self.leave(Some(error));
        }
        outcome
    }

    /// For the Python package: as [`Join::leave`](crate::Join::leave).
    #[doc(hidden)]
    pub fn leave(mut self, cause: Option<&Error>) {
        self.open = None;
        self.block.leave(cause);
    }
}
