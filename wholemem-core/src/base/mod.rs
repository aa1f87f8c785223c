//! Plain values and arithmetic that every layer uses.

pub(crate) mod background;
pub(crate) mod dtype;
pub(crate) mod limits;
pub(crate) mod partition;
