//! Rank 0's part of a save: the switch from the old checkpoint to the new, and the clearing up.
//!
//! Each save writes files under new names, and renames its manifest into place last. Before it writes
//! any, it lists them and the old checkpoint's in a journal. Only journalled files are ever deleted.

use super::manifest::{self, Manifest};
use crate::Result;
use crate::files::at;
use std::collections::HashSet;
use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use wholemem_comm::ensure;

const PREFIX: &str = "wholemem-";
const JOURNAL: &str = ".journal";

pub(super) fn shard_name(save: u64, table: usize, rank: usize) -> String {
    format!("{PREFIX}{save:016x}-{table}-{rank}.safetensors")
}

/// Whether a save would name a file so. Such a name cannot lead out of the folder.
pub(super) fn is_ours(name: &str) -> bool {
    let number = name.strip_prefix(PREFIX).and_then(|rest| rest.get(..16));
    number.is_some_and(|number| number.bytes().all(|digit| digit.is_ascii_hexdigit())) && !name.contains('/')
}

/// A folder in which a save is under way.
pub(super) struct Folder {
    path: PathBuf,
    /// Locked against other saves.
    directory: File,
    pub save: u64,
}

impl Folder {
    /// Starts a save of `tables` by `ranks`.
    pub fn begin(path: &Path, tables: usize, ranks: usize) -> Result<Self> {
        let new: Vec<&Path> = path.ancestors().take_while(|folder| !folder.exists()).collect();
        at(path, fs::create_dir_all(path))?;
        new.iter()
            .filter_map(|folder| File::open(folder.join("..")).ok())
            .try_for_each(|parent| at(path, parent.sync_all()))?;
        let folder =
            Self { path: path.into(), directory: at(path, File::open(path))?, save: super::unique_number() };
        // Some network file systems have no locks, and are left to the caller's care.
        let locked =
            rustix::fs::flock(&folder.directory, rustix::fs::FlockOperation::NonBlockingLockExclusive);
        ensure!(
            locked != Err(rustix::io::Errno::WOULDBLOCK),
            Busy,
            "{}: another job is saving to this folder",
            path.display()
        );
        folder.clear_up();

        let shards =
            (0..tables).flat_map(|table| (0..ranks).map(move |rank| shard_name(folder.save, table, rank)));
        let old = Manifest::read(path).unwrap_or_default();
        let names: Vec<String> = shards.chain([folder.name(".json")]).chain(old.files().cloned()).collect();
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
            File::create_new(&path).and_then(|mut file| file.write_all(bytes).and_then(|()| file.sync_all())),
        )?;
        at(&self.path, self.directory.sync_all())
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
            self.write(&self.name(".unreadable.json"), &at(&current, fs::read(&current))?)?;
        }
        at(&current, fs::rename(self.path.join(self.name(".json")), &current))?;
        at(&self.path, self.directory.sync_all())
    }

    /// Deletes the journalled files that the current checkpoint does not use. What fails stays listed.
    fn clear_up(&self) {
        let current = match Manifest::read(&self.path) {
            Ok(manifest) => manifest,
            Err(_) if self.path.join(manifest::NAME).try_exists().is_ok_and(|exists| !exists) => {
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
        for journal in
            names.filter(|name| is_ours(name) && name.ends_with(JOURNAL)).map(|name| self.path.join(name))
        {
            let Ok(listed) = fs::read_to_string(&journal) else { continue };
            let remains = |name: &&str| {
                fs::remove_file(self.path.join(name))
                    .is_err_and(|cause| cause.kind() != std::io::ErrorKind::NotFound)
            };
            if listed.lines().filter(|name| is_ours(name) && !used.contains(name)).filter(remains).count()
                == 0
            {
                _ = fs::remove_file(journal);
            }
        }
    }
}

impl Drop for Folder {
    fn drop(&mut self) {
        // The old shards go only once the new manifest is sure to outlast a crash.
        if self.directory.sync_all().is_ok() {
            self.clear_up();
        }
        // A process forked meanwhile would keep the lock past the close.
        _ = rustix::fs::flock(&self.directory, rustix::fs::FlockOperation::Unlock);
    }
}
