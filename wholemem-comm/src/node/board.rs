//! A block of shared memory on which the ranks of a node post notes and see each other fail.
//!
//! Each rank writes only to its own slot, which holds a header, its failure and two notes. Its
//! notes use the two buffers in turn, so a fast rank can post the next note while a slow one still
//! reads the last.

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

// The states of a rank.
const RUNNING: u64 = 0;
const LEFT: u64 = 1;
const FAILED: u64 = 2;

/// The start of a rank's slot.
#[repr(C, align(128))]
struct Header {
    notes_posted: AtomicU64,
    note_lens: [AtomicU64; 2],
    calls_finished: AtomicU64,
    state: AtomicU64,
}

fn slot_bytes(note_bytes: usize) -> usize {
    let used = size_of::<Header>() + FAILURE_BYTES + 2 * note_bytes;
    used.next_multiple_of(align_of::<Header>())
}

fn create_shared_memory(bytes: usize) -> rustix::io::Result<OwnedFd> {
    let file = memfd_create("wholemem-board", MemfdFlags::CLOEXEC)?;
    ftruncate(&file, bytes as u64)?;
    Ok(file)
}

pub(crate) struct Board {
    memory: MmapRaw,
    note_bytes: usize,
    /// The group's ranks in this node. A rank's index here is its position.
    ranks: Vec<usize>,
    own_position: usize,
    /// For each position, a descriptor that becomes readable when that process ends.
    pidfds: Vec<Option<OwnedFd>>,
}

impl Board {
    pub fn new(
        handles: &Handles,
        ranks: Vec<usize>,
        own_position: usize,
        note_bytes: usize,
        in_process: bool,
        deadline: &Deadline,
    ) -> Result<Self> {
        let own_file = if own_position == 0 {
            let bytes = ranks.len() * slot_bytes(note_bytes);
            Some(create_shared_memory(bytes).context(ErrorKind::Io, "creating shared memory")?)
        } else {
            None
        };
        let files = handles.share(own_file.as_ref().map(AsFd::as_fd), deadline)?;
        let Some(file) = &files[0] else {
            return Err(error!(PeerLost, "rank {} sent no shared memory", ranks[0]));
        };
        let memory = MmapRaw::map_raw(file).context(ErrorKind::Io, "mapping shared memory")?;

        // On a kernel without pidfds, only the deadline reveals a dead peer.
        let own_pidfd = if in_process {
            None
        } else {
            pidfd_open(getpid(), PidfdFlags::empty()).ok()
        };
        let pidfds = handles.share(own_pidfd.as_ref().map(AsFd::as_fd), deadline)?;
        Ok(Self {
            memory,
            note_bytes,
            ranks,
            own_position,
            pidfds,
        })
    }

    fn slot(&self, position: usize) -> *mut u8 {
        let offset = position * slot_bytes(self.note_bytes);
        self.memory.as_mut_ptr().wrapping_add(offset)
    }

    fn header(&self, position: usize) -> &Header {
        // SAFETY: slots are aligned, lie inside the mapping, and a header holds only atomics.
        unsafe { &*self.slot(position).cast() }
    }

    fn own_header(&self) -> &Header {
        self.header(self.own_position)
    }

    fn failure_buffer(&self, position: usize) -> *mut u8 {
        self.slot(position).wrapping_add(size_of::<Header>())
    }

    fn note_buffer(&self, position: usize, parity: usize) -> *mut u8 {
        let offset = size_of::<Header>() + FAILURE_BYTES + parity * self.note_bytes;
        self.slot(position).wrapping_add(offset)
    }

    /// Posts a note and returns every rank's, by position. This is also a barrier.
    pub fn all_gather(&self, note: &[u8], deadline: &Deadline) -> Result<Vec<Vec<u8>>> {
        ensure!(
            note.len() <= self.note_bytes,
            InvalidInput,
            "a note of {} bytes is too long",
            note.len()
        );
        let header = self.own_header();
        let number = header.notes_posted.load(Relaxed) + 1;
        let parity = number as usize % 2;
        let buffer = self.note_buffer(self.own_position, parity);
        // SAFETY: the note fits, and peers finished reading this buffer before they posted their
        // last notes.
        unsafe { buffer.copy_from_nonoverlapping(note.as_ptr(), note.len()) };
        header.note_lens[parity].store(note.len() as u64, Relaxed);
        header.notes_posted.store(number, Release);

        deadline
            .until(|| Ok(self.late_ranks(number).next().is_none()))
            .map_err(|error| self.blame_late_ranks(error, number))?;

        let mut notes = Vec::with_capacity(self.ranks.len());
        for position in 0..self.ranks.len() {
            let buffer = self.note_buffer(position, parity);
            let len = self.header(position).note_lens[parity].load(Relaxed) as usize;
            // SAFETY: its writer has posted it, and cannot overwrite it before we post our next
            // note.
            let note = unsafe { std::slice::from_raw_parts(buffer, len.min(self.note_bytes)) };
            notes.push(note.to_vec());
        }
        Ok(notes)
    }

    /// The ranks that have not yet posted their note of this `number`.
    fn late_ranks(&self, number: u64) -> impl Iterator<Item = usize> {
        (0..self.ranks.len())
            .filter(move |&position| self.header(position).notes_posted.load(Acquire) < number)
            .map(|position| self.ranks[position])
    }

    /// Adds to a timeout the ranks that it was waiting for.
    fn blame_late_ranks(&self, error: Error, number: u64) -> Error {
        if error.kind() != ErrorKind::Timeout || error.from_board {
            return error;
        }
        let ranks: Vec<usize> = self.late_ranks(number).collect();
        let context = match ranks[..] {
            [] => return error,
            [rank] => format!("waiting for rank {rank}"),
            _ => format!("waiting for ranks {ranks:?}"),
        };
        error.blame(ranks[0]).prefixed(context)
    }

    pub fn finish_call(&self, call: u64) {
        self.own_header().calls_finished.store(call, Release);
    }

    /// Tells the node that this rank has left, unless it has failed already.
    pub fn leave(&self) {
        let state = &self.own_header().state;
        _ = state.compare_exchange(RUNNING, LEFT, Release, Relaxed);
    }

    /// Tells the node of this rank's failure. It must be called at most once.
    pub fn fail(&self, error: &Error) {
        let bytes = encode(&error.brief()).unwrap_or_default();
        let len = bytes.len().min(FAILURE_BYTES);
        let buffer = self.failure_buffer(self.own_position);
        // SAFETY: it fits, and peers read it only after the store below.
        unsafe { buffer.copy_from_nonoverlapping(bytes.as_ptr(), len) };
        self.own_header().state.store(FAILED, Release);
    }

    /// Fails if a rank of the node will never finish `call`. A rank that has finished it is free to
    /// leave.
    pub fn check_peers(&self, call: u64) -> Result<()> {
        let Some(mut error) = self.find_failure(call)? else {
            return Ok(());
        };
        error.from_board = true;
        Err(error)
    }

    /// A rank that is gone causes the failures of the others, so it is reported in their place.
    fn find_failure(&self, call: u64) -> Result<Option<Error>> {
        let mut first_failure = None;
        for (position, &rank) in self.ranks.iter().enumerate() {
            // The call count is read last, or a rank could finish and go between the reads.
            let has_died = self.has_died(position);
            let header = self.header(position);
            let state = header.state.load(Acquire);
            if header.calls_finished.load(Acquire) >= call {
                continue;
            }
            if state == FAILED {
                let buffer = self.failure_buffer(position);
                // SAFETY: the failure was written once, before the state that we have seen.
                let bytes = unsafe { std::slice::from_raw_parts(buffer, FAILURE_BYTES) };
                let failure: Error = decode(bytes)?;
                first_failure.get_or_insert(failure.into_remote(rank));
            } else if state == LEFT {
                let error = error!(PeerLost, "rank {rank} has left the group");
                return Ok(Some(error.blame(rank)));
            } else if has_died {
                let error = error!(PeerLost, "rank {rank} has died");
                return Ok(Some(error.blame(rank)));
            }
        }
        Ok(first_failure)
    }

    pub fn has_died(&self, position: usize) -> bool {
        let Some(pidfd) = &self.pidfds[position] else {
            return false;
        };
        let no_wait = Timespec::default();
        poll(&mut [PollFd::new(pidfd, PollFlags::IN)], Some(&no_wait)) == Ok(1)
    }
}
