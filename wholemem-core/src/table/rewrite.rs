//! Writing a table's memory directly, while no rank uses it.

use super::fetch::fill_cache;
use super::writing::ensure_writable;
use super::{Access, Table};
use crate::Result;
use crate::group::Collective;
use crate::storage::{Store, WriteBack};
use std::sync::atomic::Ordering::Relaxed;

/// Runs `work`, which may write any mapped shard, after every rank's earlier uses of the table and
/// before their later ones. It empties the cache. Collective.
///
/// An agreement is due when `work` starts, so its error reaches every rank.
pub(crate) fn rewrite<T>(
    call: &Collective,
    table: &Table,
    work: impl FnOnce(&Store) -> Result<T>,
) -> Result<T> {
    let queue = table.group.queue();
    let (store, pause) = call.try_all(|| {
        let store = table.hold_in(call, Access::Write)?;
        ensure_writable(table, &store)?;
        store.before_write(&queue.host())?;
        let pause = store
            .write_back
            .as_ref()
            .map(WriteBack::pause)
            .transpose()?;
        Ok((store, pause))
    })?;
    table.core.version.fetch_add(1, Relaxed);
    if let Some(cache) = &store.cache {
        cache.clear(&queue, u64::MAX)?;
    }
    let value = call.try_all(|| {
        queue.drain()?;
        work(&store)
    })?;
    call.try_all(|| queue.drain())?;
    drop(pause);
    if store.spec.cached {
        call.try_all(|| fill_cache(call, table, &store, &queue))?;
    }
    Ok(value)
}
