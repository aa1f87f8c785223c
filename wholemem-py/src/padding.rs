//! Padding a loader's batches.

use crate::array::{Raw, options};
use crate::call::detached;
use crate::group::Group;
use pyo3::prelude::*;
use wholemem_core::Padding;

/// The counts of the hops, and the sizes that they are padded to.
#[derive(FromPyObject)]
pub struct Hops(Vec<u32>, Vec<u32>);

impl Hops {
    fn padding(&self) -> Padding<'_> {
        Padding {
            counts: &self.0,
            sizes: &self.1,
        }
    }
}

/// `outputs` are the padded values, and their mask.
#[pyfunction]
pub fn pad_values(
    py: Python,
    group: &Group,
    hops: Hops,
    values: Raw,
    fill: i64,
    outputs: (Raw, Option<Raw>),
    stream: usize,
) -> PyResult<()> {
    let (mut out, mut mask) = outputs;
    detached(py, || {
        hops.padding().values(
            &group.0,
            (&values).into(),
            fill,
            (&mut out).into(),
            mask.as_mut().map(Into::into),
            &options(stream, false),
        )
    })
}

/// `hops` are those of the edges, the sources and the targets.
#[pyfunction]
pub fn pad_edges(
    py: Python,
    group: &Group,
    hops: [Hops; 3],
    edge_index: Raw,
    mut out: Raw,
    stream: usize,
) -> PyResult<()> {
    let [edges, sources, targets] = hops.each_ref().map(Hops::padding);
    detached(py, || {
        edges.edges(
            &group.0,
            (&edge_index).into(),
            [sources, targets],
            (&mut out).into(),
            &options(stream, false),
        )
    })
}
