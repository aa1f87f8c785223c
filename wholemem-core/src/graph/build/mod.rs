//! Making a graph.
//!
//! Edges are read three times, a window at a time: to check them, to count each node's, and to
//! place them in their lists. Then each list is sorted where it lies.

mod builder;
mod deal;
mod edges;
mod offsets;
mod passes;
mod placement;
mod saved;
mod sort;
mod survey;
mod types;

pub use builder::GraphBuilder;
pub use edges::Edges;
pub(crate) use edges::{EdgeArrays, EdgeReader, EdgeSource, StoredEdges};
pub(crate) use saved::{SavedGraph, StoredGraph};
