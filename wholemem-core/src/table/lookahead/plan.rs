//! Planning a window, and agreeing on whether it fits the budget.

use super::memory::Memory;
use crate::Result;
use crate::backend::{Array, Mark};
use crate::base::check_batch;
use crate::group::{Collective, Operation, Options, Request};
use crate::memory::{Allocation, Carver};
use crate::storage::{Batch, LocalRead, PlanSpace, Store, WindowPlan};
use crate::table::serve::TableRequest;
use crate::table::{Table, TableName, fetch};
use serde::Serialize;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use wholemem_comm::ensure;

/// Keeps a labelled key within 64 bits.
const MAX_BATCHES: usize = 1024;

/// A window's plan, and how far it has been carried out.
pub(super) struct Planned {
    pub plan: WindowPlan,
    /// It holds the plan's arrays.
    pub memory: Allocation,
    /// That of the rows when the plan was made.
    version: u64,
    /// The end of the planning.
    pub ready: Arc<Mark>,
    /// The stages that have been launched.
    pub launched: usize,
    /// Whether the last of them has yet to give its mark.
    pub is_under_way: bool,
    /// The end of the others.
    pub landed: Arc<Mark>,
    /// The end of the last batch's read.
    pub last_read: Arc<Mark>,
    /// The index of the buffer in which its rows land.
    pub buffer: usize,
}

impl Planned {
    /// Whether no rank has written the table since. All that need each other agree on that.
    pub fn is_current(&self, table: &Table) -> bool {
        let may_change_unseen = table.is_replayed() || table.core.edits.current().is_some();
        table.core.version.load(Relaxed) == self.version && !may_change_unseen
    }
}

#[derive(Serialize)]
struct PlanWindow<'a> {
    table: &'a TableName,
    batches: usize,
}

impl std::fmt::Display for PlanWindow<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { table, batches } = self;
        write!(f, "plan a window of {batches} batches from {table}")
    }
}

impl Operation for PlanWindow<'_> {
    fn request(&self) -> Option<Request> {
        Request::new(self.table.number, &TableRequest::PlanWindow(self.batches))
    }

    fn agrees_in_body(&self) -> bool {
        true
    }
}

/// Plans a window of one batch at least. It involves no other rank.
pub(super) fn plan(
    table: &Table,
    store: &Arc<Store>,
    ids: &[Array],
    memory: &mut Memory,
    options: &Options,
) -> Result<Planned> {
    let queue = table.group.queue_for(options);
    fetch::ensure_not_captured(&queue)?;
    ensure!(
        ids.len() <= MAX_BATCHES,
        InvalidInput,
        "a window of {} batches exceeds the limit of {MAX_BATCHES}",
        ids.len()
    );
    let total = ids.iter().map(Array::len).sum();
    check_batch(total).map_err(|error| error.prefixed("counting a whole window as one call"))?;
    let mut batches = Vec::new();
    for &ids in ids {
        ids.check_integers("ids", &queue)?;
        batches.push(Batch::new(store, &queue, queue, ids, options.padding)?);
    }
    let cache = table.usable_cache(store);
    if !table.needs_peers() {
        LocalRead { store, cache }.fill_cache(&queue)?;
    }
    let layout = |carver: &mut Carver| PlanSpace::carve(carver, &batches);
    let arrays = memory.for_plan(Carver::measure(layout))?;
    let space = Carver::cut(arrays.bytes(), layout);
    Ok(Planned {
        plan: WindowPlan::new(store, cache, &queue, &batches, space)?,
        memory: arrays,
        version: table.core.version.load(Relaxed),
        ready: Arc::new(queue.mark()?),
        launched: 0,
        is_under_way: false,
        landed: Arc::default(),
        last_read: Arc::default(),
        buffer: 0,
    })
}

/// As [`plan`], but nothing if the window exceeds the budget: here or, if the table needs peers,
/// on any rank.
pub(super) fn plan_within_budget(
    table: &Table,
    ids: &[Array],
    memory: &mut Memory,
    options: &Options,
) -> Result<Option<Planned>> {
    let mut decide = |store: &Arc<Store>, call: Option<&Collective>| {
        let planned = plan(table, store, ids, memory, options)?;
        let mut exceeds = memory.needed_for(&planned.plan) > memory.budget;
        if let Some(call) = call {
            exceeds = call.maximum(exceeds.into())? > 0;
        }
        if exceeds {
            memory.retire(planned);
            return Ok(None);
        }
        let hits = &store.counters.hits_ahead;
        hits.fetch_add(planned.plan.cache_hits, Relaxed);
        Ok(Some(planned))
    };
    if table.needs_peers() {
        return in_call(table, ids.len(), options, |call, store| {
            decide(store, Some(call))
        });
    }
    let outcome = decide(&*table.hold_for_reading()?, None);
    outcome.map_err(|error| error.prefixed(format_args!("plan a window from {}", table.name())))
}

/// Takes part in the other ranks' planning of a window of `batches`.
pub(in crate::table) fn plan_nothing(table: &Table, batches: usize) -> Result<()> {
    in_call(table, batches, &Options::default(), |call, _| {
        call.maximum(0)?;
        Ok(())
    })
}

fn in_call<T>(
    table: &Table,
    batches: usize,
    options: &Options,
    body: impl FnOnce(&Collective, &Arc<Store>) -> Result<T>,
) -> Result<T> {
    let operation = PlanWindow {
        table: table.name(),
        batches,
    };
    let queue = table.group.queue_for(options);
    let prepare = |call: &Collective| {
        fetch::prepare(
            call,
            std::slice::from_ref(table),
            &queue,
            &Options::default(),
        )
    };
    table
        .group
        .collective(&operation, prepare, |call, stores| body(call, &stores[0]))
}
