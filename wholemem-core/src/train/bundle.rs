//! Tables that are stepped as one: their keys share one sort and one exchange.

use super::optimizer::Trainer;
use crate::Result;
use crate::backend::Queue;
use crate::backend::ops::{Formula, Rule};
use crate::base::RowFormat;
use crate::exchange::{Combine, KeySpace};
use crate::memory::{Allocation, Carver, Span};
use crate::storage::Store;
use std::ops::Range;
use std::sync::Arc;

pub(super) struct Bundle {
    /// Its tables, among those of a set in the order of their bundles.
    pub members: Range<usize>,
    pub format: RowFormat,
    pub rule: Rule,
    /// Absent for a single table, which keeps its own keys.
    joint: Option<JointKeys>,
}

/// Each rank's keys are its shards of the tables, one after another.
struct JointKeys {
    /// Each rank's first key, and then the number of keys.
    host_starts: Vec<u64>,
    starts: Span<u64>,
    /// For each table and rank, the key of the shard's first row.
    host_shard_starts: Vec<u64>,
    shard_starts: Span<u64>,
    _memory: Allocation,
}

impl JointKeys {
    fn new(queue: &Queue, trainers: &[&Trainer]) -> Result<Self> {
        let ranks = trainers[0].table.group().size();
        let mut host_starts = vec![0];
        let mut host_shard_starts = vec![0; trainers.len() * ranks];
        let mut key = 0;
        for rank in 0..ranks {
            for (index, trainer) in trainers.iter().enumerate() {
                host_shard_starts[index * ranks + rank] = key;
                key += trainer.table.spec().shards.count(rank) as u64;
            }
            host_starts.push(key);
        }
        let lens = [host_starts.len(), host_shard_starts.len()];
        let layout = |carver: &mut Carver| lens.map(|len| carver.take::<u64>(len));
        let memory = Allocation::new(queue.space(), Carver::measure(layout))?;
        let [starts, shard_starts] = Carver::cut(memory.bytes(), layout);
        let keys = Self {
            starts: queue.put(&host_starts, starts)?,
            shard_starts: queue.put(&host_shard_starts, shard_starts)?,
            host_starts,
            host_shard_starts,
            _memory: memory,
        };
        queue.drain()?;
        Ok(keys)
    }
}

/// The location and the cache do not count, so neither changes the order of a sum.
fn can_share(first: &Trainer, other: &Trainer) -> bool {
    let (ours, theirs) = (first.table.spec(), other.table.spec());
    ours.format == theirs.format
        && ours.island.all() == theirs.island.all()
        && first.method.rule() == other.method.rule()
}

/// Divides `trainers` into bundles. Gives their indices in the order of those, and the bundles.
pub(super) fn bundle(
    queue: &Queue,
    trainers: &[Arc<Trainer>],
) -> Result<(Vec<usize>, Vec<Bundle>)> {
    let mut left: Vec<usize> = (0..trainers.len()).collect();
    let mut order = Vec::new();
    let mut bundles = Vec::new();
    while let Some(&first) = left.first() {
        let first = &trainers[first];
        let start = order.len();
        order.extend(left.extract_if(.., |&mut index| can_share(first, &trainers[index])));
        let members: Vec<&Trainer> = order[start..].iter().map(|&i| &*trainers[i]).collect();
        let join = || JointKeys::new(queue, &members);
        bundles.push(Bundle {
            members: start..order.len(),
            format: first.table.spec().format,
            rule: first.method.rule(),
            joint: (members.len() > 1).then(join).transpose()?,
        });
    }
    Ok((order, bundles))
}

/// Below, `store` is that of the table at `index` in the bundle, or else of any of its tables.
impl Bundle {
    pub fn combine(&self) -> Combine {
        Combine::new(Formula::Add, self.format)
    }

    pub fn key_space(&self, store: &Store) -> KeySpace {
        let own = store.key_space();
        match &self.joint {
            Some(joint) => KeySpace {
                host_starts: Span::of(&joint.host_starts),
                starts: joint.starts,
                ..own
            },
            None => own,
        }
    }

    /// For each rank, the key of its first row of the table, in the group's memory.
    pub fn shard_starts(&self, index: usize, store: &Store) -> Span<u64> {
        match &self.joint {
            Some(joint) => {
                let ranks = store.spec.shards.ranks();
                joint.shard_starts.rows(index..index + 1, ranks)
            }
            None => store.key_space().starts,
        }
    }

    /// The key of this rank's first row of the table.
    pub fn first_key(&self, index: usize, store: &Store) -> u64 {
        let spec = &store.spec;
        match &self.joint {
            Some(joint) => joint.host_shard_starts[index * spec.shards.ranks() + spec.rank()],
            None => spec.first_key(),
        }
    }
}
