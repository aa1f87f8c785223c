//! Puts exported files in the place of older ones, so that no reader finds a mix of both.
//!
//! A file is written under a hidden name, which its writer locks, and renamed once all are whole.

use super::{Lock, LockFile, at};
use crate::Result;
use crate::base::unique_number;
use std::ffi::OsString;
use std::fs::{self, File, OpenOptions};
use std::path::{Path, PathBuf};
use wholemem_comm::{Call, ensure};

const PARTIAL: &str = ".partial";

/// Whether `name` is that of an unfinished export: `{name}.{16 hex digits}.partial`.
pub(super) fn is_partial(name: &str) -> bool {
    let number = name
        .strip_suffix(PARTIAL)
        .and_then(|rest| rest.rsplit_once('.'));
    number.is_some_and(|(_, number)| {
        number.len() == 16 && number.bytes().all(|digit| digit.is_ascii_hexdigit())
    })
}

/// `.{name}{suffix}` beside `path`, which globs pass over.
fn hidden(path: &Path, suffix: &str) -> PathBuf {
    let mut name = OsString::from(".");
    name.push(path.file_name().unwrap_or_default());
    name.push(suffix);
    path.with_file_name(name)
}

fn folder_of(path: &Path) -> &Path {
    path.parent()
        .filter(|folder| !folder.as_os_str().is_empty())
        .unwrap_or(Path::new("."))
}

/// Deletes what killed exports to `path` have left. Those that still run hold their locks.
fn remove_abandoned(path: &Path) {
    let own_name = path.file_name().unwrap_or_default().to_string_lossy();
    for entry in fs::read_dir(folder_of(path))
        .into_iter()
        .flatten()
        .flatten()
    {
        let name = entry.file_name().to_string_lossy().into_owned();
        let target = name
            .strip_prefix('.')
            .and_then(|rest| rest.rsplitn(3, '.').nth(2));
        if is_partial(&name) && target == Some(&own_name) {
            let lock = OpenOptions::new()
                .write(true)
                .open(entry.path())
                .ok()
                .and_then(Lock::exclusive);
            if lock.as_ref().is_some_and(|lock| lock.enforced) {
                _ = fs::remove_file(entry.path());
            }
        }
    }
}

/// The files of one export. The rank with a file's index makes it, and any rank may write to it.
pub(super) struct Replacement<'a> {
    call: &'a Call,
    paths: Vec<&'a Path>,
    /// Tells this export's files from another's.
    number: u64,
    own: Option<Lock>,
}

impl<'a> Replacement<'a> {
    /// Collective.
    pub fn begin(call: &'a Call, paths: Vec<&'a Path>) -> Result<Self> {
        let leads = call.comm().rank() == 0;
        let number = call.maximum(if leads { unique_number() } else { 0 })?;
        let mut replacement = Self {
            call,
            paths,
            number,
            own: None,
        };
        call.try_all(|| replacement.create())?;
        Ok(replacement)
    }

    /// Where the file `index` is written.
    pub fn partial(&self, index: usize) -> PathBuf {
        hidden(
            self.paths[index],
            &format!(".{:016x}{PARTIAL}", self.number),
        )
    }

    fn rank(&self) -> usize {
        self.call.comm().rank()
    }

    fn create(&mut self) -> Result<()> {
        let Some(&path) = self.paths.get(self.rank()) else {
            return Ok(());
        };
        ensure!(!path.is_dir(), Io, "{} is a folder", path.display());
        remove_abandoned(path);
        // Until it is locked, another export may take it for abandoned.
        let partial = self.partial(self.rank());
        let create = || {
            let file = at(path, File::create(&partial))?;
            Ok(Lock::exclusive(file).filter(|lock| lock.is_at(&partial)))
        };
        self.own = Some(self.call.deadline().wait(create)?);
        Ok(())
    }

    fn rename(&self, index: usize) -> Result<()> {
        at(
            self.paths[index],
            fs::rename(self.partial(index), self.paths[index]),
        )
    }

    /// Gives the files their names. The first of several goes missing while the others change, so
    /// a reader never finds a whole set of two exports, even if this one is killed. Collective.
    pub fn commit(self) -> Result<()> {
        let call = self.call;
        let rank = self.rank();
        let _lock = call.try_all(|| self.lock_set())?;
        let unreachable = call.try_all(|| match rank {
            0 => self.rename_reachable(),
            _ => Ok(Vec::new()),
        })?;
        let unreachable = call.all_gather(&unreachable)?.swap_remove(0);
        let rename_if = |own_turn: bool| if own_turn { self.rename(rank) } else { Ok(()) };
        if !unreachable.is_empty() {
            call.try_all(|| rename_if(unreachable.contains(&rank)))?;
            call.try_all(|| rename_if(rank == 0))?;
        }
        call.try_all(|| self.sync_folder())
    }

    /// Rank 0's lock on a set of several files.
    fn lock_set(&self) -> Result<Option<LockFile>> {
        if self.rank() > 0 || self.paths.len() == 1 {
            return Ok(None);
        }
        let take = || LockFile::take(hidden(self.paths[0], ".lock"));
        self.call.deadline().wait(take).map(Some)
    }

    /// Rank 0 renames what it can reach, which keeps the gap short. Gives the indices of the rest.
    fn rename_reachable(&self) -> Result<Vec<usize>> {
        let first = self.paths[0];
        if self.paths.len() > 1 && first.exists() {
            at(first, fs::remove_file(first))?;
        }
        let mut unreachable = Vec::new();
        for index in 1..self.paths.len() {
            if self.partial(index).exists() {
                self.rename(index)?;
            } else {
                unreachable.push(index);
            }
        }
        if unreachable.is_empty() {
            self.rename(0)?;
        }
        Ok(unreachable)
    }

    fn sync_folder(&self) -> Result<()> {
        let Some(path) = self.paths.get(self.rank()) else {
            return Ok(());
        };
        let folder = at(path, File::open(folder_of(path)))?;
        at(path, folder.sync_all())
    }
}

impl Drop for Replacement<'_> {
    fn drop(&mut self) {
        if self.own.is_some() {
            _ = fs::remove_file(self.partial(self.rank()));
        }
    }
}
