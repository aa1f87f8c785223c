//! Forming a group: alone, as threads, or under mpirun.

use super::Group;
use crate::backend::cuda::nvrtc_version;
use crate::{BulkCopy, Device, ErrorKind, Result, Staging};
use std::sync::Arc;
use std::time::Duration;
use wholemem_comm::transport::InProcess;
use wholemem_comm::{Communicator, Context, MAX_RANKS, Transport, ensure};

const BUFFER_RANGE: std::ops::RangeInclusive<usize> = 4 << 10..=1 << 30;

type Progress = dyn Fn(&str, u64, u64) + Send + Sync;

/// What a group passes on to those that are split from it.
#[derive(Clone)]
pub(crate) struct Settings {
    pub buffer_bytes: usize,
    pub staging: Staging,
    pub bulk_copy: BulkCopy,
    pub progress: Option<Arc<Progress>>,
}

/// The settings of a group that is about to form.
#[derive(Clone)]
#[must_use]
pub struct GroupBuilder {
    device: Device,
    timeout: Duration,
    node: Option<Arc<dyn Fn(usize) -> usize + Send + Sync>>,
    settings: Settings,
}

impl Default for GroupBuilder {
    fn default() -> Self {
        let (staging, bulk_copy) = Default::default();
        let settings = Settings {
            buffer_bytes: 128 << 20,
            staging,
            bulk_copy,
            progress: None,
        };
        Self {
            device: Device::Auto,
            timeout: Duration::from_secs(600),
            node: None,
            settings,
        }
    }
}

impl GroupBuilder {
    /// What the ranks compute on. The default is a GPU if there is one and NVRTC is installed.
    pub fn device(self, device: Device) -> Self {
        Self { device, ..self }
    }

    /// The limit of every wait. The default is 600 s.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self {
            timeout: timeout.min(Duration::from_secs(1 << 30)),
            ..self
        }
    }

    /// Emulates several nodes on one machine: `node` gives each rank's. It overrides `WHOLEMEM_NODE_ID`.
    pub fn emulate_nodes(self, node: impl Fn(usize) -> usize + Send + Sync + 'static) -> Self {
        Self {
            node: Some(Arc::new(node)),
            ..self
        }
    }

    /// The rows that a rank can relay in one round, in bytes: 4 KiB to 1 GiB, and 128 MiB by default.
    /// With several ranks, each holds about three times this.
    pub fn buffer_bytes(mut self, bytes: usize) -> Self {
        self.settings.buffer_bytes = bytes;
        self
    }

    /// How host arrays travel to and from the GPU.
    pub fn staging(mut self, staging: Staging) -> Self {
        self.settings.staging = staging;
        self
    }

    /// What copies row ranges on the GPU.
    pub fn bulk_copy(mut self, method: BulkCopy) -> Self {
        self.settings.bulk_copy = method;
        self
    }

    /// Has loads and saves call `report` with what they do, and this rank's bytes so far and in all.
    pub fn progress(mut self, report: impl Fn(&str, u64, u64) + Send + Sync + 'static) -> Self {
        self.settings.progress = Some(Arc::new(report));
        self
    }

    /// A group of this rank alone.
    pub fn solo(self) -> Result<Group> {
        self.over(Arc::new(InProcess::mesh(1).remove(0)))
    }

    /// The `size` ranks of a group inside this process, each to be given to a thread.
    pub fn threads(self, size: usize) -> Result<Vec<Group>> {
        ensure!(
            (1..=MAX_RANKS).contains(&size),
            InvalidInput,
            "a group has 1 to {MAX_RANKS} ranks, not {size}"
        );
        std::thread::scope(|scope| {
            let start = |end: InProcess| {
                let builder = self.clone();
                let thread = std::thread::Builder::new()
                    .spawn_scoped(scope, move || builder.over(Arc::new(end)));
                thread.context(ErrorKind::Io, "starting a thread")
            };
            let threads: Vec<_> = InProcess::mesh(size)
                .into_iter()
                .map(start)
                .collect::<Result<_>>()?;
            threads
                .into_iter()
                .map(|thread| {
                    thread
                        .join()
                        .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
                })
                .collect()
        })
    }

    /// The group of all ranks that mpirun started. MPI is initialized, and finalized at exit, unless the
    /// program has initialized it, with `MPI_THREAD_SERIALIZED` or above.
    #[cfg(feature = "mpi")]
    pub fn mpi(self) -> Result<Group> {
        let world =
            wholemem_comm::transport::Mpi::world(&wholemem_comm::Deadline::after(self.timeout))?;
        self.over(Arc::new(world))
    }

    /// For the Python package, which brings transports of its own.
    #[doc(hidden)]
    pub fn over(self, transport: Arc<dyn Transport>) -> Result<Group> {
        let bytes = self.settings.buffer_bytes;
        ensure!(
            BUFFER_RANGE.contains(&bytes),
            InvalidInput,
            "buffers take 4 KiB to 1 GiB, not {bytes} bytes"
        );
        ensure!(
            !self.timeout.is_zero(),
            InvalidInput,
            "the timeout must be above zero"
        );
        let no_compiler = || wholemem_comm::cuda::gpu_count().is_ok() && nvrtc_version().is_err();
        let device = if self.device == Device::Auto && no_compiler() {
            Device::Cpu
        } else {
            self.device
        };
        let node = self.node.map(|node| node(transport.rank()).to_string());
        let node = node.or_else(|| std::env::var("WHOLEMEM_NODE_ID").ok());
        let comm = Communicator::new(
            transport,
            wholemem_comm::Options {
                device,
                timeout: self.timeout,
                node,
            },
        )?;
        Group::over(comm, self.settings, Arc::default())
    }
}
