//! LABOR's draws on the CPU. A source has one number for all lists, so each draw reads a whole list.

use super::choices::Choices;
use super::shuffle::below;

#[derive(Clone, Copy)]
pub(super) struct Labor {
    pub stream: u64,
    pub fan_out: u64,
}

impl Labor {
    /// Tells `visit` each choice's position, and whether it is kept.
    #[inline(always)]
    fn scan(self, choices: &Choices, mut visit: impl FnMut(u64, bool)) {
        let len = choices.len();
        if len <= self.fan_out {
            return (0..len).for_each(|index| visit(choices.position(index), true));
        }
        let is_kept = |source| below(self.stream, source, len) < self.fan_out;
        let mut first = 0;
        for end in choices.hidden().chain([choices.list.len]) {
            choices
                .list
                .for_each_source(first..end, |position, source| {
                    visit(position, is_kept(source));
                });
            first = end + 1;
        }
    }

    pub fn count(self, choices: &Choices) -> u64 {
        let mut count = 0;
        self.scan(choices, |_, is_kept| count += u64::from(is_kept));
        count
    }

    /// Appends the positions of `width` kept edges at most, after the first `skipped`.
    pub fn draw(self, choices: &Choices, skipped: usize, width: usize, drawn: &mut Vec<u64>) {
        let first = drawn.len();
        // Writing every position is faster than a branch that cannot be predicted.
        drawn.resize(first + skipped + width + 1, 0);
        let kept = &mut drawn[first..];
        let mut count = 0;
        self.scan(choices, |position, is_kept| {
            kept[count.min(skipped + width)] = position;
            count += usize::from(is_kept);
        });
        drawn.truncate(first + count.min(skipped + width));
        drawn.drain(first..first + count.min(skipped));
    }
}
