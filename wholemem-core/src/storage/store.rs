//! A table's memory on one rank: its shard, the peers' shards that it maps, and its cache.

use super::cache::HotRows;
use super::layout::each_alone;
use super::uses::Uses;
use super::{Core, Layout, Location};
use crate::backend::Queue;
use crate::backend::cuda::HostWords;
use crate::backend::ops::{Rows, TableMap, Typed};
use crate::io::files::OpenFiles;
use crate::memory::{Allocation, Carver, Mapping, Region, Space, Span, page_bytes};
use crate::{Array, DType, Group, Result};
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::*};
use std::sync::{Arc, Weak};
use wholemem_comm::{Call, FORK_ADVICE, Grouping, ensure, error};

/// Enough to fill the link to the host. More rows in flight only crowd each other's address translations out.
const HOST_READ_BLOCKS: usize = 128;

/// The lists that kernels read, in one back end's memory.
#[derive(Clone, Copy)]
struct Lists {
    starts: Span<u64>,
    /// For each rank, the address of its shard, or 0 unless it is mapped.
    mapped: Span<u64>,
    /// The same, for those shards that lie in the fastest memory.
    near: Span<u64>,
    hits: Span<u64>,
}

pub(crate) struct Store {
    /// For each rank its shard, which is null unless it is mapped.
    shards: Vec<Span<u8>>,
    /// The map without its lists. It has a base if one range holds all rows.
    map: TableMap,
    /// On the host, and on the GPU.
    lists: [Lists; 2],
    own: TableMap,
    rank: usize,
    dim: usize,
    dtype: DType,
    /// The GPU that the shards lie on.
    gpu: Option<usize>,
    /// Whether every row can be read in place, at full speed.
    pub all_near: bool,
    /// Whether this rank can reach every row by itself.
    pub all_mapped: bool,
    pub uses: Uses,
    this: Weak<Store>,
    pub cache: Option<HotRows>,
    pub files: Option<OpenFiles>,
    /// Where a one-sided kernel leaves a bad id and its position + 1.
    pub fault: Span<u64>,
    /// The count of writes: as the parent process has it now, and as of this process's fork.
    writes: (Mapping, AtomicU64),
    /// Whether a forked process would see a copy, which later writes leave behind.
    copied_on_fork: bool,
    memory: (Option<Region>, Vec<Allocation>),
}

/// The sets of ranks that map each other's shards.
fn sharers(core: &Core, group: &Group) -> Grouping {
    match core.location {
        _ if core.layout.is_one_sided() => Grouping::by(group.size(), |_, _| true),
        Location::Device => core.islands.clone(),
        Location::Host if group.gpu().is_none() => core.islands.clone(),
        // The owner is the relay of its island, so each row crosses PCIe once and is pinned once.
        _ => each_alone(group.size()),
    }
}

/// Allocates the shards, and gives those that this rank maps.
fn map_shards(
    call: &Call,
    core: &Core,
    group: &Group,
    space: Space,
) -> Result<(Region, Vec<Span<u8>>)> {
    let (sharers, queue, row_bytes) = (sharers(core, group), group.queue(), core.row_bytes());
    let mut shards = vec![Span::default(); group.size()];
    if core.layout == Layout::Continuous {
        let total = core.rows() as usize * row_bytes;
        let each = total.div_ceil(group.size());
        let each = each.next_multiple_of(call.settle(page_bytes(space, each))?);
        let region = Region::create(
            call,
            &queue,
            space,
            &sharers,
            |rank| total.saturating_sub(rank * each).min(each),
            true,
        )?;
        for (shard, ends) in shards.iter_mut().zip(core.shards.starts.windows(2)) {
            *shard = region
                .whole()
                .rows(ends[0] as usize..ends[1] as usize, row_bytes);
        }
        return Ok((region, shards));
    }
    let len = |rank| core.shards.count(rank) * row_bytes;
    let region = Region::create(call, &queue, space, &sharers, len, true)?;
    for (position, &rank) in sharers.members(group.rank()).iter().enumerate() {
        shards[rank] = region.part(position).first(len(rank));
    }
    Ok((region, shards))
}

impl Store {
    /// Collective, after an agreement.
    pub(crate) fn create(
        call: &Call,
        core: &Core,
        group: &Group,
        files: Option<OpenFiles>,
    ) -> Result<Self> {
        let (space, queue, ranks, rank) = (
            core.location.space(group)?,
            group.queue(),
            group.size(),
            group.rank(),
        );
        let (region, shards) = space
            .map(|space| map_shards(call, core, group, space))
            .transpose()?
            .unzip();
        let shards = shards.unwrap_or_else(|| vec![Span::default(); ranks]);
        let fast = matches!(
            space,
            Some(Space::Host | Space::Device(_) | Space::Managed(_))
        );
        let sharing = sharers(core, group).members(rank).len();

        let mapped: Vec<u64> = shards.iter().map(|shard| shard.address()).collect();
        let near = if fast { mapped.clone() } else { vec![0; ranks] };
        let list_in = |queue: &Queue| {
            let layout = |c: &mut Carver| Lists {
                starts: c.take(ranks + 1),
                mapped: c.take(ranks),
                near: c.take(ranks),
                hits: c.take(1),
            };
            let block = Allocation::new(queue.space(), Carver::measure(layout))?;
            let lists = Carver::cut(block.bytes(), layout);
            for (values, to) in [
                (&core.shards.starts[..], lists.starts),
                (&mapped, lists.mapped),
                (&near, lists.near),
                (&[0], lists.hits),
            ] {
                queue.put(values, to)?;
            }
            queue.drain().map(|()| (block, lists))
        };
        let prepare = || {
            Ok((
                list_in(&queue.host())?,
                list_in(&queue)?,
                HostWords::new(&queue, 2)?,
                Mapping::inherited(8)?,
            ))
        };
        let ((on_host, host_lists), (mut on_gpu, gpu_lists), fault, writes) =
            call.settle(prepare())?;
        let fault_words = fault.words;
        on_gpu.keep(fault);

        let base = if core.layout == Layout::Continuous || ranks == 1 {
            mapped[0]
        } else {
            0
        };
        Ok(Self {
            map: TableMap {
                rows: core.rows(),
                block: core.shards.block,
                ..TableMap::flat(base, 0, core.row_bytes())
            },
            lists: [host_lists, gpu_lists],
            own: TableMap::flat(mapped[rank], core.shards.starts[rank], core.row_bytes()),
            shards,
            rank,
            dim: core.dim,
            dtype: core.dtype,
            gpu: group.gpu().filter(|_| fast),
            all_near: fast && sharing == ranks,
            all_mapped: sharing == ranks,
            uses: Uses::new(),
            this: Weak::new(),
            cache: None,
            files,
            fault: fault_words,
            writes: (writes, AtomicU64::new(0)),
            copied_on_fork: sharing == 1,
            memory: (region, vec![on_host, on_gpu]),
        })
    }

    pub(crate) fn into_shared(self) -> Arc<Self> {
        Arc::new_cyclic(|this| Self {
            this: this.clone(),
            ..self
        })
    }

    /// Notes a read that has just been queued.
    pub fn after_read(&self, queue: &Queue) -> Result<()> {
        self.uses.after_read(queue, &self.this)
    }

    /// The addresses of the shards that this rank maps.
    pub fn addresses(&self) -> Range<u64> {
        let bytes = self
            .memory
            .0
            .as_ref()
            .map(Region::whole)
            .unwrap_or_default();
        bytes.address()..bytes.address() + bytes.len() as u64
    }

    fn lists(&self, queue: &Queue) -> &Lists {
        &self.lists[queue.gpu().is_some() as usize]
    }

    /// The mapped shards.
    pub fn map(&self, queue: &Queue) -> TableMap {
        let Lists { starts, mapped, .. } = *self.lists(queue);
        TableMap {
            starts,
            shards: if self.map.base == 0 {
                mapped
            } else {
                Span::default()
            },
            ..self.map
        }
    }

    /// Those of them that are read in place.
    pub fn near(&self, queue: &Queue) -> TableMap {
        TableMap {
            shards: self.lists(queue).near,
            ..self.map(queue)
        }
    }

    pub fn is_near(&self, rank: usize) -> bool {
        self.lists[0].near.get(rank) != 0
    }

    pub fn hits(&self) -> Span<u64> {
        self.lists[1].hits
    }

    /// Whether the CPU can reach the shards.
    pub fn on_host(&self) -> bool {
        self.gpu.is_none()
    }

    pub fn shard(&self, rank: usize) -> Option<Array<'static>> {
        Some(Array::over(self.shards[rank], self.dtype, self.gpu))
            .filter(|shard| !shard.bytes.is_null())
    }

    pub fn own_shard(&self) -> Result<Array<'static>> {
        self.shard(self.rank).ok_or_else(|| {
            error!(
                Unsupported,
                "the table stays in its files, so it has no memory to view or write"
            )
        })
    }

    /// All rows, where one range holds them.
    pub fn whole(&self) -> Result<Array<'static>> {
        let region = self
            .memory
            .0
            .as_ref()
            .ok_or_else(|| error!(Unsupported, "the table stays in its files"))?;
        Ok(Array::over(
            region
                .whole()
                .first((self.map.rows * self.map.row_bytes) as usize),
            self.dtype,
            self.gpu,
        ))
    }

    /// The address that key 0 would have in this rank's shard.
    pub fn own_base(&self) -> u64 {
        self.own.base
    }

    pub fn own_rows(&self, keys: Span<u64>) -> Typed {
        Rows::by_key(self.own, keys).of(self.dtype)
    }

    /// Copies the rows of `keys`, which this rank can reach by itself.
    pub fn read(&self, queue: &Queue, keys: Span<u64>, to: Typed) -> Result<()> {
        match &self.files {
            Some(files) => files.read_keys(queue, keys, to),
            None => {
                let queue = &if self.on_host() {
                    queue.narrowed(HOST_READ_BLOCKS)
                } else {
                    *queue
                };
                queue.copy_rows(
                    Rows::by_key(self.map(queue), keys).of(self.dtype),
                    to,
                    keys.len(),
                    self.dim,
                )
            }
        }
    }

    /// Reports, once, a bad id that a one-sided kernel has met.
    pub fn take_fault(&self) -> Result<()> {
        // A forked process shares the words with its parent, whose error this is.
        if self.fault.atomic(1).load(Acquire) == 0 || self.uses.process.forked() {
            return Ok(());
        }
        let Some(position) = self.fault.atomic(1).swap(0, AcqRel).checked_sub(1) else {
            return Ok(());
        };
        let id = self.fault.atomic(0).load(Relaxed) as i64;
        Err(super::batch::bad_id(id, position as usize, self.map.rows)
            .prefixed("in an earlier one-sided call"))
    }

    fn shared_writes(&self) -> Span<u64> {
        // SAFETY: the mapping is ours, and holds one aligned word.
        unsafe { Span::from_raw(self.writes.0.address, 1) }
    }

    /// Notes that the rows are about to change, and makes `queue` follow every use so far.
    pub fn before_write(&self, queue: &Queue) -> Result<()> {
        self.writes.1.store(
            self.shared_writes().atomic(0).fetch_add(1, AcqRel) + 1,
            Relaxed,
        );
        self.uses.before_write(queue)
    }

    /// Checks that a forked process may read.
    pub fn check_fork(&self, group: &Group) -> Result<()> {
        group.0.comm.gpu().map(|gpu| gpu.enter()).transpose()?;
        ensure!(
            !self.copied_on_fork
                || self.shared_writes().atomic(0).load(Acquire) == self.writes.1.load(Relaxed),
            Unsupported,
            "the table was written after this process forked, which sees an old copy: start the workers anew, or {FORK_ADVICE}"
        );
        Ok(())
    }
}
