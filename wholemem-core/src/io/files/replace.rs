//! Putting exported files in the place of older ones, so that no reader takes a mix of both for a set.
//!
//! A file is written under a hidden name, which its writer locks, and renamed once all are whole.

use super::{Lock, LockFile, at};
use crate::Result;
use std::ffi::OsString;
use std::fs::{self, File, OpenOptions};
use std::path::{Path, PathBuf};
use wholemem_comm::{Call, Vote, ensure};

const PARTIAL: &str = ".partial";

/// Whether `name` is that of a file that an export has not finished: `{name}.{16 hex digits}.partial`.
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
    /// Collective, after an agreement.
    pub fn begin(call: &'a Call, paths: Vec<&'a Path>) -> Result<Self> {
        let load = if call.comm().rank() == 0 {
            crate::io::checkpoint::unique_number()
        } else {
            0
        };
        let number = call
            .agree(Ok(Vote {
                load,
                ..Vote::default()
            }))?
            .load;
        let mut replacement = Self {
            call,
            paths,
            number,
            own: None,
        };
        call.settle(replacement.create())?;
        Ok(replacement)
    }

    /// Where the file `index` is written.
    pub fn partial(&self, index: usize) -> PathBuf {
        hidden(
            self.paths[index],
            &format!(".{:016x}{PARTIAL}", self.number),
        )
    }

    fn create(&mut self) -> Result<()> {
        let rank = self.call.comm().rank();
        let Some(&path) = self.paths.get(rank) else {
            return Ok(());
        };
        ensure!(!path.is_dir(), Io, "{} is a folder", path.display());
        remove_abandoned(path);
        // Until it is locked, another export may take it for abandoned.
        let partial = self.partial(rank);
        let create = || {
            let file = at(
                path,
                OpenOptions::new()
                    .create(true)
                    .truncate(true)
                    .write(true)
                    .open(&partial),
            )?;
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

    /// Gives the files their names. The first of several goes missing while the others change, so a
    /// reader never finds a whole set of two exports, even if this one is killed. Collective.
    pub fn commit(self) -> Result<()> {
        let (call, first) = (self.call, self.paths[0]);
        let rank = call.comm().rank();
        let others = 1..self.paths.len();
        let leads = rank == 0;
        let take_lock = || {
            call.deadline()
                .wait(|| LockFile::take(hidden(first, ".lock")))
        };
        let _lock = call.settle((leads && !others.is_empty()).then(take_lock).transpose())?;

        // Rank 0 renames what it can reach, which keeps the gap short.
        let switch = || {
            if !others.is_empty() && first.exists() {
                at(first, fs::remove_file(first))?;
            }
            let (near, far): (Vec<_>, Vec<_>) = others
                .clone()
                .partition(|&index| self.partial(index).exists());
            near.into_iter().try_for_each(|index| self.rename(index))?;
            if far.is_empty() {
                self.rename(0)?;
            }
            Ok(far)
        };
        let far = call.settle(if leads { switch() } else { Ok(Vec::new()) })?;
        let far = call.all_gather(&far)?.swap_remove(0);
        if !far.is_empty() {
            call.settle(if far.contains(&rank) {
                self.rename(rank)
            } else {
                Ok(())
            })?;
            call.settle(if leads { self.rename(0) } else { Ok(()) })?;
        }
        let sync = |path: &&Path| {
            at(
                path,
                File::open(folder_of(path)).and_then(|folder| folder.sync_all()),
            )
        };
        call.settle(self.paths.get(rank).map_or(Ok(()), sync))
    }
}

impl Drop for Replacement<'_> {
    fn drop(&mut self) {
        if self.own.is_some() {
            _ = fs::remove_file(self.partial(self.call.comm().rank()));
        }
    }
}
