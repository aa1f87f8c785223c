//! Locks between jobs, which end with the process that holds them.

use super::at;
use crate::Result;
use rustix::fs::{FlockOperation, flock};
use rustix::io::Errno;
use std::fs::{self, File, OpenOptions};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use wholemem_comm::Process;

/// A lock on an open file or folder.
pub(crate) struct Lock {
    pub file: File,
    /// False on a file system that has no locks.
    pub enforced: bool,
    process: Process,
}

impl Lock {
    /// Returns `None` if the file is already locked. Over NFS, `file` must be open for writing.
    pub fn exclusive(file: File) -> Option<Self> {
        Self::take(file, FlockOperation::NonBlockingLockExclusive)
    }

    /// Returns `None` if the file is already locked exclusively.
    pub fn shared(file: File) -> Option<Self> {
        Self::take(file, FlockOperation::NonBlockingLockShared)
    }

    fn take(file: File, operation: FlockOperation) -> Option<Self> {
        let result = flock(&file, operation);
        if result == Err(Errno::WOULDBLOCK) {
            return None;
        }
        Some(Self {
            file,
            enforced: result.is_ok(),
            process: Process::current(),
        })
    }

    /// Whether `path` still leads to the locked file.
    pub fn is_at(&self, path: &Path) -> bool {
        let Ok(locked) = self.file.metadata() else {
            return false;
        };
        let Ok(named) = path.metadata() else {
            return false;
        };
        locked.ino() == named.ino()
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        // A forked child shares the lock. So closing the file is not enough to release it, and
        // the child must not release it for its parent.
        if !self.process.forked() {
            _ = flock(&self.file, FlockOperation::Unlock);
        }
    }
}

/// A file that exists only to be locked. It is deleted when the lock is released.
pub(crate) struct LockFile {
    path: PathBuf,
    pub lock: Lock,
}

impl LockFile {
    /// Returns `None` if another job holds the lock.
    pub fn take(path: PathBuf) -> Result<Option<Self>> {
        let opened = OpenOptions::new()
            .create(true)
            .truncate(false)
            .write(true)
            .open(&path);
        let file = at(&path, opened)?;
        let Some(lock) = Lock::exclusive(file) else {
            return Ok(None);
        };
        // Its last holder may have deleted the file after we opened it and before we locked it.
        if !lock.is_at(&path) {
            return Ok(None);
        }
        Ok(Some(Self { path, lock }))
    }
}

impl Drop for LockFile {
    fn drop(&mut self) {
        _ = fs::remove_file(&self.path);
    }
}
