//! Random joins and edits, which one rank may leave early.

use super::Model;
use crate::support::*;
use wholemem_core::*;

impl Model {
    pub fn edit(&mut self) {
        let edit = self.table.edit().unwrap();
        let first = self.random.u64(..self.table.rows());
        let rest = &mut self.plain[first as usize * self.table.dim()..];
        for value in rest.iter_mut() {
            *value = self.random.i8(..) as f32;
        }
        edit.write_rows(first, &*rest).unwrap();
        self.group.barrier().unwrap();
        for _ in 0..self.random.u8(..3) {
            self.gather();
        }
        self.end_block(|| edit.finish());
    }

    /// Ranks run out of work one after another, and the rest go on.
    pub fn join(&mut self) {
        let join = self.group.join().unwrap();
        for _ in 0..self.random.u8(..8) {
            if let Some(finished) = self.sometimes_a_rank(2)
                && self.working.len() > 1
            {
                self.working.retain(|&rank| rank != finished);
            }
            self.call();
        }
        self.end_block(|| join.finish());
        self.working = (0..self.group.size()).collect();
    }

    /// All ranks `finish`, or else one drops it. Each of the others then makes a number of calls of
    /// its own, which all fail, and finishes or drops it too.
    fn end_block(&mut self, finish: impl FnOnce() -> Result<()>) {
        let Some(leaver) = self.sometimes_a_rank(2) else {
            return finish().unwrap();
        };
        let seeds: Vec<u64> = (0..self.group.size())
            .map(|_| self.random.u64(..))
            .collect();
        let mut own_random = fastrand::Rng::with_seed(seeds[self.group.rank()]);
        if self.group.rank() == leaver {
            return;
        }
        if !self.works() {
            return fails(finish(), ErrorKind::Mismatch, &["has left the"]);
        }
        let row = vec![7f32; self.table.dim()];
        for _ in 0..own_random.u8(..3) {
            fails(
                self.table.scatter(&[0], &row),
                ErrorKind::Mismatch,
                &["has left the"],
            );
        }
        if own_random.bool() {
            fails(finish(), ErrorKind::Mismatch, &["has left the"]);
        }
    }
}
