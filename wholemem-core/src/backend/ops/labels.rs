//! Divides the keys of a window among its stages.
//!
//! A key's *label* is twice its stage, plus one if its row need not outlast that stage. A dedup of
//! `label * limit + key` then sorts the keys by stage, and within a stage by address.

use super::{NO_INDEX, NO_KEY, Op, for_each_index};
use crate::Result;
use crate::backend::cuda::{GpuQueue, Grid, Module, kernel_struct};
use crate::memory::{Span, SpanMut};
use std::sync::atomic::Ordering::Relaxed;

/// Neighbouring keys go to one stage, so that it reads fewer pages. As in `labels.cu`.
const RUN_BITS: u64 = 10;

/// Labels the keys that one batch is the first to use, and keeps the rows that it uses again. The
/// batches take their turns in order, and all labels start as `NO_INDEX`.
#[repr(C)]
pub(crate) struct NoteUses {
    /// The batch's part of the inverse of the window's dedup.
    pub inverse: Span<u32>,
    pub labels: SpanMut<u32>,
    pub batch: u64,
}
kernel_struct!(NoteUses: inverse, labels, batch);

impl Op for NoteUses {
    fn on_cpu(&self) {
        let inverse = self.inverse.on_host();
        let labels = self.labels.on_host();
        let batch = self.batch as u32;
        for_each_index(inverse.len(), |i| {
            let index = inverse.get(i);
            if index == NO_INDEX {
                return;
            }
            let label = labels.atomic(index as usize);
            match label.load(Relaxed) {
                NO_INDEX => label.store(2 * batch + 1, Relaxed),
                seen if seen / 2 != batch => label.store(seen & !1, Relaxed),
                _ => {}
            }
        });
    }

    fn on_gpu(&self, queue: &GpuQueue) -> Result<()> {
        let grid = Grid::threads(self.inverse.len());
        queue.launch(Module::Routing, "note_uses", grid, self)
    }
}

/// Adds `label * limit` to each key.
#[repr(C)]
#[derive(Default)]
pub(crate) struct AddLabels {
    pub keys: SpanMut<u64>,
    pub inverse: Span<u32>,
    /// From [`NoteUses`]. Without them, a key's stage follows from the key alone, so it is the same
    /// on every rank, and every row is kept.
    pub labels: Span<u32>,
    pub stages: u64,
    pub limit: u64,
}
kernel_struct!(AddLabels: keys, inverse, labels, stages, limit);

impl Op for AddLabels {
    fn on_cpu(&self) {
        let keys = self.keys.on_host();
        let inverse = self.inverse.on_host();
        let labels = self.labels.on_host();
        for_each_index(keys.len(), |i| {
            let key = keys.get(i);
            if key == NO_KEY {
                return;
            }
            let label = if labels.is_null() {
                2 * ((key >> RUN_BITS) % self.stages)
            } else {
                labels.get(inverse.get(i) as usize).into()
            };
            keys.set(i, label * self.limit + key);
        });
    }

    fn on_gpu(&self, queue: &GpuQueue) -> Result<()> {
        let grid = Grid::threads(self.keys.len());
        queue.launch(Module::Routing, "add_labels", grid, self)
    }
}

/// Undoes [`AddLabels`], in a list without `NO_KEY`.
#[repr(C)]
pub(crate) struct RemoveLabels {
    pub keys: SpanMut<u64>,
    pub limit: u64,
}
kernel_struct!(RemoveLabels: keys, limit);

impl Op for RemoveLabels {
    fn on_cpu(&self) {
        let keys = self.keys.on_host();
        for_each_index(keys.len(), |i| keys.set(i, keys.get(i) % self.limit));
    }

    fn on_gpu(&self, queue: &GpuQueue) -> Result<()> {
        let grid = Grid::threads(self.keys.len());
        queue.launch(Module::Routing, "remove_labels", grid, self)
    }
}

/// Lists the places of distinct `keys` in ascending order of key. The keys ascend before `split`,
/// and again from it.
#[repr(C)]
pub(crate) struct MergeOrder {
    pub keys: Span<u64>,
    pub split: u64,
    pub order: SpanMut<u32>,
}
kernel_struct!(MergeOrder: keys, split, order);

impl Op for MergeOrder {
    fn on_cpu(&self) {
        let split = self.split as usize;
        let first = self.keys.first(split).on_host();
        let second = self.keys.slice(split..self.keys.len()).on_host();
        let order = self.order.on_host();
        for (own, other, start) in [(first, second, 0), (second, first, split)] {
            for_each_index(own.len(), |i| {
                let key = own.get(i);
                let below_in_other = other.partition_point(|each| each < key);
                order.set(i + below_in_other, (start + i) as u32);
            });
        }
    }

    fn on_gpu(&self, queue: &GpuQueue) -> Result<()> {
        let grid = Grid::threads(self.keys.len());
        queue.launch(Module::Routing, "merge_order", grid, self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn two_runs_merge_wherever_they_are_split() {
        let mut random = fastrand::Rng::with_seed(0);
        for split in 0..=20 {
            let mut keys: Vec<u64> = (0..20).collect();
            random.shuffle(&mut keys);
            keys[..split].sort();
            keys[split..].sort();
            let mut order = vec![NO_INDEX; keys.len()];
            let merge = MergeOrder {
                keys: Span::of(&keys),
                split: split as u64,
                order: SpanMut::of(&mut order),
            };
            merge.on_cpu();
            assert!(order.iter().map(|&place| keys[place as usize]).eq(0..20));
        }
    }
}
