//! Optimizers.

use crate::array::{Raw, options};
use crate::call::{detached, exception, parse};
use crate::table::Table;
use pyo3::prelude::*;

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub struct Step {
    lr: f32,
    weight_decay: f32,
    betas: [f32; 2],
    alpha: f32,
    eps: f32,
    scale: f32,
    stochastic_rounding: bool,
}

impl From<Step> for wholemem_core::Step {
    fn from(given: Step) -> Self {
        let mut step = Self::new(given.lr);
        step.weight_decay = given.weight_decay;
        step.betas = given.betas.into();
        step.alpha = given.alpha;
        step.eps = given.eps;
        step.scale = given.scale;
        step.stochastic_rounding = given.stochastic_rounding;
        step
    }
}

#[pyfunction]
pub fn check_step(given: Step) -> PyResult<()> {
    wholemem_core::Step::from(given).check().map_err(exception)
}

#[pyclass(frozen)]
pub struct Optimizer(pub wholemem_core::Optimizer);

#[pymethods]
impl Optimizer {
    #[new]
    fn new(py: Python, table: &Table, method: &str) -> PyResult<Self> {
        let method = parse(method)?;
        detached(py, || wholemem_core::Optimizer::new(&table.0, method)).map(Self)
    }

    /// Negative ids are skipped. `shares` are the rows and factors of ids that share gradients.
    fn step(
        &self,
        py: Python,
        ids: Raw,
        gradients: Raw,
        shares: Option<(Raw, Raw)>,
        stream: usize,
        given: Step,
    ) -> PyResult<()> {
        let step = given.into();
        let options = options(stream, true);
        let Some((rows, factors)) = &shares else {
            return detached(py, || self.0.step_with(&ids, &gradients, &step, &options));
        };
        // SAFETY: `_step.py` gives only the indices of rows that it has.
        detached(py, || unsafe {
            self.0.step_shared(
                (&ids).into(),
                (&gradients).into(),
                rows.into(),
                factors.into(),
                &step,
                &options,
            )
        })
    }

    fn states(&self) -> Vec<(&'static str, Table)> {
        self.0
            .states()
            .map(|(name, table)| (name, Table(table.clone())))
            .collect()
    }
}
