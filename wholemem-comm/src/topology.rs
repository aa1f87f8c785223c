//! Which ranks share a node, which GPU each has, and which can map each other's memory.

use crate::channel::Channel;
use crate::cuda::{self, Gpu};
use crate::{Deadline, Options, Result, ensure, error};
use serde::{Deserialize, Serialize};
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

/// A division of the ranks into sets: nodes, or islands.
#[derive(Clone, Debug)]
pub struct Grouping {
    sets: Vec<Vec<usize>>,
    /// For each rank, its set and its position in it.
    places: Vec<(usize, usize)>,
}

impl Grouping {
    /// Puts each rank in the first set with all of whose members it belongs `together`.
    pub fn by(ranks: usize, together: impl Fn(usize, usize) -> bool) -> Self {
        let mut sets: Vec<Vec<usize>> = Vec::new();
        let mut place = |rank| {
            let set = sets
                .iter()
                .position(|set| set.iter().all(|&other| together(rank, other)));
            let set = set.unwrap_or_else(|| {
                sets.push(Vec::new());
                sets.len() - 1
            });
            sets[set].push(rank);
            (set, sets[set].len() - 1)
        };
        let places = (0..ranks).map(&mut place).collect();
        Self { sets, places }
    }

    /// The sets, each in rank order.
    pub fn sets(&self) -> &[Vec<usize>] {
        &self.sets
    }

    /// The index of the set that holds `rank`.
    pub fn index(&self, rank: usize) -> usize {
        self.places[rank].0
    }

    /// The ranks in the same set as `rank`, itself included.
    pub fn members(&self, rank: usize) -> &[usize] {
        &self.sets[self.index(rank)]
    }

    /// The position of `rank` in its set.
    pub fn position(&self, rank: usize) -> usize {
        self.places[rank].1
    }

    /// The member of `rank`'s set that deals with `other`: the one at `other`'s position, modulo the
    /// set's size. Traffic thus stays on its rail.
    pub fn relay(&self, rank: usize, other: usize) -> usize {
        let members = self.members(rank);
        members[self.position(other) % members.len()]
    }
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
}

#[derive(Serialize, Deserialize)]
struct Place {
    version: String,
    machine: String,
    /// Handles pass over sockets, which do not reach into another network namespace.
    network: u64,
    label: Option<String>,
}

#[derive(Serialize, Deserialize)]
struct Card {
    uuid: u128,
    reaches: Vec<u128>,
    /// The most GPUs in an island.
    most: usize,
}

impl Topology {
    /// Finds the topology, and this rank's GPU.
    pub(crate) fn discover(
        channel: &Channel,
        options: &Options,
        deadline: &Deadline,
    ) -> Result<(Self, Option<&'static Gpu>)> {
        let place = Place {
            version: env!("CARGO_PKG_VERSION").into(),
            machine: std::fs::read_to_string("/proc/sys/kernel/random/boot_id")
                .unwrap_or_else(|_| rustix::system::uname().nodename().to_string_lossy().into()),
            network: std::fs::metadata("/proc/self/ns/net").map_or(0, |file| file.ino()),
            label: options.node.clone(),
        };
        let places = channel.all_gather(&place, deadline)?;
        if let Some(rank) = places
            .iter()
            .position(|other| other.version != place.version)
        {
            let (ours, theirs) = (&place.version, &places[rank].version);
            return Err(error!(
                Mismatch,
                "this rank runs wholemem {ours}, but rank {rank} runs {theirs}"
            ));
        }
        let size = places.len();
        let machines = Grouping::by(size, |a, b| places[a].machine == places[b].machine);
        let node = |rank: usize| {
            (
                machines.index(rank),
                places[rank].network,
                &places[rank].label,
            )
        };
        let nodes = Grouping::by(size, |a, b| node(a) == node(b));

        let gpu = pick_gpu(options.device, machines.position(channel.rank));
        let describe = |gpu: &'static Gpu| {
            Ok(Card {
                uuid: gpu.uuid,
                reaches: gpu.peers()?,
                most: island_gpus()?,
            })
        };
        let card = gpu.clone().and_then(|gpu| gpu.map(describe).transpose());
        let cards = channel.all_gather(&card, deadline)?.into_iter().enumerate();
        let cards = cards.map(|(rank, card)| {
            card.map_err(|e| e.blame(rank).prefixed(format_args!("rank {rank}")))
        });
        let cards: Vec<Option<Card>> = cards.collect::<Result<_>>()?;
        if let (Some(with), Some(without)) = (
            cards.iter().position(Option::is_some),
            cards.iter().position(Option::is_none),
        ) {
            return Err(error!(
                Mismatch,
                "rank {with} uses a GPU, but rank {without} uses the CPU"
            ));
        }
        let islands = islands(&nodes, &cards);
        let uuids: std::collections::HashSet<u128> =
            cards.iter().flatten().map(|card| card.uuid).collect();
        let gpu_shared = !uuids.is_empty() && uuids.len() < size;
        Ok((
            Self {
                nodes,
                islands,
                machines,
                gpu_shared,
            },
            gpu?,
        ))
    }
}

/// Without NVSwitch, a GPU has at most eight peers.
fn island_gpus() -> Result<usize> {
    let text = std::env::var("WHOLEMEM_ISLAND_GPUS").unwrap_or("8".into());
    let most = text.trim().parse().ok().filter(|&most| most > 0);
    most.ok_or_else(|| {
        error!(
            InvalidInput,
            "WHOLEMEM_ISLAND_GPUS must be a number above 0, not {text:?}"
        )
    })
}

fn islands(nodes: &Grouping, cards: &[Option<Card>]) -> Grouping {
    let most = cards
        .iter()
        .flatten()
        .map(|card| card.most)
        .min()
        .unwrap_or(1);
    let share = |rank: usize| {
        let uuid = |rank: usize| cards[rank].as_ref().map(|card| card.uuid);
        let before = nodes
            .members(rank)
            .iter()
            .map(|&member| uuid(member))
            .take_while(|&other| other != uuid(rank));
        (
            nodes.index(rank),
            before.collect::<std::collections::HashSet<_>>().len() / most,
        )
    };
    let shares: Vec<_> = (0..cards.len()).map(share).collect();
    let reaches = |a: usize, b: usize| match (&cards[a], &cards[b]) {
        (Some(a), Some(b)) => a.uuid == b.uuid || a.reaches.contains(&b.uuid),
        _ => true,
    };
    Grouping::by(cards.len(), |a, b| {
        shares[a] == shares[b] && reaches(a, b) && reaches(b, a)
    })
}

fn pick_gpu(device: Device, position: usize) -> Result<Option<&'static Gpu>> {
    let count = match (device, cuda::gpu_count()) {
        (Device::Cpu, _) | (Device::Auto, Err(_)) => return Ok(None),
        (_, count) => count?,
    };
    let ordinal = if let Device::CudaIndex(ordinal) = device {
        ordinal
    } else {
        position % count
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
    fn gpus_without_peer_access_form_smaller_islands() {
        let bridged = |a: usize, b: usize| a / 2 == b / 2 || (a, b) == (2, 0);
        assert_eq!(
            Grouping::by(5, bridged).sets(),
            [vec![0, 1], vec![2, 3], vec![4]]
        );
    }

    #[test]
    fn an_island_has_a_limited_number_of_gpus() {
        let cards = [0, 1, 2, 0, 3].map(|uuid| {
            Some(Card {
                uuid,
                reaches: (0..4).collect(),
                most: 2,
            })
        });
        assert_eq!(
            islands(&Grouping::by(5, |_, _| true), &cards).sets(),
            [vec![0, 1, 3], vec![2, 4]]
        );
    }

    #[test]
    fn relays_wrap_around_in_a_smaller_set() {
        let nodes = Grouping::by(5, |a, b| (a < 2) == (b < 2));
        assert_eq!([2, 3, 4].map(|owner| nodes.relay(1, owner)), [0, 1, 0]);
        assert_eq!([0, 1].map(|owner| nodes.relay(4, owner)), [2, 3]);
    }
}
