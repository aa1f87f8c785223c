//! The flags of `gather`, `pool`, `scatter` and `step`, and the cases that they list.

use crate::cluster::Cluster;
use crate::measure::Case;
use crate::report::{Report, Row};
use crate::workload::Workload;
use anyhow::{Result, ensure};
use clap::{Parser, ValueEnum};
use std::num::NonZeroUsize;
use wholemem_core::{
    Cache, DType, Encoding, Group, Layout, Location, Method, Pooling, Table, TableBuilder,
};

const DEFAULT_BAG: usize = 8;

const COLUMNS: &[&str] = &[
    "layout",
    "dedup",
    "device",
    "location",
    "ids",
    "dim",
    "encoding",
    "bag",
    "median_ms",
    "gb_per_s",
    "rows_crossing_nodes",
    "bytes_over_cheaper_way",
    "graph_share",
    "hidden_share",
    "interface_bytes",
    "stages",
    "verified",
];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Operation {
    Gather,
    Pool,
    Scatter,
    Step,
}

/// A value of `--layout`.
#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum LayoutChoice {
    Auto,
    Continuous,
    Chunked,
    Distributed,
    Hierarchy,
    /// Distributed with --no-dedup
    Plain,
}

impl LayoutChoice {
    pub fn dedups(self) -> bool {
        self != Self::Plain
    }

    pub fn apply(self, builder: TableBuilder) -> TableBuilder {
        let layout = match self {
            Self::Auto => Layout::Auto,
            Self::Continuous => Layout::Continuous,
            Self::Chunked => Layout::Chunked,
            Self::Distributed | Self::Plain => Layout::Distributed,
            Self::Hierarchy => Layout::Hierarchy,
        };
        builder.layout(layout).dedup(self.dedups())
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
    layout: Vec<LayoutChoice>,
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
    /// plain, fp8, int8 or int4; one or several, with commas
    #[arg(long, default_value = "plain", value_delimiter = ',')]
    encoding: Vec<Encoding>,
    /// For pool: the ids in a bag; one or several, with commas [default: 8]
    #[arg(long, value_delimiter = ',')]
    bag: Vec<NonZeroUsize>,
    /// For pool: sum, mean or max [default: sum]
    #[arg(long)]
    pub mode: Option<Pooling>,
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
    pub cache: Option<f64>,
    /// Tells the cache which rows are hot, where it would learn
    #[arg(long, requires = "cache")]
    hotness: bool,
    /// f32 rows cross islands as this type: f16 or bf16
    #[arg(long)]
    pub wire: Option<DType>,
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
    /// Measures every case, prints the report, and returns its rows.
    pub fn run(&self, operation: Operation) -> Result<Vec<Row>> {
        ensure!(
            !self.no_dedup || self.layout.contains(&LayoutChoice::Distributed),
            "--no-dedup goes with --layout distributed"
        );
        ensure!(
            operation != Operation::Step || self.dtype == DType::F32,
            "steps are verified in f32 only"
        );
        ensure!(
            operation == Operation::Pool || (self.bag.is_empty() && self.mode.is_none()),
            "--bag and --mode go with pool"
        );
        ensure!(
            operation != Operation::Pool || !self.overlap,
            "--overlap goes with gather"
        );
        let mut workloads = Vec::new();
        for name in &self.ids {
            workloads.push(Workload::new(name, self.rows, self.batch)?);
        }
        if self.stages {
            crate::stages::install()?;
        }
        self.cluster
            .run(|group| self.run_on_rank(group, operation, &workloads))
    }

    fn run_on_rank(
        &self,
        group: &Group,
        operation: Operation,
        workloads: &[Workload],
    ) -> Result<Vec<Row>> {
        let mut report = Report::new(group, self.json);
        for workload in workloads {
            for &dim in &self.dim {
                for (layout, encoding) in self.tables() {
                    let table = self.build_table(group, layout, encoding, workload, dim)?;
                    for bag in self.bags() {
                        let case = Case {
                            flags: self,
                            operation,
                            workload,
                            table: &table,
                            dedup: layout.dedups(),
                            bag,
                        };
                        report.add(case.measure()?)?;
                    }
                    table.close()?;
                }
            }
        }
        report.finish(COLUMNS)
    }

    /// Each layout with each encoding.
    fn tables(&self) -> impl Iterator<Item = (LayoutChoice, Encoding)> {
        let encodings = |layout| {
            self.encoding
                .iter()
                .map(move |&encoding| (layout, encoding))
        };
        self.layouts().flat_map(encodings)
    }

    fn bags(&self) -> Vec<usize> {
        if self.bag.is_empty() {
            return vec![DEFAULT_BAG];
        }
        self.bag.iter().map(|size| size.get()).collect()
    }

    /// The values of `--layout`, with `--no-dedup` applied.
    fn layouts(&self) -> impl Iterator<Item = LayoutChoice> {
        self.layout.iter().map(|&layout| match layout {
            LayoutChoice::Distributed if self.no_dedup => LayoutChoice::Plain,
            other => other,
        })
    }

    fn build_table(
        &self,
        group: &Group,
        layout: LayoutChoice,
        encoding: Encoding,
        workload: &Workload,
        dim: u64,
    ) -> Result<Table> {
        let mut builder = TableBuilder::new(&[workload.rows, dim], self.dtype);
        builder = layout.apply(builder).encoding(encoding);
        if let Some(wire) = self.wire {
            builder = builder.wire(wire);
        }
        if let Some(location) = self.location {
            builder = builder.location(location);
        }
        if let Some(ratio) = self.cache {
            let mut cache = Cache::ratio(ratio);
            if self.hotness {
                cache = cache.hotness(workload.hotness()?);
            }
            builder = builder.cache(cache);
        }
        Ok(builder.build(group)?)
    }
}
