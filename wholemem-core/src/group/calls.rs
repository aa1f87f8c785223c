//! The collective calls of a group itself.

use super::{Collective, Family, Group, Operation, Options, Request};
use crate::Result;
use serde::{Deserialize, Serialize};
use std::sync::Arc;
use wholemem_comm::Named;

/// The number under which a join serves these calls.
pub(super) const GROUP_SERVICE: u64 = 0;

/// Those that a rank can serve with nothing of its own.
#[derive(Serialize, Deserialize)]
enum GroupCall<'a> {
    Barrier,
    /// With what the ranks call it.
    Maximum(std::borrow::Cow<'a, str>),
}

impl std::fmt::Display for GroupCall<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Barrier => f.write_str("barrier"),
            Self::Maximum(name) => f.write_str(name),
        }
    }
}

impl Operation for GroupCall<'_> {
    fn request(&self) -> Option<Request> {
        Request::new(GROUP_SERVICE, self)
    }

    fn agrees_in_body(&self) -> bool {
        matches!(self, Self::Maximum(_))
    }
}

pub(super) fn serve(group: &Group, request: &Request) -> Result<()> {
    match request.arguments()? {
        GroupCall::Barrier => group.barrier(),
        GroupCall::Maximum(name) => group.max_for(&name, 0).map(drop),
    }
}

fn nothing_to_prepare(_: &Collective) -> Result<()> {
    Ok(())
}

impl Group {
    /// Waits for the prefetches and queued work on this group's tables, for the default stream,
    /// which may write views, and then for every rank. Collective.
    pub fn barrier(&self) -> Result<()> {
        self.barrier_with(&Options::default())
    }

    /// As [`Group::barrier`], for the stream of `options`.
    pub fn barrier_with(&self, options: &Options) -> Result<()> {
        let wait = |_: &Collective| {
            let services = self.0.services.all();
            let of_tables = services.iter().try_for_each(|each| each.synchronize());
            let of_views = self.drain(options);
            of_tables.and(of_views)
        };
        self.collective(&GroupCall::Barrier, wait, |_, ()| Ok(()))
    }

    /// The greatest of the ranks' values. Collective; a rank that has run out of work in a
    /// [`Join`](super::Join) gives 0.
    pub fn max(&self, value: u64) -> Result<u64> {
        self.max_for("take a maximum", value)
    }

    /// For the Python package: as [`Group::max`], under a `name` of at most 160 bytes.
    #[doc(hidden)]
    pub fn max_for(&self, name: &str, value: u64) -> Result<u64> {
        let operation = GroupCall::Maximum(name.into());
        self.collective(&operation, nothing_to_prepare, |call, ()| {
            call.maximum(value)
        })
    }

    /// Every rank's bytes, by rank. Collective, and meant for set-up and reports.
    pub fn all_gather(&self, bytes: &[u8]) -> Result<Vec<Vec<u8>>> {
        self.collective(&Named("all-gather"), nothing_to_prepare, |call, ()| {
            call.all_gather(&bytes.to_vec())
        })
    }

    /// The group of the ranks that give the same `colour`, ordered by `key` and then by rank.
    /// Collective.
    pub fn split(&self, colour: u64, key: i64) -> Result<Self> {
        self.derive(Named("split the group"), colour, key, Arc::default())
    }

    /// The same ranks with an order of calls of their own, for another thread. Collective.
    /// See [`Table::on`](crate::Table::on).
    pub fn duplicate(&self) -> Result<Self> {
        self.derive(Named("duplicate the group"), 0, 0, self.0.family.clone())
    }

    fn derive(&self, name: Named, colour: u64, key: i64, family: Arc<Family>) -> Result<Self> {
        self.collective(&name, nothing_to_prepare, |call, ()| {
            Self::over(call.split(colour, key)?, self.0.settings.clone(), family)
        })
    }
}
