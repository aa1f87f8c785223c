//! What runs without a command: a gather in each layout and an epoch, on emulated nodes.

use crate::case::{Cases, Operation};
use crate::epoch::EpochCases;
use crate::report::Row;
use anyhow::Result;
use clap::Parser;

const COMMON_FLAGS: &str = "--rows 1000000 --dim 64 --ids zipf --batch 32768 --iters 10";
const EPOCH_FLAGS: &str =
    "--nodes 2 --ranks-per-node 4 --rows 500000 --dim 32 --seeds 64 --batches 16 --window 8";

fn crossing(rows: &[Row]) -> Vec<f64> {
    let counts = rows.iter().map(|row| row["rows_crossing_nodes"].as_f64());
    counts.flatten().collect()
}

fn gather(flags: &str) -> Result<Vec<Row>> {
    let command_line = format!("demo {COMMON_FLAGS} {flags}");
    Cases::parse_from(command_line.split_whitespace()).run(Operation::Gather)
}

pub fn run() -> Result<()> {
    println!("Four ranks on one node. Continuous and Chunked read every shard in place.");
    gather("--ranks-per-node 4 --layout continuous,chunked")?;

    println!(
        "\nTwo emulated nodes of four ranks. Nothing slows the link between them, so compare the \
         rows that cross it."
    );
    let rows = gather("--nodes 2 --ranks-per-node 4 --layout plain,distributed,hierarchy")?;
    if let [plain, distributed, hierarchy] = crossing(&rows)[..] {
        println!(
            "\nHierarchy sent {:.2}x fewer rows across nodes than the plain all-to-all, and \
             {:.2}x fewer than Distributed.",
            plain / hierarchy,
            distributed / hierarchy
        );
    }

    println!(
        "\nThe same nodes sample a graph. Its ranks share few rows of one step, and more of eight."
    );
    let rows = EpochCases::parse_from(format!("demo {EPOCH_FLAGS}").split_whitespace()).run()?;
    if let [plain, hierarchy, window] = crossing(&rows)[..] {
        println!(
            "\nThe window sent {:.2}x fewer rows across nodes than the plain all-to-all, and {:.2}x \
             fewer than Hierarchy alone.",
            plain / window,
            hierarchy / window
        );
    }
    Ok(())
}
