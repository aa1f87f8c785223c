//! Direct access to a table's memory.

use super::{Access, Core, Table};
use crate::Result;
use crate::backend::ops::TableMap;
use crate::backend::{Output, Queue};
use crate::memory::{advise_managed, prefetch_managed};
use crate::storage::{HotRows, Layout, Location, Store};
use std::ops::Range;
use std::sync::{Arc, Weak};
use wholemem_comm::ensure;

/// Rows where they lie, back to back, which it keeps alive. Peers may write them, so it lends no
/// slice.
#[derive(Clone)]
pub struct View {
    elements: Output<'static>,
    table: Weak<Core>,
    /// The edit in which it was made.
    edit: Option<u64>,
    store: Arc<Store>,
    host: Queue,
    _counted: Arc<()>,
}

impl View {
    /// The address of the first row.
    pub fn address(&self) -> u64 {
        self.elements.bytes.address()
    }

    /// The number of rows.
    pub fn rows(&self) -> usize {
        self.elements.len() / self.store.spec.format.dim
    }

    /// The GPU whose address that is, unless it is the host's.
    pub fn gpu(&self) -> Option<usize> {
        self.elements.gpu
    }

    /// Whether the rows may be written: those of a cached table only during the [`Table::edit`]
    /// in which the view was made.
    pub fn is_writable(&self) -> bool {
        let current = || self.table.upgrade()?.edits.current();
        !self.store.spec.cached || (self.edit.is_some() && self.edit == current())
    }

    /// Waits for this rank's queued work on the table.
    pub fn synchronize(&self) -> Result<()> {
        self.store.uses.wait(&self.host)
    }
}

/// A table as `wholemem::Table` of [`CUDA_HEADER`](crate::CUDA_HEADER), which it keeps alive.
pub struct DeviceView {
    map: TableMap,
    _view: View,
}

impl DeviceView {
    /// The bytes to pass to a kernel as that struct.
    pub fn argument(&self) -> &[u8] {
        bytemuck::bytes_of(&self.map)
    }
}

impl View {
    fn new(table: &Table, find: impl FnOnce(&Store) -> Result<Output<'static>>) -> Result<Self> {
        table.ensure_plain("has no views, since its memory holds codes: gather its rows")?;
        let store = table.core.hold_for_reading(&table.group)?;
        let edit = table.core.edits.current();
        ensure!(
            store
                .write_back
                .as_ref()
                .is_none_or(|cache| cache.is_retired())
                || edit.is_some(),
            Unsupported,
            "a table with a write-back cache has views only inside an edit, since the cache holds \
             its latest rows"
        );
        Ok(Self {
            _counted: store.uses.begin_view(),
            elements: find(&store)?,
            table: Arc::downgrade(&table.core),
            edit,
            store: Arc::clone(&store),
            host: table.group.queue().host(),
        })
    }
}

impl Table {
    /// This rank's shard.
    pub fn local(&self) -> Result<View> {
        View::new(self, Store::own_shard)
    }

    /// The shard of `rank`, if this rank maps it.
    pub fn shard(&self, rank: usize) -> Result<View> {
        ensure!(
            rank < self.group.size(),
            OutOfRange,
            "there is no rank {rank} in a group of {}",
            self.group.size()
        );
        View::new(self, |store| store.shard(rank))
    }

    /// All rows of a Continuous table.
    pub fn whole(&self) -> Result<View> {
        ensure!(
            self.layout() == Layout::Continuous,
            Unsupported,
            "only a continuous table is one array; this one is {}",
            self.layout()
        );
        View::new(self, Store::whole)
    }

    /// For the Python package: the addresses in which every view lies.
    #[doc(hidden)]
    pub fn addresses(&self) -> Result<Range<u64>> {
        Ok(self.core.hold(Access::Read)?.addresses())
    }

    /// For the Python package: whether the table was given a cache.
    #[doc(hidden)]
    pub fn is_cached(&self) -> bool {
        self.spec().cached
    }

    /// For the Python package: whether a write through a view could leave old rows in the cache.
    #[doc(hidden)]
    pub fn cache_may_hold_rows(&self) -> Result<bool> {
        Ok(self
            .core
            .hold(Access::Read)?
            .cache
            .as_ref()
            .is_some_and(HotRows::may_hold_rows))
    }

    /// For the Python package: empties this rank's write-back cache for good, if it has one, so
    /// that the table has views at any time. Inside an edit it has them anyway.
    #[doc(hidden)]
    pub fn retire_write_back(&self) -> Result<()> {
        match &self.core.hold(Access::Write)?.write_back {
            Some(cache) if self.core.edits.current().is_none() => cache.retire(),
            _ => Ok(()),
        }
    }

    /// A Continuous or Chunked table, for the caller's own kernels.
    pub fn device_view(&self) -> Result<DeviceView> {
        ensure!(
            self.layout().is_one_sided(),
            Unsupported,
            "a kernel addresses only continuous and chunked tables"
        );
        ensure!(
            self.group.gpu().is_some(),
            Unsupported,
            "this group runs on CPUs"
        );
        let view = self.local()?;
        Ok(DeviceView {
            map: view.store.map(&self.group.queue()),
            _view: view,
        })
    }

    /// Moves this rank's managed shard to the GPU or the host, and advises the driver to keep it
    /// there. With `read_mostly`, each side may keep a copy of the pages that it reads.
    pub fn migrate(&self, to: Location, read_mostly: bool) -> Result<()> {
        let location = self.location();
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
        let bytes = self.core.hold(Access::Read)?.own_shard()?.bytes.shared();
        let on_gpu = to == Location::Device;
        if let Some(stream) = self.group.queue().stream()
            && !bytes.is_empty()
        {
            advise_managed(bytes, stream.gpu(), on_gpu, read_mostly)?;
            prefetch_managed(bytes, stream, on_gpu)?;
        }
        Ok(())
    }
}
