//! Checkpoints: safetensors shards and a manifest, replaced atomically. `docs/files.md` has the
//! format.

mod blobs;
mod folder;
mod graph;
mod load;
mod manifest;
mod moves;
mod save;
mod saved;
mod snapshot;

pub use blobs::{Blob, BlobRead};
pub(super) use manifest::NAME as MANIFEST;
pub use moves::RowMove;
pub use snapshot::Snapshot;

use crate::Result;
use crate::group::{Group, Operation};
use crate::table::{Table, TableName};
use crate::train::Optimizer;
use serde::Serialize;
use std::collections::BTreeMap;
use std::path::Path;
use wholemem_comm::{ensure, error};

/// Tables and optimizers of one group, by name, to be saved or loaded as one.
#[derive(Clone, Default)]
#[must_use]
pub struct Checkpoint {
    tables: Vec<Listed<Table>>,
    optimizers: Vec<Listed<Optimizer>>,
    note: String,
    /// Absent where the tables tell it.
    group: Option<Group>,
    /// By table. One that has none loads only in the shape that it was saved in.
    moves: BTreeMap<String, Vec<RowMove>>,
}

/// Something with its name in a checkpoint.
#[derive(Clone, Serialize)]
struct Listed<T> {
    name: String,
    item: T,
}

impl<T> Listed<T> {
    fn new(name: &str, item: T) -> Self {
        let name = name.into();
        Self { name, item }
    }
}

impl Checkpoint {
    /// The name under which a table or an optimizer saves itself.
    pub const SINGLE: &'static str = "table";

    /// Adds a table.
    pub fn table(mut self, name: &str, table: &Table) -> Self {
        self.tables.push(Listed::new(name, table.clone()));
        self
    }

    /// Adds an optimizer's table as `name`, and each of its states as `name/state`.
    pub fn optimizer(mut self, name: &str, optimizer: &Optimizer) -> Self {
        self.optimizers.push(Listed::new(name, optimizer.clone()));
        self = self.table(name, optimizer.table());
        for (state, table) in optimizer.states() {
            self = self.table(&format!("{name}/{state}"), table);
        }
        self
    }

    /// Adds a text of the caller's, such as the epoch. That of rank 0 is saved.
    pub fn note(mut self, note: impl Into<String>) -> Self {
        self.note = note.into();
        self
    }

    /// For the Python package: a checkpoint of `group`, which needs no table.
    #[doc(hidden)]
    pub fn of_group(group: &Group) -> Self {
        Self {
            group: Some(group.clone()),
            ..Self::default()
        }
    }

    /// For the Python package: has a load put the saved rows of `name` where `moves` say, and keep
    /// all other rows. If `name` was added as an optimizer, that holds for its states too.
    #[doc(hidden)]
    pub fn moved(mut self, name: &str, moves: &[RowMove]) -> Self {
        self.moves.insert(name.into(), moves.into());
        if let Some(optimizer) = self.optimizers.iter().find(|each| each.name == name) {
            for (state, _) in optimizer.item.states() {
                self.moves.insert(format!("{name}/{state}"), moves.into());
            }
        }
        self
    }

    fn group(&self) -> Result<&Group> {
        if let Some(group) = &self.group {
            return Ok(group);
        }
        match self.tables.first() {
            Some(first) => Ok(first.item.group()),
            None => Err(error!(InvalidInput, "a checkpoint needs a table")),
        }
    }

    fn check_tables(&self) -> Result<()> {
        let group = self.group()?;
        for (index, Listed { name, item }) in self.tables.iter().enumerate() {
            ensure!(
                item.group().is(group),
                InvalidInput,
                "the tables of a checkpoint must share one group"
            );
            let same = |other: &Listed<Table>| other.name == *name || other.item.is(item);
            ensure!(
                !self.tables[..index].iter().any(same),
                InvalidInput,
                "the table {name:?} is in the checkpoint twice"
            );
        }
        Ok(())
    }

    fn describe(&self, direction: Direction) -> CheckpointCall<'_> {
        let tables = self.tables.iter();
        let tables = tables.map(|table| Listed::new(&table.name, table.item.name()));
        CheckpointCall {
            direction,
            tables: tables.collect(),
        }
    }
}

#[derive(Serialize)]
enum Direction {
    Save,
    Load,
}

#[derive(Serialize)]
struct CheckpointCall<'a> {
    direction: Direction,
    tables: Vec<Listed<&'a TableName>>,
}

impl std::fmt::Display for CheckpointCall<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let describe = |table: &Listed<&TableName>| format!("{} as {:?}", table.item, table.name);
        let tables: Vec<String> = self.tables.iter().map(describe).collect();
        let tables = match tables.is_empty() {
            true => "a checkpoint without tables".into(),
            false => tables.join(", "),
        };
        match self.direction {
            Direction::Save => write!(f, "save {tables}"),
            Direction::Load => write!(f, "load {tables}"),
        }
    }
}

impl Operation for CheckpointCall<'_> {}

impl Table {
    /// Saves the table as a [`Checkpoint`], which
    /// [`TableBuilder::from_checkpoint`](crate::TableBuilder::from_checkpoint) loads. Collective.
    pub fn save(&self, folder: impl AsRef<Path>) -> Result<()> {
        let checkpoint = Checkpoint::default().table(Checkpoint::SINGLE, self);
        checkpoint.save(folder)
    }
}

impl Optimizer {
    /// Saves the table with the states, as a [`Checkpoint`]. Collective.
    pub fn save(&self, folder: impl AsRef<Path>) -> Result<()> {
        let checkpoint = Checkpoint::default().optimizer(Checkpoint::SINGLE, self);
        checkpoint.save(folder)
    }

    /// Loads what [`Optimizer::save`] wrote into the table and the states. Collective.
    pub fn load(&self, folder: impl AsRef<Path>) -> Result<()> {
        let checkpoint = Checkpoint::default().optimizer(Checkpoint::SINGLE, self);
        checkpoint.load(folder)?;
        Ok(())
    }
}
