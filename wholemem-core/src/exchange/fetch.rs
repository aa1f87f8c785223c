//! One round's trip to the owners and back. It runs beside the routing of the next round.

use super::link::Link;
use super::route::Round;
use super::{Buffers, Target};
use crate::Result;
use crate::backend::ops::Rows;
use crate::backend::{Mark, Queue};
use crate::base::background::Background;
use crate::memory::Span;
use std::sync::Arc;
use wholemem_comm::Call;

pub(super) struct Fetch {
    pub call: Arc<Call>,
    pub queue: Queue,
    pub buffers: Arc<Buffers>,
    pub targets: Arc<[Target]>,
    pub round: Arc<Round>,
    /// For each target, where in a relay's buffer this round's rows land.
    pub offsets: Vec<usize>,
}

/// A fetch that is under way.
pub(super) enum Flight {
    Queued(Mark),
    OnThread(Background<()>),
}

impl Fetch {
    /// Starts the transfers. A GPU's are launched by the calling thread, which keeps one launch order
    /// among NCCL's communicators. A CPU's get a thread if the caller has `more_to_do`.
    pub fn launch(self, more_to_do: bool) -> Result<Flight> {
        if more_to_do && self.queue.gpu().is_none() {
            return Background::spawn(self.call.deadline().clone(), move || self.run())
                .map(Flight::OnThread);
        }
        self.run()?;
        self.queue.mark().map(Flight::Queued)
    }

    fn run(&self) -> Result<()> {
        let _span = tracing::debug_span!("fetch").entered();
        let (queue, own, me) = (&self.queue, &self.buffers.own, self.call.comm().rank());
        let (
            Round {
                asked,
                outgoing,
                incoming,
                ..
            },
            link,
        ) = (
            &*self.round,
            Link {
                call: &self.call,
                queue,
            },
        );
        let incoming = incoming.without(me);
        let inbox = own.inbox.first(incoming.total());
        link.swap(
            (asked.keys.bytes(), outgoing),
            (inbox.bytes(), &incoming),
            size_of::<u64>(),
        )?;
        for (target, &offset) in self.targets.iter().zip(&self.offsets) {
            let (Target { table, store, .. }, row_bytes) = (target, target.wire_bytes());
            let landing = self.buffers.of(me).rows.slice(offset..self.buffers.bytes);
            let rows = |bytes: Span<u8>| Rows::dense(bytes, row_bytes).of(target.wire);
            store.read(queue, inbox, rows(own.packed))?;
            link.swap_rows(
                (own.packed, &incoming),
                (landing, outgoing),
                row_bytes,
                &table.counters,
            )?;
            // Rows of its own shard come this way where that is slow memory, to be read once per island.
            let from_itself = outgoing.0[me].clone();
            store.read(
                queue,
                asked.keys.slice(from_itself.clone()),
                rows(landing.rows(from_itself, row_bytes)),
            )?;
            if !target.private_cache {
                target.cache.admit(
                    queue,
                    store.map(queue),
                    asked.keys,
                    rows(landing),
                    table.dtype,
                    own.addresses,
                )?;
            }
        }
        Ok(())
    }
}

impl Flight {
    /// Waits until the rows lie in this rank's buffer.
    pub fn land(self, call: &Call) -> Result<()> {
        let _span = tracing::debug_span!("land").entered();
        match self {
            Self::Queued(mark) => mark.reached(call),
            Self::OnThread(thread) => thread.join(),
        }
    }
}
