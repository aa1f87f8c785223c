//! The operations of a table.

use crate::array::{Raw, options};
use crate::call::{detached, exception, parse};
use crate::create::Files;
use crate::dlpack::View;
use crate::group::Group;
use parking_lot::Mutex;
use pyo3::buffer::PyBuffer;
use pyo3::prelude::*;
use std::path::PathBuf;
use wholemem_core::Partition;

#[pyclass(frozen)]
pub struct Table(pub wholemem_core::Table);

#[pymethods]
impl Table {
    /// The shape, the dtype, the layout and the location.
    fn describe(&self) -> (Vec<u64>, String, String, String) {
        (
            self.0.shape().into(),
            self.0.dtype().to_string(),
            self.0.layout().to_string(),
            self.0.location().to_string(),
        )
    }

    /// The explicit counts, and the size of the round-robin blocks.
    fn partition(&self) -> (Option<Vec<u64>>, Option<u64>) {
        match self.0.partition() {
            Partition::Counts(counts) => (Some(counts.clone()), None),
            Partition::RoundRobin(block) => (None, Some(*block)),
            _ => (None, None),
        }
    }

    fn is_cached(&self) -> bool {
        self.0.is_cached()
    }

    fn local_rows(&self) -> usize {
        self.0.local_rows()
    }

    /// The first id of this rank, if it has rows.
    fn first_id(&self) -> Option<u64> {
        self.0.local_ids().flatten().next()
    }

    fn gather(
        &self,
        py: Python,
        ids: Raw,
        mut out: Raw,
        stream: usize,
        padding: bool,
    ) -> PyResult<()> {
        detached(py, || {
            self.0
                .gather_with(&ids, &mut out, &options(stream, padding))
        })
    }

    fn gather_ranges(
        &self,
        py: Python,
        starts: PyBuffer<i64>,
        ends: PyBuffer<i64>,
        mut out: Raw,
        stream: usize,
    ) -> PyResult<()> {
        let (starts, ends) = (starts.to_vec(py)?, ends.to_vec(py)?);
        detached(py, || {
            self.0
                .gather_ranges_with(&starts, &ends, &mut out, &options(stream, false))
        })
    }

    /// The flags are add, padding, unique and one-sided.
    fn scatter(
        &self,
        py: Python,
        ids: Raw,
        values: Raw,
        stream: usize,
        flags: (bool, bool, bool, bool),
    ) -> PyResult<()> {
        let (add, padding, unique, one_sided) = flags;
        let options = options(stream, padding).unique(unique).one_sided(one_sided);
        detached(py, || {
            if add {
                self.0.scatter_add_with(&ids, &values, &options)
            } else {
                self.0.scatter_with(&ids, &values, &options)
            }
        })
    }

    /// `arrays` owns the memory of `raw`: the ids and the output.
    fn prefetch(
        &self,
        arrays: Bound<PyAny>,
        raw: (Raw, Raw),
        stream: usize,
        padding: bool,
        multiprocessors: Option<usize>,
    ) -> PyResult<Prefetch> {
        let (ids, out) = raw;
        let options = multiprocessors.into_iter().fold(
            options(stream, padding),
            wholemem_core::Options::multiprocessors,
        );
        let flight = detached(arrays.py(), || self.0.prefetch_with(ids, out, &options))?;
        Ok(Prefetch {
            flight: Mutex::new(Some(flight)),
            _arrays: arrays.unbind(),
        })
    }

    /// The shard of `rank`, or the whole table.
    fn view(&self, py: Python, rank: Option<usize>) -> PyResult<View> {
        let view = || {
            self.0
                .synchronize()
                .and_then(|()| rank.map_or_else(|| self.0.whole(), |rank| self.0.shard(rank)))
        };
        detached(py, view).map(|view| View::new(&self.0, view))
    }

    /// The first address of the views, and the one past their end.
    fn addresses(&self, py: Python) -> PyResult<(u64, u64)> {
        detached(py, || self.0.addresses()).map(|range| (range.start, range.end))
    }

    fn cache_may_hold_rows(&self, py: Python) -> PyResult<bool> {
        detached(py, || self.0.cache_may_hold_rows())
    }

    fn read_local(&self, py: Python, first: usize, mut out: Raw) -> PyResult<()> {
        detached(py, || self.0.read_local(first, &mut out))
    }

    fn edit(&self, py: Python, stream: usize) -> PyResult<Edit> {
        detached(py, || self.0.edit_with(&options(stream, false)))
            .map(|edit| Edit(Mutex::new(Some(edit))))
    }

    fn fill_normal(&self, py: Python, seed: u64, mean: f32, deviation: f32) -> PyResult<()> {
        detached(py, || self.0.fill_normal(seed, mean, deviation))
    }

    fn migrate(&self, py: Python, to: &str, read_mostly: bool) -> PyResult<()> {
        let to = parse(to)?;
        detached(py, || self.0.migrate(to, read_mostly))
    }

    fn on(&self, group: &Group) -> PyResult<Self> {
        self.0.on(&group.0).map(Self).map_err(exception)
    }

    /// As JSON.
    fn stats(&self, py: Python) -> PyResult<String> {
        detached(py, || self.0.stats()).map(|stats| serde_json::json!(stats).to_string())
    }

    fn synchronize(&self, py: Python) -> PyResult<()> {
        detached(py, || self.0.synchronize())
    }

    fn close(&self, py: Python) -> PyResult<()> {
        detached(py, || self.0.close())
    }

    fn save(&self, py: Python, folder: PathBuf) -> PyResult<()> {
        detached(py, || self.0.save(folder))
    }

    fn load_files(&self, py: Python, files: &Files) -> PyResult<()> {
        detached(py, || self.0.load_files(&files.0))
    }

    fn check_files(&self, py: Python, files: &Files) -> PyResult<()> {
        detached(py, || self.0.check_files(&files.0))
    }

    fn export(&self, py: Python, path: PathBuf, parts: bool) -> PyResult<()> {
        detached(py, || {
            if parts {
                self.0.export_parts(path)
            } else {
                self.0.export_npy(path)
            }
        })
    }
}

#[pyfunction]
pub fn gather_many(
    py: Python,
    ids: Raw,
    targets: Vec<(Bound<Table>, Raw)>,
    stream: usize,
    padding: bool,
) -> PyResult<()> {
    let mut targets: Vec<_> = targets
        .iter()
        .map(|(table, out)| (&table.get().0, *out))
        .collect();
    detached(py, || {
        let targets = targets
            .iter_mut()
            .map(|(table, out)| (*table, out.into()))
            .collect();
        wholemem_core::Table::gather_many(&ids, targets, &options(stream, padding))
    })
}

#[pyclass(frozen)]
pub struct Prefetch {
    flight: Mutex<Option<wholemem_core::Prefetch<Raw>>>,
    _arrays: Py<PyAny>,
}

#[pymethods]
impl Prefetch {
    fn wait(&self, py: Python, stream: usize) -> PyResult<()> {
        detached(py, || {
            self.flight.lock().take().map_or(Ok(()), |flight| {
                flight.wait_with(&options(stream, false)).map(drop)
            })
        })
    }
}

impl Drop for Prefetch {
    /// The flight may need the GIL to land.
    fn drop(&mut self) {
        if let Some(flight) = self.flight.get_mut().take() {
            Python::try_attach(|py| crate::exit::detach(py, || drop(flight)));
        }
    }
}

#[pyclass(frozen)]
pub struct Edit(Mutex<Option<wholemem_core::Edit>>);

#[pymethods]
impl Edit {
    /// `first` is a row of this rank's shard if `local`, and otherwise an id.
    fn write(&self, py: Python, first: u64, values: Raw, local: bool) -> PyResult<()> {
        let write = |edit: &wholemem_core::Edit| {
            if local {
                edit.write_local(first as usize, &values)
            } else {
                edit.write_rows(first, &values)
            }
        };
        detached(py, || self.0.lock().iter().try_for_each(write))
    }

    fn require_exact(&self) {
        self.0
            .lock()
            .iter_mut()
            .for_each(wholemem_core::Edit::require_exact);
    }

    /// Ends it on this rank alone, unless it has been finished.
    fn abandon(&self, py: Python) {
        crate::exit::detach(py, || drop(self.0.lock().take()));
    }

    fn finish(&self, py: Python) -> PyResult<()> {
        detached(py, || {
            self.0
                .lock()
                .take()
                .map_or(Ok(()), wholemem_core::Edit::finish)
        })
    }
}
