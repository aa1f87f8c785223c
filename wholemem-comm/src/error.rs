//! The one error type, which can travel between ranks.

use serde::{Deserialize, Serialize};
use std::fmt;

/// The result of a wholemem call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An id or a range lies outside the table.
    OutOfRange,
    /// An argument, or the content of a file, is wrong.
    InvalidInput,
    /// The memory could not be had.
    OutOfMemory,
    /// The ranks made different calls.
    Mismatch,
    /// Another thread is inside a collective call on the same group, or another job saves to the
    /// same folder.
    Busy,
    /// A wait reached its deadline.
    Timeout,
    /// A peer died, left or failed, or the link to it broke.
    PeerLost,
    /// An earlier failure left the group unusable.
    Poisoned,
    /// The user interrupted a wait.
    Interrupted,
    /// The operating system refused, or a file is missing or damaged.
    Io,
    /// CUDA, NVRTC or NCCL failed or is missing.
    Device,
    /// The topology, layout or location does not allow this.
    Unsupported,
}

/// An error: its kind, a message that names the cause, and the rank at fault where that is known.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Error {
    kind: ErrorKind,
    message: String,
    rank: Option<usize>,
    /// Every rank raised it at the same point, so the group is still in step.
    pub(crate) agreed: bool,
    /// It was read off the node's board, and names its rank already.
    pub(crate) from_board: bool,
    /// Its rank has left a block, such as a join, that this one is still in.
    pub(crate) left_block: bool,
}

impl Error {
    /// An error of this kind.
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self {
            kind,
            message: message.into(),
            rank: None,
            agreed: false,
            from_board: false,
            left_block: false,
        }
    }

    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// The rank that caused the error, where it can be known.
    pub fn rank(&self) -> Option<usize> {
        self.rank
    }

    #[doc(hidden)]
    pub fn tells_of_exit(&self) -> bool {
        self.left_block
    }

    #[doc(hidden)]
    pub fn blame(mut self, rank: usize) -> Self {
        self.rank = Some(rank);
        self
    }

    #[doc(hidden)]
    pub fn prefixed(mut self, context: impl fmt::Display) -> Self {
        self.message = format!("{context}: {}", self.message);
        self
    }

    pub(crate) fn suffixed(mut self, detail: impl fmt::Display) -> Self {
        self.message = format!("{}; {detail}", self.message);
        self
    }

    /// The failure of `rank`, as its peers report it. One that it blames on another stays as it is.
    pub(crate) fn into_remote(self, rank: usize) -> Self {
        if self.rank.is_some() {
            self
        } else {
            crate::error!(PeerLost, "rank {rank} failed: {self}").blame(rank)
        }
    }

    /// A copy that fits a fixed-size frame.
    pub(crate) fn brief(&self) -> Self {
        Self {
            message: shorten(&self.message, MAX_SHARED_MESSAGE),
            ..self.clone()
        }
    }
}

pub(crate) const MAX_SHARED_MESSAGE: usize = 600;

/// Cuts the middle out of a long text: paths come first in a message, and causes last.
pub(crate) fn shorten(text: &str, limit: usize) -> String {
    if text.len() <= limit {
        return text.to_owned();
    }
    let half = (limit - 3) / 2;
    let head = (0..=half)
        .rfind(|&at| text.is_char_boundary(at))
        .unwrap_or(0);
    let tail = (text.len() - half..)
        .find(|&at| text.is_char_boundary(at))
        .unwrap_or(text.len());
    format!("{}...{}", &text[..head], &text[tail..])
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

/// Builds an [`Error`]: `error!(InvalidInput, "{n} is too many")`.
#[macro_export]
macro_rules! error {
    ($kind:ident, $($message:tt)+) => {
        $crate::Error::new($crate::ErrorKind::$kind, format!($($message)+))
    };
}

/// Returns an [`Error`] unless the condition holds.
#[macro_export]
macro_rules! ensure {
    ($condition:expr, $kind:ident, $($message:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::error!($kind, $($message)+));
        }
    };
}

/// Turns another library's error into ours.
pub trait Context<T> {
    /// An error of `kind` that reads "`what`: cause".
    fn context(self, kind: ErrorKind, what: impl fmt::Display) -> Result<T>;
}

impl<T, E: fmt::Display> Context<T> for std::result::Result<T, E> {
    fn context(self, kind: ErrorKind, what: impl fmt::Display) -> Result<T> {
        self.map_err(|cause| Error::new(kind, format!("{what}: {cause}")))
    }
}
