//! A multi-GPU distributed embedding store: tables too big for one GPU, read and written by id.
//!
//! Form a [`Group`], build a [`Table`] on it with a [`TableBuilder`], and gather or scatter rows.
//!
//! ```
//! use wholemem_core::{DType, Group, TableBuilder};
//!
//! let group = Group::builder().solo()?;
//! let table = TableBuilder::new(&[1000, 2], DType::F32).build(&group)?;
//! table.scatter(&[7i64], &[0.5f32, 1.5])?;
//! assert_eq!(table.gather::<f32>(&[7i64, 0])?, [0.5, 1.5, 0.0, 0.0]);
//! # Ok::<(), wholemem_core::Error>(())
//! ```
#![warn(missing_docs)]

mod backend;
mod base;
mod exchange;
mod group;
mod io;
mod memory;
mod storage;
mod table;
mod train;

pub use backend::array::{Array, ArrayMut, DeviceBuffer};
pub use backend::system::{System, system};
pub use backend::{BulkCopy, Staging};
pub use base::dtype::{DType, Element};
pub use base::partition::Partition;
pub use group::options::Options;
pub use group::{Group, GroupBuilder, Join};
pub use half::{bf16, f16};
pub use io::checkpoint::Checkpoint;
#[doc(hidden)]
pub use io::checkpoint::Snapshot;
pub use io::files::Files;
pub use memory::{Allocations, allocations};
pub use table::{
    Cache, DeviceView, Edit, Layout, Location, Prefetch, Stats, Table, TableBuilder, View,
};
pub use train::optimizer::{Method, Optimizer, Step};
pub use wholemem_comm::{Device, Error, ErrorKind, Result};

/// The text of `wholemem.cuh`, through which a CUDA kernel addresses a [`DeviceView`].
pub const CUDA_HEADER: &str = include_str!("../include/wholemem.cuh");

#[cfg(doctest)]
#[doc = include_str!("../../docs/rust.md")]
struct Manual;

#[cfg(doctest)]
#[doc = include_str!("../tests/released/rust.md")]
struct ReleasedManual;
