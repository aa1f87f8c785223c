//! Sampling.
//!
//! A call's batches are sampled in *waves*, as many at a time as fit a budget of memory. A wave
//! takes one *step* for each hop and edge type: it lists the frontier's requests, draws their
//! edges, and numbers the new nodes. Sizes stay in the queue's memory until the last step. Then the
//! host reads them, and the batches are written to arrays of just that size.

mod call;
mod emit;
mod forest;
mod node_times;
mod output;
mod padding;
mod primitives;
mod recipe;
mod remote;
mod sampler;
mod seeds;
mod settings;
mod step;
mod wave;

pub use emit::{SampleSink, SampleSizes};
pub use output::{Sample, SampledEdges, SampledNodes};
pub use padding::Padding;
pub use primitives::{append_unique, draw_positions};
pub use seeds::Seeds;
pub use settings::{SampleMethod, Sampling, Temporal};
