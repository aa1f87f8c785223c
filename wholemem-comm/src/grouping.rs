//! Divisions of the ranks into sets.

#[derive(Clone, Copy, Debug)]
struct Membership {
    set: usize,
    position: usize,
}

/// A division of the ranks into sets: nodes, or islands.
#[derive(Clone, Debug)]
pub struct Grouping {
    sets: Vec<Vec<usize>>,
    /// By rank.
    memberships: Vec<Membership>,
}

impl Grouping {
    /// Puts each rank in the first set with all of whose members it belongs `together`.
    pub fn by(ranks: usize, together: impl Fn(usize, usize) -> bool) -> Self {
        let mut sets: Vec<Vec<usize>> = Vec::new();
        let mut memberships = Vec::new();
        for rank in 0..ranks {
            let fits = |set: &Vec<usize>| set.iter().all(|&other| together(rank, other));
            let set = sets.iter().position(fits).unwrap_or(sets.len());
            if set == sets.len() {
                sets.push(Vec::new());
            }
            let position = sets[set].len();
            memberships.push(Membership { set, position });
            sets[set].push(rank);
        }
        Self { sets, memberships }
    }

    /// The sets, each in rank order.
    pub fn sets(&self) -> &[Vec<usize>] {
        &self.sets
    }

    /// The index of the set that holds `rank`.
    pub fn index(&self, rank: usize) -> usize {
        self.memberships[rank].set
    }

    /// The ranks in the same set as `rank`, itself included.
    pub fn members(&self, rank: usize) -> &[usize] {
        &self.sets[self.index(rank)]
    }

    /// The position of `rank` in its set.
    pub fn position(&self, rank: usize) -> usize {
        self.memberships[rank].position
    }

    /// The member of `rank`'s set that deals with `other`: the one at `other`'s position, modulo
    /// the set's size. Traffic thus stays on its rail.
    pub fn relay(&self, rank: usize, other: usize) -> usize {
        let members = self.members(rank);
        members[self.position(other) % members.len()]
    }

    fn other_sets(&self, rank: usize) -> impl Iterator<Item = &Vec<usize>> {
        let own = self.index(rank);
        self.sets
            .iter()
            .filter(move |set| self.index(set[0]) != own)
    }

    /// The ranks of other sets to which `rank` speaks for its own.
    pub(crate) fn rail_targets(&self, rank: usize) -> impl Iterator<Item = usize> {
        let others = self.other_sets(rank).flatten().copied();
        others.filter(move |&other| self.relay(rank, other) == rank)
    }

    /// For each other set, the member that speaks to `rank`.
    pub(crate) fn rail_sources(&self, rank: usize) -> impl Iterator<Item = usize> {
        self.other_sets(rank)
            .map(move |set| self.relay(set[0], rank))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gpus_without_peer_access_form_smaller_islands() {
        let bridged = |a: usize, b: usize| a / 2 == b / 2 || (a, b) == (2, 0);
        let islands = Grouping::by(5, bridged);
        assert_eq!(islands.sets(), [vec![0, 1], vec![2, 3], vec![4]]);
    }

    #[test]
    fn relays_wrap_around_in_a_smaller_set() {
        let nodes = Grouping::by(5, |a, b| (a < 2) == (b < 2));
        assert_eq!([2, 3, 4].map(|owner| nodes.relay(1, owner)), [0, 1, 0]);
        assert_eq!([0, 1].map(|owner| nodes.relay(4, owner)), [2, 3]);
    }
}
