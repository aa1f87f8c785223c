//! Whether the first line names the columns, and which of them are read.

use super::number::is_name;
use super::records::Records;
use crate::Result;
use wholemem_comm::{ensure, error};

const ADVICE: &str = "pass header=True if it names the columns, or header=False if it is a row";

pub(super) struct FirstLine {
    number: u64,
    fields: Vec<String>,
}

pub(super) enum Role {
    Header,
    Row,
    /// Taken for a row, with this warning.
    Doubtful(String),
}

/// Whether `fields` are the numbers from `first` on, in plain digits.
fn counts_from<'a>(first: usize, fields: impl Iterator<Item = &'a [u8]>) -> bool {
    (first..)
        .zip(fields)
        .all(|(number, field)| field == number.to_string().as_bytes())
}

impl FirstLine {
    pub fn of(records: &Records) -> Self {
        let fields = records
            .fields()
            .map(|field| String::from_utf8_lossy(field).into())
            .collect();
        Self {
            number: records.line,
            fields,
        }
    }

    pub fn width(&self) -> usize {
        self.fields.len()
    }

    /// pandas and R write a frame's index as a first column without a name.
    fn has_index(&self) -> bool {
        self.width() > 1 && ["", "Unnamed: 0"].contains(&self.fields[0].as_str())
    }

    /// What this line is, where the user has not said. `second` is the next, if there is one.
    pub fn role(&self, second: Option<&Records>, selected: Option<&[String]>) -> Result<Role> {
        let fields = || {
            self.fields
                .iter()
                .skip(self.has_index().into())
                .map(String::as_bytes)
        };
        let selects_a_name = |name: &String| is_name(name.as_bytes()) && self.fields.contains(name);
        // Without names of their own, pandas numbers the columns.
        let numbered = counts_from(0, fields());
        let Some(other) = fields().find(|field| !is_name(field)) else {
            return Ok(Role::Header);
        };
        if (numbered && self.has_index()) || selected.into_iter().flatten().any(selects_a_name) {
            return Ok(Role::Header);
        }
        let line = self.number;
        ensure!(
            !fields().any(is_name),
            InvalidInput,
            "line {line} holds both names and {}: {ADVICE}",
            if other.is_empty() {
                "empty fields"
            } else {
                "other values"
            }
        );
        let Some(second) = second.filter(|_| numbered) else {
            return Ok(Role::Row);
        };
        if self.width() > 1 && counts_from(self.width(), second.fields()) {
            return Ok(Role::Row);
        }
        let doubt = format!(
            "line {line} counts from 0, as the header of a pandas frame without names does"
        );
        // Labels and edges often start with 0, or with 0 and 1.
        let whole_numbers = second.fields().all(|field| {
            field
                .iter()
                .all(|&byte| byte.is_ascii_digit() || byte == b'-')
        });
        ensure!(
            self.width() <= 2 && whole_numbers,
            InvalidInput,
            "{doubt}: {ADVICE}"
        );
        Ok(Role::Doubtful(format!(
            "{doubt}, and is read as a row: {ADVICE}"
        )))
    }

    /// The positions of the columns to read, and their names.
    pub fn columns(
        &self,
        is_header: bool,
        selected: Option<&[String]>,
    ) -> Result<Vec<(usize, String)>> {
        let names = if is_header {
            self.fields.clone()
        } else {
            (0..self.width()).map(|i| i.to_string()).collect()
        };
        let Some(selected) = selected else {
            return Ok(names
                .into_iter()
                .enumerate()
                .skip((is_header && self.has_index()).into())
                .collect());
        };
        let find = |name: &String| {
            let mut positions = (0..names.len()).filter(|&position| names[position] == *name);
            match (positions.next(), positions.next()) {
                (Some(position), None) => Ok((position, name.clone())),
                (Some(_), Some(_)) => Err(error!(
                    InvalidInput,
                    "line {} names two columns {name:?}", self.number
                )),
                (None, _) if is_header => Err(error!(
                    InvalidInput,
                    "line {} names no column {name:?}", self.number
                )),
                (None, _) => Err(error!(
                    InvalidInput,
                    "it has no column {name:?}: without a header, its columns are 0 to {}",
                    self.width() - 1
                )),
            }
        };
        selected.iter().map(find).collect()
    }
}
