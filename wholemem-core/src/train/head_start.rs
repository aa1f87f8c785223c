//! Sorting a step's ids beside the copy of its gradients, which takes about as long.

use crate::Result;
use crate::backend::{Mark, Queue};
use crate::group::Options;
use crate::table::Table;

/// For the Python package: the point in a stream at which the ids of a later step are ready.
pub struct HeadStart {
    ids_ready: Mark,
    /// The table's, at that point.
    version: u64,
}

impl HeadStart {
    /// At the present end of the stream of `options`.
    pub fn new(table: &Table, options: &Options) -> Result<Self> {
        Ok(Self {
            ids_ready: table.group().queue_for(options).mark()?,
            version: table.version(),
        })
    }

    /// A queue beside `queue` that has waited only for the ids. There is none after another write
    /// to `table`, which could take a bad id of this step for its own.
    pub(super) fn queue(&self, table: &Table, queue: &Queue) -> Result<Option<Queue>> {
        if table.version() != self.version || !queue.is_gpu() || queue.is_capturing()? {
            return Ok(None);
        }
        let beside = table.group().sorting_queue(queue);
        beside.follow(&self.ids_ready)?;
        Ok(Some(beside))
    }
}
