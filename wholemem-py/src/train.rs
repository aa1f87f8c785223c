//! Optimizers.

use crate::array::{Raw, options};
use crate::call::{detached, exception, parse};
use crate::table::Table;
use pyo3::prelude::*;
use wholemem_core::{ArrayMut, Gradients};

/// The hyperparameters of a step, which have been checked.
#[pyclass(frozen)]
pub struct Step(wholemem_core::Step);

#[pymethods]
impl Step {
    #[new]
    fn new(
        lr: f32,
        weight_decay: f32,
        betas: (f32, f32),
        alpha: f32,
        eps: f32,
        scale: f32,
        stochastic_rounding: bool,
    ) -> PyResult<Self> {
        let mut step = wholemem_core::Step::new(lr);
        step.weight_decay = weight_decay;
        step.betas = betas;
        step.alpha = alpha;
        step.eps = eps;
        step.scale = scale;
        step.stochastic_rounding = stochastic_rounding;
        step.check().map_err(exception)?;
        Ok(Self(step))
    }
}

#[pyclass(frozen)]
pub struct Route(pub wholemem_core::Route);

#[pyclass(frozen)]
pub struct Optimizer(pub wholemem_core::Optimizer);

#[pymethods]
impl Optimizer {
    #[new]
    fn new(py: Python, table: &Table, method: &str) -> PyResult<Self> {
        let method = parse(method)?;
        detached(py, || wholemem_core::Optimizer::new(&table.0, method)).map(Self)
    }

    fn progress(&self) -> (u64, bool) {
        self.0.progress()
    }

    fn set_progress(&self, own_steps: u64, is_uneven: bool) {
        self.0.set_progress(own_steps, is_uneven);
    }

    fn states(&self) -> Vec<(&'static str, Table)> {
        self.0
            .states()
            .map(|(name, table)| (name, Table(table.clone())))
            .collect()
    }
}

/// One table's gradients, which Python passes as the tuple `(ids, rows, shares, route)`. The shares
/// are the rows and the factors of ids that share gradients.
#[derive(FromPyObject)]
struct RawGradients(Raw, Raw, Option<(Raw, Raw)>, Option<Py<Route>>);

/// The tuple `(gradients, hyperparameters, learning rate on the GPU)`.
#[derive(FromPyObject)]
struct TableStep(Option<RawGradients>, Py<Step>, Option<Raw>);

impl TableStep {
    fn gradients(&self) -> Gradients<'_> {
        let Self(given, _, lr) = self;
        let mut gradients = Gradients::none();
        if let Some(RawGradients(ids, rows, shares, route)) = given {
            gradients = Gradients::new(ids.into(), rows.into());
            if let Some((rows, factors)) = shares {
                // SAFETY: `_gradients.py` gives only the indices of rows that it has.
                gradients = unsafe { gradients.shared(rows.into(), factors.into()) };
            }
            if let Some(route) = route {
                gradients = gradients.along(&route.get().0);
            }
        }
        match lr {
            Some(lr) => gradients.with_lr(lr.into()),
            None => gradients,
        }
    }

    fn step(&self) -> wholemem_core::Step {
        self.1.get().0
    }
}

#[pyclass(frozen)]
pub struct OptimizerSet(wholemem_core::OptimizerSet);

/// Negative ids are skipped.
#[pymethods]
impl OptimizerSet {
    #[new]
    fn new(py: Python, optimizers: Vec<Bound<Optimizer>>) -> PyResult<Self> {
        let optimizers: Vec<_> = optimizers.iter().map(|each| each.get().0.clone()).collect();
        detached(py, || wholemem_core::OptimizerSet::new(&optimizers)).map(Self)
    }

    fn step(
        &self,
        py: Python,
        tables: Vec<TableStep>,
        mut overflow: Option<Raw>,
        stream: usize,
        deferred: bool,
    ) -> PyResult<()> {
        detached(py, || {
            let gradients: Vec<_> = tables.iter().map(TableStep::gradients).collect();
            let steps: Vec<_> = tables.iter().map(TableStep::step).collect();
            let overflow = overflow.as_mut().map(ArrayMut::from);
            let options = options(stream, true).deferred(deferred);
            self.0.step(&gradients, &steps, overflow, &options)
        })
    }

    fn measure(
        &self,
        py: Python,
        tables: Vec<TableStep>,
        mut out: Raw,
        stream: usize,
    ) -> PyResult<()> {
        detached(py, || {
            let gradients: Vec<_> = tables.iter().map(TableStep::gradients).collect();
            let steps: Vec<_> = tables.iter().map(TableStep::step).collect();
            let options = options(stream, true).deferred(true);
            self.0
                .measure(&gradients, &steps, (&mut out).into(), &options)
        })
    }

    fn reschedule(&self, py: Python, tables: Vec<TableStep>, stream: usize) -> PyResult<()> {
        let steps: Vec<_> = tables.iter().map(TableStep::step).collect();
        detached(py, || self.0.reschedule(&steps, &options(stream, false)))
    }
}
