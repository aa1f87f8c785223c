//! A block of shared memory on which the ranks of a node post notes and see each other fail.

use super::Handles;
use crate::channel::{decode, encode};
use crate::error::MAX_SHARED_MESSAGE;
use crate::{Context, Deadline, Error, ErrorKind, Result, ensure, error};
use memmap2::MmapRaw;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{MemfdFlags, ftruncate, memfd_create};
use rustix::process::{PidfdFlags, getpid, pidfd_open};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicU64, Ordering::*};

const FAILURE_BYTES: usize = MAX_SHARED_MESSAGE + 64;
const LEFT: u64 = 1;
const FAILED: u64 = 2;

/// The head of a rank's slot. Its last failure and two notes follow it; notes alternate, so that a
/// fast rank can post the next while a slow one still reads the last.
#[repr(C, align(128))]
struct Head {
    notes_posted: AtomicU64,
    note_lens: [AtomicU64; 2],
    calls_finished: AtomicU64,
    state: AtomicU64,
}

pub(crate) struct Board {
    memory: MmapRaw,
    note_bytes: usize,
    /// The group's ranks in this node, and our position among them.
    ranks: Vec<usize>,
    position: usize,
    /// A descriptor per peer that becomes readable when its process ends.
    lifelines: Vec<Option<OwnedFd>>,
}

impl Board {
    pub fn new(
        handles: &Handles,
        ranks: Vec<usize>,
        position: usize,
        note_bytes: usize,
        in_process: bool,
        deadline: &Deadline,
    ) -> Result<Self> {
        let create = || -> rustix::io::Result<OwnedFd> {
            let file = memfd_create("wholemem-board", MemfdFlags::CLOEXEC)?;
            ftruncate(&file, (ranks.len() * slot_bytes(note_bytes)) as u64)?;
            Ok(file)
        };
        let mine = (position == 0)
            .then(create)
            .transpose()
            .context(ErrorKind::Io, "creating shared memory")?;
        let file = handles
            .share(mine.as_ref().map(AsFd::as_fd), deadline)?
            .swap_remove(0);
        let file =
            file.ok_or_else(|| error!(PeerLost, "rank {} sent no shared memory", ranks[0]))?;
        let memory = MmapRaw::map_raw(&file).context(ErrorKind::Io, "mapping shared memory")?;
        // Kernels without pidfd leave a dead peer to the deadline.
        let lifeline = if in_process {
            None
        } else {
            pidfd_open(getpid(), PidfdFlags::empty()).ok()
        };
        let lifelines = handles.share(lifeline.as_ref().map(AsFd::as_fd), deadline)?;
        Ok(Self {
            memory,
            note_bytes,
            ranks,
            position,
            lifelines,
        })
    }

    fn at(&self, position: usize, offset: usize) -> *mut u8 {
        self.memory
            .as_mut_ptr()
            .wrapping_add(position * slot_bytes(self.note_bytes) + offset)
    }

    fn head(&self, position: usize) -> &Head {
        // SAFETY: slots are aligned, lie inside the mapping, and a head holds only atomics.
        unsafe { &*self.at(position, 0).cast() }
    }

    fn note(&self, position: usize, parity: usize) -> *mut u8 {
        self.at(
            position,
            size_of::<Head>() + FAILURE_BYTES + parity * self.note_bytes,
        )
    }

    /// Posts a note and returns every rank's, by position. This is also a barrier.
    pub fn all_gather(&self, note: &[u8], deadline: &Deadline) -> Result<Vec<Vec<u8>>> {
        ensure!(
            note.len() <= self.note_bytes,
            InvalidInput,
            "a note of {} bytes is too long",
            note.len()
        );
        let mine = self.head(self.position);
        let number = mine.notes_posted.load(Relaxed) + 1;
        let parity = number as usize % 2;
        // SAFETY: the note fits, and peers finished reading this half before they posted the last note.
        unsafe {
            self.note(self.position, parity)
                .copy_from_nonoverlapping(note.as_ptr(), note.len())
        };
        mine.note_lens[parity].store(note.len() as u64, Relaxed);
        mine.notes_posted.store(number, Release);

        let positions = || 0..self.ranks.len();
        let absent = || positions().filter(|&p| self.head(p).notes_posted.load(Acquire) < number);
        deadline
            .until(|| Ok(absent().next().is_none()))
            .map_err(|error| {
                let ranks: Vec<usize> = absent().map(|p| self.ranks[p]).collect();
                match ranks[..] {
                    _ if error.kind() != ErrorKind::Timeout || error.from_board => error,
                    [] => error,
                    [rank] => error
                        .blame(rank)
                        .prefixed(format_args!("waiting for rank {rank}")),
                    [rank, ..] => error
                        .blame(rank)
                        .prefixed(format_args!("waiting for ranks {ranks:?}")),
                }
            })?;
        let read = |p: usize| {
            let len = (self.head(p).note_lens[parity].load(Relaxed) as usize).min(self.note_bytes);
            // SAFETY: its writer has posted it, and cannot overwrite it before we post our next note.
            unsafe { std::slice::from_raw_parts(self.note(p, parity), len) }.to_vec()
        };
        Ok(positions().map(read).collect())
    }

    pub fn finish_call(&self, call: u64) {
        self.head(self.position).calls_finished.store(call, Release);
    }

    pub fn leave(&self) {
        _ = self
            .head(self.position)
            .state
            .compare_exchange(0, LEFT, Release, Relaxed);
    }

    /// Tells the node of this rank's failure. The caller sees to it that this happens once.
    pub fn fail(&self, error: &Error) {
        let bytes = encode(&error.brief()).unwrap_or_default();
        let len = bytes.len().min(FAILURE_BYTES);
        // SAFETY: it fits, and peers read it only after the store below.
        unsafe {
            self.at(self.position, size_of::<Head>())
                .copy_from_nonoverlapping(bytes.as_ptr(), len)
        };
        self.head(self.position).state.store(FAILED, Release);
    }

    /// Fails if a rank of the node will never finish `call`. One that finished it may come and go.
    pub fn check_peers(&self, call: u64) -> Result<()> {
        let mut found = None;
        for (position, &rank) in self.ranks.iter().enumerate() {
            let dead = self.lifelines[position].as_ref().is_some_and(|lifeline| {
                poll(
                    &mut [PollFd::new(lifeline, PollFlags::IN)],
                    Some(&Timespec::default()),
                ) == Ok(1)
            });
            let head = self.head(position);
            let state = head.state.load(Acquire);
            if head.calls_finished.load(Acquire) >= call {
                continue;
            }
            if state == FAILED {
                // SAFETY: the failure was written once, before the state that we have seen.
                let bytes = unsafe {
                    std::slice::from_raw_parts(self.at(position, size_of::<Head>()), FAILURE_BYTES)
                };
                found = found.or(Some(decode::<Error>(bytes)?.into_remote(rank)));
            } else if dead || state == LEFT {
                // A rank that is gone is the cause of the others' failures, so it comes first.
                let how = if state == LEFT {
                    "has left the group"
                } else {
                    "has died"
                };
                found = Some(error!(PeerLost, "rank {rank} {how}").blame(rank));
                break;
            }
        }
        found.map_or(Ok(()), |mut error| {
            error.from_board = true;
            Err(error)
        })
    }
}

fn slot_bytes(note_bytes: usize) -> usize {
    (size_of::<Head>() + FAILURE_BYTES + 2 * note_bytes).next_multiple_of(align_of::<Head>())
}
