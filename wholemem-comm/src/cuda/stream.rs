//! Streams and events. The host never blocks in the driver for them: it polls, with a deadline.

use super::{Gpu, RelaxedCapture, check, sys};
use crate::{Deadline, Result, cu};
use std::ptr::null_mut;

/// The second handle of the legacy default stream, whose first is 0.
const CU_STREAM_LEGACY: usize = 1;

/// A stream that someone else owns.
#[derive(Clone, Copy, Debug)]
pub struct Stream {
    gpu: &'static Gpu,
    handle: usize,
}

impl PartialEq for Stream {
    fn eq(&self, other: &Self) -> bool {
        self.gpu.ordinal == other.gpu.ordinal && self.handle == other.handle
    }
}

impl Stream {
    /// The GPU's legacy default stream.
    pub fn legacy(gpu: &'static Gpu) -> Self {
        Self { gpu, handle: 0 }
    }

    /// # Safety
    /// `handle` is a stream of the GPU's primary context, and outlives the value.
    pub unsafe fn from_raw(gpu: &'static Gpu, handle: usize) -> Self {
        if handle == CU_STREAM_LEGACY {
            return Self::legacy(gpu);
        }
        Self { gpu, handle }
    }

    /// The GPU that it runs on.
    pub fn gpu(self) -> &'static Gpu {
        self.gpu
    }

    /// The driver's handle.
    pub fn raw(self) -> sys::CUstream {
        self.handle as sys::CUstream
    }

    /// Whether this is the legacy default stream.
    pub fn is_legacy(self) -> bool {
        self.handle == 0
    }

    /// Whether a CUDA graph is being captured from it.
    pub fn is_capturing(self) -> Result<bool> {
        if self.is_legacy() {
            return Ok(false);
        }
        let _context = self.gpu.enter()?;
        let mut status = sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        // SAFETY: the stream is live, and the call writes one value.
        unsafe { cu!(cuStreamIsCapturing(self.raw(), &mut status)) }?;
        Ok(status != sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE)
    }

    /// Records `event` after the work queued so far.
    pub fn record(self, event: &Event) -> Result<()> {
        let _context = self.gpu.enter()?;
        // SAFETY: both handles are live.
        unsafe { cu!(cuEventRecord(event.raw(), self.raw())) }
    }

    /// Makes later work wait for `event`. The host does not wait.
    pub fn wait(self, event: &Event) -> Result<()> {
        let _context = self.gpu.enter()?;
        // SAFETY: both handles are live.
        unsafe { cu!(cuStreamWaitEvent(self.raw(), event.raw(), 0)) }
    }

    /// Sets the 32-bit word at `address`, once the work so far has run and its writes are visible.
    ///
    /// # Safety
    /// The GPU can reach the word, which stays valid until the stream has passed this point.
    pub unsafe fn write_word(self, address: u64, value: u32) -> Result<()> {
        let _context = self.gpu.enter()?;
        // SAFETY: passed on from the caller.
        unsafe { cu!(cuStreamWriteValue32_v2(self.raw(), address, value, 0)) }
    }

    /// Makes later work wait until the word at `address` has reached `value`, counting in a
    /// circle. Neither the host nor a multiprocessor is occupied meanwhile.
    ///
    /// # Safety
    /// As for [`Stream::write_word`].
    pub unsafe fn wait_for_word(self, address: u64, value: u32) -> Result<()> {
        let _context = self.gpu.enter()?;
        let at_least = sys::CUstreamWaitValue_flags::CU_STREAM_WAIT_VALUE_GEQ as u32;
        // SAFETY: passed on from the caller.
        unsafe { cu!(cuStreamWaitValue32_v2(self.raw(), address, value, at_least)) }
    }

    /// Waits for the work queued so far.
    pub fn drain(self, deadline: &Deadline) -> Result<()> {
        let event = Event::new(self.gpu)?;
        self.record(&event)?;
        event.wait(deadline)
    }

    /// Queues a copy from the memory of `peer`, which needs no peer access.
    ///
    /// # Safety
    /// Both ranges stay valid until the copy has run.
    pub(crate) unsafe fn copy_from_peer(
        self,
        destination: u64,
        peer: &Gpu,
        source: u64,
        len: usize,
    ) -> Result<()> {
        let _context = self.gpu.enter()?;
        // SAFETY: passed on from the caller.
        unsafe {
            cu!(cuMemcpyPeerAsync(
                destination,
                self.gpu.context,
                source,
                peer.context,
                len,
                self.raw()
            ))
        }
    }
}

/// A stream of our own, which does not synchronize with the default stream.
pub struct OwnedStream(Stream);

impl OwnedStream {
    /// A stream of the highest priority, so that its short kernels need not wait for long ones.
    pub fn new(gpu: &'static Gpu) -> Result<Self> {
        let _context = gpu.enter()?;
        let mut stream = null_mut();
        let mut lowest = 0;
        let mut highest = 0;
        let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: both calls write to the locals.
        unsafe {
            cu!(cuCtxGetStreamPriorityRange(&mut lowest, &mut highest))?;
            cu!(cuStreamCreateWithPriority(&mut stream, flags, highest))?;
        }
        Ok(Self(Stream {
            gpu,
            handle: stream as usize,
        }))
    }

    /// The stream, to be used while `self` lives.
    pub fn get(&self) -> Stream {
        self.0
    }
}

impl Drop for OwnedStream {
    fn drop(&mut self) {
        if let Ok(_context) = self.0.gpu.enter() {
            // SAFETY: we own it. The driver lets queued work finish.
            _ = unsafe { cu!(cuStreamDestroy_v2(self.0.raw())) };
        }
    }
}

/// A point in a stream. One that was never recorded counts as done.
pub struct Event {
    gpu: &'static Gpu,
    handle: usize,
}

impl Event {
    /// A new event, without timing.
    pub fn new(gpu: &'static Gpu) -> Result<Self> {
        let _context = gpu.enter()?;
        let mut event = null_mut();
        let flags = sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
        // SAFETY: writes one handle.
        unsafe { cu!(cuEventCreate(&mut event, flags)) }?;
        Ok(Self {
            gpu,
            handle: event as usize,
        })
    }

    fn raw(&self) -> sys::CUevent {
        self.handle as sys::CUevent
    }

    /// Whether the work before it has run.
    pub fn is_done(&self) -> Result<bool> {
        let _context = self.gpu.enter()?;
        let _relaxed = RelaxedCapture::enter()?;
        // SAFETY: the handle is live.
        let code = unsafe { sys::cuEventQuery(self.raw()) };
        if code == sys::CUresult::CUDA_ERROR_NOT_READY {
            return Ok(false);
        }
        check("cuEventQuery", code)?;
        Ok(true)
    }

    /// Waits on the host for the work before it.
    pub fn wait(&self, deadline: &Deadline) -> Result<()> {
        deadline
            .until(|| self.is_done())
            .map_err(|error| error.prefixed("waiting for the GPU"))
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        if let Ok(_context) = self.gpu.enter() {
            // SAFETY: we own it. The driver defers the release while it is pending.
            _ = unsafe { cu!(cuEventDestroy_v2(self.raw())) };
        }
    }
}
