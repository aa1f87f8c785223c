"""A small DLRM, which predicts clicks from 13 numbers and 26 multi-hot features.

The clicks are generated. Run it again, on any number of ranks, and it resumes.
"""

import argparse
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from starting import start

import wholemem as wm

NUMBERS = 13
DIM = 16
BATCH = 256
MOST_IN_A_BAG = 4
# From 3 rows to 200,000, as uneven as real features are.
ROWS = {f"c{index}": int(3 * 1.56**index) for index in range(26)}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--checkpoint", type=Path, default=Path("dlrm.checkpoint"))
parser.add_argument("--device", help="cpu or cuda; by default, a GPU if there is one")
parser.add_argument("--epochs", type=int, default=3, help="in all, with those of earlier runs")
parser.add_argument("--batches", type=int, default=100, help="of each rank, in an epoch")
args = parser.parse_args()

Bags = tuple[torch.Tensor, torch.Tensor]
"""The ids of all bags, and where each bag begins, with the end of the last."""


class Batch(NamedTuple):
    numbers: torch.Tensor
    features: dict[str, Bags]
    clicks: torch.Tensor


def generate(batches: int, device: str) -> Iterator[Batch]:
    """Ids follow a power law. Each has a hidden effect on the chance of a click."""
    for _ in range(batches):
        numbers = torch.randn(BATCH, NUMBERS)
        logits = numbers[:, 0].clone()
        features = {}
        for index, (name, rows) in enumerate(ROWS.items()):
            lengths = torch.randint(MOST_IN_A_BAG + 1, (BATCH,))
            offsets = F.pad(lengths.cumsum(0), (1, 0))
            ids = (rows ** torch.rand(int(offsets[-1]))).long() - 1
            effects = 0.5 * torch.sin(12.9 * ids + index)
            logits.index_add_(0, torch.repeat_interleave(lengths), effects)
            features[name] = ids.to(device), offsets.to(device)
        yield Batch(numbers.to(device), features, torch.bernoulli(logits.sigmoid()).to(device))


class DLRM(torch.nn.Module):
    """It scores a sample's vectors, and the dot product of each pair of them."""

    def __init__(self) -> None:
        super().__init__()
        self.tables = wm.torch.EmbeddingCollection(
            {name: (rows, DIM) for name, rows in ROWS.items()},
            mode="sum",
            init=partial(torch.nn.init.normal_, std=0.01),
            layout="hierarchy",
        )
        self.bottom = torch.nn.Sequential(
            torch.nn.Linear(NUMBERS, 64), torch.nn.ReLU(), torch.nn.Linear(64, DIM)
        )
        vectors = 1 + len(ROWS)
        pairs = vectors * (vectors - 1) // 2
        self.top = torch.nn.Sequential(
            torch.nn.Linear(DIM + pairs, 64), torch.nn.ReLU(), torch.nn.Linear(64, 1)
        )

    def forward(self, numbers: torch.Tensor, features: dict[str, Bags]) -> torch.Tensor:
        vectors = torch.stack([self.bottom(numbers), *self.tables(features).values()], 1)
        count = vectors.shape[1]
        first, second = torch.triu_indices(count, count, 1, device=vectors.device)
        products = (vectors @ vectors.mT)[:, first, second]
        logits: torch.Tensor = self.top(torch.cat([vectors[:, 0], products], 1))
        return logits[:, 0]


group = start(args.device)
torch.manual_seed(0)
held_out = list(generate(8, group.device))
model = DLRM().to(group.device)

sparse = wm.torch.RowwiseAdagrad(model, lr=0.05, average=True)
dense = torch.optim.Adam(model.parameters(), lr=0.003)
job = {"model": model, "sparse": sparse, "dense": dense}
done = 0
if (args.checkpoint / "wholemem.json").exists():
    done = wm.torch.load(args.checkpoint, **job)["epochs"]
trained = torch.nn.parallel.DistributedDataParallel(model) if group.size > 1 else model


@torch.no_grad()
def test_auc() -> float:
    """The chance that a click outscores a sample without one."""
    scores = torch.cat([model(batch.numbers, batch.features) for batch in held_out])
    clicked = torch.cat([batch.clicks for batch in held_out]) == 1
    return float((scores[clicked, None] > scores[~clicked]).float().mean())


for epoch in range(done, args.epochs):
    # No rank sees a batch twice, however many there were before a resume.
    torch.manual_seed(1 + epoch * 10_000 + group.rank)
    for batch in generate(args.batches, group.device):
        dense.zero_grad()
        logits = trained(batch.numbers, batch.features)
        F.binary_cross_entropy_with_logits(logits, batch.clicks).backward()
        sparse.step()
        dense.step()
    wm.torch.save(args.checkpoint, **job, epochs=epoch + 1)
    auc = test_auc()
    if group.rank == 0:
        print(f"epoch {epoch}: AUC {auc:.4f} on held-out samples")
if done >= args.epochs and group.rank == 0:
    print(f"{args.checkpoint} holds {done} epochs already")
if group.size > 1:
    torch.distributed.destroy_process_group()
