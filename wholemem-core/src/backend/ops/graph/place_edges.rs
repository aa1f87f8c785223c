//! A counting sort of edges by target, into the lists that this rank owns.

use super::lists::Edge;
use super::{EntryFormat, LOOKAHEAD, ListShard};
use crate::Result;
use crate::backend::cuda::{GpuQueue, Grid, Module, kernel_struct};
use crate::backend::ops::{NO_KEY, Op, racy};
use crate::base::{derive, in_pieces};
use crate::memory::{HostSpan, Span, SpanMut};
use bytemuck::{Pod, Zeroable};
use parking_lot::Mutex;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

/// The edges of one CPU task.
const TASK_EDGES: usize = 1 << 14;
/// The edges that each thread of a kernel surveys.
const SURVEY_RUN: usize = 16;

/// Some of the caller's edges. All but `sources` may be absent.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub(crate) struct EdgeWindow {
    pub sources: Span<i64>,
    /// Absent if the edges are in CSC order, so that their ids are their positions.
    pub targets: Span<i64>,
    /// Absent if they count up from `first_id`.
    pub ids: Span<u64>,
    pub weights: Span<f64>,
    pub times: Span<i64>,
    pub first_id: u64,
}
kernel_struct!(EdgeWindow: sources, targets, ids, weights, times, first_id);

/// Zero if `values` is absent.
#[inline(always)]
fn value_or_zero<T: Pod>(values: Span<T>, i: usize) -> T {
    match values.is_null() {
        true => T::zeroed(),
        false => values.on_host().get(i),
    }
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(crate) struct Findings {
    /// One more than the greatest source.
    pub source_nodes: u64,
    pub target_nodes: u64,
    pub checksum: u64,
    /// The first edge of a window with a bad node or weight, or `NO_KEY`.
    pub first_bad: u64,
}
kernel_struct!(Findings: source_nodes, target_nodes, checksum, first_bad);

impl Findings {
    pub const NONE: Self = Self {
        source_nodes: 0,
        target_nodes: 0,
        checksum: 0,
        first_bad: NO_KEY,
    };

    fn add(&mut self, other: Self) {
        self.source_nodes = self.source_nodes.max(other.source_nodes);
        self.target_nodes = self.target_nodes.max(other.target_nodes);
        self.checksum = self.checksum.wrapping_add(other.checksum);
        self.first_bad = self.first_bad.min(other.first_bad);
    }
}

/// Checks edges, and adds what it learns of them to `findings`.
#[repr(C)]
pub(crate) struct Survey {
    pub edges: EdgeWindow,
    pub source_limit: u64,
    pub target_limit: u64,
    pub findings: SpanMut<Findings>,
}
kernel_struct!(Survey: edges, source_limit, target_limit, findings);

impl Survey {
    fn survey(&self, part: Range<usize>) -> Findings {
        let edges = &self.edges;
        let mut findings = Findings::NONE;
        for i in part {
            let source = value_or_zero(edges.sources, i) as u64;
            let target = value_or_zero(edges.targets, i) as u64;
            let weight = value_or_zero(edges.weights, i);
            let time = value_or_zero(edges.times, i) as u64;
            let good_weight = weight >= 0.0 && weight.is_finite();
            if source >= self.source_limit || target >= self.target_limit || !good_weight {
                findings.first_bad = i as u64;
                break;
            }
            let ends = derive(derive(edges.first_id + i as u64, source), target);
            findings.add(Findings {
                source_nodes: source + 1,
                target_nodes: target + 1,
                checksum: derive(derive(ends, weight.to_bits()), time),
                first_bad: NO_KEY,
            });
        }
        findings
    }
}

impl Op for Survey {
    fn on_cpu(&self) {
        let findings = Mutex::new(self.findings.on_host().get(0));
        in_pieces(self.edges.sources.len(), TASK_EDGES, |part| {
            let of_part = self.survey(part);
            findings.lock().add(of_part);
        });
        self.findings.on_host().set(0, findings.into_inner());
    }

    fn on_gpu(&self, queue: &GpuQueue) -> Result<()> {
        let grid = Grid::threads(self.edges.sources.len().div_ceil(SURVEY_RUN));
        queue.launch(Module::BuildGraph, "survey_edges", grid, self)
    }
}

/// This rank's [`ListShard`], while it is being built.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub(crate) struct OwnLists {
    pub first_node: u64,
    pub first_edge: u64,
    pub edges: u64,
    pub offsets: SpanMut<u64>,
    pub entries: SpanMut<u32>,
    /// The bits of each edge's weight as an f64, until they are summed.
    pub weights: SpanMut<u64>,
    pub times: SpanMut<i64>,
    pub format: EntryFormat,
}
kernel_struct!(OwnLists: first_node, first_edge, edges, offsets, entries, weights, times, format);

impl OwnLists {
    /// The same lists, to be read only.
    pub fn finished(self) -> ListShard {
        ListShard {
            first_node: self.first_node,
            first_edge: self.first_edge,
            edges: self.edges,
            offsets: self.offsets.shared(),
            entries: self.entries.shared(),
            weights: self.weights.shared(),
            times: self.times.shared(),
        }
    }

    /// Where a list lies in the shard.
    pub(super) fn range(&self, list: usize) -> Range<usize> {
        let offsets = self.offsets.on_host();
        let begin = |list| match list < offsets.len() {
            true => (offsets.get(list) - self.first_edge) as usize,
            false => self.edges as usize,
        };
        begin(list)..begin(list + 1)
    }
}

/// Calls `work(edge, list)` for each edge of `part` whose target has one of the `counters`.
#[inline(always)]
fn for_own_targets(
    targets: HostSpan<i64>,
    part: Range<usize>,
    first_node: u64,
    counters: SpanMut<u64>,
    mut work: impl FnMut(usize, usize),
) {
    let list_of = |i| (targets.get(i) as u64).wrapping_sub(first_node) as usize;
    for i in part {
        let ahead = list_of((i + LOOKAHEAD).min(targets.len() - 1));
        if ahead < counters.len() {
            racy::prefetch(counters.address() + 8 * ahead as u64, 1);
        }
        if list_of(i) < counters.len() {
            work(i, list_of(i));
        }
    }
}

/// Adds the edges to the `degrees` of the nodes from `first_node` on.
#[repr(C)]
pub(crate) struct CountEdges {
    pub targets: Span<i64>,
    pub degrees: SpanMut<u64>,
    pub first_node: u64,
}
kernel_struct!(CountEdges: targets, degrees, first_node);

impl Op for CountEdges {
    fn on_cpu(&self) {
        let targets = self.targets.on_host();
        let degrees = self.degrees.on_host();
        in_pieces(targets.len(), TASK_EDGES, |part| {
            for_own_targets(targets, part, self.first_node, self.degrees, |_, list| {
                degrees.atomic(list).fetch_add(1, Relaxed);
            });
        });
    }

    fn on_gpu(&self, queue: &GpuQueue) -> Result<()> {
        let grid = Grid::threads(self.targets.len());
        queue.launch(Module::BuildGraph, "count_edges", grid, self)
    }
}

/// Writes the edges that this rank owns into their lists, in any order. Each offset begins as the
/// end of its list, and comes down to the start as the list fills.
#[repr(C)]
pub(crate) struct PlaceEdges {
    pub edges: EdgeWindow,
    /// If present, each edge gets the time of its source.
    pub node_times: Span<i64>,
    pub lists: OwnLists,
}
kernel_struct!(PlaceEdges: edges, node_times, lists);

impl PlaceEdges {
    fn id(&self, i: usize) -> u64 {
        match self.edges.ids.is_null() {
            true => self.edges.first_id + i as u64,
            false => self.edges.ids.on_host().get(i),
        }
    }

    #[inline(always)]
    fn write(&self, i: usize, position: u64) {
        let Self { edges, lists, .. } = self;
        let index = position.wrapping_sub(lists.first_edge) as usize;
        if index >= lists.edges as usize {
            return;
        }
        let source = edges.sources.on_host().get(i) as u64;
        let id = self.id(i);
        lists
            .format
            .write(lists.entries.on_host(), index, Edge { source, id });
        if !edges.weights.is_null() {
            // -0 would not be ordered as its bits are.
            let weight = edges.weights.on_host().get(i).abs();
            lists.weights.on_host().set(index, weight.to_bits());
        }
        if !edges.times.is_null() {
            let time = edges.times.on_host().get(i);
            lists.times.on_host().set(index, time);
        }
        if (source as usize) < self.node_times.len() {
            let time = self.node_times.on_host().get(source as usize);
            lists.times.on_host().set(index, time);
        }
    }

    /// Takes all positions before it writes any edge: an atomic would wait for the writes.
    fn place(&self, part: Range<usize>) {
        let lists = &self.lists;
        let targets = self.edges.targets.on_host();
        let offsets = lists.offsets.on_host();
        let mut placed = Vec::with_capacity(part.len());
        for_own_targets(targets, part, lists.first_node, lists.offsets, |i, list| {
            placed.push((
                i,
                offsets.atomic(list).fetch_sub(1, Relaxed).wrapping_sub(1),
            ));
        });
        for (i, position) in placed {
            self.write(i, position);
        }
    }
}

impl Op for PlaceEdges {
    fn on_cpu(&self) {
        in_pieces(self.edges.sources.len(), TASK_EDGES, |part| {
            if self.edges.targets.is_null() {
                part.for_each(|i| self.write(i, self.id(i)));
            } else {
                self.place(part);
            }
        });
    }

    fn on_gpu(&self, queue: &GpuQueue) -> Result<()> {
        let grid = Grid::threads(self.edges.sources.len());
        queue.launch(Module::BuildGraph, "place_edges", grid, self)
    }
}
