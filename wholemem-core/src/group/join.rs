//! Lets ranks that have run out of batches serve the others until all have finished.
//!
//! Inside a join, each operation is announced first. A finished rank makes the same one with no ids.

use super::{Group, Turn};
use crate::table::{Table, WriteRequest};
use crate::{ErrorKind, Options, Result, Step};
use serde::{Deserialize, Serialize};
use std::sync::Arc;
use wholemem_comm::{Context, Vote, error};

/// A collective operation, without its arrays. Tables and optimizers go by their numbers.
#[derive(Serialize, Deserialize)]
pub(crate) enum Request {
    Barrier,
    /// With what the ranks call it.
    Max(String),
    Gather(Vec<u64>),
    Write(u64, WriteRequest),
    Step(u64, Step),
    /// The working ranks are about to wait in a collective call of another library, at this point.
    Pause(u32),
    /// One that needs every rank's own arguments.
    Other,
}

/// A stretch in which ranks may make different numbers of gathers, scatters, steps and barriers.
#[must_use = "call `finish` when this rank has run out of work"]
pub struct Join(Option<Group>);

impl Group {
    /// Starts a [`Join`]. Collective.
    pub fn join(&self) -> Result<Join> {
        let mut turn = self.turn(&Request::Other)?;
        turn.call("start a join", |call, lane| {
            call.settle(if lane.joining {
                Err(error!(InvalidInput, "this group is in a join already"))
            } else {
                Ok(())
            })?;
            lane.joining = true;
            Ok(Join(Some(self.clone())))
        })
    }
}

impl Join {
    /// Serves the other ranks until each of them has called this too.
    pub fn finish(mut self) -> Result<()> {
        let Some(group) = self.0.take() else {
            return Ok(());
        };
        let mut turn = group.silent_turn()?;
        turn.lane.joining = false;
        while turn.serve_until_pause()?.is_some() {}
        Ok(())
    }

    /// For the Python package: has the finished ranks return `point` from [`Join::serve`].
    #[doc(hidden)]
    pub fn pause(&self, point: u32) -> Result<()> {
        self.0
            .iter()
            .try_for_each(|group| group.turn(&Request::Pause(point)).map(drop))
    }

    /// For the Python package: serves the other ranks until they pause, or else until all of them serve.
    /// The join goes on.
    #[doc(hidden)]
    pub fn serve(&self) -> Result<Option<u32>> {
        let Some(group) = &self.0 else {
            return Ok(None);
        };
        group.silent_turn()?.serve_until_pause()
    }
}

impl Drop for Join {
    fn drop(&mut self) {
        if let Some(Ok(mut turn)) = self.0.as_ref().map(Group::silent_turn) {
            turn.lane.joining = false;
        }
    }
}

impl Turn<'_> {
    fn serve_until_pause(&mut self) -> Result<Option<u32>> {
        loop {
            match self.announce(None, 0)? {
                Some(Request::Pause(point)) => return Ok(Some(point)),
                Some(request) => self.serve(request)?,
                None => return Ok(None),
            }
        }
    }

    /// Says what this rank does next, and learns what the working rank with the greatest `priority` does.
    pub(super) fn announce(
        &mut self,
        request: Option<&Request>,
        priority: u64,
    ) -> Result<Option<Request>> {
        self.call("announce a step, or a call inside a join", |call, lane| {
            let notice = request
                .map(postcard::to_stdvec)
                .transpose()
                .context(ErrorKind::InvalidInput, "a request");
            let finished = vec![request.is_none().into()];
            let tally = call.agree(notice.map(|notice| Vote {
                notice,
                load: priority,
                counts: finished,
            }))?;
            lane.uneven |= tally.inflow > 0 && tally.notice.is_some();
            tally
                .notice
                .map(|bytes| postcard::from_bytes(&bytes))
                .transpose()
                .context(ErrorKind::Mismatch, "a request")
        })
    }

    fn serve(&mut self, request: Request) -> Result<()> {
        let (group, options) = (self.group, Options::default());
        let gone = |what, id| {
            error!(
                InvalidInput,
                "{what} {id} was dropped by a rank that has finished its join"
            )
        };
        let table = |id: u64| {
            let core = group.0.tables.find(id).ok_or_else(|| gone("table", id))?;
            Ok(Table {
                core,
                group: group.clone(),
            })
        };
        match request {
            Request::Barrier => self.barrier(&self.group.queue()),
            Request::Max(what) => self.max(&what, 0).map(drop),
            Request::Pause(_) => Ok(()),
            Request::Gather(ids) => {
                let tables = self.check("join", ids.into_iter().map(table).collect::<Result<Vec<_>>>())?;
                Table::serve_gather(self, &tables)
            }
            Request::Write(id, write) => self.check("join", table(id))?.serve_write(self, write),
            Request::Step(id, step) => {
                let optimizer: Arc<_> =
                    self.check("join", group.0.optimizers.find(id).ok_or_else(|| gone("optimizer", id)))?;
                optimizer.step(self, None, step, &options)
            }
            Request::Other => Err(self.refuse(error!(
                Unsupported,
                "a rank that has finished its join serves only gathers, scatters, steps and barriers"
            ))),
        }
    }
}
