//! Tables. `gather` and `scatter` hold the operations; `store` holds the memory.

use crate::storage::{batch, cache, layout, store};

mod builder;
mod edit;
mod gather;
mod prefetch;
mod ranges;
mod scatter;
mod stats;
mod view;

pub(crate) use batch::Batch;
pub use builder::TableBuilder;
pub use cache::Cache;
pub use edit::Edit;
pub(crate) use edit::RowSource;
pub(crate) use layout::named;
pub use layout::{Layout, Location};
pub use prefetch::Prefetch;
pub(crate) use scatter::{Write, WriteRequest};
pub(crate) use stats::Counters;
pub use stats::Stats;
pub(crate) use store::Store;
pub use view::{DeviceView, View};

use crate::base::partition::Shards;
use crate::group::{Request, Turn};
use crate::memory::await_releases;
use crate::{DType, ErrorKind, Group, Partition, Result};
use edit::Edits;
use parking_lot::{ArcRwLockReadGuard, ArcRwLockWriteGuard, RawRwLock, RwLock};
use std::ops::{Deref, Range};
use std::sync::Arc;
use std::time::Duration;
use wholemem_comm::{FORK_ADVICE, Grouping, ensure, error};

/// One rank's handle on a table. Clones share it, and dropping the last never waits for a peer.
#[derive(Clone)]
pub struct Table {
    pub(crate) core: Arc<Core>,
    pub(crate) group: Group,
}

/// What a table is, whichever group its calls run on.
pub(crate) struct Core {
    /// The number of the call that made it, which all ranks share.
    pub id: u64,
    /// How calls and errors refer to it.
    pub name: String,
    pub shape: Vec<u64>,
    pub dim: usize,
    pub dtype: DType,
    /// The type in which gathered rows travel.
    pub wire: DType,
    pub dedup: bool,
    pub layout: Layout,
    pub location: Location,
    pub partition: Partition,
    pub shards: Shards,
    /// The islands of its exchange.
    pub islands: Grouping,
    pub counters: Counters,
    pub cached: bool,
    edits: Edits,
    home: Group,
    store: Arc<RwLock<Slot>>,
}

/// Empty once the table is closed.
type Slot = Option<Arc<Store>>;

/// A table's store, which other threads may meanwhile only read, or not touch at all.
pub(crate) struct Held {
    store: Arc<Store>,
    guard: Guard,
}

enum Guard {
    Read(ArcRwLockReadGuard<RawRwLock, Slot>),
    Write(ArcRwLockWriteGuard<RawRwLock, Slot>),
}

impl Deref for Held {
    type Target = Arc<Store>;

    fn deref(&self) -> &Arc<Store> {
        &self.store
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Access {
    Read,
    Write,
}

impl Core {
    pub fn rows(&self) -> u64 {
        self.shards.rows()
    }

    pub fn row_bytes(&self) -> usize {
        self.dim * self.dtype.size()
    }

    fn try_hold(&self, access: Access, patience: Duration) -> Result<Option<Held>> {
        let guard = match access {
            Access::Read => self.store.try_read_arc_for(patience).map(Guard::Read),
            Access::Write => self.store.try_write_arc_for(patience).map(Guard::Write),
        };
        let Some(guard) = guard else { return Ok(None) };
        let slot = match &guard {
            Guard::Read(slot) => Slot::clone(slot),
            Guard::Write(slot) => Slot::clone(slot),
        };
        Ok(Some(Held {
            store: slot.ok_or_else(|| error!(InvalidInput, "the table is closed"))?,
            guard,
        }))
    }

    pub fn hold(&self, access: Access) -> Result<Held> {
        let comm = &self.home.0.comm;
        if comm.forked() {
            // Whichever thread of the parent holds the lock, the child has none to release it.
            return self.try_hold(access, Duration::ZERO)?.ok_or_else(|| {
                error!(
                    Unsupported,
                    "this process was forked during a write to the table: {FORK_ADVICE}"
                )
            });
        }
        let held = comm
            .deadline()
            .wait(|| self.try_hold(access, Duration::from_millis(20)));
        held.map_err(|error| match error.kind() {
            ErrorKind::Timeout => error.prefixed("waiting for another thread's call on the table"),
            _ => error,
        })
    }

    fn is_closed(&self) -> bool {
        self.store.try_read().is_some_and(|slot| slot.is_none())
    }

    pub fn synchronize(&self) -> Result<()> {
        let store = match self.hold(Access::Read) {
            Err(_) if self.is_closed() => return Ok(()),
            held => held?,
        };
        store.uses.wait(&self.home.queue())?;
        store.take_fault()
    }
}

impl Table {
    /// `[rows]` or `[rows, columns]`.
    pub fn shape(&self) -> &[u64] {
        &self.core.shape
    }

    /// The number of rows.
    pub fn rows(&self) -> u64 {
        self.core.rows()
    }

    /// The elements in a row: 1 for a 1-D table.
    pub fn dim(&self) -> usize {
        self.core.dim
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.core.dtype
    }

    /// The layout, which is never [`Layout::Auto`].
    pub fn layout(&self) -> Layout {
        self.core.layout
    }

    /// Where the shards lie.
    pub fn location(&self) -> Location {
        self.core.location
    }

    /// Which rank owns which row.
    pub fn partition(&self) -> &Partition {
        &self.core.partition
    }

    /// The group that this handle's collective calls run on.
    pub fn group(&self) -> &Group {
        &self.group
    }

    /// The ids of this rank's rows, in the order of its shard.
    pub fn local_ids(&self) -> impl Iterator<Item = Range<u64>> {
        self.core.shards.ranges(self.group.rank())
    }

    /// The number of this rank's rows.
    pub fn local_rows(&self) -> usize {
        self.core.shards.count(self.group.rank())
    }

    /// The same table, with its collective calls on a [`Group::duplicate`], for another thread.
    /// Such a handle reads past the cache, and cannot write a cached table.
    pub fn on(&self, group: &Group) -> Result<Self> {
        ensure!(
            Arc::ptr_eq(&group.0.family, &self.group.0.family),
            InvalidInput,
            "the group is no duplicate of the table's"
        );
        group.0.tables.add(self.core.id, &self.core);
        Ok(Self {
            core: self.core.clone(),
            group: group.clone(),
        })
    }

    /// Waits for this rank's prefetches and queued work on the table, and reports a bad id that a
    /// one-sided call met.
    pub fn synchronize(&self) -> Result<()> {
        self.core.synchronize()
    }

    /// Frees the table's memory, or leaves that to its last [`View`]. Later calls fail. Collective.
    pub fn close(&self) -> Result<()> {
        if self.core.is_closed() {
            return Ok(());
        }
        let (what, mut turn) = (
            format!("close {}", self.core.name),
            self.group.turn(&Request::Other)?,
        );
        let Held { store, mut guard } = self.hold_in(&mut turn, &what, Access::Write)?;
        turn.call(what, |call, _| {
            call.settle(store.uses.before_write(&self.group.queue().host()))?;
            if let Guard::Write(slot) = &mut guard {
                **slot = None;
            }
            drop(store);
            call.settle(await_releases(call.deadline()))
        })
    }

    fn at_home(&self) -> bool {
        Arc::ptr_eq(&self.group.0, &self.core.home.0)
    }

    /// Holds the store for a collective call. Two groups could each get it on some ranks and wait for
    /// ever, so all but the table's own let go unless every rank has it.
    pub(crate) fn hold_in(&self, turn: &mut Turn, what: &str, access: Access) -> Result<Held> {
        if self.at_home() || self.group.size() == 1 {
            return turn.check(what, self.core.hold(access));
        }
        let patience = Duration::from_millis(1 + self.group.rank() as u64 % 3);
        let (start, limit) = (
            std::time::Instant::now(),
            self.group.0.comm.deadline().limit(),
        );
        loop {
            let held = self.core.try_hold(access, patience).and_then(|held| {
                ensure!(
                    held.is_some() || start.elapsed() < limit,
                    Timeout,
                    "another thread keeps the table"
                );
                Ok(held)
            });
            let held = turn.check(what, held)?;
            if let (0, Some(held)) = (turn.max(what, held.is_none().into())?, held) {
                return Ok(held);
            }
        }
    }
}

impl std::fmt::Debug for Table {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(
            f,
            "{}, {:?} in {:?} memory",
            self.core.name, self.core.layout, self.core.location
        )
    }
}
