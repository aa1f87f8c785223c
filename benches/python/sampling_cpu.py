"""Neighbour sampling on CPUs, in wholemem and in PyG's NeighborLoader, from the same seeds.

PyG needs pyg-lib, and gets a worker for each core. Its data has no attributes to fetch, and its
workers' start is not timed. It prints a line of JSON.
"""

import os
import time
from collections.abc import Iterable
from typing import Any

import torch
import torch_geometric.typing
from measuring import report
from power_graphs import SIZES, check_sample, power
from torch_geometric.data import Data
from torch_geometric.loader import NeighborLoader

import wholemem as wm

SEEDS = 1024
FAN_OUT = [15, 10, 5]
WARMUP = 10
BATCHES = 200


def mean_ms(samples: Iterable[Any]) -> tuple[float, float]:
    """The time of a batch, and its edges."""
    batches = iter(samples)
    for _ in range(WARMUP):
        next(batches)
    begin = time.perf_counter()
    edges = [sample.edge_index.shape[1] for sample in batches]
    return (time.perf_counter() - begin) / len(edges) * 1e3, sum(edges) / len(edges)


def main() -> None:
    if not torch_geometric.typing.WITH_PYG_LIB:
        raise SystemExit("PyG's fast sampler needs pyg-lib")
    torch.manual_seed(0)
    wm.init("cpu", progress=False)
    cores = len(os.sched_getaffinity(0))
    nodes = SIZES["small"][0]
    edge_index = power("small", "cpu")
    edge_index = edge_index[:, torch.randperm(edge_index.shape[1])]
    degrees = torch.bincount(edge_index[1], minlength=nodes)
    seeds = torch.randperm(nodes)[: (WARMUP + BATCHES) * SEEDS]

    data = Data(edge_index=edge_index, num_nodes=nodes)
    loader = NeighborLoader(data, FAN_OUT, input_nodes=seeds, batch_size=SEEDS, num_workers=cores)
    pyg, pyg_edges = mean_ms(loader)
    del loader

    graph = wm.Graph.from_edges(edge_index, nodes)
    batches = seeds.split(SEEDS)
    check_sample(graph.sample(batches[0], FAN_OUT), batches[0], FAN_OUT, edge_index, degrees)
    ours, edges = mean_ms(graph.sample(batch, FAN_OUT) for batch in batches)
    figures = {"pyg": pyg, "wholemem": ours, "pyg_edges": pyg_edges, "edges": edges}
    report("sample_cpu", {"cores": cores, "seeds": SEEDS, "fan_out": FAN_OUT}, "ms", figures)


if __name__ == "__main__":
    main()
