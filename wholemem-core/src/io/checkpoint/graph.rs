//! A graph as a checkpoint: its tables, and its schema in the note.

use super::saved::Saved;
use super::{Checkpoint, Snapshot};
use crate::base::DType;
use crate::graph::{Graph, GraphBuilder, SavedGraph, Schema, StoredGraph};
use crate::group::Collective;
use crate::table::{Content, StoredSource, TableBuilder};
use crate::{ErrorKind, Result};
use serde::{Deserialize, Serialize};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use wholemem_comm::{Context, ensure, error};

/// The version of the note, and of what the tables hold.
const VERSION: u64 = 1;

/// The field that the note has in every version.
#[derive(Deserialize)]
struct Head {
    graph: u64,
}

#[derive(Serialize, Deserialize)]
struct Note {
    graph: u64,
    schema: Schema,
}

impl Graph {
    /// Saves the graph as a [`Checkpoint`], which [`GraphBuilder::from_checkpoint`] loads.
    /// Collective.
    pub fn save(&self, folder: impl AsRef<Path>) -> Result<()> {
        self.check_open()?;
        let note = Note {
            graph: VERSION,
            schema: self.schema().clone(),
        };
        let note = serde_json::to_string(&note).context(ErrorKind::InvalidInput, "a schema")?;
        let mut checkpoint = Checkpoint::default().note(note);
        for (name, table) in self.tables() {
            checkpoint = checkpoint.table(&name, table);
        }
        checkpoint.save(folder)
    }
}

impl GraphBuilder<'_> {
    /// The graph of a checkpoint, whatever ranks and layout saved it.
    pub fn from_checkpoint(folder: impl Into<PathBuf>) -> Self {
        Self::from_stored(GraphInFolder(folder.into()))
    }
}

struct GraphInFolder(PathBuf);

impl StoredGraph for GraphInFolder {
    fn open(&self, call: &Collective) -> Result<Box<dyn SavedGraph>> {
        let folder = self.0.display();
        let snapshot = Snapshot::open_in(call, &self.0)?;
        let no_graph = |_| error!(InvalidInput, "the checkpoint in {folder} holds no graph");
        let head: Head = serde_json::from_str(snapshot.note()).map_err(no_graph)?;
        ensure!(
            head.graph <= VERSION,
            Unsupported,
            "the graph in {folder} has version {}, and this release reads up to {VERSION}: \
             upgrade wholemem",
            head.graph
        );
        let note: Note = serde_json::from_str(snapshot.note()).map_err(no_graph)?;
        Ok(Box::new(OpenGraph {
            schema: note.schema,
            snapshot: Arc::new(snapshot),
        }))
    }
}

struct OpenGraph {
    schema: Schema,
    snapshot: Arc<Snapshot>,
}

impl SavedGraph for OpenGraph {
    fn schema(&self) -> &Schema {
        &self.schema
    }

    fn table(&self, name: String) -> TableBuilder<'static> {
        TableBuilder::from_stored(TableInSnapshot {
            snapshot: self.snapshot.clone(),
            name,
        })
    }
}

struct TableInSnapshot {
    snapshot: Arc<Snapshot>,
    name: String,
}

impl StoredSource for TableInSnapshot {
    fn open(&self, _: &Collective, _: Option<DType>) -> Result<Box<dyn Content>> {
        Ok(Box::new(Saved::open(&self.snapshot, &self.name)?))
    }
}
