//! The caller's ids, of either width.

use crate::backend::cuda::kernel_struct;
use crate::base::{DType, in_pieces};
use crate::memory::{HostSpan, Span};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// A list of i32 or i64 ids.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, bytemuck::Pod, bytemuck::Zeroable)]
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

    /// All the bits that are set in any step from one to the next. They lie on the host.
    pub fn bits_of_steps(&self) -> i64 {
        // Without an early exit, this compiles to vector instructions. The sign of a number counts
        // too, so that no step wraps unseen.
        fn of<T: Copy + Into<i64>>(numbers: &[T]) -> i64 {
            let steps = numbers.windows(2).map(|pair| {
                let next: i64 = pair[1].into();
                next.wrapping_sub(pair[0].into()) | (next & i64::MIN)
            });
            steps.fold(0, |bits, step| bits | step)
        }
        match self.on_host() {
            HostIds::Narrow(numbers) => numbers.read(of),
            HostIds::Wide(numbers) => numbers.read(of),
        }
    }

    /// Whether `id`, which is outside the table, is an error.
    #[inline]
    pub fn forbids(&self, id: i64) -> bool {
        id >= 0 || self.padding == 0
    }

    /// The position of the first id that a table of `rows` refuses. The ids lie on the host.
    pub fn first_bad(&self, rows: u64) -> Option<usize> {
        let last = rows as i64 - 1;
        let below_is_bad = if self.padding == 0 { -1 } else { 0 };
        // Negative for a bad id. Unlike comparisons, this has vector instructions on every CPU.
        let sign = |id: i64| (last.wrapping_sub(id) & !id) | (id & below_is_bad);
        match self.on_host() {
            HostIds::Narrow(ids) => first_negative(ids, |id| sign(id.into())),
            HostIds::Wide(ids) => first_negative(ids, sign),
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

/// The position of the first of `ids` whose `sign` is negative, where usually none is.
fn first_negative<T: bytemuck::Pod>(
    ids: HostSpan<T>,
    sign: impl Fn(T) -> i64 + Sync,
) -> Option<usize> {
    let first = AtomicUsize::new(usize::MAX);
    in_pieces(ids.len(), 1 << 17, |mut piece| {
        // Without an early exit, this compiles to vector instructions.
        let any_bad = |ids: &[T]| ids.iter().fold(0, |signs, &id| signs | sign(id)) < 0;
        if ids.slice(piece.clone()).read(any_bad)
            && let Some(position) = piece.find(|&i| sign(ids.get(i)) < 0)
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
