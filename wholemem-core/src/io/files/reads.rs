//! Many small reads in flight at once: through io_uring, or on threads where the system refuses it.

use crate::memory::Span;
use io_uring::{IoUring, opcode, types::Fd};
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

/// Reads in flight on one ring, and the rings or threads that work at once.
const DEPTH: usize = 256;
const RINGS: usize = 4;
const THREADS: usize = 64;
/// Fewer reads do not pay for a thread.
const READS_PER_THREAD: usize = 16;

pub(super) struct Read {
    pub file: usize,
    pub offset: u64,
    pub to: Span<u8>,
}

/// The file that failed, and why.
type Outcome = Result<(), (usize, io::Error)>;

impl Read {
    fn run(&self, files: &[Arc<File>]) -> Outcome {
        self.to
            .write(|to| files[self.file].read_exact_at(to, self.offset))
            .map_err(|cause| (self.file, cause))
    }
}

pub(super) fn read_all(files: &[Arc<File>], reads: &[Read]) -> Outcome {
    let rings = (0..reads.len().div_ceil(4 * DEPTH).min(RINGS)).map(|_| IoUring::new(DEPTH as u32));
    match rings.collect::<io::Result<Vec<_>>>() {
        Ok(rings) => spread(reads, rings, |ring, reads| on_ring(ring, files, reads)),
        Err(_) => on_threads(files, reads),
    }
}

fn on_threads(files: &[Arc<File>], reads: &[Read]) -> Outcome {
    let threads = vec![(); reads.len().div_ceil(READS_PER_THREAD).min(THREADS)];
    spread(reads, threads, |(), reads| {
        reads.iter().try_for_each(|read| read.run(files))
    })
}

/// Gives each of `workers` a thread and a stretch of the reads.
fn spread<W: Send>(
    reads: &[Read],
    workers: Vec<W>,
    work: impl Fn(W, &[Read]) -> Outcome + Sync,
) -> Outcome {
    let mut shares = reads
        .chunks(reads.len().div_ceil(workers.len().max(1)).max(1))
        .zip(workers);
    let (own, work) = (shares.next(), &work);
    std::thread::scope(|scope| {
        let start = |(reads, worker)| {
            std::thread::Builder::new()
                .spawn_scoped(scope, move || work(worker, reads))
                .map_err(|cause| (0, cause))
        };
        let threads: Vec<_> = shares.map(start).collect::<Result<_, _>>()?;
        own.map_or(Ok(()), |(reads, worker)| work(worker, reads))?;
        threads.into_iter().try_for_each(|thread| {
            thread
                .join()
                .unwrap_or_else(|_| Err((0, io::Error::other("a reader panicked"))))
        })
    })
}

fn on_ring(mut ring: IoUring, files: &[Arc<File>], reads: &[Read]) -> Outcome {
    let (mut next, mut in_flight, mut incomplete) = (0, 0, Vec::new());
    while next < reads.len() || in_flight > 0 {
        while let Some(read) = reads.get(next).filter(|_| in_flight < DEPTH) {
            let entry = opcode::Read::new(
                Fd(files[read.file].as_raw_fd()),
                read.to.address() as *mut u8,
                read.to.len() as u32,
            );
            // SAFETY: the file and the memory outlive this loop, which ends only when no read is in flight.
            if unsafe {
                ring.submission()
                    .push(&entry.offset(read.offset).build().user_data(next as u64))
            }
            .is_err()
            {
                break;
            }
            (next, in_flight) = (next + 1, in_flight + 1);
        }
        if let Err(cause) = ring.submit_and_wait(in_flight.min(DEPTH / 4)) {
            let unsubmitted = ring.submission().len();
            if in_flight == unsubmitted && cause.kind() != io::ErrorKind::Interrupted {
                return on_threads(files, reads);
            }
        }
        for done in ring.completion() {
            let read = &reads[done.user_data() as usize];
            incomplete.extend((done.result() as usize != read.to.len()).then_some(read));
            in_flight -= 1;
        }
    }
    // A plain read completes a short one, or tells why it failed.
    incomplete.into_iter().try_for_each(|read| read.run(files))
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::io::Write;

    #[test]
    fn rings_and_threads_read_alike_and_report_a_short_file() {
        let (mut file, bytes): (_, Vec<u8>) = (
            tempfile::tempfile().unwrap(),
            (0..9000).map(|i| (i % 251) as u8).collect(),
        );
        file.write_all(&bytes).unwrap();
        let files = [Arc::new(file)];
        for method in [read_all, on_threads] {
            let mut out = vec![0u8; bytes.len()];
            let room = Span::of_mut(&mut out);
            let mut reads: Vec<_> = (0..3000)
                .map(|i| Read {
                    file: 0,
                    offset: 3 * i as u64,
                    to: room.rows(i..i + 1, 3),
                })
                .collect();
            method(&files, &reads).unwrap();
            assert_eq!(out, bytes);
            reads[7].offset = 8999;
            assert_eq!(
                method(&files, &reads).unwrap_err().1.kind(),
                io::ErrorKind::UnexpectedEof
            );
        }
    }
}
