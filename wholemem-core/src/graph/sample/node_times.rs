//! Gives seeds that have no time that of their node.

use super::Seeds;
use crate::Result;
use crate::backend::{Array, Queue};
use crate::graph::Graph;
use crate::group::Options;

/// The times of one batch's seeds of one type.
struct Found {
    batch: usize,
    node_type: String,
    times: Vec<i64>,
}

pub(super) struct SeedTimes(Vec<Found>);

impl SeedTimes {
    pub fn added_to<'a>(&'a self, batches: &[Seeds<'a>]) -> Vec<Seeds<'a>> {
        let mut batches = batches.to_vec();
        for found in &self.0 {
            let times = (found.node_type.clone(), (&found.times).into());
            batches[found.batch].times.push(times);
        }
        batches
    }
}

fn on_host(queue: &Queue, ids: Array) -> Result<Vec<i64>> {
    ids.check_integers("seeds", queue)?;
    queue.cast_to_vec(ids)
}

impl Graph {
    /// Makes one gather for each node type that has times, whatever the seeds are. So it is
    /// collective unless the layout is one-sided.
    pub(super) fn node_times_of_seeds(
        &self,
        batches: &[Seeds],
        options: &Options,
    ) -> Result<SeedTimes> {
        self.check_open()?;
        let queue = self.group().queue_for(options);
        let mut all = Vec::new();
        for (node_type, table) in self.schema().node_types.iter().zip(&self.0.node_times) {
            let Some(table) = table else { continue };
            let name = &node_type.name;
            let mut of_type = Vec::new();
            for (batch, seeds) in batches.iter().enumerate() {
                let given = seeds.nodes.iter().find(|(other, _)| other == name);
                // Seeds that cannot be read are left to the sample, whose errors reach every rank.
                if let Some((_, ids)) = given.filter(|_| seeds.times_for(name).is_none())
                    && let Ok(ids) = on_host(&queue, *ids)
                {
                    of_type.push((batch, ids));
                }
            }
            let ids: Vec<i64> = of_type.iter().flat_map(|(_, ids)| ids).copied().collect();
            let times = table.gather::<i64>(&ids);
            let times = times.map_err(|error| error.prefixed("looking up the seeds' times"))?;
            let mut times = times.into_iter();
            for (batch, ids) in of_type {
                all.push(Found {
                    batch,
                    node_type: name.clone(),
                    times: times.by_ref().take(ids.len()).collect(),
                });
            }
        }
        Ok(SeedTimes(all))
    }
}
