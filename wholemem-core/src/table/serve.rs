//! A table's part in the calls of others, once this rank has finished its join.

use super::fetch::gather_call;
use super::lookahead::plan_nothing;
use super::pool::pool_nothing;
use super::scatter::{Scatter, ScatterKind};
use super::warm::Warming;
use super::{Core, Table};
use crate::backend::Array;
use crate::backend::ops::Fault;
use crate::base::{DType, Pooling};
use crate::group::{Group, JoinService, Options, Request};
use crate::{Error, Result};
use serde::{Deserialize, Serialize};
use std::any::Any;
use std::sync::Arc;
use wholemem_comm::error;

#[derive(Serialize, Deserialize)]
pub(super) enum TableRequest {
    /// With the numbers of all tables on the route.
    Gather(Vec<u64>),
    Scatter(ScatterKind),
    Pool(Pooling),
    /// With the number of its batches.
    PlanWindow(usize),
    WarmCache(Warming),
}

impl JoinService for Core {
    fn serve(self: Arc<Self>, group: &Group, request: &Request) -> Result<()> {
        let table = Table {
            core: self,
            group: group.clone(),
        };
        match request.arguments()? {
            TableRequest::Gather(numbers) => {
                let find = |number| find_table(group, number);
                let tables: Vec<Table> = numbers.into_iter().map(find).collect::<Result<_>>()?;
                gather_call(&tables, group.queue(), &Options::default(), |together| {
                    together.gather_nothing()
                })
            }
            TableRequest::Scatter(kind) => {
                let ids = Array::empty(DType::I64);
                let values = Array::empty(table.dtype());
                Scatter::run(&table, kind, ids, values, &Options::default())
            }
            TableRequest::Pool(pooling) => pool_nothing(&table, pooling),
            TableRequest::PlanWindow(batches) => plan_nothing(&table, batches),
            TableRequest::WarmCache(warming) => table.switch_cache(warming),
        }
    }

    fn synchronize(&self) -> Result<()> {
        self.wait_for_uses()
    }

    fn explain(&self, fault: Fault) -> Error {
        self.spec.explain(fault).prefixed(&self.name)
    }
}

fn find_table(group: &Group, number: u64) -> Result<Table> {
    let service: Arc<dyn Any + Send + Sync> = group.service(number)?;
    let not_a_table = |_| error!(Mismatch, "there is no table {number}");
    Ok(Table {
        core: service.downcast().map_err(not_a_table)?,
        group: group.clone(),
    })
}
