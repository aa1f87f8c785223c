//! The one save that all ranks load, whatever another job saves to the folder meanwhile.

use super::folder::first_shard_beside;
use super::manifest::Manifest;
use crate::group::{Request, Turn};
use crate::io::files::Lock;
use crate::{Group, Result};
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

/// For the Python package, which reads the note before it chooses what to load.
pub struct Snapshot {
    pub(super) folder: PathBuf,
    pub(super) manifest: Manifest,
    /// Rank 0's lock on the save, which keeps later saves from deleting its files.
    pub(super) lock: Option<Arc<Lock>>,
}

/// The text of the current manifest, and a lock on its save. Nothing if another save came in between.
fn lock_current(folder: &Path) -> Result<Option<(Vec<u8>, Option<Lock>)>> {
    let text = Manifest::read_text(folder)?;
    let manifest = Manifest::parse_in(folder, &text)?;
    let first_shard = manifest
        .files()
        .next()
        .map(|file| folder.join(first_shard_beside(file)));
    // A shard that is missing is reported with the others, by whoever needs it.
    let lock = match first_shard
        .and_then(|path| File::open(path).ok())
        .map(Lock::shared)
    {
        Some(None) => return Ok(None),
        lock => lock.flatten(),
    };
    Ok((Manifest::read_text(folder)? == text).then_some((text, lock)))
}

impl Snapshot {
    /// Opens the checkpoint that rank 0 finds in `folder`. Collective.
    pub fn open(group: &Group, folder: &Path) -> Result<Self> {
        Self::open_in(&mut group.turn(&Request::Other)?, folder)
    }

    pub(crate) fn open_in(turn: &mut Turn, folder: &Path) -> Result<Self> {
        let leads = turn.group.rank() == 0;
        turn.call("open a checkpoint", |call, _| {
            let current = leads.then(|| call.deadline().wait(|| lock_current(folder)));
            let (text, lock) = call.settle(current.transpose())?.unwrap_or_default();
            let text = call.all_gather(&text)?.swap_remove(0);
            Ok(Self {
                folder: folder.into(),
                manifest: Manifest::parse_in(folder, &text)?,
                lock: lock.map(Arc::new),
            })
        })
    }

    /// The text that was saved with it.
    pub fn note(&self) -> &str {
        &self.manifest.note
    }
}
