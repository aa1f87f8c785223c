//! Where a graph's tables lie.

use crate::Result;
use crate::base::Partition;
use crate::graph::Schema;
use crate::group::Collective;
use crate::storage::{Layout, Location};
use crate::table::{Table, TableBuilder};
use wholemem_comm::ensure;

#[derive(Default)]
pub(super) struct Placement {
    pub layout: Layout,
    pub location: Option<Location>,
    /// Of the nodes.
    pub partition: Partition,
}

impl Placement {
    pub fn check(&self, schema: &Schema) -> Result<()> {
        ensure!(
            self.location != Some(Location::File),
            Unsupported,
            "a graph lies in memory, not in files"
        );
        ensure!(
            !matches!(self.partition, Partition::RoundRobin(_)),
            Unsupported,
            "each rank owns one range of a graph's nodes, so it takes no round-robin partition"
        );
        ensure!(
            self.partition == Partition::Even || schema.node_types.len() == 1,
            Unsupported,
            "one list of counts cannot partition several node types"
        );
        Ok(())
    }

    /// A table with a row for each node. Collective.
    pub fn of_nodes(&self, call: &Collective, table: TableBuilder) -> Result<Table> {
        self.build(call, table.partition(self.partition.clone()))
    }

    /// A table with a row for each edge, of which the ranks own `counts`. Collective.
    pub fn of_edges(
        &self,
        call: &Collective,
        table: TableBuilder,
        counts: &[u64],
    ) -> Result<Table> {
        self.build(call, table.partition(Partition::Counts(counts.into())))
    }

    fn build(&self, call: &Collective, mut table: TableBuilder) -> Result<Table> {
        if let Some(location) = self.location {
            table = table.location(location);
        }
        table.layout(self.layout).build_in(call)
    }
}
