//! Ranks that are threads. A receiver copies straight from the sender's memory.

use super::{Message, Transport};
use crate::cuda::{Gpu, Stream};
use crate::{Deadline, Result, ensure, error};
use parking_lot::Mutex;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::*};

/// A send that waits for its receiver, who takes the message and holds the lock while it copies.
struct Offer {
    from: usize,
    tag: u32,
    gpu: Option<&'static Gpu>,
    message: Mutex<Option<Message>>,
}

#[derive(Default)]
struct Mailbox {
    offers: Mutex<Vec<Arc<Offer>>>,
    gone: AtomicBool,
}

/// One rank's end of the in-process transport.
pub struct InProcess {
    rank: usize,
    mailboxes: Arc<[Mailbox]>,
}

impl InProcess {
    /// The ends of `size` connected ranks.
    pub fn mesh(size: usize) -> Vec<Self> {
        let mailboxes: Arc<[Mailbox]> = (0..size).map(|_| Mailbox::default()).collect();
        (0..size)
            .map(|rank| Self {
                rank,
                mailboxes: mailboxes.clone(),
            })
            .collect()
    }

    fn take_offer(&self, wanted: &Message) -> Option<Arc<Offer>> {
        let mut offers = self.mailboxes[self.rank].offers.lock();
        let at = offers
            .iter()
            .position(|offer| (offer.from, offer.tag) == (wanted.peer, wanted.tag))?;
        Some(offers.remove(at))
    }

    fn run(
        &self,
        sends: &[Message],
        receives: &[Message],
        gpu: Option<&'static Gpu>,
        deadline: &Deadline,
        copy: impl Fn(&Message, &Message, Option<&'static Gpu>) -> Result<()>,
    ) -> Result<()> {
        let offer = |&send: &Message| {
            let offer = Arc::new(Offer {
                from: self.rank,
                tag: send.tag,
                gpu,
                message: Mutex::new(Some(send)),
            });
            self.mailboxes[send.peer].offers.lock().push(offer.clone());
            (send.peer, offer)
        };
        let mut offers: Vec<_> = sends.iter().map(offer).collect();
        let mut receives = receives.to_vec();
        let mut waiting_for = 0;
        let outcome = deadline.until(|| {
            // Read first: a peer that is seen gone has finished all that it will ever do.
            let mut peers = receives
                .iter()
                .map(|m| m.peer)
                .chain(offers.iter().map(|o| o.0));
            let gone = peers.find(|&peer| self.mailboxes[peer].gone.load(Acquire));
            let mut unmatched: Vec<Message> = Vec::new();
            for wanted in receives.drain(..) {
                let in_order = unmatched.iter().all(|earlier| earlier.peer != wanted.peer);
                let Some(offer) = in_order.then(|| self.take_offer(&wanted)).flatten() else {
                    unmatched.push(wanted);
                    continue;
                };
                waiting_for = wanted.peer;
                let mut held = offer.message.lock();
                let sent = held
                    .take()
                    .ok_or_else(|| error!(PeerLost, "it gave up on this call"))?;
                ensure!(
                    sent.len == wanted.len,
                    Mismatch,
                    "it sent {} bytes, not {}",
                    sent.len,
                    wanted.len
                );
                copy(&sent, &wanted, offer.gpu)?;
            }
            receives = unmatched;
            offers.retain(|(_, offer)| offer.message.try_lock().is_none_or(|held| held.is_some()));
            let pending = || {
                receives
                    .iter()
                    .map(|m| m.peer)
                    .chain(offers.iter().map(|o| o.0))
            };
            if let Some(peer) = gone.filter(|&peer| pending().any(|p| p == peer)) {
                waiting_for = peer;
                return Err(error!(PeerLost, "it has left the group"));
            }
            Ok(pending()
                .next()
                .inspect(|&peer| waiting_for = peer)
                .is_none())
        });
        for (_, offer) in offers {
            *offer.message.lock() = None;
        }
        outcome.map_err(|e| {
            if e.rank().is_some() {
                e
            } else {
                e.blame(waiting_for)
            }
        })
    }
}

impl Drop for InProcess {
    fn drop(&mut self) {
        self.mailboxes[self.rank].gone.store(true, Release);
    }
}

impl Transport for InProcess {
    fn name(&self) -> &'static str {
        "in-process"
    }

    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.mailboxes.len()
    }

    fn in_process(&self) -> bool {
        true
    }

    unsafe fn exchange(
        &self,
        sends: &[Message],
        receives: &[Message],
        deadline: &Deadline,
    ) -> Result<()> {
        self.run(sends, receives, None, deadline, |from, to, _| {
            // SAFETY: the sender cannot return while we hold its offer, and the lengths are equal.
            unsafe {
                std::ptr::copy_nonoverlapping(
                    from.address as *const u8,
                    to.address as *mut u8,
                    to.len,
                )
            };
            Ok(())
        })
    }

    unsafe fn exchange_device(
        &self,
        sends: &[Message],
        receives: &[Message],
        stream: Stream,
        deadline: &Deadline,
    ) -> Result<()> {
        stream.drain(deadline)?;
        self.run(
            sends,
            receives,
            Some(stream.gpu()),
            deadline,
            |from, to, gpu| {
                // SAFETY: as above, and the copy has ended before the offer is let go.
                unsafe {
                    stream.copy_from_peer(
                        to.address,
                        gpu.unwrap_or(stream.gpu()),
                        from.address,
                        to.len,
                    )
                }?;
                stream.drain(&Deadline::after(deadline.limit()))
            },
        )
    }
}
