//! The settings of a new graph, and the call that makes it.

use super::Edges;
use super::placement::Placement;
use super::saved::{self, SavedGraph, StoredGraph};
use super::types::{Given, Opened};
use crate::Result;
use crate::backend::Array;
use crate::base::Partition;
use crate::graph::relation::Relation;
use crate::graph::schema::NO_EDGE_TYPE;
use crate::graph::{Core, Graph, Schema};
use crate::group::{Collective, Group};
use crate::storage::{Layout, Location};
use crate::table::Table;
use std::sync::Arc;
use wholemem_comm::{Named, ensure};

/// The settings of a graph that is about to be made. Every rank gives the same.
#[must_use]
pub struct GraphBuilder<'a> {
    given: Given<'a>,
    stored: Option<Box<dyn StoredGraph>>,
    placement: Placement,
}

enum Prepared<'a> {
    Given(Opened<'a>),
    Saved(Box<dyn SavedGraph>),
}

/// What a graph is made of.
pub(super) struct Parts {
    pub schema: Schema,
    pub relations: Vec<Relation>,
    pub node_times: Vec<Option<Table>>,
}

impl<'a> GraphBuilder<'a> {
    /// A graph without types.
    pub fn from_edges(edges: Edges<'a>) -> Self {
        Self::typed([(NO_EDGE_TYPE, edges)])
    }

    /// A graph with these edge types, each named by its source type, relation and target type. The
    /// nodes of each type count from 0.
    pub fn typed<'n>(edges: impl IntoIterator<Item = ([&'n str; 3], Edges<'a>)>) -> Self {
        let mut given = Given::default();
        for (name, edges) in edges {
            given.edges.push((name.map(String::from), edges));
        }
        given.edges.sort_by(|(a, _), (b, _)| a.cmp(b));
        Self {
            given,
            stored: None,
            placement: Placement::default(),
        }
    }

    pub(crate) fn from_stored(stored: impl StoredGraph + 'static) -> Self {
        Self {
            stored: Some(Box::new(stored)),
            ..Self::typed([])
        }
    }

    /// By default, the nodes end with the greatest that has an edge.
    pub fn num_nodes(self, nodes: u64) -> Self {
        self.num_nodes_of("", nodes)
    }

    /// As [`GraphBuilder::num_nodes`], for one node type.
    pub fn num_nodes_of(mut self, node_type: &str, nodes: u64) -> Self {
        self.given.num_nodes.insert(node_type.into(), nodes);
        self
    }

    /// An integer time for each node, whole on every rank. An edge has the time of its source.
    pub fn node_times(self, times: impl Into<Array<'a>>) -> Self {
        self.node_times_of("", times)
    }

    /// As [`GraphBuilder::node_times`], for one node type.
    pub fn node_times_of(mut self, node_type: &str, times: impl Into<Array<'a>>) -> Self {
        self.given.node_times.insert(node_type.into(), times.into());
        self
    }

    /// The default is [`Layout::Auto`].
    pub fn layout(mut self, layout: Layout) -> Self {
        self.placement.layout = layout;
        self
    }

    /// The default is the GPU if the group has one, and otherwise the host.
    pub fn location(mut self, location: Location) -> Self {
        self.placement.location = Some(location);
        self
    }

    /// Which rank owns which nodes, with the edges into them: even shares by default, or counts.
    pub fn partition(mut self, partition: Partition) -> Self {
        self.placement.partition = partition;
        self
    }

    /// Makes the graph. Collective: if it fails on one rank, it fails on all.
    pub fn build(self, group: &Group) -> Result<Graph> {
        group.collective(
            &Named("create a graph"),
            |call| self.prepare(call),
            |call, prepared| self.create(call, prepared),
        )
    }

    fn prepare(&self, call: &Collective) -> Result<Prepared<'a>> {
        call.group().queue().preload_sampling()?;
        let Some(stored) = &self.stored else {
            let opened = self.given.open(call)?;
            self.placement.check(&opened.schema)?;
            return Ok(Prepared::Given(opened));
        };
        ensure!(
            self.given.num_nodes.is_empty() && self.given.node_times.is_empty(),
            InvalidInput,
            "a saved graph brings its own nodes and times"
        );
        let saved = stored.open(call)?;
        self.placement.check(saved.schema())?;
        Ok(Prepared::Saved(saved))
    }

    fn create(&self, call: &Collective, prepared: Prepared) -> Result<Graph> {
        let parts = match prepared {
            Prepared::Given(opened) => opened.build(call, &self.placement)?,
            Prepared::Saved(saved) => saved::load(call, &*saved, &self.placement)?,
        };
        let core = Arc::new(Core {
            number: call.new_number()?,
            schema: parts.schema,
            relations: parts.relations,
            node_times: parts.node_times,
            counters: Arc::default(),
        });
        call.group().register(core.number, &core);
        Ok(Graph(core))
    }
}
