//! Agreement: ranks compare their calls, share their errors and swap their counts.
//!
//! Every operation uses the same pattern, first on the node's board and then one fixed-size frame
//! per rail. So ranks that make different calls still hear each other, and say so.

use crate::channel::{decode, encode};
use crate::error::{MAX_SHARED_MESSAGE, shorten};
use crate::{Call, Deadline, Error, Result, error};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

const MAX_WHAT: usize = 240;
/// Room for a header, and a vote's load and notice.
const FIXED_BYTES: usize = MAX_SHARED_MESSAGE + MAX_WHAT + 360;
/// The longest encoding of a count.
const COUNT_BYTES: usize = 10;
/// Other nodes wait this much longer than the node of an absent rank, which can name it.
const GRACE: Duration = Duration::from_millis(500);

pub(crate) fn note_bytes(ranks: usize) -> usize {
    FIXED_BYTES + 2 * COUNT_BYTES * (ranks + 1)
}

/// What a rank brings to an agreement.
#[derive(Default, Serialize, Deserialize)]
pub struct Vote {
    /// A count for each rank, or none at all.
    pub counts: Vec<u64>,
    /// A number whose maximum everyone learns.
    pub load: u64,
    /// Up to 200 bytes. Everyone learns one notice: that which came with the greatest load.
    pub notice: Option<Vec<u8>>,
}

/// What a rank learns from an agreement.
#[derive(Default)]
pub struct Tally {
    /// Each rank's count for this one.
    pub counts: Vec<u64>,
    /// The greatest load.
    pub load: u64,
    /// No rank's counts add up to more. The same on every rank.
    pub inflow: u64,
    /// The notice that came with the greatest load; among equals, the first node's.
    pub notice: Option<Vec<u8>>,
}

#[derive(Clone, Serialize, Deserialize)]
struct Header {
    rank: usize,
    number: u64,
    what: String,
    digest: u64,
    continues: bool,
    error: Option<Error>,
}

/// What a node tells one rank of another node.
#[derive(Serialize, Deserialize)]
struct Frame {
    header: Header,
    /// The counts are those of the node's ranks for the receiver.
    vote: Vote,
    inflow: u64,
}

/// The first error among the headers, or else the first difference.
fn objection<'a>(mut headers: impl Iterator<Item = &'a Header> + Clone) -> Option<Error> {
    let errors = headers.clone().filter_map(|header| header.error.as_ref());
    if let Some(error) = errors.min_by_key(|error| error.agreed) {
        return Some(error.clone());
    }
    let first = headers.next()?;
    let other =
        headers.find(|other| (other.number, other.digest) != (first.number, first.digest))?;
    let side = |h: &Header| format!("call #{} of rank {} is \"{}\"", h.number, h.rank, h.what);
    let mut error = error!(
        Mismatch,
        "the ranks disagree: {}, but {}",
        side(first),
        side(other)
    )
    .blame(other.rank);
    error.agreed = true;
    Some(error.brief())
}

fn leading_notice<'a>(votes: impl Iterator<Item = &'a Vote>) -> Option<Vec<u8>> {
    let leader = votes
        .filter(|vote| vote.notice.is_some())
        .min_by_key(|vote| std::cmp::Reverse(vote.load));
    leader?.notice.clone()
}

impl Call {
    fn header(&self, error: Option<Error>) -> Header {
        let mut hasher = DefaultHasher::new();
        self.what.hash(&mut hasher);
        let (rank, what) = (self.comm.rank(), shorten(&self.what, MAX_WHAT));
        Header {
            rank,
            number: self.number,
            what,
            digest: hasher.finish(),
            continues: self.continues(),
            error: error.map(|error| error.brief()),
        }
    }

    /// The values of the node's ranks, by position, provided that they all make this call and none
    /// has failed. It holds two numbers per rank at most. An [`Call::agree`] must follow.
    pub fn meet<T: Serialize + DeserializeOwned>(&self, mine: Result<T>) -> Result<Vec<T>> {
        if self.comm.size() == 1 {
            return Ok(vec![mine?]);
        }
        let own_error = mine.as_ref().err().cloned();
        let shared = own_error.clone().map(|error| {
            let mut error = error
                .blame(self.comm.rank())
                .prefixed(format_args!("rank {}", self.comm.rank()));
            error.agreed = true;
            error
        });
        let mut note = encode(&self.header(shared))?;
        note.extend(
            mine.iter()
                .map(encode)
                .next()
                .transpose()?
                .unwrap_or_default(),
        );
        let notes = self
            .node_all_gather(note)
            .inspect_err(|error| self.warn_other_nodes(error))?;
        let opened = notes
            .iter()
            .map(|note| postcard::take_from_bytes::<Header>(note));
        let opened: Vec<_> = opened
            .collect::<Result<_, _>>()
            .map_err(|e| error!(Mismatch, "a bad note: {e}"))?;
        let Some(error) = objection(opened.iter().map(|(header, _)| header)) else {
            self.continues
                .fetch_or(opened.iter().any(|(header, _)| header.continues), Relaxed);
            return opened.iter().map(|(_, value)| decode(value)).collect();
        };
        // The other nodes wait for our frames all the same.
        let error = self
            .cross_nodes(Some(error.clone()), &[])
            .err()
            .unwrap_or(error);
        Err(match own_error {
            Some(mut own) if error.agreed => {
                own.agreed = true;
                own.blame(self.comm.rank())
            }
            _ => error,
        })
    }

    /// Agrees with every rank. This is also a barrier.
    pub fn agree(&self, vote: Result<Vote>) -> Result<Tally> {
        let _span = tracing::debug_span!("agree").entered();
        self.cross_nodes(None, &self.meet(vote)?)
    }

    /// The ranks of other nodes that this rank speaks to for its node, and those that speak to it.
    fn rails(&self) -> (Vec<usize>, Vec<usize>) {
        let (nodes, me) = (&self.comm.topology().nodes, self.comm.rank());
        let others = || {
            nodes
                .sets()
                .iter()
                .filter(|node| node[0] != nodes.members(me)[0])
        };
        let targets = others()
            .flatten()
            .copied()
            .filter(|&rank| nodes.relay(me, rank) == me);
        (
            targets.collect(),
            others().map(|node| nodes.relay(node[0], me)).collect(),
        )
    }

    fn frame_bytes(&self, sender: usize) -> usize {
        FIXED_BYTES + COUNT_BYTES * self.comm.topology().nodes.members(sender).len()
    }

    /// This node's frame for `target`, padded.
    fn pad(&self, target: usize, frame: &Frame) -> Result<(usize, Arc<[u8]>)> {
        let mut bytes = encode(frame)?;
        bytes.resize(self.frame_bytes(self.comm.rank()), 0);
        Ok((target, bytes.into()))
    }

    fn cross_nodes(&self, error: Option<Error>, votes: &[Vote]) -> Result<Tally> {
        let (nodes, me) = (&self.comm.topology().nodes, self.comm.rank());
        let counts = |rank: usize| {
            votes
                .iter()
                .map(move |vote| vote.counts.get(rank).copied().unwrap_or(0))
        };
        let inflow = (0..self.comm.size())
            .map(|rank| counts(rank).sum())
            .max()
            .unwrap_or(0);
        let header = self.header(error);
        let frame = |target: usize| Frame {
            header: header.clone(),
            vote: Vote {
                counts: counts(target).collect(),
                load: votes.iter().map(|vote| vote.load).max().unwrap_or(0),
                notice: leading_notice(votes.iter()),
            },
            inflow,
        };
        let (targets, sources) = self.rails();
        let sends = targets
            .into_iter()
            .map(|target| self.pad(target, &frame(target)))
            .collect::<Result<_>>()?;
        let receives = sources
            .into_iter()
            .map(|source| (source, self.frame_bytes(source)));
        let frames = self
            .comm
            .channel
            .swap(sends, receives, &self.deadline().extended(GRACE))?;
        let mut frames: Vec<Frame> = frames
            .iter()
            .map(|bytes| decode(bytes))
            .collect::<Result<_>>()?;
        frames.insert(nodes.index(me), frame(me));
        if let Some(error) = objection(frames.iter().map(|frame| &frame.header)) {
            return Err(error);
        }
        self.attended.store(true, Relaxed);
        self.continues
            .fetch_or(frames.iter().any(|frame| frame.header.continues), Relaxed);
        let mut tally = Tally {
            counts: vec![0; self.comm.size()],
            notice: leading_notice(frames.iter().map(|frame| &frame.vote)),
            ..Tally::default()
        };
        for (frame, node) in frames.into_iter().zip(nodes.sets()) {
            node.iter()
                .zip(frame.vote.counts)
                .for_each(|(&rank, count)| tally.counts[rank] = count);
            tally.load = tally.load.max(frame.vote.load);
            tally.inflow += frame.inflow;
        }
        Ok(tally)
    }

    /// This node has lost a rank. The other nodes would wait out their deadline and not learn which.
    fn warn_other_nodes(&self, error: &Error) {
        let header = self.header(Some(error.clone().into_remote(self.comm.rank())));
        let frame = Frame {
            header,
            vote: Vote::default(),
            inflow: 0,
        };
        let (targets, sources) = self.rails();
        let sends = targets
            .into_iter()
            .filter_map(|target| self.pad(target, &frame).ok())
            .collect();
        let receives = sources
            .into_iter()
            .map(|source| (source, self.frame_bytes(source)));
        _ = self
            .comm
            .channel
            .swap(sends, receives, &Deadline::after(GRACE / 2));
    }

    /// The least of each number over all ranks, for up to one number per rank. After an agreement.
    pub fn minimum(&self, mut values: Vec<u64>) -> Result<Vec<u64>> {
        let lower = |values: &mut [u64], other: &[u8]| {
            let other = other
                .as_chunks()
                .0
                .iter()
                .map(|&bytes| u64::from_le_bytes(bytes));
            values
                .iter_mut()
                .zip(other)
                .for_each(|(value, other)| *value = other.min(*value));
        };
        let bytes = |values: &[u64]| {
            values
                .iter()
                .flat_map(|value| value.to_le_bytes())
                .collect::<Vec<u8>>()
        };
        self.node_all_gather(bytes(&values))?
            .iter()
            .for_each(|other| lower(&mut values, other));
        let ((targets, sources), ours) = (self.rails(), Arc::<[u8]>::from(bytes(&values)));
        let sends = targets
            .into_iter()
            .map(|target| (target, ours.clone()))
            .collect();
        let receives = sources.into_iter().map(|source| (source, ours.len()));
        self.comm
            .channel
            .swap(sends, receives, self.deadline())?
            .iter()
            .for_each(|o| lower(&mut values, o));
        Ok(values)
    }
}
