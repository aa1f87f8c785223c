//! Locks between jobs, which end with the process that holds them.

use super::at;
use crate::Result;
use rustix::fs::{FlockOperation, flock};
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
    /// Nothing if another holds any lock on it. Over NFS, `file` must be open for writing.
    pub fn exclusive(file: File) -> Option<Self> {
        Self::take(file, FlockOperation::NonBlockingLockExclusive)
    }

    /// Nothing if another holds it exclusively.
    pub fn shared(file: File) -> Option<Self> {
        Self::take(file, FlockOperation::NonBlockingLockShared)
    }

    fn take(file: File, operation: FlockOperation) -> Option<Self> {
        match flock(&file, operation) {
            Err(rustix::io::Errno::WOULDBLOCK) => None,
            outcome => Some(Self {
                file,
                enforced: outcome.is_ok(),
                process: Process::current(),
            }),
        }
    }

    /// Whether `path` still leads to the locked file.
    pub fn is_at(&self, path: &Path) -> bool {
        matches!((self.file.metadata(), path.metadata()), (Ok(ours), Ok(named)) if ours.ino() == named.ino())
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        // A fork shares the lock: it would keep it past our close, and must not end it.
        if !self.process.forked() {
            _ = flock(&self.file, FlockOperation::Unlock);
        }
    }
}

/// A file that exists to be locked, for as long as it is.
pub(crate) struct LockFile {
    path: PathBuf,
    pub lock: Lock,
}

impl LockFile {
    /// Nothing if another job holds it.
    pub fn take(path: PathBuf) -> Result<Option<Self>> {
        let file = at(
            &path,
            OpenOptions::new()
                .create(true)
                .truncate(false)
                .write(true)
                .open(&path),
        )?;
        // Its last holder may have deleted it between our opening and our locking.
        Ok(Lock::exclusive(file)
            .filter(|lock| lock.is_at(&path))
            .map(|lock| Self { path, lock }))
    }
}

impl Drop for LockFile {
    fn drop(&mut self) {
        _ = fs::remove_file(&self.path);
    }
}
