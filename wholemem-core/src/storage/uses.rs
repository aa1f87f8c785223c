//! Orders a rank's reads and writes of one table across its streams. Reads never wait for reads.

use crate::Result;
use crate::backend::Queue;
use parking_lot::{Mutex, MutexGuard};
use std::sync::{Arc, Weak};
use wholemem_comm::Process;
use wholemem_comm::cuda::{Event, Stream};

pub(crate) struct Uses {
    state: Mutex<State>,
    /// Each prefetch that runs on a thread holds a clone.
    prefetches: Arc<()>,
    pub process: Process,
}

#[derive(Default)]
struct State {
    /// The end of the last read in each stream.
    reads: Vec<(Stream, Event)>,
    /// The default stream, if it has read since the last write. It cannot be destroyed, so its event
    /// is recorded only when needed, which keeps small gathers short.
    default_read: Option<Stream>,
    write: Option<Event>,
}

/// Work that is captured in a graph runs later, in an order that the graph's owner sees to.
fn captured(queue: &Queue) -> Result<bool> {
    queue.stream().map_or(Ok(false), Stream::is_capturing)
}

fn follow(queue: &Queue, event: &Event) -> Result<()> {
    queue.stream().map_or_else(
        || event.wait(&queue.deadline()),
        |stream| stream.wait(event),
    )
}

impl State {
    fn record_read(&mut self, stream: Stream) -> Result<()> {
        if let Some((_, event)) = self.reads.iter().find(|read| read.0 == stream) {
            return stream.record(event);
        }
        self.reads
            .retain(|(_, event)| !event.is_done().unwrap_or(false));
        let event = Event::new(stream.gpu())?;
        stream
            .record(&event)
            .map(|()| self.reads.push((stream, event)))
    }
}

impl Uses {
    pub fn new() -> Self {
        Self {
            state: Mutex::default(),
            prefetches: Arc::default(),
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

    /// Waits on the host for every use so far.
    pub fn wait(&self, queue: &Queue) -> Result<()> {
        let landed = || Ok(self.process.forked() || Arc::strong_count(&self.prefetches) == 1);
        queue
            .deadline()
            .until(landed)
            .map_err(|error| error.prefixed("waiting for a prefetch"))?;
        self.before_write(&queue.host())
    }

    pub fn before_read(&self, queue: &Queue) -> Result<()> {
        let Some(mut state) = self.state() else {
            return Ok(());
        };
        match &state.write {
            Some(_) if captured(queue)? => {}
            Some(event) if event.is_done()? => state.write = None,
            Some(event) => follow(queue, event)?,
            None => {}
        }
        Ok(())
    }

    /// `memory` owns what was read. A graph that has captured the read keeps it for its replays.
    pub fn after_read<T: Send + Sync + 'static>(
        &self,
        queue: &Queue,
        memory: &Weak<T>,
    ) -> Result<()> {
        match queue.stream() {
            Some(stream) if stream.is_legacy() => self.state.lock().default_read = Some(stream),
            Some(stream) if captured(queue)? => stream.keep_with_graph(memory.upgrade())?,
            Some(stream) => self.state.lock().record_read(stream)?,
            None => {}
        }
        Ok(())
    }

    /// Makes `queue` follow every use that has been queued so far.
    pub fn before_write(&self, queue: &Queue) -> Result<()> {
        let Some(mut state) = self.state() else {
            return Ok(());
        };
        if let Some(stream) = state
            .default_read
            .take_if(|stream| Some(*stream) != queue.stream())
        {
            state.record_read(stream)?;
        }
        state
            .reads
            .iter()
            .map(|read| &read.1)
            .chain(&state.write)
            .try_for_each(|event| follow(queue, event))
    }

    pub fn after_write(&self, queue: &Queue) -> Result<()> {
        let write = queue.stream().map(|stream| {
            Event::new(stream.gpu()).and_then(|event| stream.record(&event).map(|()| event))
        });
        *self.state.lock() = State {
            write: write.transpose()?,
            ..State::default()
        };
        Ok(())
    }
}
