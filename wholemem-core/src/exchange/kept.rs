//! A fetch's plan, kept for the write that brings the same keys' gradients back.

use super::plan::Plan;
use super::route::Router;
use super::{Combine, write};
use crate::Result;
use crate::backend::ops::{Distinct, DistinctSpace};
use crate::backend::{Lease, Queue};
use crate::group::Group;
use crate::memory::{Carver, Span, SpanMut};

/// For the Python package: how the ids of one lookup have reached their owners.
pub struct Route {
    /// That of the call that has made it, on every rank.
    pub(crate) number: u64,
    /// This rank's distinct keys, and each position's index among them.
    pub(super) posted: Distinct,
    pub(super) plan: Plan,
    /// As owner: the keys that have come in, relay by relay.
    pub(super) inbox: Span<u64>,
    queue: Queue,
    _scratch: Lease,
}

struct Copies {
    posted: DistinctSpace,
    asked: DistinctSpace,
    inbox: SpanMut<u64>,
}

fn copy_distinct(queue: &Queue, from: Distinct, to: DistinctSpace) -> Result<Distinct> {
    queue.copy(from.keys, to.keys)?;
    queue.copy(from.inverse, to.inverse)?;
    Ok(Distinct {
        keys: to.keys.shared(),
        inverse: to.inverse.shared(),
    })
}

impl Route {
    /// Copies what the only round of a fetch has left in the group's buffers.
    pub(super) fn keep(
        group: &Group,
        router: &Router,
        posted: Distinct,
        plan: &Plan,
    ) -> Result<Self> {
        let queue = &router.queue;
        let like = |carver: &mut Carver, distinct: Distinct| DistinctSpace {
            keys: carver.take(distinct.keys.len()),
            inverse: carver.take(distinct.inverse.len()),
        };
        let layout = |carver: &mut Carver| Copies {
            posted: like(carver, posted),
            asked: like(carver, plan.asked),
            inbox: carver.take(plan.incoming.total()),
        };
        let (scratch, copies) = group.scratch().borrow(queue, layout)?;

        // A fetch leaves the rank's own keys out of its inbox, and a write has them in their place.
        let own = plan.incoming.of(group.rank());
        let total = plan.incoming.total();
        let received = router.buffers.own.inbox.first(total - own.len()).shared();
        let of_itself = plan.asked.keys.slice(plan.outgoing.of(group.rank()));
        let inbox = copies.inbox;
        queue.copy(received.first(own.start), inbox)?;
        queue.copy(of_itself, inbox.slice(own.clone()))?;
        let later = received.slice(own.start..received.len());
        queue.copy(later, inbox.slice(own.end..total))?;
        Ok(Self {
            number: router.call.number(),
            posted: copy_distinct(queue, posted, copies.posted)?,
            plan: Plan {
                asked: copy_distinct(queue, plan.asked, copies.asked)?,
                ..plan.clone()
            },
            inbox: inbox.shared(),
            queue: *queue,
            _scratch: scratch,
        })
    }

    /// Whether a write of `len` rows in `queue` can follow it in one round.
    pub(crate) fn suits(&self, group: &Group, queue: &Queue, len: usize, combine: Combine) -> bool {
        let plan = &self.plan;
        let lists = [&plan.own, &plan.outgoing, &plan.incoming];
        let capacity = write::capacity(group, combine);
        len == self.posted.inverse.len()
            && queue.stream() == self.queue.stream()
            && lists.iter().all(|list| list.total() <= capacity)
    }
}
