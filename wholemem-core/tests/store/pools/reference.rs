//! Pooling in plain loops, in the order of operations that the manual promises.

use fastrand::Rng;
use wholemem_core::*;

/// A bag is pooled in pieces of this many positions.
const PIECE: usize = 256;

#[derive(Clone, Default)]
pub struct Input {
    pub ids: Vec<i64>,
    pub offsets: Vec<i64>,
    pub weights: Option<Vec<f32>>,
}

impl Input {
    /// Divides `ids` into bags of about `size`, among them empty and much longer ones.
    pub fn divide(ids: Vec<i64>, size: usize, weighted: bool, random: &mut Rng) -> Self {
        let mut offsets = vec![0];
        loop {
            let longest = if random.u8(..30) == 0 { 900 } else { 2 * size };
            let end = offsets[offsets.len() - 1] + random.usize(..=longest) as i64;
            if end > ids.len() as i64 {
                break;
            }
            offsets.push(end);
        }
        let weights = weighted.then(|| ids.iter().map(|_| random.f32() - 0.3).collect());
        Self {
            ids,
            offsets,
            weights,
        }
    }

    pub fn bags(&self) -> Bags<'_> {
        let bags = Bags::new(&self.ids, &self.offsets);
        match &self.weights {
            Some(weights) => bags.weights(weights),
            None => bags,
        }
    }

    pub fn count(&self) -> usize {
        self.offsets.len() - 1
    }

    /// The pooled rows, given the row of each id.
    pub fn expected(&self, table: &Table, rows: &[f32], pooling: Pooling) -> Vec<f32> {
        let islands = islands_of(table);
        let mut pooled = Vec::new();
        for bag in self.offsets.windows(2) {
            let positions: Vec<usize> = (bag[0] as usize..bag[1] as usize).collect();
            let count = positions.iter().filter(|&&i| self.ids[i] >= 0).count();
            let parts = self.parts(table, &islands, positions);
            for column in 0..table.dim() {
                let term = |&i: &usize| {
                    let weight = self.weights.as_ref().map_or(1.0, |weights| weights[i]);
                    (self.ids[i] >= 0).then(|| rows[i * table.dim() + column] * weight)
                };
                let of_piece = |piece: &[usize]| join(piece.iter().filter_map(term), pooling);
                let of_part = |part: &Vec<usize>| join(part.chunks(PIECE).map(of_piece), pooling);
                let value = join(parts.iter().map(of_part), pooling);
                pooled.push(match pooling {
                    _ if count == 0 => 0.0,
                    Pooling::Mean => value / count as f32,
                    _ => value,
                });
            }
        }
        pooled
    }

    fn parts(&self, table: &Table, islands: &[Vec<usize>], bag: Vec<usize>) -> Vec<Vec<usize>> {
        if islands.len() == 1 {
            return vec![bag];
        }
        let owner = |i: usize| table.place(self.ids[i] as u64).ok().map(|place| place.rank);
        let part = |island: &Vec<usize>| {
            let owned = |&i: &usize| owner(i).is_some_and(|rank| island.contains(&rank));
            bag.iter().copied().filter(owned).collect()
        };
        islands.iter().map(part).collect()
    }
}

fn join(terms: impl Iterator<Item = f32>, pooling: Pooling) -> f32 {
    match pooling {
        Pooling::Max => terms.fold(f32::NEG_INFINITY, f32::max),
        _ => terms.fold(0.0, |sum, term| sum + term),
    }
}

/// The sets of ranks that map each other's shards.
fn islands_of(table: &Table) -> Vec<Vec<usize>> {
    let group = table.group();
    let in_own_memory = table.location() == Location::Device
        || (table.location() == Location::Host && group.gpu().is_none());
    match table.layout() {
        Layout::Continuous | Layout::Chunked => vec![(0..group.size()).collect()],
        Layout::Hierarchy if in_own_memory => group.islands().to_vec(),
        _ => (0..group.size()).map(|rank| vec![rank]).collect(),
    }
}
