//! `check`: mixed operations on every layout against a plain array, and the speed of each kind of link.

use crate::cluster::{Cluster, gather};
use crate::report::{Report, Row, median, progress, rounded};
use anyhow::Result;
use clap::Args;
use fastrand::Rng;
use serde_json::json;
use std::time::Instant;
use wholemem_core::{
    Cache, DType, DeviceBuffer, Group, Layout, Location, Method, Optimizer, Options, Step, Table,
    TableBuilder, allocations,
};

const ROWS: u64 = 20_000;
const DIM: usize = 12;
const MAX_BATCH: usize = 256;
const LINK_ROW: usize = 1024;

#[derive(Args)]
pub struct Check {
    /// Operations in all, shared among the layouts and locations
    #[arg(long, default_value_t = 2000)]
    operations: usize,
    /// What each rank reads over a link, in MiB
    #[arg(long, default_value_t = 32)]
    link_mib: u16,
    /// One object for each line and case
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    cluster: Cluster,
}

/// This process's resident KiB, open descriptors, and device and pinned allocations.
fn footprint() -> Result<[i64; 3]> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    let resident = status.lines().find_map(|line| {
        line.strip_prefix("VmRSS:")?
            .split_whitespace()
            .next()?
            .parse()
            .ok()
    });
    Ok([
        resident.unwrap_or(0),
        std::fs::read_dir("/proc/self/fd")?.count() as i64,
        (allocations().device + allocations().pinned) as i64,
    ])
}

/// One random operation. Every rank draws all ranks' batches. Says whether what it read was right.
fn operate(optimizer: &Optimizer, plain: &mut [f32], random: &mut Rng) -> Result<bool> {
    let (table, kind) = (optimizer.table(), random.u8(..6));
    let (group, mut mine) = (table.group(), Default::default());
    for rank in 0..group.size() {
        let ids: Vec<i64> = (0..random.usize(..=MAX_BATCH))
            .map(|_| (ROWS as f64).powf(random.f64()) as i64 * 7919 % ROWS as i64)
            .collect();
        let values: Vec<f32> = (0..if kind < 3 { ids.len() * DIM } else { 0 })
            .map(|_| random.i8(..) as f32)
            .collect();
        for (&id, row) in ids.iter().zip(values.chunks(DIM)) {
            plain[id as usize * DIM..]
                .iter_mut()
                .zip(row)
                .for_each(|(old, &new)| *old = [new, *old + new, *old - new][kind as usize]);
        }
        if rank == group.rank() {
            mine = (ids, values);
        }
    }
    let (ids, values) = &mine;
    let rows = match kind {
        0 => return Ok(table.scatter(ids, values).map(|()| true)?),
        1 => return Ok(table.scatter_add(ids, values).map(|()| true)?),
        2 => {
            return Ok(optimizer
                .step(ids, values, &Step::new(1.0))
                .map(|()| true)?);
        }
        3 => table.prefetch::<f32>(ids)?.wait()?,
        _ => table.gather(ids)?,
    };
    Ok(rows.iter().eq(ids
        .iter()
        .flat_map(|&id| &plain[id as usize * DIM..][..DIM])))
}

fn check_table(table: &Table, operations: usize, cache: &str) -> Result<Row> {
    let (group, optimizer) = (table.group(), Optimizer::new(table, Method::Sgd)?);
    let (mut plain, mut random, mut verified, mut early) = (
        vec![0f32; ROWS as usize * DIM],
        Rng::with_seed(1),
        true,
        footprint()?,
    );
    for operation in
        progress(group, &table.layout().to_string(), operations).wrap_iter(0..operations)
    {
        verified &= operate(&optimizer, &mut plain, &mut random)?;
        if operation == operations / 4 {
            early = footprint()?;
        }
    }
    group.barrier()?;
    let late = footprint()?;
    // All rows at once, through device arrays.
    let (ids, out) = (
        DeviceBuffer::from_slice(group, &(0..ROWS as i64).collect::<Vec<_>>())?,
        DeviceBuffer::<f32>::zeros(group, plain.len())?,
    );
    verified &= table
        .prefetch_with(ids, out, &Options::default())?
        .wait()?
        .to_vec()?
        == plain;
    let growth = |i: usize| anyhow::Ok(gather(group, &(late[i] - early[i]))?.into_iter().max());
    Ok(json!({
        "check": format!("{} in {} memory, {cache}", table.layout(), table.location()),
        "operations": operations,
        "kib_gained": growth(0)?,
        "descriptors_gained": growth(1)?,
        "allocations": growth(2)?,
        "verified": !gather(group, &verified)?.contains(&false),
    }))
}

/// All ranks at once read the whole shard of their `source`.
fn measure_link(
    group: &Group,
    name: &str,
    builder: impl Fn(TableBuilder) -> TableBuilder,
    source: usize,
    each: usize,
) -> Result<Row> {
    let table = builder(TableBuilder::new(
        &[(each * group.size()) as u64, LINK_ROW as u64],
        DType::F32,
    ))
    .build(group)?;
    crate::values::fill(&table, &indicatif::ProgressBar::hidden())?;
    let ids: Vec<i64> = (source * each..(source + 1) * each)
        .map(|id| id as i64)
        .collect();
    let (on_device, mut out, mut seconds) = (
        DeviceBuffer::from_slice(group, &ids)?,
        DeviceBuffer::<f32>::zeros(group, each * LINK_ROW)?,
        Vec::new(),
    );
    for _ in 0..5 {
        group.barrier()?;
        let start = Instant::now();
        table
            .gather_into(&on_device, &mut out)
            .and_then(|()| table.synchronize())?;
        seconds.push(start.elapsed().as_secs_f64());
    }
    let ranks = gather(
        group,
        &(
            median(seconds.into_iter()),
            out.to_vec()? == crate::values::rows::<f32>(&ids, LINK_ROW, 0),
        ),
    )?;
    let slowest = ranks.iter().map(|rank| rank.0).fold(0.0, f64::max);
    Ok(
        json!({"check": name, "gb_per_s": rounded((4 * each * LINK_ROW) as f64 / slowest / 1e9), "verified": ranks.iter().all(|rank| rank.1)}),
    )
}

impl Check {
    pub fn run(&self) -> Result<()> {
        self.cluster.run(|group| {
            let (mut report, me) = (Report::new(group, self.json), group.rank());
            let layouts = [
                Layout::Continuous,
                Layout::Chunked,
                Layout::Distributed,
                Layout::Hierarchy,
            ];
            let placements = layouts
                .into_iter()
                .flat_map(|layout| [(layout, Location::Device), (layout, Location::Host)]);
            let placements: Vec<_> = placements
                .filter(|(layout, location)| layout.check(group, *location).is_ok())
                .collect();
            let hotness: Vec<f32> = (0..ROWS).map(|id| (id % 7) as f32).collect();
            let caches = [
                ("no cache", None),
                ("learning cache", Some(Cache::ratio(0.1))),
                ("fixed cache", Some(Cache::ratio(0.1).hotness(hotness))),
            ];
            for (&(layout, location), (name, cache)) in placements
                .iter()
                .flat_map(|placement| caches.iter().map(move |cache| (placement, cache)))
            {
                let builder = TableBuilder::new(&[ROWS, DIM as u64], DType::F32)
                    .layout(layout)
                    .location(location);
                let table = cache
                    .clone()
                    .into_iter()
                    .fold(builder, TableBuilder::cache)
                    .build(group)?;
                report.add(check_table(
                    &table,
                    self.operations.div_ceil(placements.len() * caches.len()),
                    name,
                )?)?;
            }

            let each = ((self.link_mib as usize) << 20)
                .div_ceil(4 * LINK_ROW)
                .max(1);
            let (index, island) = group
                .islands()
                .iter()
                .enumerate()
                .find(|(_, island)| island.contains(&me))
                .unwrap_or((0, &group.islands()[0]));
            let (position, next) = (
                island.partition_point(|&rank| rank < me),
                &group.islands()[(index + 1) % group.islands().len()],
            );
            let links = [
                ("link to the rank's own shard", true, None, me),
                (
                    "link to host memory",
                    group.gpu().is_some(),
                    Some(Location::Host),
                    me,
                ),
                (
                    "link inside an island",
                    group.islands().len() < group.size(),
                    None,
                    island[(position + 1) % island.len()],
                ),
                (
                    "link between islands",
                    group.islands().len() > 1,
                    None,
                    next[position % next.len()],
                ),
            ];
            for (name, _, location, source) in links.into_iter().filter(|link| link.1) {
                let mut row = measure_link(
                    group,
                    name,
                    |builder| {
                        location
                            .into_iter()
                            .fold(builder.layout(Layout::Hierarchy), TableBuilder::location)
                    },
                    source,
                    each,
                )?;
                row["emulated_nodes"] = self.cluster.emulates(group).into();
                report.add(row)?;
            }
            report
                .finish(&[
                    "check",
                    "operations",
                    "kib_gained",
                    "descriptors_gained",
                    "allocations",
                    "gb_per_s",
                    "verified",
                ])
                .map(drop)
        })
    }
}
