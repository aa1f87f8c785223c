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

/// The owner and local row of `index`, as `Table::place` of `wholemem.cuh` finds them.
#[inline(always)]
pub(crate) fn place(
    index: u64,
    block: u64,
    ranks: usize,
    start: impl Fn(usize) -> u64,
) -> (usize, u64) {
    if let Some(turn) = index.checked_div(block) {
        let (within, ranks) = (index - turn * block, ranks as u64);
        return if turn < ranks {
            (turn as usize, within)
        } else {
            ((turn % ranks) as usize, turn / ranks * block + within)
        };
    }
    let (mut low, mut len) = (0, ranks);
    while len > 1 {
        low = if start(low + len / 2) <= index {
            low + len / 2
        } else {
            low
        };
        len -= len / 2;
    }
    (low, index - start(low))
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
                let (given, sum) = (
                    counts.len(),
                    counts.iter().map(|&count| count as u128).sum::<u128>(),
                );
                ensure!(
                    given == ranks,
                    InvalidInput,
                    "the partition has {given} counts for {ranks} ranks"
                );
                ensure!(
                    sum == rows as u128,
                    InvalidInput,
                    "the partition's counts add up to {sum}, not {rows} rows"
                );
                0
            }
        };
        let count = |rank: usize| match partition {
            Partition::Counts(counts) => counts[rank],
            _ => {
                let lap = block * ranks as u64;
                rows / lap * block + (rows % lap).saturating_sub(rank as u64 * block).min(block)
            }
        };
        let mut starts = vec![0];
        (0..ranks).for_each(|rank| starts.push(starts[rank] + count(rank)));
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

    pub fn place(&self, id: u64) -> (usize, u64) {
        place(id, self.block, self.ranks(), |rank| self.starts[rank])
    }

    /// The id of a row of a shard.
    pub fn id(&self, rank: usize, local: u64) -> u64 {
        if self.in_id_order() {
            return self.starts[rank] + local;
        }
        (local / self.block * self.ranks() as u64 + rank as u64) * self.block + local % self.block
    }

    pub fn id_of_key(&self, key: u64) -> u64 {
        let (rank, local) = place(key, 0, self.ranks(), |rank| self.starts[rank]);
        self.id(rank, local)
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
        let below = |id: u64| match self.block * self.ranks() as u64 {
            0 => id.saturating_sub(self.starts[rank]),
            lap => {
                id / lap * self.block
                    + (id % lap)
                        .saturating_sub(rank as u64 * self.block)
                        .min(self.block)
            }
        };
        (below(ids.start) as usize).min(self.count(rank))
            ..(below(ids.end) as usize).min(self.count(rank))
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
            let (id, len) = (
                self.id(rank, local),
                self.run(rank, local).min(locals.end as u64 - local),
            );
            local += len;
            (len > 0).then(|| id..id + len)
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
                        assert_eq!(shards.place(id), (rank, local));
                        assert_eq!(shards.id_of_key(shards.starts[rank] + local), id);
                    }
                }
            }
        }
    }
}
