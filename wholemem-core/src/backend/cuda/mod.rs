//! The CUDA back end: launching kernels and copies in a stream.

mod compile;
mod control;
mod copies;

pub(crate) use compile::{Module, nvrtc_version};
pub(crate) use control::HostWords;

use super::{BulkCopy, Staging};
use crate::Result;
use compile::Kernels;
use control::ControlBlock;
use copies::StagingPool;
use parking_lot::Mutex;
use std::sync::OnceLock;
use wholemem_comm::cuda::{Gpu, Stream};
use wholemem_comm::{cu, ensure};

/// Threads per block, as in `common.cuh`.
pub(crate) const THREADS: usize = 256;

/// What all groups on one GPU share. It lives as long as the process.
pub(crate) struct Resources {
    gpu: &'static Gpu,
    kernels: Kernels,
    control: ControlBlock,
    staging: OnceLock<Result<StagingPool>>,
}

impl Resources {
    pub fn of(gpu: &'static Gpu) -> Result<&'static Self> {
        static ALL: Mutex<Vec<&'static Resources>> = Mutex::new(Vec::new());
        let mut all = ALL.lock();
        if let Some(resources) = all
            .iter()
            .find(|resources| resources.gpu.ordinal == gpu.ordinal)
        {
            return Ok(resources);
        }
        let (kernels, control) = (Kernels::new(gpu)?, ControlBlock::new(gpu)?);
        let resources = Box::leak(Box::new(Self {
            gpu,
            kernels,
            control,
            staging: OnceLock::new(),
        }));
        all.push(resources);
        Ok(resources)
    }
}

#[derive(Clone, Copy)]
pub(crate) struct GpuQueue {
    pub stream: Stream,
    pub resources: &'static Resources,
    /// The most blocks that a row copy may occupy.
    pub max_blocks: usize,
    pub staging: Staging,
    pub bulk_copy: BulkCopy,
}

#[derive(Clone, Copy)]
pub(crate) struct Grid {
    pub blocks: usize,
    pub shared_bytes: usize,
}

impl Grid {
    pub fn threads(count: usize) -> Self {
        Self {
            blocks: count.div_ceil(THREADS),
            shared_bytes: 0,
        }
    }
}

impl GpuQueue {
    /// Compiles and loads `module` now. Loading may wait for running kernels, so it should not
    /// happen behind one that waits for a peer.
    pub fn preload(&self, module: Module) -> Result<()> {
        // The driver loads a kernel only when it is looked up.
        module
            .kernels()
            .try_for_each(|name| self.resources.kernels.function(module, name).map(drop))
    }

    /// Launches the kernel `name`, whose one parameter has the layout of `argument`.
    pub fn launch<T>(
        &self,
        module: Module,
        name: &'static str,
        grid: Grid,
        argument: &T,
    ) -> Result<()> {
        if grid.blocks == 0 {
            return Ok(());
        }
        ensure!(
            grid.blocks <= i32::MAX as usize,
            InvalidInput,
            "the batch is too large for one launch"
        );
        let (function, _context) = (
            self.resources.kernels.function(module, name)?,
            self.stream.gpu().enter()?,
        );
        let mut parameters = [std::ptr::from_ref(argument).cast_mut().cast()];
        let (blocks, shared, stream) = (
            grid.blocks as u32,
            grid.shared_bytes as u32,
            self.stream.raw(),
        );
        let (threads, parameters, extra) = (
            THREADS as u32,
            parameters.as_mut_ptr(),
            std::ptr::null_mut(),
        );
        // SAFETY: the driver copies the argument. The spans in it are freed only behind the stream.
        unsafe {
            cu!(cuLaunchKernel(
                function, blocks, 1, 1, threads, 1, 1, shared, stream, parameters, extra
            ))
        }
    }
}
