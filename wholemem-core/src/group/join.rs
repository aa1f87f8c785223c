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
    Max,
    Gather(Vec<u64>),
    Write(u64, WriteRequest),
    Step(u64, Step),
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
        let Some(group) = self.0.take() else { return Ok(()) };
        let mut turn = group.silent_turn()?;
        turn.lane.joining = false;
        while let Some(request) = turn.announce(None)? {
            turn.serve(request)?;
        }
        Ok(())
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
    /// Says what this rank does next, and learns what one of the working ranks does.
    pub(super) fn announce(&mut self, request: Option<&Request>) -> Result<Option<Request>> {
        self.call("go on with a join", |call, _| {
            let notice =
                request.map(postcard::to_stdvec).transpose().context(ErrorKind::InvalidInput, "a request");
            let verdict = call.agree(notice.map(|notice| Vote { notice, ..Vote::default() }))?;
            verdict
                .notice
                .map(|bytes| postcard::from_bytes(&bytes))
                .transpose()
                .context(ErrorKind::Mismatch, "a request")
        })
    }

    fn serve(&mut self, request: Request) -> Result<()> {
        let (group, options) = (self.group, Options::default());
        let gone =
            |what, id| error!(InvalidInput, "{what} {id} was dropped by a rank that has finished its join");
        let table = |id: u64| {
            let core = group.0.tables.find(id).ok_or_else(|| gone("table", id))?;
            Ok(Table { core, group: group.clone() })
        };
        match request {
            Request::Barrier => self.barrier(&self.group.queue()),
            Request::Max => self.max("take a maximum", 0).map(drop),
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
