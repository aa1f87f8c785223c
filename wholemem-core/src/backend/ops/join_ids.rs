//! Joins the ids and bags of several named tables, which lie back to back in one.

use super::{Few, Ids, Op};
use crate::Result;
use crate::backend::cuda::{GpuQueue, Grid, Module, kernel_struct};
use crate::memory::SpanMut;
use bytemuck::{Pod, Zeroable};

/// A bad id or offset of a section becomes a number that no table or pool accepts. It has this
/// bit, the section's index above `VALUE_BITS`, and below that as much of the value as fits.
const MARK: i64 = 1 << 62;
const VALUE_BITS: u32 = 44;
pub(crate) const MAX_MARKED: i64 = (1 << (VALUE_BITS - 1)) - 1;

/// The index of the section, and the value, of a number that [`JoinIds`] has marked as bad.
pub(crate) fn unmark(marked: i64) -> Option<(usize, i64)> {
    let bits = marked.checked_sub(MARK).filter(|&bits| bits >= 0)?;
    let value = bits % (1 << VALUE_BITS) - MAX_MARKED;
    Some(((bits >> VALUE_BITS) as usize, value))
}

/// What a call brings for one section.
#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub(crate) struct Feature {
    pub section: u64,
    /// The section's first row in the table, and its number of rows.
    pub first_row: u64,
    pub rows: u64,
    pub ids: Ids,
    /// They rise from `origin` by the number of ids. Absent for bags of `size` ids.
    pub offsets: Ids,
    pub origin: i64,
    pub size: usize,
    pub bags: usize,
    /// The ids and the bags of the features before it.
    pub first_id: usize,
    pub first_bag: usize,
}
kernel_struct!(
    Feature: section, first_row, rows, ids, offsets, origin, size, bags, first_id, first_bag
);

impl Feature {
    fn mark(&self, value: i64) -> i64 {
        let value = value.clamp(-MAX_MARKED, MAX_MARKED) + MAX_MARKED;
        MARK | (self.section as i64) << VALUE_BITS | value
    }

    /// Where `bag` ends among the joined ids.
    fn end_of(&self, bag: usize) -> i64 {
        if self.offsets.len() == 0 {
            return (self.first_id + (bag + 1) * self.size) as i64;
        }
        let begin = self.offsets.get(bag).wrapping_sub(self.origin);
        let end = self.offsets.get(bag + 1).wrapping_sub(self.origin);
        let len = self.ids.len() as i64;
        if bag == 0 && begin != 0 {
            return self.mark(begin);
        }
        if end < begin || end > len || (bag + 1 == self.bags && end != len) {
            return self.mark(end);
        }
        self.first_id as i64 + end
    }
}

#[repr(C)]
pub(crate) struct JoinIds {
    pub features: Few<Feature>,
    pub ids: SpanMut<i64>,
    /// If present, one more than there are bags.
    pub offsets: SpanMut<i64>,
}
kernel_struct!(JoinIds: features, ids, offsets);

impl Op for JoinIds {
    fn on_cpu(&self) {
        let ids = self.ids.on_host();
        let offsets = self.offsets.on_host();
        if !offsets.is_null() {
            offsets.set(0, 0);
        }
        for feature in self.features.on_host() {
            let given = feature.ids.on_host();
            for i in 0..feature.ids.len() {
                let joined = match given.get(i) {
                    id if (id as u64) < feature.rows => feature.first_row as i64 + id,
                    id => feature.mark(id),
                };
                ids.set(feature.first_id + i, joined);
            }
            for bag in 0..feature.bags {
                offsets.set(feature.first_bag + bag + 1, feature.end_of(bag));
            }
        }
    }

    fn on_gpu(&self, queue: &GpuQueue) -> Result<()> {
        let grid = Grid::threads(self.ids.len().max(self.offsets.len()));
        queue.launch(Module::Training, "join_ids", grid, self)
    }
}
