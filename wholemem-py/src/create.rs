//! Making tables.

use crate::array::{Code, Raw};
use crate::call::{detached, parse};
use crate::group::Group;
use crate::table::Table;
use pyo3::buffer::PyBuffer;
use pyo3::prelude::*;
use std::path::PathBuf;
use wholemem_core::{Cache, DType, Layout, Location, Partition, TableBuilder};

#[pyclass(frozen)]
pub struct Files(pub wholemem_core::Files);

#[pymethods]
impl Files {
    #[new]
    fn new(
        paths: Vec<PathBuf>,
        row: Option<Vec<u64>>,
        raw_dtype: Option<Code>,
        names: Option<Vec<String>>,
        format: Option<&str>,
    ) -> Self {
        let files = wholemem_core::Files::new(paths);
        let files = row.iter().fold(files, |files, row| files.row_shape(row));
        let files = raw_dtype.iter().fold(files, |files, dtype| files.raw_dtype(dtype.0));
        let files = names.iter().fold(files, |files, names| files.select(names));
        Self(format.iter().fold(files, |files, format| files.format(format)))
    }

    fn describe(&self, py: Python) -> PyResult<(Vec<u64>, String)> {
        detached(py, || self.0.describe()).map(|(shape, dtype)| (shape, dtype.to_string()))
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
    fn build<'a>(&self, py: Python, source: impl FnOnce() -> TableBuilder<'a> + Send) -> PyResult<Table> {
        let build = || {
            let builder = source().layout(self.layout).partition(self.partition.clone());
            let builder = self.dtype.into_iter().fold(builder, TableBuilder::dtype);
            let builder = self.location.into_iter().fold(builder, TableBuilder::location);
            let builder = self.cache.iter().cloned().fold(builder, TableBuilder::cache);
            self.wire.into_iter().fold(builder, TableBuilder::wire).build(&self.group)
        };
        detached(py, build).map(Table)
    }
}

#[pymethods]
impl Plan {
    #[new]
    fn new(py: Python, group: &Group, settings: Settings) -> PyResult<Self> {
        let cache = settings.cache.map(|(ratio, bytes, hotness, private)| {
            let cache = bytes.map_or(Cache::ratio(ratio), Cache::bytes).private(private);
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

    fn array(&self, py: Python, shape: Vec<u64>, values: Raw) -> PyResult<Table> {
        self.build(py, || TableBuilder::from_array(&shape, &values))
    }

    fn files(&self, py: Python, files: &Files) -> PyResult<Table> {
        self.build(py, || TableBuilder::from_files(files.0.clone()))
    }

    fn checkpoint(&self, py: Python, folder: PathBuf, name: Option<&str>) -> PyResult<Table> {
        self.build(py, || TableBuilder::from_checkpoint(folder, name))
    }
}
