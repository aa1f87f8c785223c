//! Runs many small reads at once: through io_uring, or on threads where the system refuses that.

use crate::memory::SpanMut;
use io_uring::{IoUring, opcode, squeue, types::Fd};
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::slice::Chunks;
use std::sync::Arc;
use std::thread;

/// The most reads in flight on one ring.
const RING_DEPTH: usize = 256;
const MAX_RINGS: usize = 4;
const MAX_THREADS: usize = 64;
/// Fewer reads do not pay for another ring.
const READS_PER_RING: usize = 4 * RING_DEPTH;
/// Fewer reads do not pay for another thread.
const READS_PER_THREAD: usize = 16;

pub(super) struct Read {
    /// An index into the list of files.
    pub file: usize,
    pub offset: u64,
    pub to: SpanMut<u8>,
}

/// An error holds the index of the file that failed, and the cause.
type ReadResult = Result<(), (usize, io::Error)>;

impl Read {
    fn run_blocking(&self, files: &[Arc<File>]) -> ReadResult {
        let file = &files[self.file];
        let result = self
            .to
            .on_host()
            .write(|to| file.read_exact_at(to, self.offset));
        result.map_err(|cause| (self.file, cause))
    }

    /// This read as an entry for a ring, which hands `index` back on completion.
    fn ring_entry(&self, files: &[Arc<File>], index: usize) -> squeue::Entry {
        let descriptor = Fd(files[self.file].as_raw_fd());
        let buffer = self.to.address() as *mut u8;
        opcode::Read::new(descriptor, buffer, self.to.len() as u32)
            .offset(self.offset)
            .build()
            .user_data(index as u64)
    }
}

pub(super) fn read_all(files: &[Arc<File>], reads: &[Read]) -> ReadResult {
    let mut jobs = Vec::new();
    for share in split_evenly(reads, READS_PER_RING, MAX_RINGS) {
        let Ok(ring) = IoUring::new(RING_DEPTH as u32) else {
            return read_on_threads(files, reads);
        };
        jobs.push(move || read_on_ring(ring, files, share));
    }
    run_in_parallel(jobs)
}

fn read_on_threads(files: &[Arc<File>], reads: &[Read]) -> ReadResult {
    let mut jobs = Vec::new();
    for share in split_evenly(reads, READS_PER_THREAD, MAX_THREADS) {
        jobs.push(move || read_one_by_one(files, share));
    }
    run_in_parallel(jobs)
}

fn read_one_by_one(files: &[Arc<File>], reads: &[Read]) -> ReadResult {
    for read in reads {
        read.run_blocking(files)?;
    }
    Ok(())
}

/// Splits `reads` among workers: one for every `per_worker` reads, up to `max_workers`.
fn split_evenly(reads: &[Read], per_worker: usize, max_workers: usize) -> Chunks<'_, Read> {
    let workers = reads.len().div_ceil(per_worker).clamp(1, max_workers);
    let share_len = reads.len().div_ceil(workers).max(1);
    reads.chunks(share_len)
}

/// Runs the first job on this thread, and each other job on a thread of its own.
fn run_in_parallel(jobs: Vec<impl FnOnce() -> ReadResult + Send>) -> ReadResult {
    let mut jobs = jobs.into_iter();
    let Some(first_job) = jobs.next() else {
        return Ok(());
    };
    // The failure of a thread belongs to no file, so it is reported against the first.
    thread::scope(|scope| {
        let mut threads = Vec::new();
        for job in jobs {
            match thread::Builder::new().spawn_scoped(scope, job) {
                Ok(thread) => threads.push(thread),
                Err(cause) => return Err((0, cause)),
            }
        }
        first_job()?;
        for thread in threads {
            match thread.join() {
                Ok(result) => result?,
                Err(_) => return Err((0, io::Error::other("a reader panicked"))),
            }
        }
        Ok(())
    })
}

fn read_on_ring(mut ring: IoUring, files: &[Arc<File>], reads: &[Read]) -> ReadResult {
    let mut next = 0;
    let mut in_flight = 0;
    let mut incomplete = Vec::new();
    while next < reads.len() || in_flight > 0 {
        while next < reads.len() && in_flight < RING_DEPTH {
            let entry = reads[next].ring_entry(files, next);
            // SAFETY: the file and the buffer outlive the outer loop, which ends only when the
            // kernel has no read in flight.
            let pushed = unsafe { ring.submission().push(&entry) };
            if pushed.is_err() {
                break;
            }
            next += 1;
            in_flight += 1;
        }

        if let Err(cause) = ring.submit_and_wait(in_flight.min(RING_DEPTH / 4)) {
            // The ring can be abandoned only if the kernel is writing to none of the buffers.
            let none_submitted = ring.submission().len() == in_flight;
            if none_submitted && cause.kind() != io::ErrorKind::Interrupted {
                return read_on_threads(files, reads);
            }
        }

        for completion in ring.completion() {
            let read = &reads[completion.user_data() as usize];
            if completion.result() as usize != read.to.len() {
                incomplete.push(read);
            }
            in_flight -= 1;
        }
    }
    // A blocking read completes a short one, or tells why it failed.
    for read in incomplete {
        read.run_blocking(files)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::io::Write;

    #[test]
    fn rings_and_threads_read_alike_and_report_a_short_file() {
        let content: Vec<u8> = (0..9000).map(|i| (i % 251) as u8).collect();
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(&content).unwrap();
        let files = [Arc::new(file)];

        for method in [read_all, read_on_threads] {
            let mut output = vec![0u8; content.len()];
            let buffer = SpanMut::of(&mut output);
            let mut reads = Vec::new();
            for row in 0..3000 {
                reads.push(Read {
                    file: 0,
                    offset: 3 * row as u64,
                    to: buffer.rows(row..row + 1, 3),
                });
            }
            method(&files, &reads).unwrap();
            assert_eq!(output, content);

            reads[7].offset = 8999;
            let (_, cause) = method(&files, &reads).unwrap_err();
            assert_eq!(cause.kind(), io::ErrorKind::UnexpectedEof);
        }
    }
}
