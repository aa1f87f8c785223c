//! A counter that survives a fork.

use super::host::Mapping;
use crate::Result;
use std::sync::atomic::AtomicU64;

/// One word, at first 0, that this process and its forked children share.
pub(crate) struct ForkCounter(Mapping);

impl ForkCounter {
    pub fn new() -> Result<Self> {
        Ok(Self(Mapping::inherited(size_of::<u64>())?))
    }

    pub fn word(&self) -> &AtomicU64 {
        // SAFETY: the mapping starts on a page, lives as long as `self`, and has no other use.
        unsafe { AtomicU64::from_ptr(self.0.address as *mut u64) }
    }
}
