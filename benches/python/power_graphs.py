"""The graphs that sampling is measured on, and the check of a sample."""

from collections.abc import Sequence
from typing import Any

import torch
from measuring import require

SIZES = {
    "small": (4_000_000, 32_000_000),
    "dense": (2_400_000, 62_000_000),
    "medium": (10_000_000, 150_000_000),
    "large": (40_000_000, 300_000_000),
}
"""The nodes, and the edges that are drawn."""


def power(name: str, device: str) -> torch.Tensor:
    """An `edge_index` in CSC order, in which the k-th node's degree falls as 1 / sqrt(k).

    Each end of an edge is floor(nodes * u^2), for a uniform u. The ids are then shuffled, the
    reverse edges added, and repeats dropped.
    """
    nodes, draws = SIZES[name]
    ids = torch.randperm(nodes, device=device)
    uniform = torch.rand(2, draws, dtype=torch.float64, device=device)
    a, b = ids[uniform.square_().mul_(nodes).long()]
    del uniform
    keys = torch.cat([a * nodes + b, b * nodes + a]).unique()
    return torch.stack([keys % nodes, keys // nodes])


def check_sample(
    sample: Any,
    seeds: torch.Tensor,
    fan_out: Sequence[int],
    edge_index: torch.Tensor,
    degrees: torch.Tensor,
) -> None:
    """Requires real and distinct edges, as many for each node as its degree allows."""
    nodes = sample.nodes
    require(torch.equal(nodes[: len(seeds)], seeds), "the seeds")
    require(len(nodes.unique()) == len(nodes), "the nodes")
    require(len(sample.edge_ids.unique()) == len(sample.edge_ids), "the edges")
    require(torch.equal(nodes[sample.edge_index], edge_index[:, sample.edge_ids]), "the edge ids")
    limits = torch.tensor([*fan_out, 0]).repeat_interleave(torch.tensor(sample.nodes_per_hop))
    drawn = torch.bincount(sample.edge_index[1], minlength=len(nodes))
    require(torch.equal(drawn, degrees[nodes].minimum(limits.to(nodes.device))), "the counts")
