//! What the ranks of one node share: a board in memory, and a way to pass memory handles.

mod board;
mod handles;

pub(crate) use board::Board;
pub(crate) use handles::{Handles, Listener};
