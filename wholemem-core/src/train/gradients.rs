//! The gradients that a caller brings to a step.

use crate::Result;
use crate::backend::Array;
use crate::base::{DType, check_batch};
use crate::group::Group;
use crate::storage::Shares;
use wholemem_comm::ensure;

#[derive(Clone, Copy)]
pub(super) struct Gradients<'a> {
    pub values: Array<'a>,
    shared: Option<Shared<'a>>,
}

/// As [`Optimizer::step_shared`](super::Optimizer::step_shared) takes them.
#[derive(Clone, Copy)]
struct Shared<'a> {
    rows: Array<'a>,
    factors: Array<'a>,
}

impl<'a> Gradients<'a> {
    pub fn per_id(values: Array<'a>) -> Self {
        Self {
            values,
            shared: None,
        }
    }

    pub fn none() -> Self {
        Self::per_id(Array::empty(DType::F32))
    }

    /// Rows that no id shares count for nothing.
    pub fn shared(values: Array<'a>, rows: Array<'a>, factors: Array<'a>) -> Self {
        if rows.len() == 0 {
            return Self::none();
        }
        Self {
            values,
            shared: Some(Shared { rows, factors }),
        }
    }

    /// How `ids` share them, once that is checked.
    pub fn shares(&self, group: &Group, ids: Array) -> Result<Shares> {
        let Some(Shared { rows, factors }) = self.shared else {
            return Ok(Shares::default());
        };
        ids.check_integers("ids", &group.queue())?;
        check_batch(ids.len())?;
        let in_place = |array: Array| array.gpu == group.gpu();
        let fits = |array: Array, dtype| {
            in_place(array) && array.dtype == dtype && array.len() == ids.len()
        };
        ensure!(
            in_place(self.values) && fits(rows, DType::I32) && fits(factors, DType::F32),
            InvalidInput,
            "shared gradients need an int32 row and a float32 factor for each id, in the group's \
             memory"
        );
        Ok(Shares {
            rows: rows.bytes.cast(),
            factors: factors.bytes.cast(),
        })
    }
}
