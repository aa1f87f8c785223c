//! Groups the positions of a batch by their key's index, keeping their order within each group.

use super::{NO_INDEX, Op};
use crate::Result;
use crate::backend::Queue;
use crate::backend::cuda::{GpuQueue, Grid, Module, THREADS};
use crate::memory::{Carver, Span};

const DIGITS: usize = THREADS;
/// Labels per warp, as in the kernel.
const TILE: usize = 512;
const WARPS: usize = THREADS / 32;

/// Positions in the order of their labels, with `NO_INDEX` last.
#[derive(Clone, Copy, Default)]
pub(crate) struct Sorted {
    pub labels: Span<u32>,
    pub order: Span<u32>,
    /// Where each label's run begins, and where the last one ends.
    pub starts: Span<u32>,
}

/// The result and working memory of a sort.
#[derive(Clone, Copy, Default)]
pub(crate) struct SortSpace {
    sorted: Sorted,
    spare: [Span<u32>; 2],
    counts: Span<u32>,
    totals: Span<u32>,
}

fn tiles(len: usize) -> usize {
    len.div_ceil(TILE).next_multiple_of(WARPS)
}

impl SortSpace {
    pub fn carve(carver: &mut Carver, len: usize) -> Self {
        Self {
            sorted: Sorted {
                labels: carver.take(len),
                order: carver.take(len),
                starts: carver.take(len + 1),
            },
            spare: [carver.take(len), carver.take(len)],
            counts: carver.take(DIGITS * tiles(len)),
            totals: carver.take(DIGITS),
        }
    }

    /// Sorts by `inverse`, the result of a dedup.
    pub fn run(&self, queue: &Queue, inverse: Span<u32>) -> Result<Sorted> {
        let (
            Sorted {
                labels,
                order,
                starts,
            },
            len,
        ) = (self.sorted, inverse.len());
        let sorted = Sorted {
            labels: labels.first(len),
            order: order.first(len),
            starts: starts.first(len + 1),
        };
        queue.run(&Sort {
            inverse,
            space: Self { sorted, ..*self },
        })?;
        Ok(sorted)
    }
}

struct Sort {
    inverse: Span<u32>,
    space: SortSpace,
}

#[repr(C)]
struct SortPass {
    /// Labels, and positions unless they are still in order.
    from: [Span<u32>; 2],
    to: [Span<u32>; 2],
    counts: Span<u32>,
    totals: Span<u32>,
    tiles: usize,
    shift: u64,
}

impl Op for Sort {
    /// A counting sort. The last bin, which no label can need unless none is `NO_INDEX`, is theirs.
    fn on_cpu(&self) {
        let (
            Sorted {
                labels,
                order,
                starts,
            },
            len,
        ) = (self.space.sorted, self.inverse.len());
        let bin = |label: u32| {
            if label == NO_INDEX {
                len
            } else {
                label as usize
            }
        };
        starts.fill(0);
        (0..len)
            .map(|i| bin(self.inverse.get(i)))
            .for_each(|bin| starts.set(bin, starts.get(bin) + 1));
        (1..=len).for_each(|bin| starts.set(bin, starts.get(bin) + starts.get(bin - 1)));
        for i in (0..len).rev() {
            let label = self.inverse.get(i);
            let place = starts.get(bin(label)) - 1;
            starts.set(bin(label), place);
            labels.set(place as usize, label);
            order.set(place as usize, i as u32);
        }
    }

    /// A radix sort over as many bytes as tell every label from `NO_INDEX`.
    fn on_gpu(&self, queue: &GpuQueue) -> Result<()> {
        let (
            SortSpace {
                sorted,
                spare,
                counts,
                totals,
            },
            len,
        ) = (self.space, self.inverse.len());
        let (passes, tiles) = (
            (usize::BITS - len.leading_zeros()).div_ceil(8) as u64,
            tiles(len),
        );
        let mut from = [self.inverse, Span::default()];
        for pass in 0..passes {
            let to = if (passes - pass) % 2 == 1 {
                [sorted.labels, sorted.order]
            } else {
                spare.map(|s| s.first(len))
            };
            let pass = SortPass {
                from,
                to,
                counts,
                totals,
                tiles,
                shift: 8 * pass,
            };
            for (kernel, threads) in [
                ("count_digits", 32 * tiles),
                ("sum_digits", DIGITS * THREADS),
                ("place_digits", 32 * tiles),
            ] {
                queue.launch(Module::Routing, kernel, Grid::threads(threads), &pass)?;
            }
            from = to;
        }
        queue.launch(
            Module::Routing,
            "find_runs",
            Grid::threads(len + 1),
            &[sorted.labels, sorted.starts],
        )
    }
}
