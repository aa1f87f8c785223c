//! The edges of a list that a tree may draw: those that are early enough, and not hidden.

use super::lists::List;
use crate::backend::cuda::kernel_struct;
use bytemuck::{Pod, Zeroable};

/// A hidden edge is named by its set, and in this many lower bits by its position among all edges.
pub(super) const POSITION_BITS: u64 = 40;
/// As a tree's time: no edge is too late.
pub(crate) const ANY_TIME: i64 = i64::MAX;

/// Seeds whose samples share their nodes: a whole batch, or one seed of a disjoint batch.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(crate) struct Tree {
    /// What its draws derive from.
    pub key: u64,
    /// The time of the latest edges that it may draw.
    pub time: i64,
    pub hidden_set: u64,
}
kernel_struct!(Tree: key, time, hidden_set);

#[derive(Clone, Copy)]
pub(super) struct Choices<'a> {
    /// Without the edges that are too late.
    pub list: List<'a>,
    hidden: &'a [u64],
    /// What the list's first edge would be called in `hidden`.
    hidden_base: u64,
}

impl<'a> Choices<'a> {
    /// `hidden` is sorted.
    #[inline(always)]
    pub fn new(mut list: List<'a>, tree: &Tree, hidden: &'a [u64]) -> Self {
        if tree.time != ANY_TIME
            && let Some(times) = list.times()
        {
            list.len = times.partition_point(|time| time <= tree.time) as u64;
        }
        let hidden_base = (tree.hidden_set << POSITION_BITS) + list.first_edge();
        let begin = hidden.partition_point(|&edge| edge < hidden_base);
        let end = hidden.partition_point(|&edge| edge < hidden_base + list.len);
        Self {
            list,
            hidden: &hidden[begin..end],
            hidden_base,
        }
    }

    #[inline(always)]
    pub fn len(&self) -> u64 {
        self.list.len - self.hidden.len() as u64
    }

    /// The positions of the hidden edges, in order.
    pub fn hidden(&self) -> impl Iterator<Item = u64> {
        self.hidden.iter().map(|edge| edge - self.hidden_base)
    }

    /// The position in the list of the choice `index`.
    #[inline(always)]
    pub fn position(&self, index: u64) -> u64 {
        // Bisects for the number of hidden edges that come before it.
        let mut low = 0;
        let mut high = self.hidden.len();
        while low < high {
            let middle = (low + high) / 2;
            let choices_before = self.hidden[middle] - self.hidden_base - middle as u64;
            if choices_before <= index {
                low = middle + 1;
            } else {
                high = middle;
            }
        }
        index + low as u64
    }
}
