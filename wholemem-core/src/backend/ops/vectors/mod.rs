//! Gathers, decodes and pools rows with AVX2. It gives the bits of the plain loops.

#[cfg(target_arch = "x86_64")]
mod gatherer;
#[cfg(target_arch = "x86_64")]
mod loads;
#[cfg(target_arch = "x86_64")]
mod pooler;
#[cfg(any(test, not(target_arch = "x86_64")))]
#[cfg_attr(target_arch = "x86_64", expect(dead_code, reason = "only compiled"))]
mod portable;
#[cfg(target_arch = "x86_64")]
mod reader;

#[cfg(not(target_arch = "x86_64"))]
pub(super) use portable::{Gatherer, Pooler, Reader};
#[cfg(target_arch = "x86_64")]
pub(super) use {gatherer::Gatherer, pooler::Pooler, reader::Reader};
