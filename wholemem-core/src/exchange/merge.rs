//! Merges the rows of equal keys into one: the last of them, or their sum.

use crate::backend::Queue;
use crate::backend::ops::{Formula, Grouped, Rows, SortSpace, Typed, Update};
use crate::memory::{Carver, Span};
use crate::{DType, Result};
use std::ops::Range;

/// What a write does with its rows.
#[derive(Clone, Copy)]
pub(crate) struct Combine {
    /// [`Formula::Store`] keeps the last row of each key. The others sum them.
    pub update: Update,
    /// The type in which merged rows travel.
    pub carried: DType,
    pub dim: usize,
}

impl Combine {
    pub fn new(update: Update, table: DType, dim: usize) -> Self {
        Self {
            update,
            carried: if update.formula == Formula::Store {
                table
            } else {
                table.sum_type()
            },
            dim,
        }
    }

    pub fn sums(&self) -> bool {
        self.update.formula != Formula::Store
    }

    pub fn row_bytes(&self) -> usize {
        self.dim * self.carried.size()
    }

    /// Carried rows, back to back.
    pub fn dense(&self, bytes: Span<u8>) -> Typed {
        Rows::dense(bytes, self.row_bytes()).of(self.carried)
    }
}

/// The working memory of a merge.
#[derive(Clone, Copy, Default)]
pub(crate) struct MergeSpace {
    winners: [Span<u32>; 2],
    sort: SortSpace,
    partials: [Span<u8>; 2],
}

impl MergeSpace {
    /// For a caller's batch, in which one key may repeat without end.
    pub fn carve(carver: &mut Carver, len: usize, combine: &Combine) -> Self {
        if !combine.sums() {
            return Self {
                winners: [carver.take(len), Span::default()],
                ..Self::default()
            };
        }
        let partials = Grouped::carve_partials(carver, len, combine.row_bytes());
        Self {
            sort: SortSpace::carve(carver, len),
            partials,
            ..Self::default()
        }
    }

    /// For any merge of lists that are each distinct.
    pub fn for_short_runs(carver: &mut Carver, len: usize) -> Self {
        Self {
            winners: [carver.take(len), carver.take(len)],
            sort: SortSpace::carve(carver, len),
            ..Self::default()
        }
    }

    /// Groups `rows` by `inverse`, the result of a dedup. Among rows that are not summed, the greatest of
    /// the `priorities` wins if there are any, and then the last.
    pub fn merge(
        &self,
        queue: &Queue,
        combine: Combine,
        inverse: Span<u32>,
        rows: Typed,
        priorities: Option<Span<u64>>,
    ) -> Result<Merged> {
        let _span = tracing::debug_span!("merge").entered();
        let how = if combine.sums() {
            How::Sum(Grouped::new(
                queue,
                rows,
                self.sort.run(queue, inverse)?,
                combine.dim,
                combine.carried,
                self.partials,
            )?)
        } else {
            How::Last(
                rows,
                queue.pick(
                    inverse,
                    priorities.map(|p| (p, self.winners[1])),
                    self.winners[0],
                )?,
            )
        };
        Ok(Merged {
            how,
            combine,
            queue: *queue,
        })
    }
}

#[expect(
    clippy::large_enum_variant,
    reason = "one lives on the stack for the length of a write"
)]
enum How {
    Last(Typed, Span<u32>),
    Sum(Grouped),
}

/// One row for each distinct key, ready to be written out.
pub(crate) struct Merged {
    how: How,
    combine: Combine,
    queue: Queue,
}

impl Merged {
    fn write(&self, indices: Range<usize>, to: Typed, update: Update) -> Result<()> {
        match &self.how {
            How::Last(rows, winners) => self.queue.copy_rows(
                rows.via(winners.slice(indices.clone())),
                to,
                indices.len(),
                self.combine.dim,
            ),
            How::Sum(grouped) => grouped.reduce(&self.queue, indices, to, update),
        }
    }

    /// Writes the rows of the keys at `indices` back to back.
    pub fn emit(&self, indices: Range<usize>, to: Span<u8>) -> Result<()> {
        self.write(indices, self.combine.dense(to), Update::default())
    }

    /// Updates the table's `rows`, one for each of `count` keys.
    pub fn apply(&self, count: usize, rows: Typed) -> Result<()> {
        let _span = tracing::debug_span!("apply").entered();
        self.write(0..count, rows, self.combine.update)
    }

    /// For each key, the position of the row that won. Absent where rows are summed.
    pub fn winners(&self) -> Span<u32> {
        if let How::Last(_, winners) = self.how {
            winners
        } else {
            Span::default()
        }
    }
}
