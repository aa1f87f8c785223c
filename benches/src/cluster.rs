//! Where the ranks come from: mpirun, or threads of this process.

use anyhow::{Context, Result, anyhow, ensure};
use clap::{Args, ValueEnum};
use serde::{Serialize, de::DeserializeOwned};
use std::num::NonZeroUsize;
use std::time::Duration;
use wholemem_core::{Device, ErrorKind, Group};

#[derive(Clone, Copy, ValueEnum)]
enum Backend {
    Auto,
    Cpu,
    Cuda,
}

#[derive(Args)]
pub struct Cluster {
    #[arg(long, default_value = "auto")]
    device: Backend,
    /// Emulated nodes [default: 1, or under mpirun the real ones]
    #[arg(long)]
    nodes: Option<NonZeroUsize>,
    /// Ranks on each emulated node. Under mpirun the ranks are MPI's, and this groups them
    #[arg(long)]
    ranks_per_node: Option<NonZeroUsize>,
    /// The limit of every wait, in seconds
    #[arg(long, default_value_t = 600)]
    timeout: u64,
    /// The rows that a rank relays in one round, in MiB
    #[arg(long, default_value_t = 128)]
    buffer_mib: u16,
}

/// The number of ranks that a launcher has started.
fn launched() -> Option<usize> {
    ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"]
        .iter()
        .find_map(|name| std::env::var(name).ok()?.parse().ok())
}

/// Every rank's value.
pub fn gather<T: Serialize + DeserializeOwned>(group: &Group, value: &T) -> Result<Vec<T>> {
    group
        .all_gather(&serde_json::to_vec(value)?)?
        .iter()
        .map(|bytes| Ok(serde_json::from_slice(bytes)?))
        .collect()
}

/// Runs `body` on a thread for each rank, and gives the outcome of rank 0.
pub fn on_threads<T: Send>(
    groups: Vec<Group>,
    body: impl Fn(&Group) -> Result<T> + Sync,
) -> Result<T> {
    let outcomes: Vec<Result<T>> = std::thread::scope(|scope| {
        let threads: Vec<_> = groups
            .into_iter()
            .map(|group| scope.spawn(|| body(&{ group })))
            .collect();
        threads
            .into_iter()
            .map(|thread| {
                thread
                    .join()
                    .unwrap_or_else(|_| Err(anyhow!("a rank panicked")))
            })
            .collect()
    });
    // The rank that failed first knows the cause; the others only saw it leave.
    let rank = |outcome: &Result<T>| match outcome {
        Err(error) => error
            .downcast_ref::<wholemem_core::Error>()
            .is_some_and(|error| error.kind() == ErrorKind::PeerLost) as u8,
        Ok(_) => 2,
    };
    outcomes
        .into_iter()
        .min_by_key(rank)
        .context("there are no ranks")?
}

impl Cluster {
    /// Whether ranks on one machine pose as several nodes.
    pub fn emulates(&self, group: &Group) -> bool {
        let labelled = self.nodes.is_some()
            || self.ranks_per_node.is_some()
            || std::env::var_os("WHOLEMEM_NODE_ID").is_some();
        labelled && group.nodes().len() > 1
    }

    pub fn run<T: Send>(&self, body: impl Fn(&Group) -> Result<T> + Sync) -> Result<T> {
        let device = [Device::Auto, Device::Cpu, Device::Cuda][self.device as usize];
        let builder = Group::builder()
            .device(device)
            .timeout(Duration::from_secs(self.timeout))
            .buffer_bytes((self.buffer_mib as usize) << 20);
        let [nodes, each] =
            [self.nodes, self.ranks_per_node].map(|count| count.map(NonZeroUsize::get));
        let Some(size) = launched() else {
            let each = each.unwrap_or(1);
            return on_threads(
                builder
                    .emulate_nodes(move |rank| rank / each)
                    .threads(nodes.unwrap_or(1).saturating_mul(each))?,
                body,
            );
        };
        let each = each.or(nodes.map(|nodes| size.div_ceil(nodes)));
        ensure!(
            nodes
                .zip(each)
                .is_none_or(|(nodes, each)| size.div_ceil(each) == nodes),
            "the launcher's {size} ranks do not fit --nodes and --ranks-per-node"
        );
        let builder = each.into_iter().fold(builder, |builder, each| {
            builder.emulate_nodes(move |rank| rank / each)
        });
        #[cfg(feature = "mpi")]
        return body(&builder.mpi()?);
        #[cfg(not(feature = "mpi"))]
        {
            ensure!(
                size == 1,
                "the launcher started {size} ranks, but this build has no MPI: build with --features mpi"
            );
            body(&builder.solo()?)
        }
    }
}
