//! Gathers and pools that run while the caller does other work.

use super::Table;
use super::fetch::{Together, ensure_not_captured, gather_call};
use super::gather::{Alone, Batches, Reader, read};
use super::hold::Held;
use crate::Result;
use crate::backend::{Array, ArrayMut, Mark, Output, Queue};
use crate::base::{Background, Element};
use crate::exchange::{Fetch, Waiting};
use crate::group::{Collective, Group, Options};
use crate::memory::zeroed;
use crate::storage::AccessPath;
use std::sync::Arc;
use wholemem_comm::cuda::RelaxedCapture;

/// A gather or pool that is under way. It gives the rows as of the call that started it.
/// Dropping it waits for it.
#[must_use = "call `wait` for the rows"]
pub struct Prefetch<O> {
    /// Dropped first, since the work uses the arrays.
    pending: Pending,
    out: Box<O>,
    _inputs: Box<dyn Send>,
}

/// Work that is under way. Dropping it waits for it.
pub(super) struct Pending {
    progress: Progress,
    group: Group,
}

#[derive(Default)]
pub(super) enum Progress {
    #[default]
    Done,
    Queued(Mark),
    OnThread(Background<Mark>),
}

impl Pending {
    pub fn new(group: &Group, progress: Progress) -> Self {
        Self {
            progress,
            group: group.clone(),
        }
    }

    pub fn done(group: &Group) -> Self {
        Self::new(group, Progress::Done)
    }

    /// Waits for its thread, if it has one, and gives the end of its queued work. It is then done.
    pub fn take_mark(&mut self) -> Result<Mark> {
        match std::mem::take(&mut self.progress) {
            Progress::Done => Ok(Mark::default()),
            Progress::Queued(mark) => Ok(mark),
            Progress::OnThread(thread) => thread.join(),
        }
    }

    /// Makes `queue` follow the work.
    fn complete(&mut self, queue: &Queue) -> Result<()> {
        queue.follow(&self.take_mark()?)
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        _ = self.complete(&self.group.queue().host());
    }
}

impl<O> Prefetch<O> {
    pub(super) fn new(
        group: &Group,
        progress: Progress,
        out: Box<O>,
        inputs: Box<dyn Send>,
    ) -> Self {
        Self {
            pending: Pending::new(group, progress),
            out,
            _inputs: inputs,
        }
    }

    /// The rows. Work that is queued in the default stream from now on sees them.
    pub fn wait(self) -> Result<O> {
        self.wait_with(&Options::default())
    }

    /// As [`Prefetch::wait`], for the stream of `options`.
    pub fn wait_with(mut self, options: &Options) -> Result<O> {
        let queue = self.pending.group.queue_for(options);
        self.pending.complete(&queue)?;
        Ok(*self.out)
    }
}

impl Table {
    /// Starts a [`Table::gather`], and returns once its transfers are under way.
    pub fn prefetch<T: Element>(&self, ids: &[i64]) -> Result<Prefetch<Vec<T>>> {
        let allocate = || zeroed(ids.len().saturating_mul(self.dim()));
        start(self, ids.to_vec(), allocate, false, &Options::default())
    }

    /// As [`Table::prefetch`], with arrays of the caller's, such as vectors or
    /// [`DeviceBuffer`](crate::DeviceBuffer)s. On a GPU it runs in a stream of its own, after the
    /// work so far in that of `options`; a host output there is complete on return.
    pub fn prefetch_with<I, O>(&self, ids: I, out: O, options: &Options) -> Result<Prefetch<O>>
    where
        I: Send + 'static,
        O: 'static,
        for<'a> &'a I: Into<Array<'a>>,
        for<'a> &'a mut O: Into<ArrayMut<'a>>,
    {
        let mut out = out;
        let on_gpu = (&mut out).into().0.gpu.is_some();
        start(self, ids, || Ok(out), on_gpu, options)
    }
}

/// `make_out` runs inside the call, so that its failure reaches every rank.
fn start<I, O>(
    table: &Table,
    ids: I,
    make_out: impl FnOnce() -> Result<O>,
    out_on_gpu: bool,
    options: &Options,
) -> Result<Prefetch<O>>
where
    I: Send + 'static,
    for<'a> &'a I: Into<Array<'a>>,
    for<'a> &'a mut O: Into<ArrayMut<'a>>,
{
    let group = &table.group;
    let boxed_ids = Box::new(ids);
    let mut boxed_out = None;
    // The boxes stay where they are until the work has ended, and are leaked if the prefetch is.
    let arrays = || {
        let ids: Array = (&*boxed_ids).into();
        let ArrayMut(out) = (&mut **boxed_out.insert(Box::new(make_out()?))).into();
        Ok(Arrays {
            ids: Array::over(ids.bytes, ids.dtype, ids.gpu),
            out: Output::over(out.bytes, out.dtype, out.gpu),
        })
    };
    let caller = group.queue_for(options);
    let queue = group.prefetch_queue(&caller);
    let progress = if out_on_gpu != caller.is_gpu() || group.comm().forked() {
        read(table, options, |reader| gather_now(reader, arrays()?))?
    } else if table.layout().is_one_sided() {
        queue.follow(&caller.mark()?)?;
        let Arrays { ids, out } = arrays()?;
        start_alone(table, queue, options.padding, move |alone| {
            alone.gather(ids, out)
        })?
    } else {
        let tables = std::slice::from_ref(table);
        gather_call(tables, queue, options, |together| {
            ensure_not_captured(&caller)?;
            queue.follow(&caller.mark()?)?;
            start_together(together, arrays()?)
        })?
    };
    let out = boxed_out.expect("every path has made the output");
    Ok(Prefetch::new(group, progress, out, boxed_ids))
}

struct Arrays {
    ids: Array<'static>,
    out: Output<'static>,
}

fn gather_now(reader: Reader, arrays: Arrays) -> Result<Progress> {
    reader.gather(arrays.ids, arrays.out, Batches::Last)?;
    Ok(Progress::Done)
}

/// Starts a `read` that involves no other rank.
pub(super) fn start_alone(
    table: &Table,
    queue: Queue,
    padding: bool,
    read: impl FnOnce(&Alone) -> Result<()> + Send + 'static,
) -> Result<Progress> {
    let store = table.core.hold_for_reading(&table.group)?;
    let cpu_works = !queue.is_gpu() || store.path == AccessPath::Files;
    let in_use = store.uses.begin_prefetch();
    let table = table.clone();
    let run = move || {
        let _in_use = in_use;
        // On a thread, this may still run when the caller begins to capture a CUDA graph.
        let _relaxed = queue.is_gpu().then(RelaxedCapture::enter).transpose()?;
        let alone = Alone {
            table: &table,
            store,
            queue,
            padding,
        };
        read(&alone)?;
        queue.mark()
    };
    if cpu_works {
        return Background::spawn(queue.deadline(), run).map(Progress::OnThread);
    }
    run().map(Progress::Queued)
}

fn start_together(together: &Together, arrays: Arrays) -> Result<Progress> {
    let Together { call, queue, .. } = *together;
    let outs = [arrays.out];
    let batch = together.check(arrays.ids, &outs)?;
    call.set_continues(false);
    match together.start(&batch, &outs, Waiting::Later)? {
        Some(fetch) => finish_later(together, fetch),
        None => queue.mark().map(Progress::Queued),
    }
}

/// Leaves a `fetch` that has started to a thread, if no rank has further batches.
pub(super) fn finish_later(together: &Together, fetch: Fetch) -> Result<Progress> {
    let Together { call, queue, .. } = *together;
    // Another rank has more batches, in which this one must take part.
    if call.continues() {
        fetch.finish()?;
        return queue.mark().map(Progress::Queued);
    }
    finish_on_thread(call, together.stores.clone(), queue, || fetch.finish())
}

/// Leaves the `rest` of a call that reads `stores` to a thread.
pub(super) fn finish_on_thread(
    call: &Collective,
    stores: Arc<[Held]>,
    queue: Queue,
    rest: impl FnOnce() -> Result<()> + Send + 'static,
) -> Result<Progress> {
    let in_use = stores[0].uses.begin_prefetch();
    let thread = call.finish_on_thread(move || {
        let _stores = stores;
        let _in_use = in_use;
        rest()?;
        queue.mark()
    })?;
    Ok(Progress::OnThread(thread))
}
