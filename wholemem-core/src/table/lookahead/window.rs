//! One window in a lookahead's queue.

use super::memory::Memory;
use super::plan::Planned;
use super::stage::fetch_keys;
use crate::Result;
use crate::backend::Mark;
use crate::table::Table;
use crate::table::prefetch::Pending;
use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;

pub(super) struct Window<B> {
    /// Those that have not been popped.
    pub batches: VecDeque<B>,
    /// Its batches at the start, and so its stages.
    pub len: usize,
    pub ids_ready: Mark,
    pub padding: bool,
    /// Absent if each batch is gathered at its turn.
    pub planned: Option<Planned>,
}

impl<B> Window<B> {
    /// That of its next batch.
    pub fn position(&self) -> usize {
        self.len - self.batches.len()
    }

    /// How many stages must have landed before its next batch is read.
    pub fn stages_needed(&self, table: &Table) -> usize {
        match table.needs_peers() {
            true => self.len,
            false => self.position() + 1,
        }
    }

    /// Starts its next stage. The stage before it has been awaited.
    pub fn launch_stage(&mut self, table: &Table, memory: &mut Memory) -> Result<Pending> {
        let group = table.group();
        let Some(planned) = &mut self.planned else {
            return Ok(Pending::done(group));
        };
        let mut queue = group.prefetch_queue(&group.queue());
        if !table.needs_peers() {
            queue = queue.in_background();
        }
        let index = planned.launched;
        planned.launched += 1;
        planned.is_under_way = true;
        let mut prepare = || {
            if index == 0 {
                queue.follow(&planned.ready)?;
                planned.buffer = memory.next_buffer(&planned.plan)?;
            }
            let buffer = memory.buffer(planned.buffer);
            if index == 0 {
                planned.plan.place_in(&queue, buffer)?;
            }
            let [rest, early] = planned.plan.stage(index, &queue, buffer);
            if !early.keys.is_empty() {
                // The mark of the rest covers these too.
                fetch_keys(table, queue, Ok(early))?.take_mark()?;
            }
            memory.follow_reads(planned.buffer, &queue)?;
            let fetched = &table.hold_for_reading()?.counters.fetched_ahead;
            fetched.fetch_add((early.keys.len() + rest.keys.len()) as u64, Relaxed);
            Ok(rest)
        };
        fetch_keys(table, queue, prepare())
    }

    pub fn retire(self, memory: &mut Memory) {
        if let Some(planned) = self.planned {
            memory.retire(planned);
        }
    }
}
