//! Sparse optimizers: only the rows that got a gradient change.

mod gradients;
mod method;
mod optimizer;

pub use method::{Method, Step};
pub use optimizer::Optimizer;
