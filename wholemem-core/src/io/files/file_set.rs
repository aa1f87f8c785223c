//! Several files as one sequence of rows.

use super::part::{Part, PartReader};
use crate::backend::fit::Fit;
use crate::{Array, DType, Result};
use std::ops::Range;
use twox_hash::XxHash3_64;
use wholemem_comm::{ensure, error};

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
        parts
            .iter()
            .for_each(|part| starts.push(starts[starts.len() - 1].saturating_add(part.rows())));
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

    /// What ranks compare, to learn whether they read the same rows. Their paths may differ, since each
    /// machine can have copies.
    pub fn describe(&self) -> String {
        let marks: Vec<u64> = self
            .parts
            .iter()
            .flat_map(|part| [part.rows(), part.header.fingerprint])
            .collect();
        let fingerprint = XxHash3_64::oneshot(bytemuck::cast_slice(&marks)) as u32;
        format!(
            "files of {} whose content has the fingerprint {fingerprint:08x}",
            self.dtype()
        )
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

    /// Checks that `values`, which are the rows of `ids`, fit `dtype`.
    pub(super) fn check_fit(
        &self,
        values: Array,
        mut ids: impl Iterator<Item = u64>,
        dtype: DType,
    ) -> Result<()> {
        let Some(misfit) = Fit::Whole.first_misfit(values, dtype) else {
            return Ok(());
        };
        let id = ids.nth(misfit.index / self.parts[0].dim()).unwrap_or(0);
        let index = self.find(id);
        Err(misfit.error(format_args!(
            "{}: row {}",
            self.parts[index].path().display(),
            id - self.starts[index]
        )))
    }

    /// A reader of rows that are to become `dtype`.
    pub(super) fn reader(&self, dtype: DType) -> FileSetReader<'_> {
        FileSetReader {
            parts: self,
            dtype,
            current: None,
        }
    }
}

fn check_alike(parts: &[Part]) -> Result<()> {
    let first = &parts[0];
    if let Some(odd) = parts
        .iter()
        .find(|part| (part.dim(), part.dtype()) != (first.dim(), first.dtype()))
    {
        let describe = |part: &Part| {
            format!(
                "{} has {} columns of {}",
                part.path().display(),
                part.dim(),
                part.dtype()
            )
        };
        return Err(error!(
            InvalidInput,
            "the parts disagree: {}, but {}",
            describe(odd),
            describe(first)
        ));
    }
    let mut named = parts
        .iter()
        .filter(|part| part.header.column_names.is_some());
    let Some(first) = named.next() else {
        return Ok(());
    };
    match named.find(|part| part.header.column_names != first.header.column_names) {
        Some(odd) => Err(error!(
            InvalidInput,
            "the parts disagree: the columns of {} are named or ordered unlike those of {}: select them by name",
            odd.path().display(),
            first.path().display()
        )),
        None => Ok(()),
    }
}

/// Reads rows in the order of their ids, with one part open at a time.
pub(super) struct FileSetReader<'a> {
    parts: &'a FileSet,
    dtype: DType,
    current: Option<(usize, PartReader<'a>)>,
}

impl<'a> FileSetReader<'a> {
    fn part(&mut self, index: usize) -> Result<&mut PartReader<'a>> {
        let reader = match self.current.take().filter(|(open, _)| *open == index) {
            Some((_, reader)) => reader,
            None => self.parts.parts[index].reader()?,
        };
        Ok(&mut self.current.insert((index, reader)).1)
    }

    /// As [`PartReader::approach`].
    pub fn approach(&mut self, id: u64) -> Result<bool> {
        let index = self.parts.find(id);
        let row = id - self.parts.starts[index];
        self.part(index)?.approach(row)
    }

    /// Reads ascending ranges of `ids`, back to back, in the files' dtype.
    pub fn read(&mut self, ids: impl Iterator<Item = Range<u64>>, out: Array) -> Result<()> {
        let parts = self.parts;
        let mut by_part = Vec::<(usize, Vec<Range<u64>>)>::new();
        for mut range in ids {
            while !range.is_empty() {
                let index = parts.find(range.start);
                let first = parts.starts[index];
                let end = range.end.min(parts.starts[index + 1]);
                let run = range.start - first..end - first;
                range.start = end;
                match by_part.last_mut() {
                    Some((last, runs)) if *last == index => runs.push(run),
                    _ => by_part.push((index, vec![run])),
                }
            }
        }
        let mut filled = 0;
        for (index, runs) in by_part {
            let count: u64 = runs.iter().map(|run| run.end - run.start).sum();
            let rows = out.rows(filled..filled + count as usize, parts.parts[index].dim());
            filled += count as usize;
            self.part(index)?.read(&runs, rows)?;
            let ids = runs
                .into_iter()
                .flatten()
                .map(|row| parts.starts[index] + row);
            parts.check_fit(rows, ids, self.dtype)?;
        }
        Ok(())
    }
}
