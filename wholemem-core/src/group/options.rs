//! The settings of one call.

/// How one gather, scatter or step runs.
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct Options {
    pub(crate) padding: bool,
    pub(crate) unique: bool,
    pub(crate) one_sided: bool,
    pub(crate) ahead: bool,
    pub(crate) deferred: bool,
    pub(crate) stream: usize,
    pub(crate) multiprocessors: Option<usize>,
}

impl Options {
    /// A negative id reads as zeros and is skipped by writes, where it would be an error.
    pub fn padding(self, padding: bool) -> Self {
        Self { padding, ..self }
    }

    /// Promises that no id of a scatter repeats, on any rank. If one does, its row may mix its
    /// sources.
    pub fn unique(self, unique: bool) -> Self {
        Self { unique, ..self }
    }

    /// A write to a Continuous or Chunked table involves no other rank. Ranks see each other's
    /// writes after a barrier. A row that two ranks write in between, or that one reads while
    /// another writes it, may hold any mix of their bytes; no other row is harmed.
    pub fn one_sided(self, one_sided: bool) -> Self {
        Self { one_sided, ..self }
    }

    /// Inside one island, a collective gather, pool, scatter or step on a GPU's arrays returns
    /// without waiting for the GPU, if every rank asks for that and the batches fit the group's
    /// buffers. After a bad id no rank writes, and [`Table::synchronize`](crate::Table::synchronize)
    /// or a later collective call raises the error on every rank.
    pub fn deferred(self, deferred: bool) -> Self {
        Self { deferred, ..self }
    }

    /// Queues the GPU work in a stream of the group's own, which waits for no other. It is for
    /// sampling and pushing the coming batches of a [`Lookahead`](crate::Lookahead).
    pub fn ahead(self, ahead: bool) -> Self {
        Self { ahead, ..self }
    }

    /// The most multiprocessors that copying rows may occupy on a GPU.
    pub fn multiprocessors(self, count: usize) -> Self {
        Self {
            multiprocessors: Some(count.max(1)),
            ..self
        }
    }

    /// Queues the GPU work in this `CUstream`, not in the default stream.
    ///
    /// # Safety
    /// The stream belongs to the primary context of the group's GPU, and outlives each call that
    /// gets it.
    pub unsafe fn stream(self, stream: usize) -> Self {
        Self { stream, ..self }
    }
}
