//! Groups of ranks.

mod builder;
mod join;
pub(crate) mod options;
mod turn;

pub use builder::GroupBuilder;
pub use join::Join;
pub(crate) use join::Request;
pub(crate) use turn::{Lane, Turn};

use crate::backend::Queue;
use crate::backend::cuda::{GpuQueue, HostWords, Resources};
use crate::memory::ScratchPool;
use crate::table::Core;
use crate::train::optimizer::OptimizerCore;
use crate::{Error, Options, Result};
use builder::Settings;
use parking_lot::Mutex;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};
use wholemem_comm::cuda::{OwnedStream, Stream};
use wholemem_comm::{Call, Communicator, Vote};

const AGREE_EVERY: Duration = Duration::from_secs(5);

/// One rank's handle on a group of ranks. Clones share it.
///
/// Every rank makes the same collective calls in the same order, one at a time.
#[derive(Clone)]
pub struct Group(pub(crate) Arc<Shared>);

pub(crate) struct Shared {
    pub comm: Arc<Communicator>,
    pub settings: Settings,
    pub scratch: ScratchPool,
    /// Shared by a group and its duplicates.
    pub family: Arc<()>,
    pub tables: Registry<Core>,
    pub optimizers: Registry<OptimizerCore>,
    /// Transfers run in the first, and prefetches in the second.
    streams: Option<[OwnedStream; 2]>,
    queue: Queue,
    /// Held by the thread that is inside a collective call.
    caller: Mutex<()>,
    /// Held by that thread too, and then by the one that completes its prefetch.
    lane: Arc<Mutex<Lane>>,
}

/// What a group can find by the number that all ranks know it under.
pub(crate) struct Registry<T>(Mutex<Vec<(u64, Weak<T>)>>);

impl<T> Registry<T> {
    pub fn add(&self, id: u64, item: &Arc<T>) {
        let mut items = self.0.lock();
        items.retain(|(other, item)| *other != id && item.strong_count() > 0);
        items.push((id, Arc::downgrade(item)));
    }

    pub fn find(&self, id: u64) -> Option<Arc<T>> {
        self.0.lock().iter().find(|item| item.0 == id)?.1.upgrade()
    }

    pub fn all(&self) -> Vec<Arc<T>> {
        self.0
            .lock()
            .iter()
            .filter_map(|item| item.1.upgrade())
            .collect()
    }
}

impl Group {
    /// The way to form a group.
    pub fn builder() -> GroupBuilder {
        GroupBuilder::default()
    }

    fn over(comm: Arc<Communicator>, settings: Settings, family: Arc<()>) -> Result<Self> {
        let prepare = || {
            let gpu = comm.gpu().map(|gpu| {
                let (
                    stream,
                    resources,
                    Settings {
                        staging, bulk_copy, ..
                    },
                ) = (Stream::legacy(gpu), Resources::of(gpu)?, &settings);
                Ok::<_, Error>(GpuQueue {
                    stream,
                    resources,
                    max_blocks: i32::MAX as usize,
                    staging: *staging,
                    bulk_copy: *bulk_copy,
                })
            });
            let queue = Queue::new(gpu.transpose()?, comm.deadline().limit());
            let streams = comm
                .gpu()
                .map(|gpu| Ok::<_, Error>([OwnedStream::new(gpu)?, OwnedStream::new(gpu)?]));
            Ok((
                queue,
                streams.transpose()?,
                Lane::new(HostWords::new(&queue, comm.size() + 2)?),
            ))
        };
        let call = comm.begin(format!(
            "start a group with buffers of {} bytes",
            settings.buffer_bytes
        ))?;
        let (queue, streams, lane) = call.finish(call.settle(prepare()))?;
        Ok(Self(Arc::new(Shared {
            comm,
            settings,
            scratch: ScratchPool::default(),
            family,
            tables: Registry(Mutex::default()),
            optimizers: Registry(Mutex::default()),
            streams,
            queue,
            caller: Mutex::default(),
            lane: Arc::new(Mutex::new(lane)),
        })))
    }

    /// This rank, from 0.
    pub fn rank(&self) -> usize {
        self.0.comm.rank()
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.0.comm.size()
    }

    /// The ordinal of this rank's GPU, unless the group runs on CPUs.
    pub fn gpu(&self) -> Option<usize> {
        self.0.comm.gpu().map(|gpu| gpu.ordinal)
    }

    /// The ranks of each node: those that can share host memory.
    pub fn nodes(&self) -> &[Vec<usize>] {
        self.0.comm.topology().nodes.sets()
    }

    /// The ranks of each island: a node's CPUs, or those of its GPUs that have peer access.
    pub fn islands(&self) -> &[Vec<usize>] {
        self.0.comm.topology().islands.sets()
    }

    /// Waits for the prefetches and queued work on this group's tables, for the default stream, which may
    /// write views, and then for every rank. Collective.
    pub fn barrier(&self) -> Result<()> {
        self.barrier_with(&Options::default())
    }

    /// As [`Group::barrier`], for the stream of `options`.
    pub fn barrier_with(&self, options: &Options) -> Result<()> {
        self.turn(&Request::Barrier)?
            .barrier(&self.queue_for(options))
    }

    /// The greatest of the ranks' values. Collective; a rank that has run out of work in a [`Join`] gives 0.
    pub fn max(&self, value: u64) -> Result<u64> {
        self.max_for("take a maximum", value)
    }

    /// For the Python package: as [`Group::max`], under the name `what`, of at most 160 bytes.
    #[doc(hidden)]
    pub fn max_for(&self, what: &str, value: u64) -> Result<u64> {
        self.turn(&Request::Max(what.into()))?.max(what, value)
    }

    /// For the Python package: waits for this rank's work in the stream of `options`.
    #[doc(hidden)]
    pub fn drain(&self, options: &Options) -> Result<()> {
        self.queue_for(options).drain()
    }

    /// Every rank's bytes, by rank. Collective, and meant for set-up and reports.
    pub fn all_gather(&self, bytes: &[u8]) -> Result<Vec<Vec<u8>>> {
        self.turn(&Request::Other)?.call("all-gather", |call, _| {
            call.agree(Ok(Vote::default()))?;
            call.all_gather(&bytes.to_vec())
        })
    }

    /// The group of the ranks that give the same `colour`, ordered by `key` and then by rank. Collective.
    pub fn split(&self, colour: u64, key: i64) -> Result<Self> {
        self.derive("split the group", colour, key, Arc::default())
    }

    /// The same ranks with an order of calls of their own, for another thread. Collective.
    /// See [`Table::on`](crate::Table::on).
    pub fn duplicate(&self) -> Result<Self> {
        self.derive("duplicate the group", 0, 0, self.0.family.clone())
    }

    fn derive(&self, what: &str, colour: u64, key: i64, family: Arc<()>) -> Result<Self> {
        self.turn(&Request::Other)?.call(what, |call, _| {
            call.agree(Ok(Vote::default()))?;
            Self::over(call.split(colour, key)?, self.0.settings.clone(), family)
        })
    }

    /// Takes the place of a collective call that this rank cannot make: the other ranks' call fails with
    /// `error`, and the group stays usable. Returns the error for this rank to raise.
    pub fn refuse(&self, error: Error) -> Error {
        self.silent_turn()
            .map_or(error.clone(), |mut turn| turn.refuse(error))
    }

    /// Leaves the group, as dropping its last handle and table does. It waits for no other rank's call,
    /// but completes a prefetch that is under way, since the other ranks need their rows.
    pub fn leave(&self) {
        let _after_any_prefetch = self.silent_turn();
        self.0.comm.leave();
    }

    /// The queue of calls that name no stream.
    pub(crate) fn queue(&self) -> Queue {
        self.0.queue
    }

    pub(crate) fn queue_for(&self, options: &Options) -> Queue {
        let adapt = |gpu: &GpuQueue| GpuQueue {
            // SAFETY: whoever set the stream has vouched for it.
            stream: unsafe { Stream::from_raw(gpu.stream.gpu(), options.stream) },
            max_blocks: options.multiprocessors.unwrap_or(gpu.max_blocks),
            ..*gpu
        };
        Queue::new(
            self.0.queue.gpu().map(adapt),
            self.0.queue.deadline().limit(),
        )
    }

    /// `queue`, in the stream that carries transfers.
    pub(crate) fn link(&self, queue: &Queue) -> Queue {
        queue.in_stream(self.0.streams.as_ref().map(|streams| streams[0].get()))
    }

    /// `queue`, in the stream that carries prefetches.
    pub(crate) fn prefetch_queue(&self, queue: &Queue) -> Queue {
        queue.in_stream(self.0.streams.as_ref().map(|streams| streams[1].get()))
    }

    /// Runs long `work`, which yields the bytes of each step, `total` in all. The ranks agree every few
    /// seconds, so that the quick do not time out on the slow, and an error stops them all.
    pub(crate) fn in_step(
        &self,
        call: &Call,
        what: &str,
        total: u64,
        work: impl Iterator<Item = Result<u64>>,
    ) -> Result<()> {
        let (mut work, mut done, stretch) =
            (work.fuse(), 0, AGREE_EVERY.min(call.deadline().limit() / 4));
        let mut advance = || {
            let start = Instant::now();
            for bytes in work.by_ref() {
                done += bytes?;
                self.0
                    .settings
                    .progress
                    .iter()
                    .for_each(|report| report(what, done, total));
                call.deadline().check_interrupt()?;
                if start.elapsed() > stretch {
                    return Ok(1);
                }
            }
            Ok(0)
        };
        while call
            .agree(advance().map(|load| Vote {
                load,
                ..Vote::default()
            }))?
            .load
            > 0
        {}
        Ok(())
    }
}

impl std::fmt::Debug for Group {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Group")
            .field("rank", &self.rank())
            .field("size", &self.size())
            .field("gpu", &self.gpu())
            .finish()
    }
}
