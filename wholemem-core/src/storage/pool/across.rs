//! A pool of rows that other ranks hold, by the way that moves fewer bytes.

use super::at_owners::{self, AtOwners};
use super::fetched::{Fetched, Missing};
use super::parts::{Parts, owners_of_parts, part_pooling};
use crate::Result;
use crate::backend::Queue;
use crate::backend::ops::RowsMut;
use crate::base::Pooling;
use crate::exchange::{self, Waiting};
use crate::group::Collective;
use crate::memory::Span;
use crate::storage::{BagBatch, HotRows, Store};
use std::sync::Arc;
use wholemem_comm::Vote;

/// A count in a vote is not negative, so a difference of bytes travels with this added to it.
const NO_DIFFERENCE: i64 = 1 << 47;

#[allow(clippy::large_enum_variant, reason = "there is one for each call")]
enum Way {
    Fetched(Fetched),
    AtOwners(AtOwners),
}

/// A pool whose transfers are under way, or agreed on.
pub(crate) struct PoolAcross {
    way: Way,
    parts: Parts,
    store: Arc<Store>,
    queue: Queue,
    pooling: Pooling,
    to: RowsMut,
}

/// What the ranks have agreed on.
struct Choice {
    at_owners: bool,
    /// Whether any rank has weights.
    weighted: bool,
}

impl PoolAcross {
    /// `to` lies in the batch's memory. An agreement must be due.
    pub fn start(
        call: &Collective,
        store: &Arc<Store>,
        cache: Option<&HotRows>,
        bags: &BagBatch,
        pooling: Pooling,
        to: RowsMut,
        waiting: Waiting,
    ) -> Result<Self> {
        let batch = &bags.batch;
        let missing = Missing::find(call, store, cache, batch)?;
        let mut parts = Parts::new(call, store, bags)?;
        let choice = choose(call, &batch.queue, store, &missing, &parts)?;
        call.expect_agreement();
        let way = if choice.at_owners {
            let owners = AtOwners::agree(call, store, batch, &mut parts, choice.weighted)?;
            // The calling thread launches a GPU's transfers, which keeps NCCL's launch order.
            if batch.queue.is_gpu() {
                owners.exchange(store, &parts, part_pooling(pooling))?;
            }
            Way::AtOwners(owners)
        } else {
            Way::Fetched(Fetched::start(
                call, store, cache, batch, missing, &parts, waiting,
            )?)
        };
        Ok(Self {
            way,
            parts,
            store: store.clone(),
            queue: batch.queue,
            pooling,
            to,
        })
    }

    /// Waits for the transfers, and queues the rest of the work.
    pub fn finish(self) -> Result<()> {
        let parts = &self.parts;
        let store = &self.store;
        let of_parts = part_pooling(self.pooling);
        let combine = |results: Span<u8>| parts.combine(store, results, self.pooling, self.to);
        match self.way {
            Way::Fetched(fetched) => fetched.finish(store, parts, of_parts, combine),
            Way::AtOwners(owners) => {
                if !self.queue.is_gpu() {
                    owners.exchange(store, parts, of_parts)?;
                }
                combine(owners.results()?)
            }
        }
    }
}

/// Compares the bytes that either way would send over the slowest kind of link, on all ranks
/// together. An agreement must be due.
fn choose(
    call: &Collective,
    queue: &Queue,
    store: &Store,
    missing: &Missing,
    parts: &Parts,
) -> Result<Choice> {
    let island = &store.spec.island;
    let one_rank_reaches_a_part = owners_of_parts(store, queue).all() == store.sharers.all();
    if island.is_whole_group() || !one_rank_reaches_a_part {
        return Ok(Choice {
            at_owners: false,
            weighted: false,
        });
    }
    let nodes = &call.comm().topology().nodes;
    let near = match nodes.sets().len() {
        1 => island.members(),
        _ => nodes.members(island.rank()),
    };
    let is_far = |rank: usize| !near.contains(&rank);

    let asked = exchange::count_asked(call, *queue, store.key_space(), missing.distinct.keys)?;
    call.expect_agreement();
    let mut saved = 0;
    for (_, keys) in asked
        .into_iter()
        .enumerate()
        .filter(|&(owner, _)| is_far(owner))
    {
        saved += (keys * (size_of::<u64>() + store.spec.wire.bytes())) as i64;
    }
    for (server, share) in at_owners::servers(store, parts) {
        if is_far(server) {
            saved -= at_owners::cost(store, parts, share) as i64;
        }
    }

    let ranks = call.group().size();
    let own = saved.clamp(-NO_DIFFERENCE, NO_DIFFERENCE) + NO_DIFFERENCE;
    let tally = call.agree(Vote {
        counts: vec![own as u64; ranks],
        load: u64::from(!parts.weights.is_null()),
        notice: None,
    })?;
    let differences = tally
        .counts
        .iter()
        .map(|&count| count as i64 - NO_DIFFERENCE);
    Ok(Choice {
        at_owners: differences.sum::<i64>() > 0,
        weighted: tally.load > 0,
    })
}
