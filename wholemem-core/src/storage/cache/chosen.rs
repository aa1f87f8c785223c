//! Which rows a fixed cache holds.

use crate::Result;
use crate::backend::ops::Word;
use crate::base::Shards;
use crate::memory::zeroed;

/// The bitmap of the `count` hottest keys of those `owners`.
pub(super) fn hottest(
    shards: &Shards,
    hotness: &[f32],
    owners: &[usize],
    count: usize,
) -> Result<Vec<Word>> {
    let of_owner = |&owner: &usize| {
        let ids = shards.ranges(owner).flatten();
        (shards.starts[owner]..).zip(ids.map(|id| hotness[id as usize]))
    };
    let candidates = || owners.iter().flat_map(of_owner);
    let mut values = zeroed::<f32>(owners.iter().map(|&owner| shards.count(owner)).sum())?;
    for (value, (_, hotness)) in values.iter_mut().zip(candidates()) {
        *value = hotness;
    }
    let mut words = zeroed::<Word>(shards.rows() as usize / 32 + 1)?;
    let count = count.min(values.len());
    if count == 0 {
        return Ok(words);
    }
    let (hotter, &mut least, _) = values.select_nth_unstable_by(count - 1, |a, b| b.total_cmp(a));
    // Of the rows that are just hot enough, the first ones get in.
    let mut ties = count - hotter.iter().filter(|&&value| value > least).count();
    for (key, hotness) in candidates() {
        let wins_tie = hotness == least && ties > 0;
        if wins_tie {
            ties -= 1;
        }
        if wins_tie || hotness > least {
            words[key as usize / 32].bits |= 1 << (key % 32);
        }
    }
    let mut before = 0;
    for word in &mut words {
        word.before = before;
        before += word.bits.count_ones();
    }
    Ok(words)
}

/// The keys of a bitmap, in order.
pub(super) fn keys(words: &[Word]) -> impl Iterator<Item = u64> {
    let marked = (0u64..).zip(words).filter(|(_, word)| word.bits != 0);
    marked.flat_map(|(index, word)| {
        let bits = (0..32).filter(move |bit| word.bits >> bit & 1 == 1);
        bits.map(move |bit| 32 * index + bit)
    })
}
