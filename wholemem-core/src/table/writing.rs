//! What every write does before and after it changes rows.

use super::hold::Held;
use super::{Access, Table};
use crate::Result;
use crate::backend::Queue;
use crate::group::Collective;
use crate::storage::{LastWrite, Store};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use wholemem_comm::ensure;

/// Checks that this handle may write the rows of `store`.
pub(super) fn ensure_writable(table: &Table, store: &Store) -> Result<()> {
    store.own_shard()?;
    ensure!(
        !table.spec().cached || table.at_home(),
        Unsupported,
        "a cached table is written on its own group, not on a duplicate"
    );
    Ok(())
}

/// A table that is held for a write.
pub(crate) struct Writing<'a> {
    table: &'a Table,
    pub store: Held,
}

impl<'a> Writing<'a> {
    /// For a collective write.
    pub fn hold(call: &Collective, table: &'a Table) -> Result<Self> {
        Self::of(table, table.hold_in(call, Access::Write)?)
    }

    pub(super) fn of(table: &'a Table, store: Held) -> Result<Self> {
        ensure_writable(table, &store)?;
        Ok(Self { table, store })
    }

    /// The stores that the write may change: with a write-back cache, all whose rows move together.
    fn for_each_store(&self, mut work: impl FnMut(&Arc<Store>) -> Result<()>) -> Result<()> {
        match &self.store.write_back {
            Some(cache) => cache.members().iter().try_for_each(work),
            None => work(&self.store),
        }
    }

    /// Makes `queue` follow every use of `tables` so far.
    pub fn begin(tables: &[&Self], queue: &Queue) -> Result<()> {
        for each in tables {
            if let Some(cache) = &each.store.write_back
                && !queue.is_capturing()?
            {
                cache.resume(&each.store)?;
            }
            each.for_each_store(|store| store.before_write(queue))?;
        }
        Ok(())
    }

    /// Notes the end of the write to `tables`. Unless it is `deferred`, a table in host memory has
    /// its new rows on return.
    pub fn end(tables: &[&Self], queue: &Queue, deferred: bool) -> Result<()> {
        let end = LastWrite::in_queue(queue, deferred)?;
        let is_captured = queue.is_gpu() && end.is_none();
        let mut host_may_look = false;
        for each in tables {
            let core = &each.table.core;
            core.version.fetch_add(1, Relaxed);
            core.is_replayed.fetch_or(is_captured, Relaxed);
            each.for_each_store(|store| store.uses.after_write(queue, &end, store))?;
            // A host view has no stream to wait in.
            let is_viewed = each.store.uses.has_views() || core.edits.current().is_some();
            host_may_look |= each.store.on_host() && (is_viewed || !deferred);
        }
        if host_may_look && !is_captured {
            queue.drain()?;
        }
        Ok(())
    }
}
