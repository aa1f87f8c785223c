//! Edges as they travel to their owners: a record of 64-bit words for each.

use super::EdgeArrays;
use crate::backend::Array;
use crate::backend::ops::graph::EdgeWindow;
use crate::base::Shards;

/// What a record holds after the source, the target and the id.
#[derive(Clone, Copy)]
pub(super) struct Fields {
    pub weights: bool,
    pub times: bool,
}

pub(super) struct Received {
    fields: Fields,
    sources: Vec<i64>,
    targets: Vec<i64>,
    ids: Vec<i64>,
    weights: Vec<f64>,
    times: Vec<i64>,
}

impl Fields {
    /// Adds each of the host's `edges` to the part for its owner.
    pub fn pack(self, edges: EdgeWindow, owners: &Shards, parts: &mut [Vec<u8>]) {
        for i in 0..edges.sources.len() {
            let target = edges.targets.on_host().get(i);
            let part = &mut parts[owners.place(target as u64).rank];
            part.extend(edges.sources.on_host().get(i).to_ne_bytes());
            part.extend(target.to_ne_bytes());
            part.extend((edges.first_id + i as u64).to_ne_bytes());
            if self.weights {
                part.extend(edges.weights.on_host().get(i).to_ne_bytes());
            }
            if self.times {
                part.extend(edges.times.on_host().get(i).to_ne_bytes());
            }
        }
    }

    pub fn unpack(self, parts: &[Vec<u8>]) -> Received {
        let width = 3 + usize::from(self.weights) + usize::from(self.times);
        let records = parts
            .iter()
            .flat_map(|part| part.as_chunks().0.chunks(width));
        let column = |index: usize| records.clone().map(move |record| record[index]);
        let integers = |index| column(index).map(i64::from_ne_bytes).collect();
        let mut received = Received {
            fields: self,
            sources: integers(0),
            targets: integers(1),
            ids: integers(2),
            weights: Vec::new(),
            times: Vec::new(),
        };
        if self.weights {
            received.weights = column(3).map(f64::from_ne_bytes).collect();
        }
        if self.times {
            received.times = integers(width - 1);
        }
        received
    }
}

impl Received {
    pub fn arrays(&self) -> EdgeArrays<'_> {
        EdgeArrays {
            sources: (&self.sources).into(),
            targets: Some((&self.targets).into()),
            weights: self.fields.weights.then(|| (&self.weights).into()),
            times: self.fields.times.then(|| (&self.times).into()),
        }
    }

    pub fn ids(&self) -> Array<'_> {
        (&self.ids).into()
    }
}
