"""Link prediction with trainable node embeddings.

Run it again, on any number of ranks, and it resumes.
"""

import argparse
from pathlib import Path

import torch
from graphs import generate, start
from tqdm import tqdm

import wholemem as wm

NODES = 20_000
DIM = 32
BATCH = 4096

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--checkpoint", type=Path, default=Path("link-prediction.checkpoint"))
parser.add_argument("--device", help="cpu or cuda; by default, a GPU if there is one")
parser.add_argument("--epochs", type=int, default=5, help="in all, with those of earlier runs")
args = parser.parse_args()

group = start(args.device)
edges = generate(NODES).edges
edges = edges[:, : edges.shape[1] // 2].T
held_out = edges[:10_000]
known = edges[10_000:]

embedding = wm.torch.Embedding(NODES, DIM, layout="hierarchy", seed=0)
with embedding.table.edit() as table:
    table.local("torch").mul_(0.1)
optimizer = wm.torch.Adam(embedding, lr=0.05, average=True)
done = 0
if (args.checkpoint / "wholemem.json").exists():
    done = optimizer.load(args.checkpoint)["epochs"]


def margins(pairs: torch.Tensor) -> torch.Tensor:
    """By how much each true edge outscores one to a random node."""
    random_nodes = torch.randint(NODES, (len(pairs), 1))
    source, target, other = embedding(torch.cat([pairs, random_nodes], 1)).unbind(1)
    return (source * (target - other)).sum(1) / DIM**0.5


for epoch in range(done, args.epochs):
    torch.manual_seed(epoch * group.size + group.rank)
    mine = known[group.rank :: group.size]
    batches = mine[torch.randperm(len(mine))].split(BATCH)
    # Ranks may have different numbers of batches.
    with group.join():
        for pairs in tqdm(batches, leave=False, disable=True if group.rank else None):
            torch.nn.functional.softplus(-margins(pairs)).mean().backward()
            optimizer.step()
    optimizer.save(args.checkpoint, extra={"epochs": epoch + 1})
    with torch.no_grad():
        auc = (margins(held_out) > 0).float().mean()
    if group.rank == 0:
        print(f"epoch {epoch}: AUC {auc:.4f} on held-out edges")
if done >= args.epochs and group.rank == 0:
    print(f"{args.checkpoint} holds {done} epochs already")
if group.size > 1:
    torch.distributed.destroy_process_group()
