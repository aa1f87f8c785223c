//! The one save that all ranks load, whatever another job saves to the folder meanwhile.

use super::folder::first_shard_beside;
use super::manifest::Manifest;
use crate::Result;
use crate::group::Group;
use crate::io::files::Lock;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use wholemem_comm::{Call, Description, Named};

const OPEN: Named = Named("open a checkpoint");

/// For the Python package, which reads the note before it chooses what to load.
pub struct Snapshot {
    pub(super) folder: PathBuf,
    pub(super) manifest: Manifest,
    /// Rank 0's lock on the save, which keeps later saves from deleting its files.
    pub(super) lock: Option<Arc<Lock>>,
}

/// What rank 0 finds in the folder.
#[derive(Default)]
struct Found {
    manifest_text: Vec<u8>,
    lock: Option<Lock>,
}

/// Reads the current manifest, and locks its save. Nothing if another save came in between.
fn lock_current(folder: &Path) -> Result<Option<Found>> {
    let manifest_text = Manifest::read_text(folder)?;
    let manifest = Manifest::parse_in(folder, &manifest_text)?;
    let mut lock = None;
    // A shard that is missing is reported with the others, by whoever needs it.
    if let Some(name) = manifest.files().next()
        && let Ok(first_shard) = File::open(folder.join(first_shard_beside(name)))
    {
        lock = Lock::shared(first_shard);
        if lock.is_none() {
            return Ok(None);
        }
    }
    if Manifest::read_text(folder)? != manifest_text {
        return Ok(None);
    }
    Ok(Some(Found {
        manifest_text,
        lock,
    }))
}

impl Snapshot {
    /// Opens the checkpoint that rank 0 finds in `folder`. Collective.
    pub fn open(group: &Group, folder: &Path) -> Result<Self> {
        group.collective(
            &OPEN,
            |call| Self::open_in(call, folder),
            |_, snapshot| Ok(snapshot),
        )
    }

    /// As [`Snapshot::open`], in the preparation of another call.
    pub(super) fn open_in(call: &Call, folder: &Path) -> Result<Self> {
        let found = call.step(Description::of(&OPEN), || {
            let mut found = match call.comm().rank() {
                0 => call.deadline().wait(|| lock_current(folder))?,
                _ => Found::default(),
            };
            found.manifest_text = call.all_gather(&found.manifest_text)?.swap_remove(0);
            Ok(found)
        })?;
        Ok(Self {
            folder: folder.into(),
            manifest: Manifest::parse_in(folder, &found.manifest_text)?,
            lock: found.lock.map(Arc::new),
        })
    }

    /// The text that was saved with it.
    pub fn note(&self) -> &str {
        &self.manifest.note
    }
}
