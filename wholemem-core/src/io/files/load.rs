//! Loading files into a table. Each rank reads its own rows.

use super::file_set::FileSetReader;
use super::npz::Inflater;
use super::open::OpenFiles;
use super::{FileSet, Files, Part};
use crate::Result;
use crate::backend::{Fit, Output};
use crate::base::{DType, RowFormat};
use crate::group::{Collective, Group, Operation};
use crate::storage::{FileTier, Spec};
use crate::table::{
    Content, Origin, RowSource, StoredSource, Table, TableBuilder, TableName, check_rows, fill_rows,
};
use serde::Serialize;
use std::ops::Range;
use std::sync::Arc;
use wholemem_comm::{Description, ensure};

impl TableBuilder<'_> {
    /// The rows of `files`. With [`Location::File`](crate::Location::File) they stay there.
    pub fn from_files(files: Files) -> Self {
        Self::from_stored(FileSource(files))
    }
}

struct FileSource(Files);

impl StoredSource for FileSource {
    fn open(&self, _: &Collective, cast: Option<DType>) -> Result<Box<dyn Content>> {
        Ok(Box::new(Arc::new(self.0.open(cast)?)))
    }
}

impl Content for Arc<FileSet> {
    fn shape(&self) -> Vec<u64> {
        FileSet::shape(self)
    }

    fn dtype(&self) -> DType {
        FileSet::dtype(self)
    }

    fn origin(&self) -> Origin {
        origin(self)
    }

    fn file_tier(&self, spec: &Spec, group: &Group) -> Result<Box<dyn FileTier>> {
        Ok(Box::new(OpenFiles::new(self.clone(), spec, group)?))
    }

    fn confirm(&self) -> Result<()> {
        self.check_names()
    }

    fn fill(&self, call: &Collective, table: &Table) -> Result<()> {
        verify_checksums(call, self)?;
        fill(call, table, self)
    }
}

fn origin(set: &FileSet) -> Origin {
    Origin::Files {
        dtype: set.dtype(),
        fingerprint: set.fingerprint(),
    }
}

/// This rank's rows of some files.
struct OwnRows<'a> {
    spec: &'a Spec,
    reader: FileSetReader<'a>,
}

impl<'a> OwnRows<'a> {
    fn new(table: &'a Table, set: &'a FileSet) -> Self {
        Self {
            spec: table.spec(),
            reader: set.reader(table.spec().format),
        }
    }
}

impl RowSource for OwnRows<'_> {
    fn prepare(&mut self, first: usize) -> Result<bool> {
        self.reader.approach(self.spec.own_id(first))
    }

    fn read(&mut self, rows: Range<usize>, out: Output) -> Result<()> {
        let ids = self.spec.shards.runs(self.spec.rank(), rows);
        self.reader.read(ids, out)
    }
}

fn fill(call: &Collective, table: &Table, set: &FileSet) -> Result<()> {
    fill_rows(call, table, set.dtype(), OwnRows::new(table, set))
}

/// Has the ranks share out the checksums that cover more than one rank's rows. Collective.
fn verify_checksums(call: &Collective, set: &FileSet) -> Result<()> {
    if set.parts.iter().all(|part| part.member().is_none()) {
        return Ok(());
    }
    let group = call.group();
    let own = set.parts.iter().skip(group.rank()).step_by(group.size());
    call.run_steps("checking", 0, own.flat_map(verification))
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
    std::iter::from_fn(move || match step() {
        Ok(true) => Some(Ok(0)),
        Ok(false) => None,
        Err(error) => Some(Err(error)),
    })
}

#[derive(Clone, Copy, PartialEq, Serialize)]
enum Purpose {
    Load,
    CheckOnly,
}

#[derive(Serialize)]
struct LoadFiles<'a> {
    table: &'a TableName,
    purpose: Purpose,
    /// Known once the files have been opened.
    origin: Option<Origin>,
}

impl std::fmt::Display for LoadFiles<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.purpose {
            Purpose::Load => write!(f, "load files into {}", self.table)?,
            Purpose::CheckOnly => write!(f, "check files for {}", self.table)?,
        }
        match &self.origin {
            Some(origin) => write!(f, ", from {origin}"),
            None => Ok(()),
        }
    }
}

impl Operation for LoadFiles<'_> {}

impl Table {
    /// Replaces the rows by those of `files`, with a cast. Each rank reads its own. Files that are
    /// refused change nothing. Collective.
    pub fn load_files(&self, files: &Files) -> Result<()> {
        load(self, files, Purpose::Load)
    }

    /// For the Python package: fails as [`Table::load_files`] would, and changes nothing.
    /// Collective.
    #[doc(hidden)]
    pub fn check_files(&self, files: &Files) -> Result<()> {
        load(self, files, Purpose::CheckOnly)
    }
}

fn load(table: &Table, files: &Files, purpose: Purpose) -> Result<()> {
    let describe = |origin| LoadFiles {
        table: table.name(),
        purpose,
        origin,
    };
    let prepare = |call: &Collective| {
        let set = open_for(table, files)?;
        call.describe_as(Description::of(&describe(Some(origin(&set)))));
        Ok(set)
    };
    table
        .group()
        .collective(&describe(None), prepare, |call, set| {
            call.try_all(|| set.check_names())?;
            verify_checksums(call, &set)?;
            if may_hold_bad_rows(&set, table.spec().format) {
                check_rows(call, table, set.dtype(), OwnRows::new(table, &set))?;
            }
            match purpose {
                Purpose::Load => fill(call, table, &set),
                Purpose::CheckOnly => Ok(()),
            }
        })
}

/// Opens files that must have the table's shape.
fn open_for(table: &Table, files: &Files) -> Result<FileSet> {
    let set = files.open(Some(table.dtype()))?;
    let found = set.shape();
    let first = &set.parts[0];
    ensure!(
        found[0] == table.rows() && (table.rows() == 0 || first.dim() == table.dim()),
        InvalidInput,
        "the files starting at {} have the shape {found:?}, but the table has {:?}",
        first.path().display(),
        table.shape()
    );
    Ok(set)
}

/// Whether some content of the files would make a load as `format` fail.
fn may_hold_bad_rows(set: &FileSet, format: RowFormat) -> bool {
    let read_as_it_is = |part: &Part| {
        part.plain()
            .is_some_and(|plain| plain.unsigned_bytes != Some(8))
    };
    Fit::Whole.rows_can_fail(format.cast(set.dtype()), format)
        || !set.parts.iter().all(read_as_it_is)
}
