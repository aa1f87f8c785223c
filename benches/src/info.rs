//! `info`: the GPUs, the libraries, and the nodes and islands.

use crate::cluster::{Cluster, all_gather};
use anyhow::Result;
use std::fmt::Display;
use wholemem_core::Group;

pub fn run(cluster: &Cluster) -> Result<()> {
    cluster.run(|group| {
        let gpus = all_gather(group, &group.gpu())?;
        if group.rank() == 0 {
            print_libraries();
            print_topology(group, &gpus);
        }
        Ok(())
    })
}

fn print_libraries() {
    let system = wholemem_core::system();
    print_found("GPUs", system.gpus.map(|names| names.join(", ")));
    print_found("CUDA driver", system.driver);
    print_found("NVRTC", system.nvrtc);
    print_found("NCCL", system.nccl);
    if cfg!(feature = "mpi") {
        println!("MPI: built in");
    } else {
        println!("MPI: none; build with --features mpi");
    }
}

fn print_found(name: &str, found: Result<String, impl Display>) {
    match found {
        Ok(description) => println!("{name}: {description}"),
        Err(reason) => println!("{name}: none; {reason}"),
    }
}

fn print_topology(group: &Group, gpu_of_each_rank: &[Option<usize>]) {
    if group.gpu().is_some() {
        let gpus: Vec<&usize> = gpu_of_each_rank.iter().flatten().collect();
        println!("Ranks: {}, on the GPUs {gpus:?}", group.size());
    } else {
        println!("Ranks: {}, on CPUs", group.size());
    }
    println!(
        "Nodes: {:?} (ranks of one machine and network namespace, with the same WHOLEMEM_NODE_ID)",
        group.nodes()
    );
    let reason = if group.gpu().is_none() {
        "the CPUs of a node share its memory"
    } else if group.islands() == group.nodes() {
        "all GPUs of each node reach each other's memory"
    } else {
        "some GPUs of a node have no peer access, or it has more than WHOLEMEM_ISLAND_GPUS"
    };
    println!("Islands: {:?} ({reason})", group.islands());
}
