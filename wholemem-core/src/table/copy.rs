//! Copying a table into a new one of the same shape.

use super::fetch::{self, Together};
use super::gather::{Alone, Reader};
use super::ranges::{MAX_BATCH_IDS, gather_in_batches};
use super::{Table, check_rows, rewrite};
use crate::Result;
use crate::backend::{ArrayMut, Fit, Output, WINDOW_BYTES};
use crate::base::{DType, RowFormat};
use crate::group::{Collective, Options};
use crate::storage::{AccessPath, Precision};
use std::ops::Range;

/// Collective.
pub(super) fn copy_table(call: &Collective, source: &Table, target: &Table) -> Result<()> {
    let queue = source.group.queue();
    // Peers may have written their shards through views.
    call.try_all(|| {
        source.synchronize()?;
        queue.drain()
    })?;
    check_fit(call, source, target.spec().format)?;
    rewrite(call, target, |store| {
        copy_shard(call, source, target, store.own_shard()?)
    })
}

/// Fills this rank's `shard` of `target`. An agreement is due.
fn copy_shard(call: &Collective, source: &Table, target: &Table, shard: Output) -> Result<()> {
    let queue = source.group.queue();
    let tables = std::slice::from_ref(source);
    let stores = fetch::prepare(call, tables, &queue, &Options::default())?;
    let store = &stores[0];
    if store.can_copy_ranges(&shard) {
        // A GPU reaches host shards too, since they are pinned.
        let queue = match store.on_host() {
            true => shard.queue(&queue),
            false => queue,
        };
        store.copy_ranges(&queue, target.local_ids(), shard)?;
        return queue.drain();
    }
    let ids = target.local_ids().flatten();
    let batch_ids = (WINDOW_BYTES / target.spec().format.bytes()).clamp(1, MAX_BATCH_IDS);
    if store.path != AccessPath::Exchange {
        drop(stores);
        let alone = Alone::new(source, queue, &Options::default())?;
        return gather_in_batches(Reader::Alone(&alone), ids, batch_ids, shard);
    }
    let together = Together::new(
        call,
        tables,
        stores,
        queue,
        &Options::default(),
        Precision::Exact,
    );
    gather_in_batches(Reader::Together(&together), ids, batch_ids, shard)?;
    let delivered = together.finish()?;
    call.try_all(|| delivered)
}

/// Checks that every value of `table` fits `format`. Collective.
fn check_fit(call: &Collective, table: &Table, format: RowFormat) -> Result<()> {
    let own = table.spec().format;
    if !Fit::Truncated.rows_can_fail(own, format) {
        return Ok(());
    }
    let queue = table.group.queue();
    let check = |rows: Range<usize>, values: Output| {
        table.read_local(rows.start, ArrayMut(values))?;
        let Some(misfit) = Fit::Truncated.first_misfit_in(&queue, values.shared(), format)? else {
            return Ok(());
        };
        let id = table.spec().own_id(rows.start + misfit.index / table.dim());
        Err(misfit.error(format_args!("row {id}")))
    };
    let dtype = if own.is_encoded() {
        DType::F32
    } else {
        own.dtype
    };
    check_rows(call, table, dtype, check)
}
