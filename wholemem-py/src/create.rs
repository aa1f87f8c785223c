//! Making tables.

use crate::array::Code;
use crate::call::{detached, parse};
use crate::group::Group;
use crate::table::Table;
use pyo3::buffer::PyBuffer;
use pyo3::prelude::*;
use std::path::PathBuf;
use wholemem_core::{Cache, DType, Layout, Location, Partition, TableBuilder};

#[pyclass(frozen)]
pub struct Files(pub wholemem_core::Files);

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
struct Reading {
    row: Option<Vec<u64>>,
    raw_dtype: Option<Code>,
    names: Option<Vec<String>>,
    format: Option<String>,
    header: Option<bool>,
}

#[pymethods]
impl Files {
    #[new]
    fn new(paths: Vec<PathBuf>, reading: Reading) -> Self {
        let mut files = wholemem_core::Files::new(paths);
        if let Some(row) = reading.row {
            files = files.row_shape(&row);
        }
        if let Some(Code(dtype)) = reading.raw_dtype {
            files = files.raw_dtype(dtype);
        }
        if let Some(names) = reading.names {
            files = files.select(names);
        }
        if let Some(format) = reading.format {
            files = files.format(&format);
        }
        if let Some(header) = reading.header {
            files = files.header(header);
        }
        Self(files)
    }

    /// The shape and dtype that they hold, for a table of `dtype`.
    fn describe(&self, py: Python, dtype: Code) -> PyResult<(Vec<u64>, String)> {
        detached(py, || self.0.describe_for(Some(dtype.0)))
            .map(|(shape, dtype)| (shape, dtype.to_string()))
    }

    fn take_warnings(&self) -> Vec<String> {
        self.0.take_warnings()
    }
}

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
struct Settings {
    dtype: Option<Code>,
    layout: String,
    location: Option<String>,
    counts: Option<Vec<u64>>,
    block: Option<u64>,
    cache: Option<CacheSettings>,
    wire: Option<Code>,
}

/// The ratio, the bytes, the hotness, and whether it is private.
type CacheSettings = (f64, Option<u64>, Option<PyBuffer<f32>>, bool);

/// Settings that have been checked as far as one rank can.
#[pyclass(frozen)]
pub struct Plan {
    group: wholemem_core::Group,
    dtype: Option<DType>,
    layout: Layout,
    location: Option<Location>,
    partition: Partition,
    cache: Option<Cache>,
    wire: Option<DType>,
}

impl Plan {
    fn build<'a>(
        &self,
        py: Python,
        source: impl FnOnce() -> TableBuilder<'a> + Send,
    ) -> PyResult<Table> {
        let build = || {
            let builder = source()
                .layout(self.layout)
                .partition(self.partition.clone());
            let builder = self.dtype.into_iter().fold(builder, TableBuilder::dtype);
            let builder = self
                .location
                .into_iter()
                .fold(builder, TableBuilder::location);
            let builder = self
                .cache
                .iter()
                .cloned()
                .fold(builder, TableBuilder::cache);
            self.wire
                .into_iter()
                .fold(builder, TableBuilder::wire)
                .build(&self.group)
        };
        detached(py, build).map(Table)
    }
}

#[pymethods]
impl Plan {
    #[new]
    fn new(py: Python, group: &Group, settings: Settings) -> PyResult<Self> {
        let cache = settings.cache.map(|(ratio, bytes, hotness, private)| {
            let cache = bytes
                .map_or(Cache::ratio(ratio), Cache::bytes)
                .private(private);
            PyResult::Ok(
                hotness
                    .map(|hotness| hotness.to_vec(py))
                    .transpose()?
                    .into_iter()
                    .fold(cache, Cache::hotness),
            )
        });
        Ok(Self {
            group: group.0.clone(),
            dtype: settings.dtype.map(|code| code.0),
            layout: parse(&settings.layout)?,
            location: settings.location.as_deref().map(parse).transpose()?,
            partition: settings
                .counts
                .map(Partition::Counts)
                .or(settings.block.map(Partition::RoundRobin))
                .unwrap_or(Partition::Even),
            cache: cache.transpose()?,
            wire: settings.wire.map(|code| code.0),
        })
    }

    fn zeros(&self, py: Python, shape: Vec<u64>) -> PyResult<Table> {
        self.build(py, || TableBuilder::new(&shape, DType::F32))
    }

    fn copy(&self, py: Python, table: &Table) -> PyResult<Table> {
        self.build(py, || TableBuilder::from_table(&table.0))
    }

    fn files(&self, py: Python, files: &Files) -> PyResult<Table> {
        self.build(py, || TableBuilder::from_files(files.0.clone()))
    }

    fn checkpoint(&self, py: Python, folder: PathBuf, name: Option<&str>) -> PyResult<Table> {
        self.build(py, || TableBuilder::from_checkpoint(folder, name))
    }
}
