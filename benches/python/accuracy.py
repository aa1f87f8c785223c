"""The accuracy of models that are trained from wholemem's loaders, and from PyG's own.

It runs on the CPU, and needs pyg-lib or torch-sparse. Every model is tested on the whole graph.
"""

import argparse
import statistics
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import torch_geometric.loader
from measuring import report
from torch_geometric.data import Data
from torch_geometric.io import read_planetoid_data
from torch_geometric.nn import GraphSAGE

import wholemem as wm

SEEDS = 10
HELD_OUT = 0.05


def cora_accuracy(data: Data, loader_of: Callable[..., Any]) -> float:
    model = GraphSAGE(data.num_features, 64, 2, int(data.y.max()) + 1, dropout=0.5)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01, weight_decay=5e-4)
    loader = loader_of(data, [5, 5], input_nodes=data.train_mask, batch_size=32, shuffle=True)
    for _ in range(20):
        for batch in loader:
            optimizer.zero_grad()
            scores = model(batch.x, batch.edge_index)[: batch.batch_size]
            F.cross_entropy(scores, batch.y[: batch.batch_size]).backward()
            optimizer.step()
    predicted = model.eval()(data.x, data.edge_index).argmax(1)
    return float((predicted == data.y)[data.test_mask].float().mean())


def link_auc(edges: torch.Tensor, epochs: int, loader_of: Callable[..., Any]) -> float:
    """With trained node embeddings. A fifth of the known edges supervise the others."""
    nodes = int(edges.max()) + 1
    count = int(HELD_OUT * edges.shape[1])
    held_out, supervised, known = edges.tensor_split([count, 5 * count], 1)
    data = Data(edge_index=torch.cat([known, known.flip(0)], 1), num_nodes=nodes)
    embedding = torch.nn.Embedding(nodes, 16)
    model = GraphSAGE(16, 16, 2)
    optimizer = torch.optim.Adam([*embedding.parameters(), *model.parameters()], lr=0.01)
    loader = loader_of(
        data, [10, 5], supervised, neg_sampling="binary", batch_size=1024, shuffle=True
    )

    def scores(x: torch.Tensor, links: torch.Tensor) -> torch.Tensor:
        return (x[links[0]] * x[links[1]]).sum(1)

    for _ in range(epochs):
        for batch in loader:
            optimizer.zero_grad()
            x = model(embedding(batch.n_id), batch.edge_index)
            logits = scores(x, batch.edge_label_index)
            F.binary_cross_entropy_with_logits(logits, batch.edge_label).backward()
            optimizer.step()
    with torch.no_grad():
        x = model(embedding.weight, data.edge_index)
    random_pairs = torch.randint(nodes, held_out.shape, generator=torch.Generator().manual_seed(0))
    beaten = torch.searchsorted(scores(x, random_pairs).sort().values, scores(x, held_out))
    return float(beaten.float().mean() / count)


def compare(
    name: str, unit: str, loader: str, train: Callable[[Callable[..., Any]], float]
) -> None:
    arms = {
        "pyg": getattr(torch_geometric.loader, loader),
        "uniform": getattr(wm.pyg, loader),
        "labor": partial(getattr(wm.pyg, loader), method="labor"),
    }
    figures = {}
    for arm, loader_of in arms.items():
        results = []
        for seed in range(SEEDS):
            torch.manual_seed(seed)
            results.append(train(loader_of))
        figures[arm] = statistics.mean(results)
        figures[f"{arm}_deviation"] = statistics.stdev(results)
    report("accuracy", {"graph": name, "seeds": SEEDS}, unit, figures)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cora", type=Path, help="the folder of Cora's raw Planetoid files")
    parser.add_argument("edges", type=Path, help="a CSV of undirected edges, with a header")
    parser.add_argument(
        "--link-epochs", type=int, default=4, help="by default, about where the AUC peaks"
    )
    args = parser.parse_args()
    warnings.filterwarnings("ignore", "Using 'NeighborSampler'")
    wm.init("cpu")

    cora = read_planetoid_data(str(args.cora), "Cora")
    compare("Cora", "accuracy", "NeighborLoader", partial(cora_accuracy, cora))
    edges = torch.from_numpy(np.loadtxt(args.edges, np.int64, delimiter=",", skiprows=1)).T
    edges = edges[:, torch.randperm(edges.shape[1], generator=torch.Generator().manual_seed(0))]
    train = partial(link_auc, edges, args.link_epochs)
    compare(args.edges.stem, "AUC", "LinkNeighborLoader", train)


if __name__ == "__main__":
    main()
