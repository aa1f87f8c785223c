//! Compiles the kernels with NVRTC, each variant once per GPU and on first use.

use crate::backend::ops::Formula;
use crate::{DType, ErrorKind, Result};
use cudarc::nvrtc::{result as nvrtc, sys as nvrtc_sys};
use parking_lot::{Mutex, RwLock};
use std::collections::HashMap;
use std::ffi::CString;
use wholemem_comm::cuda::{Gpu, sys};
use wholemem_comm::{Context, cu, ensure, error};

/// A set of kernels that is compiled as one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Module {
    Routing,
    CopyRows {
        from: DType,
        to: DType,
        cast: bool,
        lanes: usize,
        unroll: usize,
    },
    Reduce {
        from: DType,
        sum: DType,
        to: DType,
        lanes: usize,
        formula: Formula,
    },
}

macro_rules! sources {
    ($($file:literal),+) => { concat!($("#line 1 \"", $file, "\"\n", include_str!(concat!("../kernels/", $file))),+) };
}

/// NVRTC's major and minor version, or why it cannot be used.
pub(crate) fn nvrtc_version() -> Result<(i32, i32)> {
    // SAFETY: only tries to load the library. cudarc would panic without this check.
    let present = unsafe { nvrtc_sys::is_culib_present() };
    ensure!(
        present,
        Device,
        "NVRTC (libnvrtc.so) was not found: install the CUDA toolkit, or nvidia-cuda-nvrtc from PyPI"
    );
    let (mut major, mut minor) = (0, 0);
    // SAFETY: writes the two locals.
    unsafe { nvrtc_sys::nvrtcVersion(&mut major, &mut minor) }
        .result()
        .context(ErrorKind::Device, "NVRTC")?;
    Ok((major, minor))
}

impl Module {
    fn body(self) -> &'static str {
        match self {
            Self::Routing => sources!(
                "copy_batch.cu",
                "dedup.cu",
                "cache.cu",
                "route.cu",
                "sort.cu"
            ),
            Self::CopyRows { .. } => sources!("scalar.cuh", "copy_rows.cu"),
            Self::Reduce { .. } => sources!("scalar.cuh", "reduce.cu"),
        }
    }

    pub(super) fn kernels(self) -> impl Iterator<Item = &'static str> {
        self.body()
            .lines()
            .filter_map(|line| line.strip_prefix("KERNEL ")?.split('(').next())
    }

    fn source(self) -> String {
        let defines = match self {
            Self::Routing => String::new(),
            Self::CopyRows {
                from,
                to,
                cast,
                lanes,
                unroll,
            } => {
                format!(
                    "FROM {from:?},TO {to:?},CAST {},LANES {lanes},UNROLL {unroll}",
                    cast as u8
                )
            }
            Self::Reduce {
                from,
                sum,
                to,
                lanes,
                formula,
            } => {
                format!(
                    "FROM {from:?},SUM {sum:?},TO {to:?},LANES {lanes},RULE {}",
                    formula as u64
                )
            }
        };
        let defines: String = defines
            .split_terminator(',')
            .map(|define| format!("#define {define}\n"))
            .collect();
        [
            &defines,
            crate::CUDA_HEADER,
            sources!("common.cuh"),
            self.body(),
        ]
        .concat()
    }

    /// Machine code for a GPU of this compute capability. Unlike PTX, it loads on an older driver.
    fn compile(self, capability: i32) -> Result<Vec<u8>> {
        nvrtc_version()?;
        let failed = |cause| error!(Device, "compiling {self:?}: {cause}");
        let source = CString::new(self.source()).context(ErrorKind::Device, "a kernel's source")?;
        let program = nvrtc::create_program(&source, None).map_err(failed)?;
        // Contracted multiply-adds would round differently from the CPU.
        let options = [
            &format!("--gpu-architecture=sm_{capability}"),
            "--std=c++17",
            "--fmad=false",
        ];
        // SAFETY: the program is live until it is destroyed, and the image is as long as NVRTC said.
        unsafe {
            let image = nvrtc::compile_program(program, &options).map_err(|cause| {
                let log = nvrtc::get_program_log(program).unwrap_or_default();
                error!(
                    Device,
                    "{}\n{}",
                    failed(cause),
                    String::from_utf8_lossy(bytemuck::cast_slice(&log))
                )
            });
            let image = image.and_then(|()| {
                let mut len = 0;
                nvrtc_sys::nvrtcGetCUBINSize(program, &mut len)
                    .result()
                    .map_err(failed)?;
                let mut image = vec![0u8; len];
                nvrtc_sys::nvrtcGetCUBIN(program, image.as_mut_ptr().cast())
                    .result()
                    .map_err(failed)?;
                Ok(image)
            });
            _ = nvrtc::destroy_program(program);
            image
        }
    }
}

/// One GPU's loaded modules and functions, as the driver's handles.
pub(super) struct Kernels {
    gpu: &'static Gpu,
    capability: i32,
    modules: Mutex<HashMap<Module, usize>>,
    functions: RwLock<HashMap<(Module, &'static str), usize>>,
}

impl Kernels {
    pub fn new(gpu: &'static Gpu) -> Result<Self> {
        use sys::CUdevice_attribute::*;
        nvrtc_version()?;
        let capability = 10 * gpu.attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?
            + gpu.attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        ensure!(
            capability >= 70,
            Unsupported,
            "the GPU has compute capability {capability}; 70 is needed"
        );
        Ok(Self {
            gpu,
            capability,
            modules: Mutex::default(),
            functions: RwLock::default(),
        })
    }

    fn load(&self, module: Module) -> Result<sys::CUmodule> {
        let mut modules = self.modules.lock();
        if let Some(&handle) = modules.get(&module) {
            return Ok(handle as sys::CUmodule);
        }
        let _span = tracing::debug_span!("compile", ?module).entered();
        let (image, _context, mut handle) = (
            module.compile(self.capability)?,
            self.gpu.enter()?,
            std::ptr::null_mut(),
        );
        // SAFETY: the image is NVRTC's, and the call writes one handle.
        unsafe { cu!(cuModuleLoadData(&mut handle, image.as_ptr().cast())) }?;
        modules.insert(module, handle as usize);
        Ok(handle)
    }

    pub fn function(&self, module: Module, name: &'static str) -> Result<sys::CUfunction> {
        if let Some(&function) = self.functions.read().get(&(module, name)) {
            return Ok(function as sys::CUfunction);
        }
        let (handle, _context, mut function) =
            (self.load(module)?, self.gpu.enter()?, std::ptr::null_mut());
        let symbol = CString::new(name).context(ErrorKind::Device, "a kernel's name")?;
        // SAFETY: the module is never unloaded, and the call writes one handle.
        unsafe { cu!(cuModuleGetFunction(&mut function, handle, symbol.as_ptr())) }?;
        self.functions
            .write()
            .insert((module, name), function as usize);
        Ok(function)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use rayon::prelude::*;

    #[test]
    #[ignore = "needs NVRTC; scripts/test.sh installs it and runs this"]
    fn every_kernel_compiles() {
        use DType::*;
        let mut modules = vec![Module::Routing];
        modules.extend([1, 2, 4, 8, 16].map(|lanes| Module::copy_rows(U8, U8, lanes, 1024)));
        for dtype in DType::ALL {
            let (lanes, sum) = (16 / dtype.size().max(4), dtype.sum_type());
            modules.extend([
                Module::copy_rows(dtype, F32, lanes, 16),
                Module::copy_rows(F32, dtype, 1, 1),
            ]);
            modules.push(Module::Reduce {
                from: dtype,
                sum,
                to: sum,
                lanes: 1,
                formula: Formula::Store,
            });
            modules.push(Module::Reduce {
                from: sum,
                sum,
                to: dtype,
                lanes,
                formula: Formula::Add,
            });
        }
        for formula in [
            Formula::Sgd,
            Formula::Adam,
            Formula::Adagrad,
            Formula::RmsProp,
        ] {
            modules.extend([F32, F16, BF16].map(|to| Module::Reduce {
                from: F32,
                sum: F32,
                to,
                lanes: 4,
                formula,
            }));
        }
        modules.par_iter().for_each(|module| {
            let image = module.compile(90).unwrap_or_else(|error| panic!("{error}"));
            assert!(image.starts_with(b"\x7fELF"));
        });
    }
}
