"""The examples' graphs, their sampler, and their start."""

import os
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist

import wholemem as wm


class Graph(NamedTuple):
    edges: torch.Tensor
    features: torch.Tensor
    labels: torch.Tensor
    train: torch.Tensor
    test: torch.Tensor


def start(device: str | None) -> wm.Group:
    """Joins the other ranks under torchrun, or runs alone."""
    group = wm.init(device)
    on_gpu = group.device != "cpu"
    if on_gpu:
        torch.cuda.set_device(group.device)
    if group.size > 1:
        # torch's NCCL needs a GPU for each rank.
        use_nccl = on_gpu and torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
        dist.init_process_group("nccl" if use_nccl else "gloo")
    return group


def generate(nodes: int, classes: int = 8, dim: int = 64) -> Graph:
    """A power-law graph in which most edges stay inside a class, with noisy features."""
    random = torch.Generator().manual_seed(0)
    edge_count = 10 * nodes
    nodes = nodes // classes * classes
    labels = torch.arange(nodes) % classes

    source = torch.randint(nodes, (edge_count,), generator=random)
    popularity_rank = (
        (nodes ** torch.rand(edge_count, generator=random)).long().clamp(max=nodes - 1)
    )
    # A prime spreads the popular nodes over all ids.
    popular = popularity_rank * 7919 % nodes
    popular_in_class = popular // classes * classes + labels[source]
    stays_in_class = torch.rand(edge_count, generator=random) < 0.8
    target = torch.where(stays_in_class, popular_in_class, popular)
    edges = torch.stack([source, target])

    centres = torch.randn(classes, dim, generator=random)
    features = centres[labels] + 4 * torch.randn(nodes, dim, generator=random)
    order = torch.randperm(nodes, generator=random)
    return Graph(
        edges=torch.cat([edges, edges.flip(0)], 1),
        features=features,
        labels=labels,
        train=order[: nodes // 10],
        test=order[-nodes // 10 :],
    )


def read_planetoid(folder: Path, name: str) -> Graph:
    """Reads `folder/name/raw`, as PyG lays it out."""
    from torch_geometric.io import read_planetoid_data

    raw = folder / name / "raw"
    if not raw.is_dir():
        raise SystemExit(f"{raw} is no folder")
    data = read_planetoid_data(str(raw), name)
    return Graph(
        edges=data.edge_index,
        features=data.x,
        labels=data.y,
        train=data.train_mask.nonzero()[:, 0],
        test=data.test_mask.nonzero()[:, 0],
    )


class Sampler:
    """Draws neighbours with replacement. Each node counts as its own neighbour."""

    def __init__(self, edges: torch.Tensor, nodes: int) -> None:
        self_loops = torch.arange(nodes, device=edges.device).expand(2, -1)
        source, target = torch.cat([edges, self_loops], 1)
        self.degrees = torch.bincount(source, minlength=nodes)
        self.starts = self.degrees.cumsum(0) - self.degrees
        self.targets = target[source.argsort(stable=True)]

    def neighbours(self, nodes: torch.Tensor, count: int) -> torch.Tensor:
        draws = torch.randint(2**40, (*nodes.shape, count), device=nodes.device)
        return self.targets[self.starts[nodes, None] + draws % self.degrees[nodes, None]]

    def two_hops(
        self, seeds: torch.Tensor, first: int, second: int
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The batch's distinct nodes, and a tree of positions among them.

        In `tree[seed, i, j]`, i = 0 is the seed and j = 0 is node i itself; the rest are their
        neighbours.
        """
        one_hop = torch.cat([seeds[:, None], self.neighbours(seeds, first)], 1)
        two_hops = torch.cat([one_hop[..., None], self.neighbours(one_hop, second)], 2)
        nodes, tree = two_hops.unique(return_inverse=True)
        return nodes, tree


class Sage(torch.nn.Module):
    """Two layers of GraphSAGE with mean aggregation, over the tree of `Sampler.two_hops`."""

    def __init__(self, dim: int, hidden: int, classes: int) -> None:
        super().__init__()
        self.first = torch.nn.Linear(dim, 2 * hidden)
        self.second = torch.nn.Linear(2 * hidden, classes)
        self.dropout = torch.nn.Dropout(0.5)

    def forward(self, features: torch.Tensor, tree: torch.Tensor) -> torch.Tensor:
        own, passed = self.first(self.dropout(features)).chunk(2, 1)
        pick = torch.nn.functional.embedding
        hidden = pick(tree[..., 0], own) + pick(tree[..., 1:], passed).mean(2)
        hidden = self.dropout(hidden.relu())
        return self.second(torch.cat([hidden[:, 0], hidden[:, 1:].mean(1)], 1))
