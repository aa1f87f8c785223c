//! What rank 0 prints: progress, and then a table or JSON lines.

use anyhow::{Result, ensure};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde_json::Value;
use std::io::Write;
use wholemem_core::Group;

/// A JSON object.
pub type Row = Value;

pub fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values: Vec<f64> = values.collect();
    values.sort_by(f64::total_cmp);
    (values[values.len() / 2] + values[(values.len() - 1) / 2]) / 2.0
}

/// To four significant digits.
pub fn rounded(value: f64) -> f64 {
    format!("{value:.3e}").parse().unwrap_or(value)
}

pub fn progress(group: &Group, what: &str, steps: usize) -> ProgressBar {
    let bar = if group.rank() == 0 {
        ProgressBar::new(steps as u64)
    } else {
        ProgressBar::hidden()
    };
    let style = ProgressStyle::with_template("{msg} {wide_bar} {pos}/{len}")
        .unwrap_or_else(|_| ProgressStyle::default_bar());
    bar.with_style(style)
        .with_message(what.to_owned())
        .with_finish(ProgressFinish::AndClear)
}

pub struct Report {
    prints: bool,
    json: bool,
    rows: Vec<Row>,
}

impl Report {
    pub fn new(group: &Group, json: bool) -> Self {
        Self {
            prints: group.rank() == 0,
            json,
            rows: Vec::new(),
        }
    }

    pub fn add(&mut self, row: Row) -> Result<()> {
        if self.prints && self.json {
            writeln!(std::io::stdout(), "{row}")?;
        } else if self.prints && !std::io::IsTerminal::is_terminal(&std::io::stderr()) {
            // Under mpirun there is no terminal for a bar.
            eprintln!("case {} is done", self.rows.len() + 1);
        }
        self.rows.push(row);
        Ok(())
    }

    /// Prints those of the `columns` that some row has. It fails if a row is not verified.
    pub fn finish(self, columns: &[&str]) -> Result<Vec<Row>> {
        if self.prints && !self.json {
            let columns: Vec<_> = columns
                .iter()
                .filter(|&&column| self.rows.iter().any(|row| !row[column].is_null()))
                .collect();
            let text = |value: &Value| match value {
                Value::String(text) => text.clone(),
                Value::Object(parts) => parts
                    .iter()
                    .map(|(name, part)| format!("{name} {part}"))
                    .collect::<Vec<_>>()
                    .join("\n"),
                Value::Null => String::new(),
                other => other.to_string(),
            };
            let mut table = comfy_table::Table::new();
            table
                .load_preset(comfy_table::presets::ASCII_MARKDOWN)
                .set_header(
                    columns
                        .iter()
                        .map(|column| column.replace("_per_", "/").replace('_', " ")),
                );
            table.add_rows(
                self.rows
                    .iter()
                    .map(|row| columns.iter().map(|&&column| text(&row[column]))),
            );
            let emulated = self.rows.iter().any(|row| row["emulated_nodes"] == true);
            writeln!(
                std::io::stdout(),
                "{table}{}",
                if emulated {
                    "\nThe nodes are emulated."
                } else {
                    ""
                }
            )?;
        }
        ensure!(
            self.rows.iter().all(|row| row["verified"] != false),
            "some rows were wrong"
        );
        Ok(self.rows)
    }
}
