//! Times one case. Each iteration has fresh ids, and is verified outside its time.

use crate::case::{Cases, Operation};
use crate::cluster::gather;
use crate::report::{Row, median, progress, rounded};
use crate::values::{self, Value, element};
use crate::workload::Workload;
use anyhow::{Context, Result};
use serde_json::json;
use std::collections::HashMap;
use std::time::{Duration, Instant};
use wholemem_core::{DeviceBuffer, Method, Optimizer, Options, Step, Table, allocations};

const LR: f64 = 0.25;

pub struct Run<'a> {
    pub cases: &'a Cases,
    pub operation: Operation,
    pub workload: &'a Workload,
    pub table: &'a Table,
    pub dedup: bool,
}

/// One iteration on one rank.
#[derive(Default, serde::Serialize, serde::Deserialize)]
struct Sample {
    ms: f64,
    ids: usize,
    rows_sent: u64,
    bytes_sent: u64,
    cache_hits: u64,
    interface_bytes: u64,
    allocations: u64,
    verified: bool,
}

/// The bytes through an interface, each counted once: loopback receives what it sends.
fn interface_bytes(name: &str) -> Result<u64> {
    let text = std::fs::read_to_string("/proc/net/dev")?;
    let line = text
        .lines()
        .find_map(|line| line.trim().strip_prefix(name)?.strip_prefix(':'))
        .with_context(|| format!("there is no interface {name}"))?;
    line.split_whitespace()
        .step_by(8)
        .take(if name == "lo" { 1 } else { 2 })
        .map(|count| Ok(count.parse::<u64>()?))
        .sum()
}

/// For each row that has been stepped: how far it has moved, its two states, and its steps.
/// Every gradient is 1, so the columns of a row move alike.
#[derive(Default)]
struct Trained(HashMap<i64, [f64; 4]>);

impl Trained {
    fn step(&mut self, method: Method, ids: impl Iterator<Item = i64>) {
        let mut sums = HashMap::<i64, f64>::new();
        ids.for_each(|id| *sums.entry(id).or_default() += 1.0);
        for (id, g) in sums {
            let [moved, m, v, t] = self.0.entry(id).or_default();
            let (keep, take) = match method {
                Method::Adagrad => (1.0, 1.0),
                Method::RmsProp => (0.99, 0.01),
                _ => (0.999, 0.001),
            };
            (*m, *v, *t) = (0.9 * *m + 0.1 * g, keep * *v + take * g * g, *t + 1.0);
            *moved -= LR
                * match method {
                    Method::Sgd => g,
                    Method::Adagrad | Method::RmsProp => g / v.sqrt(),
                    _ => *m / (1.0 - 0.9f64.powf(*t)) / (*v / (1.0 - keep.powf(*t))).sqrt(),
                };
        }
    }
}

impl Run<'_> {
    /// Times `work`, which all ranks start together.
    fn time(&self, ids: usize, work: impl FnOnce() -> wholemem_core::Result<()>) -> Result<Sample> {
        let (table, group) = (self.table, self.table.group());
        let counts = || {
            anyhow::Ok((
                table.stats()?,
                self.cases
                    .interface
                    .as_deref()
                    .map_or(Ok(0), interface_bytes)?,
            ))
        };
        group.barrier()?;
        let (before, link_before) = counts()?;
        group.barrier()?;
        let (allocated, start) = (allocations(), Instant::now());
        crate::stages::record(group.rank() == 0, || {
            work().and_then(|()| table.synchronize())
        })?;
        let (ms, now) = (start.elapsed().as_secs_f64() * 1e3, allocations());
        group.barrier()?;
        let (after, link_after) = counts()?;
        Ok(Sample {
            ms,
            ids,
            rows_sent: after.rows_to_other_nodes - before.rows_to_other_nodes,
            bytes_sent: after.bytes_to_other_nodes - before.bytes_to_other_nodes,
            cache_hits: after.cache_hits - before.cache_hits,
            interface_bytes: link_after - link_before,
            allocations: now.device + now.pinned - allocated.device - allocated.pinned,
            verified: false,
        })
    }

    /// With a `pause`, it prefetches, and pauses before it waits.
    fn gather<T: Value>(&self, ids: &[i64], pause: Option<Duration>) -> Result<Sample> {
        let (table, group, dim) = (self.table, self.table.group(), self.table.dim());
        // No row holds 255, so one that is left unwritten shows.
        let (on_device, out) = (
            DeviceBuffer::from_slice(group, ids)?,
            DeviceBuffer::from_slice(group, &vec![T::of(255); ids.len() * dim])?,
        );
        let (mut arrays, mut kept) = (Some((on_device, out)), None);
        let sample = self.time(ids.len(), || match (pause, &mut arrays) {
            (None, Some((ids, out))) => table.gather_into(&*ids, out),
            (pause, arrays) => arrays.take().into_iter().try_for_each(|(ids, out)| {
                let prefetch = table.prefetch_with(ids, out, &Options::default())?;
                std::thread::sleep(pause.unwrap_or_default());
                prefetch.wait().map(|out| kept = Some(out))
            }),
        })?;
        let rows = kept
            .or(arrays.map(|arrays| arrays.1))
            .context("no rows came")?
            .to_vec()?;
        Ok(Sample {
            verified: values::verify(&rows, ids, dim, |x, id, column| x == element(id, column, 0)),
            ..sample
        })
    }

    fn scatter<T: Value>(&self, ids: &[i64], version: usize) -> Result<Sample> {
        let (table, group, dim) = (self.table, self.table.group(), self.table.dim());
        let (on_device, rows) = (
            DeviceBuffer::from_slice(group, ids)?,
            DeviceBuffer::from_slice(group, &values::rows::<T>(ids, dim, version))?,
        );
        let sample = self.time(ids.len(), || table.scatter(&on_device, &rows))?;
        Ok(Sample {
            verified: values::verify(&table.gather::<T>(ids)?, ids, dim, |x, id, column| {
                x == element(id, column, version)
            }),
            ..sample
        })
    }

    fn step(
        &self,
        optimizer: &Optimizer,
        trained: &mut Trained,
        ids: &[i64],
        iteration: usize,
    ) -> Result<Sample> {
        let (group, dim) = (self.table.group(), self.table.dim());
        let (on_device, gradients) = (
            DeviceBuffer::from_slice(group, ids)?,
            DeviceBuffer::from_slice(group, &vec![1f32; ids.len() * dim])?,
        );
        let sample = self.time(ids.len(), || {
            optimizer.step(&on_device, &gradients, &Step::new(LR as f32))
        })?;
        let batches: Vec<_> = (0..group.size())
            .map(|rank| self.workload.ids(rank, iteration))
            .collect::<Result<_>>()?;
        trained.step(optimizer.method(), batches.into_iter().flatten());
        let close = |x: f32, id, column| {
            (x as f64 - element::<f64>(id, column, 0) - trained.0[&id][0]).abs()
                < 1e-2 + 1e-5 * x.abs() as f64
        };
        Ok(Sample {
            verified: values::verify(&self.table.gather::<f32>(ids)?, ids, dim, close),
            ..sample
        })
    }

    /// Every rank's samples of the timed iterations.
    fn iterate(
        &self,
        first: usize,
        mut one: impl FnMut(&[i64], usize) -> Result<Sample>,
    ) -> Result<Vec<Vec<Sample>>> {
        let (group, warmup, count) = (
            self.table.group(),
            self.cases.warmup,
            self.cases.warmup + self.cases.iters.get(),
        );
        let mut samples = Vec::new();
        for iteration in
            progress(group, &self.table.layout().to_string(), count).wrap_iter(first..first + count)
        {
            if samples.len() == warmup && group.rank() == 0 {
                crate::stages::take(1);
            }
            samples.push(one(
                &self.workload.ids(group.rank(), iteration)?,
                iteration,
            )?);
        }
        let verified = samples.iter().all(|sample| sample.verified);
        samples[warmup].verified = verified;
        gather(group, &samples.split_off(warmup))
    }

    pub fn measure<T: Value>(&self) -> Result<Row> {
        let (table, group, iters) = (self.table, self.table.group(), self.cases.iters.get());
        values::fill(
            table,
            &progress(
                group,
                "filling",
                (table.local_rows() * table.dim()).div_ceil(4 << 20),
            ),
        )?;
        let mut ranks = match self.operation {
            Operation::Gather => self.iterate(0, |ids, _| self.gather::<T>(ids, None))?,
            Operation::Scatter => {
                self.iterate(0, |ids, iteration| self.scatter::<T>(ids, iteration + 1))?
            }
            Operation::Step => {
                let (optimizer, mut trained) = (
                    Optimizer::new(table, self.cases.optimizer)?,
                    Trained::default(),
                );
                self.iterate(0, |ids, iteration| {
                    self.step(&optimizer, &mut trained, ids, iteration)
                })?
            }
        };
        let slowest = |ranks: &[Vec<Sample>]| {
            ranks
                .iter()
                .map(|rank| median(rank.iter().map(|sample| sample.ms)))
                .fold(0.0, f64::max)
        };
        let each_call = |ranks: &[Vec<Sample>], count: fn(&Sample) -> u64| {
            (ranks.iter().flatten().map(count).sum::<u64>() as f64 / iters as f64).round() as u64
        };
        let (ms, ids) = (
            slowest(&ranks),
            each_call(&ranks, |sample| sample.ids as u64) as f64 / group.size() as f64,
        );
        let mut row = json!({
            "operation": format!("{:?}", self.operation).to_lowercase(),
            "layout": table.layout().to_string(),
            "dedup": self.dedup,
            "device": if group.gpu().is_some() { "cuda" } else { "cpu" },
            "location": table.location().to_string(),
            "nodes": group.nodes().len(),
            "emulated_nodes": self.cases.cluster.emulates(group),
            "ranks": group.size(),
            "ids": self.workload.name,
            "rows": table.rows(),
            "dim": table.dim(),
            "dtype": table.dtype().name(),
            "batch": ids.round() as u64,
            "median_ms": rounded(ms),
            "gb_per_s": rounded(ids * (table.dim() * size_of::<T>()) as f64 / ms / 1e6),
            "rows_crossing_nodes": each_call(&ranks, |sample| sample.rows_sent),
            "bytes_crossing_nodes": each_call(&ranks, |sample| sample.bytes_sent),
            "cache_hits": each_call(&ranks, |sample| sample.cache_hits),
            "allocations": ranks.iter().flatten().map(|sample| sample.allocations).sum::<u64>(),
        });
        if self.workload.is_graph() {
            row["graph_share"] = rounded(ids / table.rows() as f64).into();
        }
        if self.cases.interface.is_some() {
            row["interface_bytes"] = each_call(&ranks[..1], |sample| sample.interface_bytes).into();
        }
        if self.cases.stages && group.rank() == 0 {
            row["stages"] = crate::stages::take(iters);
        }
        if self.cases.overlap && self.operation == Operation::Gather {
            let paused = self.iterate(self.cases.warmup + iters, |ids, _| {
                self.gather::<T>(ids, Some(Duration::from_secs_f64(ms / 1e3)))
            })?;
            row["hidden_share"] = rounded(2.0 - slowest(&paused) / ms).into();
            ranks.extend(paused);
        }
        row["verified"] = ranks.iter().flatten().all(|sample| sample.verified).into();
        Ok(row)
    }
}
