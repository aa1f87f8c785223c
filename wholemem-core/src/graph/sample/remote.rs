//! Sends the requests for lists that this rank does not map to their owners.
//!
//! An owner sends back only what it has drawn. A ragged reply goes as pieces of one size, whose
//! number the owner is asked for first.

use super::sampler::Sampler;
use crate::Result;
use crate::backend::Queue;
use crate::backend::ops::graph::{CountPieces, Draw, Drawer, ListRemote, Slot};
use crate::backend::ops::{Rows, RowsMut};
use crate::base::{DType, RowFormat};
use crate::exchange::{self, Fetch, KeySpace, ReadService, Repeats, Traffic, Waiting};
use crate::graph::Core;
use crate::graph::stats::Counters;
use crate::group::Collective;
use crate::memory::{Span, SpanMut};
use std::sync::Arc;
use wholemem_comm::error;

/// What requests ask for, and where the replies go.
#[derive(Clone, Copy)]
pub(super) enum Replies {
    /// For each node, the number of its pieces.
    Pieces(SpanMut<u64>),
    Slots(SpanMut<Slot>),
}

impl Replies {
    /// Replies to those of `keys` whose lists this rank maps.
    pub fn answer(self, queue: &Queue, drawer: Drawer, keys: Span<u64>) -> Result<()> {
        match self {
            Self::Pieces(pieces) => queue.run(&CountPieces {
                drawer,
                keys,
                pieces,
            }),
            Self::Slots(slots) => queue.run(&Draw {
                drawer,
                keys,
                slots: slots.first(keys.len() * drawer.width),
            }),
        }
    }

    /// The same kind, in other memory.
    pub fn in_buffer(self, bytes: SpanMut<u8>) -> Self {
        match self {
            Self::Pieces(_) => Self::Pieces(bytes.cast()),
            Self::Slots(_) => Self::Slots(bytes.cast()),
        }
    }

    /// Makes each the reply to `NO_KEY`.
    pub fn clear(self, queue: &Queue) -> Result<()> {
        match self {
            Self::Pieces(pieces) => queue.fill(pieces, 0),
            Self::Slots(slots) => queue.fill(slots, 0xff),
        }
    }

    pub fn rows(self, drawer: &Drawer) -> RowsMut {
        match self {
            Self::Pieces(pieces) => RowsMut::words(pieces),
            Self::Slots(slots) => {
                RowsMut::dense(slots.bytes(), RowFormat::new(2 * drawer.width, DType::I64))
            }
        }
    }
}

/// The way to the ranks that own a graph's lists.
pub(super) struct Owners<'a> {
    pub call: &'a Collective<'a>,
    pub graph: &'a Core,
}

impl Owners<'_> {
    /// Fills in the replies that this rank cannot give itself. An agreement is due before and
    /// after.
    pub fn ask(
        &self,
        sampler: &Sampler,
        edge_type: usize,
        drawer: Drawer,
        keys: Span<u64>,
        replies: Replies,
    ) -> Result<()> {
        let call = self.call;
        let queue = sampler.queue;
        let spec = self.graph.relations[edge_type].tables.offsets.spec();
        let format = replies.rows(&drawer).format();
        exchange::check_capacity(call.group(), &spec.island, format.bytes())?;
        queue.preload_gather(format, format)?;

        let first_key = |&node: &u64| drawer.format.first_key(node);
        let starts: Vec<u64> = spec.shards.starts.iter().map(first_key).collect();
        let mut leases = Vec::new();
        let space = KeySpace {
            island: spec.island.clone(),
            host_starts: Span::of(&starts),
            starts: sampler.upload(&starts, &mut leases)?,
        };
        let service = ListService {
            drawer,
            keys,
            replies,
            addresses: sampler.borrow(&mut leases, |carver| carver.take(keys.len()))?,
            counters: self.graph.counters.clone(),
        };
        let services: Vec<Box<dyn ReadService>> = vec![Box::new(service)];
        let mut fetch = Fetch::new(call, queue, space, services, keys.len(), Repeats::Removed)?;
        let never = |position| error!(InvalidInput, "request {position} was rejected");
        fetch.start(Waiting::AtOnce, never)?;
        fetch.finish()?;
        call.expect_agreement();
        Ok(())
    }
}

struct ListService {
    drawer: Drawer,
    keys: Span<u64>,
    replies: Replies,
    /// For each key, where its reply has landed.
    addresses: SpanMut<u64>,
    counters: Arc<Counters>,
}

impl ReadService for ListService {
    fn locate(&self, queue: &Queue, remote: SpanMut<u64>, _bad: SpanMut<u32>) -> Result<()> {
        queue.run(&ListRemote {
            lists: self.drawer.lists,
            format: self.drawer.format,
            keys: self.keys,
            remote,
        })
    }

    fn traffic(&self) -> &Traffic {
        &self.counters.traffic
    }

    fn reply_bytes(&self) -> usize {
        self.replies.rows(&self.drawer).format().bytes()
    }

    fn answer(&self, queue: &Queue, keys: Span<u64>, buffer: SpanMut<u8>) -> Result<()> {
        let replies = self.replies.in_buffer(buffer);
        replies.answer(queue, self.drawer, keys)
    }

    fn fill(&self, queue: &Queue, landed: &exchange::Replies) -> Result<()> {
        let to = self.replies.rows(&self.drawer);
        let format = to.format();
        let inverse = landed.posted.inverse;
        queue.resolve(
            inverse,
            landed.segments,
            format.bytes(),
            false,
            self.addresses,
        )?;
        let from = Rows::by_address(self.addresses.shared(), 0, format);
        queue.copy_rows(from, to, self.keys.len())
    }
}
