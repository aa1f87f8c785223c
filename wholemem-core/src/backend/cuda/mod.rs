//! The CUDA back end: launching kernels and copies in a stream.

mod compile;
mod control;
mod copies;
mod layout;
mod module;
mod queue;
mod staging;

pub(crate) use compile::nvrtc_version;
pub(crate) use control::HostWords;
pub(super) use layout::{Field, KernelStruct, StructLayout, kernel_struct};
pub use module::CUDA_HEADER;
pub(super) use module::{CopyVariant, Module, PacketVariant, PoolVariant, ReduceVariant};
pub(super) use queue::{GpuQueue, Grid, THREADS, WARP};
