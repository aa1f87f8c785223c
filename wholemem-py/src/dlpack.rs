//! DLPack: a table's memory out, and other libraries' arrays in.

use crate::call::{detached, exception};
use dlpark::ffi::{
    DLDataType, DLDataTypeCode, DLDevice, DLDeviceType, DLManagedTensor, DLManagedTensorVersioned,
};
use dlpark::python::{DlpackExporter, ExportRequest, ImportedDlpack, export_dlpack, from_dlpack};
use dlpark::{DlpackFlags, Managed, ManagedTensorBase, metadata::Dynamic};
use pyo3::exceptions::PyBufferError;
use pyo3::prelude::*;
use wholemem_comm::error;
use wholemem_core::DType;

const TYPES: [(DType, DLDataTypeCode); 10] = [
    (DType::F16, DLDataTypeCode::FLOAT),
    (DType::BF16, DLDataTypeCode::BFLOAT),
    (DType::F32, DLDataTypeCode::FLOAT),
    (DType::F64, DLDataTypeCode::FLOAT),
    (DType::I8, DLDataTypeCode::INT),
    (DType::U8, DLDataTypeCode::UINT),
    (DType::I16, DLDataTypeCode::INT),
    (DType::I32, DLDataTypeCode::INT),
    (DType::I64, DLDataTypeCode::INT),
    (DType::Bool, DLDataTypeCode::BOOL),
];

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
    /// Whether to leave out the read-only flag.
    unflagged: bool,
}

impl View {
    pub fn new(table: &wholemem_core::Table, view: wholemem_core::View) -> Self {
        let shape = std::iter::once(view.rows() as i64)
            .chain(table.shape()[1..].iter().map(|&n| n as i64))
            .collect();
        Self {
            dtype: table.dtype(),
            shape,
            gpu: view.gpu(),
            unflagged: false,
            view,
        }
    }

    fn export<M: ManagedTensorBase>(
        &self,
        flag: impl FnOnce(&mut dlpark::allocation::dynamic::Initialized<M>) -> PyResult<()>,
    ) -> PyResult<Managed<M>> {
        let code = TYPES
            .iter()
            .find(|known| known.0 == self.dtype)
            .map_or(DLDataTypeCode::UINT, |known| known.1);
        let mut tensor = Dynamic::compact(&self.shape[..])
            .initialize_as::<M>(Box::new(self.view.clone()))
            .map_err(buffer_error)?;
        tensor
            .set_data(self.view.address() as _)
            .set_device(self.device());
        tensor.set_dtype(DLDataType::scalar(code, 8 * self.dtype.size() as u8));
        flag(&mut tensor)?;
        // SAFETY: the tensor describes the view's rows, and owns a clone of the view, which keeps them mapped.
        Ok(unsafe { tensor.finish() })
    }
}

impl DlpackExporter for View {
    fn device(&self) -> DLDevice {
        self.gpu
            .map_or(DLDevice::CPU, |gpu| DLDevice::cuda(gpu as i32))
    }

    fn flags(&self) -> DlpackFlags {
        if self.unflagged || self.writable() {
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
        self.export(|_| Ok(()))
    }

    fn export_versioned(&self, _: Python) -> PyResult<Managed<DLManagedTensorVersioned>> {
        self.export(|tensor| {
            tensor
                .set_flags(self.flags())
                .map(drop)
                .map_err(buffer_error)
        })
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

    /// For torch, which has no read-only tensors. Pinned host rows may pass as those of the GPU `gpu`.
    fn for_torch(&self, gpu: Option<usize>) -> Self {
        Self {
            gpu: self.gpu.or(gpu),
            unflagged: true,
            ..self.clone()
        }
    }

    fn __dlpack_device__(&self) -> (u32, i32) {
        let DLDevice {
            device_type,
            device_id,
        } = self.device();
        (device_type.0, device_id)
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
        export_dlpack(
            self,
            py,
            ExportRequest::parse(stream, max_version, dl_device, copy)?,
        )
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

#[pymethods]
impl Foreign {
    #[new]
    fn new(array: &Bound<PyAny>) -> PyResult<Self> {
        let owner = from_dlpack(array.as_borrowed(), None, None)?;
        let tensor = owner.validate().map_err(buffer_error)?;
        let (
            DLDevice {
                device_type,
                device_id,
            },
            kind,
        ) = (tensor.device(), tensor.dtype());
        let gpu = match device_type {
            DLDeviceType::CPU | DLDeviceType::CUDAHOST => None,
            DLDeviceType::CUDA | DLDeviceType::CUDAMANAGED => Some(device_id as usize),
            other => {
                return Err(exception(error!(
                    Unsupported,
                    "the array lies on a device of type {other:?}"
                )));
            }
        };
        let known = TYPES.iter().find(|(dtype, code)| {
            (kind.code, kind.bits as usize, kind.lanes) == (*code, 8 * dtype.size(), 1)
        });
        Ok(Self {
            address: tensor.data_ptr() as u64 + tensor.byte_offset(),
            shape: tensor.shape().into(),
            dtype: known.map(|known| known.0.to_string()),
            gpu,
            compact: tensor.is_compact().map_err(buffer_error)?,
            writable: !owner.flags().contains(DlpackFlags::READ_ONLY),
            _owner: Owner(owner),
        })
    }
}
