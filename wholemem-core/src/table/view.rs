//! Direct access to a table's memory.

use super::cache::HotRows;
use super::{Access, Core, Layout, Location, Store, Table};
use crate::backend::ops::TableMap;
use crate::memory::{advise_managed, prefetch_managed};
use crate::{Array, ArrayMut, Result};
use std::ops::Range;
use std::sync::{Arc, Weak};
use wholemem_comm::{ensure, error};

/// Rows where they lie, back to back, which it keeps alive. Peers may write them, so it lends no slice.
#[derive(Clone)]
pub struct View {
    array: Array<'static>,
    rows: usize,
    table: Weak<Core>,
    cached: bool,
    /// The edit in which it was made.
    edit: Option<u64>,
    store: Arc<Store>,
    host: crate::backend::Queue,
}

impl View {
    /// The address of the first row.
    pub fn address(&self) -> u64 {
        self.array.bytes.address()
    }

    /// The number of rows.
    pub fn rows(&self) -> usize {
        self.rows
    }

    /// The GPU whose address that is, unless it is the host's.
    pub fn gpu(&self) -> Option<usize> {
        self.array.gpu
    }

    /// Whether the rows may be written: those of a cached table only during the [`Table::edit`] in which
    /// the view was made.
    pub fn is_writable(&self) -> bool {
        let current = || self.table.upgrade()?.edits.current();
        !self.cached || (self.edit.is_some() && self.edit == current())
    }

    /// Waits for this rank's queued work on the table.
    pub fn synchronize(&self) -> Result<()> {
        self.store.uses.wait(&self.host)
    }
}

/// A table as `wholemem::Table` of [`CUDA_HEADER`](crate::CUDA_HEADER), which it keeps alive.
pub struct DeviceView {
    map: TableMap,
    _store: Arc<Store>,
}

impl DeviceView {
    /// The bytes to pass to a kernel as that struct.
    pub fn argument(&self) -> &[u8] {
        bytemuck::bytes_of(&self.map)
    }
}

impl Table {
    fn view(&self, find: impl FnOnce(&Store) -> Result<Array<'static>>) -> Result<View> {
        let store = self.hold_for_reading()?;
        store.own_shard()?;
        let array = find(&store)?;
        Ok(View {
            array,
            rows: array.len() / self.core.dim,
            table: Arc::downgrade(&self.core),
            cached: self.core.cached,
            edit: self.core.edits.current(),
            store: Arc::clone(&store),
            host: self.group.queue().host(),
        })
    }

    /// This rank's shard.
    pub fn local(&self) -> Result<View> {
        self.view(Store::own_shard)
    }

    /// The shard of `rank`, if this rank maps it.
    pub fn shard(&self, rank: usize) -> Result<View> {
        ensure!(
            rank < self.group.size(),
            OutOfRange,
            "there is no rank {rank} in a group of {}",
            self.group.size()
        );
        self.view(|store| {
            store.shard(rank).ok_or_else(|| {
                error!(
                    Unsupported,
                    "the {} layout does not map the shard of rank {rank} here", self.core.layout
                )
            })
        })
    }

    /// All rows of a Continuous table.
    pub fn whole(&self) -> Result<View> {
        ensure!(
            self.core.layout == Layout::Continuous,
            Unsupported,
            "only a continuous table is one array; this one is {}",
            self.core.layout
        );
        self.view(Store::whole)
    }

    /// For the Python package: the addresses in which every view lies.
    #[doc(hidden)]
    pub fn addresses(&self) -> Result<Range<u64>> {
        Ok(self.core.hold(Access::Read)?.addresses())
    }

    /// For the Python package: whether the table was given a cache.
    #[doc(hidden)]
    pub fn is_cached(&self) -> bool {
        self.core.cached
    }

    /// For the Python package: whether a write through a view could leave old rows in this rank's cache.
    #[doc(hidden)]
    pub fn cache_may_hold_rows(&self) -> Result<bool> {
        Ok(self
            .core
            .hold(Access::Read)?
            .cache
            .as_ref()
            .is_some_and(HotRows::may_hold_rows))
    }

    /// A Continuous or Chunked table, for the caller's own kernels.
    pub fn device_view(&self) -> Result<DeviceView> {
        ensure!(
            self.core.layout.is_one_sided(),
            Unsupported,
            "a kernel addresses only continuous and chunked tables"
        );
        ensure!(
            self.group.gpu().is_some(),
            Unsupported,
            "this group runs on CPUs"
        );
        let store = self.local()?.store;
        Ok(DeviceView {
            map: store.map(&self.group.queue()),
            _store: store,
        })
    }

    /// Copies rows of this rank's shard, from its `first` on, until `out` is full. No other rank takes part.
    pub fn read_local<'a>(&self, first: usize, out: impl Into<ArrayMut<'a>>) -> Result<()> {
        let (out, queue, store) = (out.into().0, self.group.queue(), self.hold_for_reading()?);
        out.check_device("output rows", &queue)?;
        self.check_local(first, &out)?;
        self.copy_local(&store, first, out)
    }

    pub(crate) fn check_local(&self, first: usize, rows: &Array) -> Result<usize> {
        let (count, held) = (self.whole_rows(rows)?, self.local_rows());
        ensure!(
            first.saturating_add(count) <= held,
            OutOfRange,
            "{count} rows from row {first} on exceed this rank's shard of {held}"
        );
        Ok(count)
    }

    pub(crate) fn whole_rows(&self, array: &Array) -> Result<usize> {
        let (len, dim) = (array.len(), self.core.dim);
        ensure!(
            len.is_multiple_of(dim),
            InvalidInput,
            "{len} elements are not whole rows of {dim} columns"
        );
        Ok(len / dim)
    }

    pub(crate) fn copy_local(&self, store: &Store, first: usize, out: Array) -> Result<()> {
        let (queue, dim) = (self.group.queue(), self.core.dim);
        let rows = first..first + out.len() / dim;
        if let Some(files) = &store.files {
            return files.read_local(&queue, self.group.rank(), rows, out);
        }
        store.uses.before_read(&queue)?;
        queue.transfer(store.own_shard()?.rows(rows, dim), out, dim)?;
        store.after_read(&queue)
    }

    /// Moves this rank's managed shard to the GPU or the host, and advises the driver to keep it there.
    /// With `read_mostly`, each side may keep a copy of the pages that it reads.
    pub fn migrate(&self, to: Location, read_mostly: bool) -> Result<()> {
        let location = self.core.location;
        ensure!(
            location == Location::Managed,
            Unsupported,
            "only managed memory migrates; this table is in {location} memory"
        );
        ensure!(
            matches!(to, Location::Device | Location::Host),
            InvalidInput,
            "managed memory migrates to the device or the host"
        );
        let (bytes, on_gpu) = (
            self.core.hold(Access::Read)?.own_shard()?.bytes,
            to == Location::Device,
        );
        let Some(stream) = self.group.queue().stream().filter(|_| bytes.len() > 0) else {
            return Ok(());
        };
        advise_managed(bytes, stream.gpu(), on_gpu, read_mostly)?;
        prefetch_managed(bytes, stream, on_gpu)
    }
}
