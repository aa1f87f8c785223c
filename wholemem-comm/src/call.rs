//! One collective call, from its start to its end or the poisoning of the group.

use crate::error::shorten;
use crate::{Communicator, Deadline, Description, Error, ErrorKind, Result, Vote, error};
use parking_lot::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

/// A collective call in progress.
///
/// At times *an agreement is due*: the next thing that every rank sends is a vote. That holds when
/// a call begins, and inside [`Call::try_all`] and [`Call::step`]. Code that fails only returns its
/// error. If an agreement is due, the error becomes this rank's vote, so that every rank raises it
/// and the group stays usable. Otherwise [`Call::finish`] poisons the group.
pub struct Call {
    pub(crate) comm: Arc<Communicator>,
    pub(crate) number: u64,
    pub(crate) description: Mutex<Description>,
    deadline: Deadline,
    pub(crate) agreement_due: AtomicBool,
    /// Whether every rank has come to this call.
    pub(crate) attended: AtomicBool,
    /// What to tell the user if one does not.
    advice: OnceLock<&'static str>,
    /// Whether this rank, or after an agreement any rank, has more to do.
    pub(crate) continues: AtomicBool,
    /// In a call that leaves a block: the error for ranks that are still inside it.
    pub(crate) exit_reason: Option<Error>,
}

impl Call {
    pub(crate) fn new(
        comm: Arc<Communicator>,
        number: u64,
        description: Description,
        deadline: Deadline,
    ) -> Self {
        let board = comm.node.as_ref().map(|node| &node.board);
        Self {
            deadline: deadline.of_call(board, number),
            comm,
            number,
            description: Mutex::new(description),
            agreement_due: true.into(),
            attended: false.into(),
            advice: OnceLock::new(),
            continues: false.into(),
            exit_reason: None,
        }
    }

    /// The group.
    pub fn comm(&self) -> &Arc<Communicator> {
        &self.comm
    }

    /// The count of calls on this group so far, which is the same on every rank.
    pub fn number(&self) -> u64 {
        self.number
    }

    /// The deadline of this call's waits. They also end when a rank of the node fails.
    pub fn deadline(&self) -> &Deadline {
        &self.deadline
    }

    /// Adds `advice` to the error, should a rank never come to this call.
    pub fn advise_on_absence(&self, advice: &'static str) {
        self.advice.get_or_init(|| advice);
    }

    /// Has ranks that make another call fail with `reason`, where they would report a mismatch.
    pub fn set_exit_reason(&mut self, mut reason: Error) {
        reason.left_block = true;
        reason.agreed = true;
        self.exit_reason = Some(reason);
    }

    /// Tells the other ranks, with the next agreement, whether this rank has more to do after it.
    pub fn set_continues(&self, more: bool) {
        self.continues.store(more, Relaxed);
    }

    /// After an agreement, whether any rank has more to do.
    pub fn continues(&self) -> bool {
        self.continues.load(Relaxed)
    }

    /// Replaces the description, where the preparation has learnt more about the call.
    pub fn describe_as(&self, description: Description) {
        *self.description.lock() = description;
    }

    /// Makes an agreement due. Every rank does so at the same point, with no transfer under way.
    pub fn expect_agreement(&self) {
        self.agreement_due.store(true, Relaxed);
    }

    /// Holds the agreement that is due, if one is.
    pub fn confirm(&self) -> Result<()> {
        if self.agreement_due.load(Relaxed) {
            self.agree(Vote::default())?;
        }
        Ok(())
    }

    /// Runs this rank's `work`, and returns its value only if every rank's has succeeded.
    pub fn try_all<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        self.expect_agreement();
        // The peers hear of an error before the caller cleans up what they may still use.
        let value = work().map_err(|error| self.vote_if_due(error))?;
        self.confirm()?;
        Ok(value)
    }

    /// Runs a part of the call that has a description of its own, and starts with an agreement.
    /// If one was due before, it is due again afterwards.
    pub fn step<T>(&self, description: Description, body: impl FnOnce() -> Result<T>) -> Result<T> {
        let was_due = self.agreement_due.load(Relaxed);
        let outer = std::mem::replace(&mut *self.description.lock(), description);
        let value = self.try_all(body)?;
        self.describe_as(outer);
        self.agreement_due.store(was_due, Relaxed);
        Ok(value)
    }

    /// Ends the call. Afterwards every rank is past it, or the group is poisoned.
    pub fn finish<T>(&self, outcome: Result<T>) -> Result<T> {
        let error = match outcome {
            Ok(value) => match self.confirm() {
                Ok(()) => {
                    self.mark_finished();
                    return Ok(value);
                }
                Err(error) => error,
            },
            Err(error) => self.vote_if_due(error),
        };
        // Alone, a rank has nobody to fall out of step with.
        if error.agreed || self.comm.size() == 1 {
            self.mark_finished();
        } else {
            self.comm.poison(&error);
        }
        Err(self.explain(error))
    }

    /// The one place where an error becomes a vote.
    fn vote_if_due(&self, error: Error) -> Error {
        if self.agreement_due.load(Relaxed) && !error.from_board {
            return self.refuse(error);
        }
        error
    }

    fn mark_finished(&self) {
        if let Some(node) = &self.comm.node {
            node.board.finish_call(self.number);
        }
    }

    /// Adds what the user needs to find the cause.
    fn explain(&self, mut error: Error) -> Error {
        let rank = self.comm.rank();
        let peer_never_came = matches!(error.kind(), ErrorKind::Timeout | ErrorKind::PeerLost)
            && error.rank().is_some_and(|blamed| blamed != rank)
            && !self.attended.load(Relaxed);
        if let Some(advice) = self.advice.get()
            && peer_never_came
        {
            error = error.suffixed(advice);
        }
        if error.kind() == ErrorKind::Timeout {
            let calls = self.comm.latest_calls();
            error = error.suffixed(format_args!("the last calls of rank {rank} were {calls}"));
        }
        // An outer call that passes this error on has agreed on nothing.
        error.agreed = false;
        let description = self.description.lock();
        if description.text.is_empty() {
            return error;
        }
        error.prefixed(shorten(&description.text, 160))
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let text = &self.description.get_mut().text;
            self.comm.poison(&error!(PeerLost, "it panicked in {text}"));
        }
    }
}
