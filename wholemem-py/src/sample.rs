//! Sampling into arrays that Python allocates once their sizes are known.

use crate::array::{Raw, options};
use crate::call::{detached, parse};
use crate::graph::{EdgeType, Graph};
use crate::group::Group;
use pyo3::prelude::*;
use wholemem_comm::error;
use wholemem_core::{ArrayMut, Result, SampleSink, SampleSizes, Seeds};

/// How to sample, checked as far as its types go.
#[pyclass(frozen)]
pub struct Sampling(pub wholemem_core::Sampling);

/// `replace`, `method`, `weighted`, `temporal` and `disjoint`.
#[derive(FromPyObject)]
struct Choices(bool, String, Option<bool>, Option<String>, bool);

#[pymethods]
impl Sampling {
    #[new]
    fn new(
        fan_out: Vec<i64>,
        by_type: Vec<(EdgeType, Vec<i64>)>,
        seed: u64,
        batch_number: u64,
        choices: Choices,
    ) -> PyResult<Self> {
        let Choices(replace, method, weighted, temporal, disjoint) = choices;
        let mut sampling = wholemem_core::Sampling::new(&fan_out)
            .seed(seed)
            .batch_number(batch_number)
            .replace(replace)
            .method(parse(&method)?)
            .disjoint(disjoint);
        for (edge_type, fan_out) in by_type {
            sampling = sampling.fan_out_of(edge_type.name(), &fan_out);
        }
        if let Some(weighted) = weighted {
            sampling = sampling.weighted(weighted);
        }
        if let Some(temporal) = temporal {
            sampling = sampling.temporal(parse(&temporal)?);
        }
        Ok(Self(sampling))
    }
}

/// The seeds and their times by node type, and the hidden edges' sources and targets.
#[derive(FromPyObject)]
pub struct Batch(
    Vec<(String, Raw)>,
    Vec<(String, Raw)>,
    Vec<(EdgeType, Raw, Raw)>,
);

impl Batch {
    fn seeds(&self) -> Seeds<'_> {
        let Self(nodes, times, hidden) = self;
        let mut seeds = Seeds::default();
        for (node_type, ids) in nodes {
            seeds = seeds.of_type(node_type, ids);
        }
        for (node_type, times) in times {
            seeds = seeds.times_of(node_type, times);
        }
        for (edge_type, sources, targets) in hidden {
            seeds = seeds.hide_of(edge_type.name(), sources, targets);
        }
        seeds
    }
}

/// Asks a Python function for the arrays. It keeps them alive.
struct PythonSink {
    allocate: Py<PyAny>,
    arrays: Vec<Raw>,
    raised: Option<PyErr>,
}

impl SampleSink for PythonSink {
    fn allocate(&mut self, sizes: Vec<SampleSizes>) -> Result<Vec<ArrayMut<'_>>> {
        let as_tuple =
            |sizes: SampleSizes| (sizes.nodes_per_hop, sizes.edges_per_hop, sizes.disjoint);
        let sizes: Vec<_> = sizes.into_iter().map(as_tuple).collect();
        let call = |py: Python| self.allocate.call1(py, (sizes,))?.extract(py);
        match Python::try_attach(call) {
            Some(Ok(arrays)) => self.arrays = arrays,
            Some(Err(raised)) => {
                let error = error!(OutOfMemory, "no arrays for the sample: {raised}");
                self.raised = Some(raised);
                return Err(error);
            }
            None => return Err(error!(Interrupted, "Python is ending")),
        }
        Ok(self.arrays.iter_mut().map(ArrayMut::from).collect())
    }
}

/// Runs `work` without the GIL. If `allocate` raises, so does this.
fn with_sink(
    allocate: Bound<PyAny>,
    work: impl FnOnce(&mut dyn SampleSink) -> Result<()> + Send,
) -> PyResult<()> {
    let py = allocate.py();
    let mut sink = PythonSink {
        allocate: allocate.unbind(),
        arrays: Vec::new(),
        raised: None,
    };
    let outcome = detached(py, || work(&mut sink));
    sink.raised.map_or(outcome, Err)
}

pub fn sample(
    graph: &Graph,
    batches: Vec<Batch>,
    sampling: &Sampling,
    allocate: Bound<PyAny>,
    stream: usize,
) -> PyResult<()> {
    let batches: Vec<Seeds> = batches.iter().map(Batch::seeds).collect();
    with_sink(allocate, |sink| {
        graph
            .0
            .sample_to(&batches, &sampling.0, sink, &options(stream, false))
    })
}

pub fn sample_for_loader(
    graph: &Graph,
    batches: Vec<(Batch, u64)>,
    sampling: &Sampling,
    allocate: Bound<PyAny>,
    stream: usize,
) -> PyResult<()> {
    let mut seeded = Vec::new();
    for (batch, seed) in &batches {
        seeded.push(batch.seeds().seed(*seed));
    }
    with_sink(allocate, |sink| {
        graph
            .0
            .sample_for_loader(&seeded, &sampling.0, sink, &options(stream, false))
    })
}

/// The numbers of the lists, where each begins, where the last ends, and the weights.
#[derive(FromPyObject)]
pub struct Lists(Raw, Raw, u64, Option<Raw>);

#[pyfunction]
pub fn draw_positions(
    group: &Group,
    lists: Lists,
    sampling: &Sampling,
    allocate: Bound<PyAny>,
    stream: usize,
) -> PyResult<()> {
    let Lists(numbers, begins, edges, mut weights) = lists;
    with_sink(allocate, |sink| {
        wholemem_core::draw_positions(
            &group.0,
            [(&numbers).into(), (&begins).into()],
            edges,
            weights.as_mut().map(ArrayMut::from),
            &sampling.0,
            sink,
            &options(stream, false),
        )
    })
}

#[pyfunction]
pub fn append_unique(
    py: Python,
    group: &Group,
    inputs: [Raw; 2],
    mut outputs: [Raw; 2],
    stream: usize,
) -> PyResult<usize> {
    detached(py, || {
        let inputs = inputs.each_ref().map(Into::into);
        let outputs = outputs.each_mut().map(Into::into);
        wholemem_core::append_unique(&group.0, inputs, outputs, &options(stream, false))
    })
}
