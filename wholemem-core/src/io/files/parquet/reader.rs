//! Reads rows of a Parquet file, with one task for each leaf of each row group.

use super::decode::{Decoder, Values};
use super::input::Input;
use super::output::RowBuffer;
use super::schema::{Leaf, Selection};
use crate::Result;
use crate::io::files::each;
use crate::io::files::part::Part;
use parking_lot::Mutex;
use parquet::file::metadata::ParquetMetaData;
use std::ops::Range;
use std::sync::Arc;
use wholemem_comm::error;

/// With up to this many leaves, their decoders are kept from one read to the next, at the cost of
/// a page each. That matters for lists, where finding a row means decoding all rows before it.
const MAX_KEPT_DECODERS: usize = 4;
/// The `type` of a dense vector in Spark ML.
const DENSE_VECTOR: i32 = 1;

/// Reads rows in ascending order.
pub(in crate::io::files) struct ParquetReader {
    input: Arc<Input>,
    metadata: ParquetMetaData,
    selection: Selection,
    /// The first row of each row group, and then the number of rows in the file.
    group_starts: Vec<u64>,
    /// Decoders of the row group in which the last read ended. They are not `Sync`, so they need
    /// the mutex for tasks to share the reader.
    kept: Mutex<Vec<KeptDecoder>>,
}

struct KeptDecoder {
    group: usize,
    /// A position among the selected leaves.
    leaf: usize,
    decoder: Box<Decoder>,
}

/// The rows that a read takes from one row group.
struct GroupRows {
    group: usize,
    runs: Vec<Range<u64>>,
    /// Where the first of them goes in the output.
    first_output_row: usize,
}

/// Reads one leaf of one row group.
struct Task<'a> {
    rows: &'a GroupRows,
    /// A position among the selected leaves.
    leaf: usize,
    /// The decoder that the last read has left. It is boxed because there can be very many tasks.
    decoder: Option<Box<Decoder>>,
    /// Whether to leave the decoder for the next read.
    keep_decoder: bool,
}

impl ParquetReader {
    pub(super) fn new(input: Arc<Input>, selected: Option<&[String]>) -> Result<Self> {
        let metadata = input.read_footer()?;
        let mut rows: u64 = 0;
        let mut group_starts = vec![0];
        for group in metadata.row_groups() {
            rows = rows.saturating_add(group.num_rows().max(0) as u64);
            group_starts.push(rows);
        }
        let selection = Selection::new(&metadata, selected, rows == 0)?;
        Ok(Self {
            input,
            metadata,
            selection,
            group_starts,
            kept: Mutex::default(),
        })
    }

    pub(super) fn selection(&self) -> &Selection {
        &self.selection
    }

    pub(super) fn rows(&self) -> u64 {
        self.group_starts[self.group_starts.len() - 1]
    }

    /// The number of columns, or the length of the first list.
    pub(super) fn dim(&self) -> Result<usize> {
        let leaves = &self.selection.leaves;
        match leaves.as_slice() {
            [leaf] if leaf.holds_lists && self.rows() > 0 => {
                let group = self.group_of(0);
                let first_row = 0..1;
                self.check_dense(group, std::slice::from_ref(&first_row))?;
                let batch = self.decoder(group, leaf)?.read_batch(first_row, None)?;
                Ok(batch.value_count())
            }
            _ => Ok(leaves.len()),
        }
    }

    fn group_of(&self, row: u64) -> usize {
        self.group_starts.partition_point(|&start| start <= row) - 1
    }

    fn decoder(&self, group: usize, leaf: &Leaf) -> Result<Decoder> {
        let metadata = self.metadata.row_group(group);
        Decoder::new(&self.input, metadata, self.group_starts[group], leaf)
    }

    /// Checks that Spark's vectors in these rows are dense. A sparse vector can have as many values
    /// as a dense one, so only its `type` tells them apart.
    fn check_dense(&self, group: usize, runs: &[Range<u64>]) -> Result<()> {
        let Some(leaf) = &self.selection.vector_types else {
            return Ok(());
        };
        let mut decoder = self.decoder(group, leaf)?;
        for mut rest in runs.iter().cloned() {
            while !rest.is_empty() {
                let batch = decoder.read_batch(rest.clone(), Some(1))?;
                if let Some(index) = first_sparse(&batch.values) {
                    return Err(error!(
                        InvalidInput,
                        "the column {:?} has a sparse vector in row {}: write it with Spark's \
                         vector_to_array",
                        leaf.name,
                        batch.rows.start + index as u64
                    ));
                }
                rest.start = batch.rows.end;
            }
        }
        Ok(())
    }

    /// Reads the ascending `runs` of rows of `part` into `out`, back to back.
    pub fn read(&mut self, part: &Part, runs: &[Range<u64>], out: &mut [u8]) -> Result<()> {
        let groups = self.split_by_group(runs);
        for rows in &groups {
            self.check_dense(rows.group, &rows.runs)?;
        }
        let tasks = self.plan_tasks(&groups);
        let width = part.dim() / self.selection.leaves.len();
        let output = RowBuffer::new(out, part);
        let kept = each(tasks, |task| self.run(task, width, output))?;
        *self.kept.get_mut() = kept.into_iter().flatten().collect();
        Ok(())
    }

    fn split_by_group(&self, runs: &[Range<u64>]) -> Vec<GroupRows> {
        let mut groups: Vec<GroupRows> = Vec::new();
        let mut output_row = 0;
        for mut rest in runs.iter().cloned() {
            while !rest.is_empty() {
                let group = self.group_of(rest.start);
                let end = rest.end.min(self.group_starts[group + 1]);
                let run = rest.start..end;
                match groups.last_mut() {
                    Some(last) if last.group == group => last.runs.push(run),
                    _ => groups.push(GroupRows {
                        group,
                        runs: vec![run],
                        first_output_row: output_row,
                    }),
                }
                output_row += (end - rest.start) as usize;
                rest.start = end;
            }
        }
        groups
    }

    fn plan_tasks<'a>(&mut self, groups: &'a [GroupRows]) -> Vec<Task<'a>> {
        let leaf_count = self.selection.leaves.len();
        let mut tasks = Vec::new();
        for (index, rows) in groups.iter().enumerate() {
            let is_last_group = index + 1 == groups.len();
            for leaf in 0..leaf_count {
                tasks.push(Task {
                    rows,
                    leaf,
                    decoder: self.take_kept(rows.group, leaf),
                    keep_decoder: is_last_group && leaf_count <= MAX_KEPT_DECODERS,
                });
            }
        }
        tasks
    }

    fn take_kept(&mut self, group: usize, leaf: usize) -> Option<Box<Decoder>> {
        let all = self.kept.get_mut();
        let index = all
            .iter()
            .position(|kept| kept.group == group && kept.leaf == leaf)?;
        Some(all.swap_remove(index).decoder)
    }

    /// `width` is the number of values that each leaf has in a row.
    fn run(&self, task: Task, width: usize, output: RowBuffer) -> Result<Option<KeptDecoder>> {
        let group = task.rows.group;
        let leaf = &self.selection.leaves[task.leaf];
        let mut decoder = match task.decoder {
            Some(decoder) => decoder,
            None => Box::new(self.decoder(group, leaf)?),
        };
        let mut writer = output.writer(task.rows.first_output_row, task.leaf * width, width);
        for mut rest in task.rows.runs.iter().cloned() {
            while !rest.is_empty() {
                let batch = decoder.read_batch(rest.clone(), Some(width))?;
                writer.write(&batch, &leaf.name)?;
                rest.start = batch.rows.end;
            }
        }
        Ok(task.keep_decoder.then_some(KeptDecoder {
            group,
            leaf: task.leaf,
            decoder,
        }))
    }
}

/// The position of the first of these vector types that is not dense.
fn first_sparse(types: &Values) -> Option<usize> {
    match types {
        Values::I32(types) => types.iter().position(|&kind| kind != DENSE_VECTOR),
        Values::I64(types) => types
            .iter()
            .position(|&kind| kind != i64::from(DENSE_VECTOR)),
        // No other dtype can say that a vector is dense.
        _ => Some(0),
    }
}
