//! The operations that build and sample graphs.

mod choices;
mod draw;
mod emit;
mod find_edges;
mod finish_lists;
mod frontier;
mod labor;
mod lists;
mod pad;
mod per_batch;
mod place_edges;
mod relabel;
mod running_sum;
mod shuffle;
mod weighted;

pub(crate) use choices::{ANY_TIME, Tree};
pub(crate) use draw::{CountPieces, Draw, Drawer, KeyFormat, Rule, Slot};
pub(crate) use emit::{EdgeOutput, EmitNodes};
pub(crate) use find_edges::{FindEdges, Wanted};
pub(crate) use finish_lists::{SortLists, SumWeights};
pub(crate) use frontier::{ListRemote, ListRequests, PlantSeeds};
pub(crate) use lists::{EntryFormat, ListShard, Lists};
pub(crate) use pad::{Hop, Hops, MAX_PADDED_HOPS, PadEdges, PadEnds, PadValues};
pub(crate) use per_batch::PerBatch;
pub(crate) use place_edges::{CountEdges, EdgeWindow, Findings, OwnLists, PlaceEdges, Survey};
pub(crate) use relabel::{KnownNodes, NodeSpace, Relabel};
pub(crate) use running_sum::{RunningSum, Totals};

use crate::Result;
use crate::backend::Queue;
use crate::backend::cuda::{KernelStruct, Module, StructLayout, THREADS};

/// How far ahead of its work the CPU asks for memory, in items.
const LOOKAHEAD: usize = 16;
/// A block of a kernel takes one stretch of an array, and sums the counts of all those before it.
const MAX_STRETCHES: usize = 2048;
const MIN_STRETCH: usize = 2 * THREADS;

pub(in crate::backend) const BUILD_LAYOUTS: &[StructLayout] = &[
    EntryFormat::LAYOUT,
    EdgeWindow::LAYOUT,
    Findings::LAYOUT,
    Survey::LAYOUT,
    OwnLists::LAYOUT,
    CountEdges::LAYOUT,
    PlaceEdges::LAYOUT,
];

pub(in crate::backend) const SAMPLE_LAYOUTS: &[StructLayout] = &[
    PerBatch::<u64>::LAYOUT,
    EntryFormat::LAYOUT,
    ListShard::LAYOUT,
    Lists::LAYOUT,
    Tree::LAYOUT,
    Totals::LAYOUT,
    RunningSum::LAYOUT,
    KeyFormat::LAYOUT,
    Slot::LAYOUT,
    Drawer::LAYOUT,
    Draw::LAYOUT,
    CountPieces::LAYOUT,
    PlantSeeds::LAYOUT,
    ListRequests::LAYOUT,
    ListRemote::LAYOUT,
    Wanted::LAYOUT,
    FindEdges::LAYOUT,
    relabel::Tally::LAYOUT,
    KnownNodes::LAYOUT,
    Relabel::LAYOUT,
    emit::EmitEdges::LAYOUT,
    EmitNodes::LAYOUT,
    Hop::LAYOUT,
    Hops::LAYOUT,
    PadValues::LAYOUT,
    PadEnds::LAYOUT,
    PadEdges::LAYOUT,
];

impl Queue {
    /// Loads the kernels that sample, for the reason given at [`Queue::preload_gather`].
    pub fn preload_sampling(&self) -> Result<()> {
        match self.gpu() {
            Some(gpu) => gpu.preload(Module::Sample),
            None => Ok(()),
        }
    }
}
