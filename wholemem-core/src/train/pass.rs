//! One pass of a set's gradients to the owners of their rows, which step them or measure them.
//!
//! It takes one of three ways. A lone rank applies its own. The ranks of one island can use a
//! direct exchange. Any others route them, or follow the routes of their lookups.

use super::apply::Applier;
use super::bundle::Bundle;
use super::gradients::Ready;
use super::optimizer::Trainer;
use crate::Result;
use crate::backend::Queue;
use crate::backend::ops::Schedule;
use crate::base::derive;
use crate::exchange::{self, Direct, KeySpace, Route, WriteService};
use crate::group::{Collective, Guard};
use crate::memory::{Span, SpanMut};
use crate::storage::Store;
use crate::table::Writing;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use wholemem_comm::{Vote, error};

/// One table's share of a pass.
pub(super) struct Part<'a> {
    pub trainer: &'a Trainer,
    /// The table, and then its states.
    pub tables: Vec<Writing<'a>>,
    pub gradients: Ready<'a>,
    pub schedule: Schedule,
    /// The places of its ids, when those of all parts lie back to back.
    pub positions: Range<usize>,
}

impl Part<'_> {
    pub fn store(&self) -> &Store {
        &self.tables[0].store
    }
}

pub(super) struct Pass<'a> {
    pub call: &'a Collective<'a>,
    pub queue: Queue,
    pub bundles: &'a [Bundle],
    /// In the order of the bundles.
    pub parts: Vec<Part<'a>>,
    /// Whether this rank asks not to wait for its GPU.
    pub deferred: bool,
    /// If present, a number on the GPU. Unless it is 0 on every rank, it ends as 1 on all of them,
    /// and nothing changes.
    pub overflow: SpanMut<f32>,
    /// As [`Applier::squares`].
    pub squares: SpanMut<f64>,
}

impl<'a> Pass<'a> {
    /// Holds the call's first agreement.
    pub fn run(&self) -> Result<()> {
        let tables: Vec<&Writing> = self.parts.iter().flat_map(|part| &part.tables).collect();
        Writing::begin(&tables, &self.queue)?;
        let end = |deferred| Writing::end(&tables, &self.queue, deferred);
        if self.call.group().size() == 1 {
            return self.run_alone(end);
        }
        let is_one_island = |part: &Part| part.store().spec.island.is_whole_group();
        if self.parts.iter().all(is_one_island)
            && let Some(direct) = Direct::agree(self.call, self.queue, self.direct_bound())?
        {
            self.run_directly(direct)?;
            return end(self.deferred);
        }
        self.run_routed()?;
        end(false)?;
        self.queue.mark()?.reached(self.call)?;
        self.parts[0].store().fence(self.call)
    }

    pub fn is_step(&self) -> bool {
        self.squares.is_null()
    }

    fn run_alone(&self, end: impl Fn(bool) -> Result<()>) -> Result<()> {
        let located = self.locate()?;
        let mut guard = Guard::default();
        if self.deferred {
            guard = self.publish(&located)?;
        } else {
            self.check()?;
        }
        for bundle in self.bundles {
            let updates = self.updates(bundle, Some(&located))?;
            let limit = self.key_space(bundle).len();
            let own = updates.merge(self.call.group().scratch(), limit)?;
            let applier = self.applier(bundle);
            applier.apply(own.keys, &own.rows, guard.bad.shared())?;
        }
        self.count_step()?;
        end(self.deferred)
    }

    fn run_directly(&self, mut direct: Direct) -> Result<()> {
        let located = self.locate()?;
        let guard = self.publish(&located)?;
        for bundle in self.bundles {
            self.call.expect_agreement();
            let updates = self.updates(bundle, Some(&located))?;
            let applier = self.applier(bundle);
            direct.write(&self.key_space(bundle), &applier, updates, guard)?;
        }
        self.count_step()?;
        direct.finish_writes()
    }

    fn run_routed(&self) -> Result<()> {
        let routes: Vec<Option<&Route>> =
            self.bundles.iter().map(|each| self.route(each)).collect();
        // The ids of a route have been checked on their way out.
        let mut located = None;
        if routes.iter().any(Option::is_none) {
            located = Some(self.locate()?);
            self.check()?;
        }
        let numbers = routes.iter().map(|route| route.map_or(0, |it| it.number));
        let digest = numbers.fold(0, derive);
        let overflowed =
            !self.overflow.is_null() && self.queue.to_vec(self.overflow.shared())? != [0.0];
        let tally = self.call.agree(Vote {
            counts: vec![digest; self.call.group().size()],
            load: overflowed.into(),
            notice: None,
        })?;
        if tally.load > 0 {
            if !self.overflow.is_null() {
                self.queue.put(&[1.0], self.overflow)?;
            }
            return Ok(());
        }
        let same_routes = tally.counts.iter().all(|&other| other == digest);

        for (bundle, route) in self.bundles.iter().zip(routes) {
            self.call.expect_agreement();
            let space = self.key_space(bundle);
            let applier = self.applier(bundle);
            if let Some(route) = route.filter(|_| same_routes) {
                let updates = self.updates(bundle, None)?;
                exchange::write_along(self.call, route, space, &applier, updates)?;
                continue;
            }
            if located.is_none() {
                located = Some(self.locate()?);
            }
            let updates = self.updates(bundle, located.as_ref())?;
            let never = |position| error!(Mismatch, "id {position} was rejected after its check");
            exchange::write(
                self.call,
                self.queue,
                space,
                &applier,
                updates,
                Span::default(),
                never,
            )?;
        }
        self.count_step()
    }

    /// Notes a step that has been queued.
    fn count_step(&self) -> Result<()> {
        if !self.is_step() {
            return Ok(());
        }
        for part in &self.parts {
            let store = part.store();
            part.trainer.clock.tick();
            let written = part.positions.len() as u64;
            store.counters.written.fetch_add(written, Relaxed);
            if let Some(cache) = &store.cache {
                // The next step would undo a refill.
                cache.clear(&self.queue, 0)?;
            }
        }
        Ok(())
    }

    pub fn parts_of(&self, bundle: &Bundle) -> &[Part<'a>] {
        &self.parts[bundle.members.clone()]
    }

    pub fn positions(&self, bundle: &Bundle) -> Range<usize> {
        let first = &self.parts[bundle.members.start];
        let last = &self.parts[bundle.members.end - 1];
        first.positions.start..last.positions.end
    }

    fn key_space(&self, bundle: &Bundle) -> KeySpace {
        bundle.key_space(self.parts_of(bundle)[0].store())
    }

    fn applier(&self, bundle: &'a Bundle) -> Applier<'_> {
        Applier {
            bundle,
            parts: self.parts_of(bundle),
            queue: self.queue,
            scratch: self.call.group().scratch(),
            squares: self.squares,
        }
    }

    /// The most keys that this rank would show in a direct exchange, if it can take part in one.
    fn direct_bound(&self) -> Option<usize> {
        let mut longest = 0;
        for bundle in self.bundles {
            let keys = self.key_space(bundle).len() as usize;
            let bound = self.positions(bundle).len().min(keys);
            if !Direct::takes_write(self.call.group(), bound, bundle.combine()) {
                return None;
            }
            longest = longest.max(bound);
        }
        (self.deferred || self.len() == 0).then_some(longest)
    }

    /// The route that the bundle's gradients can follow, as far as this rank is concerned.
    fn route(&self, bundle: &Bundle) -> Option<&'a Route> {
        let [part] = self.parts_of(bundle) else {
            return None;
        };
        let group = self.call.group();
        let suits = |route: &&Route| {
            route.suits(group, &self.queue, part.positions.len(), bundle.combine())
        };
        part.gradients.route.filter(suits)
    }

    pub fn len(&self) -> usize {
        self.parts.last().map_or(0, |part| part.positions.end)
    }
}
