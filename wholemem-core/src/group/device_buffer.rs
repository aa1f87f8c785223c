//! Arrays in the memory that a group computes in.

use super::Group;
use crate::Result;
use crate::backend::{Array, ArrayMut, Output, Queue};
use crate::base::{Element, RowFormat};
use crate::memory::{Allocation, SpanMut, zeroed};
use std::marker::PhantomData;

/// Elements in the memory that a group computes in: its GPU's, or the host's for a group on CPUs.
pub struct DeviceBuffer<T> {
    allocation: Option<Allocation>,
    len: usize,
    queue: Queue,
    element: PhantomData<T>,
}

impl<T: Element> DeviceBuffer<T> {
    /// `len` zeros.
    pub fn zeros(group: &Group, len: usize) -> Result<Self> {
        Self::allocate(group.queue(), len)
    }

    /// No elements, and no memory until it is reused.
    pub(crate) fn empty(group: &Group) -> Self {
        Self {
            allocation: None,
            len: 0,
            queue: group.queue(),
            element: PhantomData,
        }
    }

    fn allocate(queue: Queue, len: usize) -> Result<Self> {
        let bytes = len.saturating_mul(size_of::<T>()).min(isize::MAX as usize);
        let allocation = Allocation::new(queue.space(), bytes)?;
        queue.fill(allocation.bytes(), 0)?;
        queue.drain()?;
        Ok(Self {
            allocation: Some(allocation),
            len,
            queue,
            element: PhantomData,
        })
    }

    /// A copy of `values`.
    pub fn from_slice(group: &Group, values: &[T]) -> Result<Self> {
        let buffer = Self::zeros(group, values.len())?;
        let bytes = Array::from(values).bytes;
        buffer.queue.upload(bytes, buffer.bytes())?;
        buffer.queue.drain()?;
        Ok(buffer)
    }

    /// Makes it `len` elements long, to be filled again: what they hold is not defined. Its memory
    /// never shrinks, and grows by more than is needed, so batches of varying size soon stop
    /// allocating.
    pub fn reuse(&mut self, len: usize) -> Result<()> {
        if len > self.bytes().len() / size_of::<T>() {
            *self = Self::allocate(self.queue, len.saturating_add(len / 4))?;
        }
        self.len = len;
        Ok(())
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// A copy of the elements, after the work in the default stream.
    pub fn to_vec(&self) -> Result<Vec<T>> {
        let mut values = zeroed(self.len)?;
        let ArrayMut(out) = ArrayMut::from(&mut values);
        self.queue.download(Array::from(self).bytes, out.bytes)?;
        Ok(values)
    }

    /// The address of the first element, for the caller's own kernels.
    pub fn address(&self) -> u64 {
        self.bytes().address()
    }

    fn bytes(&self) -> SpanMut<u8> {
        self.allocation
            .as_ref()
            .map(Allocation::bytes)
            .unwrap_or_default()
    }

    fn elements(&self) -> Output<'_> {
        let bytes = self.bytes().first(self.len * size_of::<T>());
        Output::in_queue(bytes, RowFormat::new(1, T::DTYPE), &self.queue)
    }
}

impl<'a, T: Element> From<&'a DeviceBuffer<T>> for Array<'a> {
    fn from(buffer: &'a DeviceBuffer<T>) -> Self {
        buffer.elements().shared()
    }
}

impl<'a, T: Element> From<&'a mut DeviceBuffer<T>> for ArrayMut<'a> {
    fn from(buffer: &'a mut DeviceBuffer<T>) -> Self {
        Self(buffer.elements())
    }
}
