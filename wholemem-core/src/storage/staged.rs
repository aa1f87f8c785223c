//! Stand-ins for arrays that lie where a queue cannot reach them.

use crate::Result;
use crate::backend::{Array, Lease, Output, Queue, ScratchPool};
use crate::base::{DType, RowFormat};

/// An output in a queue's own memory: the caller's, or a stand-in for it.
pub(crate) struct Staged<'a> {
    pub out: Output<'a>,
    /// The caller's array, if this is a stand-in.
    target: Option<Output<'a>>,
    _scratch: Option<Lease>,
}

impl<'a> Staged<'a> {
    /// Working memory for `len` elements.
    pub fn new(pool: &ScratchPool, queue: &Queue, len: usize, dtype: DType) -> Result<Self> {
        Self::for_rows(pool, queue, len, RowFormat::new(1, dtype))
    }

    /// Working memory for `count` rows, which may be encoded.
    pub fn for_rows(
        pool: &ScratchPool,
        queue: &Queue,
        count: usize,
        format: RowFormat,
    ) -> Result<Self> {
        let (lease, bytes) = pool.borrow(queue, |carver| carver.take(count * format.bytes()))?;
        Ok(Self {
            out: Output::in_queue(bytes, format, queue),
            target: None,
            _scratch: Some(lease),
        })
    }

    /// `array` as `dtype` in `queue`'s memory, and the copy that this took, if it took one.
    /// `mover` can reach both memories.
    pub fn for_input(
        pool: &ScratchPool,
        mover: &Queue,
        queue: &Queue,
        array: Array<'a>,
        dtype: DType,
    ) -> Result<(Option<Self>, Array<'a>)> {
        if array.is_in(queue) && array.dtype == dtype {
            return Ok((None, array));
        }
        let staged = Self::new(pool, queue, array.len(), dtype)?;
        mover.transfer(array, staged.out, 1)?;
        let copy = staged.out.shared();
        Ok((Some(staged), copy))
    }

    /// Where `queue` writes what is to end up in `target`.
    pub fn for_output(pool: &ScratchPool, queue: &Queue, target: Output<'a>) -> Result<Self> {
        if target.is_in(queue) {
            return Ok(Self {
                out: target,
                target: None,
                _scratch: None,
            });
        }
        let unit = target.shared().unit();
        let mut staged = Self::for_rows(pool, queue, target.len() / unit.dim, unit)?;
        staged.target = Some(target);
        Ok(staged)
    }

    /// Moves a stand-in's content to the caller's array.
    pub fn deliver(self, queue: &Queue) -> Result<()> {
        match self.target {
            Some(target) => queue.transfer(self.out.shared(), target, target.shared().unit().dim),
            None => Ok(()),
        }
    }
}
