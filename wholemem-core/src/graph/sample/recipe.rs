//! Checks a [`Sampling`] against a graph, and works out its steps.

use super::{SampleMethod, Sampling, Temporal};
use crate::Result;
use crate::backend::ops::graph::Rule;
use crate::graph::Schema;
use crate::graph::schema::{EdgeType, of_edge_type};
use serde::{Deserialize, Serialize};
use wholemem_comm::ensure;

/// The most nodes and draws that a batch may have in one step. Links between them are 31-bit.
pub(super) const MAX_ITEMS: u64 = 1 << 30;
/// The time of drawing without replacement grows with the square of the fan-out.
const MAX_DISTINCT: u64 = 1 << 16;
const MAX_WEIGHTED_DISTINCT: u64 = 1 << 10;
const MAX_HOPS: usize = 1 << 10;
/// Up to this many draws, every node gets a slot for each. Beyond, its draws are counted first.
const MAX_WIDTH: u64 = 64;
/// The slots of a piece where they are counted.
const PIECE_WIDTH: u64 = 8;

/// All that decides how an owner draws. Across islands, the ranks must agree on it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Recipe {
    /// By edge type and hop.
    fan_out: Vec<Vec<i64>>,
    replace: bool,
    pub labor: bool,
    weighted: bool,
    last: bool,
}

/// The draws of one hop from one edge type.
#[derive(Clone, Copy)]
pub(super) struct Step {
    pub hop: usize,
    pub edge_type: usize,
    pub rule: Rule,
    pub fan_out: u64,
    /// The slots of a piece.
    pub width: usize,
    /// The most pieces that a node needs.
    pub pieces: u64,
    pub salt: u64,
}

impl Recipe {
    pub fn new(sampling: &Sampling, schema: &Schema) -> Result<Self> {
        let has_weights = schema.edge_types.iter().any(|each| each.weighted);
        let recipe = Self {
            fan_out: fan_out_by_type(sampling, schema)?,
            replace: sampling.replace,
            labor: sampling.method == SampleMethod::Labor,
            weighted: sampling.weighted.unwrap_or(has_weights),
            last: sampling.temporal == Some(Temporal::Last),
        };
        ensure!(
            has_weights || !recipe.weighted,
            InvalidInput,
            "the graph has no weights"
        );
        ensure!(
            !(recipe.labor && recipe.last),
            InvalidInput,
            "LABOR draws at random, so it cannot take the last edges"
        );
        if recipe.labor || recipe.last {
            let name = match recipe.labor {
                true => "LABOR",
                false => "taking the last edges",
            };
            ensure!(!recipe.replace, InvalidInput, "{name} has no replacement");
            ensure!(
                !recipe.weighted,
                InvalidInput,
                "{name} does not use the graph's weights: turn `weighted` off"
            );
        }
        Ok(recipe)
    }

    pub fn hops(&self) -> usize {
        self.fan_out[0].len()
    }

    /// In order. They leave out what can draw no edge.
    pub fn steps(&self, schema: &Schema) -> Result<Vec<Step>> {
        let mut steps = Vec::new();
        for hop in 0..self.hops() {
            for (index, edge_type) in schema.edge_types.iter().enumerate() {
                if self.fan_out[index][hop] != 0 && edge_type.edges > 0 {
                    steps.push(self.step(hop, index, edge_type)?);
                }
            }
        }
        Ok(steps)
    }

    fn rule(&self, fan_out: i64, edge_type: &EdgeType) -> Rule {
        let weighted = self.weighted && edge_type.weighted;
        let takes_all = fan_out < 0 || (!self.replace && fan_out as u64 >= edge_type.max_degree);
        match weighted {
            true if takes_all => Rule::AllWeighted,
            true if self.replace => Rule::WeightedRepeated,
            true => Rule::WeightedDistinct,
            false if takes_all => Rule::All,
            false if self.replace => Rule::Repeated,
            false if self.labor => Rule::Labor,
            false if self.last && edge_type.timed => Rule::Last,
            false => Rule::Distinct,
        }
    }

    fn step(&self, hop: usize, index: usize, edge_type: &EdgeType) -> Result<Step> {
        let fan_out = self.fan_out[index][hop];
        let rule = self.rule(fan_out, edge_type);
        let fan_out = fan_out as u64;
        let (limit, kind) = match rule {
            Rule::All | Rule::AllWeighted => (u64::MAX, ""),
            Rule::Distinct => (MAX_DISTINCT, " without replacement"),
            Rule::WeightedDistinct => (MAX_WEIGHTED_DISTINCT, " by weight without replacement"),
            _ => (MAX_ITEMS, ""),
        };
        ensure!(
            fan_out <= limit,
            InvalidInput,
            "the fan-out {fan_out} exceeds the limit of {limit} draws{kind}; -1 takes all edges"
        );
        let most_draws = match rule {
            Rule::All | Rule::AllWeighted | Rule::Labor => edge_type.max_degree,
            _ => fan_out,
        };
        let width = match rule {
            Rule::WeightedDistinct => fan_out,
            // Each piece reads through the whole list, so a node should need few.
            Rule::Labor => fan_out.clamp(PIECE_WIDTH, MAX_WIDTH),
            _ if most_draws <= MAX_WIDTH => most_draws,
            _ => PIECE_WIDTH,
        };
        let salt = match rule {
            Rule::Labor => 1 << 63 | edge_type.source as u64,
            _ => (hop as u64) << 32 | index as u64,
        };
        Ok(Step {
            hop,
            edge_type: index,
            rule,
            fan_out,
            width: width as usize,
            pieces: most_draws.div_ceil(width),
            salt,
        })
    }
}

fn fan_out_by_type(sampling: &Sampling, schema: &Schema) -> Result<Vec<Vec<i64>>> {
    let mut by_type = vec![sampling.fan_out.clone(); schema.edge_types.len()];
    for (name, fan_out) in &sampling.fan_out_by_type {
        by_type[schema.edge_type(name.each_ref().map(String::as_str))?] = fan_out.clone();
    }
    let hops = by_type.iter().map(Vec::len).max().unwrap_or(0);
    ensure!(
        hops <= MAX_HOPS,
        InvalidInput,
        "{hops} hops exceed the limit of {MAX_HOPS}"
    );
    for (fan_out, edge_type) in by_type.iter().zip(&schema.edge_types) {
        let of_type = || of_edge_type(schema.name_of(edge_type));
        ensure!(
            !fan_out.is_empty() || hops == 0,
            InvalidInput,
            "the fan-out{} is missing: every edge type needs one, which may be all 0",
            of_type()
        );
        ensure!(
            fan_out.len() == hops,
            InvalidInput,
            "the fan-out{} has {} hops, but another has {hops}: every edge type needs a number \
             for each hop, which may be 0",
            of_type(),
            fan_out.len()
        );
        ensure!(
            fan_out.iter().all(|&count| count >= -1),
            InvalidInput,
            "the fan-out{} is {fan_out:?}, but each number must be 0 or more, or -1 for all",
            of_type()
        );
    }
    Ok(by_type)
}

impl std::fmt::Display for Recipe {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match &self.fan_out[..] {
            [fan_out] => write!(f, "the fan-out {fan_out:?}")?,
            by_type => write!(f, "the fan-outs {by_type:?}")?,
        }
        let options = [
            (self.replace, ", replacement"),
            (self.labor, ", LABOR"),
            (self.weighted, ", weights"),
            (self.last, ", the last edges"),
        ];
        let mut chosen = options.iter().filter(|(chosen, _)| *chosen);
        chosen.try_for_each(|(_, text)| f.write_str(text))
    }
}
