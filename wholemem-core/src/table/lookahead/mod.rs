//! Reading a table for batches that are known in advance.

mod deliver;
mod memory;
mod plan;
mod stage;
mod window;

pub use deliver::{BatchOutputs, read_array};
pub(super) use plan::plan_nothing;
pub(super) use stage::fetch_keys;

use super::Table;
use super::prefetch::Pending;
use crate::backend::{Array, ArrayMut, Queue};
use crate::group::Options;
use crate::{Error, Result};
use memory::Memory;
use plan::Planned;
use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use wholemem_comm::ensure;
use window::Window;

/// Gathers a table's rows for a queue of batches, and fetches the slow ones ahead of time: those of
/// other islands, of files, and of host memory under a GPU.
///
/// Batches are pushed a *window* at a time, and a window fetches each of its slow rows once. A
/// batch gets the same rows as a gather would give it. A collective write or an edit is seen by
/// every later batch, and another rank's one-sided write from the next window that is fetched.
///
/// A batch is any value that has ids, such as a [`Sample`](crate::Sample).
///
/// If the table [needs peers](Table::needs_peers), pushes and pops are collective. The ranks then
/// push windows of equally many batches, which may be empty, at the same points of their loops.
pub struct Lookahead<B> {
    /// The stage that was launched last. Dropped first, since it uses the rest.
    under_way: Pending,
    windows: VecDeque<Window<B>>,
    memory: Memory,
    /// That of a stage which was launched after a pop had succeeded. The next pop reports it.
    late_error: Option<Error>,
    table: Table,
    ids_of: for<'b> fn(&'b B) -> Array<'b>,
}

impl<B> Lookahead<B> {
    /// It has no budget at first.
    pub fn new(table: &Table, ids_of: for<'b> fn(&'b B) -> Array<'b>) -> Self {
        Self {
            under_way: Pending::done(table.group()),
            windows: VecDeque::new(),
            memory: Memory::new(table),
            late_error: None,
            table: table.clone(),
            ids_of,
        }
    }

    /// Limits the memory for fetched rows. A window that needs more is cut in halves until they
    /// fit, and a single batch that needs more is gathered when it is popped.
    pub fn set_budget(&mut self, bytes: usize) {
        self.memory.budget = bytes;
    }

    /// The budget that windows like `batches` need. It fetches nothing and involves no other rank.
    pub fn bytes_for(&mut self, batches: &[B], options: &Options) -> Result<usize> {
        if batches.is_empty() || !self.table.has_slow_rows() {
            return Ok(0);
        }
        let ids: Vec<Array> = batches.iter().map(self.ids_of).collect();
        let store = self.table.hold_for_reading()?;
        let planned = plan::plan(&self.table, &store, &ids, &mut self.memory, options)?;
        let bytes = self.memory.needed_for(&planned.plan);
        self.memory.retire(planned);
        Ok(bytes)
    }

    /// Adds a window to the queue. Push the next one before this one is popped, and the fetch of
    /// its rows overlaps with the work on these.
    ///
    /// If the table has slow rows, it waits for the stream of `options`, in which the ids are
    /// read. With [`Options::ahead`], that is not the stream of the training.
    pub fn push(&mut self, batches: Vec<B>, options: &Options) -> Result<()> {
        if batches.is_empty() {
            return Ok(());
        }
        self.add_window(batches, options)?;
        self.fetch(0, 1)
    }

    fn add_window(&mut self, mut batches: Vec<B>, options: &Options) -> Result<()> {
        let mut planned = None;
        if self.table.has_slow_rows() {
            let ids: Vec<Array> = batches.iter().map(self.ids_of).collect();
            planned = plan::plan_within_budget(&self.table, &ids, &mut self.memory, options)?;
            if planned.is_none() && batches.len() > 1 {
                let later = batches.split_off(batches.len() / 2);
                self.add_window(batches, options)?;
                return self.add_window(later, options);
            }
        }
        self.windows.push_back(Window {
            len: batches.len(),
            batches: batches.into(),
            ids_ready: self.table.group().queue_for(options).mark()?,
            padding: options.padding,
            planned,
        });
        Ok(())
    }

    /// The batch that is popped next.
    pub fn peek(&self) -> Option<&B> {
        self.windows.front()?.batches.front()
    }

    /// Writes the rows of the next batch to `out`, with a cast, and gives the batch back. A device
    /// output is written in the order of the stream of `options`, which the host does not wait for.
    ///
    /// A shorter output gets the first rows, and a longer one gets zeros after them.
    pub fn pop_into<'a>(
        &mut self,
        out: impl Into<ArrayMut<'a>>,
        options: &Options,
    ) -> Result<Option<B>> {
        self.pop_to(BatchOutputs::new(out.into()), options)
    }

    /// For the Python package: as [`Lookahead::pop_into`], with pools.
    #[doc(hidden)]
    pub fn pop_to(&mut self, outputs: BatchOutputs, options: &Options) -> Result<Option<B>> {
        if let Some(error) = self.late_error.take() {
            return Err(error);
        }
        let Some(window) = self.windows.front() else {
            return Ok(None);
        };
        let queue = self.table.group().queue_for(options);
        ensure!(
            !queue.is_capturing()?,
            Unsupported,
            "take a batch before its CUDA graph is captured or replayed, not during the capture"
        );
        let position = window.position();
        let len = window.len;
        self.fetch(0, window.stages_needed(&self.table))?;
        self.await_stages()?;
        if self.table.needs_peers() {
            // The next window's stages are spread over this one's batches.
            let next_len = self.windows.get(1).map_or(0, |next| next.len);
            self.fetch(1, ((position + 1) * next_len).div_ceil(len))?;
        }
        self.read_front(&queue, outputs, options)?;

        let batch = self.windows[0].batches.pop_front();
        if position + 1 == len
            && let Some(window) = self.windows.pop_front()
        {
            window.retire(&mut self.memory);
        }
        if !self.table.needs_peers() {
            let next_position = self.windows.front().map_or(0, Window::position);
            self.late_error = self.fetch(0, next_position + 1).err();
        }
        Ok(batch)
    }

    /// Empties the queue, and keeps the memory for later windows. It involves no other rank.
    pub fn clear(&mut self) {
        // Nothing needs the rows of a stage that fails now.
        _ = self.await_under_way();
        for window in self.windows.drain(..) {
            window.retire(&mut self.memory);
        }
    }

    /// Launches the stages of the window at `index`, until it has launched `count`.
    fn fetch(&mut self, index: usize, count: usize) -> Result<()> {
        loop {
            let planned = self
                .windows
                .get(index)
                .and_then(|each| each.planned.as_ref());
            let Some(planned) = planned.filter(|planned| planned.launched < count) else {
                return Ok(());
            };
            if !planned.is_current(&self.table) {
                return Ok(());
            }
            self.await_under_way()?;
            let launched = self.windows[index].launch_stage(&self.table, &mut self.memory);
            self.under_way = launched.inspect_err(|_| self.drop_plans())?;
        }
    }

    /// Learns where the stages of the first window have landed, unless that is known.
    fn await_stages(&mut self) -> Result<()> {
        match &self.windows[0].planned {
            Some(planned) if planned.is_under_way => self.await_under_way(),
            _ => Ok(()),
        }
    }

    /// Waits for the thread of the stage that is under way, if it has one.
    fn await_under_way(&mut self) -> Result<()> {
        let landed = self.under_way.take_mark();
        let landed = Arc::new(landed.inspect_err(|_| self.drop_plans())?);
        for planned in self.windows.iter_mut().flat_map(|each| &mut each.planned) {
            if std::mem::take(&mut planned.is_under_way) {
                planned.landed = landed.clone();
            }
        }
        Ok(())
    }

    /// After a failed stage, has the remaining batches gathered one by one. No mark covers what
    /// that stage has queued, so the plans' memory is freed and not reused.
    fn drop_plans(&mut self) {
        for window in &mut self.windows {
            window.planned = None;
        }
    }

    fn read_front(
        &mut self,
        queue: &Queue,
        outputs: BatchOutputs,
        options: &Options,
    ) -> Result<()> {
        let table = &self.table;
        let window = &mut self.windows[0];
        let position = window.position();
        let ids = (self.ids_of)(&window.batches[0]);
        let options = options.padding(window.padding);
        queue.follow(&window.ids_ready)?;

        let store = table.hold_for_reading()?;
        let stages = window.stages_needed(table);
        let is_usable =
            |planned: &&mut Planned| planned.launched >= stages && planned.is_current(table);
        let Some(planned) = window.planned.as_mut().filter(is_usable) else {
            drop(store);
            return outputs.gather(table, ids, &options);
        };
        queue.follow(&planned.landed)?;
        // The buffer's last read may have been in another stream.
        queue.follow(&planned.last_read)?;
        store.uses.before_read(queue)?;
        let len = planned.plan.batch_len(position);
        outputs.fill(table.group(), queue, planned.plan.rows(position), len)?;
        store.uses.after_read(queue, &store)?;
        planned.last_read = Arc::new(queue.mark()?);
        self.memory.note_read(planned);
        let requested = &store.counters.requested;
        requested.fetch_add(len as u64, Relaxed);
        Ok(())
    }
}
