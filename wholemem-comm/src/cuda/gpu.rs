//! A GPU and its primary context, which is the one that torch and the CUDA runtime use.

use super::sys::{self, CUdevice_attribute as Attribute};
use crate::{FORK_ADVICE, Process, Result, cu, ensure};
use parking_lot::Mutex;
use std::ffi::CStr;
use std::ptr::null_mut;

/// The oldest driver with every call that we make unconditionally.
const MIN_DRIVER: i32 = 12_020;

/// The driver's CUDA version, as 1000 × major + 10 × minor.
pub fn driver_version() -> Result<i32> {
    // SAFETY: only tries to load the library. cudarc would panic without this check.
    ensure!(
        unsafe { sys::is_culib_present() },
        Device,
        "the NVIDIA driver (libcuda) was not found"
    );
    let mut version = 0;
    // SAFETY: writes one integer.
    unsafe { cu!(cuDriverGetVersion(&mut version)) }?;
    Ok(version)
}

/// The number of usable GPUs, or why there is none.
pub fn gpu_count() -> Result<usize> {
    let version = driver_version()?;
    ensure!(
        version >= MIN_DRIVER,
        Device,
        "the driver supports CUDA {}.{}; 12.2 is needed",
        version / 1000,
        version % 1000 / 10
    );
    let mut count = 0;
    // SAFETY: the library is present, and the call writes one integer.
    unsafe { cu!(cuInit(0)).and_then(|()| cu!(cuDeviceGetCount(&mut count))) }?;
    ensure!(count > 0, Device, "no GPU is visible to this process");
    Ok(count as usize)
}

/// A GPU in use. It lives as long as the process.
#[derive(Debug)]
pub struct Gpu {
    /// Its index among the GPUs that this process sees.
    pub ordinal: usize,
    /// Its identity across processes.
    pub uuid: u128,
    /// The driver's handle.
    pub device: sys::CUdevice,
    pub(super) context: sys::CUcontext,
    process: Process,
}

// SAFETY: a context may be made current on any thread.
unsafe impl Send for Gpu {}
// SAFETY: as above.
unsafe impl Sync for Gpu {}

/// Keeps a GPU's context current, and then restores the caller's.
pub struct Entered {
    pushed: bool,
    _this_thread: std::marker::PhantomData<*const ()>,
}

impl Drop for Entered {
    fn drop(&mut self) {
        if self.pushed {
            // SAFETY: pops what `Gpu::enter` pushed on this thread.
            _ = unsafe { cu!(cuCtxPopCurrent_v2(&mut null_mut())) };
        }
    }
}

fn identify(ordinal: usize) -> Result<(sys::CUdevice, u128)> {
    let (mut device, mut uuid) = (0, sys::CUuuid { bytes: [0; 16] });
    // SAFETY: both calls write to the locals.
    unsafe {
        cu!(cuDeviceGet(&mut device, ordinal as i32))
            .and_then(|()| cu!(cuDeviceGetUuid_v2(&mut uuid, device)))
    }?;
    Ok((
        device,
        u128::from_be_bytes(uuid.bytes.map(|byte| byte as u8)),
    ))
}

impl Gpu {
    /// The GPU with this ordinal. Its context is created on first use.
    pub fn get(ordinal: usize) -> Result<&'static Self> {
        static OPEN: Mutex<Vec<&'static Gpu>> = Mutex::new(Vec::new());
        let mut open = OPEN.lock();
        if let Some(gpu) = open.iter().find(|gpu| gpu.ordinal == ordinal) {
            return Ok(gpu);
        }
        gpu_count()?;
        let (device, uuid) = identify(ordinal)?;
        let mut context = null_mut();
        // SAFETY: writes the handle of a context that we never release.
        unsafe { cu!(cuDevicePrimaryCtxRetain(&mut context, device)) }?;
        let gpu = Box::leak(Box::new(Self {
            ordinal,
            uuid,
            device,
            context,
            process: Process::current(),
        }));
        open.push(gpu);
        Ok(gpu)
    }

    /// Makes this GPU's context current for as long as the guard lives.
    pub fn enter(&self) -> Result<Entered> {
        ensure!(
            !self.process.forked(),
            Unsupported,
            "a forked process cannot use CUDA: {FORK_ADVICE}"
        );
        let mut current = null_mut();
        // SAFETY: writes one handle.
        unsafe { cu!(cuCtxGetCurrent(&mut current)) }?;
        let pushed = current != self.context;
        if pushed {
            // SAFETY: the context is retained for good.
            unsafe { cu!(cuCtxPushCurrent_v2(self.context)) }?;
        }
        Ok(Entered {
            pushed,
            _this_thread: std::marker::PhantomData,
        })
    }

    /// One of the GPU's properties.
    pub fn attribute(&self, attribute: Attribute) -> Result<i32> {
        let mut value = 0;
        // SAFETY: writes one integer.
        unsafe { cu!(cuDeviceGetAttribute(&mut value, attribute, self.device)) }?;
        Ok(value)
    }

    /// The product name of the GPU with this ordinal. It needs no context.
    pub fn name(ordinal: usize) -> Result<String> {
        let (mut name, (device, _)) = ([0u8; 128], identify(ordinal)?);
        // SAFETY: writes at most the length that it is given.
        unsafe { cu!(cuDeviceGetName(name.as_mut_ptr().cast(), 127, device)) }?;
        Ok(CStr::from_bytes_until_nul(&name)
            .unwrap_or_default()
            .to_string_lossy()
            .into())
    }

    /// Free and total memory, in bytes.
    pub fn memory(&self) -> Result<(usize, usize)> {
        let (_context, mut free, mut total) = (self.enter()?, 0, 0);
        // SAFETY: writes the two locals.
        unsafe { cu!(cuMemGetInfo_v2(&mut free, &mut total)) }?;
        Ok((free, total))
    }

    /// The NUMA node that the GPU hangs on, where the system has several.
    pub fn numa_node(&self) -> Option<usize> {
        let mut bus = [0u8; 32];
        // SAFETY: writes at most the length that it is given.
        unsafe {
            cu!(cuDeviceGetPCIBusId(
                bus.as_mut_ptr().cast(),
                31,
                self.device
            ))
        }
        .ok()?;
        let bus = CStr::from_bytes_until_nul(&bus)
            .ok()?
            .to_str()
            .ok()?
            .to_lowercase();
        std::fs::read_to_string(format!("/sys/bus/pci/devices/{bus}/numa_node"))
            .ok()?
            .trim()
            .parse()
            .ok()
    }

    /// The UUIDs of the visible GPUs whose memory this one can access.
    pub(crate) fn peers(&self) -> Result<Vec<u128>> {
        let mut peers = Vec::new();
        for ordinal in (0..gpu_count()?).filter(|&ordinal| ordinal != self.ordinal) {
            let ((device, uuid), mut can) = (identify(ordinal)?, 0);
            // SAFETY: writes one integer.
            unsafe { cu!(cuDeviceCanAccessPeer(&mut can, self.device, device)) }?;
            peers.extend((can != 0).then_some(uuid));
        }
        Ok(peers)
    }
}
