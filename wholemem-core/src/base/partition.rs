//! Which rank owns which row.

use crate::Result;
use serde::{Deserialize, Serialize};
use std::ops::Range;
use wholemem_comm::ensure;

/// How a table's rows are dealt to the ranks.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Partition {
    /// ceil(rows / ranks) rows each, in rank order, until none are left.
    #[default]
    Even,
    /// This many rows for each rank, in rank order.
    Counts(Vec<u64>),
    /// Blocks of this many rows, dealt to the ranks in turn. Not for the Continuous layout.
    RoundRobin(u64),
}

/// Where a row of a table lies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Place {
    /// The rank that owns the row.
    pub rank: usize,
    /// The row's position in that rank's shard.
    pub row: u64,
}

/// The place of `index`, as `Table::place` of `wholemem.cuh` finds it. Blocks of `block` rows are
/// dealt to the ranks in turn. If `block` is 0, each rank's rows begin at `start(rank)`.
#[inline(always)]
pub(crate) fn place(index: u64, block: u64, ranks: usize, start: impl Fn(usize) -> u64) -> Place {
    if let Some(turn) = index.checked_div(block) {
        let within = index - turn * block;
        let ranks = ranks as u64;
        // An even partition has one lap, and is spared the second division.
        if turn < ranks {
            return Place {
                rank: turn as usize,
                row: within,
            };
        }
        return Place {
            rank: (turn % ranks) as usize,
            row: turn / ranks * block + within,
        };
    }
    // A bisection whose number of steps does not depend on `index`.
    let mut rank = 0;
    let mut candidates = ranks;
    while candidates > 1 {
        let middle = rank + candidates / 2;
        rank = if start(middle) <= index { middle } else { rank };
        candidates -= candidates / 2;
    }
    Place {
        rank,
        row: index - start(rank),
    }
}

/// How many of the first `rows` rows go to `rank`, when blocks are dealt to `ranks` in turn.
fn rows_dealt(rows: u64, block: u64, ranks: usize, rank: usize) -> u64 {
    let lap = block * ranks as u64;
    let in_last_lap = (rows % lap).saturating_sub(rank as u64 * block).min(block);
    rows / lap * block + in_last_lap
}

fn check_counts(counts: &[u64], rows: u64, ranks: usize) -> Result<()> {
    let given = counts.len();
    ensure!(
        given == ranks,
        InvalidInput,
        "the partition has {given} counts for {ranks} ranks"
    );
    let sum: u128 = counts.iter().map(|&count| count as u128).sum();
    ensure!(
        sum == rows as u128,
        InvalidInput,
        "the partition's counts add up to {sum}, not {rows} rows"
    );
    Ok(())
}

/// A partition, worked out for a number of rows and ranks.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Shards {
    /// For each rank, the rows that lower ranks hold; then all rows.
    pub starts: Vec<u64>,
    /// The length of the blocks that are dealt in turn, or 0 for explicit counts.
    pub block: u64,
}

impl Shards {
    pub fn new(partition: &Partition, rows: u64, ranks: usize) -> Result<Self> {
        let block = match *partition {
            Partition::Even => rows.div_ceil(ranks as u64).max(1),
            Partition::RoundRobin(block) => {
                ensure!(
                    block > 0,
                    InvalidInput,
                    "a round-robin block needs at least one row"
                );
                block.min(rows.max(1))
            }
            Partition::Counts(ref counts) => {
                check_counts(counts, rows, ranks)?;
                0
            }
        };
        let mut starts = vec![0];
        for rank in 0..ranks {
            let count = match partition {
                Partition::Counts(counts) => counts[rank],
                _ => rows_dealt(rows, block, ranks, rank),
            };
            starts.push(starts[rank] + count);
        }
        Ok(Self { starts, block })
    }

    pub fn ranks(&self) -> usize {
        self.starts.len() - 1
    }

    pub fn rows(&self) -> u64 {
        self.starts[self.ranks()]
    }

    pub fn count(&self, rank: usize) -> usize {
        (self.starts[rank + 1] - self.starts[rank]) as usize
    }

    /// Whether each rank's rows are one range of ids, so that keys are ids.
    pub fn in_id_order(&self) -> bool {
        self.block == 0 || self.ranks() == 1 || self.rows() <= self.block * self.ranks() as u64
    }

    pub fn place(&self, id: u64) -> Place {
        place(id, self.block, self.ranks(), |rank| self.starts[rank])
    }

    /// The id of a row of a shard.
    pub fn id(&self, rank: usize, local: u64) -> u64 {
        if self.in_id_order() {
            return self.starts[rank] + local;
        }
        let turn = local / self.block * self.ranks() as u64 + rank as u64;
        turn * self.block + local % self.block
    }

    pub fn id_of_key(&self, key: u64) -> u64 {
        let Place { rank, row } = place(key, 0, self.ranks(), |rank| self.starts[rank]);
        self.id(rank, row)
    }

    /// How many rows from `local` on have consecutive ids.
    pub fn run(&self, rank: usize, local: u64) -> u64 {
        let rest = self.count(rank) as u64 - local;
        if self.in_id_order() {
            rest
        } else {
            rest.min(self.block - local % self.block)
        }
    }

    /// The rows of `rank`'s shard whose ids lie in `ids`.
    pub fn locals(&self, rank: usize, ids: Range<u64>) -> Range<usize> {
        self.count_below(rank, ids.start)..self.count_below(rank, ids.end)
    }

    /// How many rows of `rank`'s shard have ids below `id`.
    fn count_below(&self, rank: usize, id: u64) -> usize {
        let rows = match self.block {
            0 => id.saturating_sub(self.starts[rank]),
            block => rows_dealt(id, block, self.ranks(), rank),
        };
        (rows as usize).min(self.count(rank))
    }

    /// The ids of `rank`, as ranges.
    pub fn ranges(&self, rank: usize) -> impl Iterator<Item = Range<u64>> {
        self.runs(rank, 0..self.count(rank))
    }

    /// The ids of some rows of `rank`'s shard, as ranges.
    pub fn runs(
        &self,
        rank: usize,
        locals: Range<usize>,
    ) -> impl Iterator<Item = Range<u64>> + use<'_> {
        let mut local = locals.start as u64;
        std::iter::from_fn(move || {
            let len = self.run(rank, local).min(locals.end as u64 - local);
            if len == 0 {
                return None;
            }
            let id = self.id(rank, local);
            local += len;
            Some(id..id + len)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn places_ids_and_ranges_agree() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..500 {
            let ranks = random.usize(1..7);
            let counts: Vec<u64> = (0..ranks)
                .map(|_| random.u64(0..3) * random.u64(0..20))
                .collect();
            let rows = counts.iter().sum();
            for partition in [
                Partition::Even,
                Partition::RoundRobin(random.u64(1..9)),
                Partition::Counts(counts),
            ] {
                let shards = Shards::new(&partition, rows, ranks).unwrap();
                let cut = random.u64(0..=rows);
                for rank in 0..ranks {
                    let ids: Vec<u64> = shards.ranges(rank).flatten().collect();
                    assert_eq!(ids.len(), shards.count(rank));
                    assert_eq!(
                        shards.locals(rank, cut..rows),
                        ids.partition_point(|&id| id < cut)..ids.len()
                    );
                    for (local, &id) in (0..).zip(&ids) {
                        assert_eq!(shards.place(id), Place { rank, row: local });
                        assert_eq!(shards.id_of_key(shards.starts[rank] + local), id);
                    }
                }
            }
        }
    }
}
