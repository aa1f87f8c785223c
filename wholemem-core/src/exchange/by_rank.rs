//! A list that is divided among the ranks.

use std::ops::Range;

/// For each rank, the part of a list that concerns it.
#[derive(Clone, Debug, Default)]
pub(crate) struct ByRank(Vec<Range<usize>>);

impl ByRank {
    /// Parts of these lengths, back to back.
    pub fn of_counts(counts: impl IntoIterator<Item = usize>) -> Self {
        let mut parts = Vec::new();
        let mut start = 0;
        for count in counts {
            parts.push(start..start + count);
            start += count;
        }
        Self(parts)
    }

    pub fn of(&self, rank: usize) -> Range<usize> {
        self.0[rank].clone()
    }

    pub fn parts(&self) -> impl Iterator<Item = Range<usize>> {
        self.0.iter().cloned()
    }

    pub fn counts(&self) -> impl Iterator<Item = usize> {
        self.0.iter().map(Range::len)
    }

    pub fn total(&self) -> usize {
        self.counts().sum()
    }

    /// The same parts back to back, with none for `rank`.
    pub fn without(&self, rank: usize) -> Self {
        let mut counts: Vec<usize> = self.counts().collect();
        counts[rank] = 0;
        Self::of_counts(counts)
    }

    /// The parts in order, with those that touch joined into one.
    pub fn runs(&self) -> Vec<Range<usize>> {
        let mut runs: Vec<Range<usize>> = Vec::new();
        for part in self.parts() {
            match runs.last_mut() {
                Some(run) if run.end == part.start => run.end = part.end,
                _ => runs.push(part),
            }
        }
        runs
    }
}

impl FromIterator<Range<usize>> for ByRank {
    fn from_iter<I: IntoIterator<Item = Range<usize>>>(parts: I) -> Self {
        Self(parts.into_iter().collect())
    }
}
