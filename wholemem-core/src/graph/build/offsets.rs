//! Checks a table of offsets, and finds how it divides the edges among the ranks.

use crate::Result;
use crate::base::windows;
use crate::group::Collective;
use crate::table::Table;
use wholemem_comm::ensure;

const WINDOW_NODES: usize = 1 << 20;

/// How the edges of one type are divided.
pub(super) struct Shares {
    /// Each rank's number of edges.
    pub counts: Vec<u64>,
    pub max_degree: u64,
}

/// The greatest degree among this rank's nodes, the last of whose lists ends at `end`.
fn own_max_degree(offsets: &Table, mut end: i64) -> Result<u64> {
    let first_node = offsets.spec().own_id(0) as usize;
    let mut max_degree = 0;
    let backwards: Vec<_> = windows(offsets.local_rows(), WINDOW_NODES).collect();
    for window in backwards.into_iter().rev() {
        let mut begins = vec![0i64; window.len()];
        offsets.read_local(window.start, &mut begins)?;
        for (row, begin) in window.zip(begins).rev() {
            ensure!(
                begin <= end,
                InvalidInput,
                "the offsets fall from {begin} at position {} to {end} at the next",
                first_node + row
            );
            max_degree = max_degree.max(end.abs_diff(begin));
            end = begin;
        }
    }
    Ok(max_degree)
}

/// `offsets` lacks the last offset, which is `edges`. Collective.
pub(super) fn shares_of(call: &Collective, offsets: &Table, edges: u64) -> Result<Shares> {
    let own_first = call.try_all(|| {
        let mut first = vec![0i64; offsets.local_rows().min(1)];
        offsets.read_local(0, &mut first)?;
        Ok(first.pop())
    })?;
    // A rank without nodes starts where the next one does.
    let mut starts = vec![edges as i64];
    for first in call.all_gather(&own_first)?.into_iter().rev() {
        starts.insert(0, first.unwrap_or(starts[0]));
    }
    let max_degree = call.try_all(|| {
        let first = starts[0];
        ensure!(
            first == 0,
            InvalidInput,
            "the offsets start at {first}, not at 0"
        );
        own_max_degree(offsets, starts[call.group().rank() + 1])
    })?;
    let count = |ends: &[i64]| ends[1].abs_diff(ends[0]);
    Ok(Shares {
        counts: starts.windows(2).map(count).collect(),
        max_degree: call.maximum(max_degree)?,
    })
}
