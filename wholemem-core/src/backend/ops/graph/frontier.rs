//! Turns seeds into a batch's first nodes, and the nodes of a frontier into requests.

use super::{KeyFormat, Lists, PerBatch};
use crate::Result;
use crate::backend::cuda::{GpuQueue, Grid, Module, kernel_struct};
use crate::backend::ops::{Ids, NO_KEY, Op, for_each_index};
use crate::memory::{Span, SpanMut};

/// Gives each seed its tree. A seed that is not below `limit` becomes node 0, and lowers `bad` to
/// its position.
#[repr(C)]
pub(crate) struct PlantSeeds {
    pub seeds: Ids,
    pub nodes: SpanMut<u64>,
    pub bad: SpanMut<u32>,
    pub limit: u64,
    pub tree_bits: u64,
    pub first_tree: u64,
    /// Whether each seed has a tree of its own.
    pub disjoint: u64,
}
kernel_struct!(PlantSeeds: seeds, nodes, bad, limit, tree_bits, first_tree, disjoint);

impl Op for PlantSeeds {
    fn on_cpu(&self) {
        let seeds = self.seeds.on_host();
        let nodes = self.nodes.on_host();
        let bad = self.bad.on_host();
        for i in 0..self.seeds.len() {
            let mut node = seeds.get(i) as u64;
            if node >= self.limit {
                bad.set(0, bad.get(0).min(i as u32));
                node = 0;
            }
            let tree = self.first_tree + i as u64 * self.disjoint;
            nodes.set(i, node << self.tree_bits | tree);
        }
    }

    fn on_gpu(&self, queue: &GpuQueue) -> Result<()> {
        let grid = Grid::threads(self.seeds.len());
        queue.launch(Module::Sample, "plant_seeds", grid, self)
    }
}

/// Lists the requests of each batch's frontier, and then `NO_KEY`.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub(crate) struct ListRequests {
    pub nodes: PerBatch<u64>,
    /// By batch, the frontier's place in `nodes`. Without `begins`, it starts with the first.
    pub begins: Span<u32>,
    pub ends: Span<u32>,
    /// The running sums of each node's pieces. Without them, each has one.
    pub piece_ends: PerBatch<u64>,
    pub keys: PerBatch<u64>,
    /// For each request, the place of its node in `nodes`.
    pub targets: PerBatch<u32>,
    pub piece_bits: u64,
}
kernel_struct!(ListRequests: nodes, begins, ends, piece_ends, keys, targets, piece_bits);

impl ListRequests {
    fn list_batch(&self, batch: usize) {
        let nodes = self.nodes.of(batch).on_host();
        let piece_ends = self.piece_ends.of(batch).on_host();
        let keys = self.keys.of(batch).on_host();
        let targets = self.targets.of(batch).on_host();
        let begin = match self.begins.is_null() {
            true => 0,
            false => self.begins.on_host().get(batch),
        };
        let mut request = 0;
        for (member, target) in (begin..self.ends.on_host().get(batch)).enumerate() {
            let pieces = match piece_ends.is_null() {
                true => 1,
                false => piece_ends.get(member) - request as u64,
            };
            for piece in 0..pieces {
                keys.set(
                    request,
                    nodes.get(target as usize) << self.piece_bits | piece,
                );
                targets.set(request, target);
                request += 1;
            }
        }
        keys.slice(request..keys.len()).fill(0xff);
    }
}

impl Op for ListRequests {
    fn on_cpu(&self) {
        for batch in 0..self.keys.batches() {
            self.list_batch(batch);
        }
    }

    fn on_gpu(&self, queue: &GpuQueue) -> Result<()> {
        let grid = Grid::threads(self.keys.len).for_each_of(self.keys.batches());
        queue.launch(Module::Sample, "list_requests", grid, self)
    }
}

/// Copies the keys whose lists this rank does not map. The others become `NO_KEY`.
#[repr(C)]
pub(crate) struct ListRemote {
    pub lists: Lists,
    pub format: KeyFormat,
    pub keys: Span<u64>,
    pub remote: SpanMut<u64>,
}
kernel_struct!(ListRemote: lists, format, keys, remote);

impl Op for ListRemote {
    fn on_cpu(&self) {
        let keys = self.keys.on_host();
        let remote = self.remote.on_host();
        self.lists.on_host(|lists| {
            for_each_index(keys.len(), |i| {
                let key = keys.get(i);
                let is_mapped = !lists.shard_of(self.format.node(key)).offsets.is_null();
                remote.set(i, if is_mapped { NO_KEY } else { key });
            });
        });
    }

    fn on_gpu(&self, queue: &GpuQueue) -> Result<()> {
        let grid = Grid::threads(self.keys.len());
        queue.launch(Module::Sample, "list_remote", grid, self)
    }
}
