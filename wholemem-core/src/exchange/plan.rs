//! The result of routing: which keys go where.

use super::buffers::Buffers;
use super::by_rank::ByRank;
use crate::backend::ops::{Distinct, Segment};
use crate::group::Island;
use crate::memory::Span;
use std::ops::Range;

/// Where each key of one round goes, as all ranks have agreed. It names no service, so any number
/// of them can use it, in either direction. `asked` lies in the group's buffers, until the round
/// after the next.
#[derive(Clone)]
pub(super) struct Plan {
    /// As requester: by owner, the indices of this rank's keys.
    pub own: ByRank,
    /// For each member of the island, by owner, the places of its keys in its outbox. Empty where
    /// every rank is its own relay.
    pub posted: Vec<ByRank>,
    /// As relay: the keys that it asks for, and the index among them of each key that it pulled.
    pub asked: Distinct,
    /// By owner, the places in `asked`.
    pub outgoing: ByRank,
    /// As owner: by relay, the places of the keys that come in.
    pub incoming: ByRank,
    /// Which of each pair of buffers it uses.
    pub parity: usize,
    pub last: bool,
}

/// One member's keys for one owner: their places in its outbox, and in their relay's list.
pub(super) struct Pull {
    pub owner: usize,
    pub member: usize,
    pub from: Range<usize>,
    pub to: Range<usize>,
}

/// The lists that `relay` pulls, in order: for each owner that it serves, each member's.
pub(super) fn pulls(island: &Island, posted: &[ByRank], relay: usize) -> Vec<Pull> {
    let ranks = island.all().iter().map(Vec::len).sum();
    let mut pulls = Vec::new();
    let mut start = 0;
    for owner in (0..ranks).filter(|&owner| island.relay_for(owner) == relay) {
        for (&member, parts) in island.members().iter().zip(posted) {
            let from = parts.of(owner);
            let to = start..start + from.len();
            start = to.end;
            if !from.is_empty() {
                pulls.push(Pull {
                    owner,
                    member,
                    from,
                    to,
                });
            }
        }
    }
    pulls
}

/// The number of keys in all of `pulls`.
pub(super) fn pulled_keys(pulls: &[Pull]) -> usize {
    pulls.last().map_or(0, |pull| pull.to.end)
}

impl Plan {
    /// Where the replies to this rank's keys lie, once they have landed `offset` bytes into their
    /// relays' buffers.
    pub fn reply_segments(
        &self,
        island: &Island,
        buffers: &Buffers,
        offset: usize,
        reply_bytes: usize,
    ) -> Vec<Segment> {
        let landing = |relay: usize| buffers.of(relay).rows.address() + offset as u64;
        let segment = |owner: usize, slots, base| Segment {
            first: self.own.of(owner).start,
            end: self.own.of(owner).end,
            slots,
            base,
        };
        let mut segments = Vec::new();
        if self.posted.is_empty() {
            for (owner, part) in self.outgoing.parts().enumerate() {
                if !part.is_empty() {
                    let base = landing(island.rank()) + (part.start * reply_bytes) as u64;
                    segments.push(segment(owner, Span::default(), base));
                }
            }
            return segments;
        }
        for &relay in island.members() {
            let indices = buffers.of(relay).asked_indices[self.parity].shared();
            for pull in pulls(island, &self.posted, relay) {
                if pull.member == island.rank() {
                    segments.push(segment(pull.owner, indices.slice(pull.to), landing(relay)));
                }
            }
        }
        segments.sort_unstable_by_key(|segment| segment.first);
        segments
    }
}
