"""GraphSAGE's accuracy on Cora from plain and from encoded features. It needs PyG.

The features are projected to 128 dense columns, since Cora's own zeros and ones would encode
without error. The first layer's mean is a pool.
"""

import argparse
import statistics
from pathlib import Path

import torch
from measuring import report
from torch_geometric.data import Data
from torch_geometric.io import read_planetoid_data
from torch_geometric.nn import SAGEConv

import wholemem as wm

COLUMNS = 128
HIDDEN = 64
EPOCHS = 100
SEEDS = range(10)


def accuracy(data: Data, features: wm.Table, seed: int) -> float:
    source, target = data.edge_index
    degrees = torch.bincount(target, minlength=len(features))
    offsets = torch.cat([degrees.new_zeros(1), degrees.cumsum(0)])
    neighbours = features.pool(source[target.argsort(stable=True)], offsets, "mean")
    inputs = torch.cat([features[torch.arange(len(features))], neighbours], 1)

    torch.manual_seed(seed)
    first = torch.nn.Sequential(
        torch.nn.Dropout(0.5),
        torch.nn.Linear(2 * COLUMNS, HIDDEN),
        torch.nn.ReLU(),
        torch.nn.Dropout(0.5),
    )
    second = SAGEConv(HIDDEN, int(data.y.max()) + 1)
    optimizer = torch.optim.Adam(
        [*first.parameters(), *second.parameters()], 0.01, weight_decay=5e-4
    )
    for _ in range(EPOCHS):
        optimizer.zero_grad()
        scores = second(first(inputs), data.edge_index)[data.train_mask]
        torch.nn.functional.cross_entropy(scores, data.y[data.train_mask]).backward()
        optimizer.step()
    predicted = second(first.eval()(inputs), data.edge_index).argmax(1)
    return float((predicted == data.y)[data.test_mask].float().mean())


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path, help="a Planetoid folder that holds Cora/raw")
cora = read_planetoid_data(str(parser.parse_args().folder / "Cora" / "raw"), "Cora")
wm.init("cpu", progress=False)
projection = torch.randn(cora.num_features, COLUMNS, generator=torch.Generator().manual_seed(0))
dense = cora.x @ projection / COLUMNS**0.5
figures = {}
for encoding in ("plain", "fp8", "int8", "int4"):
    table = wm.Table.from_array(dense, encoding=encoding)
    figures[encoding] = statistics.mean(accuracy(cora, table, seed) for seed in SEEDS)
report("cora", {"seeds": len(SEEDS)}, "test accuracy", figures)
