//! Groups.

use crate::call::{detached, exception};
use crate::transport::PythonTransport;
use indicatif::{ProgressBar, ProgressStyle};
use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::types::PyBytes;
use std::sync::Arc;
use std::time::Duration;
use wholemem_comm::{Transport, error};
use wholemem_core::{Device, Error, ErrorKind, Staging};

/// Work below this ends before anyone could read a bar.
const BAR_FROM: u64 = 64 << 20;

#[pyclass(frozen)]
pub struct Group(pub wholemem_core::Group);

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
struct Settings {
    /// None for whichever there is.
    cuda: Option<bool>,
    gpu: Option<usize>,
    timeout: Duration,
    buffer_bytes: usize,
    pinned: bool,
    progress: bool,
}

/// Draws on a terminal only.
fn progress_bar() -> impl Fn(&str, u64, u64) + Send + Sync {
    let current = Mutex::new(None::<ProgressBar>);
    move |what, done, total| {
        let mut current = current.lock();
        if done >= total || total < BAR_FROM {
            return current
                .take()
                .iter()
                .for_each(ProgressBar::finish_and_clear);
        }
        let style = || {
            ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes} {eta}")
                .unwrap_or(ProgressStyle::default_bar())
        };
        let bar = current.get_or_insert_with(|| ProgressBar::new(total).with_style(style()));
        bar.set_message(what.to_owned());
        bar.set_length(total);
        bar.set_position(done);
    }
}

/// Shares the cores among the ranks of a node, unless the user has chosen.
fn size_thread_pool(group: &wholemem_core::Group) {
    if std::env::var_os("RAYON_NUM_THREADS").is_none() {
        let neighbours = group
            .nodes()
            .iter()
            .find(|node| node.contains(&group.rank()))
            .map_or(1, Vec::len);
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        _ = rayon::ThreadPoolBuilder::new()
            .num_threads((cores / neighbours).max(1))
            .build_global();
    }
}

#[pymethods]
impl Group {
    #[new]
    fn new(py: Python, transport: Option<Bound<PyAny>>, settings: Settings) -> PyResult<Self> {
        let device = match (settings.cuda, settings.gpu) {
            (Some(false), _) => Device::Cpu,
            (_, Some(gpu)) => Device::CudaIndex(gpu),
            (Some(true), None) => Device::Cuda,
            (None, None) => Device::Auto,
        };
        let transport = transport.map(PythonTransport::new).transpose()?;
        let mut builder = wholemem_core::Group::builder()
            .device(device)
            .timeout(settings.timeout)
            .buffer_bytes(settings.buffer_bytes);
        builder = builder.staging(if settings.pinned {
            Staging::Pinned
        } else {
            Staging::Pageable
        });
        if settings.progress
            && transport
                .as_ref()
                .is_none_or(|transport| transport.rank() == 0)
        {
            builder = builder.progress(progress_bar());
        }
        let form = || match transport {
            Some(transport) => builder.over(Arc::new(transport)),
            None => builder.solo(),
        };
        detached(py, form).inspect(size_thread_pool).map(Self)
    }

    /// The rank, the size, the GPU and the ranks of each node.
    fn describe(&self) -> (usize, usize, Option<usize>, Vec<Vec<usize>>) {
        (
            self.0.rank(),
            self.0.size(),
            self.0.gpu(),
            self.0.nodes().into(),
        )
    }

    fn barrier(&self, py: Python, stream: usize) -> PyResult<()> {
        detached(py, || {
            self.0.barrier_with(&crate::array::options(stream, false))
        })
    }

    fn drain(&self, py: Python, stream: usize) -> PyResult<()> {
        detached(py, || self.0.drain(&crate::array::options(stream, false)))
    }

    fn island_count(&self) -> usize {
        self.0.islands().len()
    }

    /// `what` names the call for the ranks to compare.
    fn max(&self, py: Python, what: &str, value: u64) -> PyResult<u64> {
        detached(py, || self.0.max_for(what, value))
    }

    fn all_gather<'py>(&self, py: Python<'py>, bytes: &[u8]) -> PyResult<Vec<Bound<'py, PyBytes>>> {
        Ok(detached(py, || self.0.all_gather(bytes))?
            .iter()
            .map(|bytes| PyBytes::new(py, bytes))
            .collect())
    }

    fn split(&self, py: Python, colour: u64, key: i64) -> PyResult<Self> {
        detached(py, || self.0.split(colour, key)).map(Self)
    }

    fn duplicate(&self, py: Python) -> PyResult<Self> {
        detached(py, || self.0.duplicate()).map(Self)
    }

    fn join(&self, py: Python) -> PyResult<Join> {
        detached(py, || self.0.join()).map(|join| Join(Mutex::new(Some(join))))
    }

    fn supports(&self, layout: &str, location: &str) -> PyResult<bool> {
        Ok(crate::call::parse::<wholemem_core::Layout>(layout)?
            .check(&self.0, crate::call::parse(location)?)
            .is_ok())
    }

    fn refuse(&self, py: Python, kind: &str, message: String) -> PyResult<()> {
        let kind: ErrorKind = serde_json::from_value(kind.into())
            .map_err(|cause| exception(error!(InvalidInput, "{cause}")))?;
        detached(py, || {
            self.0.refuse(Error::new(kind, message));
            Ok(())
        })
    }

    fn leave(&self, py: Python) -> PyResult<()> {
        detached(py, || {
            self.0.leave();
            Ok(())
        })
    }
}

#[pyclass(frozen)]
pub struct Join(Mutex<Option<wholemem_core::Join>>);

#[pymethods]
impl Join {
    fn pause(&self, py: Python, point: u32) -> PyResult<()> {
        detached(py, || {
            self.0.lock().iter().try_for_each(|join| join.pause(point))
        })
    }

    fn serve(&self, py: Python) -> PyResult<Option<u32>> {
        detached(py, || {
            self.0
                .lock()
                .as_ref()
                .map_or(Ok(None), wholemem_core::Join::serve)
        })
    }

    fn end(&self, py: Python, serve: bool) -> PyResult<()> {
        detached(py, || {
            self.0
                .lock()
                .take()
                .filter(|_| serve)
                .map_or(Ok(()), wholemem_core::Join::finish)
        })
    }
}

#[pyfunction]
pub fn gpu_count() -> usize {
    wholemem_comm::cuda::gpu_count().unwrap_or(0)
}

/// How many device and pinned allocations the process has made.
#[pyfunction]
pub fn allocations() -> (u64, u64) {
    let counts = wholemem_core::allocations();
    (counts.device, counts.pinned)
}
