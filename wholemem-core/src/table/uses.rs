//! Orders a rank's reads and writes of one table across its streams. Reads never wait for reads.

use crate::Result;
use crate::backend::Queue;
use parking_lot::Mutex;
use wholemem_comm::cuda::{Event, Stream};

#[derive(Default)]
pub(crate) struct Uses(Mutex<State>);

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
    queue.stream().map_or_else(|| event.wait(&queue.deadline()), |stream| stream.wait(event))
}

impl State {
    fn record_read(&mut self, stream: Stream) -> Result<()> {
        if let Some((_, event)) = self.reads.iter().find(|read| read.0 == stream) {
            return stream.record(event);
        }
        self.reads.retain(|(_, event)| !event.is_done().unwrap_or(false));
        let event = Event::new(stream.gpu())?;
        stream.record(&event).map(|()| self.reads.push((stream, event)))
    }
}

impl Uses {
    pub fn before_read(&self, queue: &Queue) -> Result<()> {
        let mut state = self.0.lock();
        match &state.write {
            Some(_) if captured(queue)? => {}
            Some(event) if event.is_done()? => state.write = None,
            Some(event) => follow(queue, event)?,
            None => {}
        }
        Ok(())
    }

    pub fn after_read(&self, queue: &Queue) -> Result<()> {
        match queue.stream() {
            Some(stream) if stream.is_legacy() => self.0.lock().default_read = Some(stream),
            Some(stream) if !captured(queue)? => self.0.lock().record_read(stream)?,
            _ => {}
        }
        Ok(())
    }

    /// Makes `queue` follow every use so far.
    pub fn before_write(&self, queue: &Queue) -> Result<()> {
        let mut state = self.0.lock();
        if let Some(stream) = state.default_read.take_if(|stream| Some(*stream) != queue.stream()) {
            state.record_read(stream)?;
        }
        state.reads.iter().map(|read| &read.1).chain(&state.write).try_for_each(|event| follow(queue, event))
    }

    pub fn after_write(&self, queue: &Queue) -> Result<()> {
        let write = queue
            .stream()
            .map(|stream| Event::new(stream.gpu()).and_then(|event| stream.record(&event).map(|()| event)));
        *self.0.lock() = State { write: write.transpose()?, ..State::default() };
        Ok(())
    }
}
