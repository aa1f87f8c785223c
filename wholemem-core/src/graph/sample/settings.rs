//! How to sample.

use crate::base::named;

/// How neighbours are chosen.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum SampleMethod {
    /// Each node draws its own: all alike, or by weight.
    #[default]
    Uniform,
    /// LABOR-0. Each neighbour gets one random number, for all the hops and batches of a seed, so
    /// nodes tend to keep the same neighbours. The fan-out is the expected number that each keeps.
    Labor,
}

/// Which of the edges that are early enough are drawn.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Temporal {
    /// Any of them, as without times.
    Uniform,
    /// The latest.
    Last,
}

named!(SampleMethod, "method": Uniform "uniform", Labor "labor");
named!(Temporal, "temporal strategy": Uniform "uniform", Last "last");

/// How [`Graph::sample`](crate::graph::Graph::sample) draws.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Sampling {
    pub(super) fan_out: Vec<i64>,
    pub(super) fan_out_by_type: Vec<([String; 3], Vec<i64>)>,
    pub(super) seed: Option<u64>,
    pub(super) batch_number: u64,
    pub(super) replace: bool,
    pub(super) method: SampleMethod,
    pub(super) weighted: Option<bool>,
    pub(super) temporal: Option<Temporal>,
    pub(super) disjoint: bool,
}

impl Sampling {
    /// For each hop, the incoming edges to draw for each node. -1 stands for all.
    pub fn new(fan_out: &[i64]) -> Self {
        Self {
            fan_out: fan_out.into(),
            ..Self::default()
        }
    }

    /// Another fan-out for one edge type.
    pub fn fan_out_of(mut self, edge_type: [&str; 3], fan_out: &[i64]) -> Self {
        let name = edge_type.map(String::from);
        self.fan_out_by_type.push((name, fan_out.into()));
        self
    }

    /// The same seed gives the same sample on any device, layout and number of ranks. Without one,
    /// each call draws afresh.
    pub fn seed(mut self, seed: u64) -> Self {
        self.seed = Some(seed);
        self
    }

    /// The number of a call's first batch, 0 by default. The next have the next numbers. Under one
    /// seed, each number has draws of its own, except with [`SampleMethod::Labor`].
    pub fn batch_number(mut self, number: u64) -> Self {
        self.batch_number = number;
        self
    }

    /// With replacement, a node that has any edge to draw gets exactly the fan-out.
    pub fn replace(mut self, replace: bool) -> Self {
        self.replace = replace;
        self
    }

    /// The default is [`SampleMethod::Uniform`].
    pub fn method(mut self, method: SampleMethod) -> Self {
        self.method = method;
        self
    }

    /// Whether edges are drawn by their weights. By default they are, if they have any.
    pub fn weighted(mut self, weighted: bool) -> Self {
        self.weighted = Some(weighted);
        self
    }

    /// Draws, at every hop, only edges that are no later than their seed. A seed without a time has
    /// its node's. Seeds with times are sampled so by default. It makes the sample disjoint.
    pub fn temporal(mut self, temporal: Temporal) -> Self {
        self.temporal = Some(temporal);
        self
    }

    /// Whether each seed gets a subgraph of its own, so that a node may be listed once for each.
    pub fn disjoint(mut self, disjoint: bool) -> Self {
        self.disjoint = disjoint;
        self
    }
}
