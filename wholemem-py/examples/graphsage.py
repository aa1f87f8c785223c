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
features: torch.Tensor | wm.Table
if args.plain:
    features = graph.features.to(group.device)
else:
    cache = wm.Cache(0.1, hotness=sampler.degrees)
    features = wm.Table.from_array(graph.features, layout="hierarchy", cache=cache)


class Batch:
    """The neighbourhood of some seeds, whose features start to travel at once."""

    def __init__(self, seeds: torch.Tensor) -> None:
        ids, tree = sampler.two_hops(seeds, 10, 10)
        self._rows = features.prefetch(ids) if isinstance(features, wm.Table) else features[ids]
        self.tree = tree.to(group.device)
        self.labels = graph.labels[seeds].to(group.device)

    def rows(self) -> torch.Tensor:
        return self._rows.wait() if isinstance(self._rows, wm.Prefetch) else self._rows


def batches(nodes: torch.Tensor) -> Iterator[Batch]:
    """This rank's share of `nodes`, in as many batches as every other rank has."""
    mine = nodes[group.rank :: group.size]
    count = math.ceil(len(nodes) / group.size / args.batch)
    first_seeds, *later_seeds = mine[torch.randperm(len(mine))].tensor_split(count)
    batch = Batch(first_seeds)
    for seeds in later_seeds:
        # The next batch travels while this one is used.
        next_batch = Batch(seeds)
        yield batch
        batch = next_batch
    yield batch


torch.manual_seed(group.rank)
model = Sage(graph.features.shape[1], 64, int(graph.labels.max()) + 1).to(group.device)
trained = torch.nn.parallel.DistributedDataParallel(model) if group.size > 1 else model
optimizer = torch.optim.Adam(model.parameters(), lr=0.01, weight_decay=5e-4)
for epoch in tqdm(range(args.epochs), unit="epoch", disable=True if group.rank else None):
    for batch in batches(graph.train):
        optimizer.zero_grad()
        scores = trained(batch.rows(), batch.tree)
        loss = torch.nn.functional.cross_entropy(scores, batch.labels)
        loss.backward()
        optimizer.step()
    if group.rank == 0:
        tqdm.write(f"epoch {epoch}: loss {loss.item():.6f}")

model.eval()
correct = torch.zeros((), device=group.device)
with torch.no_grad():
    for batch in batches(graph.test):
        scores = model(batch.rows(), batch.tree)
        correct += (scores.argmax(1) == batch.labels).sum()
if group.size > 1:
    dist.all_reduce(correct)
    dist.destroy_process_group()
if group.rank == 0:
    print(f"test accuracy {correct / len(graph.test):.3f}")
