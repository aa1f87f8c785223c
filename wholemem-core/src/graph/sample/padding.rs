//! Padding a sample's arrays, which all lie in the group's memory.

use crate::Result;
use crate::backend::ops::graph::{Hop, Hops, MAX_PADDED_HOPS, PadEdges, PadEnds, PadValues};
use crate::backend::{Array, ArrayMut, Queue};
use crate::base::DType;
use crate::group::{Group, Options};
use crate::memory::SpanMut;
use std::iter::zip;
use wholemem_comm::ensure;

/// For the Python package: the nodes or edges of each hop, and the sizes that they are padded to.
#[derive(Clone, Copy)]
#[allow(missing_docs)]
pub struct Padding<'a> {
    pub counts: &'a [u32],
    pub sizes: &'a [u32],
}

impl Padding<'_> {
    fn hops(self) -> Result<Hops> {
        ensure!(
            self.counts.len() <= MAX_PADDED_HOPS
                && self.counts.len() == self.sizes.len()
                && zip(self.counts, self.sizes).all(|(count, size)| count <= size),
            InvalidInput,
            "hops of {:?} cannot be padded to {:?}",
            self.counts,
            self.sizes
        );
        let mut hops = Hops {
            len: self.counts.len().max(1),
            ..Hops::default()
        };
        let mut before = Hop::default();
        for (hop, (&count, &size)) in zip(&mut hops.hops, zip(self.counts, self.sizes)) {
            *hop = Hop {
                from: before.from + before.count,
                count: count.into(),
                to: before.to + before.size,
                size: size.into(),
            };
            before = *hop;
        }
        Ok(hops)
    }

    /// Checks that `from` has `rows` of the counted values or more, and `to` of the padded ones.
    fn check(self, queue: &Queue, from: Array, to: Array, rows: usize) -> Result<()> {
        let sum = |numbers: &[u32]| numbers.iter().map(|&each| each as usize).sum::<usize>();
        let is_usable = |array: &Array| array.dtype == DType::I64 && array.is_in(queue);
        ensure!(
            [from, to].iter().all(is_usable)
                && from.len() >= rows * sum(self.counts)
                && to.len() == rows * sum(self.sizes),
            InvalidInput,
            "the arrays do not lie in the group's memory, with the right types and lengths"
        );
        Ok(())
    }

    /// Writes each hop's `values` to the start of its room in `out`, and `fill` to the rest. The
    /// `mask` gets whether each place is real.
    pub fn values(
        self,
        group: &Group,
        values: Array,
        fill: i64,
        ArrayMut(out): ArrayMut,
        mask: Option<ArrayMut>,
        options: &Options,
    ) -> Result<()> {
        let queue = group.queue_for(options);
        self.check(&queue, values, out.shared(), 1)?;
        let mask = mask.map(|ArrayMut(mask)| mask);
        ensure!(
            mask.is_none_or(|mask| mask.is_in(&queue) && mask.bytes.len() == out.len()),
            InvalidInput,
            "the mask does not have a byte for each value, in the group's memory"
        );
        queue.run(&PadValues {
            hops: self.hops()?,
            values: values.bytes.cast(),
            out: out.bytes.cast(),
            mask: mask.map_or(SpanMut::default(), |mask| mask.bytes),
            fill,
        })
    }

    /// Pads `edge_index`, whose `ends` are padded as given. A hop with spare edges has spare nodes
    /// of both types.
    pub fn edges(
        self,
        group: &Group,
        edge_index: Array,
        ends: [Padding; 2],
        ArrayMut(out): ArrayMut,
        options: &Options,
    ) -> Result<()> {
        let queue = group.queue_for(options);
        self.check(&queue, edge_index, out.shared(), 2)?;
        let row = |row: usize| -> Result<PadEnds> {
            let from = edge_index.bytes.cast::<i64>();
            let to = out.bytes.cast::<i64>();
            Ok(PadEnds {
                nodes: ends[row].hops()?,
                from: from.rows(row..row + 1, from.len() / 2),
                to: to.rows(row..row + 1, to.len() / 2),
            })
        };
        queue.run(&PadEdges {
            edges: self.hops()?,
            sources: row(0)?,
            targets: row(1)?,
        })
    }
}
