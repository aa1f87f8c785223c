//! What a graph is, apart from its memory.
//!
//! Checkpoints store a [`Schema`] and name their tables as here, so these names must not change.

use crate::Result;
use crate::backend::ops::graph::EntryFormat;
use serde::{Deserialize, Serialize};
use wholemem_comm::error;

/// The name of the one edge type of a graph without types. Its node type's name is empty too.
pub(super) const NO_EDGE_TYPE: [&str; 3] = ["", "", ""];

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Schema {
    pub(super) node_types: Vec<NodeType>,
    pub(super) edge_types: Vec<EdgeType>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct NodeType {
    pub name: String,
    pub nodes: u64,
    pub timed: bool,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct EdgeType {
    /// The index of a node type, as is `target`.
    pub source: usize,
    pub relation: String,
    pub target: usize,
    pub edges: u64,
    pub max_degree: u64,
    pub weighted: bool,
    /// Whether the edges have times: their own, or those of their sources.
    pub timed: bool,
    pub format: EntryFormat,
}

pub(super) fn edge_table_name(edge_type: usize, part: &str) -> String {
    format!("edges {edge_type}: {part}")
}

pub(super) fn node_times_name(node_type: usize) -> String {
    format!("nodes {node_type}: times")
}

/// Follows a noun in a message: nothing in a graph without types, or else ` of "user"`.
pub(super) fn of_node_type(name: &str) -> String {
    match name {
        "" => String::new(),
        _ => format!(" of {name:?}"),
    }
}

/// As [`of_node_type`].
pub(super) fn of_edge_type(name: [&str; 3]) -> String {
    let [source, relation, target] = name;
    match name {
        NO_EDGE_TYPE => String::new(),
        _ => format!(" of {:?}", (source, relation, target)),
    }
}

impl Schema {
    pub(super) fn name_of<'a>(&'a self, edge_type: &'a EdgeType) -> [&'a str; 3] {
        let source = &self.node_types[edge_type.source].name;
        let target = &self.node_types[edge_type.target].name;
        [source, &edge_type.relation, target]
    }

    pub(super) fn node_type(&self, name: &str) -> Result<usize> {
        let names = self.node_types.iter().map(|each| each.name.as_str());
        find("node", name, "", names)
    }

    pub(super) fn edge_type(&self, name: [&str; 3]) -> Result<usize> {
        let names = self.edge_types.iter().map(|each| self.name_of(each).into());
        find::<(&str, &str, &str)>("edge", name.into(), NO_EDGE_TYPE.into(), names)
    }
}

/// The index of `name` among the `names` of a graph's types. `unnamed` stands for no type.
fn find<Name: PartialEq + std::fmt::Debug>(
    kind: &str,
    name: Name,
    unnamed: Name,
    names: impl Iterator<Item = Name> + Clone,
) -> Result<usize> {
    if let Some(index) = names.clone().position(|other| other == name) {
        return Ok(index);
    }
    let names: Vec<Name> = names.collect();
    let problem = if name == unnamed {
        format!("the graph has types, so name one of its {kind} types {names:?}")
    } else if names == [unnamed] {
        format!("the graph has no types, so it has no {kind} type {name:?}")
    } else {
        format!("the graph has no {kind} type {name:?}, only {names:?}")
    };
    Err(error!(InvalidInput, "{problem}"))
}
