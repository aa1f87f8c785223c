//! Checkpoints.

use crate::call::detached;
use crate::group::Group;
use crate::train::Optimizer;
use pyo3::prelude::*;
use std::path::PathBuf;

#[pyclass(frozen)]
pub struct Checkpoint(wholemem_core::Checkpoint);

#[pymethods]
impl Checkpoint {
    #[new]
    fn new(optimizers: Vec<(String, Bound<Optimizer>)>) -> Self {
        let mut checkpoint = wholemem_core::Checkpoint::default();
        for (name, optimizer) in &optimizers {
            checkpoint = checkpoint.optimizer(name, &optimizer.get().0);
        }
        Self(checkpoint)
    }

    fn save(&self, py: Python, folder: PathBuf, note: String) -> PyResult<()> {
        detached(py, || self.0.clone().note(note).save(folder))
    }

    fn load(&self, py: Python, snapshot: &Snapshot) -> PyResult<()> {
        detached(py, || self.0.load_from(&snapshot.0))
    }
}

#[pyclass(frozen)]
pub struct Snapshot(wholemem_core::Snapshot);

#[pymethods]
impl Snapshot {
    #[new]
    fn new(py: Python, group: &Group, folder: PathBuf) -> PyResult<Self> {
        detached(py, || wholemem_core::Snapshot::open(&group.0, &folder)).map(Self)
    }

    fn note(&self) -> &str {
        self.0.note()
    }
}
