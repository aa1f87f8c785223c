//! Reading rows for a loader's batches.

use crate::array::{Raw, options};
use crate::call::{detached, parse};
use crate::group::Group;
use crate::table::Table;
use parking_lot::Mutex;
use pyo3::prelude::*;
use wholemem_core::{BatchOutputs, Pooling, Result};

/// The positions, the offsets and the output of a pool.
#[derive(FromPyObject)]
struct RawPool(Raw, Raw, Raw);

/// The output for a batch's rows, its pools, and their mode.
#[derive(FromPyObject)]
pub struct Outputs(Raw, Vec<RawPool>, #[pyo3(from_py_with = pooling)] Pooling);

fn pooling(name: &Bound<PyAny>) -> PyResult<Pooling> {
    parse(&name.extract::<String>()?)
}

impl Outputs {
    fn borrow(&mut self) -> BatchOutputs<'_> {
        let Self(rows, pools, pooling) = self;
        let mut outputs = BatchOutputs::new(rows.into());
        for RawPool(positions, offsets, out) in pools {
            let bags = [(&*positions).into(), (&*offsets).into()];
            // SAFETY: `pyg/_layout.py` makes the bags from the edges of the batch's own sample.
            unsafe { outputs.add_pool(bags, *pooling, out.into()) };
        }
        outputs
    }
}

/// Python keeps each batch's ids alive until it has been popped.
#[pyclass(frozen)]
pub struct Lookahead(
    /// Absent only during the drop.
    Mutex<Option<wholemem_core::Lookahead<Raw>>>,
);

impl Lookahead {
    fn run<T: Default + Send>(
        &self,
        py: Python,
        work: impl FnOnce(&mut wholemem_core::Lookahead<Raw>) -> Result<T> + Send,
    ) -> PyResult<T> {
        detached(py, || match &mut *self.0.lock() {
            Some(lookahead) => work(lookahead),
            None => Ok(T::default()),
        })
    }
}

#[pymethods]
impl Lookahead {
    #[new]
    fn new(table: &Table) -> Self {
        let lookahead = wholemem_core::Lookahead::new(&table.0, |ids: &Raw| ids.into());
        Self(Mutex::new(Some(lookahead)))
    }

    fn bytes_for(&self, py: Python, batches: Vec<Raw>, stream: usize) -> PyResult<usize> {
        self.run(py, |own| own.bytes_for(&batches, &options(stream, true)))
    }

    fn push(&self, py: Python, batches: Vec<Raw>, budget: usize, stream: usize) -> PyResult<()> {
        self.run(py, |own| {
            own.set_budget(budget);
            own.push(batches, &options(stream, true))
        })
    }

    fn pop(&self, py: Python, mut outputs: Outputs, stream: usize) -> PyResult<()> {
        self.run(py, |own| {
            own.pop_to(outputs.borrow(), &options(stream, true))?;
            Ok(())
        })
    }

    fn clear(&self, py: Python) -> PyResult<()> {
        self.run(py, |own| {
            own.clear();
            Ok(())
        })
    }
}

impl Drop for Lookahead {
    /// A stage that is under way may need the GIL to end.
    fn drop(&mut self) {
        let lookahead = self.0.get_mut().take();
        Python::try_attach(|py| crate::exit::detach(py, || drop(lookahead)));
    }
}

/// `arrays` are the values and the ids.
#[pyfunction]
pub fn read_array(
    py: Python,
    group: &Group,
    arrays: [Raw; 2],
    dim: usize,
    mut outputs: Outputs,
    stream: usize,
) -> PyResult<()> {
    detached(py, || {
        let arrays = arrays.each_ref().map(Into::into);
        let options = options(stream, true);
        wholemem_core::read_array(&group.0, arrays, dim, outputs.borrow(), &options)
    })
}
