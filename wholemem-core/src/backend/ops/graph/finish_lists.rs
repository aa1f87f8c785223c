//! Readies lists for sampling, in place: orders their edges, and sums their weights.

use super::OwnLists;
use super::lists::Edge;
use crate::Result;
use crate::backend::cuda::{GpuQueue, Grid, Module};
use crate::backend::ops::Op;
use crate::base::in_pieces;
use std::ops::Range;

/// The lists of one CPU task.
const TASK_LISTS: usize = 1 << 10;

/// Orders each list by time, and then by edge id.
pub(crate) struct SortLists(pub OwnLists);

/// All that is stored of an edge, with the fields that order it first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Record {
    time: i64,
    id: u64,
    source: u64,
    weight: u64,
}

impl SortLists {
    fn sort(&self, list: Range<usize>, records: &mut Vec<Record>) {
        let format = self.0.format;
        let entries = self.0.entries.on_host();
        let weights = self.0.weights.on_host();
        let times = self.0.times.on_host();
        // Edges are placed from a list's end, so this is often their order already.
        for index in list.clone().rev() {
            let Edge { source, id } = format.read(entries.shared(), index, Edge::default());
            records.push(Record {
                time: if times.is_null() { 0 } else { times.get(index) },
                id,
                source,
                weight: if weights.is_null() {
                    0
                } else {
                    weights.get(index)
                },
            });
        }
        records.sort_unstable();
        for (index, record) in list.zip(records.drain(..)) {
            let Record { source, id, .. } = record;
            format.write(entries, index, Edge { source, id });
            if !times.is_null() {
                times.set(index, record.time);
            }
            if !weights.is_null() {
                weights.set(index, record.weight);
            }
        }
    }
}

impl Op for SortLists {
    fn on_cpu(&self) {
        in_pieces(self.0.offsets.len(), TASK_LISTS, |lists| {
            let mut records = Vec::new();
            for list in lists {
                self.sort(self.0.range(list), &mut records);
            }
        });
    }

    fn on_gpu(&self, queue: &GpuQueue) -> Result<()> {
        let grid = Grid::warps(self.0.offsets.len());
        queue.launch(Module::BuildGraph, "sort_lists", grid, &self.0)
    }
}

/// Replaces each list's weights by running sums of integers, which every back end adds alike.
///
/// A list's greatest weight becomes as large a power of two as keeps the sum below 2^62. A weight
/// above 0 becomes 1 at least.
pub(crate) struct SumWeights(pub OwnLists);

fn sum_weights(weights: &mut [u64]) {
    let Some(&greatest) = weights.iter().max() else {
        return;
    };
    let unit = f64::from_bits(greatest);
    let scale = (1u64 << (weights.len().leading_zeros() - 2)) as f64;
    let mut sum = 0;
    for bits in weights {
        let weight = f64::from_bits(*bits);
        if weight > 0.0 {
            sum += ((weight / unit * scale) as u64).max(1);
        }
        *bits = sum;
    }
}

impl Op for SumWeights {
    fn on_cpu(&self) {
        in_pieces(self.0.offsets.len(), TASK_LISTS, |lists| {
            for list in lists {
                let weights = self.0.weights.slice(self.0.range(list));
                weights.on_host().write(sum_weights);
            }
        });
    }

    fn on_gpu(&self, queue: &GpuQueue) -> Result<()> {
        let grid = Grid::warps(self.0.offsets.len());
        queue.launch(Module::BuildGraph, "sum_weights", grid, &self.0)
    }
}
