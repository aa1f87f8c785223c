//! A table's bad ids and offsets: the words in which kernels leave them, and their errors.

use super::{Spec, Store};
use crate::backend::Queue;
use crate::backend::ops::{Fault, FaultPair, MAX_MARKED, Source, unmark};
use crate::memory::SpanMut;
use crate::{Error, Result};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use wholemem_comm::error;

/// After this many deferred reads, no step seems to be coming that would raise a fault on all ranks.
const MAX_READS_PAST_A_FAULT: u32 = 64;

/// One of several named tables that lie back to back in one.
pub(crate) struct Section {
    pub name: String,
    pub first_row: u64,
    pub rows: u64,
}

impl Spec {
    /// The section and the value that a marked id or offset stands for.
    fn unmarked(&self, marked: i64) -> Option<(&Section, i64)> {
        let (section, value) = unmark(marked)?;
        Some((self.sections.get()?.get(section)?, value))
    }

    pub fn bad_id(&self, id: i64, position: usize) -> Error {
        if let Some((Section { name, rows, .. }, id)) = self.unmarked(id) {
            let beyond = if id.abs() == MAX_MARKED {
                " or beyond"
            } else {
                ""
            };
            return error!(
                OutOfRange,
                "id {id}{beyond} is out of range for the table {name:?} of {rows} rows"
            );
        }
        let hint = match id {
            ..0 => ": ids do not count from the end",
            _ => "",
        };
        let rows = self.rows();
        error!(
            OutOfRange,
            "id {id} at position {position} is out of range for a table of {rows} rows{hint}"
        )
    }

    pub(super) fn bad_offset(&self, offset: i64, position: usize, problem: &str) -> Error {
        if let Some((Section { name, .. }, offset)) = self.unmarked(offset) {
            return error!(
                OutOfRange,
                "offset {offset} of {name:?} is not allowed: offsets rise from 0 to the number of \
                 ids, and there is one more than there are bags"
            );
        }
        error!(
            OutOfRange,
            "offset {offset} at position {position} {problem}"
        )
    }

    pub fn explain(&self, fault: Fault) -> Error {
        let position = fault.position as usize;
        if fault.is_offset == 0 {
            return self.bad_id(fault.value, position);
        }
        let rule = "is not allowed: offsets rise from 0, and end within the ids";
        self.bad_offset(fault.value, position, rule)
    }
}

impl Store {
    /// Where a kernel that nobody waits for leaves such a fault.
    pub fn fault(&self, pair: FaultPair) -> SpanMut<u64> {
        self.faults.rows(pair as usize..pair as usize + 1, 2)
    }

    /// The table as a source that has no ids, but may have faults to publish.
    pub fn source(&self, queue: &Queue) -> Source {
        let table = self.map(queue);
        Source {
            table,
            key_starts: table.starts,
            number: self.number,
            faults: self.faults,
            ..Source::default()
        }
    }

    fn has_fault(&self) -> bool {
        let is_set = |pair| self.fault(pair).on_host().atomic(1).load(Acquire) != 0;
        is_set(FaultPair::IdOfRead) || is_set(FaultPair::Offset)
    }

    /// As [`Store::take_fault`], for a deferred read among several ranks. It leaves a fault to the
    /// next step, unless that is long in coming.
    pub fn take_old_fault(&self) -> Result<()> {
        if !self.has_fault() {
            self.faults_left.store(0, Relaxed);
        } else if self.faults_left.fetch_add(1, Relaxed) >= MAX_READS_PAST_A_FAULT {
            return self.take_fault();
        }
        Ok(())
    }

    /// Reports, once, a bad id or offset that a one-sided kernel has met. It leaves one that a
    /// queued write will publish, so that all ranks raise it in the same call.
    pub fn take_fault(&self) -> Result<()> {
        if !self.has_fault() || self.uses.awaits_publishing() {
            return Ok(());
        }
        self.raise_fault()
            .map_err(|error| error.prefixed("in an earlier one-sided call"))
    }

    /// As [`Store::take_fault`], for the call that has launched the kernel.
    pub fn raise_fault(&self) -> Result<()> {
        let of_offset = self.take_from(FaultPair::Offset);
        let of_id = self.take_from(FaultPair::IdOfRead);
        self.raise(of_offset.or(of_id))
    }

    /// For a write that has waited for the check of its ids.
    pub fn raise_write_fault(&self) -> Result<()> {
        self.raise(self.take_from(FaultPair::IdOfWrite))
    }

    fn raise(&self, fault: Option<Fault>) -> Result<()> {
        fault.map_or(Ok(()), |fault| Err(self.spec.explain(fault)))
    }

    /// The fault in a pair of words, which it clears.
    fn take_from(&self, pair: FaultPair) -> Option<Fault> {
        let words = self.fault(pair).on_host();
        let position = words.atomic(1);
        // A forked process shares the words with its parent, whose error this is.
        if position.load(Acquire) == 0 || self.uses.process.forked() {
            return None;
        }
        Some(Fault {
            table: self.number,
            position: position.swap(0, AcqRel).checked_sub(1)?,
            value: words.atomic(0).load(Relaxed) as i64,
            is_offset: (pair == FaultPair::Offset).into(),
        })
    }
}
