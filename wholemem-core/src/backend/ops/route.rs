//! The steps that turn ids into keys, keys into buckets, and indices back into addresses.

use super::{
    CacheIndex, Ids, NO_INDEX, NO_KEY, Op, Policy, SKIP, TableMap, ZEROS, for_each_index, in_pieces,
};
use crate::Result;
use crate::backend::Queue;
use crate::backend::cuda::{GpuQueue, Grid, Module};
use crate::memory::Span;
use std::sync::atomic::Ordering::Relaxed;

/// Checks ids and finds their keys. With `addresses`, it sets aside the rows that can be read where
/// they lie: those of the shards that `table` lists, and those in the cache. Any output may be absent.
#[repr(C)]
#[derive(Default)]
pub(crate) struct Locate {
    pub ids: Ids,
    pub table: TableMap,
    pub cache: CacheIndex,
    pub keys: Span<u64>,
    pub addresses: Span<u64>,
    /// Lowered to the position of the first bad id.
    pub bad: Span<u32>,
    pub hits: Span<u64>,
    /// As in [`super::Rows::by_id`].
    pub fault: Span<u64>,
}

impl Op for Locate {
    fn on_cpu(&self) {
        let Self {
            ids, table, cache, ..
        } = self;
        in_pieces(ids.len(), 1 << 14, |piece| {
            let mut hits = 0;
            for i in piece {
                let (id, mut key, mut address) = (ids.get(i), NO_KEY, ZEROS);
                if (id as u64) < table.rows {
                    let (owner, local) = table.place(id as u64, table.block);
                    key = table.starts.get(owner) + local;
                    address = match if self.addresses.is_null() {
                        0
                    } else {
                        table.shards.get(owner)
                    } {
                        0 if cache.policy == Policy::None => SKIP,
                        0 => cache
                            .find(key, owner)
                            .inspect(|_| hits += 1)
                            .unwrap_or(SKIP),
                        shard => shard + local * table.row_bytes,
                    };
                    key = if address == SKIP { key } else { NO_KEY };
                } else if ids.forbids(id) && !self.bad.is_null() {
                    self.bad.atomic(0).fetch_min(i as u32, Relaxed);
                }
                if !self.keys.is_null() {
                    self.keys.set(i, key);
                }
                if !self.addresses.is_null() {
                    self.addresses.set(i, address);
                }
            }
            if hits > 0 {
                self.hits.atomic(0).fetch_add(hits, Relaxed);
            }
        });
    }

    fn on_gpu(&self, queue: &GpuQueue) -> Result<()> {
        queue.launch(
            Module::Routing,
            "locate",
            Grid::threads(self.ids.len()),
            self,
        )
    }
}

/// Reports to the host where each owner's keys begin in a sorted list, and then the word `bad`.
#[repr(C)]
pub(crate) struct Bucket {
    pub keys: Span<u64>,
    pub starts: Span<u64>,
    pub bad: Span<u32>,
    pub report: Span<u64>,
}

impl Op for Bucket {
    fn on_cpu(&self) {
        for rank in 0..self.starts.len() {
            self.report.set(
                rank,
                self.keys.partition_point(|key| key < self.starts.get(rank)) as u64,
            );
        }
        self.report.set(
            self.starts.len(),
            if self.bad.is_null() {
                NO_INDEX
            } else {
                self.bad.get(0)
            }
            .into(),
        );
    }

    fn on_gpu(&self, queue: &GpuQueue) -> Result<()> {
        queue.launch(
            Module::Routing,
            "bucket",
            Grid::threads(32 * self.starts.len()),
            self,
        )
    }
}

/// The rows of the indices `first..end` lie from `base` on: in order, or in the listed `slots`.
#[repr(C)]
#[derive(Clone, Copy, Debug, bytemuck::Pod, bytemuck::Zeroable)]
pub(crate) struct Segment {
    pub first: usize,
    pub end: usize,
    pub slots: Span<u32>,
    pub base: u64,
}

#[repr(C)]
struct Resolve {
    inverse: Span<u32>,
    segments: Span<Segment>,
    addresses: Span<u64>,
    stride: u64,
    keep: u64,
}

impl Op for Resolve {
    fn on_cpu(&self) {
        for_each_index(self.addresses.len(), |i| {
            let index = if self.inverse.is_null() {
                i
            } else {
                self.inverse.get(i) as usize
            };
            if index == NO_INDEX as usize && self.keep != 0 {
                return;
            }
            let at = self
                .segments
                .partition_point(|segment| segment.end <= index);
            let segment = (at < self.segments.len())
                .then(|| self.segments.get(at))
                .filter(|s| s.first <= index);
            let address = segment.map_or(
                SKIP,
                |Segment {
                     first, slots, base, ..
                 }| {
                    base + self.stride
                        * if slots.is_null() {
                            (index - first) as u64
                        } else {
                            slots.get(index - first).into()
                        }
                },
            );
            self.addresses.set(i, address);
        });
    }

    fn on_gpu(&self, queue: &GpuQueue) -> Result<()> {
        queue.launch(
            Module::Routing,
            "resolve",
            Grid::threads(self.addresses.len()),
            self,
        )
    }
}

/// Without `best`, finds each index's greatest priority. With it, or without priorities, its last position.
#[repr(C)]
struct Pick {
    inverse: Span<u32>,
    priorities: Span<u64>,
    best: Span<u32>,
    winners: Span<u32>,
}

impl Op for Pick {
    fn on_cpu(&self) {
        // `NO_INDEX` is -1, below every bid.
        let winners = self.winners.cast::<i32>();
        for i in 0..self.inverse.len() {
            let index = self.inverse.get(i);
            let bid = match index {
                NO_INDEX => continue,
                _ if self.priorities.is_null() => i as i32,
                _ if self.best.is_null() => self.priorities.get(i) as i32,
                _ if self.priorities.get(i) == u64::from(self.best.get(index as usize)) => i as i32,
                _ => continue,
            };
            winners.set(index as usize, bid.max(winners.get(index as usize)));
        }
    }

    fn on_gpu(&self, queue: &GpuQueue) -> Result<()> {
        queue.launch(
            Module::Routing,
            "pick",
            Grid::threads(self.inverse.len()),
            self,
        )
    }
}

impl Queue {
    /// Gives each position the address of its index in `inverse`, or of the position itself if that is
    /// absent. One in no segment is skipped; with `keep`, one without an index keeps its address.
    pub fn resolve(
        &self,
        inverse: Span<u32>,
        segments: Span<Segment>,
        stride: usize,
        keep: bool,
        addresses: Span<u64>,
    ) -> Result<()> {
        self.run(&Resolve {
            inverse,
            segments,
            addresses,
            stride: stride as u64,
            keep: keep.into(),
        })
    }

    /// Finds the last position of each index. With `ranked`, which is the positions' priorities and room
    /// for one value per index, the last among those of the greatest priority.
    pub fn pick(
        &self,
        inverse: Span<u32>,
        ranked: Option<(Span<u64>, Span<u32>)>,
        room: Span<u32>,
    ) -> Result<Span<u32>> {
        let (priorities, mut best) = (ranked.unwrap_or_default().0, Span::default());
        for winners in ranked.iter().map(|ranked| ranked.1).chain([room]) {
            let winners = winners.first(inverse.len());
            self.fill(winners, 0xff)?;
            self.run(&Pick {
                inverse,
                priorities,
                best,
                winners,
            })?;
            best = winners;
        }
        Ok(best)
    }
}
