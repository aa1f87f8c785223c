//! Which ranks share a node, which GPU each has, and which can map each other's memory.

use crate::channel::Channel;
use crate::cuda::{self, Gpu};
use crate::{Deadline, Grouping, Options, Result, ensure, error};
use serde::{Deserialize, Serialize};
use std::collections::HashSet;
use std::os::unix::fs::MetadataExt;

/// What a group computes on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Device {
    /// A GPU if this machine has a usable one, and otherwise the CPU.
    #[default]
    Auto,
    /// The CPU.
    Cpu,
    /// A GPU, picked by the rank's position on its machine.
    Cuda,
    /// The GPU with this ordinal.
    CudaIndex(usize),
}

/// The shape of a group.
#[derive(Clone, Debug)]
pub struct Topology {
    /// Ranks that can share host memory. `WHOLEMEM_NODE_ID` splits a machine into several.
    pub nodes: Grouping,
    /// Ranks that can map each other's working memory: GPUs with peer access, or a node's CPUs.
    pub islands: Grouping,
    /// Ranks that draw on the same physical memory and cores.
    pub machines: Grouping,
    /// Whether two ranks use the same GPU.
    pub gpu_shared: bool,
    /// The ranks that may run on the same cores as this one, itself included.
    pub core_sharers: usize,
}

/// Where a rank runs.
#[derive(Serialize, Deserialize)]
struct Host {
    version: String,
    machine: String,
    /// Handles pass over sockets, which do not reach into another network namespace.
    network: u64,
    node_label: Option<String>,
    island_label: Option<usize>,
    /// The cores that it may run on, as Linux lists them.
    cores: Option<String>,
}

impl Host {
    fn of_this_rank(options: &Options) -> Self {
        let hostname = |_| rustix::system::uname().nodename().to_string_lossy().into();
        let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
        let mut lines = status.lines();
        let cores = lines.find_map(|line| line.strip_prefix("Cpus_allowed_list:"));
        Self {
            version: env!("CARGO_PKG_VERSION").into(),
            machine: std::fs::read_to_string("/proc/sys/kernel/random/boot_id")
                .unwrap_or_else(hostname),
            network: std::fs::metadata("/proc/self/ns/net").map_or(0, |file| file.ino()),
            node_label: options.node.clone(),
            island_label: options.island,
            cores: cores.map(String::from),
        }
    }

    fn shares_node_with(&self, other: &Self) -> bool {
        self.machine == other.machine
            && self.network == other.network
            && self.node_label == other.node_label
    }

    fn shares_cores_with(&self, other: &Self) -> bool {
        self.machine == other.machine && self.cores == other.cores
    }
}

/// A rank's GPU.
#[derive(Serialize, Deserialize)]
struct Card {
    uuid: u128,
    reaches: Vec<u128>,
    /// The most GPUs in an island.
    island_limit: usize,
}

impl Card {
    fn of(gpu: &'static Gpu) -> Result<Self> {
        Ok(Self {
            uuid: gpu.uuid,
            reaches: gpu.peers()?,
            island_limit: island_limit()?,
        })
    }

    fn reaches(&self, other: &Self) -> bool {
        self.uuid == other.uuid || self.reaches.contains(&other.uuid)
    }
}

impl Topology {
    /// Finds the topology, and this rank's GPU.
    pub(crate) fn discover(
        channel: &Channel,
        options: &Options,
        deadline: &Deadline,
    ) -> Result<(Self, Option<&'static Gpu>)> {
        let own = Host::of_this_rank(options);
        let hosts = channel.all_gather(&own, deadline)?;
        for (rank, host) in hosts.iter().enumerate() {
            ensure!(
                host.version == own.version,
                Mismatch,
                "this rank runs wholemem {}, but rank {rank} runs {}",
                own.version,
                host.version
            );
        }
        let size = hosts.len();
        let machines = Grouping::by(size, |a, b| hosts[a].machine == hosts[b].machine);
        let nodes = Grouping::by(size, |a, b| hosts[a].shares_node_with(&hosts[b]));

        let gpu = pick_gpu(options.device, machines.position(channel.rank));
        let cards = gather_cards(channel, gpu.clone(), deadline)?;
        let found = islands(&nodes, &cards);
        let islands = Grouping::by(size, |a, b| {
            found.index(a) == found.index(b) && hosts[a].island_label == hosts[b].island_label
        });
        let uuids: HashSet<u128> = cards.iter().flatten().map(|card| card.uuid).collect();
        let core_sharers = hosts.iter().filter(|host| host.shares_cores_with(&own));
        let topology = Self {
            nodes,
            islands,
            machines,
            gpu_shared: !uuids.is_empty() && uuids.len() < size,
            core_sharers: core_sharers.count(),
        };
        Ok((topology, gpu?))
    }
}

/// Every rank's card. If a rank has failed to get its `gpu`, all fail.
fn gather_cards(
    channel: &Channel,
    gpu: Result<Option<&'static Gpu>>,
    deadline: &Deadline,
) -> Result<Vec<Option<Card>>> {
    let own = match gpu {
        Ok(Some(gpu)) => Card::of(gpu).map(Some),
        Ok(None) => Ok(None),
        Err(error) => Err(error),
    };
    let mut cards = Vec::new();
    for (rank, card) in channel.all_gather(&own, deadline)?.into_iter().enumerate() {
        cards.push(card.map_err(|error| error.blame(rank).prefixed(format_args!("rank {rank}")))?);
    }
    if let Some(with) = cards.iter().position(Option::is_some)
        && let Some(without) = cards.iter().position(Option::is_none)
    {
        return Err(error!(
            Mismatch,
            "rank {with} uses a GPU, but rank {without} uses the CPU"
        ));
    }
    Ok(cards)
}

/// Without NVSwitch, a GPU has at most eight peers.
fn island_limit() -> Result<usize> {
    let text = std::env::var("WHOLEMEM_ISLAND_GPUS").unwrap_or("8".into());
    match text.trim().parse() {
        Ok(limit) if limit > 0 => Ok(limit),
        _ => Err(error!(
            InvalidInput,
            "WHOLEMEM_ISLAND_GPUS must be a number above 0, not {text:?}"
        )),
    }
}

fn islands(nodes: &Grouping, cards: &[Option<Card>]) -> Grouping {
    let limits = cards.iter().flatten().map(|card| card.island_limit);
    let limit = limits.min().unwrap_or(1);
    let uuid = |rank: usize| cards[rank].as_ref().map(|card| card.uuid);
    // A node's GPUs are taken in bunches of `limit`, in the order of their first ranks.
    let bunch_of = |rank: usize| {
        let uuids = nodes.members(rank).iter().map(|&member| uuid(member));
        let earlier: HashSet<_> = uuids.take_while(|&other| other != uuid(rank)).collect();
        earlier.len() / limit
    };
    let bunches: Vec<usize> = (0..cards.len()).map(bunch_of).collect();
    let peers = |a: usize, b: usize| match (&cards[a], &cards[b]) {
        (Some(a), Some(b)) => a.reaches(b) && b.reaches(a),
        _ => true,
    };
    Grouping::by(cards.len(), |a, b| {
        nodes.index(a) == nodes.index(b) && bunches[a] == bunches[b] && peers(a, b)
    })
}

fn pick_gpu(device: Device, position: usize) -> Result<Option<&'static Gpu>> {
    let count = match (device, cuda::gpu_count()) {
        (Device::Cpu, _) | (Device::Auto, Err(_)) => return Ok(None),
        (_, count) => count?,
    };
    let ordinal = match device {
        Device::CudaIndex(ordinal) => ordinal,
        _ => position % count,
    };
    ensure!(
        ordinal < count,
        Device,
        "there is no GPU {ordinal}: this process sees {count}"
    );
    Gpu::get(ordinal).map(Some)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_island_has_a_limited_number_of_gpus() {
        let card = |uuid| Card {
            uuid,
            reaches: (0..4).collect(),
            island_limit: 2,
        };
        let cards = [0, 1, 2, 0, 3].map(card).map(Some);
        let one_node = Grouping::by(5, |_, _| true);
        let islands = islands(&one_node, &cards);
        assert_eq!(islands.sets(), [vec![0, 1, 3], vec![2, 4]]);
    }
}
