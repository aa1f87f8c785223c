//! Checkpoints: safetensors shards and a manifest, replaced atomically. `docs/files.md` has the format.

mod folder;
mod load;
mod manifest;
mod save;
mod snapshot;

pub(crate) use load::Saved;
pub(crate) use manifest::NAME as MANIFEST;
pub use snapshot::Snapshot;

use crate::{Group, Optimizer, Result, Table};
use std::hash::{BuildHasher, RandomState};
use std::path::Path;
use std::sync::Arc;
use wholemem_comm::{ensure, error};

/// A number that no other save draws.
pub(crate) fn unique_number() -> u64 {
    RandomState::new().hash_one((std::time::SystemTime::now(), std::process::id()))
}

/// Tables and optimizers of one group, by name, to be saved or loaded as one.
#[derive(Clone, Default)]
#[must_use]
pub struct Checkpoint {
    tables: Vec<(String, Table)>,
    optimizers: Vec<(String, Optimizer)>,
    note: String,
}

impl Checkpoint {
    /// The name under which a table or an optimizer saves itself.
    pub const SINGLE: &'static str = "table";

    /// Adds a table.
    pub fn table(mut self, name: &str, table: &Table) -> Self {
        self.tables.push((name.into(), table.clone()));
        self
    }

    /// Adds an optimizer's table as `name`, and each of its states as `name/state`.
    pub fn optimizer(mut self, name: &str, optimizer: &Optimizer) -> Self {
        self.optimizers.push((name.into(), optimizer.clone()));
        optimizer.states().fold(
            self.table(name, optimizer.table()),
            |all, (state, table)| all.table(&format!("{name}/{state}"), table),
        )
    }

    /// Adds a text of the caller's, such as the epoch. That of rank 0 is saved.
    pub fn note(self, note: impl Into<String>) -> Self {
        Self {
            note: note.into(),
            ..self
        }
    }

    fn group(&self) -> Result<&Group> {
        let group = self
            .tables
            .first()
            .ok_or_else(|| error!(InvalidInput, "a checkpoint needs a table"))?
            .1
            .group();
        for (i, (name, table)) in self.tables.iter().enumerate() {
            ensure!(
                Arc::ptr_eq(&table.group.0, &group.0),
                InvalidInput,
                "the tables of a checkpoint must share one group"
            );
            let twin = self.tables[..i]
                .iter()
                .any(|other| other.0 == *name || Arc::ptr_eq(&other.1.core, &table.core));
            ensure!(
                !twin,
                InvalidInput,
                "the table {name:?} is in the checkpoint twice"
            );
        }
        Ok(group)
    }

    fn describe(&self, verb: &str) -> String {
        let tables: Vec<String> = self
            .tables
            .iter()
            .map(|(name, table)| format!("{} as {name:?}", table.core.name))
            .collect();
        format!("{verb} {}", tables.join(", "))
    }
}

impl Table {
    /// Saves the table as a [`Checkpoint`], which [`TableBuilder::from_checkpoint`](crate::TableBuilder::from_checkpoint) loads. Collective.
    pub fn save(&self, folder: impl AsRef<Path>) -> Result<()> {
        Checkpoint::default()
            .table(Checkpoint::SINGLE, self)
            .save(folder)
    }
}
