//! Blocks: stretches of collective calls, such as a join or an edit, that ranks enter and end
//! together.
//!
//! A rank that leaves one early skips calls that the others still make. So it answers each of them
//! with its reason, until all ranks have left. That happens on a thread, because the others may be
//! waiting for this rank in another library's call.

use super::Group;
use super::collective::lock_lane;

use crate::{Error, Result};
use parking_lot::Mutex;
use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;
use wholemem_comm::{Communicator, Deadline, Description, Helper, Named, error};

/// How long a rank waits for the others to leave, before it goes on beside the thread.
const PATIENCE: Duration = Duration::from_secs(2);

/// This rank's part in a block. Dropping it leaves the block early.
pub(crate) struct Block {
    group: Group,
    name: &'static str,
    open: bool,
}

impl Block {
    /// Made by every rank, once the call that starts the block has succeeded.
    pub fn new(group: &Group, name: &'static str) -> Self {
        Self {
            group: group.clone(),
            name,
            open: true,
        }
    }

    /// Ends the block, after an agreement in which every rank does so.
    pub fn close(&mut self) {
        self.open = false;
    }

    /// Leaves early, unless the block has ended. The other ranks' calls inside it fail with
    /// `cause`. Without one, they are told only if this rank makes another collective call, which
    /// suits a process that is about to end.
    pub fn leave(&mut self, cause: Option<&Error>) {
        let anybody_to_tell = self.record_exit(cause.unwrap_or(&unfinished()));
        if anybody_to_tell && cause.is_some() {
            self.group.0.exits.tell_now(&self.group);
        }
    }

    /// Says whether there is anybody to tell.
    fn record_exit(&mut self, cause: &Error) -> bool {
        let comm = self.group.comm();
        let was_open = std::mem::take(&mut self.open);
        if !was_open || comm.size() == 1 || comm.forked() || comm.check().is_err() {
            return false;
        }
        let rank = comm.rank();
        let reason = cause.clone().blame(cause.rank().unwrap_or(rank));
        let reason = reason.prefixed(format_args!("rank {rank} has left the {}", self.name));
        self.group.0.exits.pending.lock().push_back(reason);
        true
    }
}

fn unfinished() -> Error {
    error!(Mismatch, "it was dropped unfinished")
}

impl Drop for Block {
    fn drop(&mut self) {
        self.leave(Some(&unfinished()));
    }
}

/// The blocks that this rank has left, and that other ranks may still be in.
pub(super) struct Exits {
    /// The reason for each exit, in order.
    pending: Arc<Mutex<VecDeque<Error>>>,
    /// That of the threads.
    deadline: Deadline,
}

impl Exits {
    pub fn new(comm: &Communicator) -> Self {
        Self {
            pending: Arc::default(),
            deadline: comm.deadline().until_exit(),
        }
    }

    /// Tells of the pending exits on this thread, which holds the lane. If that fails the group is
    /// poisoned, which the next call reports.
    pub fn catch_up(&self, comm: &Arc<Communicator>) {
        _ = tell(comm, &self.pending, &comm.deadline());
    }

    /// Has a thread tell of the pending exits. Without one, the next call does.
    fn tell_now(&self, group: &Group) {
        let comm = group.comm().clone();
        let lane = group.0.lane.clone();
        let pending = self.pending.clone();
        let deadline = self.deadline.clone();
        let helper = Helper::enter();
        let work = move || {
            let _helper = helper;
            let _lane = lock_lane(&lane, &deadline.extended(Duration::MAX))?;
            tell(&comm, &pending, &deadline)
        };
        // It is never joined: it may need Python's lock, which whoever drops the group can hold.
        if let Ok(thread) = std::thread::Builder::new()
            .name("wholemem".into())
            .spawn(work)
        {
            _ = Deadline::after(PATIENCE).until(|| Ok(thread.is_finished()));
        }
    }

    /// Stops waiting for the other ranks.
    pub fn abandon(&self) {
        self.deadline.abandon();
    }
}

impl Drop for Exits {
    fn drop(&mut self) {
        self.abandon();
    }
}

/// For each pending exit, takes part in the other ranks' calls until all of them are leaving too.
fn tell(
    comm: &Arc<Communicator>,
    pending: &Mutex<VecDeque<Error>>,
    deadline: &Deadline,
) -> Result<()> {
    let next = || pending.lock().pop_front();
    while let Some(reason) = next() {
        loop {
            let description = Description::of(&Named("wait for the others to leave a block"));
            let mut call = comm.begin(description, deadline.clone())?;
            call.set_exit_reason(reason.clone());
            if call.finish(Ok(())).is_ok() {
                break;
            }
            deadline
                .check_interrupt()
                .inspect_err(|_| comm.poison(&reason))?;
        }
    }
    Ok(())
}
