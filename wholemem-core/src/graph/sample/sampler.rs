//! What the waves of one call work with.

use super::recipe::Step;
use super::remote::{Owners, Replies};
use crate::Result;
use crate::backend::ops::graph::{Drawer, Lists};
use crate::backend::ops::{DedupSpace, DistinctSpace, Rows};
use crate::backend::{Lease, Queue, ScratchPool};
use crate::graph::Schema;
use crate::graph::stats::Counters;
use crate::memory::{Carver, Span};
use bytemuck::Pod;
use std::sync::atomic::Ordering::Relaxed;

/// Fewer requests than this are not worth sorting.
const SORT_FROM: usize = 1 << 14;

/// A graph's lists, and the means to sample them.
pub(super) struct Sampler<'a> {
    pub schema: &'a Schema,
    /// By edge type.
    pub lists: Vec<Lists>,
    pub queue: Queue,
    pub scratch: &'a ScratchPool,
    pub counters: &'a Counters,
    /// Whether a GPU reads the lists over PCIe.
    pub is_pinned: bool,
    /// Present if some lists are not mapped here.
    pub owners: Option<Owners<'a>>,
}

impl Sampler<'_> {
    /// Borrows arrays for as long as `leases` is kept.
    pub fn borrow<T>(
        &self,
        leases: &mut Vec<Lease>,
        layout: impl Fn(&mut Carver) -> T,
    ) -> Result<T> {
        let (lease, arrays) = self.scratch.borrow(&self.queue, layout)?;
        leases.push(lease);
        Ok(arrays)
    }

    pub fn upload<T: Pod>(&self, values: &[T], leases: &mut Vec<Lease>) -> Result<Span<T>> {
        if values.is_empty() {
            return Ok(Span::default());
        }
        let to = self.borrow(leases, |carver| carver.take(values.len()))?;
        self.queue.put(values, to)
    }

    pub fn download<T: Pod>(&self, values: Span<T>) -> Result<Vec<T>> {
        let waits = u64::from(self.queue.is_gpu() && !values.is_empty());
        self.counters.host_waits.fetch_add(waits, Relaxed);
        self.queue.to_vec(values)
    }

    /// Replies to `keys`: here where the list is mapped, and otherwise at its owner.
    pub fn reply(
        &self,
        step: &Step,
        drawer: Drawer,
        keys: Span<u64>,
        replies: Replies,
    ) -> Result<()> {
        if self.is_pinned && keys.len() >= SORT_FROM {
            self.answer_in_order(step, drawer, keys, replies)?;
        } else {
            replies.answer(&self.queue, drawer, keys)?;
        }
        match &self.owners {
            Some(owners) => owners.ask(self, step.edge_type, drawer, keys, replies),
            None => Ok(()),
        }
    }

    /// Answers each distinct key once, in the order of the lists' addresses. Random reads of a
    /// large graph in host memory would spend most of their time on address translation.
    fn answer_in_order(
        &self,
        step: &Step,
        drawer: Drawer,
        keys: Span<u64>,
        replies: Replies,
    ) -> Result<()> {
        let queue = &self.queue;
        let to = replies.rows(&drawer);
        let format = to.format();
        let len = keys.len();
        let (_lease, (dedup, distinct, buffer)) = self.scratch.borrow(queue, |carver| {
            let dedup = DedupSpace::carve(carver, queue, len);
            let distinct = DistinctSpace::carve(carver, len);
            (dedup, distinct, carver.take(len * format.bytes()))
        })?;
        let target_type = self.schema.edge_types[step.edge_type].target;
        let limit = drawer
            .format
            .first_key(self.schema.node_types[target_type].nodes);
        let distinct = dedup.run(queue, keys, limit, distinct)?;
        let in_order = replies.in_buffer(buffer);
        in_order.answer(queue, drawer, distinct.keys)?;
        replies.clear(queue)?;
        let from = Rows::dense(buffer.shared(), format).via(distinct.inverse);
        queue.copy_rows(from, to, len)
    }
}
