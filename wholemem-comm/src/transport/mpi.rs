//! Host bytes over MPI. Only non-blocking calls are used, so that every wait has a deadline.

use super::{Message, Transport};
use crate::{Deadline, Helper, Process, Result, ensure, error};
use mpi::ffi;
use parking_lot::Mutex;
use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// MPI runs at the level "serialized": any thread may call, one at a time.
static LIBRARY: Mutex<()> = Mutex::new(());
/// Requests were abandoned, so finalizing could wait for ever.
static ABANDONED: AtomicBool = AtomicBool::new(false);
/// Set when we, not the program, initialized MPI.
static OWNER: OnceLock<(Process, Deadline)> = OnceLock::new();

unsafe extern "C" {
    fn on_exit(hook: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
}

/// Makes one MPI call under the lock, and checks its code.
macro_rules! call {
    ($name:ident($($argument:expr),*)) => {{
        let _serialized = LIBRARY.lock();
        // SAFETY: every use passes live handles and out-parameters, and buffers that
        // `Transport::exchange`'s caller vouches for.
        let code = unsafe { ffi::$name($($argument),*) };
        if code == 0 { Ok(()) } else { Err(error!(PeerLost, "{} failed with code {code}", stringify!($name))) }
    }};
}

/// A duplicate of `MPI_COMM_WORLD`.
pub struct Mpi {
    communicator: ffi::MPI_Comm,
    rank: usize,
    size: usize,
}

// SAFETY: the handle is only used under `LIBRARY`.
unsafe impl Send for Mpi {}
// SAFETY: as above.
unsafe impl Sync for Mpi {}

impl Mpi {
    /// Joins the world, initializing MPI unless the program has. If it does, it finalizes MPI at exit.
    pub fn world(deadline: &Deadline) -> Result<Self> {
        initialize(deadline)?;
        let (mut rank, mut size) = (0, 0);
        call!(MPI_Comm_rank(ffi::RSMPI_COMM_WORLD, &mut rank))?;
        call!(MPI_Comm_size(ffi::RSMPI_COMM_WORLD, &mut size))?;
        for variable in ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE"] {
            let launched = std::env::var(variable)
                .ok()
                .and_then(|n| n.parse().ok())
                .unwrap_or(size);
            ensure!(
                launched == size,
                Unsupported,
                "the launcher started {launched} ranks ({variable}) but MPI sees {size}: \
                 use the mpirun of the MPI library that this program was built with"
            );
        }
        // MPI may write the handle until the request completes, so it is leaked on failure.
        // SAFETY: reads a constant of the library.
        let duplicate = Box::leak(Box::new(unsafe { ffi::RSMPI_COMM_NULL }));
        let mut request = null_request();
        call!(MPI_Comm_idup(
            ffi::RSMPI_COMM_WORLD,
            duplicate,
            &mut request
        ))?;
        deadline
            .until(|| finished(&mut request))
            .inspect_err(|_| ABANDONED.store(true, Relaxed))?;
        call!(MPI_Comm_set_errhandler(
            *duplicate,
            ffi::RSMPI_ERRORS_RETURN
        ))?;
        Ok(Self {
            communicator: *duplicate,
            rank: rank as usize,
            size: size as usize,
        })
    }

    fn start_and_wait(
        &self,
        sends: &[Message],
        receives: &[Message],
        deadline: &Deadline,
    ) -> Result<()> {
        let mut requests = Vec::with_capacity(sends.len() + receives.len());
        for (message, sending) in receives
            .iter()
            .map(|m| (m, false))
            .chain(sends.iter().map(|m| (m, true)))
        {
            let len = c_int::try_from(message.len)
                .map_err(|_| error!(InvalidInput, "a message exceeds 2 GiB"))?;
            let (peer, tag, bytes) = (
                message.peer as c_int,
                message.tag as c_int,
                message.address as *mut c_void,
            );
            let mut request = null_request();
            if sending {
                call!(MPI_Isend(
                    bytes,
                    len,
                    ffi::RSMPI_UINT8_T,
                    peer,
                    tag,
                    self.communicator,
                    &mut request
                ))
            } else {
                call!(MPI_Irecv(
                    bytes,
                    len,
                    ffi::RSMPI_UINT8_T,
                    peer,
                    tag,
                    self.communicator,
                    &mut request
                ))
            }
            .map_err(|e| e.blame(message.peer))?;
            requests.push((message.peer, request));
        }
        // Testing one request drives all of them.
        requests.iter_mut().try_for_each(|(peer, request)| {
            deadline.until(|| finished(request)).map_err(|e| {
                if e.rank().is_some() {
                    e
                } else {
                    e.blame(*peer)
                }
            })
        })
    }
}

fn null_request() -> ffi::MPI_Request {
    // SAFETY: reads a constant of the library.
    unsafe { ffi::RSMPI_REQUEST_NULL }
}

fn finished(request: &mut ffi::MPI_Request) -> Result<bool> {
    let mut flag = 0;
    // Each test moves only a fragment of a large message, so test often between two sleeps.
    for _ in 0..8 {
        call!(MPI_Test(request, &mut flag, ffi::RSMPI_STATUS_IGNORE))?;
        if flag != 0 {
            break;
        }
    }
    Ok(flag != 0)
}

fn initialize(deadline: &Deadline) -> Result<()> {
    // SAFETY: reads constants of the library.
    let (serialized, multiple) =
        unsafe { (ffi::RSMPI_THREAD_SERIALIZED, ffi::RSMPI_THREAD_MULTIPLE) };
    let (mut initialized, mut finalized, mut level) = (0, 0, 0);
    call!(MPI_Finalized(&mut finalized))?;
    ensure!(finalized == 0, Unsupported, "MPI has been finalized");
    call!(MPI_Initialized(&mut initialized))?;
    if initialized == 0 {
        // A prefetch polls on a thread of its own, beside any MPI calls of the program.
        call!(MPI_Init_thread(
            null_mut(),
            null_mut(),
            multiple,
            &mut level
        ))?;
        OWNER.get_or_init(|| (Process::current(), deadline.clone()));
        // SAFETY: the hook is a plain function that ignores its argument.
        unsafe { on_exit(finalize, null_mut()) };
    }
    call!(MPI_Query_thread(&mut level))?;
    ensure!(
        level >= serialized,
        Unsupported,
        "initialize MPI with MPI_THREAD_SERIALIZED or above"
    );
    Ok(())
}

/// `MPI_Finalize` has no deadline, so it runs only once every rank is known to be about to call it.
/// A rank that exits without it makes the launcher end the job.
extern "C" fn finalize(status: c_int, _: *mut c_void) {
    let Some((process, deadline)) = OWNER.get() else {
        return;
    };
    // A prefetch that nobody waited for still calls MPI.
    if status != 0
        || process.forked()
        || Helper::await_all(deadline).is_err()
        || ABANDONED.load(Relaxed)
    {
        return;
    }
    let mut request = null_request();
    let arrived = call!(MPI_Ibarrier(ffi::RSMPI_COMM_WORLD, &mut request));
    if arrived
        .and_then(|()| deadline.until(|| finished(&mut request)))
        .is_ok()
    {
        _ = call!(MPI_Finalize());
    }
}

impl Transport for Mpi {
    fn name(&self) -> &'static str {
        "MPI"
    }

    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.size
    }

    unsafe fn exchange(
        &self,
        sends: &[Message],
        receives: &[Message],
        deadline: &Deadline,
    ) -> Result<()> {
        self.start_and_wait(sends, receives, deadline)
            .inspect_err(|_| ABANDONED.store(true, Relaxed))
    }

    /// A transfer that has begun cannot be cancelled.
    fn keeps_buffers_on_failure(&self) -> bool {
        true
    }
}
