//! What this machine offers.

use super::nvrtc_version;
use crate::Result;
use wholemem_comm::cuda::{self, Gpu};

/// The GPUs and libraries that were found, or why each was not.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct System {
    /// The name of each GPU that this process sees.
    pub gpus: Result<Vec<String>>,
    /// The CUDA version that the driver supports.
    pub driver: Result<String>,
    /// The version of NVRTC, which compiles the kernels.
    pub nvrtc: Result<String>,
    /// The version of NCCL, which moves device rows between nodes.
    pub nccl: Result<String>,
}

/// Looks for GPUs and libraries.
pub fn system() -> System {
    System {
        gpus: gpu_names(),
        driver: cuda::driver_version().map(|v| format!("{}.{}", v / 1000, v % 1000 / 10)),
        nvrtc: nvrtc_version().map(|(major, minor)| format!("{major}.{minor}")),
        nccl: cuda::nccl::version()
            .map(|v| format!("{}.{}.{}", v / 10_000, v / 100 % 100, v % 100)),
    }
}

fn gpu_names() -> Result<Vec<String>> {
    (0..cuda::gpu_count()?).map(Gpu::name).collect()
}
