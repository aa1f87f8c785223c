//! Compiles the kernels with NVRTC, each variant once per GPU and on first use.

use super::Module;
use crate::{ErrorKind, Result};
use cudarc::nvrtc::{result as nvrtc, sys as nvrtc_sys};
use parking_lot::{Mutex, RwLock};
use std::collections::HashMap;
use std::ffi::CString;
use wholemem_comm::cuda::{Gpu, RelaxedCapture, sys};
use wholemem_comm::{Context, cu, ensure, error};

/// NVRTC's major and minor version, or why it cannot be used.
pub(crate) fn nvrtc_version() -> Result<(i32, i32)> {
    // SAFETY: only tries to load the library. cudarc would panic without this check.
    let present = unsafe { nvrtc_sys::is_culib_present() };
    ensure!(
        present,
        Device,
        "NVRTC (libnvrtc.so) was not found: install the CUDA toolkit, \
         or nvidia-cuda-nvrtc from PyPI"
    );
    let mut major = 0;
    let mut minor = 0;
    // SAFETY: writes the two locals.
    unsafe { nvrtc_sys::nvrtcVersion(&mut major, &mut minor) }
        .result()
        .context(ErrorKind::Device, "NVRTC")?;
    Ok((major, minor))
}

/// Source that NVRTC holds.
struct Program(nvrtc_sys::nvrtcProgram);

impl Program {
    fn machine_code(&self) -> std::result::Result<Vec<u8>, nvrtc::NvrtcError> {
        let mut len = 0;
        // SAFETY: the program is live, and the call writes one integer.
        unsafe { nvrtc_sys::nvrtcGetCUBINSize(self.0, &mut len) }.result()?;
        let mut image = vec![0u8; len];
        // SAFETY: the image is as long as NVRTC said.
        unsafe { nvrtc_sys::nvrtcGetCUBIN(self.0, image.as_mut_ptr().cast()) }.result()?;
        Ok(image)
    }

    /// The compiler's messages.
    fn log(&self) -> String {
        // SAFETY: the program is live.
        let log = unsafe { nvrtc::get_program_log(self.0) }.unwrap_or_default();
        let log = String::from_utf8_lossy(bytemuck::cast_slice(&log));
        log.trim_end_matches('\0').into()
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        // SAFETY: the program is ours, and nothing uses it afterwards.
        _ = unsafe { nvrtc::destroy_program(self.0) };
    }
}

/// Compiles the `source` of `module` to machine code for a GPU of this compute capability. Unlike
/// PTX, that loads on an older driver.
fn compile(module: Module, source: &str, capability: i32) -> Result<Vec<u8>> {
    nvrtc_version()?;
    let failed = |cause| error!(Device, "compiling {module:?}: {cause}");
    let source = CString::new(source).context(ErrorKind::Device, "a kernel's source")?;
    let program = Program(nvrtc::create_program(&source, None).map_err(failed)?);
    let options = [
        &format!("--gpu-architecture=sm_{capability}"),
        "--std=c++17",
        // Generic lambdas would count as host code.
        "--device-as-default-execution-space",
        // Contracted multiply-adds would round differently from the CPU.
        "--fmad=false",
    ];
    // SAFETY: the program is live.
    if let Err(cause) = unsafe { nvrtc::compile_program(program.0, &options) } {
        return Err(error!(Device, "{}\n{}", failed(cause), program.log()));
    }
    program.machine_code().map_err(failed)
}

/// One GPU's loaded modules and functions, as the driver's handles.
pub(super) struct Kernels {
    gpu: &'static Gpu,
    pub capability: i32,
    modules: Mutex<HashMap<Module, usize>>,
    functions: RwLock<HashMap<(Module, &'static str), usize>>,
}

impl Kernels {
    pub fn new(gpu: &'static Gpu) -> Result<Self> {
        use sys::CUdevice_attribute::*;
        nvrtc_version()?;
        let major = gpu.attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
        let minor = gpu.attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        let capability = 10 * major + minor;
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
        let image = compile(module, &module.source(), self.capability)?;
        let _context = self.gpu.enter()?;
        let mut handle = std::ptr::null_mut();
        // SAFETY: the image is NVRTC's, and the call writes one handle.
        unsafe { cu!(cuModuleLoadData(&mut handle, image.as_ptr().cast())) }?;
        modules.insert(module, handle as usize);
        Ok(handle)
    }

    pub fn function(&self, module: Module, name: &'static str) -> Result<sys::CUfunction> {
        if let Some(&function) = self.functions.read().get(&(module, name)) {
            return Ok(function as sys::CUfunction);
        }
        let _context = self.gpu.enter()?;
        // A kernel's first launch may be into a CUDA graph.
        let _relaxed = RelaxedCapture::enter()?;
        let handle = self.load(module)?;
        let mut function = std::ptr::null_mut();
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
    use crate::backend::cuda::{CopyVariant, PacketVariant, PoolVariant, ReduceVariant};
    use crate::backend::ops::Rule;
    use crate::base::DType::{self, BF16, F16, F32, U8};
    use crate::base::{Encoding, RowFormat, each};

    fn copy(dim: usize, from: DType, to: DType, lanes: usize) -> Module {
        Module::CopyRows(CopyVariant::new(RowFormat::new(dim, from), to, lanes))
    }

    fn sums(from: DType, to: DType, lanes: usize) -> ReduceVariant {
        ReduceVariant {
            from,
            sum: from.sum_type(),
            to,
            lanes,
        }
    }

    #[test]
    #[ignore = "needs NVRTC; scripts/test.sh installs it and runs this"]
    fn every_kernel_compiles() {
        let mut modules = vec![
            Module::Routing,
            Module::Training,
            Module::BuildGraph,
            Module::Sample,
        ];
        for lanes in [1, 2, 4, 8, 16] {
            modules.push(copy(1024, U8, U8, lanes));
        }
        for dtype in DType::ALL {
            let lanes = 16 / dtype.size().max(4);
            let sum = dtype.sum_type();
            modules.push(copy(16, dtype, F32, lanes));
            modules.push(copy(1, F32, dtype, 1));
            modules.push(Module::Reduce(sums(dtype, sum, 1), false));
            modules.push(Module::Reduce(sums(sum, dtype, lanes), true));
        }
        for encoding in [
            Encoding::Plain,
            Encoding::Fp8,
            Encoding::Int8,
            Encoding::Int4,
        ] {
            let format = RowFormat::new(16, F16).encoded(encoding);
            for (lanes, to) in [(1, F32), (2, F16), (4, F32), (8, BF16)] {
                modules.push(Module::CopyRows(CopyVariant::new(format, to, lanes)));
                modules.push(Module::Pool(PoolVariant {
                    from: PacketVariant::new(format, lanes),
                    to,
                    team: (4 * lanes).max(8),
                    packets: lanes.min(2),
                    takes_max: lanes == 2,
                    weighted: lanes == 4,
                }));
            }
            for to in [Encoding::Fp8, Encoding::Int8, Encoding::Int4] {
                modules.push(Module::Encode(PacketVariant::new(format, 1), to));
            }
        }
        for rule in [
            Rule::Sgd,
            Rule::Adam,
            Rule::Adagrad,
            Rule::RmsProp,
            Rule::RowwiseAdagrad,
            Rule::Measure,
        ] {
            for to in [F32, F16, BF16] {
                modules.push(Module::Step(sums(F32, to, 4), rule));
            }
        }
        let images = each(modules, |module| compile(module, &module.source(), 90));
        for image in images.unwrap_or_else(|error| panic!("{error}")) {
            assert!(image.starts_with(b"\x7fELF"));
        }
    }

    #[test]
    #[ignore = "needs NVRTC; scripts/test.sh installs it and runs this"]
    fn a_kernel_with_swapped_fields_does_not_compile() {
        let module = copy(4, F32, F32, 4);
        let in_order = "  RowMap from;\n  RowMap to;\n";
        let swapped = "  RowMap to;\n  RowMap from;\n";
        let source = module.source().replace(in_order, swapped);
        let error = compile(module, &source, 90).unwrap_err().to_string();
        assert!(
            error.contains("CopyRowsArgs::from lies elsewhere in Rust"),
            "{error}"
        );
    }
}
