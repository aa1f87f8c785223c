//! Freeing a table's memory on every rank.

use super::{Access, Table, TableName};
use crate::Result;
use crate::group::{Collective, Operation};
use crate::memory::await_releases;
use serde::Serialize;

#[derive(Serialize)]
struct Close<'a>(&'a TableName);

impl std::fmt::Display for Close<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "close {}", self.0)
    }
}

impl Operation for Close<'_> {}

impl Table {
    /// Frees the table's memory, or leaves that to its last [`View`](super::View). Later calls
    /// fail. Collective.
    pub fn close(&self) -> Result<()> {
        if self.is_closed() {
            return Ok(());
        }
        let prepare = |call: &Collective| {
            let store = self.hold_in(call, Access::Write)?;
            store.uses.follow_all(&self.group.queue().host())?;
            Ok(store)
        };
        self.group
            .collective(&Close(self.name()), prepare, |call, store| {
                store.close();
                call.try_all(|| await_releases(call.deadline()))
            })
    }
}
