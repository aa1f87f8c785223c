//! `copies`: the measurements behind the defaults for staging, managed memory and batched copies.

use crate::report::{Report, Row, gb_per_s, median};
use crate::values;
use crate::workload::Workload;
use anyhow::Result;
use clap::Args;
use indicatif::ProgressBar;
use serde_json::json;
use std::time::Instant;
use wholemem_core::{
    BulkCopy, DType, Device, DeviceBuffer, Group, GroupBuilder, Location, Options, Staging, Table,
    TableBuilder,
};

/// The table has 256 MiB.
const ROWS: usize = 1 << 19;
const DIM: usize = 128;
const ROW_BYTES: usize = DIM * size_of::<f32>();
const REPEATS: usize = 7;

#[derive(Args)]
pub struct Copies {
    /// One object for each line and case
    #[arg(long)]
    json: bool,
}

impl Copies {
    pub fn run(&self) -> Result<()> {
        let mut report = Report::new(&Group::builder().device(Device::Cuda).solo()?, self.json);
        let ids = Workload::new("uniform", ROWS as u64, ROWS)?.ids(0, 0)?;
        let rows = values::rows::<f32>(&ids, DIM, 0);
        for staging in [Staging::Pinned, Staging::Pageable] {
            measure_staging(&mut report, staging, &ids, &rows)?;
        }
        for location in [Location::Device, Location::Managed] {
            measure_gather(&mut report, location, &ids, &rows)?;
        }
        for location in [Location::Device, Location::Host] {
            for method in [BulkCopy::Kernel, BulkCopy::Driver] {
                measure_ranges(&mut report, location, method)?;
            }
        }
        report.finish(&["what", "method", "gb_per_s", "verified"])?;
        Ok(())
    }
}

/// Scatters and gathers between host arrays and a table in device memory.
fn measure_staging(report: &mut Report, staging: Staging, ids: &[i64], rows: &[f32]) -> Result<()> {
    let table = filled_table(Group::builder().staging(staging), Location::Device)?;
    let mut output = vec![0f32; ROWS * DIM];
    let upload = speed(&table, || table.scatter(ids, rows))?;
    let download = speed(&table, || table.gather_into(ids, &mut output))?;
    let method = format!("{staging:?}");
    let verified = output == rows;
    report.add(report_row(
        "scatter from the host",
        &method,
        upload,
        verified,
    ))?;
    report.add(report_row(
        "gather to the host",
        &method,
        download,
        verified,
    ))
}

/// Gathers into a device array.
fn measure_gather(
    report: &mut Report,
    location: Location,
    ids: &[i64],
    rows: &[f32],
) -> Result<()> {
    let table = filled_table(Group::builder(), location)?;
    let ids = DeviceBuffer::from_slice(table.group(), ids)?;
    let mut output = DeviceBuffer::<f32>::zeros(table.group(), ROWS * DIM)?;
    let speed = speed(&table, || table.gather_into(&ids, &mut output))?;
    let verified = output.to_vec()? == rows;
    report.add(report_row("gather", &location.to_string(), speed, verified))
}

/// Reads the whole table in ranges of several sizes, from the last range to the first.
fn measure_ranges(report: &mut Report, location: Location, method: BulkCopy) -> Result<()> {
    let table = filled_table(Group::builder().bulk_copy(method), location)?;
    let mut output = DeviceBuffer::<f32>::zeros(table.group(), ROWS * DIM)?;
    for kib in [64, 512, 2048, 16_384, 131_072] {
        let range_rows = kib * 1024 / ROW_BYTES as i64;
        let range_count = ROWS as i64 / range_rows;
        let starts: Vec<i64> = (0..range_count).rev().map(|i| i * range_rows).collect();
        let ends: Vec<i64> = starts.iter().map(|start| start + range_rows).collect();
        let speed = speed(&table, || {
            table.gather_ranges_with(&starts, &ends, &mut output, &Options::default())
        })?;

        let ids: Vec<i64> = starts
            .iter()
            .flat_map(|&start| start..start + range_rows)
            .collect();
        let verified = output.to_vec()? == values::rows::<f32>(&ids, DIM, 0);
        let what = format!("{location} ranges of {kib} KiB");
        report.add(report_row(&what, &format!("{method:?}"), speed, verified))?;
    }
    Ok(())
}

fn filled_table(group: GroupBuilder, location: Location) -> Result<Table> {
    let table = TableBuilder::new(&[ROWS as u64, DIM as u64], DType::F32)
        .location(location)
        .build(&group.device(Device::Cuda).solo()?)?;
    values::fill(&table, &ProgressBar::hidden())?;
    Ok(table)
}

/// The GB/s of `work`, which moves as many bytes as the table has.
fn speed(table: &Table, mut work: impl FnMut() -> wholemem_core::Result<()>) -> Result<f64> {
    let mut seconds = Vec::new();
    for _ in 0..REPEATS {
        let start = Instant::now();
        work()?;
        table.synchronize()?;
        seconds.push(start.elapsed().as_secs_f64());
    }
    Ok(gb_per_s(ROWS * ROW_BYTES, median(seconds)))
}

fn report_row(what: &str, method: &str, gb_per_s: f64, verified: bool) -> Row {
    json!({
        "what": what,
        "method": method.to_lowercase(),
        "gb_per_s": gb_per_s,
        "verified": verified,
    })
}
