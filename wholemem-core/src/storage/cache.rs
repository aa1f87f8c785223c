//! Replicas of hot rows in the reader's fastest memory. `backend::ops::cache` looks them up.

use super::layout::each_alone;
use super::{Core, Store};
use crate::backend::array::zeroed;
use crate::backend::ops::{CacheIndex, Policy, WAYS, Word};
use crate::backend::{Mark, Queue};
use crate::memory::{Allocation, Carver, Region, Span};
use crate::{Group, Result};
use parking_lot::{Mutex, MutexGuard};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use twox_hash::XxHash3_64;
use wholemem_comm::cuda::Stream;
use wholemem_comm::{Call, ensure};

/// A slot's index in a fixed cache is 32-bit.
const MAX_SLOTS: u64 = u32::MAX as u64;
/// An entry has 44 bits for its key and the floor.
const MAX_TAG: u64 = (1 << 44) - 1;
/// The entries are really cleared after this many writes, or sooner if the floor has no more room.
const MAX_GENERATIONS: u64 = 1 << 14;

/// The settings of a hot-row cache. It holds only rows that are slower to reach than it is: those of
/// other islands, of files, and of host memory under a GPU.
#[derive(Clone, Debug)]
#[must_use]
pub struct Cache {
    size: Size,
    hotness: Option<Arc<[f32]>>,
    private: bool,
}

#[derive(Clone, Copy, Debug)]
enum Size {
    Ratio(f64),
    Bytes(u64),
}

impl Cache {
    /// Room for this share of all rows in each island. It learns which are hot from the ids.
    pub fn ratio(ratio: f64) -> Self {
        Self {
            size: Size::Ratio(ratio),
            hotness: None,
            private: false,
        }
    }

    /// Room for this many bytes of rows in each island.
    pub fn bytes(bytes: u64) -> Self {
        Self {
            size: Size::Bytes(bytes),
            ..Self::ratio(0.0)
        }
    }

    /// Holds the rows with the greatest `hotness`, which has a value for each row, the same on every rank.
    pub fn hotness(self, hotness: impl Into<Arc<[f32]>>) -> Self {
        Self {
            hotness: Some(hotness.into()),
            ..self
        }
    }

    /// Gives each rank a cache of the whole size, where the island would share one.
    pub fn private(self, private: bool) -> Self {
        Self { private, ..self }
    }

    /// Checks the settings, and describes them for the ranks to compare.
    pub(crate) fn describe(&self, rows: u64) -> Result<String> {
        if let Size::Ratio(ratio) = self.size {
            ensure!(
                (0.0..=1.0).contains(&ratio),
                InvalidInput,
                "a cache's ratio lies between 0 and 1, not at {ratio}"
            );
        }
        let mut text = format!(
            "{} cache of {:?}",
            if self.private { "private" } else { "shared" },
            self.size
        );
        if let Some(hotness) = &self.hotness {
            ensure!(
                hotness.len() as u64 == rows,
                InvalidInput,
                "the hotness has {} values for {rows} rows",
                hotness.len()
            );
            let nan = hotness.iter().position(|value| value.is_nan());
            ensure!(
                nan.is_none(),
                InvalidInput,
                "the hotness of row {} is NaN",
                nan.unwrap_or(0)
            );
            text += &format!(
                " with hotness {:08x}",
                XxHash3_64::oneshot(bytemuck::cast_slice(hotness)) as u32
            );
        }
        Ok(text)
    }
}

/// The bitmap of the `count` hottest keys of those `owners`.
fn choose(core: &Core, hotness: &[f32], owners: &[usize], count: usize) -> Result<Vec<Word>> {
    let candidates = || {
        owners.iter().flat_map(|&owner| {
            (core.shards.starts[owner]..).zip(
                core.shards
                    .ranges(owner)
                    .flatten()
                    .map(|id| hotness[id as usize]),
            )
        })
    };
    let mut values = zeroed::<f32>(owners.iter().map(|&owner| core.shards.count(owner)).sum())?;
    values
        .iter_mut()
        .zip(candidates())
        .for_each(|(value, (_, hotness))| *value = hotness);
    let mut words = zeroed::<Word>(core.rows() as usize / 32 + 1)?;
    if let Some(last) = count.min(values.len()).checked_sub(1) {
        let (hotter, &mut least, _) = values.select_nth_unstable_by(last, |a, b| b.total_cmp(a));
        let mut ties = last + 1 - hotter.iter().filter(|&&value| value > least).count();
        for (key, hotness) in candidates() {
            let tie = hotness == least && ties > 0;
            ties -= tie as usize;
            words[key as usize / 32].bits |= ((hotness > least || tie) as u32) << (key % 32);
        }
    }
    words.iter_mut().fold(0, |before, word| {
        word.before = before;
        before + word.bits.count_ones()
    });
    Ok(words)
}

pub(crate) struct HotRows {
    index: CacheIndex,
    /// Whether this rank alone uses it.
    pub private: bool,
    entries: Span<u64>,
    /// The keys of a fixed cache, and which of every how many of them this rank's part holds.
    chosen: (Vec<Word>, usize, usize),
    /// The slots of a whole island, as every rank counts them.
    capacity: u64,
    /// The table's rows, by which each write raises the floor.
    rows: u64,
    /// Writes since the entries were cleared.
    generation: AtomicU64,
    /// Whether a gather has used it since the last write.
    used: AtomicBool,
    /// Gathers so far outside the exchange.
    batches: AtomicU64,
    /// Rows written since a fixed cache was last filled.
    written: AtomicU64,
    /// A learning cache serves one batch at a time: the last one's stream and end.
    user: Mutex<(Option<Stream>, Mark)>,
    _memory: (Region, Allocation),
}

/// A cache's use by one gather outside the exchange.
pub(crate) struct Visit<'a> {
    pub index: CacheIndex,
    user: Option<MutexGuard<'a, (Option<Stream>, Mark)>>,
}

impl Visit<'_> {
    pub fn end(self, queue: &Queue) -> Result<()> {
        if let Some(mut user) = self.user {
            *user = (queue.stream(), queue.mark()?);
        }
        Ok(())
    }
}

impl HotRows {
    /// Nothing, where it would hold no row. Collective, after an agreement.
    pub(crate) fn create(
        call: &Call,
        cache: &Cache,
        core: &Core,
        group: &Group,
        store: &Store,
    ) -> Result<Option<Self>> {
        let (queue, me, ranks, row_bytes) =
            (group.queue(), group.rank(), group.size(), core.row_bytes());
        let capacity = match cache.size {
            Size::Ratio(ratio) => (core.rows() as f64 * ratio).ceil() as u64,
            Size::Bytes(bytes) => bytes / row_bytes as u64,
        };
        let capacity = capacity.min(core.rows()).min(MAX_SLOTS);
        if capacity == 0 || store.all_near {
            return Ok(None);
        }
        // One-sided readers have no fence at which a shared row could be replaced.
        let alone = cache.private || (cache.hotness.is_none() && core.layout.is_one_sided());
        let sharers = if alone {
            each_alone(ranks)
        } else {
            core.islands.clone()
        };
        let slots = |rank| {
            let shares = if cache.private {
                1
            } else {
                core.islands.members(rank).len() as u64
            };
            capacity
                .div_ceil(shares)
                .next_multiple_of(if cache.hotness.is_some() { 1 } else { WAYS })
                as usize
        };
        let rows_offset = |rank| (8 * slots(rank)).next_multiple_of(256);
        let region = Region::create(
            call,
            &queue,
            queue.space(),
            &sharers,
            |rank| rows_offset(rank) + slots(rank) * row_bytes,
            true,
        )?;

        let members = sharers.members(me);
        let far: Vec<usize> = (0..ranks).filter(|&owner| !store.is_near(owner)).collect();
        let prepare = || {
            let chosen = cache
                .hotness
                .as_ref()
                .map(|hotness| choose(core, hotness, &far, slots(me) * members.len()));
            let chosen = chosen.transpose()?.unwrap_or_default();
            let layout =
                |c: &mut Carver| (c.take(chosen.len()), c.take(members.len()), c.take(ranks));
            let block = Allocation::new(queue.space(), Carver::measure(layout))?;
            let room = Carver::cut(block.bytes(), layout);
            let parts: Vec<u64> = (0..members.len())
                .map(|position| region.part(position).address())
                .collect();
            let part_of: Vec<u64> = (0..ranks)
                .map(|owner| sharers.position(sharers.relay(me, owner)) as u64)
                .collect();
            let index = CacheIndex {
                policy: if cache.hotness.is_some() {
                    Policy::Fixed
                } else {
                    Policy::Learning
                },
                chosen: queue.put(&chosen, room.0)?,
                parts: queue.put(&parts, room.1)?,
                part_of: queue.put(&part_of, room.2)?,
                slots: slots(me) as u64,
                rows_offset: rows_offset(me) as u64,
                row_bytes: row_bytes as u64,
                stamp: 0,
                floor: 0,
            };
            queue.drain().map(|()| (index, chosen, block))
        };
        let (index, chosen, block) = call.settle(prepare())?;
        Ok(Some(Self {
            index,
            private: alone,
            entries: region.part(sharers.position(me)).cast().first(slots(me)),
            chosen: (chosen, sharers.position(me), members.len()),
            capacity,
            rows: core.rows(),
            generation: AtomicU64::new(0),
            used: AtomicBool::new(false),
            batches: AtomicU64::new(0),
            written: AtomicU64::new(capacity),
            user: Mutex::default(),
            _memory: (region, block),
        }))
    }

    /// The index for the batch `number`. Ranks that share the cache must give the same.
    pub(crate) fn batch(&self, number: u64) -> CacheIndex {
        self.used.store(true, Relaxed);
        CacheIndex {
            stamp: number & 0xffff,
            floor: self.generation.load(Relaxed) * self.rows,
            ..self.index
        }
    }

    pub(crate) fn may_hold_rows(&self) -> bool {
        self.used.load(Relaxed)
    }

    /// Nothing while another thread or stream is changing a learning cache: the gather need not wait for it.
    pub(crate) fn visit(&self, queue: &Queue) -> Option<Visit<'_>> {
        let user = match self.index.policy {
            Policy::Learning => Some(
                self.user
                    .try_lock()
                    .filter(|user| user.0 == queue.stream() || user.1.is_past())?,
            ),
            _ => None,
        };
        Some(Visit {
            index: self.batch(self.batches.fetch_add(1, Relaxed) + 1),
            user,
        })
    }

    /// Empties the cache, after a write of about `rows` rows by all ranks together. Every rank does so.
    pub fn clear(&self, queue: &Queue, rows: u64) -> Result<()> {
        self.written.fetch_add(rows.min(self.capacity), Relaxed);
        self.used.store(false, Relaxed);
        let generations = MAX_GENERATIONS.min(MAX_TAG / self.rows);
        let next = (self.generation.load(Relaxed) + 1) % generations;
        self.generation.store(next, Relaxed);
        if next == 0 {
            queue.fill(self.entries, 0)
        } else {
            Ok(())
        }
    }

    /// Takes back a [`HotRows::due_keys`] whose filling failed, perhaps because a peer never began it.
    pub(crate) fn still_due(&self) {
        self.written.fetch_add(self.capacity, Relaxed);
    }

    /// The keys with which this rank fills a fixed cache, if that is due. After small writes it is
    /// not: a full refill would cost more than they did, so rows return as they are missed.
    pub(crate) fn due_keys(&self) -> Option<impl Iterator<Item = u64>> {
        let due = |written| (written >= self.capacity).then_some(0);
        (self.index.policy == Policy::Fixed)
            .then(|| self.written.fetch_update(Relaxed, Relaxed, due).ok())??;
        let (words, position, parts) = &self.chosen;
        let keys = (0u64..).zip(words).filter(|(_, word)| word.bits != 0);
        let keys = keys.flat_map(|(w, word)| {
            (0..32)
                .filter(move |bit| word.bits >> bit & 1 == 1)
                .map(move |bit| 32 * w + bit)
        });
        Some(keys.skip(*position).step_by(*parts))
    }
}
