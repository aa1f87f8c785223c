//! Rank 0's part of a save: the switch from the old checkpoint to the new, and the clearing up.
//!
//! Each save writes files under new names, and renames its manifest into place last. Before it writes
//! any, it lists them and the old checkpoint's in a journal. Only journalled files are ever deleted,
//! and only under the folder's lock. A load locks the first shard of its save, whose files then stay
//! for a later save to delete.

use super::manifest::{self, Manifest};
use crate::Result;
use crate::io::files::{Lock, LockFile, at};
use std::collections::{BTreeMap, HashSet};
use std::fs::{self, File, OpenOptions};
use std::io::Write;
use std::path::{Path, PathBuf};
use wholemem_comm::{ensure, error};

const PREFIX: &str = "wholemem-";
const JOURNAL: &str = ".journal";
const LOCK: &str = "wholemem.lock";

pub(super) fn shard_name(save: u64, table: usize, rank: usize) -> String {
    format!("{PREFIX}{save:016x}-{table}-{rank}.safetensors")
}

/// Whether a save would name a file so. Such a name cannot lead out of the folder.
pub(super) fn is_ours(name: &str) -> bool {
    let number = name.strip_prefix(PREFIX).and_then(|rest| rest.get(..16));
    number.is_some_and(|number| number.bytes().all(|digit| digit.is_ascii_hexdigit()))
        && !name.contains('/')
}

/// The first shard of the save that `name`, which is ours, belongs to.
pub(super) fn first_shard_beside(name: &str) -> String {
    format!("{}-0-0.safetensors", &name[..PREFIX.len() + 16])
}

/// A folder in which a save is under way. It exists only while its locks are held.
pub(super) struct Folder {
    path: PathBuf,
    /// The lock that reaches other machines, where one on a folder does not.
    lock_file: LockFile,
    /// Open to be synced, and locked since that is all that older releases look at.
    directory: Lock,
    pub save: u64,
}

impl Folder {
    /// Starts a save of `tables` by `ranks`.
    pub fn begin(path: &Path, tables: usize, ranks: usize) -> Result<Self> {
        let new: Vec<&Path> = path
            .ancestors()
            .take_while(|folder| !folder.exists())
            .collect();
        at(path, fs::create_dir_all(path))?;
        new.iter()
            .filter_map(|folder| File::open(folder.join("..")).ok())
            .try_for_each(|parent| at(path, parent.sync_all()))?;
        let busy = || {
            error!(
                Busy,
                "{}: another job is saving to this folder",
                path.display()
            )
        };
        let directory = Lock::exclusive(at(path, File::open(path))?).ok_or_else(busy)?;
        let lock_file = LockFile::take(path.join(LOCK))?.ok_or_else(busy)?;
        let folder = Self {
            path: path.into(),
            lock_file,
            directory,
            save: super::unique_number(),
        };
        folder.clear_up();

        let shards = (0..tables)
            .flat_map(|table| (0..ranks).map(move |rank| shard_name(folder.save, table, rank)));
        let old = Manifest::read(path).unwrap_or_default();
        let names: Vec<String> = shards
            .chain([folder.name(".json")])
            .chain(old.files().cloned())
            .collect();
        folder.write(&folder.name(JOURNAL), names.join("\n").as_bytes())?;
        Ok(folder)
    }

    fn name(&self, suffix: &str) -> String {
        format!("{PREFIX}{:016x}{suffix}", self.save)
    }

    /// Writes a new file, and makes it and all other names in the folder durable.
    fn write(&self, name: &str, bytes: &[u8]) -> Result<()> {
        let path = self.path.join(name);
        at(
            &path,
            File::create_new(&path)
                .and_then(|mut file| file.write_all(bytes).and_then(|()| file.sync_all())),
        )?;
        at(&self.path, self.directory.file.sync_all())
    }

    /// Makes `manifest`, whose shards are durable, the folder's checkpoint.
    pub fn commit(&self, manifest: Manifest) -> Result<()> {
        for file in manifest.files().map(|file| self.path.join(file)) {
            ensure!(
                file.exists(),
                Io,
                "{}: rank 0 cannot see it; all ranks must save to one shared folder",
                file.display()
            );
        }
        self.write(&self.name(".json"), &manifest.into_text()?)?;
        let current = self.path.join(manifest::NAME);
        // It may be another program's or a later release's, so it is kept.
        if current.exists() && Manifest::read(&self.path).is_err() {
            self.write(
                &self.name(".unreadable.json"),
                &at(&current, fs::read(&current))?,
            )?;
        }
        at(
            &current,
            fs::rename(self.path.join(self.name(".json")), &current),
        )?;
        at(&self.path, self.directory.file.sync_all())
    }

    /// Deletes the journalled files that the current checkpoint does not use. What fails stays listed.
    fn clear_up(&self) {
        let current = match Manifest::read(&self.path) {
            Ok(manifest) => manifest,
            Err(_)
                if self
                    .path
                    .join(manifest::NAME)
                    .try_exists()
                    .is_ok_and(|exists| !exists) =>
            {
                Manifest::default()
            }
            Err(_) => return,
        };
        let used: HashSet<&str> = current.files().map(String::as_str).collect();
        let names = fs::read_dir(&self.path)
            .into_iter()
            .flatten()
            .flatten()
            .filter_map(|entry| entry.file_name().into_string().ok());
        // Without locks, another journal may be that of a save that still runs.
        let may_clear = |name: &String| self.lock_file.lock.enforced || *name == self.name(JOURNAL);
        for journal in names
            .filter(|name| is_ours(name) && name.ends_with(JOURNAL))
            .filter(may_clear)
        {
            let Ok(listed) = fs::read_to_string(self.path.join(&journal)) else {
                continue;
            };
            let mut saves = BTreeMap::<String, Vec<&str>>::new();
            let unused = listed
                .lines()
                .filter(|name| is_ours(name) && !used.contains(name));
            for name in unused.filter(|name| self.path.join(name).try_exists().unwrap_or(true)) {
                saves
                    .entry(first_shard_beside(name))
                    .or_default()
                    .push(name);
            }
            let remaining = saves
                .iter()
                .filter(|(first_shard, names)| !self.delete_save(first_shard, names));
            if remaining.count() == 0 {
                _ = fs::remove_file(self.path.join(journal));
            }
        }
    }

    /// Deletes the files of one save, unless it is being loaded. Says whether they are gone.
    fn delete_save(&self, first_shard: &str, names: &[&str]) -> bool {
        let lock = OpenOptions::new()
            .write(true)
            .open(self.path.join(first_shard))
            .map(Lock::exclusive);
        if matches!(lock, Ok(None)) {
            return false;
        }
        let remains = |name: &&&str| {
            fs::remove_file(self.path.join(name))
                .is_err_and(|cause| cause.kind() != std::io::ErrorKind::NotFound)
        };
        names.iter().filter(remains).count() == 0
    }
}

impl Drop for Folder {
    fn drop(&mut self) {
        // The old shards go only once the new manifest is sure to outlast a crash.
        if self.directory.file.sync_all().is_ok() {
            self.clear_up();
        }
    }
}
