//! Sorts the edges of one type into their owners' lists.

use super::edges::Input;
use super::offsets::{Shares, shares_of};
use super::passes::{Delivery, Stage};
use super::placement::Placement;
use super::survey::Surveyed;
use crate::Result;
use crate::backend::ops::graph::{
    CountEdges, EntryFormat, OwnLists, PerBatch, PlaceEdges, RunningSum, SortLists, SumWeights,
    Totals,
};
use crate::backend::{Array, Queue};
use crate::base::DType;
use crate::graph::relation::{Relation, Tables, shard_of};
use crate::graph::schema::EdgeType;
use crate::group::Collective;
use crate::memory::SpanMut;
use crate::table::{Table, TableBuilder};
use wholemem_comm::ensure;

pub(super) struct Sorter<'a> {
    pub call: &'a Collective<'a>,
    pub placement: &'a Placement,
    pub input: &'a Input<'a>,
    pub surveyed: &'a Surveyed,
    pub source_nodes: u64,
    pub target_nodes: u64,
    /// The times of the source type's nodes.
    pub node_times: Option<Array<'a>>,
}

impl Sorter<'_> {
    /// Builds the lists, and completes `edge_type`. Collective.
    pub fn run(&self, edge_type: &mut EdgeType) -> Result<Relation> {
        let call = self.call;
        let edges = self.surveyed.given << u8::from(self.input.undirected);
        let needs_sort = self.input.offsets.is_none() || edge_type.timed;
        let format = EntryFormat {
            source_words: EntryFormat::words_below(self.source_nodes),
            id_words: match needs_sort {
                true => EntryFormat::words_below(edges),
                false => 0,
            },
        };
        let (offsets, shares) = match self.input.offsets {
            Some(given) => self.copy_offsets(given)?,
            None => self.count_edges()?,
        };
        edge_type.edges = edges;
        edge_type.max_degree = shares.max_degree;
        edge_type.format = format;

        let of_edges = |shape: &[u64], dtype| {
            let table = TableBuilder::new(shape, dtype);
            self.placement.of_edges(call, table, &shares.counts)
        };
        let words = |wanted: bool| wanted.then(|| of_edges(&[edges], DType::I64)).transpose();
        let tables = Tables {
            offsets,
            entries: of_edges(&[edges, format.words() as u64], DType::I32)?,
            weights: words(edge_type.weighted)?,
            times: words(edge_type.timed)?,
        };
        let delivery = self.delivery(&tables.offsets)?;
        let queue = delivery.queue;
        let lists = call.try_all(|| tables.lists_of(call.group().rank(), format))?;
        self.place_edges(&delivery, lists)?;
        call.try_all(|| {
            if needs_sort {
                queue.run(&SortLists(lists))?;
            }
            if edge_type.weighted {
                queue.run(&SumWeights(lists))?;
            }
            queue.drain()?;
            Relation::new(tables, format)
        })
    }

    /// Host memory is built by the CPU: a GPU would write it at random over PCIe.
    fn delivery<'d>(&'d self, offsets: &'d Table) -> Result<Delivery<'d>> {
        let queue = self.call.group().queue();
        let on_host = offsets.hold_for_reading()?.on_host();
        Ok(Delivery {
            call: self.call,
            input: self.input,
            first_id: self.surveyed.first_id,
            given: self.surveyed.given,
            owners: &offsets.spec().shards,
            queue: if on_host { queue.host() } else { queue },
        })
    }

    fn copy_offsets(&self, given: Array) -> Result<(Table, Shares)> {
        let call = self.call;
        let edges = self.surveyed.given;
        let nodes = given.len() - 1;
        call.try_all(|| {
            let last = given.rows(nodes..nodes + 1, 1);
            let last: i64 = call.group().queue().cast_to_vec(last)?[0];
            ensure!(
                last == edges as i64,
                InvalidInput,
                "the offsets end at {last}, but there are {edges} sources"
            );
            Ok(())
        })?;
        let table = TableBuilder::from_array(&[nodes as u64], given.rows(0..nodes, 1));
        let offsets = self.placement.of_nodes(call, table.dtype(DType::I64))?;
        let shares = shares_of(call, &offsets, edges)?;
        Ok((offsets, shares))
    }

    /// Gives a table of where each list ends.
    fn count_edges(&self) -> Result<(Table, Shares)> {
        let call = self.call;
        let rank = call.group().rank();
        let zeros = TableBuilder::new(&[self.target_nodes], DType::I64);
        let offsets = self.placement.of_nodes(call, zeros)?;
        let degrees = call.try_all(|| shard_of(Some(&offsets), rank))?;
        let delivery = self.delivery(&offsets)?;
        let queue = delivery.queue;
        delivery.run("counting", |edges| {
            queue.run(&CountEdges {
                targets: edges.targets,
                degrees,
                first_node: delivery.owners.starts[rank],
            })
        })?;

        let own = call.try_all(|| self.sum(&queue, degrees, None))?;
        let counts = call.all_gather(&own.sum)?;
        let first_edge = counts[..rank].iter().sum();
        call.try_all(|| self.sum(&queue, degrees, Some(first_edge)))?;
        let max_degree = call.maximum(own.greatest)?;
        Ok((offsets, Shares { counts, max_degree }))
    }

    /// With a `start`, the degrees become running sums.
    fn sum(&self, queue: &Queue, degrees: SpanMut<u64>, start: Option<u64>) -> Result<Totals> {
        let scratch = self.call.group().scratch();
        let degrees = PerBatch::single(degrees);
        let (_lease, sum) =
            scratch.borrow(queue, |carver| RunningSum::carve(carver, degrees, 1))?;
        Ok(queue.to_vec(sum.run(queue, start)?)?[0])
    }

    fn place_edges(&self, delivery: &Delivery, lists: OwnLists) -> Result<()> {
        let mut stage = Stage::new(self.call.group(), delivery.queue);
        let node_times = self
            .call
            .try_all(|| stage.place(self.node_times, DType::I64))?;
        delivery.run("sorting", |edges| {
            delivery.queue.run(&PlaceEdges {
                edges,
                node_times,
                lists,
            })
        })
    }
}
