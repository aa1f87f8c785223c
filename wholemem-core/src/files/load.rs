//! Several files as one sequence of rows, and its load into a table.

use super::{Files, Part};
use crate::{Array, DType, Result, Table};
use std::ops::Range;
use wholemem_comm::{ensure, error};

pub(crate) struct Parts {
    /// Those with rows, or else the first.
    pub(super) parts: Vec<Part>,
    /// For each, the rows before it; then all rows.
    pub(super) starts: Vec<u64>,
}

/// `prefix_part_3_of_8` as its prefix, 3 and 8.
fn numbered(part: &Part) -> Option<(&str, u64, u64)> {
    let (prefix, numbers) = part.path.to_str()?.rsplit_once("_part_")?;
    let (index, count) = numbers.split_once("_of_")?;
    Some((prefix, index.parse().ok()?, count.parse().ok()?))
}

impl Parts {
    pub(super) fn new(mut parts: Vec<Part>) -> Result<Self> {
        ensure!(!parts.is_empty(), InvalidInput, "no file is given");
        for pair in parts.windows(2) {
            if let (Some((prefix, _, count)), Some((other, _, other_count))) =
                (numbered(&pair[0]), numbered(&pair[1]))
            {
                ensure!(
                    prefix != other || count == other_count,
                    InvalidInput,
                    "{prefix} has parts of {count} and parts of {other_count}: choose one set"
                );
            }
        }
        // An empty part says nothing reliable about its columns.
        if parts.iter().any(|part| part.rows() > 0) {
            parts.retain(|part| part.rows() > 0)
        } else {
            parts.truncate(1)
        }
        let first = &parts[0];
        let kind = |part: &Part| (part.dim(), part.dtype);
        if let Some(odd) = parts.iter().find(|part| kind(part) != kind(first)) {
            let describe =
                |part: &Part| format!("{} has {} columns of {}", part.path.display(), part.dim(), part.dtype);
            return Err(error!(
                InvalidInput,
                "the parts disagree: {}, but {}",
                describe(odd),
                describe(first)
            ));
        }
        #[cfg(feature = "parquet")]
        for part in &parts {
            if let (super::part::Body::Parquet(ours), super::part::Body::Parquet(theirs)) =
                (&part.body, &first.body)
            {
                let [a, b] = [part, first].map(|part| part.path.display());
                ensure!(
                    ours.names() == theirs.names(),
                    InvalidInput,
                    "the parts disagree: the columns of {a} are named or ordered unlike those of {b}: select them by name"
                );
            }
        }
        let mut starts = vec![0u64];
        parts.iter().for_each(|part| starts.push(starts[starts.len() - 1].saturating_add(part.rows())));
        Ok(Self { parts, starts })
    }

    pub fn shape(&self) -> Vec<u64> {
        [&self.starts[self.parts.len()..], &self.parts[0].shape[1..]].concat()
    }

    pub fn dtype(&self) -> DType {
        self.parts[0].dtype
    }

    /// The index of the part that holds `id`.
    pub(super) fn find(&self, id: u64) -> usize {
        self.starts.partition_point(|&start| start <= id) - 1
    }

    /// Reads ascending ranges of `ids`, back to back, in the files' dtype.
    pub(super) fn read(&self, ids: impl Iterator<Item = Range<u64>>, out: Array) -> Result<()> {
        let (mut by_part, mut filled) = (Vec::<(usize, Vec<Range<u64>>)>::new(), 0);
        for mut range in ids {
            while !range.is_empty() {
                let part = self.find(range.start);
                let (first, end) = (self.starts[part], range.end.min(self.starts[part + 1]));
                let run = std::mem::replace(&mut range.start, end) - first..end - first;
                match by_part.last_mut() {
                    Some((last, runs)) if *last == part => runs.push(run),
                    _ => by_part.push((part, vec![run])),
                }
            }
        }
        by_part.into_iter().try_for_each(|(part, runs)| {
            let (part, count) =
                (&self.parts[part], runs.iter().map(|run| (run.end - run.start) as usize).sum::<usize>());
            filled += count;
            part.read(&runs, out.rows(filled - count..filled, part.dim()))
        })
    }

    /// Each rank reads its own rows. Collective.
    pub fn load_into(&self, table: &Table) -> Result<()> {
        table.fill_rows("load files into", self.dtype(), |rows, room| {
            self.read(table.core.shards.runs(table.group.rank(), rows), room)
        })
    }
}

impl Table {
    /// Replaces the rows by those of `files`, with a cast. Each rank reads its own. Collective.
    pub fn load_files(&self, files: &Files) -> Result<()> {
        let parts = files.open(Some(self.dtype())).and_then(|parts| {
            let (found, ours) = (parts.shape(), self.shape());
            let fits = found[0] == ours[0] && (ours[0] == 0 || parts.parts[0].dim() == self.dim());
            ensure!(
                fits,
                InvalidInput,
                "{} and its fellows hold the shape {found:?}, but the table has {ours:?}",
                parts.parts[0].path.display()
            );
            Ok(parts)
        });
        parts.map_err(|error| self.group.refuse(error))?.load_into(self)
    }
}
