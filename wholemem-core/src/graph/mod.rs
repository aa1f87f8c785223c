//! Graphs in CSC order, whose neighbour lists lie in tables, and the sampling of them.

mod build;
mod relation;
mod sample;
mod schema;
mod stats;

pub(crate) use build::{EdgeArrays, EdgeReader, EdgeSource, SavedGraph, StoredEdges, StoredGraph};
pub use build::{Edges, GraphBuilder};
pub use sample::{
    Padding, Sample, SampleMethod, SampleSink, SampleSizes, SampledEdges, SampledNodes, Sampling,
    Seeds, Temporal, append_unique, draw_positions,
};
pub(crate) use schema::Schema;
pub use stats::GraphStats;

use crate::Result;
use crate::group::Group;
use crate::storage::{Layout, Location};
use crate::table::{Held, Table};
use relation::Relation;
use stats::Counters;
use std::sync::Arc;
use wholemem_comm::ensure;

/// One rank's handle on a graph, which never changes. Clones share it.
///
/// Each node has the list of the edges that lead into it, and each list has one owner.
#[derive(Clone)]
pub struct Graph(Arc<Core>);

struct Core {
    /// What all ranks know it by.
    number: u64,
    schema: Schema,
    /// By edge type. There is at least one.
    relations: Vec<Relation>,
    /// By node type.
    node_times: Vec<Option<Table>>,
    counters: Arc<Counters>,
}

impl Graph {
    /// The nodes of all types.
    pub fn num_nodes(&self) -> u64 {
        self.node_types().iter().map(|(_, nodes)| nodes).sum()
    }

    /// The edges of all types.
    pub fn num_edges(&self) -> u64 {
        self.edge_types().iter().map(|(_, edges)| edges).sum()
    }

    /// Each type's name and number of nodes, in the order of the names. A graph without types has
    /// one, whose name is empty.
    pub fn node_types(&self) -> Vec<(&str, u64)> {
        let types = self.0.schema.node_types.iter();
        types.map(|each| (each.name.as_str(), each.nodes)).collect()
    }

    /// As [`Graph::node_types`]. An edge type's name is its source type, relation and target type.
    pub fn edge_types(&self) -> Vec<([&str; 3], u64)> {
        let schema = &self.0.schema;
        let types = schema.edge_types.iter();
        types
            .map(|each| (schema.name_of(each), each.edges))
            .collect()
    }

    /// Each node's number of incoming edges, in a graph without types. Collective unless the layout
    /// is one-sided.
    pub fn degrees(&self) -> Result<Vec<i64>> {
        self.degrees_of(schema::NO_EDGE_TYPE)
    }

    /// As [`Graph::degrees`], for the targets of one edge type.
    pub fn degrees_of(&self, edge_type: [&str; 3]) -> Result<Vec<i64>> {
        let index = self.0.schema.edge_type(edge_type)?;
        self.check_open()?;
        let offsets = &self.0.relations[index].tables.offsets;
        let mut degrees: Vec<i64> = offsets.gather_ranges(&[0], &[offsets.rows() as i64])?;
        let mut end = self.0.schema.edge_types[index].edges as i64;
        for entry in degrees.iter_mut().rev() {
            let begin = *entry;
            *entry = end - begin;
            end = begin;
        }
        Ok(degrees)
    }

    /// The layout of its tables, which is never [`Layout::Auto`].
    pub fn layout(&self) -> Layout {
        self.first_table().layout()
    }

    /// Where its tables lie.
    pub fn location(&self) -> Location {
        self.first_table().location()
    }

    /// The group that it was made on.
    pub fn group(&self) -> &Group {
        self.first_table().group()
    }

    /// Frees the graph's memory. Later calls fail. Collective.
    pub fn close(&self) -> Result<()> {
        self.tables()
            .iter()
            .try_for_each(|(_, table)| table.close())
    }

    pub(crate) fn schema(&self) -> &Schema {
        &self.0.schema
    }

    /// Its tables, with their names in a checkpoint. [`Graph::first_table`] comes first.
    pub(crate) fn tables(&self) -> Vec<(String, &Table)> {
        let mut tables = Vec::new();
        for (edge_type, relation) in self.0.relations.iter().enumerate() {
            for (part, table) in relation.tables.parts() {
                tables.push((schema::edge_table_name(edge_type, part), table));
            }
        }
        for (node_type, times) in self.0.node_times.iter().enumerate() {
            if let Some(times) = times {
                tables.push((schema::node_times_name(node_type), times));
            }
        }
        tables
    }

    /// The table that stands for all of them. It is the first to be closed.
    fn first_table(&self) -> &Table {
        &self.0.relations[0].tables.offsets
    }

    pub(crate) fn check_open(&self) -> Result<()> {
        let is_closed = self.first_table().is_closed();
        ensure!(!is_closed, InvalidInput, "the graph is closed");
        Ok(())
    }

    /// Keeps other threads from closing the graph.
    fn hold(&self) -> Result<Held> {
        self.check_open()?;
        self.first_table().hold_for_reading()
    }
}

impl std::fmt::Debug for Graph {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(
            f,
            "graph {} ({} nodes, {} edges)",
            self.0.number,
            self.num_nodes(),
            self.num_edges()
        )
    }
}
