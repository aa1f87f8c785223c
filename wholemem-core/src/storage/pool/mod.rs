//! Pools: of rows that this rank reaches by itself, and across islands.
//!
//! Across islands, a bag is divided into a *part* for each island that owns some of its rows. Each
//! part is pooled by itself, and then a bag's parts are, in the order of the islands. The parts can
//! be pooled here, from fetched rows, or by their owners. Both ways give the same bits.
//!
//! An island here is a set of ranks that map each other's shards.

mod across;
mod at_owners;
mod fetched;
mod local;
mod parts;

pub(crate) use across::PoolAcross;
