//! The caller's ids, of either width.

use crate::backend::cuda::kernel_struct;
use crate::base::{DType, in_pieces};
use crate::memory::{HostSpan, Span};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// A list of i32 or i64 ids.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Ids {
    /// Its length is the number of ids, even if they are wide.
    values: Span<i32>,
    /// Whether the ids are i64.
    wide: u64,
    /// Whether a negative id is padding, and no error.
    padding: u64,
}
kernel_struct!(Ids: values, wide, padding);

impl Ids {
    pub fn new(bytes: Span<u8>, dtype: DType, padding: bool) -> Self {
        Self {
            values: bytes.cast::<i32>().first(bytes.len() / dtype.size()),
            wide: u64::from(dtype == DType::I64),
            padding: u64::from(padding),
        }
    }

    pub fn len(&self) -> usize {
        self.values.len()
    }

    /// One id. The ids lie on the host.
    pub fn get(&self, i: usize) -> i64 {
        self.on_host().get(i)
    }

    /// Whether `id`, which is outside the table, is an error.
    #[inline]
    pub fn forbids(&self, id: i64) -> bool {
        id >= 0 || self.padding == 0
    }

    /// The position of the first id that a table of `rows` refuses. The ids lie on the host.
    pub fn first_bad(&self, rows: u64) -> Option<usize> {
        let is_bad = |id: i64| id as u64 >= rows && self.forbids(id);
        match self.on_host() {
            HostIds::Narrow(ids) => first_where(ids, |id| is_bad(id.into())),
            HostIds::Wide(ids) => first_where(ids, is_bad),
        }
    }

    pub(super) fn on_host(&self) -> HostIds {
        let values = self.values.on_host();
        if self.wide == 0 {
            return HostIds::Narrow(values);
        }
        // SAFETY: `new` took the length from a span of that many i64.
        HostIds::Wide(unsafe { HostSpan::from_raw(values.address(), values.len()) })
    }
}

/// The position of the first of `ids` that is bad, where usually none is.
fn first_where<T: bytemuck::Pod>(
    ids: HostSpan<T>,
    is_bad: impl Fn(T) -> bool + Sync,
) -> Option<usize> {
    let first = AtomicUsize::new(usize::MAX);
    in_pieces(ids.len(), 1 << 17, |mut piece| {
        // Without an early exit, this compiles to vector instructions.
        let any_bad = |ids: &[T]| ids.iter().fold(false, |any, &id| any | is_bad(id));
        if ids.slice(piece.clone()).read(any_bad)
            && let Some(position) = piece.find(|&i| is_bad(ids.get(i)))
        {
            first.fetch_min(position, Relaxed);
        }
    });
    match first.into_inner() {
        usize::MAX => None,
        position => Some(position),
    }
}

/// [`Ids`] that the CPU can read.
#[derive(Clone, Copy)]
pub(super) enum HostIds {
    Narrow(HostSpan<i32>),
    Wide(HostSpan<i64>),
}

impl HostIds {
    #[inline(always)]
    pub fn get(&self, i: usize) -> i64 {
        match self {
            Self::Narrow(ids) => ids.get(i).into(),
            Self::Wide(ids) => ids.get(i),
        }
    }
}
