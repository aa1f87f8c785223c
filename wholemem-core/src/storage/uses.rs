//! Orders a rank's reads and writes of one table across its streams. Reads never wait for reads.

use crate::Result;
use crate::backend::Queue;
use parking_lot::{Mutex, MutexGuard};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use wholemem_comm::Process;
use wholemem_comm::cuda::{Event, Stream};

pub(crate) struct Uses {
    state: Mutex<State>,
    /// Each prefetch that runs on a thread holds a clone.
    prefetches: Arc<()>,
    /// Each view holds a clone.
    views: Arc<()>,
    /// Whether a view has been made since [`Uses::may_miss_writes`] last found none.
    viewed: AtomicBool,
    /// Whether a CUDA graph has captured a write.
    captured: AtomicBool,
    pub process: Process,
}

/// The end of the last write, which the tables of one call share.
#[derive(Clone)]
pub(crate) struct LastWrite {
    stream: Stream,
    end: Arc<Event>,
    /// Whether it publishes the faults of earlier reads.
    deferred: bool,
}

impl LastWrite {
    /// The work so far in `queue`. There is none to wait for on the CPU, or in a graph.
    pub fn in_queue(queue: &Queue, deferred: bool) -> Result<Option<Self>> {
        match queue.stream() {
            Some(stream) if !stream.is_capturing()? => Ok(Some(Self {
                stream,
                end: Arc::new(record(stream)?),
                deferred,
            })),
            _ => Ok(None),
        }
    }

    /// Whether `queue` follows it anyway. Only the default stream is sure to be the same stream.
    fn precedes(&self, queue: &Queue) -> bool {
        self.stream.is_legacy() && queue.stream() == Some(self.stream)
    }
}

/// The end of the last read in one stream.
struct LastRead {
    stream: Stream,
    end: Event,
}

#[derive(Default)]
struct State {
    reads: Vec<LastRead>,
    /// The default stream, if it has read since the last write. It cannot be destroyed, so its
    /// event is recorded only when needed, which keeps small gathers short.
    default_read: Option<Stream>,
    write: Option<LastWrite>,
}

fn follow(queue: &Queue, event: &Event) -> Result<()> {
    match queue.stream() {
        Some(stream) => stream.wait(event),
        None => event.wait(&queue.deadline()),
    }
}

fn record(stream: Stream) -> Result<Event> {
    let event = Event::new(stream.gpu())?;
    stream.record(&event)?;
    Ok(event)
}

impl State {
    fn record_read(&mut self, stream: Stream) -> Result<()> {
        if let Some(read) = self.reads.iter().find(|read| read.stream == stream) {
            return stream.record(&read.end);
        }
        self.reads
            .retain(|read| !read.end.is_done().unwrap_or(false));
        let end = record(stream)?;
        self.reads.push(LastRead { stream, end });
        Ok(())
    }
}

impl Uses {
    pub(super) fn new() -> Self {
        Self {
            state: Mutex::default(),
            prefetches: Arc::default(),
            views: Arc::default(),
            viewed: false.into(),
            captured: false.into(),
            process: Process::current(),
        }
    }

    /// Nothing in a forked process, which has no streams, and whose parent may have held the lock.
    fn state(&self) -> Option<MutexGuard<'_, State>> {
        (!self.process.forked()).then(|| self.state.lock())
    }

    /// Counts as a use until it is dropped.
    pub fn begin_prefetch(&self) -> Arc<()> {
        self.prefetches.clone()
    }

    /// Counts as a view until it is dropped.
    pub fn begin_view(&self) -> Arc<()> {
        let view = self.views.clone();
        self.viewed.store(true, Relaxed);
        view
    }

    pub fn has_views(&self) -> bool {
        Arc::strong_count(&self.views) > 1
    }

    /// Whether a graph's replays may write the table, which nothing here sees.
    pub fn is_captured(&self) -> bool {
        self.captured.load(Relaxed)
    }

    /// Whether the caller's stream may hold writes that are not known here: a view's or a graph's.
    pub fn may_miss_writes(&self) -> bool {
        self.viewed.swap(self.has_views(), Relaxed) || self.is_captured()
    }

    /// Whether a write that publishes the table's faults has yet to run.
    pub fn awaits_publishing(&self) -> bool {
        let is_pending = |write: &LastWrite| write.deferred && !write.end.is_done().unwrap_or(true);
        let state = self.state();
        state.is_some_and(|state| state.write.as_ref().is_some_and(is_pending))
    }

    /// Waits on the host for every use so far.
    pub fn wait(&self, queue: &Queue) -> Result<()> {
        let landed = || Ok(self.process.forked() || Arc::strong_count(&self.prefetches) == 1);
        let waited = queue.deadline().until(landed);
        waited.map_err(|error| error.prefixed("waiting for a prefetch"))?;
        self.follow_all(&queue.host())
    }

    pub fn before_read(&self, queue: &Queue) -> Result<()> {
        let Some(mut state) = self.state() else {
            return Ok(());
        };
        match &state.write {
            Some(write) if write.precedes(queue) => {}
            // Work that is captured in a graph runs later, in an order that its owner sees to.
            Some(_) if queue.is_capturing()? => {}
            Some(write) if write.end.is_done()? => state.write = None,
            Some(write) => follow(queue, &write.end)?,
            None => {}
        }
        Ok(())
    }

    /// `memory` owns what was read. A graph that has captured the read keeps it for its replays.
    pub fn after_read<T>(&self, queue: &Queue, memory: &Arc<T>) -> Result<()>
    where
        T: Send + Sync + 'static,
    {
        match queue.stream() {
            Some(stream) if stream.is_legacy() => self.state.lock().default_read = Some(stream),
            Some(stream) if stream.is_capturing()? => stream.keep_with_graph(memory.clone())?,
            Some(stream) => self.state.lock().record_read(stream)?,
            None => {}
        }
        Ok(())
    }

    /// Makes `queue` follow every use that has been queued so far.
    pub fn follow_all(&self, queue: &Queue) -> Result<()> {
        let Some(mut state) = self.state() else {
            return Ok(());
        };
        if queue.is_capturing()? {
            return Ok(());
        }
        let is_other = |stream: &mut Stream| Some(*stream) != queue.stream();
        if let Some(stream) = state.default_read.take_if(is_other) {
            state.record_read(stream)?;
        }
        for read in &state.reads {
            follow(queue, &read.end)?;
        }
        match &state.write {
            Some(write) if !write.precedes(queue) => follow(queue, &write.end),
            _ => Ok(()),
        }
    }

    /// `end` is that of `queue`. `memory` is as for [`Uses::after_read`].
    pub fn after_write<T>(
        &self,
        queue: &Queue,
        end: &Option<LastWrite>,
        memory: &Arc<T>,
    ) -> Result<()>
    where
        T: Send + Sync + 'static,
    {
        if end.is_none() && queue.is_gpu() {
            self.captured.store(true, Relaxed);
            return queue.keep_with_graph(memory);
        }
        *self.state.lock() = State {
            write: end.clone(),
            ..State::default()
        };
        Ok(())
    }
}
