//! A file as it was when it was opened. Its name may since have gone to another, or its content changed.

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

/// Files are stamped by a clock that ticks at least this often.
const CLOCK_TICK: Duration = Duration::from_millis(10);

/// The descriptors that all sources of this process keep.
static KEPT: AtomicU64 = AtomicU64::new(0);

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
}

pub(crate) struct Source {
    /// As the user gave it.
    pub path: PathBuf,
    /// The same, whatever the working directory becomes.
    absolute: PathBuf,
    stamp: Stamp,
    /// Kept open while descriptors are plenty, so that the file outlasts its name.
    kept: Option<Arc<File>>,
}

impl Source {
    pub fn open(path: &Path) -> Result<Self> {
        // Opening a pipe would wait for its writer.
        let regular = at(path, path.metadata())?.is_file();
        ensure!(
            regular,
            InvalidInput,
            "{} is not a regular file",
            path.display()
        );
        let file = at(path, File::open(path))?;
        let stamp = Stamp::of(&at(path, file.metadata())?);
        let absolute = at(path, std::path::absolute(path))?;
        // A change within the tick of the last one would leave the stamp as it is.
        if let Some(Ok(age)) = stamp.modified.map(|modified| modified.elapsed()) {
            std::thread::sleep(CLOCK_TICK.saturating_sub(age));
        }
        let budget = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX) / 4;
        let may_keep = KEPT
            .fetch_update(Relaxed, Relaxed, |kept| (kept < budget).then_some(kept + 1))
            .is_ok();
        Ok(Self {
            path: path.into(),
            absolute,
            stamp,
            kept: may_keep.then(|| Arc::new(file)),
        })
    }

    pub fn len(&self) -> u64 {
        self.stamp.len
    }

    pub fn is_kept_open(&self) -> bool {
        self.kept.is_some()
    }

    /// The file. What is read from it counts only once [`Source::check`] has passed.
    pub fn file(&self) -> Result<Arc<File>> {
        match &self.kept {
            Some(file) => Ok(file.clone()),
            None => at(&self.path, File::open(&self.absolute)).map(Arc::new),
        }
    }

    /// Checks that `file` is the one that was opened, and has not been written since.
    pub fn check(&self, file: &File) -> Result<()> {
        self.compare(&at(&self.path, file.metadata())?)
    }

    /// Checks that the path still leads to that file.
    pub fn check_name(&self) -> Result<()> {
        self.compare(&at(&self.path, self.absolute.metadata())?)
    }

    fn compare(&self, metadata: &Metadata) -> Result<()> {
        let now = Stamp::of(metadata);
        let change = match now {
            _ if now == self.stamp => return Ok(()),
            Stamp { inode, .. } if inode != self.stamp.inode => "has been replaced",
            Stamp { len, .. } if len < self.stamp.len => {
                "is too short: it has been cut or written anew"
            }
            _ => "has been written to",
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
            KEPT.fetch_sub(1, Relaxed);
        }
    }
}

/// Reads a file from a position of its own, since threads and forks share a descriptor's.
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
