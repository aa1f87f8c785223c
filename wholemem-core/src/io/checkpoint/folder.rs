//! Rank 0's part of a save: it switches from the old checkpoint to the new one, and cleans up.
//!
//! Each save writes its files under new names, and renames its manifest into place last. Before it
//! writes anything, it lists its own files and the old checkpoint's in a journal. Only files that a
//! journal lists are ever deleted, and only while the folder is locked.
//!
//! A load locks the first shard of the save that it reads. The files of that save then stay, and a
//! later save deletes them.

use super::manifest::{self, Manifest};
use crate::base::unique_number;
use crate::io::files::{Lock, LockFile, at};
use crate::{Error, Result};
use std::collections::{BTreeMap, HashSet};
use std::fs::{self, File, OpenOptions};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use wholemem_comm::{ensure, error};

/// The name of each file of a save starts with this, and then the save's number in hexadecimal.
const PREFIX: &str = "wholemem-";
const NUMBER_DIGITS: usize = 16;

const JOURNAL_SUFFIX: &str = ".journal";
/// For the new manifest, until it is renamed into place.
const NEW_MANIFEST_SUFFIX: &str = ".json";
/// For the copy of an old manifest that could not be read.
const UNREADABLE_MANIFEST_SUFFIX: &str = ".unreadable.json";
const LOCK_NAME: &str = "wholemem.lock";

fn file_name(save: u64, suffix: &str) -> String {
    format!("{PREFIX}{save:0NUMBER_DIGITS$x}{suffix}")
}

pub(super) fn shard_name(save: u64, table: usize, rank: usize) -> String {
    file_name(save, &format!("-{table}-{rank}.safetensors"))
}

/// Whether a save could have given a file this name. Such a name cannot lead out of the folder.
pub(super) fn is_ours(name: &str) -> bool {
    let Some(rest) = name.strip_prefix(PREFIX) else {
        return false;
    };
    let Some(number) = rest.get(..NUMBER_DIGITS) else {
        return false;
    };
    number.bytes().all(|digit| digit.is_ascii_hexdigit()) && !name.contains('/')
}

/// The name of the first shard of the save that `name` belongs to. `name` must pass [`is_ours`].
pub(super) fn first_shard_beside(name: &str) -> String {
    let prefix_and_number = &name[..PREFIX.len() + NUMBER_DIGITS];
    format!("{prefix_and_number}-0-0.safetensors")
}

/// A folder in which a save is under way. It is locked until this is dropped.
pub(super) struct Folder {
    path: PathBuf,
    /// A lock on a file reaches other machines, which a lock on a folder does not.
    lock_file: LockFile,
    /// The folder itself, open so that it can be synced. Older releases look only at this lock.
    directory: Lock,
    /// The number of this save.
    pub save: u64,
}

impl Folder {
    /// Starts a save in which each of `ranks` ranks writes a shard of each of `tables` tables.
    pub fn begin(path: &Path, tables: usize, ranks: usize) -> Result<Self> {
        create_durably(path)?;
        let directory = at(path, File::open(path))?;
        let directory = Lock::exclusive(directory).ok_or_else(|| busy(path))?;
        let lock_file = LockFile::take(path.join(LOCK_NAME))?.ok_or_else(|| busy(path))?;
        let folder = Self {
            path: path.to_owned(),
            lock_file,
            directory,
            save: unique_number(),
        };
        folder.clean_up();
        folder.write_journal(tables, ranks)?;
        Ok(folder)
    }

    fn own_name(&self, suffix: &str) -> String {
        file_name(self.save, suffix)
    }

    /// Lists the files that this save will write, and those of the checkpoint that it replaces.
    fn write_journal(&self, tables: usize, ranks: usize) -> Result<()> {
        let mut names = Vec::new();
        for table in 0..tables {
            for rank in 0..ranks {
                names.push(shard_name(self.save, table, rank));
            }
        }
        names.push(self.own_name(NEW_MANIFEST_SUFFIX));
        if let Ok(old) = Manifest::read(&self.path) {
            names.extend(old.files().cloned());
        }
        self.write(&self.own_name(JOURNAL_SUFFIX), names.join("\n").as_bytes())
    }

    /// Writes a new file. Makes it durable, along with the names of all files in the folder.
    fn write(&self, name: &str, bytes: &[u8]) -> Result<()> {
        let path = self.path.join(name);
        let mut file = at(&path, File::create_new(&path))?;
        at(&path, file.write_all(bytes))?;
        at(&path, file.sync_all())?;
        self.sync()
    }

    /// Makes the names in the folder durable.
    fn sync(&self) -> Result<()> {
        at(&self.path, self.directory.file.sync_all())
    }

    /// Makes `manifest` the folder's checkpoint. Its shards must be durable already.
    pub fn commit(&self, manifest: Manifest) -> Result<()> {
        for name in manifest.files() {
            let shard = self.path.join(name);
            ensure!(
                shard.exists(),
                Io,
                "{}: rank 0 cannot see it; all ranks must save to one shared folder",
                shard.display()
            );
        }
        let new_name = self.own_name(NEW_MANIFEST_SUFFIX);
        self.write(&new_name, &manifest.into_text()?)?;

        // An unreadable manifest may be another program's or a later release's, so a copy is kept.
        let current = self.path.join(manifest::NAME);
        if current.exists() && Manifest::read(&self.path).is_err() {
            let bytes = at(&current, fs::read(&current))?;
            self.write(&self.own_name(UNREADABLE_MANIFEST_SUFFIX), &bytes)?;
        }
        at(&current, fs::rename(self.path.join(new_name), &current))?;
        self.sync()
    }

    /// Deletes the files that a journal lists and the current checkpoint does not use.
    fn clean_up(&self) {
        let Some(used) = self.used_files() else {
            return;
        };
        let Ok(entries) = fs::read_dir(&self.path) else {
            return;
        };
        for entry in entries.flatten() {
            if let Some(name) = entry.file_name().to_str()
                && self.is_journal_to_clean(name)
            {
                self.clean_journal(&entry.path(), &used);
            }
        }
    }

    /// The shards of the current checkpoint. Returns `None` if its manifest cannot be read.
    fn used_files(&self) -> Option<HashSet<String>> {
        if let Ok(current) = Manifest::read(&self.path) {
            return Some(current.files().cloned().collect());
        }
        match self.path.join(manifest::NAME).try_exists() {
            Ok(false) => Some(HashSet::new()),
            Ok(true) | Err(_) => None,
        }
    }

    fn is_journal_to_clean(&self, name: &str) -> bool {
        if self.lock_file.lock.enforced {
            is_ours(name) && name.ends_with(JOURNAL_SUFFIX)
        } else {
            // Without locks, any other journal may belong to a save that is still running.
            name == self.own_name(JOURNAL_SUFFIX)
        }
    }

    /// Deletes the unused files that `journal` lists. If all are gone, deletes the journal too.
    fn clean_journal(&self, journal: &Path, used: &HashSet<String>) {
        let Ok(listed) = fs::read_to_string(journal) else {
            return;
        };
        let mut by_first_shard: BTreeMap<String, Vec<&str>> = BTreeMap::new();
        for name in listed.lines() {
            if !is_ours(name) || used.contains(name) {
                continue;
            }
            let may_exist = self.path.join(name).try_exists().unwrap_or(true);
            if may_exist {
                let first_shard = first_shard_beside(name);
                by_first_shard.entry(first_shard).or_default().push(name);
            }
        }

        let mut all_gone = true;
        for (first_shard, names) in &by_first_shard {
            if !self.delete_save(first_shard, names) {
                all_gone = false;
            }
        }
        if all_gone {
            _ = fs::remove_file(journal);
        }
    }

    /// Deletes the files of one save, unless it is being loaded. Returns whether all are gone.
    fn delete_save(&self, first_shard: &str, names: &[&str]) -> bool {
        let first_shard = self.path.join(first_shard);
        // Held until the files are gone, so that no load starts on them.
        let _lock = match OpenOptions::new().write(true).open(first_shard) {
            Ok(file) => match Lock::exclusive(file) {
                Some(lock) => Some(lock),
                None => return false,
            },
            Err(_) => None,
        };

        let mut all_gone = true;
        for name in names {
            if let Err(cause) = fs::remove_file(self.path.join(name))
                && cause.kind() != io::ErrorKind::NotFound
            {
                all_gone = false;
            }
        }
        all_gone
    }
}

impl Drop for Folder {
    fn drop(&mut self) {
        // The old shards are deleted only once the new manifest is sure to survive a crash.
        if self.sync().is_ok() {
            self.clean_up();
        }
    }
}

/// Creates the folder `path` and any missing parents, so that they survive a crash.
fn create_durably(path: &Path) -> Result<()> {
    let missing: Vec<&Path> = path
        .ancestors()
        .take_while(|folder| !folder.exists())
        .collect();
    at(path, fs::create_dir_all(path))?;
    for folder in missing {
        if let Ok(parent) = File::open(folder.join("..")) {
            at(path, parent.sync_all())?;
        }
    }
    Ok(())
}

fn busy(path: &Path) -> Error {
    error!(
        Busy,
        "{}: another job is saving to this folder",
        path.display()
    )
}
