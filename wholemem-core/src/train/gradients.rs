//! The gradients that a caller brings to a step, for one table.

use crate::Result;
use crate::backend::ops::{Rows, Source};
use crate::backend::{Array, Queue};
use crate::base::{DType, check_batch};
use crate::exchange::Route;
use crate::group::Group;
use crate::memory::Span;
use crate::storage::{Batch, Staged, Store};
use wholemem_comm::ensure;

/// For the Python package: the gradients of one table.
#[derive(Clone, Copy)]
pub struct Gradients<'a> {
    ids: Array<'a>,
    values: Array<'a>,
    shares: Option<Shares<'a>>,
    route: Option<&'a Route>,
    lr: Option<Array<'a>>,
}

#[derive(Clone, Copy)]
struct Shares<'a> {
    rows: Array<'a>,
    factors: Array<'a>,
}

impl<'a> Gradients<'a> {
    /// A row of `values` for each id.
    pub fn new(ids: Array<'a>, values: Array<'a>) -> Self {
        Self {
            ids,
            values,
            shares: None,
            route: None,
            lr: None,
        }
    }

    /// Those of a table that this rank has not used.
    pub fn none() -> Self {
        Self::new(Array::empty(DType::I64), Array::empty(DType::F32))
    }

    /// For ids that share gradients, as those of a bag do. Id `i` gets the row `rows[i]` of the
    /// values, times `factors[i]`. Those three lie in the group's memory.
    ///
    /// # Safety
    /// Each of `rows` is the index of a row of the values.
    pub unsafe fn shared(mut self, rows: Array<'a>, factors: Array<'a>) -> Self {
        self.shares = Some(Shares { rows, factors });
        self
    }

    /// Lets the step follow the `route` of the lookup of these same ids.
    pub fn along(mut self, route: &'a Route) -> Self {
        self.route = Some(route);
        self
    }

    /// Has the step take its learning rate from one float32 on the group's GPU.
    pub fn with_lr(mut self, lr: Array<'a>) -> Self {
        self.lr = Some(lr);
        self
    }

    fn check_shares(&self, shares: Shares, queue: &Queue) -> Result<()> {
        self.ids.check_integers("ids", queue)?;
        check_batch(self.ids.len())?;
        let fits = |array: Array, dtype| {
            array.is_in(queue) && array.dtype == dtype && array.len() == self.ids.len()
        };
        self.values.check_device("values", queue)?;
        ensure!(
            self.values.is_in(queue)
                && fits(shares.rows, DType::I32)
                && fits(shares.factors, DType::F32),
            InvalidInput,
            "shared gradients need an int32 row and a float32 factor for each id, in the group's \
             memory"
        );
        Ok(())
    }

    /// Checks them, and brings them to the memory of `queue`.
    pub(super) fn ready(
        &self,
        group: &Group,
        store: &Store,
        queue: &Queue,
        padding: bool,
    ) -> Result<Ready<'a>> {
        let mut values = self.values;
        match self.shares {
            Some(_) if self.ids.len() == 0 => {}
            Some(shares) => self.check_shares(shares, queue)?,
            None => store.check_arrays(queue, self.ids, values, "values")?,
        }
        let batch = Batch::new(store, queue, *queue, self.ids, padding)?;
        let mut copy = None;
        if batch.len() > 0 {
            (copy, values) =
                Staged::for_input(group.scratch(), queue, queue, values, values.dtype)?;
        }
        let mut lr = Span::default();
        if let Some(given) = self.lr {
            ensure!(
                given.gpu.is_some()
                    && given.gpu == group.gpu()
                    && given.dtype == DType::F32
                    && given.len() == 1,
                InvalidInput,
                "a learning rate on a GPU is one float32, on the group's"
            );
            lr = given.bytes.cast();
        }
        let shares = self.shares.filter(|_| batch.len() > 0);
        Ok(Ready {
            batch,
            values,
            via: shares
                .map(|shares| shares.rows.bytes.cast())
                .unwrap_or_default(),
            factors: shares
                .map(|shares| shares.factors.bytes.cast())
                .unwrap_or_default(),
            route: self.route,
            lr,
            _copy: copy,
        })
    }
}

/// Gradients that have been checked, in the group's memory.
pub(super) struct Ready<'a> {
    pub batch: Batch<'a>,
    pub values: Array<'a>,
    /// Both are absent if each id has a row of its own.
    via: Span<u32>,
    pub factors: Span<f32>,
    pub route: Option<&'a Route>,
    pub lr: Span<f32>,
    _copy: Option<Staged<'a>>,
}

impl Ready<'_> {
    /// A row for each id.
    pub fn rows(&self, dim: usize) -> Rows {
        self.values.dense(dim).via(self.via).times(self.factors)
    }

    pub fn source(&self, store: &Store) -> Source {
        Source {
            rows: self.values.bytes.address(),
            row_bytes: self.values.format(store.spec.format.dim).bytes() as u64,
            via: self.via,
            factors: self.factors,
            ids: self.batch.ids(),
            ..store.source(&self.batch.queue)
        }
    }
}
