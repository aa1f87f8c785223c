//! How a list of rows divides into bags.

use super::Ids;
use super::ids::HostIds;
use crate::backend::cuda::kernel_struct;
use crate::base::DType;
use crate::memory::{Span, SpanMut};
use std::ops::Range;

/// Where each bag begins and ends among `len` positions.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub(crate) struct Bounds {
    /// Where each bag begins, and where the last one ends. Absent for bags of one size.
    offsets: Ids,
    /// The offset that stands for position 0.
    origin: usize,
    /// That of every bag, or with offsets a size that none exceeds.
    size: usize,
    pub count: usize,
    pub len: usize,
    /// Where a kernel leaves a bad offset and its position plus one. It takes that bag as empty.
    fault: SpanMut<u64>,
}
kernel_struct!(Bounds: offsets, origin, size, count, len, fault);

impl Bounds {
    pub fn of_size(size: usize, count: usize) -> Self {
        Self {
            size,
            count,
            len: size * count,
            ..Self::default()
        }
    }

    /// `offsets` has one entry at least. Those on the host have been checked.
    pub fn of_offsets(offsets: Ids, len: usize, fault: SpanMut<u64>) -> Self {
        Self {
            offsets,
            origin: 0,
            size: len,
            count: offsets.len() - 1,
            len,
            fault,
        }
    }

    /// As [`Bounds::of_offsets`], for offsets that an operation has made.
    pub fn of_starts(starts: Span<u32>, len: usize) -> Self {
        let offsets = Ids::new(starts.bytes(), DType::I32, false);
        Self::of_offsets(offsets, len, SpanMut::default())
    }

    /// The same bags with offsets, none of which is longer than `size`.
    pub fn at_most(self, size: usize) -> Self {
        Self { size, ..self }
    }

    /// The same bags, which cover `positions`, as a division of those alone.
    pub fn within(self, positions: Range<usize>) -> Self {
        Self {
            origin: positions.start,
            len: positions.len(),
            ..self
        }
    }

    /// The most rows that a bag may have.
    pub(super) fn longest(&self) -> usize {
        self.size
    }

    pub(super) fn on_host(&self) -> HostBounds {
        HostBounds {
            offsets: (self.offsets.len() > 0).then(|| self.offsets.on_host()),
            origin: self.origin,
            size: self.size,
            count: self.count,
        }
    }
}

/// [`Bounds`] that the CPU can read.
#[derive(Clone, Copy)]
pub(super) struct HostBounds {
    offsets: Option<HostIds>,
    origin: usize,
    size: usize,
    count: usize,
}

impl HostBounds {
    #[inline(always)]
    pub fn start(&self, bag: usize) -> usize {
        match &self.offsets {
            Some(offsets) => offsets.get(bag) as usize - self.origin,
            None => bag * self.size,
        }
    }

    #[inline(always)]
    pub fn of(&self, bag: usize) -> Range<usize> {
        self.start(bag)..self.start(bag + 1)
    }

    /// The bag that holds `position`, if one does.
    pub fn find(&self, position: usize) -> Option<usize> {
        let mut low = 0;
        let mut high = self.count;
        while low < high {
            let middle = (low + high) / 2;
            if self.start(middle + 1) <= position {
                low = middle + 1;
            } else {
                high = middle;
            }
        }
        (low < self.count && self.start(low) <= position).then_some(low)
    }
}
