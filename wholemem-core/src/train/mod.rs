//! Sparse optimizers: only the rows that got a gradient change.

mod apply;
mod bundle;
mod gradients;
mod locate;
mod method;
mod optimizer;
mod pass;
mod schedule;
mod set;

pub use gradients::Gradients;
pub use method::{Method, Step};
pub use optimizer::Optimizer;
pub use set::OptimizerSet;
