//! Making graphs, and their operations.

use crate::array::Raw;
use crate::call::{detached, exception};
use crate::create::{Files, Plan};
use crate::sample::{Batch, Sampling, sample, sample_for_loader};
use pyo3::buffer::PyBuffer;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use std::path::PathBuf;
use wholemem_core::{Edges, GraphBuilder};

/// The source type, the relation and the target type.
#[derive(FromPyObject)]
pub struct EdgeType(String, String, String);

impl EdgeType {
    pub fn name(&self) -> [&str; 3] {
        [&self.0, &self.1, &self.2]
    }
}

#[derive(FromPyObject)]
enum GivenEdges {
    Pairs {
        sources: Raw,
        targets: Raw,
        local: bool,
        weights: Option<Raw>,
        times: Option<Raw>,
    },
    Csc {
        offsets: Raw,
        sources: Raw,
        weights: Option<Raw>,
        times: Option<Raw>,
    },
    InFiles {
        files: Py<Files>,
        undirected: bool,
        weights: Option<String>,
        times: Option<String>,
    },
}

fn with_values<'a>(
    mut edges: Edges<'a>,
    weights: &'a Option<Raw>,
    times: &'a Option<Raw>,
) -> Edges<'a> {
    if let Some(weights) = weights {
        edges = edges.weights(weights);
    }
    if let Some(times) = times {
        edges = edges.times(times);
    }
    edges
}

impl GivenEdges {
    fn edges(&self) -> Edges<'_> {
        match self {
            Self::Pairs {
                sources,
                targets,
                local,
                weights,
                times,
            } => {
                let make = if *local { Edges::local } else { Edges::new };
                with_values(make(sources, targets), weights, times)
            }
            Self::Csc {
                offsets,
                sources,
                weights,
                times,
            } => with_values(Edges::from_csc(offsets, sources), weights, times),
            Self::InFiles {
                files,
                undirected,
                weights,
                times,
            } => {
                let files = files.get().0.clone();
                Edges::from_columns(files, weights.as_deref(), times.as_deref())
                    .undirected(*undirected)
            }
        }
    }
}

#[pyclass(frozen)]
pub struct Graph(pub wholemem_core::Graph);

fn build(py: Python, plan: &Plan, builder: GraphBuilder) -> PyResult<Graph> {
    let mut builder = builder.layout(plan.layout);
    if let Some(location) = plan.location {
        builder = builder.location(location);
    }
    if let Some(partition) = &plan.partition {
        builder = builder.partition(partition.clone());
    }
    detached(py, || builder.build(&plan.group)).map(Graph)
}

#[pymethods]
impl Graph {
    #[new]
    fn new(
        py: Python,
        plan: &Plan,
        edges: Vec<(EdgeType, GivenEdges)>,
        num_nodes: Vec<(String, u64)>,
        node_times: Vec<(String, Raw)>,
    ) -> PyResult<Self> {
        let edges = edges
            .iter()
            .map(|(name, given)| (name.name(), given.edges()));
        let mut builder = GraphBuilder::typed(edges);
        for (node_type, nodes) in &num_nodes {
            builder = builder.num_nodes_of(node_type, *nodes);
        }
        for (node_type, times) in &node_times {
            builder = builder.node_times_of(node_type, times);
        }
        build(py, plan, builder)
    }

    #[staticmethod]
    fn load(py: Python, plan: &Plan, folder: PathBuf) -> PyResult<Self> {
        build(py, plan, GraphBuilder::from_checkpoint(folder))
    }

    fn node_types(&self) -> Vec<(&str, u64)> {
        self.0.node_types()
    }

    fn edge_types(&self) -> Vec<([&str; 3], u64)> {
        self.0.edge_types()
    }

    /// The layout and the location.
    fn placement(&self) -> (String, String) {
        (self.0.layout().to_string(), self.0.location().to_string())
    }

    fn sample(
        &self,
        batches: Vec<Batch>,
        sampling: &Sampling,
        allocate: Bound<PyAny>,
        stream: usize,
    ) -> PyResult<()> {
        sample(self, batches, sampling, allocate, stream)
    }

    /// Each batch comes with its seed.
    fn sample_for_loader(
        &self,
        batches: Vec<(Batch, u64)>,
        sampling: &Sampling,
        allocate: Bound<PyAny>,
        stream: usize,
    ) -> PyResult<()> {
        sample_for_loader(self, batches, sampling, allocate, stream)
    }

    fn needs_peers(&self) -> bool {
        self.0.needs_peers()
    }

    /// Gives the number of hops.
    fn check_sampling(&self, sampling: &Sampling) -> PyResult<usize> {
        self.0.check_sampling(&sampling.0).map_err(exception)
    }

    fn degrees(&self, py: Python, edge_type: EdgeType, out: PyBuffer<i64>) -> PyResult<()> {
        let degrees = detached(py, || self.0.degrees_of(edge_type.name()))?;
        out.copy_from_slice(py, &degrees)
    }

    /// As JSON.
    fn stats(&self) -> PyResult<String> {
        let json = serde_json::to_string(&self.0.stats());
        json.map_err(|cause| PyValueError::new_err(cause.to_string()))
    }

    fn save(&self, py: Python, folder: PathBuf) -> PyResult<()> {
        detached(py, || self.0.save(folder))
    }

    fn close(&self, py: Python) -> PyResult<()> {
        detached(py, || self.0.close())
    }
}
