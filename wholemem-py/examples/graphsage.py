"""GraphSAGE with DDP and a Hierarchy feature table, on CPUs or GPUs, alone or under torchrun."""

import argparse
import math
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist
from graphs import Sage, Sampler, generate, read_planetoid, start
from tqdm import tqdm

import wholemem as wm

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument(
    "folder", nargs="?", type=Path, help="a Planetoid folder; by default, a generated graph"
)
parser.add_argument("--name", default="Cora", help="the data set in that folder")
parser.add_argument("--device", help="cpu or cuda; by default, a GPU if there is one")
parser.add_argument("--epochs", type=int, default=20)
parser.add_argument("--batch", type=int, default=128, help="seeds on each rank")
parser.add_argument(
    "--plain", action="store_true", help="keep the features in a plain tensor, to compare"
)
args = parser.parse_args()

group = start(args.device)
graph = read_planetoid(args.folder, args.name) if args.folder else generate(20_000)
sampler = Sampler(graph.edges, len(graph.labels))
features = (
    graph.features.to(group.device)
    if args.plain
    else wm.Table.from_array(
        graph.features, layout="hierarchy", cache=wm.Cache(0.1, hotness=sampler.degrees)
    )
)


def batches(nodes: torch.Tensor) -> Iterator[tuple[torch.Tensor, torch.Tensor, torch.Tensor]]:
    """This rank's share, in as many batches as every other's. The next batch travels while one is used."""
    mine = nodes[group.rank :: group.size]
    ahead = []
    for seeds in [
        *mine[torch.randperm(len(mine))].tensor_split(
            math.ceil(len(nodes) / group.size / args.batch)
        ),
        None,
    ]:
        if seeds is not None:
            ids, tree = sampler.two_hops(seeds, 10, 10)
            rows = features.prefetch(ids) if isinstance(features, wm.Table) else features[ids]
            ahead.append((rows, tree.to(group.device), graph.labels[seeds].to(group.device)))
        if len(ahead) > 1 or seeds is None:
            rows, tree, labels = ahead.pop(0)
            yield rows.wait() if isinstance(rows, wm.Prefetch) else rows, tree, labels


torch.manual_seed(group.rank)
model = Sage(graph.features.shape[1], 64, int(graph.labels.max()) + 1).to(group.device)
trained = torch.nn.parallel.DistributedDataParallel(model) if group.size > 1 else model
optimizer = torch.optim.Adam(model.parameters(), lr=0.01, weight_decay=5e-4)
for epoch in tqdm(range(args.epochs), unit="epoch", disable=True if group.rank else None):
    for rows, tree, labels in batches(graph.train):
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(trained(rows, tree), labels)
        loss.backward()
        optimizer.step()
    if group.rank == 0:
        tqdm.write(f"epoch {epoch}: loss {loss.item():.6f}")

model.eval()
right = torch.zeros((), device=group.device)
with torch.no_grad():
    for rows, tree, labels in batches(graph.test):
        right += (model(rows, tree).argmax(1) == labels).sum()
if group.size > 1:
    dist.all_reduce(right)
    dist.destroy_process_group()
if group.rank == 0:
    print(f"test accuracy {right / len(graph.test):.3f}")
