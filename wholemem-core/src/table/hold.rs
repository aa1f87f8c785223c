//! Keeps a rank's threads from reading a table while one of them writes it.

use super::{Core, Table};
use crate::group::{Collective, Group};
use crate::storage::Store;
use crate::{ErrorKind, Result};
use parking_lot::{ArcRwLockReadGuard, ArcRwLockWriteGuard, RawRwLock, RwLock};
use std::ops::Deref;
use std::sync::Arc;
use std::time::{Duration, Instant};
use wholemem_comm::{FORK_ADVICE, ensure, error};

/// Empty once the table is closed.
type OpenStore = Option<Arc<Store>>;

pub(super) struct StoreLock(Arc<RwLock<OpenStore>>);

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Access {
    Read,
    Write,
}

/// A table's store, which other threads may meanwhile only read, or not touch at all.
pub(crate) struct Held {
    store: Arc<Store>,
    guard: Guard,
}

enum Guard {
    Read(ArcRwLockReadGuard<RawRwLock, OpenStore>),
    Write(ArcRwLockWriteGuard<RawRwLock, OpenStore>),
}

impl Deref for Held {
    type Target = Arc<Store>;

    fn deref(&self) -> &Arc<Store> {
        &self.store
    }
}

impl Held {
    /// Lets go of a store that is held for writing, for good.
    pub(super) fn close(mut self) {
        if let Guard::Write(store) = &mut self.guard {
            **store = None;
        }
    }
}

impl StoreLock {
    pub fn new(store: Arc<Store>) -> Self {
        Self(Arc::new(RwLock::new(Some(store))))
    }

    pub fn is_closed(&self) -> bool {
        self.0.try_read().is_some_and(|store| store.is_none())
    }

    fn try_hold(&self, access: Access, patience: Duration) -> Result<Option<Held>> {
        let guard = match access {
            Access::Read => self.0.try_read_arc_for(patience).map(Guard::Read),
            Access::Write => self.0.try_write_arc_for(patience).map(Guard::Write),
        };
        let Some(guard) = guard else { return Ok(None) };
        let store = match &guard {
            Guard::Read(store) => OpenStore::clone(store),
            Guard::Write(store) => OpenStore::clone(store),
        };
        let store = store.ok_or_else(|| error!(InvalidInput, "the table is closed"))?;
        Ok(Some(Held { store, guard }))
    }
}

impl Core {
    pub fn hold(&self, access: Access) -> Result<Held> {
        let comm = self.home.comm();
        if comm.forked() {
            // Whichever thread of the parent holds the lock, the child has none to release it.
            return self.store.try_hold(access, Duration::ZERO)?.ok_or_else(|| {
                error!(
                    Unsupported,
                    "this process was forked during a write to the table: {FORK_ADVICE}"
                )
            });
        }
        let attempt = || self.store.try_hold(access, Duration::from_millis(20));
        comm.deadline()
            .wait(attempt)
            .map_err(|error| match error.kind() {
                ErrorKind::Timeout => {
                    error.prefixed("waiting for another thread's call on the table")
                }
                _ => error,
            })
    }

    /// Holds the store for a read that involves no other rank.
    pub fn hold_for_reading(&self, group: &Group) -> Result<Held> {
        let store = self.hold_with_faults(group)?;
        store.take_fault()?;
        Ok(store)
    }

    /// As [`Core::hold_for_reading`], but an earlier read's bad id is not raised.
    pub fn hold_with_faults(&self, group: &Group) -> Result<Held> {
        let store = self.hold(Access::Read)?;
        let comm = group.comm();
        comm.check()?;
        if comm.forked() {
            if let Some(gpu) = comm.gpu() {
                // This fails with the reason why a forked process cannot use CUDA.
                gpu.enter()?;
            }
            store.check_fork()?;
        }
        Ok(store)
    }

    pub fn wait_for_uses(&self) -> Result<()> {
        let store = match self.hold(Access::Read) {
            Err(_) if self.store.is_closed() => return Ok(()),
            held => held?,
        };
        store.uses.wait(&self.home.queue())?;
        store.take_fault()
    }
}

impl Table {
    /// Holds the store for a read that involves no other rank.
    pub(crate) fn hold_for_reading(&self) -> Result<Held> {
        self.core.hold_for_reading(&self.group)
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.core.store.is_closed()
    }

    /// Holds the store for a collective call, in which an agreement is due before and after.
    ///
    /// Two groups could each get it on some ranks, and wait for ever. So all but the table's own
    /// let go unless every rank has it.
    pub(crate) fn hold_in(&self, call: &Collective, access: Access) -> Result<Held> {
        if self.at_home() || self.group.size() == 1 {
            return self.core.hold(access);
        }
        let patience = Duration::from_millis(1 + self.group.rank() as u64 % 3);
        let start = Instant::now();
        loop {
            let held = self.core.store.try_hold(access, patience)?;
            ensure!(
                held.is_some() || start.elapsed() < call.deadline().limit(),
                Timeout,
                "another thread keeps the table"
            );
            let any_without = call.maximum(held.is_none().into())? > 0;
            call.expect_agreement();
            if let Some(held) = held
                && !any_without
            {
                return Ok(held);
            }
        }
    }
}
