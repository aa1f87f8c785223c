//! Uniform draws from a counter-based generator.

use crate::base::derive;
use std::collections::HashMap;

/// Up to this many draws, undoing the earlier swaps is faster than looking them up.
const FEW_DRAWS: usize = 64;

/// A number below `limit`, which is the draw `number` of the stream `key`.
#[inline(always)]
pub(super) fn below(key: u64, number: u64, limit: u64) -> u64 {
    ((u128::from(derive(key, number)) * u128::from(limit)) >> 64) as u64
}

/// The first values of a Fisher-Yates shuffle of `0..len`, which is never written out.
#[derive(Default)]
pub(super) struct Shuffle {
    stream: u64,
    len: u64,
    values: Vec<u64>,
    /// For each of the first draws, the index that it swapped with.
    swaps: Vec<u64>,
    /// After those, the value at each index that a swap has changed.
    moved: HashMap<u64, u64>,
}

impl Shuffle {
    /// Keeps what it has drawn if this is the same shuffle.
    #[inline]
    pub fn start(&mut self, stream: u64, len: u64) {
        if self.stream == stream && self.len == len {
            return;
        }
        self.stream = stream;
        self.len = len;
        self.values.clear();
        self.swaps.clear();
        if !self.moved.is_empty() {
            self.moved.clear();
        }
    }

    #[inline]
    pub fn first(&mut self, count: u64) -> &[u64] {
        for draw in self.values.len() as u64..count {
            let index = draw + below(self.stream, draw, self.len - draw);
            let value = self.value_at(index);
            if self.swaps.len() < FEW_DRAWS {
                self.swaps.push(index);
            } else {
                self.moved.insert(index, self.value_at(draw));
            }
            self.values.push(value);
        }
        &self.values[..count as usize]
    }

    #[inline]
    fn value_at(&self, mut index: u64) -> u64 {
        if let Some(&value) = self.moved.get(&index) {
            return value;
        }
        for (draw, &swapped) in self.swaps.iter().enumerate().rev() {
            if index == swapped {
                index = draw as u64;
            }
        }
        index
    }
}
