//! Works out a graph's node and edge types from what the caller gives, and builds each.

use super::Edges;
use super::builder::Parts;
use super::edges::Input;
use super::placement::Placement;
use super::sort::Sorter;
use super::survey::{End, Surveyed, check_same_on_all_ranks, survey};
use crate::Result;
use crate::backend::Array;
use crate::base::{DType, MAX_ROWS};
use crate::graph::Schema;
use crate::graph::schema::{EdgeType, NO_EDGE_TYPE, NodeType, of_edge_type, of_node_type};
use crate::group::Collective;
use crate::table::TableBuilder;
use serde::Serialize;
use std::collections::{BTreeMap, BTreeSet};
use wholemem_comm::{Description, ensure, error};

#[derive(Default)]
pub(super) struct Given<'a> {
    /// In the order of their names, so that the caller's order changes no sample.
    pub edges: Vec<([String; 3], Edges<'a>)>,
    pub num_nodes: BTreeMap<String, u64>,
    pub node_times: BTreeMap<String, Array<'a>>,
}

pub(super) struct Opened<'a> {
    /// Without any of its counts.
    pub schema: Schema,
    /// By edge type.
    inputs: Vec<Input<'a>>,
    /// By node type: the number of nodes, unless it is left to the edges.
    num_nodes: Vec<Option<u64>>,
    node_times: Vec<Option<Array<'a>>>,
}

/// All that the ranks must agree on before they read the edges.
#[derive(Serialize)]
struct Creation<'a> {
    schema: &'a Schema,
    num_nodes: &'a [Option<u64>],
    /// By edge type, how the edges are given.
    inputs: Vec<String>,
}

impl std::fmt::Display for Creation<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "create a graph")?;
        if let [Some(nodes)] = self.num_nodes {
            write!(f, " of {nodes} nodes")?;
        }
        match &self.inputs[..] {
            [input] => write!(f, " from {input}"),
            inputs => write!(f, " with {} edge types", inputs.len()),
        }
    }
}

fn describe(input: &Input) -> String {
    let source = &input.source;
    let kinds = [
        (input.is_part, "each rank's "),
        (input.undirected, "undirected "),
        (source.has_weights(), "weighted "),
        (source.has_times(), "timed "),
        (input.offsets.is_some(), "CSC "),
    ];
    let kinds = kinds.iter().filter(|(applies, _)| *applies);
    let kinds: String = kinds.map(|(_, word)| *word).collect();
    match source.fingerprint() {
        0 => format!("{kinds}edges"),
        fingerprint => format!("{kinds}edges in files with the fingerprint {fingerprint:x}"),
    }
}

impl<'a> Given<'a> {
    /// Checks all that needs no pass over the edges, and describes the call by it.
    pub fn open(&self, call: &Collective) -> Result<Opened<'a>> {
        let mut opened = Opened {
            schema: Schema::default(),
            inputs: Vec::new(),
            num_nodes: Vec::new(),
            node_times: Vec::new(),
        };
        for name in self.node_type_names()? {
            let times = self.node_times.get(name).copied();
            opened.schema.node_types.push(NodeType {
                name: name.into(),
                nodes: 0,
                timed: times.is_some(),
            });
            opened.num_nodes.push(None);
            opened.node_times.push(times);
            let index = opened.num_nodes.len() - 1;
            if let Some(&nodes) = self.num_nodes.get(name) {
                opened.set_num_nodes(index, nodes, "the number of nodes is")?;
            }
            if let Some(times) = times {
                times.check_integers("node times", &call.group().queue())?;
                opened.set_num_nodes(index, times.len() as u64, "the node times are for")?;
            }
        }
        for (name, edges) in &self.edges {
            let name = name.each_ref().map(String::as_str);
            let added = edges
                .open(call.group())
                .and_then(|input| opened.add(name, input));
            in_edge_type(name, added)?;
        }
        call.describe_as(Description::of(&Creation {
            schema: &opened.schema,
            num_nodes: &opened.num_nodes,
            inputs: opened.inputs.iter().map(describe).collect(),
        }));
        Ok(opened)
    }

    fn node_type_names(&self) -> Result<BTreeSet<&str>> {
        ensure!(
            !self.edges.is_empty(),
            InvalidInput,
            "a graph needs at least one edge type"
        );
        let mut names = BTreeSet::new();
        for ([source, _, target], _) in &self.edges {
            names.extend([source.as_str(), target]);
        }
        let with_edges = names.clone();
        names.extend(self.num_nodes.keys().map(String::as_str));
        names.extend(self.node_times.keys().map(String::as_str));
        let has_no_types = names.len() == 1 && self.edges.len() == 1;
        ensure!(
            !names.contains("") || (has_no_types && self.edges[0].0 == NO_EDGE_TYPE),
            InvalidInput,
            "give the edges, the numbers of nodes and the node times all by type, or none of them"
        );
        check_spelling("number of nodes", &self.num_nodes, &with_edges, |_| false)?;
        let is_counted = |name: &str| self.num_nodes.contains_key(name);
        check_spelling("node times", &self.node_times, &with_edges, is_counted)?;
        Ok(names)
    }
}

/// A type without edges may be a misspelling of one that `given` leaves out, unless it `is_known`.
fn check_spelling<T>(
    what: &str,
    given: &BTreeMap<String, T>,
    with_edges: &BTreeSet<&str>,
    is_known: impl Fn(&str) -> bool,
) -> Result<()> {
    let is_new = |name: &&String| !with_edges.contains(name.as_str()) && !is_known(name);
    let left_out = with_edges.iter().find(|&&name| !given.contains_key(name));
    match (given.keys().find(is_new), left_out) {
        (Some(new), Some(left_out)) => Err(error!(
            InvalidInput,
            "{new:?} has no edges, but is given the {what}, and {left_out:?} is not: if that is no \
             misspelling, give the number of nodes of every type"
        )),
        _ => Ok(()),
    }
}

/// Names the edge type in an error, if the graph has types.
fn in_edge_type<T>(name: [&str; 3], outcome: Result<T>) -> Result<T> {
    outcome.map_err(|error| match name {
        NO_EDGE_TYPE => error,
        _ => error.prefixed(format_args!("the edges{}", of_edge_type(name))),
    })
}

impl<'a> Opened<'a> {
    /// `claim` is what says so, as the start of a clause that ends with the number.
    fn set_num_nodes(&mut self, node_type: usize, nodes: u64, claim: &str) -> Result<()> {
        let of_type = of_node_type(&self.schema.node_types[node_type].name);
        ensure!(
            nodes <= MAX_ROWS,
            InvalidInput,
            "{nodes} nodes{of_type} exceed the limit of {MAX_ROWS}"
        );
        let known = *self.num_nodes[node_type].get_or_insert(nodes);
        ensure!(
            known == nodes,
            InvalidInput,
            "there are {known} nodes{of_type}, but {claim} {nodes}"
        );
        Ok(())
    }

    fn add(&mut self, name: [&str; 3], input: Input<'a>) -> Result<()> {
        let is_new = self.schema.edge_type(name).is_err();
        ensure!(is_new, InvalidInput, "they are given twice");
        let source = self.schema.node_type(name[0])?;
        let target = self.schema.node_type(name[2])?;
        ensure!(
            !input.undirected || source == target,
            InvalidInput,
            "edges between two node types cannot be undirected: give their reverses a type"
        );
        ensure!(
            !input.source.has_times() || self.node_times.iter().all(Option::is_none),
            InvalidInput,
            "a graph has times on its nodes or on its edges, not on both"
        );
        if let Some(offsets) = input.offsets {
            self.set_num_nodes(target, offsets.len() as u64 - 1, "the offsets are for")?;
        }
        self.schema.edge_types.push(EdgeType {
            source,
            relation: name[1].into(),
            target,
            weighted: input.source.has_weights(),
            timed: input.source.has_times() || self.node_times[source].is_some(),
            ..EdgeType::default()
        });
        self.inputs.push(input);
        Ok(())
    }

    /// Checks the edges of every type, and counts the nodes. Collective.
    fn survey(&mut self, call: &Collective) -> Result<Vec<Surveyed>> {
        let end = |node_type: usize| End {
            nodes: self.num_nodes[node_type],
            of_type: of_node_type(&self.schema.node_types[node_type].name),
        };
        let mut needed = vec![0; self.num_nodes.len()];
        let mut surveys = Vec::new();
        for (edge_type, input) in self.schema.edge_types.iter().zip(&self.inputs) {
            let EdgeType { source, target, .. } = *edge_type;
            check_same_on_all_ranks(call, "offsets", input.offsets)?;
            let surveyed = survey(call, input, &end(source), &end(target));
            let surveyed = in_edge_type(self.schema.name_of(edge_type), surveyed)?;
            needed[source] = surveyed.source_nodes.max(needed[source]);
            needed[target] = surveyed.target_nodes.max(needed[target]);
            surveys.push(surveyed);
        }
        for (index, node_type) in self.schema.node_types.iter_mut().enumerate() {
            check_same_on_all_ranks(call, "node times", self.node_times[index])?;
            node_type.nodes = self.num_nodes[index].unwrap_or(needed[index]);
        }
        Ok(surveys)
    }

    /// Collective.
    pub fn build(mut self, call: &Collective, placement: &Placement) -> Result<Parts> {
        let surveys = self.survey(call)?;
        let mut schema = self.schema.clone();
        let mut relations = Vec::new();
        for (index, edge_type) in self.schema.edge_types.iter().enumerate() {
            let sorter = Sorter {
                call,
                placement,
                input: &self.inputs[index],
                surveyed: &surveys[index],
                source_nodes: schema.node_types[edge_type.source].nodes,
                target_nodes: schema.node_types[edge_type.target].nodes,
                node_times: self.node_times[edge_type.source],
            };
            let relation = sorter.run(&mut schema.edge_types[index]);
            relations.push(in_edge_type(self.schema.name_of(edge_type), relation)?);
        }
        let copy = |times: Array| {
            let table = TableBuilder::from_array(&[times.len() as u64], times);
            placement.of_nodes(call, table.dtype(DType::I64))
        };
        let mut node_times = Vec::new();
        for times in &self.node_times {
            node_times.push(times.map(copy).transpose()?);
        }
        Ok(Parts {
            schema,
            relations,
            node_times,
        })
    }
}
