//! What `pool` checks its results and its traffic against.

use crate::values;
use anyhow::Result;
use rayon::prelude::*;
use std::collections::HashSet;
use wholemem_core::{DType, Layout, Location, Pooling, Table};

/// Whether `pooled` are the rows of `ids`, pooled in bags of `size`. The last may be smaller.
pub fn are_pooled(table: &Table, pooled: &[f32], ids: &[i64], size: usize, mode: Pooling) -> bool {
    let error = values::max_error(table);
    let element = |id, column| match table.dtype() {
        DType::Bool => values::element::<bool>(id, column, 0).into(),
        _ => values::element::<f64>(id, column, 0),
    };
    let is_right = |(row, bag): (&[f32], &[i64])| {
        let count = bag.len() as f64;
        row.iter().enumerate().all(|(column, &actual)| {
            let terms = bag.iter().map(|&id| element(id, column));
            let (expected, error) = match mode {
                Pooling::Max => (terms.fold(0.0, f64::max), error),
                Pooling::Mean => (terms.sum::<f64>() / count, error),
                _ => (terms.sum(), error * count),
            };
            (f64::from(actual) - expected).abs() <= error + 1e-5 * expected
        })
    };
    let bags = ids.par_chunks(size);
    pooled.len() == bags.len() * table.dim()
        && pooled.par_chunks(table.dim()).zip(bags).all(is_right)
}

/// The bytes of rows and ids that would cross nodes in each way to pool, without a cache.
pub struct Ways {
    pub fetched: u64,
    pub at_owners: u64,
}

impl Ways {
    /// Those of one call, in which each rank pools its `ids` in bags of `size`.
    pub fn count(table: &Table, ids: &[Vec<i64>], size: usize, wire_bytes: usize) -> Result<Self> {
        let group = table.group();
        let set_of = |sets: &[Vec<usize>], rank| sets.iter().position(|set| set.contains(&rank));
        let alone: Vec<Vec<usize>> = (0..group.size()).map(|rank| vec![rank]).collect();
        let islands = match table.layout() {
            Layout::Hierarchy => group.islands(),
            _ => &alone,
        };
        let maps_shards = table.location() == Location::Device || group.gpu().is_none();
        let owning_islands = if maps_shards { islands } else { &alone };
        let id_bytes = if i32::try_from(table.rows()).is_ok() {
            4
        } else {
            8
        };

        let mut at_owners = 0;
        let mut distinct = HashSet::new();
        for (rank, ids) in ids.iter().enumerate() {
            for bag in ids.chunks(size) {
                let mut parts = HashSet::new();
                for &id in bag {
                    let owner = table.place(id as u64)?.rank;
                    if set_of(group.nodes(), owner) != set_of(group.nodes(), rank) {
                        distinct.insert((set_of(islands, rank), id));
                        parts.insert(set_of(owning_islands, owner));
                        at_owners += id_bytes;
                    }
                }
                // A part has an offset, and comes back as f32.
                at_owners += (parts.len() * 4 * (1 + table.dim())) as u64;
            }
        }
        let fetched = (distinct.len() * (8 + wire_bytes)) as u64;
        Ok(Self { fetched, at_owners })
    }
}
