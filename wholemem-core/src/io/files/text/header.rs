//! Decides whether the first line names the columns, and which columns are read.

use super::number::is_name;
use super::records::Records;
use crate::Result;
use wholemem_comm::{ensure, error};

const ADVICE: &str = "pass header=True if it names the columns, or header=False if it is a row";

/// The first line that is neither blank nor a comment.
pub(super) struct FirstLine {
    pub number: u64,
    fields: Vec<String>,
}

pub(super) enum Role {
    Header,
    Row,
    ProbablyRow { warning: String },
}

impl FirstLine {
    pub fn of(line: &Records) -> Self {
        let fields = line
            .fields()
            .map(|field| String::from_utf8_lossy(field).into_owned())
            .collect();
        Self {
            number: line.number,
            fields,
        }
    }

    pub fn width(&self) -> usize {
        self.fields.len()
    }

    /// pandas and R write a frame's index as a first column without a name.
    fn has_index(&self) -> bool {
        self.width() > 1 && matches!(self.fields[0].as_str(), "" | "Unnamed: 0")
    }

    fn fields_without_index(&self) -> impl Iterator<Item = &[u8]> {
        let skipped = usize::from(self.has_index());
        self.fields[skipped..].iter().map(String::as_bytes)
    }

    /// Guesses whether this line is a header. `selected` are the columns that the user asks for.
    pub fn guess_role(
        &self,
        second_line: Option<&Records>,
        selected: Option<&[String]>,
    ) -> Result<Role> {
        let Some(non_name) = self.fields_without_index().find(|field| !is_name(field)) else {
            return Ok(Role::Header);
        };
        // pandas numbers the columns of a frame that has no names for them.
        let is_numbered = counts_from(0, self.fields_without_index());
        if is_numbered && self.has_index() {
            return Ok(Role::Header);
        }
        if self.holds_any_name_of(selected.unwrap_or_default()) {
            return Ok(Role::Header);
        }

        if self.fields_without_index().any(is_name) {
            let others = if non_name.is_empty() {
                "empty fields"
            } else {
                "other values"
            };
            return Err(error!(
                InvalidInput,
                "line {} holds both names and {others}: {ADVICE}", self.number
            ));
        }
        match second_line {
            Some(second_line) if is_numbered => self.guess_role_of_numbered(second_line),
            _ => Ok(Role::Row),
        }
    }

    fn holds_any_name_of(&self, selected: &[String]) -> bool {
        selected
            .iter()
            .any(|name| is_name(name.as_bytes()) && self.fields.contains(name))
    }

    /// This line is 0, 1, 2 and so on, which may be a row or a header that pandas has made up.
    fn guess_role_of_numbered(&self, second_line: &Records) -> Result<Role> {
        let count_goes_on = self.width() > 1 && counts_from(self.width(), second_line.fields());
        if count_goes_on {
            return Ok(Role::Row);
        }
        let doubt = format!(
            "line {} counts from 0, like the header that pandas writes for unnamed columns",
            self.number
        );
        // Files of labels or of edges often start with 0, or with 0 and 1.
        let may_be_labels_or_edges = self.width() <= 2 && second_line.fields().all(is_integer);
        ensure!(may_be_labels_or_edges, InvalidInput, "{doubt}: {ADVICE}");
        Ok(Role::ProbablyRow {
            warning: format!("{doubt}, but is read as a row: {ADVICE}"),
        })
    }

    /// The positions of the `selected` columns, or else of all columns but an index.
    pub fn select_columns(
        &self,
        is_header: bool,
        selected: Option<&[String]>,
    ) -> Result<Vec<usize>> {
        let Some(selected) = selected else {
            let first = usize::from(is_header && self.has_index());
            return Ok((first..self.width()).collect());
        };
        let mut columns = Vec::new();
        for name in selected {
            let column = if is_header {
                self.column_by_name(name)?
            } else {
                self.column_by_number(name)?
            };
            columns.push(column);
        }
        Ok(columns)
    }

    fn column_by_name(&self, name: &str) -> Result<usize> {
        let line = self.number;
        let Some(column) = self.fields.iter().position(|field| field == name) else {
            return Err(error!(InvalidInput, "line {line} names no column {name:?}"));
        };
        let is_repeated = self.fields[column + 1..].iter().any(|field| field == name);
        ensure!(
            !is_repeated,
            InvalidInput,
            "line {line} names two columns {name:?}"
        );
        Ok(column)
    }

    fn column_by_number(&self, name: &str) -> Result<usize> {
        match name.parse::<usize>() {
            Ok(column) if column < self.width() && column.to_string() == name => Ok(column),
            _ => Err(error!(
                InvalidInput,
                "it has no column {name:?}: without a header, its columns are 0 to {}",
                self.width() - 1
            )),
        }
    }

    /// The names that this line, as a header, gives to `columns`.
    pub fn names_of(&self, columns: &[usize]) -> Vec<&str> {
        columns
            .iter()
            .map(|&column| self.fields[column].as_str())
            .collect()
    }
}

/// Whether `fields` are the consecutive numbers from `first` on, in plain digits.
fn counts_from<'a>(first: usize, fields: impl Iterator<Item = &'a [u8]>) -> bool {
    fields
        .enumerate()
        .all(|(index, field)| field == (first + index).to_string().as_bytes())
}

fn is_integer(field: &[u8]) -> bool {
    field
        .iter()
        .all(|&byte| byte.is_ascii_digit() || byte == b'-')
}
