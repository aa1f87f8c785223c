//! Merges the rows of equal keys into one: the last of them, or their sum.

use crate::Result;
use crate::backend::Queue;
use crate::backend::ops::{Formula, Grouped, Partials, Rows, RowsMut, SortSpace, Update};
use crate::base::RowFormat;
use crate::memory::{Carver, Span, SpanMut};
use std::ops::Range;

/// What a write does with its rows.
#[derive(Clone, Copy)]
pub(crate) struct Combine {
    /// [`Formula::Store`] keeps the last row of each key. The others sum them.
    pub update: Update,
    /// The format in which merged rows travel.
    pub carried: RowFormat,
}

impl Combine {
    /// For rows that end up as `stored`.
    pub fn new(update: Update, stored: RowFormat) -> Self {
        let carried = match update.formula {
            Formula::Store => stored,
            _ => stored.cast(stored.dtype.sum_type()),
        };
        Self { update, carried }
    }

    pub fn sums(&self) -> bool {
        self.update.formula != Formula::Store
    }
}

/// The working memory of a merge.
#[derive(Clone, Copy, Default)]
pub(crate) struct MergeSpace {
    winners: SpanMut<u32>,
    best_priorities: SpanMut<u32>,
    sort: SortSpace,
    partials: Partials,
}

impl MergeSpace {
    /// For a caller's batch, in which one key may repeat without end.
    pub fn carve(carver: &mut Carver, len: usize, combine: &Combine) -> Self {
        let mut space = Self::default();
        if combine.sums() {
            space.partials = Partials::carve(carver, len, combine.carried);
            space.sort = SortSpace::carve(carver, len);
        } else {
            space.winners = carver.take(len);
        }
        space
    }

    /// For any merge of lists that are each distinct.
    pub(super) fn for_short_runs(carver: &mut Carver, len: usize) -> Self {
        Self {
            winners: carver.take(len),
            best_priorities: carver.take(len),
            sort: SortSpace::carve(carver, len),
            partials: Partials::default(),
        }
    }

    /// Groups `rows` by `inverse`, the result of a dedup. Among rows that are not summed, the
    /// greatest of the `priorities` wins if there are any, and then the last.
    pub fn merge(
        &self,
        queue: &Queue,
        combine: Combine,
        inverse: Span<u32>,
        rows: Rows,
        priorities: Option<Span<u64>>,
    ) -> Result<Merged> {
        let _span = tracing::debug_span!("merge").entered();
        let groups = if combine.sums() {
            let sorted = self.sort.run(queue, inverse)?;
            let sum = combine.carried.dtype;
            Groups::Sums(Grouped::new(queue, rows, sorted, sum, self.partials)?)
        } else {
            let winners = match priorities {
                Some(priorities) => queue.pick_by_priority(
                    inverse,
                    priorities,
                    self.best_priorities,
                    self.winners,
                )?,
                None => queue.pick(inverse, self.winners)?,
            };
            Groups::Winners { rows, winners }
        };
        Ok(Merged {
            groups,
            combine,
            queue: *queue,
        })
    }
}

#[allow(
    clippy::large_enum_variant,
    reason = "one lives on the stack for the length of a write"
)]
enum Groups {
    Winners { rows: Rows, winners: Span<u32> },
    Sums(Grouped),
}

/// One row for each distinct key, ready to be written out.
pub(crate) struct Merged {
    groups: Groups,
    combine: Combine,
    queue: Queue,
}

impl Merged {
    fn write(&self, indices: Range<usize>, to: RowsMut, update: Update) -> Result<()> {
        match &self.groups {
            Groups::Winners { rows, winners } => {
                let winners = winners.slice(indices);
                self.queue.copy_rows(rows.via(winners), to, winners.len())
            }
            Groups::Sums(grouped) => grouped.reduce(&self.queue, indices, to, update),
        }
    }

    /// Writes the rows of the keys at `indices` back to back.
    pub(super) fn emit(&self, indices: Range<usize>, to: SpanMut<u8>) -> Result<()> {
        let to = RowsMut::dense(to, self.combine.carried);
        self.write(indices, to, Update::default())
    }

    /// Updates `rows`, one for each of `count` keys.
    pub fn apply(&self, count: usize, rows: RowsMut) -> Result<()> {
        let _span = tracing::debug_span!("apply").entered();
        self.write(0..count, rows, self.combine.update)
    }

    /// For each key, the position of the row that won, unless rows are summed.
    pub(super) fn winners(&self) -> Option<Span<u32>> {
        match self.groups {
            Groups::Winners { winners, .. } => Some(winners),
            Groups::Sums(_) => None,
        }
    }
}
