//! Pools, as the Python half describes them.

use crate::array::Raw;
use pyo3::prelude::*;
use wholemem_core::{Bags, Pooling};

/// A mode's code is its index here. `_bags.py` uses the same order.
const MODES: [Pooling; 3] = [Pooling::Sum, Pooling::Mean, Pooling::Max];

/// A pool that Python passes as the tuple `(ids, offsets, size, weights, mode)`. The size is that
/// of every bag, where there are no offsets.
#[derive(Clone, Copy, FromPyObject)]
pub struct RawPool(Raw, Option<Raw>, usize, Option<Raw>, usize);

impl RawPool {
    pub fn bags(&self) -> Bags<'_> {
        let Self(ids, offsets, size, weights, _) = self;
        let bags = match offsets {
            Some(offsets) => Bags::new(ids, offsets),
            None => Bags::of_size(ids, *size),
        };
        match weights {
            Some(weights) => bags.weights(weights),
            None => bags,
        }
    }

    pub fn pooling(&self) -> Pooling {
        let Self(.., mode) = self;
        MODES[mode % MODES.len()]
    }
}
