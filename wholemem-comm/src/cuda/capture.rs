//! Working while a CUDA graph is being captured.

use super::{Stream, driver_version, sys};
use crate::{Result, cu};
use std::ffi::c_void;
use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::ptr::{null, null_mut};

/// While it lives, this thread may query events and free memory although some thread is capturing
/// a graph. By default the driver would refuse those calls, and invalidate the capture.
pub struct RelaxedCapture {
    previous: sys::CUstreamCaptureMode,
    _this_thread: PhantomData<*const ()>,
}

impl RelaxedCapture {
    /// Relaxes this thread's mode.
    pub fn enter() -> Result<Self> {
        let mut mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: swaps one value.
        unsafe { cu!(cuThreadExchangeStreamCaptureMode(&mut mode)) }?;
        Ok(Self {
            previous: mode,
            _this_thread: PhantomData,
        })
    }
}

impl Drop for RelaxedCapture {
    fn drop(&mut self) {
        // SAFETY: swaps one value.
        _ = unsafe { cu!(cuThreadExchangeStreamCaptureMode(&mut self.previous)) };
    }
}

/// The first driver with `cuStreamGetCaptureInfo_v3`.
const MIN_DRIVER_FOR_CAPTURE_INFO: i32 = 12_030;

/// A value that a graph owns.
type GraphValue = Box<dyn Send>;

/// The driver calls this on a thread where CUDA must not be used, so a new thread drops the value.
/// If none can be started, the value is leaked.
extern "C" fn release(pointer: *mut c_void) {
    // SAFETY: `keep_with_graph` made the pointer from this box, and the driver passes it back once.
    let value = unsafe { Box::from_raw(pointer.cast::<GraphValue>()) };
    let value = ManuallyDrop::new(value);
    _ = std::thread::Builder::new().spawn(move || drop(ManuallyDrop::into_inner(value)));
}

impl Stream {
    /// Whether the driver lets [`Stream::keep_with_graph`] keep anything.
    pub fn graphs_can_keep() -> Result<bool> {
        Ok(driver_version()? >= MIN_DRIVER_FOR_CAPTURE_INFO)
    }

    /// Keeps `value` for as long as the graph that this stream is capturing can be replayed.
    /// With a driver for CUDA 12.2, the value is dropped at once.
    pub fn keep_with_graph(self, value: impl Send + 'static) -> Result<()> {
        if !Self::graphs_can_keep()? {
            return Ok(());
        }
        let _context = self.gpu().enter()?;
        let mut status = sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        let mut graph = null_mut();
        let mut nodes = null();
        let mut edges = null();
        let mut count = 0;
        let mut id = 0;
        // SAFETY: the stream is live, and the call writes to the locals.
        unsafe {
            cu!(cuStreamGetCaptureInfo_v3(
                self.raw(),
                &mut status,
                &mut id,
                &mut graph,
                &mut nodes,
                &mut edges,
                &mut count
            ))
        }?;

        let value: GraphValue = Box::new(value);
        let pointer = Box::into_raw(Box::new(value));
        let mut object = null_mut();
        let no_sync = sys::CUuserObject_flags::CU_USER_OBJECT_NO_DESTRUCTOR_SYNC as u32;
        let move_reference = sys::CUuserObjectRetain_flags::CU_GRAPH_USER_OBJECT_MOVE as u32;
        // SAFETY: the object owns the box, and the graph takes over its only reference.
        unsafe {
            cu!(cuUserObjectCreate(
                &mut object,
                pointer.cast(),
                Some(release),
                1,
                no_sync
            ))?;
            cu!(cuGraphRetainUserObject(graph, object, 1, move_reference))
        }
    }
}
