//! A call that samples: by this rank alone on a one-sided layout, and otherwise with the others.

use super::forest::{Forest, Roots};
use super::recipe::{Recipe, Step};
use super::remote::Owners;
use super::sampler::Sampler;
use super::seeds::{Batch, Order};
use super::wave::{WAVE_SLOTS, Wave};
use super::{SampleSink, Sampling, Seeds};
use crate::Result;
use crate::backend::Queue;
use crate::backend::ops::graph::Rule;
use crate::graph::{Core, Graph, Schema};
use crate::group::{Collective, Group, JoinService, Operation, Options, Request};
use crate::storage::{AccessPath, Location};
use crate::table::Held;
use serde::{Deserialize, Serialize};
use std::sync::Arc;
use wholemem_comm::{ensure, error};

const MAX_WAVE_BATCHES: usize = 64;

#[derive(Serialize)]
struct SampleCall(u64);

impl std::fmt::Display for SampleCall {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "sample graph {}", self.0)
    }
}

impl Operation for SampleCall {
    fn request(&self) -> Option<Request> {
        Request::new(self.0, &())
    }

    fn agrees_in_body(&self) -> bool {
        true
    }
}

impl JoinService for Core {
    fn serve(self: Arc<Self>, group: &Group, _: &Request) -> Result<()> {
        let graph = Graph(self);
        let serve = |call: &Collective, held: Held| match held.path {
            AccessPath::Exchange => across_islands(call, &graph, group.queue(), None),
            _ => Ok(()),
        };
        group.collective(&SampleCall(graph.0.number), |_| graph.hold(), serve)
    }
}

impl Graph {
    /// For the Python package: as [`Graph::sample_into`], into the arrays of `sink`.
    #[doc(hidden)]
    pub fn sample_to(
        &self,
        batches: &[Seeds],
        sampling: &Sampling,
        sink: &mut dyn SampleSink,
        options: &Options,
    ) -> Result<()> {
        let alone = self.layout().is_one_sided();
        if sampling.temporal.is_none() {
            return self.sample_timed(batches, sampling, sink, options, alone);
        }
        let times = self.node_times_of_seeds(batches, options)?;
        self.sample_timed(&times.added_to(batches), sampling, sink, options, alone)
    }

    /// For the Python package: as [`Graph::sample_to`], but collective only if the graph needs
    /// peers. Seeds that need times have them.
    #[doc(hidden)]
    pub fn sample_for_loader(
        &self,
        batches: &[Seeds],
        sampling: &Sampling,
        sink: &mut dyn SampleSink,
        options: &Options,
    ) -> Result<()> {
        self.sample_timed(batches, sampling, sink, options, !self.needs_peers())
    }

    /// For the Python package: checks `sampling` as a call would, and gives its number of hops.
    #[doc(hidden)]
    pub fn check_sampling(&self, sampling: &Sampling) -> Result<usize> {
        let order = Order::new(self.schema(), &self.group().queue(), &[], sampling)?;
        order.recipe.steps(self.schema())?;
        Ok(order.recipe.hops())
    }

    /// Whether some lists reach this rank only through other ranks, so that sampling is collective.
    pub fn needs_peers(&self) -> bool {
        self.first_table().needs_peers()
    }

    /// Seeds that need times have them.
    fn sample_timed(
        &self,
        batches: &[Seeds],
        sampling: &Sampling,
        sink: &mut dyn SampleSink,
        options: &Options,
        alone: bool,
    ) -> Result<()> {
        let queue = self.group().queue_for(options);
        let operation = SampleCall(self.0.number);
        let prepare = || {
            let held = self.hold()?;
            ensure!(!options.padding, InvalidInput, "seeds take no padding");
            ensure!(
                !queue.is_capturing()?,
                Unsupported,
                "a sample's size varies, so it cannot be captured in a CUDA graph"
            );
            let order = Order::new(self.schema(), &queue, batches, sampling)?;
            Ok((held, order))
        };
        if alone {
            let mut run = || {
                let (_held, order) = prepare()?;
                self.sampler(queue).sample_in_place(&order, sink)
            };
            return run().map_err(|error| error.prefixed(operation));
        }
        let body = |call: &Collective, (held, order): (Held, Order)| match held.path {
            AccessPath::Exchange => across_islands(call, self, queue, Some((&order, sink))),
            _ => self.sampler(queue).sample_in_place(&order, sink),
        };
        self.group().collective(&operation, |_| prepare(), body)
    }

    fn sampler(&self, queue: Queue) -> Sampler<'_> {
        Sampler {
            schema: self.schema(),
            lists: self.0.relations.iter().map(|each| each.lists).collect(),
            queue,
            scratch: self.group().scratch(),
            counters: &self.0.counters,
            is_pinned: queue.is_gpu() && self.location() == Location::Host,
            owners: None,
        }
    }
}

/// The most slots that a batch of `seeds` can need. For LABOR it is the usual number.
fn slots_for(seeds: usize, steps: &[Step]) -> u64 {
    let per_node = |step: &Step| match step.rule {
        Rule::Labor => 2 * step.fan_out.max(step.width as u64),
        _ => step.pieces * step.width as u64,
    };
    let mut frontier = seeds.max(1) as u64;
    let mut slots = frontier;
    for hop in steps.chunk_by(|a, b| a.hop == b.hop) {
        frontier = frontier.saturating_mul(hop.iter().map(per_node).sum());
        slots = slots.saturating_add(frontier);
    }
    slots
}

/// Takes the next wave off the front of `batches`. Each of a wave's batches gets as much room as
/// the largest needs.
fn next_wave<'b, 'a>(batches: &mut &'b [Batch<'a>], steps: &[Step]) -> &'b [Batch<'a>] {
    let mut len = 0;
    let mut most_seeds = 0;
    for batch in batches.iter().take(MAX_WAVE_BATCHES) {
        most_seeds = batch.len().max(most_seeds);
        if len > 0 && slots_for(most_seeds, steps) > WAVE_SLOTS / (len as u64 + 1) {
            break;
        }
        len += 1;
    }
    let (wave, rest) = batches.split_at(len);
    *batches = rest;
    wave
}

impl Sampler<'_> {
    pub(super) fn sample_in_place(&self, order: &Order, sink: &mut dyn SampleSink) -> Result<()> {
        let recipe = &order.recipe;
        let steps = recipe.steps(self.schema)?;
        let mut rest = &order.batches[..];
        while !rest.is_empty() {
            let batches = next_wave(&mut rest, &steps);
            let roots = batches.iter().map(|batch| &batch.roots);
            let forest = Forest::new(self, roots.clone(), roots, recipe.labor)?;
            let wave = Wave::sample(
                self,
                &forest,
                batches,
                order.disjoint,
                &steps,
                recipe.hops(),
            )?;
            wave.emit(sink)?;
            if !rest.is_empty() {
                self.queue.deadline().check_interrupt()?;
            }
        }
        Ok(())
    }
}

/// What a rank tells the others before each wave.
#[derive(Serialize, Deserialize)]
struct Notice {
    /// Absent on a rank that only serves the others.
    recipe: Option<Recipe>,
    roots: Vec<Roots>,
    has_more: bool,
}

fn agreed_recipe(notices: &[Notice]) -> Result<&Recipe> {
    let recipes = notices.iter().map(|notice| notice.recipe.as_ref());
    let mut recipes = (0..)
        .zip(recipes)
        .filter_map(|(rank, recipe)| Some((rank, recipe?)));
    let (first_rank, first) = recipes
        .next()
        .ok_or_else(|| error!(Mismatch, "no rank samples"))?;
    for (rank, recipe) in recipes {
        ensure!(
            recipe == first,
            Mismatch,
            "rank {first_rank} samples with {first}, but rank {rank} with {recipe}"
        );
    }
    Ok(first)
}

/// Samples this rank's order, if it has one, and draws for the others for as long as any has
/// batches. An agreement is due before and after.
fn across_islands(
    call: &Collective,
    graph: &Graph,
    queue: Queue,
    mut own: Option<(&Order, &mut dyn SampleSink)>,
) -> Result<()> {
    let schema: &Schema = graph.schema();
    let sampler = Sampler {
        owners: Some(Owners {
            call,
            graph: &graph.0,
        }),
        ..graph.sampler(queue)
    };
    let order = own.as_ref().map(|(order, _)| *order);
    let own_steps = order.map_or(Ok(Vec::new()), |order| order.recipe.steps(schema))?;
    let disjoint = order.is_some_and(|order| order.disjoint);
    let mut rest = order.map_or(&[][..], |order| &order.batches);
    loop {
        let batches = next_wave(&mut rest, &own_steps);
        let own_roots = batches.iter().map(|batch| &batch.roots);
        let notices = call.all_gather(&Notice {
            recipe: order.map(|order| order.recipe.clone()),
            roots: own_roots.clone().cloned().collect(),
            has_more: !rest.is_empty(),
        })?;
        call.expect_agreement();

        let recipe = agreed_recipe(&notices)?;
        let steps = recipe.steps(schema)?;
        let all_roots = notices.iter().flat_map(|notice| &notice.roots);
        let forest = Forest::new(&sampler, all_roots, own_roots, recipe.labor)?;
        let wave = Wave::sample(&sampler, &forest, batches, disjoint, &steps, recipe.hops())?;
        if let Some((_, sink)) = &mut own {
            wave.emit(*sink)?;
        }
        if !notices.iter().any(|notice| notice.has_more) {
            return Ok(());
        }
    }
}
