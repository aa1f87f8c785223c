//! Making tables.

use crate::array::{Code, Raw};
use crate::call::{detached, parse};
use crate::group::Group;
use crate::table::Table;
use pyo3::buffer::PyBuffer;
use pyo3::prelude::*;
use std::path::PathBuf;
use wholemem_core::{Cache, DType, Encoding, Layout, Location, Partition, TableBuilder};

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
        let (shape, found) = detached(py, || self.0.describe_for(Some(dtype.0)))?;
        Ok((shape, found.to_string()))
    }

    fn take_warnings(&self) -> Vec<String> {
        self.0.take_warnings()
    }
}

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
struct Settings {
    dtype: Option<Code>,
    encoding: Option<String>,
    layout: String,
    location: Option<String>,
    counts: Option<Vec<u64>>,
    block: Option<u64>,
    even: bool,
    cache: Option<CacheSettings>,
    wire: Option<Code>,
}

impl Settings {
    fn partition(&self) -> Option<Partition> {
        if let Some(counts) = &self.counts {
            return Some(Partition::Counts(counts.clone()));
        }
        if let Some(block) = self.block {
            return Some(Partition::RoundRobin(block));
        }
        self.even.then_some(Partition::Even)
    }
}

#[derive(FromPyObject)]
struct CacheSettings {
    ratio: f64,
    bytes: Option<u64>,
    hotness: Option<PyBuffer<f32>>,
    private: bool,
    write_back: bool,
}

impl CacheSettings {
    fn to_cache(&self, py: Python) -> PyResult<Cache> {
        let mut cache = match self.bytes {
            Some(bytes) => Cache::bytes(bytes),
            None => Cache::ratio(self.ratio),
        };
        if let Some(hotness) = &self.hotness {
            cache = cache.hotness(hotness.to_vec(py)?);
        }
        Ok(cache.private(self.private).write_back(self.write_back))
    }
}

/// Settings that have been checked as far as one rank can.
#[pyclass(frozen)]
pub struct Plan {
    pub group: wholemem_core::Group,
    dtype: Option<DType>,
    encoding: Option<Encoding>,
    pub layout: Layout,
    pub location: Option<Location>,
    pub partition: Option<Partition>,
    cache: Option<Cache>,
    wire: Option<DType>,
}

impl Plan {
    fn build(&self, py: Python, source: TableBuilder) -> PyResult<Table> {
        let mut builder = source.layout(self.layout);
        if let Some(dtype) = self.dtype {
            builder = builder.dtype(dtype);
        }
        if let Some(encoding) = self.encoding {
            builder = builder.encoding(encoding);
        }
        if let Some(location) = self.location {
            builder = builder.location(location);
        }
        if let Some(partition) = &self.partition {
            builder = builder.partition(partition.clone());
        }
        if let Some(cache) = &self.cache {
            builder = builder.cache(cache.clone());
        }
        if let Some(wire) = self.wire {
            builder = builder.wire(wire);
        }
        detached(py, || builder.build(&self.group)).map(Table)
    }
}

#[pymethods]
impl Plan {
    #[new]
    fn new(py: Python, group: &Group, settings: Settings) -> PyResult<Self> {
        let cache = settings.cache.as_ref().map(|cache| cache.to_cache(py));
        Ok(Self {
            group: group.0.clone(),
            dtype: settings.dtype.map(|code| code.0),
            encoding: settings.encoding.as_deref().map(parse).transpose()?,
            layout: parse(&settings.layout)?,
            location: settings.location.as_deref().map(parse).transpose()?,
            partition: settings.partition(),
            cache: cache.transpose()?,
            wire: settings.wire.map(|code| code.0),
        })
    }

    fn zeros(&self, py: Python, shape: Vec<u64>) -> PyResult<Table> {
        self.build(py, TableBuilder::new(&shape, DType::F32))
    }

    fn local(&self, py: Python, shape: Vec<u64>, values: Raw) -> PyResult<Table> {
        self.build(py, TableBuilder::from_local(&shape, &values))
    }

    fn copy(&self, py: Python, table: &Table) -> PyResult<Table> {
        self.build(py, TableBuilder::from_table(&table.0))
    }

    fn files(&self, py: Python, files: &Files) -> PyResult<Table> {
        self.build(py, TableBuilder::from_files(files.0.clone()))
    }

    fn checkpoint(&self, py: Python, folder: PathBuf, name: Option<&str>) -> PyResult<Table> {
        self.build(py, TableBuilder::from_checkpoint(folder, name))
    }
}
