//! Checkpoints.

use crate::array::Raw;
use crate::call::{detached, exception};
use crate::group::Group;
use crate::table::Table;
use crate::train::Optimizer;
use pyo3::prelude::*;
use std::path::PathBuf;
use wholemem_core::{Blob, BlobRead, RowMove};

#[derive(FromPyObject)]
enum Source<'py> {
    Table(Bound<'py, Table>),
    Optimizer(Bound<'py, Optimizer>),
}

#[derive(FromPyObject)]
struct Move {
    saved: u64,
    target: u64,
    rows: u64,
}

impl From<&Move> for RowMove {
    fn from(given: &Move) -> Self {
        Self {
            saved: given.saved..given.saved.saturating_add(given.rows),
            target: given.target,
        }
    }
}

#[derive(FromPyObject)]
struct Listed<'py> {
    name: String,
    source: Source<'py>,
    moves: Option<Vec<Move>>,
}

#[pyclass(frozen)]
pub struct Checkpoint(wholemem_core::Checkpoint);

#[pymethods]
impl Checkpoint {
    #[new]
    fn new(group: &Group, tables: Vec<Listed>) -> Self {
        let mut checkpoint = wholemem_core::Checkpoint::of_group(&group.0);
        for listed in &tables {
            let name = &listed.name;
            checkpoint = match &listed.source {
                Source::Table(table) => checkpoint.table(name, &table.get().0),
                Source::Optimizer(optimizer) => checkpoint.optimizer(name, &optimizer.get().0),
            };
            if let Some(moves) = &listed.moves {
                let moves: Vec<RowMove> = moves.iter().map(RowMove::from).collect();
                checkpoint = checkpoint.moved(name, &moves);
            }
        }
        Self(checkpoint)
    }

    fn save(
        &self,
        py: Python,
        folder: PathBuf,
        note: String,
        blobs: Vec<(String, Raw)>,
    ) -> PyResult<()> {
        detached(py, || {
            let mut listed = Vec::new();
            for (name, bytes) in &blobs {
                let bytes = bytes.into();
                listed.push(Blob { name, bytes });
            }
            self.0.clone().note(note).save_with_blobs(&folder, &listed)
        })
    }

    fn check(&self, py: Python, snapshot: &Snapshot) -> PyResult<()> {
        detached(py, || self.0.check_against(&snapshot.0))
    }

    fn fill(&self, py: Python, snapshot: &Snapshot) -> PyResult<()> {
        detached(py, || self.0.fill_from(&snapshot.0))
    }
}

#[derive(FromPyObject)]
struct Read {
    rank: usize,
    offset: usize,
    out: Raw,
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

    fn blob_len(&self, name: &str, rank: usize) -> PyResult<usize> {
        self.0.blob_len(name, rank).map_err(exception)
    }

    fn read_blob(
        &self,
        py: Python,
        group: &Group,
        name: &str,
        mut reads: Vec<Read>,
    ) -> PyResult<()> {
        detached(py, || {
            let mut listed = Vec::new();
            for read in &mut reads {
                listed.push(BlobRead {
                    rank: read.rank,
                    offset: read.offset,
                    out: (&mut read.out).into(),
                });
            }
            self.0.read_blob(&group.0, name, &listed)
        })
    }
}
