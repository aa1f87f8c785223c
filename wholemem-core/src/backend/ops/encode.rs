//! Encodes rows, by the same rules as `encode.cu`.
//!
//! Every step is one f32 operation that rounds to nearest, so both back ends give the same bits.

use super::float8::Float8;
use super::rows::RowMap;
use super::values::RowValues;
use super::{Op, Rows, RowsMut, SKIP, ZEROS, racy};
use crate::Result;
use crate::backend::cuda::{GpuQueue, Grid, Module, PacketVariant, kernel_struct};
use crate::backend::{HostWords, Queue};
use crate::base::{Encoding, RowFormat, in_pieces};
use crate::memory::{HostSpan, HostSpanMut, SpanMut};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// Values that one CPU task encodes.
const TASK_VALUES: usize = 1 << 15;
/// Values whose extremes are tracked side by side, which compiles to vector instructions.
const LANES: usize = 8;

/// What a row's codes stand for: `code * scale + bias`.
#[derive(Clone, Copy, Default)]
pub(super) struct Scaling {
    pub scale: f32,
    pub bias: f32,
}

fn top_code(encoding: Encoding) -> f32 {
    match encoding {
        Encoding::Fp8 => Float8::MAX,
        Encoding::Int4 => 15.0,
        _ => 255.0,
    }
}

impl Scaling {
    /// That of an encoded row in a table.
    #[inline(always)]
    pub fn read(row: HostSpan<u8>, encoding: Encoding) -> Self {
        let last_word = racy::read_u64(row.slice(row.len() - 8..row.len()));
        let [before_last, last]: [f32; 2] = bytemuck::cast(last_word);
        match encoding {
            Encoding::Fp8 => Self {
                scale: last,
                bias: 0.0,
            },
            _ => Self {
                scale: before_last,
                bias: last,
            },
        }
    }

    /// That which spreads the codes over `values`. Nothing if a code would not be finite.
    fn of(values: &[f32], encoding: Encoding) -> Option<Self> {
        let mut least = [values[0]; LANES];
        let mut greatest = [values[0]; LANES];
        let mut finite = [true; LANES];
        let mut take = |values: &[f32]| {
            for (lane, &value) in values.iter().enumerate() {
                least[lane] = if value < least[lane] {
                    value
                } else {
                    least[lane]
                };
                greatest[lane] = if value > greatest[lane] {
                    value
                } else {
                    greatest[lane]
                };
                finite[lane] &= value.is_finite();
            }
        };
        let (vectors, rest) = values.as_chunks::<LANES>();
        vectors.iter().for_each(|vector| take(vector));
        take(rest);
        let least = least.into_iter().fold(values[0], f32::min);
        let greatest = greatest.into_iter().fold(values[0], f32::max);

        let (bias, reach) = match encoding {
            Encoding::Fp8 => (0.0, greatest.max(-least)),
            // Adding zero makes either zero the positive one.
            _ => (least + 0.0, greatest - least),
        };
        let scale = reach.abs() / top_code(encoding);
        let top_value = top_code(encoding) * scale + bias;
        (finite == [true; LANES] && top_value.is_finite()).then_some(Self { scale, bias })
    }

    #[inline(always)]
    fn integer_code(self, value: f32, top: f32) -> u8 {
        // The sum has steps of one, so the addition rounds, and its lowest bits are the code.
        let shifter = (1 << 23) as f32;
        let steps = ((value - self.bias) / self.scale).min(top);
        (steps + shifter).to_bits() as u8
    }
}

/// Fills `row` with `values`. Callers refuse those that cannot be encoded, which become zeros here.
fn encode_row(values: &[f32], encoding: Encoding, row: &mut [u8]) {
    let scaling = Scaling::of(values, encoding).unwrap_or_default();
    let top = top_code(encoding);
    row.fill(0);
    let (codes, end) = row.split_at_mut(row.len() - encoding.scaling_bytes());
    end.copy_from_slice(&bytemuck::bytes_of(&[scaling.scale, scaling.bias])[..end.len()]);
    if scaling.scale == 0.0 {
        return;
    }
    match encoding {
        Encoding::Fp8 => {
            for (code, value) in codes.iter_mut().zip(values) {
                *code = Float8::from_f32((value / scaling.scale).clamp(-top, top)).0;
            }
        }
        Encoding::Int4 => {
            for (byte, pair) in codes.iter_mut().zip(values.chunks(2)) {
                for (half, &value) in pair.iter().enumerate() {
                    *byte |= scaling.integer_code(value, top) << (4 * half);
                }
            }
        }
        _ => {
            for (code, &value) in codes.iter_mut().zip(values) {
                *code = scaling.integer_code(value, top);
            }
        }
    }
}

/// A copy into encoded rows, from rows in any other format.
pub(super) struct Encode {
    pub from: Rows,
    pub to: RowsMut,
    pub count: usize,
}

#[repr(C)]
pub(super) struct EncodeArgs {
    from: RowMap,
    to: RowMap,
    /// Set by the check, if some row cannot be encoded.
    refused: SpanMut<u64>,
    count: u64,
    dim: u32,
    from_bytes: u32,
    to_bytes: u32,
}
kernel_struct!(EncodeArgs: from, to, refused, count, dim, from_bytes, to_bytes);

impl EncodeArgs {
    fn new(from: Rows, to: RowFormat, count: usize) -> Self {
        Self {
            from: from.map(),
            to: RowMap::default(),
            refused: SpanMut::default(),
            count: count as u64,
            dim: to.dim as u32,
            from_bytes: from.format().bytes() as u32,
            to_bytes: to.bytes() as u32,
        }
    }
}

fn module(from: Rows, to: RowFormat) -> Module {
    Module::Encode(PacketVariant::new(from.format(), 1), to.encoding)
}

impl Op for Encode {
    fn on_cpu(&self) {
        let format = self.to.format();
        let sources = self.from.on_host();
        let targets = self.to.shared().on_host();
        in_pieces(self.count, TASK_VALUES / format.dim, |rows| {
            let mut reader = RowValues::new(self.from.format());
            let mut encoded = vec![0; format.bytes()];
            for i in rows {
                let source = sources.address(i);
                let target = targets.address(i);
                if source == SKIP || target <= ZEROS {
                    continue;
                }
                // SAFETY: the address comes from a `Rows` of the reader's format.
                let values = unsafe { reader.at(source) };
                encode_row(values, format.encoding, &mut encoded);
                // SAFETY: a whole row of a `RowsMut`, which outlives the operation.
                let target = unsafe { HostSpanMut::from_raw(target, format.bytes()) };
                racy::store(&encoded, target);
            }
        });
    }

    fn on_gpu(&self, queue: &GpuQueue) -> Result<()> {
        let format = self.to.format();
        let args = EncodeArgs {
            to: self.to.shared().map(),
            ..EncodeArgs::new(self.from, format, self.count)
        };
        let grid = Grid::blocks(Grid::warps(self.count).blocks.min(queue.max_blocks));
        queue.launch(module(self.from, format), "encode_rows", grid, &args)
    }
}

/// The first of `count` dense `rows` on the host that `counts`, and that `encoding` cannot hold.
pub(in crate::backend) fn first_unencodable(
    rows: Rows,
    count: usize,
    encoding: Encoding,
    counts: impl Fn(usize) -> bool + Sync,
) -> Option<usize> {
    assert!(rows.is_dense());
    let sources = rows.on_host();
    let first = AtomicUsize::new(usize::MAX);
    in_pieces(count, TASK_VALUES / rows.format().dim, |piece| {
        let mut reader = RowValues::new(rows.format());
        for i in piece.filter(|&i| counts(i)) {
            // SAFETY: the address comes from a `Rows` of the reader's format.
            let values = unsafe { reader.at(sources.address(i)) };
            if Scaling::of(values, encoding).is_none() {
                first.fetch_min(i, Relaxed);
                return;
            }
        }
    });
    Some(first.into_inner()).filter(|&first| first != usize::MAX)
}

impl Queue {
    /// Whether `count` dense `rows` on the GPU are known to fit `format`. It waits for the queue.
    pub(in crate::backend) fn finds_encodable(
        &self,
        rows: Rows,
        count: usize,
        format: RowFormat,
    ) -> Result<bool> {
        let Some(gpu) = self.gpu() else {
            return Ok(false);
        };
        let refused = HostWords::new(self, 1)?;
        let args = EncodeArgs {
            refused: refused.words,
            ..EncodeArgs::new(rows, format, count)
        };
        gpu.launch(
            module(rows, format),
            "check_encodable",
            Grid::warps(count),
            &args,
        )?;
        if let Err(error) = self.drain() {
            // The kernel may still write the word.
            std::mem::forget(refused);
            return Err(error);
        }
        Ok(refused.words.on_host().get(0) == 0)
    }
}
