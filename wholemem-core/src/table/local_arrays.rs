//! The source of [`TableBuilder::from_local`].

use super::copy::copy_table;
use super::sources::{check_array, write_shard};
use super::{Content, Origin, Table, TableBuilder};
use crate::Result;
use crate::backend::Array;
use crate::base::{DType, Partition};
use crate::group::Collective;
use crate::storage::Location;
use serde::{Deserialize, Serialize};
use wholemem_comm::{Description, Named, ensure, error};

/// What one rank's array is.
#[derive(Serialize, Deserialize)]
struct LocalShape {
    rows: u64,
    row: RowType,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct RowType {
    shape: Vec<u64>,
    dtype: DType,
}

impl std::fmt::Display for RowType {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} rows of shape {:?}", self.dtype, self.shape)
    }
}

/// An array on each rank, which follow each other in rank order.
pub(super) struct LocalArrays<'a> {
    counts: Vec<u64>,
    row: RowType,
    values: Array<'a>,
}

impl<'a> LocalArrays<'a> {
    pub fn open(call: &Collective, shape: &[u64], values: Array<'a>) -> Result<Self> {
        let Some((&rows, row_shape)) = shape.split_first() else {
            return Err(error!(InvalidInput, "a single number is no table"));
        };
        // A rank without rows may not know their width.
        if rows > 0 || values.len() > 0 {
            check_array(call.group(), shape, values)?;
        }
        let row = RowType {
            shape: row_shape.into(),
            dtype: values.dtype,
        };
        let own = LocalShape { rows, row };
        let compare = Description::of(&Named("compare the ranks' arrays"));
        let all = call.step(compare, || call.all_gather(&own))?;
        let first = all.iter().position(|part| part.rows > 0).unwrap_or(0);
        let row = all[first].row.clone();
        for (rank, part) in all.iter().enumerate() {
            ensure!(
                part.rows == 0 || part.row == row,
                Mismatch,
                "the ranks disagree: rank {first} has {row}, and rank {rank} has {}",
                part.row
            );
        }
        Ok(Self {
            counts: all.iter().map(|part| part.rows).collect(),
            values: if rows > 0 {
                values
            } else {
                Array::empty(row.dtype)
            },
            row,
        })
    }

    fn write_in_place(&self, call: &Collective, table: &Table) -> Result<()> {
        write_shard(call, table, |writer| writer.write_local(0, self.values))
    }
}

impl Content for LocalArrays<'_> {
    fn shape(&self) -> Vec<u64> {
        let rows = self.counts.iter().sum();
        [&[rows], &self.row.shape[..]].concat()
    }

    fn dtype(&self) -> DType {
        self.row.dtype
    }

    fn origin(&self) -> Origin {
        Origin::Local
    }

    fn partition(&self) -> Partition {
        Partition::Counts(self.counts.clone())
    }

    fn fill(&self, call: &Collective, table: &Table) -> Result<()> {
        if table.spec().shards.in_id_order() && table.shard_rows() == self.counts {
            return self.write_in_place(call, table);
        }
        let as_given = TableBuilder::new(table.shape(), table.dtype())
            .encoding(table.encoding())
            .location(Location::Host)
            .partition(self.partition())
            .build_in(call)?;
        self.write_in_place(call, &as_given)?;
        copy_table(call, &as_given, table)
    }
}
