//! Lets ranks that have run out of batches serve the others until all have finished.
//!
//! Inside a join, each call is announced first. A finished rank makes the same one with no ids.

use super::{Block, Collective, Group, Operation, Request, calls};
use crate::{Error, ErrorKind, Result};

use serde::{Deserialize, Serialize};
use std::thread::ThreadId;
use wholemem_comm::{Call, Context, Description, Named, Vote, ensure, error};

/// A stretch in which ranks may make different numbers of gathers, scatters, samples, steps and
/// barriers.
///
/// If a rank drops it unfinished, the other ranks' calls inside it fail, and so does their
/// [`Join::finish`]. Once every rank has left it, the group goes on as before.
#[must_use = "call `finish` when this rank has run out of work"]
pub struct Join {
    group: Group,
    block: Block,
}

#[derive(Default)]
pub(super) struct JoinState {
    open: bool,
    /// The thread that serves the others, once this rank has finished.
    server: Option<ThreadId>,
    /// Whether this rank's next call is one that a working rank has announced already.
    pub announced: bool,
    /// Whether some rank has ever served the others, and so has made fewer calls.
    uneven: bool,
}

impl JoinState {
    pub fn is_served_by_another_thread(&self) -> bool {
        self.server
            .is_some_and(|server| server != std::thread::current().id())
    }
}

/// What the working ranks do next.
#[derive(Serialize, Deserialize)]
enum Notice {
    Call(Request),
    /// A call that needs every rank's own arguments.
    UnservableCall,
    /// They are about to wait in a collective call of another library, at this point.
    Pause(u32),
}

/// The agreement that precedes each call inside a join. Its text is that of the call.
#[derive(Serialize)]
struct Announcement<'a> {
    #[serde(skip)]
    text: &'a dyn std::fmt::Display,
}

impl std::fmt::Display for Announcement<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} in a join", self.text)
    }
}

/// Tells the finished ranks of `operation`. Says whether this rank is in a join. It has the turn.
pub(super) fn announce_if_open(group: &Group, operation: &impl Operation) -> Result<bool> {
    let mut state = group.0.join.lock();
    if !state.open || std::mem::take(&mut state.announced) {
        return Ok(state.open);
    }
    drop(state);
    let notice = match operation.request() {
        Some(request) => Notice::Call(request),
        None => Notice::UnservableCall,
    };
    announce(group, operation, Some(notice))?;
    Ok(true)
}

/// Gives this rank's `notice`, or none if it has finished, and returns that of a working rank.
fn announce(
    group: &Group,
    text: &dyn std::fmt::Display,
    notice: Option<Notice>,
) -> Result<Option<Notice>> {
    let call = group.begin(Description::of(&Announcement { text }))?;
    call.finish(swap_notices(group, &call, notice))
}

fn swap_notices(group: &Group, call: &Call, own: Option<Notice>) -> Result<Option<Notice>> {
    let mut vote = Vote::default();
    match own {
        Some(notice) => {
            let bytes = postcard::to_stdvec(&notice);
            vote.notice = Some(bytes.context(ErrorKind::InvalidInput, "a notice")?);
        }
        // The ranks count those that have finished.
        None => vote.counts = vec![1],
    }
    let tally = call.agree(vote)?;
    let Some(bytes) = tally.notice else {
        return Ok(None);
    };
    group.0.join.lock().uneven |= tally.inflow > 0;
    let notice = postcard::from_bytes(&bytes).context(ErrorKind::Mismatch, "a notice")?;
    Ok(Some(notice))
}

impl Group {
    /// Starts a [`Join`]. Collective.
    pub fn join(&self) -> Result<Join> {
        let check = |_: &Collective| {
            let open = self.0.join.lock().open;
            ensure!(!open, InvalidInput, "this group is in a join already");
            Ok(())
        };
        self.collective(&Named("start a join"), check, |_, ()| Ok(()))?;
        self.0.join.lock().open = true;
        Ok(Join {
            group: self.clone(),
            block: Block::new(self, "join"),
        })
    }

    /// Whether a join has ever let some rank make fewer calls than another. The same on all ranks.
    pub(crate) fn was_uneven(&self) -> bool {
        self.0.join.lock().uneven
    }

    /// For a job that resumes after such a join.
    pub(crate) fn note_uneven(&self) {
        self.0.join.lock().uneven = true;
    }
}

impl Join {
    /// Serves the other ranks until each of them has called this too. If one of their calls fails
    /// and they go on, so does this.
    pub fn finish(mut self) -> Result<()> {
        loop {
            match self.serve() {
                Ok(Some(_pause)) => {}
                Ok(None) => {
                    self.block.close();
                    return Ok(());
                }
                Err(error) => {
                    self.leave(Some(&error));
                    return Err(error);
                }
            }
        }
    }

    /// For the Python package: leaves unfinished, for `cause`. Without one, the process is about
    /// to end, and the others are told only if it makes another call.
    #[doc(hidden)]
    pub fn leave(mut self, cause: Option<&Error>) {
        self.block.leave(cause);
    }

    /// For the Python package: has the finished ranks return `point` from [`Join::serve`].
    #[doc(hidden)]
    pub fn pause(&self, point: u32) -> Result<()> {
        let _turn = self.group.turn_in_step()?;
        let notice = Notice::Pause(point);
        announce(&self.group, &"wait for torch", Some(notice))?;
        Ok(())
    }

    /// For the Python package: serves the other ranks until they pause, or else until all of them
    /// serve. The join goes on.
    #[doc(hidden)]
    pub fn serve(&self) -> Result<Option<u32>> {
        let state = &self.group.0.join;
        state.lock().server = Some(std::thread::current().id());
        let outcome = self.serve_until_pause();
        state.lock().server = None;
        outcome
    }

    fn serve_until_pause(&self) -> Result<Option<u32>> {
        let group = &self.group;
        loop {
            let turn = group.turn_in_step()?;
            let notice = announce(group, &"serve the others", None);
            drop(turn);
            let served = match notice {
                Ok(None) => return Ok(None),
                Ok(Some(Notice::Pause(point))) => return Ok(Some(point)),
                Ok(Some(Notice::Call(request))) => group.answer(|| serve_call(group, &request)),
                Ok(Some(Notice::UnservableCall)) => group.answer(|| Err(unservable())),
                Err(error) => Err(error),
            };
            // Any other error is that of the working ranks, which may catch it and go on.
            if let Err(error) = served
                && ends_the_join(group, &error)
            {
                return Err(error);
            }
        }
    }
}

fn serve_call(group: &Group, request: &Request) -> Result<()> {
    match request.service {
        calls::GROUP_SERVICE => calls::serve(group, request),
        number => group.service(number)?.serve(group, request),
    }
}

fn unservable() -> Error {
    error!(
        Unsupported,
        "a rank that has finished its join serves only gathers, scatters, samples, steps and \
         barriers"
    )
}

fn ends_the_join(group: &Group, error: &Error) -> bool {
    let poisoned = group.comm().check().is_err();
    poisoned || error.tells_of_exit() || error.kind() == ErrorKind::Interrupted
}

impl Drop for Join {
    fn drop(&mut self) {
        if !self.group.comm().forked() {
            self.group.0.join.lock().open = false;
        }
    }
}
