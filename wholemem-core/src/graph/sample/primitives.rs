//! The two halves of a step, for lists that are no graph's. WholeGraph's calls are made of them.

use super::emit::Outputs;
use super::recipe::MAX_ITEMS;
use super::sampler::Sampler;
use super::seeds::Order;
use super::{SampleSink, Sampling};
use crate::Result;
use crate::backend::ops::RowsMut;
use crate::backend::ops::graph::{
    EdgeOutput, EmitNodes, EntryFormat, KnownNodes, Lists, NodeSpace, OwnLists, PerBatch, Relabel,
    Slot, SumWeights,
};
use crate::backend::{Array, ArrayMut};
use crate::base::{DType, RowFormat};
use crate::graph::Schema;
use crate::graph::schema::{EdgeType, NodeType};
use crate::graph::stats::Counters;
use crate::group::{Group, Options};
use crate::memory::{Carver, Span, SpanMut};
use wholemem_comm::ensure;

/// For the Python package: samples one hop from lists that are only lengths and weights. The sample
/// has a node for each of `lists`, and an edge's id is its position when they are laid end to end.
///
/// `lists` counts from 0, and `begins` has the running sums of the lengths, from 0 and without the
/// last, which is `edges`. `weights` is f64, and is overwritten. All lie in the group's memory.
pub fn draw_positions(
    group: &Group,
    [lists, begins]: [Array; 2],
    edges: u64,
    weights: Option<ArrayMut>,
    sampling: &Sampling,
    sink: &mut dyn SampleSink,
    options: &Options,
) -> Result<()> {
    let queue = group.queue_for(options);
    let weights = weights.map(|ArrayMut(weights)| weights);
    let is_usable = |array: Array, dtype, len| {
        array.is_in(&queue) && array.dtype == dtype && array.len() == len
    };
    ensure!(
        is_usable(begins, DType::I64, lists.len())
            && weights.is_none_or(|weights| is_usable(
                weights.shared(),
                DType::F64,
                edges as usize
            )),
        InvalidInput,
        "the lists do not lie in the group's memory, with the right types and lengths"
    );
    let layout = |carver: &mut Carver| (carver.take(1), carver.take(begins.len()));
    let (_lease, (shards, offsets)) = group.scratch().borrow(&queue, layout)?;
    queue.copy(begins.bytes.cast(), offsets)?;
    let own = OwnLists {
        edges,
        offsets,
        weights: weights.map_or(SpanMut::default(), |weights| weights.bytes.cast()),
        ..OwnLists::default()
    };
    if weights.is_some() {
        queue.run(&SumWeights(own))?;
    }

    let schema = Schema {
        node_types: vec![NodeType {
            nodes: lists.len() as u64,
            ..NodeType::default()
        }],
        edge_types: vec![EdgeType {
            edges,
            max_degree: edges,
            weighted: weights.is_some(),
            ..EdgeType::default()
        }],
    };
    let sampler = Sampler {
        schema: &schema,
        lists: vec![Lists {
            shards: queue.put(&[own.finished()], shards)?,
            format: EntryFormat::default(),
        }],
        queue,
        scratch: group.scratch(),
        counters: &Counters::default(),
        is_pinned: false,
        owners: None,
    };
    sampler.sample_in_place(
        &Order::new(&schema, &queue, &[lists.into()], sampling)?,
        sink,
    )
}

/// For the Python package: writes `known` to `nodes`, followed by each of `drawn` that is new, and
/// gives their number. `positions` gets the place of each of `drawn` among them.
///
/// Ids are 0 or more. The inputs lie in the group's memory. The outputs are i64, and `nodes` is as
/// long as both inputs together.
pub fn append_unique(
    group: &Group,
    [known, drawn]: [Array; 2],
    [nodes, positions]: [ArrayMut; 2],
    options: &Options,
) -> Result<usize> {
    let queue = group.queue_for(options);
    let items = known.len() + drawn.len();
    ensure!(
        items as u64 <= MAX_ITEMS,
        InvalidInput,
        "{items} nodes exceed the limit of {MAX_ITEMS}"
    );
    for ids in [known, drawn] {
        ids.check_integers("nodes", &queue)?;
        let is_usable = ids.is_in(&queue);
        ensure!(is_usable, InvalidInput, "the nodes lie in other memory");
    }
    let space = NodeSpace {
        ids: None,
        tree_bits: 0,
    };
    let (_lease, (counts, list, relabel)) = group.scratch().borrow(&queue, |carver| {
        let counts = carver.take::<u32>(3);
        let list = PerBatch::carve(carver, 1, known.len());
        let known = KnownNodes {
            nodes: list,
            counts: counts.first(1).shared(),
            most: known.len(),
        };
        let relabel = Relabel::carve(carver, known, drawn.len()).carve_nodes(carver, space);
        (counts, list, relabel)
    })?;
    queue.put(&[known.len() as u32], counts)?;
    queue.copy_rows(known.dense(1), RowsMut::words(list.values), known.len())?;
    let word = RowFormat::new(1, DType::I64);
    let sources = RowsMut::strided(relabel.slots.values.bytes(), size_of::<Slot>(), word);
    queue.copy_rows(drawn.dense(1), sources, drawn.len())?;
    relabel.run(&queue, counts.slice(1..2), counts.slice(2..3))?;
    let counts = queue.to_vec(counts.shared())?;
    ensure!(
        counts[2] as usize == drawn.len(),
        OutOfRange,
        "a neighbour is -1, which is no node"
    );

    let len = counts[1] as usize;
    let mut outputs = Outputs::new(vec![nodes, positions], queue, group.scratch());
    queue.run(&EmitNodes {
        nodes: relabel.nodes.values.first(len).shared(),
        ids: outputs.take(items)?,
        trees: SpanMut::default(),
        tree_bits: 0,
        first_tree: 0,
    })?;
    let out = EdgeOutput {
        sources: outputs.take(drawn.len())?,
        ..EdgeOutput::default()
    };
    relabel.emit(&queue, 0, Span::default(), out)?;
    outputs.deliver()?;
    Ok(len)
}
