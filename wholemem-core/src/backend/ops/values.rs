//! Reads the values of a row as f32 on the CPU, whether it is plain or encoded.

use super::cast::RowCast;
use super::encode::Scaling;
use super::float8::Float8;
use super::{ZEROS, racy, vectors};
use crate::base::{DType, Encoding, RowFormat};
use crate::memory::HostSpan;
use bytemuck::cast_slice_mut;
use std::iter::zip;

/// One task's reader of rows that another thread may be writing.
pub(super) struct RowValues {
    format: RowFormat,
    /// Faster than the rest of this file, where the processor and the format allow it.
    vectors: Option<vectors::Reader>,
    cast: RowCast,
    codes: Vec<u8>,
    values: Vec<f32>,
}

impl RowValues {
    pub fn new(format: RowFormat) -> Self {
        Self {
            format,
            vectors: vectors::Reader::new(format),
            cast: RowCast::new(format.dtype, DType::F32),
            codes: vec![0; format.encoding.code_bytes(format.dim)],
            values: vec![0.0; format.dim],
        }
    }

    pub fn format(&self) -> RowFormat {
        self.format
    }

    /// The values of the row at `address`.
    ///
    /// # Safety
    /// `address` is `ZEROS`, or that of a whole row in the reader's format.
    #[inline]
    pub unsafe fn at(&mut self, address: u64) -> &[f32] {
        if address == ZEROS {
            self.values.fill(0.0);
            return &self.values;
        }
        // SAFETY: passed on from the caller.
        self.of(unsafe { HostSpan::from_raw(address, self.format.bytes()) })
    }

    /// The values of `row`.
    #[inline]
    pub fn of(&mut self, row: HostSpan<u8>) -> &[f32] {
        let mut values = std::mem::take(&mut self.values);
        self.read_into(row, &mut values);
        self.values = values;
        &self.values
    }

    #[inline]
    pub fn read_into(&mut self, row: HostSpan<u8>, values: &mut [f32]) {
        if let Some(vectors) = &self.vectors {
            vectors.read(row, values);
        } else if self.format.is_encoded() {
            self.decode(row, values);
        } else {
            self.cast.run_into(row, cast_slice_mut(values));
        }
    }

    fn decode(&mut self, row: HostSpan<u8>, values: &mut [f32]) {
        let Scaling { scale, bias } = Scaling::read(row, self.format.encoding);
        racy::load(row, &mut self.codes);
        match self.format.encoding {
            Encoding::Fp8 => {
                for (value, &code) in zip(values, &self.codes) {
                    *value = Float8(code).to_f32() * scale;
                }
            }
            Encoding::Int4 => {
                let codes = self.codes.iter().flat_map(|byte| [byte & 15, byte >> 4]);
                for (value, code) in zip(values, codes) {
                    *value = f32::from(code) * scale + bias;
                }
            }
            _ => {
                for (value, &code) in zip(values, &self.codes) {
                    *value = f32::from(code) * scale + bias;
                }
            }
        }
    }
}
