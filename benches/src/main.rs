//! `wholemem-bench`: benchmarks and checks, on threads or under mpirun.

mod case;
mod check;
mod cluster;
mod copies;
mod graph;
mod measure;
mod project;
mod report;
mod stages;
mod values;
mod workload;

use anyhow::Result;
use case::{Cases, Operation};
use clap::{Parser, Subcommand};
use cluster::Cluster;
use wholemem_core::Group;

/// Benchmarks and checks for wholemem. Without a command, it shows each layout on emulated nodes.
#[derive(Parser)]
#[command(name = "wholemem-bench", version)]
struct Arguments {
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(Subcommand)]
enum Command {
    /// Times gathers, and verifies every row
    Gather(Cases),
    /// Times scatters, and verifies the rows
    Scatter(Cases),
    /// Times optimizer steps, and verifies the rows
    Step(Cases),
    /// Shows the GPUs, the libraries, and the nodes and islands
    Info(Cluster),
    /// Checks every layout against a plain array, and measures the links
    Check(check::Check),
    /// Compares the ways to move bulk data on a GPU
    Copies(copies::Copies),
    /// Projects the time of a gather on clusters that we cannot run on
    Project(project::Project),
}

fn cases(flags: &str) -> Cases {
    Cases::parse_from(["demo"].into_iter().chain(flags.split_whitespace()))
}

fn demo() -> Result<()> {
    let common = "--rows 1000000 --dim 64 --ids zipf --batch 32768 --iters 10";
    println!("Four ranks on one node. Continuous and Chunked read every shard in place.");
    cases(&format!(
        "{common} --ranks-per-node 4 --layout continuous,chunked"
    ))
    .run(Operation::Gather)?;
    println!(
        "\nTwo emulated nodes of four ranks. Nothing slows the link between them, so compare the rows that cross it."
    );
    let rows = cases(&format!(
        "{common} --nodes 2 --ranks-per-node 4 --layout plain,distributed,hierarchy"
    ))
    .run(Operation::Gather)?;
    let crossing: Vec<f64> = rows
        .iter()
        .filter_map(|row| row["rows_crossing_nodes"].as_f64())
        .collect();
    if let [plain, distributed, hierarchy] = crossing[..] {
        let (all, node) = (plain / hierarchy, distributed / hierarchy);
        println!(
            "\nHierarchy sent {all:.2}x fewer rows across nodes than the plain all-to-all, and {node:.2}x fewer than Distributed."
        );
    }
    Ok(())
}

fn info(group: &Group) -> Result<()> {
    let gpus = cluster::gather(group, &group.gpu())?;
    if group.rank() > 0 {
        return Ok(());
    }
    let found = wholemem_core::system();
    for (what, outcome) in [
        ("GPUs", found.gpus.map(|names| names.join(", "))),
        ("CUDA driver", found.driver),
        ("NVRTC", found.nvrtc),
        ("NCCL", found.nccl),
    ] {
        println!(
            "{what}: {}",
            outcome.unwrap_or_else(|why| format!("none; {why}"))
        );
    }
    println!(
        "MPI: {}",
        if cfg!(feature = "mpi") {
            "built in"
        } else {
            "none; build with --features mpi"
        }
    );
    println!(
        "Ranks: {}, on {}",
        group.size(),
        if group.gpu().is_some() {
            format!("the GPUs {:?}", gpus.iter().flatten().collect::<Vec<_>>())
        } else {
            "CPUs".into()
        }
    );
    println!(
        "Nodes: {:?} (ranks of one machine and network namespace, with the same WHOLEMEM_NODE_ID)",
        group.nodes()
    );
    let why = match group.gpu() {
        None => "the CPUs of a node share its memory",
        Some(_) if group.islands() == group.nodes() => {
            "all GPUs of each node reach each other's memory"
        }
        Some(_) => {
            "some GPUs of a node have no peer access, or it has more than WHOLEMEM_ISLAND_GPUS"
        }
    };
    println!("Islands: {:?} ({why})", group.islands());
    Ok(())
}

fn main() {
    let outcome = match Arguments::parse().command {
        None => demo(),
        Some(Command::Gather(cases)) => cases.run(Operation::Gather).map(drop),
        Some(Command::Scatter(cases)) => cases.run(Operation::Scatter).map(drop),
        Some(Command::Step(cases)) => cases.run(Operation::Step).map(drop),
        Some(Command::Info(cluster)) => cluster.run(info).map(drop),
        Some(Command::Check(check)) => check.run(),
        Some(Command::Copies(copies)) => copies.run(),
        Some(Command::Project(project)) => project.run(),
    };
    if let Err(error) = outcome {
        eprintln!("error: {error:#}");
        std::process::exit(1);
    }
}
