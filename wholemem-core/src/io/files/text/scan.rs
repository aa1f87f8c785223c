//! The first pass over a text file, which counts the rows and checks the number of their fields.

use super::records::Records;
use super::{Layout, number};
use crate::{Error, Result};
use std::fs::File;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;
use std::time::Duration;
use wholemem_comm::{Deadline, error};

#[derive(Default)]
pub(super) struct Scan {
    pub rows: u64,
    /// Whether some number is clearly written with a decimal comma.
    pub decimal_comma: bool,
    /// The first line whose fields are all empty. Spreadsheets put such lines at the end of a
    /// file. Before a row, they are an error.
    pub first_empty_line: Option<u64>,
    content: DefaultHasher,
}

impl Scan {
    pub fn run(file: &Arc<File>, layout: &Layout) -> Result<Self> {
        let rows_per_step = layout.rows_per_step();
        let mut lines = layout.data_lines(file)?;
        let mut scan = Self::default();
        while lines.advance()? {
            let line = lines.current();
            let is_empty = line.len() > 1 && line.fields().all(<[u8]>::is_empty);
            if is_empty {
                scan.first_empty_line.get_or_insert(line.number);
                continue;
            }
            scan.add_row(line, layout)?;
            if scan.rows.is_multiple_of(rows_per_step) {
                Deadline::after(Duration::MAX).check_interrupt()?;
            }
        }
        Ok(scan)
    }

    fn add_row(&mut self, line: &Records, layout: &Layout) -> Result<()> {
        if let Some(empty_line) = self.first_empty_line {
            return Err(ambiguous_line(empty_line));
        }
        // In a file of one column, a blank line looks like a missing value.
        if layout.width == 1
            && let Some(blank_line) = line.blank_before
        {
            return Err(ambiguous_line(blank_line));
        }
        line.check_width(layout.width)?;

        let may_have_decimal_commas = layout.dialect.delimiter != b',';
        for &column in &layout.columns {
            let field = line.field(column);
            field.hash(&mut self.content);
            if may_have_decimal_commas && number::has_decimal_comma(field) {
                self.decimal_comma = true;
            }
        }
        self.rows += 1;
        Ok(())
    }

    /// A hash of all the selected fields.
    pub fn fingerprint(&self) -> u64 {
        self.content.finish()
    }
}

fn ambiguous_line(number: u64) -> Error {
    error!(
        InvalidInput,
        "line {number} is empty, and may be a row of missing values: fill it in, or remove it"
    )
}
