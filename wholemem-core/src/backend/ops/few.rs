//! Lists that usually have one item.

use crate::Result;
use crate::backend::Queue;
use crate::memory::{Span, SpanMut};
use bytemuck::Pod;

/// A list that is not empty. A single item travels in the kernel's argument, which saves a copy.
#[repr(C)]
#[derive(Clone, Copy)]
pub(crate) struct Few<T> {
    only: T,
    list: Span<T>,
}

impl<T: Pod> Few<T> {
    pub fn one(only: T) -> Self {
        Self {
            only,
            list: Span::default(),
        }
    }

    /// `space` takes the `items` if there are several. It is the call's own.
    pub fn new(queue: &Queue, items: &[T], space: SpanMut<T>) -> Result<Self> {
        let mut few = Self::one(items[0]);
        if items.len() > 1 {
            few.list = queue.put_constant(items, space)?;
        }
        Ok(few)
    }

    pub fn len(&self) -> usize {
        self.list.len().max(1)
    }

    pub(super) fn on_host(&self) -> Vec<T> {
        if self.list.is_null() {
            return vec![self.only];
        }
        self.list.on_host().read(<[T]>::to_vec)
    }
}
