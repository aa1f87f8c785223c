//! Arrays and call options, as the Python half describes them.

use pyo3::prelude::*;
use wholemem_core::DType::{self, *};
use wholemem_core::{Array, ArrayMut, Options};

/// A dtype's code is its index here. `_dtype.py` uses the same order.
pub const DTYPES: [DType; 11] = [F16, BF16, F32, F64, I8, U8, I16, I32, I64, Bool, F8E4M3];

/// A dtype that Python passes as its code.
#[derive(Clone, Copy)]
pub struct Code(pub DType);

impl FromPyObject<'_, '_> for Code {
    type Error = PyErr;

    fn extract(object: Borrowed<PyAny>) -> PyResult<Self> {
        let code: usize = object.extract()?;
        Ok(Self(DTYPES[code % DTYPES.len()]))
    }
}

/// An array that Python passes as the tuple `(address, number of elements, dtype, GPU)`.
#[derive(Clone, Copy, FromPyObject)]
pub struct Raw(u64, usize, Code, Option<usize>);

impl Raw {
    /// An array like it, at another address.
    pub fn at(self, address: u64) -> Self {
        let Self(_, len, dtype, gpu) = self;
        Self(address, len, dtype, gpu)
    }
}

impl<'a> From<&'a Raw> for Array<'a> {
    fn from(raw: &'a Raw) -> Self {
        let Raw(address, len, Code(dtype), gpu) = *raw;
        // SAFETY: `_libraries.py` describes only compact, aligned arrays, and holds them until the
        // call has returned. GPU memory is then freed in the order of the call's stream, or after
        // a synchronize.
        unsafe { Array::from_raw(address, len, dtype, gpu) }
    }
}

impl<'a> From<&'a mut Raw> for ArrayMut<'a> {
    fn from(raw: &'a mut Raw) -> Self {
        let Raw(address, len, Code(dtype), gpu) = *raw;
        // SAFETY: as above, and outputs are checked to be writable.
        unsafe { ArrayMut::from_raw(address, len, dtype, gpu) }
    }
}

pub fn options(stream: usize, padding: bool) -> Options {
    let options = Options::default().padding(padding);
    // SAFETY: the stream is 0, or torch's current one on the group's GPU, which torch never
    // destroys.
    unsafe { options.stream(stream) }
}
