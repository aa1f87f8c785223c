//! Memory that the members of an island all map: one virtual range, with a part from each.

use super::device::{DeviceRange, granularity};
use super::host::HUGE_PAGE;
use super::{Allocation, Mapping, Space, Span, check_available};
use crate::Result;
use crate::backend::Queue;
use std::ops::Range;
use std::os::fd::AsFd;
use wholemem_comm::{Call, Grouping, error};

/// The unit in which parts of about `len` bytes are laid out.
pub(crate) fn page_bytes(space: Space, len: usize) -> Result<usize> {
    match space {
        Space::Device(gpu) | Space::Managed(gpu) => granularity(gpu),
        _ => Ok(if len >= HUGE_PAGE {
            HUGE_PAGE
        } else {
            rustix::param::page_size()
        }),
    }
}

pub(crate) struct Region {
    block: Allocation,
    /// By position in the island.
    parts: Vec<Range<usize>>,
}

impl Region {
    /// Makes zeroed memory, `len(rank)` bytes from each rank, shared within each of `islands`.
    /// Collective, after an agreement. Host pages are taken at once if `resident`, else when touched.
    pub fn create(
        call: &Call,
        queue: &Queue,
        space: Space,
        islands: &Grouping,
        len: impl Fn(usize) -> usize,
        resident: bool,
    ) -> Result<Self> {
        let (me, topology) = (call.comm().rank(), call.comm().topology());
        let (members, position) = (islands.members(me), islands.position(me));
        let shared = members.len() > 1;
        // Every rank of the machine asks before any takes its pages.
        let (parts, mine) = call.settle(space.attempt(len(me), || {
            if resident && space.is_host() {
                check_available(
                    topology
                        .machines
                        .members(me)
                        .iter()
                        .map(|&rank| len(rank) as u64)
                        .sum(),
                )?;
            }
            let largest = members.iter().map(|&rank| len(rank)).max().unwrap_or(0);
            let (page, mut end) = (
                if shared {
                    page_bytes(space, largest)?
                } else {
                    1
                },
                0,
            );
            let mut place = |&rank| {
                let start = end;
                end += len(rank).next_multiple_of(page);
                start..end
            };
            let parts: Vec<_> = members.iter().map(&mut place).collect();
            let mine = match (space, parts[position].len()) {
                (_, 0) => None,
                _ if !shared => None,
                (Space::Device(gpu), len) => Some(DeviceRange::shareable(gpu, len)?),
                (_, len) => Some(Mapping::shareable(len)?),
            };
            Ok((parts, mine))
        }))?;

        let anyone_shares = islands.sets().iter().any(|set| set.len() > 1);
        let mut handles = if anyone_shares {
            call.share_handle(mine.as_ref().map(AsFd::as_fd))?
        } else {
            Vec::new()
        };
        let (total, own) = (
            parts.last().map_or(0, |part| part.end),
            parts[position].clone(),
        );
        let files = members
            .iter()
            .zip(&parts)
            .filter(|(_, part)| shared && !part.is_empty())
            .map(|(&rank, part)| {
                let handle = handles[topology.nodes.position(rank)].take();
                Ok((
                    part.clone(),
                    handle.ok_or_else(|| error!(PeerLost, "rank {rank} sent no memory"))?,
                ))
            });
        let files: Vec<_> = files.collect::<Result<_>>()?;
        let mut block = call.settle(space.attempt(len(me), || {
            let block = if shared {
                Allocation::of_parts(space, total, &files)?
            } else {
                Allocation::unpinned(space, total)?
            };
            if !space.is_host() {
                queue.fill(block.bytes().slice(own.clone()), 0)?;
                queue.drain()?;
            } else if resident {
                block.populate(own.clone());
            }
            Ok(block)
        }))?;
        // Pinning takes any page that is missing, so it waits until each part lies on its owner's NUMA node.
        if matches!(space, Space::Pinned(_)) {
            call.settle(
                block
                    .pin()
                    .map_err(|e| e.prefixed(format_args!("cannot pin {total} bytes"))),
            )?;
        }
        Ok(Self { block, parts })
    }

    pub fn whole(&self) -> Span<u8> {
        self.block.bytes()
    }

    /// The part of the member at `position`.
    pub fn part(&self, position: usize) -> Span<u8> {
        self.whole().slice(self.parts[position].clone())
    }
}
