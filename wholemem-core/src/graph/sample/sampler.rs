//! What the waves of one call work with.

use super::recipe::Step;
use super::remote::{Owners, Replies};
use crate::Result;
use crate::backend::ops::graph::{Drawer, Lists};
use crate::backend::{Lease, Queue, ScratchPool};
use crate::graph::Schema;
use crate::graph::stats::Counters;
use crate::memory::{Carver, Span};
use bytemuck::Pod;
use std::sync::atomic::Ordering::Relaxed;

/// A graph's lists, and the means to sample them.
pub(super) struct Sampler<'a> {
    pub schema: &'a Schema,
    /// By edge type.
    pub lists: Vec<Lists>,
    pub queue: Queue,
    pub scratch: &'a ScratchPool,
    pub counters: &'a Counters,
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
        replies.answer(&self.queue, drawer, keys)?;
        match &self.owners {
            Some(owners) => owners.ask(self, step.edge_type, drawer, keys, replies),
            None => Ok(()),
        }
    }
}
