//! A group's share of a transport: its ranks, renumbered, with tags that no other group uses.

use crate::cuda::Stream;
use crate::transport::TAGS;
use crate::{Context, Deadline, Error, ErrorKind, Message, Result, Transport, ensure};
use serde::{Serialize, de::DeserializeOwned};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};

/// Bulk data may move on another thread while the next agreement runs, so each has a tag.
#[derive(Clone, Copy)]
pub(crate) enum Traffic {
    Control = 0,
    Bulk = 1,
}

const MAX_GATHERED_BYTES: u64 = 1 << 30;

pub(crate) struct Channel {
    transport: Arc<dyn Transport>,
    /// Tags belong to the receiver, so ranks need not agree on the order in which groups are made.
    tags_used: Arc<AtomicU32>,
    /// Each member's rank in the transport, and the first of its two tags.
    members: Vec<(usize, u32)>,
    pub rank: usize,
    failed: AtomicBool,
}

impl Channel {
    pub fn new(transport: Arc<dyn Transport>) -> Self {
        let members = (0..transport.size()).map(|rank| (rank, 0)).collect();
        Self {
            rank: transport.rank(),
            transport,
            tags_used: Arc::default(),
            members,
            failed: false.into(),
        }
    }

    pub fn size(&self) -> usize {
        self.members.len()
    }

    pub fn transport(&self) -> &dyn Transport {
        &*self.transport
    }

    pub fn buffers_abandoned(&self) -> bool {
        self.failed.load(Relaxed) && self.transport.keeps_buffers_on_failure()
    }

    /// The ranks of the same `colour`, ordered by `key` and then by rank.
    pub fn split(&self, colour: u64, key: i64, deadline: &Deadline) -> Result<Self> {
        let tag = 2 + 2 * (self.tags_used.fetch_add(1, Relaxed) % (TAGS / 2 - 1));
        let mut all = self.all_gather(&(colour, key, self.rank, tag), deadline)?;
        all.retain(|member| member.0 == colour);
        all.sort_unstable();
        Ok(Self {
            transport: self.transport.clone(),
            tags_used: self.tags_used.clone(),
            members: all
                .iter()
                .map(|&(_, _, rank, tag)| (self.members[rank].0, tag))
                .collect(),
            rank: all
                .iter()
                .take_while(|member| member.2 != self.rank)
                .count(),
            failed: false.into(),
        })
    }

    /// # Safety
    /// As for [`Transport::exchange`]. With a stream, the memory is device memory.
    pub unsafe fn exchange(
        &self,
        traffic: Traffic,
        sends: &[Message],
        receives: &[Message],
        stream: Option<Stream>,
        deadline: &Deadline,
    ) -> Result<()> {
        let address = |messages: &[Message], sending: bool| -> Vec<Message> {
            let translate = |m: &Message| {
                let receiver = if sending { m.peer } else { self.rank };
                Message {
                    peer: self.members[m.peer].0,
                    tag: self.members[receiver].1 + traffic as u32,
                    ..*m
                }
            };
            messages
                .iter()
                .filter(|m| m.len > 0)
                .map(translate)
                .collect()
        };
        let (sends, receives) = (address(sends, true), address(receives, false));
        if sends.is_empty() && receives.is_empty() {
            return Ok(());
        }
        // SAFETY: passed on from the caller.
        let outcome = unsafe {
            match stream {
                Some(stream) => self
                    .transport
                    .exchange_device(&sends, &receives, stream, deadline),
                None => self.transport.exchange(&sends, &receives, deadline),
            }
        };
        outcome.map_err(|error| self.explain(error))
    }

    fn explain(&self, error: Error) -> Error {
        self.failed.store(true, Relaxed);
        if error.from_board {
            return error;
        }
        match self
            .members
            .iter()
            .position(|member| Some(member.0) == error.rank())
        {
            Some(rank) => error
                .blame(rank)
                .prefixed(format_args!("waiting for rank {rank}")),
            None => error,
        }
    }

    /// Sends each `(peer, bytes)`, and receives each `(peer, len)`.
    pub fn swap(
        &self,
        sends: Vec<(usize, Arc<[u8]>)>,
        receives: impl Iterator<Item = (usize, usize)>,
        deadline: &Deadline,
    ) -> Result<Vec<Vec<u8>>> {
        let (peers, mut inboxes): (Vec<_>, Vec<_>) =
            receives.map(|(peer, len)| (peer, vec![0u8; len])).unzip();
        let out: Vec<_> = sends
            .iter()
            .map(|(peer, b)| Message::new(*peer, b.as_ptr() as u64, b.len()))
            .collect();
        let room =
            |(&peer, b): (&usize, &mut Vec<u8>)| Message::new(peer, b.as_mut_ptr() as u64, b.len());
        let into: Vec<_> = peers.iter().zip(&mut inboxes).map(room).collect();
        // SAFETY: the buffers are ours, and are leaked below if the transport may still use them.
        if let Err(error) = unsafe { self.exchange(Traffic::Control, &out, &into, None, deadline) }
        {
            if self.buffers_abandoned() {
                std::mem::forget((sends, inboxes));
            }
            return Err(error);
        }
        Ok(inboxes)
    }

    /// Every rank's value. Each rank talks to every other, so this is for set-up only.
    pub fn all_gather<T: Serialize + DeserializeOwned>(
        &self,
        value: &T,
        deadline: &Deadline,
    ) -> Result<Vec<T>> {
        let mine: Arc<[u8]> = encode(value)?.into();
        let peers = || (0..self.size()).filter(|&peer| peer != self.rank);
        let to_all = |bytes: Arc<[u8]>| peers().map(|peer| (peer, bytes.clone())).collect();
        let len = (mine.len() as u64).to_le_bytes();
        let lens = self.swap(
            to_all(len.into()),
            peers().map(|peer| (peer, len.len())),
            deadline,
        )?;
        let lens: Vec<u64> = lens
            .iter()
            .map(|b| b.first_chunk().map_or(0, |b| u64::from_le_bytes(*b)))
            .collect();
        ensure!(
            lens.iter().all(|&n| n <= MAX_GATHERED_BYTES),
            Mismatch,
            "a peer announced an oversized message"
        );
        let mut all = self.swap(
            to_all(mine.clone()),
            peers().zip(lens.iter().map(|&n| n as usize)),
            deadline,
        )?;
        all.insert(self.rank, mine.to_vec());
        all.iter().map(|bytes| decode(bytes)).collect()
    }
}

pub(crate) fn encode(value: &impl Serialize) -> Result<Vec<u8>> {
    postcard::to_stdvec(value).context(ErrorKind::InvalidInput, "encoding a message")
}

pub(crate) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    postcard::from_bytes(bytes).context(ErrorKind::Mismatch, "a peer's message makes no sense")
}
