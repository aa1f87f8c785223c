//! DLPack: a table's memory out, and other libraries' arrays in.

use crate::array::DTYPES;
use crate::call::{detached, exception};
use dlpark::allocation::dynamic::Initialized;
use dlpark::ffi::{
    DLDataType, DLDataTypeCode, DLDevice, DLDeviceType, DLManagedTensor, DLManagedTensorVersioned,
};
use dlpark::python::{DlpackExporter, ExportRequest, ImportedDlpack, export_dlpack, from_dlpack};
use dlpark::{DlpackFlags, Managed, ManagedTensorBase, metadata::Dynamic};
use pyo3::exceptions::PyBufferError;
use pyo3::prelude::*;
use wholemem_comm::error;
use wholemem_core::DType;

/// DLPack's code for the kind of number that `dtype` is.
fn type_code(dtype: DType) -> DLDataTypeCode {
    match dtype {
        DType::F16 | DType::F32 | DType::F64 => DLDataTypeCode::FLOAT,
        DType::BF16 => DLDataTypeCode::BFLOAT,
        DType::I8 | DType::I16 | DType::I32 | DType::I64 => DLDataTypeCode::INT,
        DType::F8E4M3 => DLDataTypeCode::FLOAT8_E4M3FN,
        DType::Bool => DLDataTypeCode::BOOL,
        _ => DLDataTypeCode::UINT,
    }
}

fn to_dlpack_type(dtype: DType) -> DLDataType {
    DLDataType::scalar(type_code(dtype), 8 * dtype.size() as u8)
}

/// `None` for a type that no table has.
fn from_dlpack_type(foreign: DLDataType) -> Option<DType> {
    if foreign.lanes != 1 {
        return None;
    }
    DTYPES.into_iter().find(|&dtype| {
        foreign.code == type_code(dtype) && foreign.bits as usize == 8 * dtype.size()
    })
}

fn buffer_error(cause: impl ToString) -> PyErr {
    PyBufferError::new_err(cause.to_string())
}

/// Rows of a table where they lie.
#[pyclass(frozen)]
#[derive(Clone)]
pub struct View {
    view: wholemem_core::View,
    dtype: DType,
    #[pyo3(get)]
    shape: Vec<i64>,
    #[pyo3(get)]
    gpu: Option<usize>,
    /// Whether exports never say that they are read-only.
    omit_read_only_flag: bool,
}

impl View {
    pub fn new(table: &wholemem_core::Table, view: wholemem_core::View) -> Self {
        let mut shape: Vec<i64> = table.shape().iter().map(|&len| len as i64).collect();
        shape[0] = view.rows() as i64;
        Self {
            dtype: table.dtype(),
            shape,
            gpu: view.gpu(),
            omit_read_only_flag: false,
            view,
        }
    }

    /// A tensor that describes the view's rows, and owns a clone of the view.
    fn tensor<M: ManagedTensorBase>(&self) -> PyResult<Initialized<M>> {
        let owner = Box::new(self.view.clone());
        let mut tensor = Dynamic::compact(&self.shape[..])
            .initialize_as::<M>(owner)
            .map_err(buffer_error)?;
        tensor.set_data(self.view.address() as _);
        tensor.set_device(self.device());
        tensor.set_dtype(to_dlpack_type(self.dtype));
        Ok(tensor)
    }
}

impl DlpackExporter for View {
    fn device(&self) -> DLDevice {
        match self.gpu {
            Some(gpu) => DLDevice::cuda(gpu as i32),
            None => DLDevice::CPU,
        }
    }

    fn flags(&self) -> DlpackFlags {
        if self.omit_read_only_flag || self.writable() {
            DlpackFlags::empty()
        } else {
            DlpackFlags::READ_ONLY
        }
    }

    /// Waiting on the host serves whichever stream the consumer names.
    fn prepare_export(&self, py: Python, _: &ExportRequest) -> PyResult<()> {
        detached(py, || self.view.synchronize())
    }

    fn export_legacy(&self, _: Python) -> PyResult<Managed<DLManagedTensor>> {
        let tensor = self.tensor()?;
        // SAFETY: the tensor describes the view's rows, which its clone of the view keeps
        // mapped.
        Ok(unsafe { tensor.finish() })
    }

    fn export_versioned(&self, _: Python) -> PyResult<Managed<DLManagedTensorVersioned>> {
        let mut tensor = self.tensor::<DLManagedTensorVersioned>()?;
        tensor.set_flags(self.flags()).map_err(buffer_error)?;
        // SAFETY: as above.
        Ok(unsafe { tensor.finish() })
    }
}

#[pymethods]
impl View {
    #[getter]
    fn address(&self) -> u64 {
        self.view.address()
    }

    #[getter]
    fn writable(&self) -> bool {
        self.view.is_writable()
    }

    /// For torch, which has no read-only tensors. Pinned host rows may pass as those of the GPU
    /// `gpu`. float8 passes as bytes, since older versions of torch cannot import it.
    fn for_torch(&self, gpu: Option<usize>) -> Self {
        Self {
            dtype: match self.dtype {
                DType::F8E4M3 => DType::U8,
                other => other,
            },
            gpu: self.gpu.or(gpu),
            omit_read_only_flag: true,
            ..self.clone()
        }
    }

    fn __dlpack_device__(&self) -> (u32, i32) {
        let device = self.device();
        (device.device_type.0, device.device_id)
    }

    #[pyo3(signature = (*, stream=None, max_version=None, dl_device=None, copy=None))]
    fn __dlpack__<'py>(
        &self,
        py: Python<'py>,
        stream: Option<&Bound<'py, PyAny>>,
        max_version: Option<(u32, u32)>,
        dl_device: Option<(u32, i32)>,
        copy: Option<bool>,
    ) -> PyResult<Py<PyAny>> {
        let request = ExportRequest::parse(stream, max_version, dl_device, copy)?;
        export_dlpack(self, py, request)
    }
}

/// Another library's array, ready for work in the default stream.
#[pyclass(frozen)]
pub struct Foreign {
    #[pyo3(get)]
    address: u64,
    #[pyo3(get)]
    shape: Vec<i64>,
    /// None for a type that no table has.
    #[pyo3(get)]
    dtype: Option<String>,
    #[pyo3(get)]
    gpu: Option<usize>,
    #[pyo3(get)]
    compact: bool,
    #[pyo3(get)]
    writable: bool,
    _owner: Owner,
}

struct Owner(#[expect(dead_code, reason = "its drop releases the array")] ImportedDlpack);

// SAFETY: it is only ever dropped, and DLPack lets any thread call the deleter.
unsafe impl Send for Owner {}
// SAFETY: as above.
unsafe impl Sync for Owner {}

/// The ordinal of the GPU that `device` names, or `None` for host memory.
fn gpu_of(device: DLDevice) -> PyResult<Option<usize>> {
    match device.device_type {
        DLDeviceType::CPU | DLDeviceType::CUDAHOST => Ok(None),
        DLDeviceType::CUDA | DLDeviceType::CUDAMANAGED => Ok(Some(device.device_id as usize)),
        other => {
            let error = error!(Unsupported, "the array lies on a device of type {other:?}");
            Err(exception(error))
        }
    }
}

#[pymethods]
impl Foreign {
    #[new]
    fn new(array: &Bound<PyAny>) -> PyResult<Self> {
        let owner = from_dlpack(array.as_borrowed(), None, None)?;
        let tensor = owner.validate().map_err(buffer_error)?;
        let gpu = gpu_of(tensor.device())?;
        Ok(Self {
            address: tensor.data_ptr() as u64 + tensor.byte_offset(),
            shape: tensor.shape().into(),
            dtype: from_dlpack_type(tensor.dtype()).map(|dtype| dtype.to_string()),
            gpu,
            compact: tensor.is_compact().map_err(buffer_error)?,
            writable: !owner.flags().contains(DlpackFlags::READ_ONLY),
            _owner: Owner(owner),
        })
    }
}
