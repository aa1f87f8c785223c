//! The operations of a table.

use crate::array::{Raw, options};
use crate::blocks::Edit;
use crate::call::{detached, exception, parse};
use crate::create::Files;
use crate::dlpack::View;
use crate::group::Group;
use crate::pool::RawPool;
use crate::prefetch::Prefetch;
use crate::train::Route;
use pyo3::buffer::PyBuffer;

use pyo3::prelude::*;

use std::path::PathBuf;
use wholemem_core::{ArrayMut, FeatureIds, Options, Partition};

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

    fn encoding(&self) -> String {
        self.0.encoding().to_string()
    }

    fn row_bytes(&self) -> usize {
        self.0.row_bytes()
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

    fn needs_peers(&self) -> bool {
        self.0.needs_peers()
    }

    fn has_slow_rows(&self) -> bool {
        self.0.has_slow_rows()
    }

    fn cache_is_learning(&self, py: Python) -> PyResult<bool> {
        detached(py, || self.0.cache_is_learning())
    }

    fn warm_cache(&self, py: Python, hotness: PyBuffer<f32>) -> PyResult<()> {
        let hotness = hotness.to_vec(py)?;
        detached(py, || self.0.warm_cache(&hotness))
    }

    fn local_rows(&self) -> usize {
        self.0.local_rows()
    }

    fn shard_rows(&self) -> Vec<u64> {
        self.0.shard_rows()
    }

    /// Whether this rank owns any id from `start` to below `end`.
    fn owns_any(&self, start: u64, end: u64) -> bool {
        !self.0.local_rows_in(start..end).is_empty()
    }

    /// Writes the id of each of this rank's rows to `out`.
    fn list_local_ids(&self, py: Python, out: PyBuffer<i64>) -> PyResult<()> {
        let ids = self.0.local_ids().flatten().map(|id| id as i64);
        out.copy_from_slice(py, &ids.collect::<Vec<_>>())
    }

    /// Replaces each of `ids` by its row in its owner's shard, and writes that rank to `owners`.
    fn place(&self, py: Python, ids: PyBuffer<i64>, owners: PyBuffer<i64>) -> PyResult<()> {
        let mut rows = Vec::new();
        let mut ranks = Vec::new();
        for id in ids.to_vec(py)? {
            let place = self.0.place(id as u64).map_err(exception)?;
            rows.push(place.row as i64);
            ranks.push(place.rank as i64);
        }
        ids.copy_from_slice(py, &rows)?;
        owners.copy_from_slice(py, &ranks)
    }

    fn gather(
        &self,
        py: Python,
        ids: Raw,
        mut out: Raw,
        stream: usize,
        padding: bool,
        deferred: bool,
    ) -> PyResult<()> {
        let options = options(stream, padding).deferred(deferred);
        detached(py, || self.0.gather_with(&ids, &mut out, &options))
    }

    fn look_up(
        &self,
        py: Python,
        ids: Raw,
        mut out: Raw,
        stream: usize,
    ) -> PyResult<Option<Route>> {
        let options = options(stream, false).deferred(true);
        let route = detached(py, || {
            self.0.look_up((&ids).into(), (&mut out).into(), &options)
        })?;
        Ok(route.map(Route))
    }

    fn set_sections(&self, sizes: Vec<(String, u64)>) -> PyResult<()> {
        self.0.set_sections(sizes).map_err(exception)
    }

    fn join_ids(
        &self,
        py: Python,
        features: Vec<RawFeature>,
        mut ids: Raw,
        mut offsets: Option<Raw>,
        stream: usize,
    ) -> PyResult<()> {
        detached(py, || {
            let features: Vec<_> = features.iter().map(RawFeature::feature).collect();
            let offsets = offsets.as_mut().map(ArrayMut::from);
            self.0.join_ids(
                &features,
                (&mut ids).into(),
                offsets,
                &options(stream, false),
            )
        })
    }

    fn raise_bad(&self, value: i64, position: u64, is_offset: bool) -> PyResult<()> {
        Err(exception(self.0.explain(value, position, is_offset)))
    }

    fn is_same(&self, other: &Self) -> bool {
        self.0.is(&other.0)
    }

    fn is_replayed(&self) -> bool {
        self.0.is_replayed()
    }

    fn may_miss_writes(&self, py: Python) -> PyResult<bool> {
        detached(py, || self.0.may_miss_writes())
    }

    fn retire_write_back(&self, py: Python) -> PyResult<()> {
        detached(py, || self.0.retire_write_back())
    }

    fn gather_ranges(
        &self,
        py: Python,
        starts: PyBuffer<i64>,
        ends: PyBuffer<i64>,
        mut out: Raw,
        stream: usize,
    ) -> PyResult<()> {
        let starts = starts.to_vec(py)?;
        let ends = ends.to_vec(py)?;
        detached(py, || {
            self.0
                .gather_ranges_with(&starts, &ends, &mut out, &options(stream, false))
        })
    }

    fn scatter(
        &self,
        py: Python,
        ids: Raw,
        values: Raw,
        stream: usize,
        flags: Flags,
    ) -> PyResult<()> {
        let Flags(add, padding, unique, one_sided, deferred) = flags;
        let options = options(stream, padding)
            .unique(unique)
            .one_sided(one_sided)
            .deferred(deferred);
        detached(py, || match add {
            true => self.0.scatter_add_with(&ids, &values, &options),
            false => self.0.scatter_with(&ids, &values, &options),
        })
    }

    /// `arrays` owns the memory of `raw`: the ids and the output.
    fn prefetch(
        &self,
        arrays: Bound<PyAny>,
        raw: (Raw, Raw),
        how: PrefetchOptions,
    ) -> PyResult<Prefetch> {
        let (ids, out) = raw;
        let options = how.options();
        let pending = detached(arrays.py(), || self.0.prefetch_with(ids, out, &options))?;
        Ok(Prefetch::new(pending, arrays))
    }

    fn pool(
        &self,
        py: Python,
        pool: RawPool,
        mut out: Raw,
        stream: usize,
        padding: bool,
        deferred: bool,
    ) -> PyResult<()> {
        let options = options(stream, padding).deferred(deferred);
        detached(py, || {
            self.0
                .pool_with(pool.bags(), pool.pooling(), &mut out, &options)
        })
    }

    /// `arrays` owns the memory of `raw`: the bags and the output.
    fn prefetch_pool(
        &self,
        arrays: Bound<PyAny>,
        raw: (RawPool, Raw),
        how: PrefetchOptions,
    ) -> PyResult<Prefetch> {
        let (pool, out) = raw;
        let options = how.options();
        let pending = detached(arrays.py(), || {
            self.0
                .prefetch_pool(pool, RawPool::bags, pool.pooling(), out, &options)
        })?;
        Ok(Prefetch::new(pending, arrays))
    }

    fn check_encodable(
        &self,
        py: Python,
        values: Raw,
        first: usize,
        stream: usize,
    ) -> PyResult<()> {
        detached(py, || {
            self.0
                .check_encodable((&values).into(), first, &options(stream, false))
        })
    }

    /// The shard of `rank`, or the whole table.
    fn view(&self, py: Python, rank: Option<usize>) -> PyResult<View> {
        let view = detached(py, || {
            self.0.synchronize()?;
            match rank {
                Some(rank) => self.0.shard(rank),
                None => self.0.whole(),
            }
        })?;
        Ok(View::new(&self.0, view))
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
        detached(py, || self.0.edit_with(&options(stream, false))).map(Edit::new)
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

/// Python's `How`. Without a stream, the prefetch follows none of the caller's.
#[derive(FromPyObject)]
struct PrefetchOptions {
    stream: Option<usize>,
    padding: bool,
    deferred: bool,
    multiprocessors: Option<usize>,
}

impl PrefetchOptions {
    fn options(&self) -> Options {
        let options = options(self.stream.unwrap_or(0), self.padding)
            .ahead(self.stream.is_none())
            .deferred(self.deferred);
        match self.multiprocessors {
            Some(count) => options.multiprocessors(count),
            None => options,
        }
    }
}

/// The tuple `(section, ids, offsets, first offset, number of bags)`.
#[derive(FromPyObject)]
struct RawFeature(usize, Raw, Option<Raw>, i64, usize);

impl RawFeature {
    fn feature(&self) -> FeatureIds<'_> {
        let Self(section, ids, offsets, origin, bags) = self;
        FeatureIds {
            section: *section,
            ids: ids.into(),
            offsets: offsets.as_ref().map(Into::into),
            origin: *origin,
            bags: *bags,
        }
    }
}

/// Python's `Flags`, as a tuple since that is the quickest to read: add, padding, unique,
/// one-sided, deferred.
#[derive(FromPyObject)]
struct Flags(bool, bool, bool, bool, bool);

#[pyfunction]
pub fn gather_many(
    py: Python,
    ids: Raw,
    targets: Vec<(Bound<Table>, Raw)>,
    stream: usize,
    padding: bool,
) -> PyResult<()> {
    let tables: Vec<_> = targets.iter().map(|(table, _)| &table.get().0).collect();
    let mut outs: Vec<Raw> = targets.iter().map(|&(_, out)| out).collect();
    detached(py, || {
        let outs = outs.iter_mut().map(ArrayMut::from);
        let targets = tables.into_iter().zip(outs).collect();
        wholemem_core::Table::gather_many(&ids, targets, &options(stream, padding))
    })
}
