//! A group's share of a transport: its ranks, renumbered, with tags that no other group uses.

use crate::cuda::Stream;
use crate::transport::TAGS;
use crate::{Context, Deadline, Error, ErrorKind, Message, Result, Transport, ensure};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};

/// Bulk data may move on another thread while the next agreement runs, so each has its own tag.
#[derive(Clone, Copy)]
pub(crate) enum Traffic {
    Control = 0,
    Bulk = 1,
}

/// One for each kind of [`Traffic`].
const TAGS_PER_CHANNEL: u32 = 2;
const MAX_GATHERED_BYTES: u64 = 1 << 30;

struct Member {
    transport_rank: usize,
    /// Tags belong to the receiver, so ranks need not agree on the order in which groups are made.
    first_tag: u32,
}

impl Member {
    /// The tag of messages to this member.
    fn tag(&self, traffic: Traffic) -> u32 {
        self.first_tag + traffic as u32
    }
}

/// What each rank tells the others in a split.
#[derive(Serialize, Deserialize)]
struct SplitRequest {
    colour: u64,
    key: i64,
    rank: usize,
    first_tag: u32,
}

pub(crate) struct Channel {
    transport: Arc<dyn Transport>,
    /// The number of splits that this rank has made of any channel on the transport.
    splits: Arc<AtomicU32>,
    members: Vec<Member>,
    pub rank: usize,
    failed: AtomicBool,
}

impl Channel {
    pub fn new(transport: Arc<dyn Transport>) -> Self {
        let members = (0..transport.size())
            .map(|transport_rank| Member {
                transport_rank,
                first_tag: 0,
            })
            .collect();
        Self {
            rank: transport.rank(),
            transport,
            splits: Arc::default(),
            members,
            failed: AtomicBool::new(false),
        }
    }

    pub fn size(&self) -> usize {
        self.members.len()
    }

    pub fn transport(&self) -> &dyn Transport {
        &*self.transport
    }

    /// Whether the transport may still use the buffers of an exchange that has failed.
    pub fn buffers_abandoned(&self) -> bool {
        self.failed.load(Relaxed) && self.transport.keeps_buffers_on_failure()
    }

    /// The ranks of the same `colour`, ordered by `key` and then by rank.
    pub fn split(&self, colour: u64, key: i64, deadline: &Deadline) -> Result<Self> {
        let own_request = SplitRequest {
            colour,
            key,
            rank: self.rank,
            first_tag: self.allocate_tags(),
        };
        let mut requests = self.all_gather(&own_request, deadline)?;
        requests.retain(|request| request.colour == colour);
        requests.sort_unstable_by_key(|request| (request.key, request.rank));

        let mut members = Vec::new();
        let mut rank = 0;
        for request in requests {
            if request.rank == self.rank {
                rank = members.len();
            }
            members.push(Member {
                transport_rank: self.members[request.rank].transport_rank,
                first_tag: request.first_tag,
            });
        }
        Ok(Self {
            transport: self.transport.clone(),
            splits: self.splits.clone(),
            members,
            rank,
            failed: AtomicBool::new(false),
        })
    }

    /// The first tag of a new channel. Tags wrap around, but skip those of the first channel.
    fn allocate_tags(&self) -> u32 {
        let max_splits = TAGS / TAGS_PER_CHANNEL - 1;
        let index = 1 + self.splits.fetch_add(1, Relaxed) % max_splits;
        index * TAGS_PER_CHANNEL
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
        let own_tag = self.members[self.rank].tag(traffic);
        let sends = self.for_transport(sends, |receiver| receiver.tag(traffic));
        let receives = self.for_transport(receives, |_sender| own_tag);
        if sends.is_empty() && receives.is_empty() {
            return Ok(());
        }
        let transport = self.transport();
        // SAFETY: passed on from the caller.
        let result = unsafe {
            match stream {
                Some(stream) => transport.exchange_device(&sends, &receives, stream, deadline),
                None => transport.exchange(&sends, &receives, deadline),
            }
        };
        if let Err(error) = result {
            self.failed.store(true, Relaxed);
            return Err(self.blame_member(error));
        }
        Ok(())
    }

    /// The messages that are not empty, with their tags and the transport's ranks.
    fn for_transport(&self, messages: &[Message], tag: impl Fn(&Member) -> u32) -> Vec<Message> {
        let mut translated = Vec::new();
        for message in messages.iter().filter(|message| message.len > 0) {
            let peer = &self.members[message.peer];
            translated.push(Message {
                peer: peer.transport_rank,
                tag: tag(peer),
                ..*message
            });
        }
        translated
    }

    /// Turns the transport's rank in `error` into the group's.
    fn blame_member(&self, error: Error) -> Error {
        if error.from_board {
            return error;
        }
        let is_blamed = |member: &Member| error.rank() == Some(member.transport_rank);
        let Some(rank) = self.members.iter().position(is_blamed) else {
            return error;
        };
        error
            .blame(rank)
            .prefixed(format_args!("waiting for rank {rank}"))
    }

    /// Sends each `(peer, bytes)`, and receives each `(peer, len)`.
    pub fn swap(
        &self,
        sends: Vec<(usize, Arc<[u8]>)>,
        receives: impl Iterator<Item = (usize, usize)>,
        deadline: &Deadline,
    ) -> Result<Vec<Vec<u8>>> {
        let outgoing: Vec<Message> = sends
            .iter()
            .map(|(peer, bytes)| Message::new(*peer, bytes.as_ptr() as u64, bytes.len()))
            .collect();
        let mut incoming = Vec::new();
        let mut buffers = Vec::new();
        for (peer, len) in receives {
            let mut buffer = vec![0u8; len];
            incoming.push(Message::new(peer, buffer.as_mut_ptr() as u64, len));
            buffers.push(buffer);
        }
        // SAFETY: the buffers are ours, and are leaked below if the transport may still use them.
        let result =
            unsafe { self.exchange(Traffic::Control, &outgoing, &incoming, None, deadline) };
        if let Err(error) = result {
            if self.buffers_abandoned() {
                std::mem::forget(sends);
                std::mem::forget(buffers);
            }
            return Err(error);
        }
        Ok(buffers)
    }

    /// Every rank's value. Each rank talks to every other, so this is for set-up only.
    pub fn all_gather<T: Serialize + DeserializeOwned>(
        &self,
        value: &T,
        deadline: &Deadline,
    ) -> Result<Vec<T>> {
        let encoded = encode(value)?;
        let lens = self.exchange_lens(encoded.len(), deadline)?;
        let receives = self.peers().zip(lens);
        let mut values = self.swap(self.sends_to_all(&encoded), receives, deadline)?;
        values.insert(self.rank, encoded);
        values.iter().map(|bytes| decode(bytes)).collect()
    }

    /// Tells every peer the length of our next message, and returns the lengths of theirs.
    fn exchange_lens(&self, own_len: usize, deadline: &Deadline) -> Result<Vec<usize>> {
        let sends = self.sends_to_all(&(own_len as u64).to_le_bytes());
        let receives = self.peers().map(|peer| (peer, size_of::<u64>()));
        let mut lens = Vec::new();
        for bytes in self.swap(sends, receives, deadline)? {
            let len = u64::from_le_bytes(bytes.try_into().unwrap_or_default());
            ensure!(
                len <= MAX_GATHERED_BYTES,
                Mismatch,
                "a peer announced an oversized message"
            );
            lens.push(len as usize);
        }
        Ok(lens)
    }

    /// Every rank but this one.
    fn peers(&self) -> impl Iterator<Item = usize> {
        (0..self.size()).filter(|&peer| peer != self.rank)
    }

    /// The sends that give `bytes` to every peer.
    fn sends_to_all(&self, bytes: &[u8]) -> Vec<(usize, Arc<[u8]>)> {
        let shared: Arc<[u8]> = Arc::from(bytes);
        self.peers().map(|peer| (peer, shared.clone())).collect()
    }
}

pub(crate) fn encode(value: &impl Serialize) -> Result<Vec<u8>> {
    postcard::to_stdvec(value).context(ErrorKind::InvalidInput, "encoding a message")
}

pub(crate) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    postcard::from_bytes(bytes).context(ErrorKind::Mismatch, "a peer's message makes no sense")
}
