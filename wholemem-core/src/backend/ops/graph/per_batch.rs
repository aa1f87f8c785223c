//! Arrays of which each batch of a wave has one.

use crate::backend::cuda::{Field, KernelStruct, StructLayout};
use crate::memory::{Carver, SpanMut};
use bytemuck::Pod;
use std::mem::offset_of;

/// An array of `len` values for each batch, back to back.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub(crate) struct PerBatch<T> {
    pub values: SpanMut<T>,
    pub len: usize,
}

/// They are all laid out alike, so one stands for the rest.
impl KernelStruct for PerBatch<u64> {
    const LAYOUT: StructLayout = StructLayout {
        name: "PerBatch<u64>",
        size: size_of::<Self>(),
        fields: &[Field::new("len", offset_of!(Self, len))],
    };
}

impl<T: Pod> PerBatch<T> {
    pub fn carve(carver: &mut Carver, batches: usize, len: usize) -> Self {
        Self {
            values: carver.take(batches * len),
            len,
        }
    }

    pub fn single(values: SpanMut<T>) -> Self {
        Self {
            values,
            len: values.len(),
        }
    }

    pub fn of(self, batch: usize) -> SpanMut<T> {
        self.values.rows(batch..batch + 1, self.len)
    }

    /// 0 if the arrays are empty.
    pub(super) fn batches(self) -> usize {
        self.values.len() / self.len.max(1)
    }
}
