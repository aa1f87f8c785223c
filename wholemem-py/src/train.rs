//! Optimizers and their checkpoints.

use crate::array::{Raw, options};
use crate::call::{detached, parse};
use crate::table::Table;
use pyo3::prelude::*;
use std::path::PathBuf;

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
struct Step {
    lr: f32,
    weight_decay: f32,
    betas: [f32; 2],
    alpha: f32,
    eps: f32,
    scale: f32,
    stochastic_rounding: bool,
}

#[pyclass(frozen)]
pub struct Optimizer(wholemem_core::Optimizer);

#[pymethods]
impl Optimizer {
    #[new]
    fn new(py: Python, table: &Table, method: &str) -> PyResult<Self> {
        let method = parse(method)?;
        detached(py, || wholemem_core::Optimizer::new(&table.0, method)).map(Self)
    }

    /// Negative ids are skipped.
    fn step(&self, py: Python, ids: Raw, gradients: Raw, stream: usize, given: Step) -> PyResult<()> {
        let mut step = wholemem_core::Step::new(given.lr);
        (step.weight_decay, step.betas, step.alpha) = (given.weight_decay, given.betas.into(), given.alpha);
        (step.eps, step.scale, step.stochastic_rounding) =
            (given.eps, given.scale, given.stochastic_rounding);
        detached(py, || self.0.step_with(&ids, &gradients, &step, &options(stream, true)))
    }

    fn states(&self) -> Vec<(&'static str, Table)> {
        self.0.states().map(|(name, table)| (name, Table(table.clone()))).collect()
    }
}

#[pyclass(frozen)]
pub struct Checkpoint(wholemem_core::Checkpoint);

#[pymethods]
impl Checkpoint {
    #[new]
    fn new(optimizers: Vec<(String, Bound<Optimizer>)>) -> Self {
        Self(
            optimizers
                .iter()
                .fold(Default::default(), |all, (name, optimizer)| all.optimizer(name, &optimizer.get().0)),
        )
    }

    fn save(&self, py: Python, folder: PathBuf, note: String) -> PyResult<()> {
        detached(py, || self.0.clone().note(note).save(folder))
    }

    fn load(&self, py: Python, folder: PathBuf) -> PyResult<String> {
        detached(py, || self.0.load(folder))
    }
}
