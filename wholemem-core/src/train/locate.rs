//! The keys of a pass's ids, and the check that each lies in its table.

use super::bundle::Bundle;
use super::pass::{Part, Pass};
use crate::Result;
use crate::backend::Lease;
use crate::backend::ops::{Few, LocateSources, Rows, Source};
use crate::base::check_batch;
use crate::exchange::Updates;
use crate::group::Guard;
use crate::memory::{Carver, SpanMut};
use std::ops::Range;
use wholemem_comm::ensure;

/// The key of each position, and for joint tables its gradient.
pub(super) struct Located {
    sources: Few<Source>,
    work: Workspace,
    _scratch: Lease,
}

struct Workspace {
    bad: SpanMut<u32>,
    sources: SpanMut<Source>,
    keys: SpanMut<u64>,
    addresses: SpanMut<u64>,
    factors: SpanMut<f32>,
}

impl Pass<'_> {
    pub(super) fn locate(&self) -> Result<Located> {
        let queue = &self.queue;
        let len = self.len();
        check_batch(len)?;
        let mut sources = Vec::with_capacity(self.parts.len());
        for bundle in self.bundles {
            for (index, part) in self.parts_of(bundle).iter().enumerate() {
                let mut source = part.gradients.source(part.store());
                source.first = part.positions.start;
                source.key_starts = bundle.shard_starts(index, part.store());
                // A measure leaves a bad id to the step, which may never come.
                if !self.is_step() && queue.is_gpu() {
                    source.faults = SpanMut::default();
                }
                sources.push(source);
            }
        }
        let any_joint = self.bundles.len() < self.parts.len();
        let any_factors = any_joint && sources.iter().any(|source| !source.factors.is_null());
        let layout = |carver: &mut Carver| Workspace {
            bad: carver.take(1),
            sources: carver.take(sources.len()),
            keys: carver.take(len),
            addresses: if any_joint {
                carver.take(len)
            } else {
                SpanMut::default()
            },
            factors: if any_factors {
                carver.take(len)
            } else {
                SpanMut::default()
            },
        };
        let (scratch, work) = self.call.group().scratch().borrow(queue, layout)?;
        let sources = Few::new(queue, &sources, work.sources)?;
        queue.run(&LocateSources {
            sources,
            keys: work.keys,
            addresses: work.addresses,
            factors: work.factors,
        })?;
        Ok(Located {
            sources,
            work,
            _scratch: scratch,
        })
    }

    /// Only a bundle that follows a route needs nothing `located`.
    pub(super) fn updates(&self, bundle: &Bundle, located: Option<&Located>) -> Result<Updates> {
        let positions = self.positions(bundle);
        let parts = self.parts_of(bundle);
        let rows = match located {
            Some(located) if parts.len() > 1 => {
                joint_rows(bundle, parts, &located.work, &positions)?
            }
            _ => parts[0].gradients.rows(bundle.format.dim),
        };
        let keys = located.map(|located| located.work.keys.slice(positions).shared());
        Ok(Updates {
            keys: keys.unwrap_or_default(),
            rows,
            queue: self.queue,
            combine: bundle.combine(),
        })
    }

    /// Has the GPU publish a bad id, unless this is a measure.
    pub(super) fn publish(&self, located: &Located) -> Result<Guard> {
        if !self.is_step() || !self.queue.is_gpu() {
            return Ok(Guard::default());
        }
        let guard = Guard {
            bad: located.work.bad,
            overflow: self.overflow,
            is_step: true,
        };
        self.call.publish(&self.queue, located.sources, guard)?;
        Ok(guard)
    }

    /// Waits for the check of the ids, and raises a bad one, or one that an earlier read has met.
    pub(super) fn check(&self) -> Result<()> {
        if self.parts.iter().any(|part| !part.gradients.batch.checked) {
            self.queue.mark()?.reached(self.call)?;
        }
        // Every fault is taken, so that none is raised again.
        let mut outcome = self.call.group().raise_deferred();
        for part in &self.parts {
            let store = part.store();
            let mut own = store.raise_write_fault().and(store.take_fault());
            if self.parts.len() > 1 {
                own = own.map_err(|error| error.prefixed(part.trainer.table.name()));
            }
            outcome = outcome.and(own);
        }
        outcome
    }
}

/// The gradients of several tables, which lie wherever their callers have them.
fn joint_rows(
    bundle: &Bundle,
    parts: &[Part],
    work: &Workspace,
    positions: &Range<usize>,
) -> Result<Rows> {
    let used = || parts.iter().filter(|part| !part.positions.is_empty());
    let dtype = used().next().unwrap_or(&parts[0]).gradients.values.dtype;
    let mut alignment = 0;
    for part in used() {
        let values = part.gradients.values;
        ensure!(
            values.dtype == dtype,
            InvalidInput,
            "tables that are stepped together need gradients of one dtype"
        );
        alignment |= values.bytes.address();
    }
    let addresses = work.addresses.slice(positions.clone()).shared();
    let rows = Rows::by_address(addresses, alignment, bundle.format.cast(dtype));
    if used().all(|part| part.gradients.factors.is_null()) {
        return Ok(rows);
    }
    Ok(rows.times(work.factors.slice(positions.clone()).shared()))
}
