//! Where saved rows go, in a table that has grown or whose parts lie in another order.

use crate::Result;
use std::ops::Range;
use wholemem_comm::ensure;

/// For the Python package: a run of saved rows, and its place in the table that loads it.
#[derive(Clone, Debug, PartialEq)]
pub struct RowMove {
    /// The ids that the rows were saved with.
    pub saved: Range<u64>,
    /// The new id of the first of them.
    pub target: u64,
}

impl RowMove {
    /// The new ids of the rows.
    pub(super) fn targets(&self) -> Range<u64> {
        let rows = self.saved.end - self.saved.start;
        self.target..self.target.saturating_add(rows)
    }
}

/// Moves that lie within both tables and do not overlap, in the order of their saved ids.
#[derive(PartialEq)]
pub(super) struct Moves(Vec<RowMove>);

impl Moves {
    /// Each of `rows` rows keeps its id.
    pub fn identity(rows: u64) -> Self {
        Self(vec![RowMove {
            saved: 0..rows,
            target: 0,
        }])
    }

    pub fn new(moves: &[RowMove], saved_rows: u64, target_rows: u64) -> Result<Self> {
        let mut moves = moves.to_vec();
        moves.retain(|each| !each.saved.is_empty());
        moves.sort_by_key(|each| each.target);
        check_ranges(moves.iter().map(RowMove::targets), target_rows)?;
        moves.sort_by_key(|each| each.saved.start);
        check_ranges(moves.iter().map(|each| each.saved.clone()), saved_rows)?;
        Ok(Self(moves))
    }

    /// The moves, cut down to the saved `ids`.
    pub fn within(&self, ids: Range<u64>) -> impl Iterator<Item = RowMove> + use<'_> {
        let first = self.0.partition_point(|each| each.saved.end <= ids.start);
        let overlapping = self.0[first..]
            .iter()
            .take_while(move |each| each.saved.start < ids.end);
        overlapping.map(move |each| {
            let start = each.saved.start.max(ids.start);
            RowMove {
                saved: start..each.saved.end.min(ids.end),
                target: each.target + (start - each.saved.start),
            }
        })
    }

    /// The new id of a saved row, if it is loaded.
    pub fn target_of(&self, id: u64) -> Option<u64> {
        self.within(id..id + 1).next().map(|each| each.target)
    }
}

/// Checks that `ranges`, which are sorted, do not overlap and lie within `rows` rows.
fn check_ranges(ranges: impl Iterator<Item = Range<u64>>, rows: u64) -> Result<()> {
    let mut end = 0;
    for range in ranges {
        ensure!(
            end <= range.start && range.end <= rows,
            InvalidInput,
            "the rows {range:?} overlap others, or lie outside a table of {rows} rows"
        );
        end = range.end;
    }
    Ok(())
}
