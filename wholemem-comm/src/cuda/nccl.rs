//! Device rows over NCCL.
//!
//! The calls are resolved by hand: torch ships the library only as `libnccl.so.2`, a name that cudarc
//! does not try. Communicators are non-blocking, which gives every wait a deadline and makes abort safe.

use super::{Gpu, Stream};
use crate::{Call, Context, Deadline, Error, ErrorKind, Message, Result, ensure, error};
use cudarc::nccl::sys::{ncclComm_t, ncclDataType_t, ncclResult_t, ncclUniqueId};
use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::sync::OnceLock;
use std::time::Duration;

const MIN_VERSION: c_int = 21_800;
const IN_PROGRESS: c_int = ncclResult_t::ncclInProgress as c_int;
const FLUSH_FOR: Duration = Duration::from_secs(2);

/// `ncclConfig_t` as of NCCL 2.14. Later versions read `size` bytes and default the rest.
#[repr(C)]
struct Config {
    size: usize,
    magic: c_uint,
    version: c_uint,
    blocking: c_int,
    /// The struct's padding, which later versions read as `cgaClusterSize`.
    undefined: c_int,
}

macro_rules! api {
    ($($name:ident($($argument:ty),*) -> $output:ty;)*) => {
        #[allow(non_snake_case)]
        struct Api { $($name: unsafe extern "C" fn($($argument),*) -> $output,)* _library: libloading::Library }

        impl Api {
            fn load() -> Result<Self, libloading::Error> {
                // SAFETY: the signatures are those of nccl.h, and the library is kept loaded. The
                // loader returns the copy that the process has already, if there is one.
                unsafe {
                    let library = libloading::Library::new("libnccl.so.2")?;
                    Ok(Self { $($name: *library.get(stringify!($name))?,)* _library: library })
                }
            }
        }
    };
}

api! {
    ncclGetVersion(*mut c_int) -> c_int;
    ncclGetErrorString(c_int) -> *const c_char;
    ncclGetUniqueId(*mut ncclUniqueId) -> c_int;
    ncclCommInitRankConfig(*mut ncclComm_t, c_int, ncclUniqueId, c_int, *mut Config) -> c_int;
    ncclCommGetAsyncError(ncclComm_t, *mut c_int) -> c_int;
    ncclCommFinalize(ncclComm_t) -> c_int;
    ncclCommAbort(ncclComm_t) -> c_int;
    ncclGroupStart() -> c_int;
    ncclGroupEnd() -> c_int;
    ncclSend(*const c_void, usize, ncclDataType_t, c_int, ncclComm_t, *mut c_void) -> c_int;
    ncclRecv(*mut c_void, usize, ncclDataType_t, c_int, ncclComm_t, *mut c_void) -> c_int;
}

impl Api {
    fn get() -> Result<&'static Self> {
        static API: OnceLock<Api> = OnceLock::new();
        if let Some(api) = API.get() {
            return Ok(api);
        }
        let api =
            Self::load().context(ErrorKind::Device, "NCCL (libnccl.so.2) could not be loaded")?;
        Ok(API.get_or_init(|| api))
    }

    /// Whether the operation that returned `code` has finished.
    fn check(&self, code: c_int) -> Result<bool> {
        if code == 0 || code == IN_PROGRESS {
            return Ok(code == 0);
        }
        // SAFETY: NCCL returns a static string for any code.
        let text = unsafe { CStr::from_ptr((self.ncclGetErrorString)(code)) }.to_string_lossy();
        let remote = code == ncclResult_t::ncclRemoteError as c_int;
        Err(Error::new(
            if remote {
                ErrorKind::PeerLost
            } else {
                ErrorKind::Device
            },
            format!("NCCL: {text}"),
        ))
    }
}

/// The version of the NCCL library, as 10000 × major + 100 × minor + patch.
pub fn version() -> Result<i32> {
    let (api, mut version) = (Api::get()?, 0);
    // SAFETY: writes one integer.
    api.check(unsafe { (api.ncclGetVersion)(&mut version) })?;
    Ok(version)
}

/// NCCL refuses two ranks on one GPU unless they claim to be on different hosts.
fn pose_as_separate_hosts(one_machine: bool) {
    let host = format!(
        "wholemem-{}-{}",
        rustix::system::uname().nodename().to_string_lossy(),
        std::process::id()
    );
    let mut settings = vec![("NCCL_HOSTID", host.as_str())];
    if one_machine {
        settings.extend([("NCCL_SOCKET_IFNAME", "lo"), ("NCCL_IB_DISABLE", "1")]);
    }
    for (name, value) in settings
        .into_iter()
        .filter(|(name, _)| std::env::var_os(name).is_none())
    {
        // SAFETY: Rust's own readers take the same lock. A C thread reading the environment just now
        // could race, but NCCL has no other way to be told; launchers avoid this by setting the three.
        unsafe { std::env::set_var(name, value) };
    }
}

pub(crate) struct Nccl {
    api: &'static Api,
    gpu: &'static Gpu,
    communicator: ncclComm_t,
}

// SAFETY: a communicator may be used from any thread, one at a time, which its mutex ensures.
unsafe impl Send for Nccl {}

impl Nccl {
    pub fn connect(call: &Call, gpu: &'static Gpu) -> Result<Self> {
        let (comm, _context) = (call.comm(), gpu.enter()?);
        if comm.topology().gpu_shared {
            pose_as_separate_hosts(comm.topology().machines.sets().len() == 1);
        }
        let mut id = ncclUniqueId { internal: [0; 128] };
        let api = call.settle(Api::get().and_then(|api| {
            let version = version()?;
            ensure!(
                version >= MIN_VERSION,
                Device,
                "NCCL {version} is too old; 2.18 is needed"
            );
            if comm.rank() == 0 {
                // SAFETY: writes the id.
                api.check(unsafe { (api.ncclGetUniqueId)(&mut id) })?;
            }
            Ok(api)
        }))?;
        let ids = call.all_gather(&id.internal.to_vec())?;
        id.internal
            .iter_mut()
            .zip(&ids[0])
            .for_each(|(ours, first)| *ours = *first);

        let mut config = Config {
            size: size_of::<Config>(),
            magic: 0xcafe_beef,
            version: 21_400,
            blocking: 0,
            undefined: c_int::MIN,
        };
        let mut nccl = Self {
            api,
            gpu,
            communicator: std::ptr::null_mut(),
        };
        let (size, rank) = (comm.size() as c_int, comm.rank() as c_int);
        // SAFETY: the handle is written, and the configuration copied, before the call returns.
        api.check(unsafe {
            (api.ncclCommInitRankConfig)(&mut nccl.communicator, size, id, rank, &mut config)
        })?;
        match call.deadline().until(|| nccl.ready()) {
            Ok(()) => Ok(nccl),
            Err(error) => {
                nccl.abort();
                Err(error.prefixed("starting NCCL"))
            }
        }
    }

    /// Whether the last call has been issued in full. It also reports errors of running transfers.
    pub fn ready(&self) -> Result<bool> {
        let mut state = 0;
        // SAFETY: the communicator is live, and the call writes one integer.
        self.api
            .check(unsafe { (self.api.ncclCommGetAsyncError)(self.communicator, &mut state) })?;
        self.api.check(state)
    }

    /// Queues one all-to-all on `stream`, and returns once its kernel is in the stream.
    ///
    /// # Safety
    /// The messages are device memory that stays valid until the stream has passed them.
    pub unsafe fn exchange(
        &self,
        sends: &[Message],
        receives: &[Message],
        stream: Stream,
        deadline: &Deadline,
    ) -> Result<()> {
        let (api, bytes, _context) = (self.api, ncclDataType_t::ncclUint8, self.gpu.enter()?);
        let (communicator, stream) = (self.communicator, stream.raw().cast());
        if sends.iter().chain(receives).all(|message| message.len == 0) {
            return Ok(());
        }
        let mut codes = Vec::new();
        // SAFETY: the caller vouches for the memory. The group is closed whatever fails inside it.
        unsafe {
            api.check((api.ncclGroupStart)())?;
            for (at, len, peer) in parts(sends) {
                codes.push((api.ncclSend)(
                    at as _,
                    len,
                    bytes,
                    peer,
                    communicator,
                    stream,
                ));
            }
            for (at, len, peer) in parts(receives) {
                codes.push((api.ncclRecv)(
                    at as _,
                    len,
                    bytes,
                    peer,
                    communicator,
                    stream,
                ));
            }
            codes.push((api.ncclGroupEnd)());
        }
        codes
            .into_iter()
            .try_for_each(|code| api.check(code).map(drop))?;
        deadline.until(|| self.ready())
    }

    /// A finished send may still sit in NCCL's buffers, and an abort would lose it.
    pub fn flush_and_close(self) {
        if let Ok(_context) = self.gpu.enter() {
            // SAFETY: the communicator is live.
            let started = self
                .api
                .check(unsafe { (self.api.ncclCommFinalize)(self.communicator) });
            _ = started.and_then(|_| Deadline::after(FLUSH_FOR).until(|| self.ready()));
        }
        self.abort();
    }

    /// Ends running kernels and frees the communicator. The abort itself waits for the whole GPU, which
    /// another library's kernel may hold, so it runs on a thread that we can leave behind.
    pub fn abort(self) {
        let worker = std::thread::Builder::new().spawn(move || {
            let nccl = self;
            if let Ok(_context) = nccl.gpu.enter() {
                // SAFETY: the communicator is live, and this is its last use.
                unsafe { (nccl.api.ncclCommAbort)(nccl.communicator) };
            }
        });
        let outcome = worker.map_err(|cause| error!(Io, "{cause}"));
        if let Err(error) =
            outcome.and_then(|w| Deadline::after(5 * FLUSH_FOR).until(|| Ok(w.is_finished())))
        {
            tracing::warn!(%error, "NCCL did not shut down");
        }
    }
}

/// The address, length and peer of each message that is not empty.
fn parts(messages: &[Message]) -> impl Iterator<Item = (u64, usize, c_int)> {
    messages
        .iter()
        .filter(|m| m.len > 0)
        .map(|m| (m.address, m.len, m.peer as c_int))
}
