//! Scatters.

use super::serve::TableRequest;
use super::write::{self, PreparedWrite, Write};
use super::{Table, TableName};
use crate::Result;
use crate::backend::Array;
use crate::backend::ops::Formula;
use crate::group::{Operation, Options, Request};
use serde::{Deserialize, Serialize};

impl Table {
    /// Writes `values`, with a cast, to the rows of `ids`. Of repeated ids the last wins, and among
    /// ranks the highest. With a bad id on any rank, nothing changes. Collective.
    pub fn scatter<'a, 'b>(
        &self,
        ids: impl Into<Array<'a>>,
        values: impl Into<Array<'b>>,
    ) -> Result<()> {
        self.scatter_with(ids, values, &Options::default())
    }

    /// As [`Table::scatter`], with options.
    pub fn scatter_with<'a, 'b>(
        &self,
        ids: impl Into<Array<'a>>,
        values: impl Into<Array<'b>>,
        options: &Options,
    ) -> Result<()> {
        let kind = match options.unique {
            true => ScatterKind::StoreUnique,
            false => ScatterKind::Store,
        };
        Scatter::run(self, kind, ids.into(), values.into(), options)
    }

    /// Adds `values` to the rows of `ids`, in an order that depends on the input and the topology
    /// alone. Collective.
    pub fn scatter_add<'a, 'b>(
        &self,
        ids: impl Into<Array<'a>>,
        values: impl Into<Array<'b>>,
    ) -> Result<()> {
        self.scatter_add_with(ids, values, &Options::default())
    }

    /// As [`Table::scatter_add`], with options.
    pub fn scatter_add_with<'a, 'b>(
        &self,
        ids: impl Into<Array<'a>>,
        values: impl Into<Array<'b>>,
        options: &Options,
    ) -> Result<()> {
        Scatter::run(self, ScatterKind::Add, ids.into(), values.into(), options)
    }

    /// For the Python package: checks that the encoding can hold `values`, which are the rows of a
    /// scatter from the position `first` on.
    #[doc(hidden)]
    pub fn check_encodable(&self, values: Array, first: usize, options: &Options) -> Result<()> {
        let queue = self.group.queue_for(options);
        values.check_device("values", &queue)?;
        self.spec().check_encodable(&queue, values, first, |_| true)
    }
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(super) enum ScatterKind {
    Store,
    StoreUnique,
    Add,
}

#[derive(Serialize)]
pub(super) struct Scatter<'a> {
    table: &'a TableName,
    kind: ScatterKind,
}

impl std::fmt::Display for Scatter<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let verb = match self.kind {
            ScatterKind::Store => "scatter",
            ScatterKind::StoreUnique => "scatter unique ids",
            ScatterKind::Add => "scatter-add",
        };
        write!(f, "{verb} to {}", self.table)
    }
}

impl Operation for Scatter<'_> {
    fn request(&self) -> Option<Request> {
        Request::new(self.table.number, &TableRequest::Scatter(self.kind))
    }

    fn agrees_in_body(&self) -> bool {
        true
    }
}

impl Scatter<'_> {
    pub fn run(
        table: &Table,
        kind: ScatterKind,
        ids: Array,
        values: Array,
        options: &Options,
    ) -> Result<()> {
        let formula = match kind {
            ScatterKind::Store | ScatterKind::StoreUnique => Formula::Store,
            ScatterKind::Add => Formula::Add,
        };
        let write = Write {
            table,
            formula,
            unique: kind == ScatterKind::StoreUnique,
            ids,
            values,
            options: *options,
        };
        let operation = Scatter {
            table: table.name(),
            kind,
        };
        if options.one_sided {
            return write::one_sided(write).map_err(|error| error.prefixed(operation));
        }
        table.group.collective(
            &operation,
            |call| PreparedWrite::new(call, write),
            |call, prepared| prepared.run(call),
        )
    }
}
