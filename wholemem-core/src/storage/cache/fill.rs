//! Filling a fixed cache, by gathering its rows.

use crate::Result;
use crate::backend::{Queue, WINDOW_BYTES};
use crate::storage::{Batch, LocalRead, Staged};

const MAX_WINDOW_IDS: usize = 1 << 18;

impl LocalRead<'_> {
    /// Fills the cache if that is due, from rows that this rank reaches by itself.
    pub fn fill_cache(&self, queue: &Queue) -> Result<()> {
        self.fill_cache_by(|windows| {
            for ids in windows {
                let (batch, unused) = self.fill_batch(queue, &ids)?;
                self.gather_checked(&batch, unused.out)?;
            }
            Ok(())
        })
    }

    /// If the cache is due to be filled, has `gather` read this rank's share of its ids.
    pub fn fill_cache_by(
        &self,
        gather: impl FnOnce(&mut dyn Iterator<Item = Vec<i64>>) -> Result<()>,
    ) -> Result<()> {
        let Some(cache) = self.cache else {
            return Ok(());
        };
        let spec = &self.store.spec;
        cache.fill_if_due(|keys| {
            let window = (WINDOW_BYTES / spec.format.bytes()).clamp(1, MAX_WINDOW_IDS);
            let mut ids = keys.map(|key| spec.shards.id_of_key(key) as i64);
            gather(&mut std::iter::from_fn(|| {
                let ids: Vec<i64> = ids.by_ref().take(window).collect();
                (!ids.is_empty()).then_some(ids)
            }))
        })
    }

    /// A batch of `ids`, and an output that nobody reads.
    pub fn fill_batch<'b>(&self, queue: &Queue, ids: &'b [i64]) -> Result<(Batch<'b>, Staged<'b>)> {
        let store = self.store;
        let format = store.spec.format;
        let unused = Staged::for_rows(&store.scratch, queue, ids.len(), format)?;
        let batch = Batch::new(store, queue, *queue, ids.into(), false)?;
        Ok((batch, unused))
    }
}
