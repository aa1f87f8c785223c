//! Several files as one sequence of rows.

use super::part::{Part, PartReader};
use crate::Result;
use crate::backend::{Array, Fit, Output};
use crate::base::{DType, RowFormat};
use std::ops::Range;
use twox_hash::XxHash3_64;
use wholemem_comm::ensure;

pub(crate) struct FileSet {
    /// Those with rows, or else the first.
    pub(super) parts: Vec<Part>,
    empty: Vec<Part>,
    /// For each, the rows before it; then all rows.
    pub(super) starts: Vec<u64>,
    /// The shape of one row.
    row: Vec<u64>,
}

impl FileSet {
    /// `row` is the shape of a row, if the user has given it.
    pub(super) fn new(all: Vec<Part>, row: Option<&[u64]>) -> Result<Self> {
        ensure!(!all.is_empty(), InvalidInput, "no file is given");
        // An empty part says nothing reliable about its columns.
        let (mut parts, mut empty): (Vec<_>, Vec<_>) =
            all.into_iter().partition(|part| part.rows() > 0);
        if parts.is_empty() {
            parts.push(empty.remove(0));
        }
        check_alike(&parts)?;
        let mut starts = vec![0u64];
        let mut total = 0u64;
        for part in &parts {
            total = total.saturating_add(part.rows());
            starts.push(total);
        }
        let row = match row {
            Some(row) if row.is_empty() || parts[0].dim() == 0 => row.into(),
            _ => parts[0].shape()[1..].into(),
        };
        Ok(Self {
            parts,
            empty,
            starts,
            row,
        })
    }

    pub fn shape(&self) -> Vec<u64> {
        [&self.starts[self.parts.len()..], &self.row].concat()
    }

    pub fn dtype(&self) -> DType {
        self.parts[0].dtype()
    }

    /// What ranks compare, to learn whether they read the same rows. Their paths may differ, since
    /// each machine can have copies.
    pub fn fingerprint(&self) -> u64 {
        let marks = self
            .parts
            .iter()
            .flat_map(|part| [part.rows(), part.header.fingerprint]);
        let marks: Vec<u64> = marks.collect();
        XxHash3_64::oneshot(bytemuck::cast_slice(&marks))
    }

    /// Checks that no file has been replaced. Once every rank has opened them, that shows that all
    /// ranks have the same version of all files.
    pub fn check_names(&self) -> Result<()> {
        self.parts
            .iter()
            .chain(&self.empty)
            .try_for_each(|part| part.source.check_name())
    }

    /// The index of the part that holds `id`.
    pub(super) fn find(&self, id: u64) -> usize {
        self.starts.partition_point(|&start| start <= id) - 1
    }

    /// Checks that `values`, which are the rows of `ids`, fit `format`.
    pub(super) fn check_fit(
        &self,
        values: Array,
        mut ids: impl Iterator<Item = u64>,
        format: RowFormat,
    ) -> Result<()> {
        let Some(misfit) = Fit::Whole.first_misfit_of_rows(values, format) else {
            return Ok(());
        };
        let id = ids.nth(misfit.index / self.parts[0].dim()).unwrap_or(0);
        Err(misfit.error(self.locate(id)))
    }

    /// Where the user finds the row `id`.
    pub(super) fn locate(&self, id: u64) -> String {
        let index = self.find(id);
        let path = self.parts[index].path().display();
        format!("{path}: row {}", id - self.starts[index])
    }

    fn split_by_part(&self, ids: impl Iterator<Item = Range<u64>>) -> Vec<PartRuns> {
        let mut by_part = Vec::<PartRuns>::new();
        for mut range in ids {
            while !range.is_empty() {
                let index = self.find(range.start);
                let first = self.starts[index];
                let end = range.end.min(self.starts[index + 1]);
                let run = range.start - first..end - first;
                range.start = end;
                match by_part.last_mut() {
                    Some(last) if last.index == index => last.runs.push(run),
                    _ => by_part.push(PartRuns {
                        index,
                        runs: vec![run],
                    }),
                }
            }
        }
        by_part
    }

    /// A reader of rows that are to have `format`.
    pub(super) fn reader(&self, format: RowFormat) -> FileSetReader<'_> {
        FileSetReader {
            set: self,
            format,
            current: None,
        }
    }
}

fn check_alike(parts: &[Part]) -> Result<()> {
    let first = &parts[0];
    let describe = |part: &Part| {
        let path = part.path().display();
        format!("{path} has {} columns of {}", part.dim(), part.dtype())
    };
    for part in parts {
        ensure!(
            part.dim() == first.dim() && part.dtype() == first.dtype(),
            InvalidInput,
            "the parts disagree: {}, but {}",
            describe(part),
            describe(first)
        );
    }
    let mut named = parts
        .iter()
        .filter(|part| part.header.column_names.is_some());
    let Some(first) = named.next() else {
        return Ok(());
    };
    for part in named {
        ensure!(
            part.header.column_names == first.header.column_names,
            InvalidInput,
            "the parts disagree: the columns of {} are named or ordered unlike those of {}: select \
             them by name",
            part.path().display(),
            first.path().display()
        );
    }
    Ok(())
}

/// Reads rows in the order of their ids, with one part open at a time.
pub(super) struct FileSetReader<'a> {
    set: &'a FileSet,
    format: RowFormat,
    current: Option<OpenPart<'a>>,
}

struct OpenPart<'a> {
    index: usize,
    reader: PartReader<'a>,
}

/// Ranges of one part's rows.
struct PartRuns {
    index: usize,
    runs: Vec<Range<u64>>,
}

impl<'a> FileSetReader<'a> {
    fn part(&mut self, index: usize) -> Result<&mut PartReader<'a>> {
        let reader = match self.current.take().filter(|open| open.index == index) {
            Some(open) => open.reader,
            None => self.set.parts[index].reader()?,
        };
        Ok(&mut self.current.insert(OpenPart { index, reader }).reader)
    }

    /// As [`PartReader::approach`].
    pub fn approach(&mut self, id: u64) -> Result<bool> {
        let index = self.set.find(id);
        let row = id - self.set.starts[index];
        self.part(index)?.approach(row)
    }

    /// Reads ascending ranges of `ids`, back to back, in the files' dtype.
    pub fn read(&mut self, ids: impl Iterator<Item = Range<u64>>, out: Output) -> Result<()> {
        let set = self.set;
        let mut filled = 0;
        for PartRuns { index, runs } in set.split_by_part(ids) {
            let count: u64 = runs.iter().map(|run| run.end - run.start).sum();
            let rows = out.rows(filled..filled + count as usize, set.parts[index].dim());
            filled += count as usize;
            self.part(index)?.read(&runs, rows)?;
            let ids = runs
                .into_iter()
                .flatten()
                .map(|row| set.starts[index] + row);
            set.check_fit(rows.shared(), ids, self.format)?;
        }
        Ok(())
    }
}
