//! Loading a checkpoint: into a new table, or into tables and optimizers that exist.

use super::saved::Saved;
use super::{Checkpoint, Direction, Listed, Snapshot};
use crate::Result;
use crate::base::DType;
use crate::group::Collective;
use crate::table::{Access, Content, StoredSource, Table, TableBuilder};
use std::path::{Path, PathBuf};
use wholemem_comm::ensure;

/// A table of a checkpoint that has yet to be opened.
struct TableInFolder {
    folder: PathBuf,
    name: Option<String>,
}

impl StoredSource for TableInFolder {
    fn open(&self, call: &Collective, _: Option<DType>) -> Result<Box<dyn Content>> {
        let snapshot = Snapshot::open_in(call, &self.folder)?;
        Ok(Box::new(Saved::choose(&snapshot, self.name.as_deref())?))
    }
}

impl TableBuilder<'_> {
    /// The table of a checkpoint, or the one called `name` among several.
    pub fn from_checkpoint(folder: impl Into<PathBuf>, name: Option<&str>) -> Self {
        Self::from_stored(TableInFolder {
            folder: folder.into(),
            name: name.map(String::from),
        })
    }
}

impl Checkpoint {
    /// Loads the tables and optimizers of the same names, whatever ranks and layout saved them, and
    /// gives the note. Every file is checked first, so a damaged checkpoint changes nothing.
    /// Collective.
    pub fn load(&self, folder: impl AsRef<Path>) -> Result<String> {
        let snapshot = Snapshot::open(self.group()?, folder.as_ref())?;
        self.load_from(&snapshot)?;
        Ok(snapshot.manifest.note)
    }

    /// For the Python package: as [`Checkpoint::load`], from a checkpoint that has been opened.
    #[doc(hidden)]
    pub fn load_from(&self, snapshot: &Snapshot) -> Result<()> {
        self.check_against(snapshot)?;
        self.fill_from(snapshot)
    }

    /// For the Python package: the first half of a load, which reads all and changes nothing.
    #[doc(hidden)]
    pub fn check_against(&self, snapshot: &Snapshot) -> Result<()> {
        self.for_each_saved(snapshot, Saved::check)
    }

    /// For the Python package: the second half of a load.
    #[doc(hidden)]
    pub fn fill_from(&self, snapshot: &Snapshot) -> Result<()> {
        self.for_each_saved(snapshot, Saved::fill)?;
        for Listed { name, item } in &self.optimizers {
            item.set_steps(snapshot.manifest.optimizers[name].steps)?;
        }
        Ok(())
    }

    /// Runs `work` on each table with the saved one of its name, if all of them fit. Collective.
    fn for_each_saved(
        &self,
        snapshot: &Snapshot,
        work: impl Fn(&Saved, &Collective, &Table) -> Result<()>,
    ) -> Result<()> {
        let prepare = |call: &Collective| {
            self.check_tables()?;
            self.check_optimizers(snapshot)?;
            for table in &self.tables {
                // A table that is closed or read-only must fail before another has changed.
                table.item.hold_in(call, Access::Read)?.own_shard()?;
            }
            self.open_tables(snapshot)
        };
        let run = |call: &Collective, saved: Vec<Saved>| {
            for (saved, table) in saved.iter().zip(&self.tables) {
                work(saved, call, &table.item)?;
            }
            Ok(())
        };
        self.group()?
            .collective(&self.describe(Direction::Load), prepare, run)
    }

    fn check_optimizers(&self, snapshot: &Snapshot) -> Result<()> {
        for Listed { name, item } in &self.optimizers {
            let method = item.method();
            let saved = snapshot
                .manifest
                .optimizers
                .get(name)
                .map(|saved| saved.method);
            ensure!(
                saved.is_some_and(|saved| saved.rule() == method.rule()),
                InvalidInput,
                "{} has {} for {name:?}, not {method}",
                snapshot.folder.display(),
                saved.map_or("no optimizer".into(), |saved| saved.to_string())
            );
        }
        Ok(())
    }

    fn open_tables(&self, snapshot: &Snapshot) -> Result<Vec<Saved>> {
        let mut tables = Vec::new();
        for Listed { name, item } in &self.tables {
            let mut saved = Saved::open(snapshot, name)?;
            let moves = self.moves.get(name);
            let fits = match moves {
                Some(_) => saved.shape()[1..] == item.shape()[1..],
                None => saved.shape() == item.shape(),
            };
            ensure!(
                fits,
                InvalidInput,
                "{} has {name:?} in the shape {:?}, not {:?}",
                snapshot.folder.display(),
                saved.shape(),
                item.shape()
            );
            if let Some(moves) = moves {
                saved.move_rows(moves, item.rows())?;
            }
            tables.push(saved);
        }
        Ok(tables)
    }
}
