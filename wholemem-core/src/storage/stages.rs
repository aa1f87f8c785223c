//! Where the stages of a window land in its buffer.

use std::ops::Range;

/// At most one row in this many is early. Those take longer to come than a batch takes to fill.
const ROWS_PER_EARLY_ROW: usize = 16;

pub(super) struct Stage {
    /// Its places among the distinct keys.
    pub keys: Range<usize>,
    /// Where in the buffer its rows land, back to back.
    pub first_row: usize,
    /// How many of its first rows outlast it.
    pub kept: usize,
    /// How many of its last rows may land while the batch before is still being filled.
    pub early: usize,
    /// Whether the plan has an order for the rows before those.
    pub is_ordered: bool,
}

impl Stage {
    pub fn end_row(&self) -> usize {
        self.first_row + self.keys.len()
    }
}

/// `bounds` says where each label's keys begin, and where the last one's end.
pub(super) fn stages_of(bounds: &[u64]) -> Vec<Stage> {
    let mut stages = Vec::new();
    let mut kept_rows = 0;
    for of_stage in bounds.windows(3).step_by(2) {
        let kept = (of_stage[1] - of_stage[0]) as usize;
        stages.push(Stage {
            keys: of_stage[0] as usize..of_stage[2] as usize,
            first_row: kept_rows,
            kept,
            early: 0,
            is_ordered: false,
        });
        kept_rows += kept;
    }
    stages
}

/// Keeps the link busy during a fill, with rows that land beyond all that the fill reads. The first
/// stage has none, since it follows a batch of another window.
pub(super) fn find_early_rows(stages: &mut [Stage]) {
    let mut read_end = usize::MAX;
    for stage in stages {
        let beyond = stage.end_row().saturating_sub(read_end);
        stage.early = beyond.min(stage.keys.len() / ROWS_PER_EARLY_ROW);
        read_end = stage.end_row();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn early_rows_land_beyond_the_stage_before() {
        let mut stages = stages_of(&[0, 100, 320, 370, 640, 640, 915, 915, 1015]);
        find_early_rows(&mut stages);
        let ends: Vec<usize> = stages.iter().map(Stage::end_row).collect();
        assert_eq!(ends, [320, 420, 425, 250]);
        let early: Vec<usize> = stages.iter().map(|stage| stage.early).collect();
        assert_eq!(early, [0, 20, 5, 0]);
    }
}
