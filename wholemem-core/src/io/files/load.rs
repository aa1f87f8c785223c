//! Loading files into a table. Each rank reads its own rows.

use super::file_set::FileSetReader;
use super::npz::Inflater;
use super::{FileSet, Files, Part};
use crate::backend::fit::Fit;
use crate::group::Request;
use crate::table::RowSource;
use crate::{Array, Result, Table};
use std::ops::Range;
use wholemem_comm::{Call, ensure};

/// One rank's rows of some files.
struct Shard<'a> {
    table: &'a Table,
    reader: FileSetReader<'a>,
}

impl RowSource for Shard<'_> {
    fn prepare(&mut self, first: usize) -> Result<bool> {
        self.reader.approach(
            self.table
                .core
                .shards
                .id(self.table.group.rank(), first as u64),
        )
    }

    fn read(&mut self, rows: Range<usize>, out: Array) -> Result<()> {
        self.reader.read(
            self.table.core.shards.runs(self.table.group.rank(), rows),
            out,
        )
    }
}

/// Steps that read an `.npz` member through, which checks its CRC.
fn verification(part: &Part) -> impl Iterator<Item = Result<u64>> {
    let mut inflater = None;
    let mut step = move || {
        let Some(member) = part.member() else {
            return Ok(false);
        };
        let file = part.source.file()?;
        part.checked(&file, || match &mut inflater {
            Some(inflater) => Inflater::verify_some(inflater),
            None => inflater
                .insert(Inflater::new(&file, member, false)?)
                .verify_some(),
        })
    };
    std::iter::from_fn(move || step().map(|more| more.then_some(0)).transpose())
}

impl FileSet {
    /// Checks that all ranks have opened the same files. Collective, after an agreement on
    /// [`FileSet::describe`].
    pub fn confirm(&self, call: &Call) -> Result<()> {
        call.settle(self.check_names())
    }

    fn shard<'a>(&'a self, table: &'a Table) -> Shard<'a> {
        Shard {
            table,
            reader: self.reader(table.dtype()),
        }
    }

    /// Has the ranks share out the checksums that cover more than one rank's rows. Collective.
    fn verify(&self, table: &Table) -> Result<()> {
        let group = &table.group;
        if self.parts.iter().all(|part| part.member().is_none()) {
            return Ok(());
        }
        group
            .turn(&Request::Other)?
            .call("check the files' checksums", |call, _| {
                let own = self.parts.iter().skip(group.rank()).step_by(group.size());
                group.in_step(call, "checking", 0, own.flat_map(verification))
            })
    }

    /// Fills a new table. Collective.
    pub fn load_into(&self, table: &Table) -> Result<()> {
        self.verify(table)?;
        self.fill(table)
    }

    fn fill(&self, table: &Table) -> Result<()> {
        table.fill_rows("load files into", self.dtype(), self.shard(table))
    }

    /// Whether some content of the files would make a load fail.
    fn may_hold_bad_rows(&self, table: &Table) -> bool {
        let read_as_it_is = |part: &Part| {
            part.plain()
                .is_some_and(|plain| plain.unsigned_bytes != Some(8))
        };
        Fit::Whole.can_fail(self.dtype(), table.dtype()) || !self.parts.iter().all(read_as_it_is)
    }
}

impl Table {
    /// Replaces the rows by those of `files`, with a cast. Each rank reads its own. Files that are
    /// refused change nothing. Collective.
    pub fn load_files(&self, files: &Files) -> Result<()> {
        self.check_files_opened(files)?.fill(self)
    }

    /// For the Python package: fails as [`Table::load_files`] would, and changes nothing. Collective.
    #[doc(hidden)]
    pub fn check_files(&self, files: &Files) -> Result<()> {
        self.check_files_opened(files).map(drop)
    }

    fn check_files_opened(&self, files: &Files) -> Result<FileSet> {
        let mut turn = self.group.turn(&Request::Other)?;
        let parts = turn.check("load files", self.open_own_shape(files))?;
        turn.call(
            format!("fill {} from {}", self.core.name, parts.describe()),
            |call, _| {
                call.settle(Ok(()))?;
                parts.confirm(call)
            },
        )?;
        drop(turn);
        parts.verify(self)?;
        if parts.may_hold_bad_rows(self) {
            self.check_rows("check the files for", parts.dtype(), parts.shard(self))?;
        }
        Ok(parts)
    }

    fn open_own_shape(&self, files: &Files) -> Result<FileSet> {
        let parts = files.open(Some(self.dtype()))?;
        let found = parts.shape();
        ensure!(
            found[0] == self.rows() && (self.rows() == 0 || parts.parts[0].dim() == self.dim()),
            InvalidInput,
            "the files starting at {} have the shape {found:?}, but the table has {:?}",
            parts.parts[0].path().display(),
            self.shape()
        );
        Ok(parts)
    }
}
