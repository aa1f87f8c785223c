//! Weighted draws, by bisection in a list's running sums. Their time hardly grows with the list.

use super::choices::Choices;
use super::shuffle::below;

pub(super) fn visible_weight(choices: &Choices) -> u64 {
    let list = &choices.list;
    let hidden: u64 = choices.hidden().map(|position| list.weight(position)).sum();
    list.weight_before(list.len) - hidden
}

/// The position at which the weights pass `point`, without the edges at the ascending positions
/// `left_out`.
pub(super) fn position_at(
    choices: &Choices,
    left_out: impl Iterator<Item = u64>,
    mut point: u64,
) -> u64 {
    let list = &choices.list;
    for position in left_out {
        if list.weight_before(position) > point {
            break;
        }
        point += list.weight(position);
    }
    list.weights().partition_point(|sum| sum <= point) as u64
}

/// Appends the ascending positions of `fan_out` edges. Each is drawn from those still left.
pub(super) fn draw_distinct(choices: &Choices, stream: u64, fan_out: u64, drawn: &mut Vec<u64>) {
    let list = &choices.list;
    if choices.len() <= fan_out {
        let positions = (0..choices.len()).map(|index| choices.position(index));
        drawn.extend(positions.filter(|&position| list.weight(position) > 0));
        return;
    }
    let first = drawn.len();
    let mut left_out: Vec<u64> = choices.hidden().collect();
    let mut left = visible_weight(choices);
    for draw in 0..fan_out {
        if left == 0 {
            break;
        }
        let position = position_at(choices, left_out.iter().copied(), below(stream, draw, left));
        left -= list.weight(position);
        left_out.insert(
            left_out.partition_point(|&other| other < position),
            position,
        );
        drawn.push(position);
    }
    drawn[first..].sort_unstable();
}
