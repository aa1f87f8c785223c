//! Copies by the driver, and the pool of pinned memory that host arrays pass through.

use super::GpuQueue;
use crate::Result;
use crate::backend::array::windows;
use crate::backend::ops::{Piece, in_pieces};
use crate::backend::{BulkCopy, Staging};
use crate::memory::{Allocation, Space, Span};
use parking_lot::{Mutex, MutexGuard};
use std::collections::VecDeque;
use wholemem_comm::cuda::{Event, Gpu, OwnedStream, driver_version, sys};
use wholemem_comm::{Deadline, cu};

const SLOTS: usize = 8;
const SLOT_BYTES: usize = 4 << 20;
/// The driver puts an upload of this size into the stream's own commands, and does not wait.
const INLINE_BYTES: usize = 64 << 10;
/// The driver may overlap copies with compute, which pays only below this mean size.
const OVERLAP_BELOW: usize = 2 << 20;
/// Our kernel is the faster up to copies of 128 MiB. The driver's cost for each fades beyond that.
const DRIVER_FROM: usize = 256 << 20;

struct Slot {
    bytes: Span<u8>,
    end_of_use: Event,
}

pub(super) struct StagingPool {
    slots: Vec<Mutex<Slot>>,
    _block: Allocation,
}

impl StagingPool {
    fn new(gpu: &'static Gpu) -> Result<Self> {
        let block = Allocation::new(Space::Pinned(gpu), SLOTS * SLOT_BYTES)?;
        let slot = |i| {
            Ok(Mutex::new(Slot {
                bytes: block.bytes().rows(i..i + 1, SLOT_BYTES),
                end_of_use: Event::new(gpu)?,
            }))
        };
        Ok(Self {
            slots: (0..SLOTS).map(slot).collect::<Result<_>>()?,
            _block: block,
        })
    }

    /// Any idle slot, so that a busy stream does not hold up the others.
    fn try_take(&self) -> Result<Option<MutexGuard<'_, Slot>>> {
        for slot in self.slots.iter().filter_map(Mutex::try_lock) {
            if slot.end_of_use.is_done()? {
                return Ok(Some(slot));
            }
        }
        Ok(None)
    }
}

fn copy_on_host(from: Span<u8>, to: Span<u8>) {
    in_pieces(from.len(), 512 << 10, |piece| {
        to.slice(piece.clone()).copy_from(from.slice(piece))
    });
}

impl GpuQueue {
    pub fn fill(&self, bytes: Span<u8>, byte: u8) -> Result<()> {
        if bytes.len() == 0 {
            return Ok(());
        }
        let _context = self.stream.gpu().enter()?;
        // SAFETY: the span is freed only behind the stream.
        unsafe {
            cu!(cuMemsetD8Async(
                bytes.address(),
                byte,
                bytes.len(),
                self.stream.raw()
            ))
        }
    }

    pub fn copy(&self, from: Span<u8>, to: Span<u8>) -> Result<()> {
        self.copy_piece(&Piece::new(from, to))
    }

    fn copy_piece(&self, piece: &Piece) -> Result<()> {
        if piece.len == 0 {
            return Ok(());
        }
        let _context = self.stream.gpu().enter()?;
        // SAFETY: memory that the GPU can reach is freed only behind the stream, and the driver has
        // finished with any other when the call returns.
        unsafe {
            cu!(cuMemcpyAsync(
                piece.to,
                piece.from,
                piece.len,
                self.stream.raw()
            ))
        }
    }

    fn pool(&self) -> Result<Option<&'static StagingPool>> {
        let pool = || {
            self.resources
                .staging
                .get_or_init(|| StagingPool::new(self.stream.gpu()))
                .as_ref()
        };
        (self.staging == Staging::Pinned)
            .then(pool)
            .transpose()
            .map_err(Clone::clone)
    }

    pub fn upload(&self, from: Span<u8>, to: Span<u8>, deadline: &Deadline) -> Result<()> {
        if from.len() <= INLINE_BYTES {
            // The caller's memory may be pinned, and the driver would then read it later.
            return from.read(|bytes| self.copy(Span::of(&Vec::from(bytes)), to));
        }
        let Some(pool) = self.pool()? else {
            return self.copy_pageable(from, to, deadline);
        };
        for piece in windows(from.len(), SLOT_BYTES) {
            let slot = deadline.wait(|| pool.try_take())?;
            copy_on_host(from.slice(piece.clone()), slot.bytes);
            self.copy(slot.bytes.first(piece.len()), to.slice(piece))?;
            self.stream.record(&slot.end_of_use)?;
        }
        Ok(())
    }

    pub fn download(&self, from: Span<u8>, to: Span<u8>, deadline: &Deadline) -> Result<()> {
        let Some(pool) = self.pool()? else {
            return self.copy_pageable(from, to, deadline);
        };
        let mut in_flight: VecDeque<(MutexGuard<Slot>, Span<u8>)> = VecDeque::new();
        let land = |(slot, to): (MutexGuard<Slot>, Span<u8>)| {
            slot.end_of_use
                .wait(deadline)
                .map(|()| copy_on_host(slot.bytes.first(to.len()), to))
        };
        for piece in windows(from.len(), SLOT_BYTES) {
            // Waiting for a slot while holding one could deadlock with another thread.
            let slot = match if in_flight.len() < 2 {
                pool.try_take()?
            } else {
                None
            } {
                Some(slot) => slot,
                None => {
                    in_flight.pop_front().map(land).transpose()?;
                    match pool.try_take()? {
                        Some(slot) => slot,
                        None => in_flight
                            .drain(..)
                            .try_for_each(land)
                            .and_then(|()| deadline.wait(|| pool.try_take()))?,
                    }
                }
            };
            self.copy(from.slice(piece.clone()), slot.bytes)?;
            self.stream.record(&slot.end_of_use)?;
            in_flight.push_back((slot, to.slice(piece)));
        }
        in_flight.into_iter().try_for_each(land)
    }

    /// The driver would wait for the stream with no deadline, so we wait first.
    fn copy_pageable(&self, from: Span<u8>, to: Span<u8>, deadline: &Deadline) -> Result<()> {
        self.stream.drain(deadline)?;
        self.copy(from, to)?;
        self.stream.drain(deadline)
    }

    /// Hands a batch, which is not empty, to the driver. Says whether it did.
    pub fn driver_copies(&self, pieces: &[Piece]) -> Result<bool> {
        let mean = pieces.iter().map(|piece| piece.len).sum::<usize>() / pieces.len();
        if self.bulk_copy == BulkCopy::Kernel
            || (self.bulk_copy == BulkCopy::Auto && mean < DRIVER_FROM)
        {
            return Ok(false);
        }
        if pieces.len() == 1 || driver_version()? < 13_000 {
            return pieces
                .iter()
                .try_for_each(|piece| self.copy_piece(piece))
                .map(|()| true);
        }
        // The batch call refuses the legacy stream, so it runs beside it, between two events.
        let (gpu, _context) = (self.stream.gpu(), self.stream.gpu().enter()?);
        let side = self
            .stream
            .is_legacy()
            .then(|| OwnedStream::new(gpu))
            .transpose()?;
        let (stream, event) = (
            side.as_ref().map_or(self.stream, OwnedStream::get),
            Event::new(gpu)?,
        );
        self.stream
            .record(&event)
            .and_then(|()| stream.wait(&event))?;
        let (mut to, mut from, mut lens): (Vec<_>, Vec<_>, Vec<_>) =
            pieces.iter().map(|p| (p.to, p.from, p.len)).collect();
        let overlap = sys::CUmemcpyFlags::CU_MEMCPY_FLAG_PREFER_OVERLAP_WITH_COMPUTE as u32;
        let mut attributes = sys::CUmemcpyAttributes {
            srcAccessOrder: sys::CUmemcpySrcAccessOrder::CU_MEMCPY_SRC_ACCESS_ORDER_STREAM,
            flags: if mean < OVERLAP_BELOW { overlap } else { 0 },
            // SAFETY: the location hints are optional, and zero means "none".
            ..unsafe { std::mem::zeroed() }
        };
        let (to, from, lens) = (to.as_mut_ptr(), from.as_mut_ptr(), lens.as_mut_ptr());
        // SAFETY: the lists are as long as we say, and the memory is freed only behind the stream.
        unsafe {
            cu!(cuMemcpyBatchAsync_v2(
                to,
                from,
                lens,
                pieces.len(),
                &mut attributes,
                &mut 0,
                1,
                stream.raw()
            ))
        }?;
        stream
            .record(&event)
            .and_then(|()| self.stream.wait(&event))
            .map(|()| true)
    }
}
