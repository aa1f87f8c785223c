//! A graph from a checkpoint, whose lists are ready to be sampled.

use super::builder::Parts;
use super::offsets::shares_of;
use super::placement::Placement;
use crate::Result;
use crate::graph::Schema;
use crate::graph::relation::{Relation, Tables};
use crate::graph::schema::{edge_table_name, node_times_name};
use crate::group::Collective;
use crate::table::TableBuilder;

/// A checkpoint, which only a later layer can read.
pub(crate) trait StoredGraph: Send + Sync {
    /// An agreement is due before and after.
    fn open(&self, call: &Collective) -> Result<Box<dyn SavedGraph>>;
}

/// A checkpoint that has been opened.
pub(crate) trait SavedGraph {
    fn schema(&self) -> &Schema;

    fn table(&self, name: String) -> TableBuilder<'static>;
}

/// Collective.
pub(super) fn load(
    call: &Collective,
    saved: &dyn SavedGraph,
    placement: &Placement,
) -> Result<Parts> {
    let schema = saved.schema().clone();
    let mut relations = Vec::new();
    for (index, edge_type) in schema.edge_types.iter().enumerate() {
        let table = |part| saved.table(edge_table_name(index, part));
        let offsets = placement.of_nodes(call, table("offsets"))?;
        let counts = shares_of(call, &offsets, edge_type.edges)?.counts;
        let of_edges = |part| placement.of_edges(call, table(part), &counts);
        let tables = Tables {
            offsets,
            entries: of_edges("entries")?,
            weights: edge_type
                .weighted
                .then(|| of_edges("weights"))
                .transpose()?,
            times: edge_type.timed.then(|| of_edges("times")).transpose()?,
        };
        relations.push(call.try_all(|| Relation::new(tables, edge_type.format))?);
    }
    let mut node_times = Vec::new();
    for (index, node_type) in schema.node_types.iter().enumerate() {
        let load = || placement.of_nodes(call, saved.table(node_times_name(index)));
        node_times.push(node_type.timed.then(load).transpose()?);
    }
    Ok(Parts {
        schema,
        relations,
        node_times,
    })
}
