//! The flags of `gather`, `scatter` and `step`, and the cases that they list.

use crate::cluster::Cluster;
use crate::measure::Run;
use crate::report::{Report, Row};
use crate::workload::Workload;
use anyhow::{Result, ensure};
use clap::{Parser, ValueEnum};
use std::num::NonZeroUsize;
use wholemem_core::{
    Cache, DType, Group, Layout, Location, Method, Table, TableBuilder, bf16, f16,
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Operation {
    Gather,
    Scatter,
    Step,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Arm {
    Auto,
    Continuous,
    Chunked,
    Distributed,
    Hierarchy,
    /// Distributed with --no-dedup
    Plain,
}

impl Arm {
    pub fn apply(self, builder: TableBuilder) -> TableBuilder {
        use Layout::*;
        builder
            .layout(
                [
                    Auto,
                    Continuous,
                    Chunked,
                    Distributed,
                    Hierarchy,
                    Distributed,
                ][self as usize],
            )
            .dedup(self != Self::Plain)
    }
}

#[derive(Parser)]
pub struct Cases {
    /// One or several, with commas
    #[arg(
        long,
        default_value = "hierarchy",
        value_delimiter = ',',
        ignore_case = true
    )]
    layout: Vec<Arm>,
    /// The plain all-to-all, for the distributed layout
    #[arg(long)]
    no_dedup: bool,
    /// device, host or managed [default: device with a GPU, and otherwise host]
    #[arg(long)]
    location: Option<Location>,
    /// A graph from a file has its own number of rows
    #[arg(long, default_value_t = 1 << 20)]
    rows: u64,
    /// One or several, with commas
    #[arg(long, default_value = "128", value_delimiter = ',')]
    dim: Vec<u64>,
    #[arg(long, default_value = "f32")]
    dtype: DType,
    /// uniform, zipf, graph, graph:EDGES.csv or replay:FOLDER; give it again for more cases
    #[arg(long, default_value = "zipf")]
    ids: Vec<String>,
    /// Ids for each rank, in uniform and zipf
    #[arg(long, default_value_t = 65536)]
    batch: usize,
    #[arg(long, default_value = "20")]
    pub iters: NonZeroUsize,
    #[arg(long, default_value_t = 3)]
    pub warmup: usize,
    /// A cache of this share of the rows
    #[arg(long)]
    cache: Option<f64>,
    /// Tells the cache which rows are hot, where it would learn
    #[arg(long, requires = "cache")]
    hotness: bool,
    /// f32 rows cross islands as this type: f16 or bf16
    #[arg(long)]
    wire: Option<DType>,
    /// For step: sgd, adam, adamw, adagrad or rmsprop
    #[arg(long, default_value = "sgd")]
    pub optimizer: Method,
    /// For gather: also reports how much of it a prefetch hides behind a pause of the same length
    #[arg(long)]
    pub overlap: bool,
    /// Also reports the bytes that this network interface counts on rank 0
    #[arg(long)]
    pub interface: Option<String>,
    /// Also reports how often each stage runs on rank 0, and its time there
    #[arg(long)]
    pub stages: bool,
    /// One object for each line and case
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    pub cluster: Cluster,
}

impl Cases {
    /// The rows of the report, on rank 0.
    pub fn run(&self, operation: Operation) -> Result<Vec<Row>> {
        ensure!(
            !self.no_dedup || self.layout.contains(&Arm::Distributed),
            "--no-dedup goes with --layout distributed"
        );
        ensure!(
            operation != Operation::Step || self.dtype == DType::F32,
            "steps are verified in f32 only"
        );
        let workloads: Vec<Workload> = self
            .ids
            .iter()
            .map(|name| Workload::new(name, self.rows, self.batch))
            .collect::<Result<_>>()?;
        if self.stages {
            crate::stages::install()?;
        }
        self.cluster.run(|group| {
            let mut report = Report::new(group, self.json);
            for (workload, &dim) in workloads
                .iter()
                .flat_map(|workload| self.dim.iter().map(move |dim| (workload, dim)))
            {
                for &arm in &self.layout {
                    let arm = if arm == Arm::Distributed && self.no_dedup {
                        Arm::Plain
                    } else {
                        arm
                    };
                    let table = self.build(group, arm, workload, dim)?;
                    let run = Run {
                        cases: self,
                        operation,
                        workload,
                        table: &table,
                        dedup: arm != Arm::Plain,
                    };
                    report.add(match self.dtype {
                        DType::F16 => run.measure::<f16>(),
                        DType::BF16 => run.measure::<bf16>(),
                        DType::F64 => run.measure::<f64>(),
                        DType::I8 => run.measure::<i8>(),
                        DType::U8 => run.measure::<u8>(),
                        DType::I16 => run.measure::<i16>(),
                        DType::I32 => run.measure::<i32>(),
                        DType::I64 => run.measure::<i64>(),
                        DType::Bool => run.measure::<bool>(),
                        _ => run.measure::<f32>(),
                    }?)?;
                    table.close()?;
                }
            }
            report.finish(&[
                "layout",
                "dedup",
                "device",
                "location",
                "ids",
                "dim",
                "median_ms",
                "gb_per_s",
                "rows_crossing_nodes",
                "graph_share",
                "hidden_share",
                "interface_bytes",
                "stages",
                "verified",
            ])
        })
    }

    fn build(&self, group: &Group, arm: Arm, workload: &Workload, dim: u64) -> Result<Table> {
        let mut builder = arm
            .apply(TableBuilder::new(&[workload.rows, dim], self.dtype))
            .wire(self.wire.unwrap_or(self.dtype));
        if let Some(location) = self.location {
            builder = builder.location(location);
        }
        if let Some(cache) = self.cache.map(Cache::ratio) {
            builder = builder.cache(if self.hotness {
                cache.hotness(workload.hotness()?)
            } else {
                cache
            });
        }
        Ok(builder.build(group)?)
    }
}
