//! The bags of a pool: as the caller gives them, and checked.

use super::{Batch, Spec, Staged, Store};
use crate::Result;
use crate::backend::ops::{Bounds, FaultPair, Ids};
use crate::backend::{Array, Queue};
use crate::base::{DType, check_batch};
use crate::memory::{Span, SpanMut};
use wholemem_comm::{ensure, error};

/// Ids that are divided into bags, for [`Table::pool`](crate::Table::pool).
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Bags<'a> {
    ids: Array<'a>,
    division: Division<'a>,
    weights: Option<Array<'a>>,
}

#[derive(Clone, Copy, Debug)]
enum Division<'a> {
    Offsets(Array<'a>),
    Size(usize),
}

impl<'a> Bags<'a> {
    /// Bag `i` holds `ids[offsets[i]..offsets[i + 1]]`, so there is one offset more than there are
    /// bags. The first is 0. Ids past the last are not looked at.
    pub fn new(ids: impl Into<Array<'a>>, offsets: impl Into<Array<'a>>) -> Self {
        Self {
            ids: ids.into(),
            division: Division::Offsets(offsets.into()),
            weights: None,
        }
    }

    /// Bags of `size` ids each. [`Options::padding`](crate::Options::padding) lets -1 fill them up.
    pub fn of_size(ids: impl Into<Array<'a>>, size: usize) -> Self {
        Self {
            ids: ids.into(),
            division: Division::Size(size),
            weights: None,
        }
    }

    /// A factor for each id's row, in a sum.
    pub fn weights(self, weights: impl Into<Array<'a>>) -> Self {
        Self {
            weights: Some(weights.into()),
            ..self
        }
    }

    pub(crate) fn none() -> Self {
        Self::of_size(Array::empty(DType::I64), 1)
    }

    pub(crate) fn is_weighted(&self) -> bool {
        self.weights.is_some()
    }

    /// The same bags, for a caller that keeps their memory in place by other means.
    pub(crate) fn unbound(self) -> Bags<'static> {
        let unbound = |array: Array| Array::over(array.bytes, array.dtype, array.gpu);
        Bags {
            ids: unbound(self.ids),
            division: match self.division {
                Division::Offsets(offsets) => Division::Offsets(unbound(offsets)),
                Division::Size(size) => Division::Size(size),
            },
            weights: self.weights.map(unbound),
        }
    }

    /// The number of bags.
    pub(crate) fn count(&self) -> Result<usize> {
        let len = self.ids.len();
        match self.division {
            Division::Offsets(offsets) => offsets.len().checked_sub(1).ok_or_else(|| {
                error!(
                    InvalidInput,
                    "the offsets are empty, but they have one entry more than there are bags"
                )
            }),
            Division::Size(size) if size > 0 && len.is_multiple_of(size) => Ok(len / size),
            Division::Size(size) => Err(error!(
                InvalidInput,
                "{len} ids are not whole bags of {size}"
            )),
        }
    }

    /// Checks all but the values.
    fn check(&self, queue: &Queue) -> Result<()> {
        self.ids.check_integers("ids", queue)?;
        check_batch(self.ids.len())?;
        check_batch(self.count()?).map_err(|error| error.prefixed("counting a bag as an id"))?;
        let mut in_place = self.ids.is_in(queue);
        if let Division::Offsets(offsets) = self.division {
            offsets.check_integers("offsets", queue)?;
            in_place &= offsets.is_in(queue);
        }
        if let Some(weights) = self.weights {
            weights.check_device("weights", queue)?;
            ensure!(
                weights.len() == self.ids.len(),
                InvalidInput,
                "there are {} weights for {} ids",
                weights.len(),
                self.ids.len()
            );
            in_place &= weights.is_in(queue) && weights.dtype == DType::F32;
        }
        ensure!(
            in_place || !queue.is_capturing()?,
            Unsupported,
            "a pool in a CUDA graph needs its ids, offsets and float32 weights on the GPU"
        );
        Ok(())
    }
}

/// What the host has learnt from offsets that it has checked.
struct Checked {
    end: usize,
    /// No bag is longer.
    longest: usize,
}

fn check_offsets(spec: &Spec, offsets: Array, len: usize) -> Result<Checked> {
    let offsets = Ids::new(offsets.bytes, offsets.dtype, false);
    let end = offsets.get(offsets.len() - 1);
    let steps = offsets.bits_of_steps();
    if offsets.get(0) != 0 || steps < 0 || end as u64 > len as u64 {
        let mut previous = 0;
        for position in 0..offsets.len() {
            let offset = offsets.get(position);
            let problem = if position == 0 && offset != 0 {
                "is not 0, where the first bag starts".into()
            } else if offset < previous {
                format!("is below the one before it, which is {previous}")
            } else if offset as u64 > len as u64 {
                format!("is past the end of the {len} ids")
            } else {
                previous = offset;
                continue;
            };
            return Err(spec.bad_offset(offset, position, &problem));
        }
    }
    Ok(Checked {
        end: end as usize,
        longest: steps as usize,
    })
}

/// How ids and offsets that lie on a GPU are checked.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum GpuChecks {
    /// The host waits for the offsets and checks them. The caller has the ids checked.
    Awaited,
    /// The kernel checks them, and leaves a bad one as a fault.
    Deferred,
}

/// Bags in the memory of a queue.
#[derive(Clone, Copy, Default)]
pub(crate) struct BagList {
    pub(super) ids: Ids,
    pub(super) bounds: Bounds,
    /// Absent without weights.
    pub(super) weights: Span<f32>,
    /// The last offset, where only a GPU knows it.
    pub(super) end: Ids,
    /// Where a kernel leaves a bad id. Absent where the ids are checked by other means.
    pub(super) fault: SpanMut<u64>,
}

/// The bags of one call.
pub(crate) struct BagBatch<'a> {
    pub batch: Batch<'a>,
    pub list: BagList,
    /// They hold the offsets and weights if the caller's lie elsewhere.
    _copies: Vec<Staged<'a>>,
}

impl<'a> BagBatch<'a> {
    pub fn new(
        store: &Store,
        queue: &Queue,
        bags: Bags<'a>,
        padding: bool,
        checks: GpuChecks,
    ) -> Result<Self> {
        bags.check(queue)?;
        let mut copies = Vec::new();
        let mut bring = |to: &Queue, array: Array<'a>, dtype: DType| -> Result<Array<'a>> {
            let (copy, array) = Staged::for_input(&store.scratch, queue, to, array, dtype)?;
            copies.extend(copy);
            Ok(array)
        };
        let as_ids = |array: Array| Ids::new(array.bytes, array.dtype, false);

        let mut len = bags.ids.len();
        let mut end = Ids::default();
        let bounds = match bags.division {
            Division::Size(size) => Bounds::of_size(size, len / size),
            Division::Offsets(offsets) => {
                let mut longest = len;
                let all_on_gpu = offsets.gpu.is_some() && bags.ids.gpu.is_some();
                if all_on_gpu && checks == GpuChecks::Deferred {
                    end = as_ids(offsets.rows(offsets.len() - 1..offsets.len(), 1));
                } else {
                    let checked = check_offsets(
                        &store.spec,
                        bring(&queue.host(), offsets, offsets.dtype)?,
                        len,
                    )?;
                    len = checked.end;
                    longest = checked.longest;
                }
                let offsets = as_ids(bring(queue, offsets, offsets.dtype)?);
                Bounds::of_offsets(offsets, len, store.fault(FaultPair::Offset)).at_most(longest)
            }
        };
        let weights = match bags.weights {
            Some(weights) if len > 0 => bring(queue, weights.rows(0..len, 1), DType::F32)?
                .bytes
                .cast(),
            _ => Span::default(),
        };
        let batch = Batch::new(store, queue, *queue, bags.ids.rows(0..len, 1), padding)?;
        Ok(Self {
            list: BagList {
                ids: batch.ids(),
                bounds,
                weights,
                end,
                fault: match checks {
                    GpuChecks::Awaited => SpanMut::default(),
                    GpuChecks::Deferred => store.fault(FaultPair::IdOfRead),
                },
            },
            batch,
            _copies: copies,
        })
    }
}
