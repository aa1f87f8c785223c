//! Pools pieces of bags, a stripe of columns at a time.

use super::loads::{ForFormat, LANES, choose, offset, scaling_of, store, values};
use crate::backend::ops::pool_on_cpu::Terms;
use crate::backend::ops::{ZEROS, racy};
use crate::base::{Pooling, RowFormat};
use crate::memory::HostSpan;
use std::arch::x86_64::*;
use std::iter::zip;

/// The vectors of a result that stay in registers while a piece is read.
const STRIPE: usize = 8;
const STRIPE_COLUMNS: usize = STRIPE * LANES;
const LINE: u64 = racy::LINE as u64;

// How a term joins the result.
const ADD: u8 = 0;
const WEIGH: u8 = 1;
const MAX: u8 = 2;

type Stripe = unsafe fn(&Pooler, Terms, usize, &mut [f32]);

/// Exists only where the processor has the instructions, and a row has a vector's values.
pub struct Pooler {
    dim: usize,
    row_bytes: usize,
    whole_stripe: Stripe,
    last_stripe: Stripe,
}

/// Asks for the loops of stripes of 1 to [`STRIPE`] vectors.
struct Stripes {
    pooling: Pooling,
    weighted: bool,
}

impl ForFormat for Stripes {
    type Loops = [Stripe; STRIPE];

    fn loops<const FORMAT: u8>(self) -> Self::Loops {
        match self.pooling {
            Pooling::Max => stripes::<FORMAT, MAX>(),
            _ if self.weighted => stripes::<FORMAT, WEIGH>(),
            _ => stripes::<FORMAT, ADD>(),
        }
    }
}

fn stripes<const FORMAT: u8, const JOIN: u8>() -> [Stripe; STRIPE] {
    [
        stripe::<FORMAT, JOIN, 1>,
        stripe::<FORMAT, JOIN, 2>,
        stripe::<FORMAT, JOIN, 3>,
        stripe::<FORMAT, JOIN, 4>,
        stripe::<FORMAT, JOIN, 5>,
        stripe::<FORMAT, JOIN, 6>,
        stripe::<FORMAT, JOIN, 7>,
        stripe::<FORMAT, JOIN, 8>,
    ]
}

impl Pooler {
    pub fn new(format: RowFormat, pooling: Pooling, weighted: bool) -> Option<Self> {
        let stripes = choose(format, Stripes { pooling, weighted })?;
        let last_vector = (format.dim - 1) / LANES;
        Some(Self {
            dim: format.dim,
            row_bytes: format.bytes(),
            whole_stripe: stripes[STRIPE - 1],
            last_stripe: stripes[last_vector % STRIPE],
        })
    }

    /// Gives each piece of `terms` its sum or maximum in `results`.
    ///
    /// # Safety
    /// Each row among the terms is a whole one in the pooler's format.
    pub unsafe fn pool(&self, terms: Terms, results: &mut [f32]) {
        let last_stripe = (self.dim - 1) / STRIPE_COLUMNS * STRIPE_COLUMNS;
        if last_stripe == 0 {
            // SAFETY: the processor has the instructions, and the caller vouches for the rows.
            return unsafe { (self.last_stripe)(self, terms, 0, results) };
        }
        // All stripes of a piece come before the next piece, while its rows are in the cache.
        for (starts, result) in zip(terms.starts.windows(2), results.chunks_exact_mut(self.dim)) {
            let piece = Terms { starts, ..terms };
            // SAFETY: as above.
            unsafe {
                for first in (0..last_stripe).step_by(STRIPE_COLUMNS) {
                    (self.whole_stripe)(self, piece, first, result);
                }
                (self.last_stripe)(self, piece, last_stripe, result);
            }
        }
    }
}

/// Pools `VECTORS` from the column `first` on, in registers.
///
/// # Safety
/// As for [`Pooler::pool`], and every vector begins within the rows.
#[target_feature(enable = "avx2,f16c")]
unsafe fn stripe<const FORMAT: u8, const JOIN: u8, const VECTORS: usize>(
    pooler: &Pooler,
    terms: Terms,
    first: usize,
    mut results: &mut [f32],
) {
    let Pooler { dim, row_bytes, .. } = *pooler;
    // The last vector of a row may overlap the one before it.
    let last = (first + (VECTORS - 1) * LANES).min(dim - LANES);
    let column = |i: usize| {
        if i + 1 == VECTORS {
            last
        } else {
            first + i * LANES
        }
    };
    // Rows that are not whole lines may reach into one more.
    let prefetches_end = last + LANES == dim && !row_bytes.is_multiple_of(racy::LINE);
    let start = if JOIN == MAX { f32::NEG_INFINITY } else { 0.0 };
    for piece in terms.starts.windows(2) {
        let piece = piece[0]..piece[1];
        let rows = zip(&terms.addresses[piece.clone()], &terms.later[piece.clone()]);
        let mut pooled = [_mm256_set1_ps(start); VECTORS];
        for (k, (&address, &later)) in rows.enumerate() {
            for line in 0..offset::<FORMAT>(VECTORS * LANES).div_ceil(LINE) {
                racy::prefetch_line(later + offset::<FORMAT>(first) + line * LINE);
            }
            if prefetches_end {
                racy::prefetch_line(later + row_bytes as u64 - 1);
            }
            if address <= ZEROS {
                continue;
            }
            let weight = if JOIN == WEIGH {
                terms.weights.get(piece.start + k)
            } else {
                1.0
            };
            // SAFETY: passed on from the caller.
            let scaling = scaling_of::<FORMAT>(unsafe { HostSpan::from_raw(address, row_bytes) });
            for (i, pooled) in pooled.iter_mut().enumerate() {
                // SAFETY: the vector ends within the row.
                let term = unsafe { values::<FORMAT>(address, column(i), scaling) };
                *pooled = join::<JOIN>(*pooled, term, weight);
            }
        }
        let (result, rest) = results.split_at_mut(dim);
        for (i, pooled) in pooled.into_iter().enumerate() {
            store(pooled, result, column(i));
        }
        results = rest;
    }
}

/// A maximum keeps a NaN.
#[inline]
#[target_feature(enable = "avx2,f16c")]
fn join<const JOIN: u8>(pooled: __m256, term: __m256, weight: f32) -> __m256 {
    match JOIN {
        ADD => _mm256_add_ps(pooled, term),
        WEIGH => _mm256_add_ps(pooled, _mm256_mul_ps(term, _mm256_set1_ps(weight))),
        _ => {
            let is_nan = _mm256_cmp_ps::<_CMP_UNORD_Q>(term, term);
            _mm256_blendv_ps(_mm256_max_ps(term, pooled), term, is_nan)
        }
    }
}
