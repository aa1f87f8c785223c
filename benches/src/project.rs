//! `project`: a cost model for clusters that we cannot run on.
//!
//! The real exchange runs between one node and a second that stands for all others, and its counters
//! give the rows that enter the first. The model takes every node to be alike and the fabric to be
//! non-blocking: time = max(own work, rows read inside the island / its speed) + rows in / link speed.

use crate::case::Arm;
use crate::cluster::{gather, on_threads};
use crate::report::{Report, rounded};
use crate::workload::Workload;
use anyhow::{Result, ensure};
use clap::Args;
use serde_json::json;
use std::num::NonZeroUsize;
use wholemem_core::{DType, Device, Group, Partition, TableBuilder};

#[derive(Args)]
pub struct Project {
    /// One or several, with commas
    #[arg(long, default_value = "2,4,8,16,32,64,128", value_delimiter = ',')]
    nodes: Vec<u32>,
    #[arg(long, default_value = "8")]
    ranks_per_node: NonZeroUsize,
    #[arg(long, default_value_t = 1 << 22)]
    rows: u64,
    /// Columns of f32
    #[arg(long, default_value_t = 128)]
    dim: u32,
    /// uniform, zipf, graph, graph:EDGES.csv or replay:FOLDER
    #[arg(long, default_value = "zipf")]
    ids: String,
    #[arg(long, default_value_t = 65536)]
    batch: usize,
    /// A rank's measured time for one gather, transfers aside
    #[arg(long)]
    work_ms: f64,
    /// What a node's network receives, all rails together, in Gbit/s
    #[arg(long)]
    link_gbit: f64,
    /// What a rank reads from its island's other ranks, in Gbit/s [default: no limit]
    #[arg(long)]
    island_gbit: Option<f64>,
    /// One object for each line and case
    #[arg(long)]
    json: bool,
}

impl Project {
    pub fn run(&self) -> Result<()> {
        let speeds = self.link_gbit > 0.0 && self.island_gbit.is_none_or(|speed| speed > 0.0);
        ensure!(
            speeds && self.work_ms >= 0.0 && self.nodes.iter().all(|&nodes| nodes > 1),
            "speeds must be above 0, the work at least 0, and nodes at least 2"
        );
        let (workload, each) = (
            Workload::new(&self.ids, self.rows, self.batch)?,
            self.ranks_per_node.get(),
        );
        let groups = Group::builder()
            .device(Device::Cpu)
            .emulate_nodes(move |rank| rank / each)
            .threads(each.saturating_mul(2))?;
        on_threads(groups, |group| {
            let mut report = Report::new(group, self.json);
            let ids = if group.rank() < each {
                workload.ids(group.rank(), 0)?
            } else {
                Vec::new()
            };
            for (&nodes, arm) in self.nodes.iter().flat_map(|nodes| {
                [Arm::Plain, Arm::Distributed, Arm::Hierarchy].map(|arm| (nodes, arm))
            }) {
                let own = workload.rows / nodes as u64;
                let share =
                    |rows: u64| (0..each as u64).map(move |rank| (rows + rank) / each as u64);
                let partition =
                    Partition::Counts(share(own).chain(share(workload.rows - own)).collect());
                let table = arm
                    .apply(TableBuilder::new(&[workload.rows], DType::U8))
                    .partition(partition)
                    .build(group)?;
                table.gather::<u8>(&ids)?;
                let rows_in: u64 = gather(group, &table.stats()?.rows_from_other_nodes)?
                    .iter()
                    .sum();

                let ms = |rows: f64, row_bytes: f64, gbit: f64| rows * row_bytes * 8.0 / gbit / 1e6;
                let (row_bytes, from_peers) = (
                    4.0 * self.dim as f64,
                    ids.len() as f64 * (1.0 - 1.0 / each as f64),
                );
                let from_peers = if arm == Arm::Hierarchy {
                    from_peers
                } else {
                    from_peers / nodes as f64
                };
                let inside = ms(
                    from_peers,
                    row_bytes,
                    self.island_gbit.unwrap_or(f64::INFINITY),
                );
                report.add(json!({
                    "nodes": nodes,
                    "layout": table.layout().to_string(),
                    "dedup": arm != Arm::Plain,
                    "rows_into_a_node": rows_in,
                    // Each row's id crosses too.
                    "projected_ms": rounded(self.work_ms.max(inside) + ms(rows_in as f64, row_bytes + 8.0, self.link_gbit)),
                }))?;
            }
            report.finish(&[
                "nodes",
                "layout",
                "dedup",
                "rows_into_a_node",
                "projected_ms",
            ])?;
            if group.rank() == 0 && !self.json {
                println!("This is a projection, not a measurement.");
            }
            Ok(())
        })
    }
}
