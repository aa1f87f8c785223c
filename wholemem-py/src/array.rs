//! Arrays and call options, as the Python half describes them.

use pyo3::prelude::*;
use wholemem_core::DType::{self, *};
use wholemem_core::{Array, ArrayMut, Options};

/// By their codes, which `_dtype.py` shares.
const DTYPES: [DType; 10] = [F16, BF16, F32, F64, I8, U8, I16, I32, I64, Bool];

#[derive(Clone, Copy)]
pub struct Code(pub DType);

impl FromPyObject<'_, '_> for Code {
    type Error = PyErr;

    fn extract(code: Borrowed<PyAny>) -> PyResult<Self> {
        Ok(Self(DTYPES[code.extract::<usize>()? % DTYPES.len()]))
    }
}

/// The address, the number of elements, their dtype, and the GPU that holds them.
#[derive(Clone, Copy, FromPyObject)]
pub struct Raw(u64, usize, Code, Option<usize>);

impl<'a> From<&'a Raw> for Array<'a> {
    fn from(&Raw(address, len, Code(dtype), gpu): &'a Raw) -> Self {
        // SAFETY: `_libraries.py` describes only compact, aligned arrays, and holds them until the call has
        // returned. GPU memory is then freed in the order of the call's stream, or after a synchronize.
        unsafe { Array::from_raw(address, len, dtype, gpu) }
    }
}

impl<'a> From<&'a mut Raw> for ArrayMut<'a> {
    fn from(&mut Raw(address, len, Code(dtype), gpu): &'a mut Raw) -> Self {
        // SAFETY: as above, and outputs are checked to be writable.
        unsafe { ArrayMut::from_raw(address, len, dtype, gpu) }
    }
}

pub fn options(stream: usize, padding: bool) -> Options {
    // SAFETY: the stream is 0, or torch's current one on the group's GPU, which torch never destroys.
    unsafe { Options::default().padding(padding).stream(stream) }
}
