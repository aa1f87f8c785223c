//! `copies`: the measurements behind the defaults for staging, managed memory and batched copies.

use crate::report::{Report, median, rounded};
use crate::values;
use crate::workload::Workload;
use anyhow::Result;
use clap::Args;
use serde_json::json;
use std::time::Instant;
use wholemem_core::{
    BulkCopy, DType, Device, DeviceBuffer, Group, GroupBuilder, Location, Options, Staging, Table,
    TableBuilder,
};

/// 256 MiB.
const ROWS: usize = 1 << 19;
const DIM: usize = 128;

#[derive(Args)]
pub struct Copies {
    /// One object for each line and case
    #[arg(long)]
    json: bool,
}

fn table(group: GroupBuilder, location: Location) -> Result<Table> {
    let table = TableBuilder::new(&[ROWS as u64, DIM as u64], DType::F32)
        .location(location)
        .build(&group.device(Device::Cuda).solo()?)?;
    values::fill(&table, &indicatif::ProgressBar::hidden()).map(|()| table)
}

/// GB/s, for `work` that moves as many bytes as the table has.
fn rate(table: &Table, mut work: impl FnMut() -> wholemem_core::Result<()>) -> Result<f64> {
    let once = |_| {
        let start = Instant::now();
        work()
            .and_then(|()| table.synchronize())
            .map(|()| start.elapsed().as_secs_f64())
    };
    let seconds: Vec<f64> = (0..7).map(once).collect::<Result<_, _>>()?;
    Ok(rounded(
        (4 * ROWS * DIM) as f64 / median(seconds.into_iter()) / 1e9,
    ))
}

impl Copies {
    pub fn run(&self) -> Result<()> {
        let mut report = Report::new(&Group::builder().device(Device::Cuda).solo()?, self.json);
        let mut add = |what: &str, method: String, rate: f64, verified: bool| {
            report.add(json!({"what": what, "method": method.to_lowercase(), "gb_per_s": rate, "verified": verified}))
        };
        let ids = Workload::new("uniform", ROWS as u64, ROWS)?.ids(0, 0)?;
        let expected = values::rows::<f32>(&ids, DIM, 0);

        for staging in [Staging::Pinned, Staging::Pageable] {
            let (table, mut out) = (
                table(Group::builder().staging(staging), Location::Device)?,
                vec![0f32; ROWS * DIM],
            );
            let (up, down) = (
                rate(&table, || table.scatter(&ids, &expected))?,
                rate(&table, || table.gather_into(&ids, &mut out))?,
            );
            add(
                "scatter from the host",
                format!("{staging:?}"),
                up,
                out == expected,
            )?;
            add(
                "gather to the host",
                format!("{staging:?}"),
                down,
                out == expected,
            )?;
        }
        for location in [Location::Device, Location::Managed] {
            let table = table(Group::builder(), location)?;
            let (ids, mut out) = (
                DeviceBuffer::from_slice(table.group(), &ids)?,
                DeviceBuffer::<f32>::zeros(table.group(), ROWS * DIM)?,
            );
            add(
                "gather",
                location.to_string(),
                rate(&table, || table.gather_into(&ids, &mut out))?,
                out.to_vec()? == expected,
            )?;
        }
        for (location, method) in [Location::Device, Location::Host]
            .into_iter()
            .flat_map(|at| [(at, BulkCopy::Kernel), (at, BulkCopy::Driver)])
        {
            let table = table(Group::builder().bulk_copy(method), location)?;
            let mut out = DeviceBuffer::<f32>::zeros(table.group(), ROWS * DIM)?;
            for kib in [64, 512, 2048, 16_384, 131_072] {
                let len = kib * 1024 / (4 * DIM as i64);
                let (starts, ends): (Vec<i64>, Vec<i64>) = (0..ROWS as i64 / len)
                    .rev()
                    .map(|i| (i * len, (i + 1) * len))
                    .unzip();
                let rate = rate(&table, || {
                    table.gather_ranges_with(&starts, &ends, &mut out, &Options::default())
                })?;
                let ids: Vec<i64> = starts
                    .iter()
                    .flat_map(|&start| start..start + len)
                    .collect();
                add(
                    &format!("{location} ranges of {kib} KiB"),
                    format!("{method:?}"),
                    rate,
                    out.to_vec()? == values::rows::<f32>(&ids, DIM, 0),
                )?;
            }
        }
        report
            .finish(&["what", "method", "gb_per_s", "verified"])
            .map(drop)
    }
}
