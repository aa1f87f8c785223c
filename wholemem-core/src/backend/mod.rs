//! The two back ends behind one type. Algorithms queue operations, and never ask which one runs them.

pub(crate) mod array;
pub(crate) mod cuda;
pub(crate) mod fit;
pub(crate) mod ops;
pub(crate) mod system;
pub(crate) mod transfer;

use crate::Result;
use crate::memory::{Space, Span};
use bytemuck::Pod;
use cuda::GpuQueue;
use ops::{Op, in_pieces};
use std::time::Duration;
use wholemem_comm::cuda::{Event, Stream};
use wholemem_comm::{Call, Deadline};

/// How host arrays travel to and from a GPU.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Staging {
    /// Through one pool of 32 MiB of pinned memory per GPU.
    #[default]
    Pinned,
    /// Straight from pageable memory. It is slower, and pins nothing.
    Pageable,
}

/// What copies a batch of row ranges on a GPU.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum BulkCopy {
    /// Whichever measures faster for the size of the copies.
    #[default]
    Auto,
    /// One launch of our own kernel.
    Kernel,
    /// The driver: its batch call from CUDA 13 on, and one call per copy before.
    Driver,
}

/// Where operations run, in order: on the calling thread and its helpers, or in a CUDA stream.
#[derive(Clone, Copy)]
pub(crate) struct Queue {
    gpu: Option<GpuQueue>,
    timeout: Duration,
}

impl Queue {
    pub fn new(gpu: Option<GpuQueue>, timeout: Duration) -> Self {
        Self { gpu, timeout }
    }

    /// The CPU's queue, with the same deadline.
    pub fn host(&self) -> Self {
        Self { gpu: None, ..*self }
    }

    /// The same queue in another stream.
    pub fn in_stream(&self, stream: Option<Stream>) -> Self {
        Self {
            gpu: self.gpu.map(|gpu| GpuQueue {
                stream: stream.unwrap_or(gpu.stream),
                ..gpu
            }),
            ..*self
        }
    }

    /// The same queue, in which a row copy occupies at most `blocks`.
    pub fn narrowed(&self, blocks: usize) -> Self {
        Self {
            gpu: self.gpu.map(|gpu| GpuQueue {
                max_blocks: gpu.max_blocks.min(blocks),
                ..gpu
            }),
            ..*self
        }
    }

    pub fn gpu(&self) -> Option<&GpuQueue> {
        self.gpu.as_ref()
    }

    pub fn stream(&self) -> Option<Stream> {
        self.gpu.map(|gpu| gpu.stream)
    }

    /// The memory that it works in.
    pub fn space(&self) -> Space {
        self.stream()
            .map_or(Space::Host, |stream| Space::Device(stream.gpu()))
    }

    pub fn deadline(&self) -> Deadline {
        Deadline::after(self.timeout)
    }

    pub fn run(&self, op: &impl Op) -> Result<()> {
        match &self.gpu {
            Some(gpu) => return op.on_gpu(gpu),
            None => op.on_cpu(),
        }
        Ok(())
    }

    /// Sets every byte of `span`.
    pub fn fill<T: Pod>(&self, span: Span<T>, byte: u8) -> Result<()> {
        match &self.gpu {
            Some(gpu) => return gpu.fill(span.bytes(), byte),
            None => in_pieces(span.len(), 1 << 18, |piece| span.slice(piece).fill(byte)),
        }
        Ok(())
    }

    /// Copies within this queue's memory, to the start of `to`.
    pub fn copy<T: Pod>(&self, from: Span<T>, to: Span<T>) -> Result<()> {
        match &self.gpu {
            Some(gpu) => return gpu.copy(from.bytes(), to.bytes()),
            None => in_pieces(from.len(), 1 << 18, |piece| {
                to.slice(piece.clone()).copy_from(from.slice(piece))
            }),
        }
        Ok(())
    }

    /// Copies host memory, which is free again on return, to the start of `to`.
    pub fn upload<T: Pod>(&self, from: Span<T>, to: Span<T>) -> Result<Span<T>> {
        match &self.gpu {
            Some(gpu) => gpu.upload(from.bytes(), to.bytes(), &self.deadline())?,
            None => self.copy(from, to)?,
        }
        Ok(to.first(from.len()))
    }

    pub fn put<T: Pod>(&self, values: &[T], to: Span<T>) -> Result<Span<T>> {
        self.upload(Span::of(values), to)
    }

    /// Waits for the work so far, and copies to the start of the host memory `to`.
    pub fn download<T: Pod>(&self, from: Span<T>, to: Span<T>) -> Result<()> {
        match &self.gpu {
            Some(gpu) => gpu.download(from.bytes(), to.bytes(), &self.deadline()),
            None => self.copy(from, to),
        }
    }

    pub fn to_vec<T: Pod>(self, from: Span<T>) -> Result<Vec<T>> {
        let mut values = crate::backend::array::zeroed(from.len())?;
        self.download(from, Span::of_mut(&mut values))?;
        Ok(values)
    }

    /// The point that the queue has been filled to. The CPU is always past it.
    pub fn mark(&self) -> Result<Mark> {
        let Some(stream) = self.stream() else {
            return Ok(Mark(None));
        };
        let event = Event::new(stream.gpu())?;
        stream.record(&event)?;
        Ok(Mark(Some(event)))
    }

    /// Makes later work wait for `mark`.
    pub fn follow(&self, mark: &Mark) -> Result<()> {
        let Some(event) = &mark.0 else { return Ok(()) };
        self.stream()
            .map_or_else(|| event.wait(&self.deadline()), |stream| stream.wait(event))
    }

    /// Waits on the host for the work so far.
    pub fn drain(&self) -> Result<()> {
        self.host().follow(&self.mark()?)
    }
}

/// A point in a queue.
#[derive(Default)]
pub(crate) struct Mark(Option<Event>);

impl Mark {
    /// Waits for it inside a collective call, which also ends the wait if a peer or NCCL fails.
    pub fn reached(&self, call: &Call) -> Result<()> {
        let Some(event) = &self.0 else { return Ok(()) };
        let _span = tracing::trace_span!("host_wait").entered();
        call.wait_for(event)
    }

    pub fn is_past(&self) -> bool {
        self.0
            .as_ref()
            .is_none_or(|event| event.is_done().unwrap_or(false))
    }
}
