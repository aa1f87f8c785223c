//! Writes to rows that are all mapped.

use super::{Batch, Staged, Store};
use crate::Result;
use crate::backend::ops::{DedupSpace, DistinctSpace, Formula, Ids, Locate, Rows, RowsMut, Update};
use crate::backend::{Array, WINDOW_BYTES};
use crate::base::windows;
use crate::exchange::{Combine, MergeSpace};
use crate::memory::{Carver, Span, SpanMut};

/// How the ids of an optimizer step share its gradients. By default each id has a row of its own.
#[derive(Clone, Copy, Default)]
pub(crate) struct Shares {
    /// For each id, the index of its row.
    pub rows: Span<u32>,
    /// For each id, what its row is multiplied by. It may be absent.
    pub factors: Span<f32>,
}

impl Shares {
    /// A row for each id.
    pub fn of(self, values: Array, dim: usize) -> Rows {
        values.dense(dim).via(self.rows).times(self.factors)
    }
}

/// One batch of rows to be written where they lie.
pub(crate) struct LocalWrite<'a> {
    pub store: &'a Store,
    pub batch: &'a Batch<'a>,
    pub values: Array<'a>,
    /// Only for values in the batch's memory.
    pub shares: Shares,
    pub update: Update,
    /// Whether the caller promises that no id repeats.
    pub unique: bool,
}

struct Workspace {
    keys: SpanMut<u64>,
    distinct: DistinctSpace,
    dedup: DedupSpace,
    merge: MergeSpace,
}

impl LocalWrite<'_> {
    /// Checks the ids and writes. After a bad id on a GPU nothing changes, and the store has a
    /// fault.
    pub fn run_one_sided(&self) -> Result<()> {
        let Self { store, batch, .. } = self;
        let (_scratch, bad) = store
            .scratch
            .borrow(&batch.queue, |carver| carver.take(1))?;
        self.run_unless(batch.queue_check(store, bad, store.fault)?)
    }

    /// Writes, unless the word `bad` holds a position by then.
    pub fn run_unless(&self, bad: Span<u32>) -> Result<()> {
        let queue = &self.batch.queue;
        let format = self.store.spec.format.cast(self.values.dtype);
        let len = self.batch.len();
        if self.values.is_in(queue) {
            return self.write(
                self.batch.ids(),
                self.shares.of(self.values, format.dim),
                bad,
            );
        }
        // Host values reach a GPU window by window, in order. An optimizer must see each row once.
        let window_rows = match self.update.formula {
            Formula::Store | Formula::Add => WINDOW_BYTES / format.bytes(),
            _ => len,
        };
        for window in windows(len, window_rows) {
            let values = self.values.rows(window.clone(), format.dim);
            let staged = Staged::new(&self.store.scratch, queue, values.len(), values.dtype)?;
            queue.transfer(values, staged.out, 1)?;
            let rows = staged.out.shared().dense(format.dim);
            self.write(self.batch.window(window), rows, bad)?;
        }
        Ok(())
    }

    fn write(&self, ids: Ids, values: Rows, bad: Span<u32>) -> Result<()> {
        let store = self.store;
        let queue = &self.batch.queue;
        let table = store.map(queue);
        let format = store.spec.format;
        let len = ids.len();
        if len == 0 {
            return Ok(());
        }
        if self.unique {
            return queue.copy_rows(values, RowsMut::by_id(table, ids, format).unless(bad), len);
        }
        let combine = Combine::new(self.update, format);
        let layout = |carver: &mut Carver| Workspace {
            keys: carver.take(len),
            distinct: DistinctSpace::carve(carver, len),
            dedup: DedupSpace::carve(carver, queue, len),
            merge: MergeSpace::carve(carver, len, &combine),
        };
        let (_scratch, work) = store.scratch.borrow(queue, layout)?;
        queue.run(&Locate {
            ids,
            table,
            keys: work.keys,
            ..Locate::default()
        })?;
        let distinct = work
            .dedup
            .run(queue, work.keys.shared(), table.rows, work.distinct)?;
        let merged = work
            .merge
            .merge(queue, combine, distinct.inverse, values, None)?;
        merged.apply(
            len,
            RowsMut::by_key(table, distinct.keys, format).unless(bad),
        )
    }
}
