//! An opened file that notices when it is changed or replaced.

use super::at;
use crate::Result;
use rustix::process::{Resource, getrlimit};
use std::fs::{File, Metadata};
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, SystemTime};
use wholemem_comm::{ensure, error};

/// The clock that gives files their modification times ticks at least this often.
const CLOCK_TICK: Duration = Duration::from_millis(10);

/// The number of descriptors that the sources of this process keep open.
static KEPT_DESCRIPTORS: AtomicU64 = AtomicU64::new(0);

/// What tells one version of a file from another.
#[derive(Clone, Copy, PartialEq)]
struct Stamp {
    inode: u64,
    len: u64,
    modified: Option<SystemTime>,
}

impl Stamp {
    fn of(metadata: &Metadata) -> Self {
        Self {
            inode: metadata.ino(),
            len: metadata.len(),
            modified: metadata.modified().ok(),
        }
    }

    /// Waits until a write would change the stamp. Two writes in one tick get the same time.
    fn wait_for_next_tick(&self) {
        if let Some(modified) = self.modified
            && let Ok(age) = modified.elapsed()
        {
            std::thread::sleep(CLOCK_TICK.saturating_sub(age));
        }
    }
}

/// Counts one more kept descriptor. Returns false if a quarter of the process's limit is in use.
fn reserve_descriptor() -> bool {
    let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    let budget = limit / 4;
    KEPT_DESCRIPTORS
        .fetch_update(Relaxed, Relaxed, |kept| (kept < budget).then_some(kept + 1))
        .is_ok()
}

/// A file as it was when it was opened.
pub(crate) struct Source {
    /// The path as the user gave it.
    pub path: PathBuf,
    /// The path that stays right when the working directory changes.
    absolute: PathBuf,
    stamp: Stamp,
    /// Kept open while there are descriptors to spare, so that the file can be renamed or replaced.
    kept: Option<Arc<File>>,
}

impl Source {
    pub fn open(path: &Path) -> Result<Self> {
        // This check comes first, since opening a pipe would wait for its writer.
        let is_regular = at(path, path.metadata())?.is_file();
        ensure!(
            is_regular,
            InvalidInput,
            "{} is not a regular file",
            path.display()
        );
        let file = at(path, File::open(path))?;
        let stamp = Stamp::of(&at(path, file.metadata())?);
        let absolute = at(path, std::path::absolute(path))?;
        stamp.wait_for_next_tick();
        let kept = if reserve_descriptor() {
            Some(Arc::new(file))
        } else {
            None
        };
        Ok(Self {
            path: path.to_owned(),
            absolute,
            stamp,
            kept,
        })
    }

    pub fn len(&self) -> u64 {
        self.stamp.len
    }

    pub fn is_kept_open(&self) -> bool {
        self.kept.is_some()
    }

    /// The open file. After reading from it, call [`Source::check`] before trusting the bytes.
    pub fn file(&self) -> Result<Arc<File>> {
        if let Some(file) = &self.kept {
            return Ok(file.clone());
        }
        let file = at(&self.path, File::open(&self.absolute))?;
        Ok(Arc::new(file))
    }

    /// Checks that `file` is the one that was opened, and has not been written to since.
    pub fn check(&self, file: &File) -> Result<()> {
        let metadata = at(&self.path, file.metadata())?;
        self.check_unchanged(&metadata)
    }

    /// Checks that the path still leads to the file that was opened.
    pub fn check_name(&self) -> Result<()> {
        let metadata = at(&self.path, self.absolute.metadata())?;
        self.check_unchanged(&metadata)
    }

    fn check_unchanged(&self, metadata: &Metadata) -> Result<()> {
        let now = Stamp::of(metadata);
        if now == self.stamp {
            return Ok(());
        }
        let change = if now.inode != self.stamp.inode {
            "has been replaced"
        } else if now.len < self.stamp.len {
            "is too short: it has been truncated or rewritten"
        } else {
            "has been written to"
        };
        Err(error!(
            Io,
            "{}: the file {change} since it was opened",
            self.path.display()
        ))
    }
}

impl Drop for Source {
    fn drop(&mut self) {
        if self.kept.is_some() {
            KEPT_DESCRIPTORS.fetch_sub(1, Relaxed);
        }
    }
}

/// A reader with its own position. The descriptor's position is shared with threads and forks.
#[derive(Clone)]
pub(crate) struct FileCursor {
    file: Arc<File>,
    position: u64,
}

impl FileCursor {
    pub fn new(file: &Arc<File>, position: u64) -> Self {
        Self {
            file: file.clone(),
            position,
        }
    }
}

impl Read for FileCursor {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        let len = self.file.read_at(bytes, self.position)?;
        self.position += len as u64;
        Ok(len)
    }
}

impl Seek for FileCursor {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let position = match to {
            SeekFrom::Start(position) => Some(position),
            SeekFrom::Current(offset) => self.position.checked_add_signed(offset),
            SeekFrom::End(offset) => self.file.metadata()?.len().checked_add_signed(offset),
        };
        self.position = position.ok_or(io::ErrorKind::InvalidInput)?;
        Ok(self.position)
    }
}
