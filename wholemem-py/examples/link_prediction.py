"""Predicts which items a user rates. Items have features, and users have trainable embeddings.

Run it again, on any number of ranks, and it resumes.
"""

import argparse
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from graphs import generate_ratings
from starting import start
from torch_geometric.nn import SAGEConv
from tqdm import tqdm

import wholemem as wm

USERS = 4000
ITEMS = 2000
DIM = 32
HELD_OUT = 4000
RATES = ("user", "rates", "item")
RATED_BY = ("item", "rated_by", "user")

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--checkpoint", type=Path, default=Path("link-prediction.checkpoint"))
parser.add_argument("--device", help="cpu or cuda; by default, a GPU if there is one")
parser.add_argument("--epochs", type=int, default=5, help="in all, with those of earlier runs")
args = parser.parse_args()


class Model(torch.nn.Module):
    """A layer of GraphSAGE for each node type. A link's score is the product of its ends."""

    def __init__(self) -> None:
        super().__init__()
        self.users = SAGEConv((DIM, DIM), DIM)
        self.items = SAGEConv((DIM, DIM), DIM)

    def forward(self, batch: Any) -> torch.Tensor:
        users = self.users((batch["item"].x, batch["user"].x), batch[RATED_BY].edge_index)
        items = self.items((batch["user"].x, batch["item"].x), batch[RATES].edge_index)
        sources, targets = batch[RATES].edge_label_index
        scores: torch.Tensor = (users[sources] * items[targets]).mean(1)
        return scores


group = start(args.device)
data = generate_ratings(USERS, ITEMS, dim=DIM)
held_out = data[RATES].edge_index[:, :HELD_OUT]
known = data[RATES].edge_index[:, HELD_OUT:]

torch.manual_seed(0)
model = Model().to(group.device)
embedding = wm.torch.Embedding(USERS, DIM)
features = wm.pyg.FeatureStore()
features["user", "x", None] = embedding
features["item", "x", None] = data["item"].x
graph = wm.pyg.GraphStore()
graph.put_edge_index(known, RATES, "coo")
graph.put_edge_index(known.flip(0), RATED_BY, "coo")

train_loader = wm.pyg.LinkNeighborLoader(
    (features, graph),
    [10],
    (RATES, known),
    neg_sampling="binary",
    hide_supervised=True,
    reverse_edge_type=RATED_BY,
    batch_size=512,
    shuffle=True,
    split=True,
)
test_loader = wm.pyg.LinkNeighborLoader(
    (features, graph), [10], (RATES, held_out), neg_sampling="binary", batch_size=1000, seed=0
)

sparse = wm.torch.Adam(embedding, lr=0.01, average=True)
dense = torch.optim.Adam(model.parameters(), lr=0.01)
done = 0
if (args.checkpoint / "wholemem.json").exists():
    saved = sparse.load(args.checkpoint)
    done = saved["epochs"]
    train_loader.load_state_dict(saved["loader"])
    states = torch.load(args.checkpoint / f"dense-{done}.pt", map_location=group.device)
    model.load_state_dict(states["model"])
    dense.load_state_dict(states["optimizer"])
trained = torch.nn.parallel.DistributedDataParallel(model) if group.size > 1 else model


@torch.no_grad()
def test_auc() -> float:
    """The chance that a held-out rating outscores a random pair."""
    shares = []
    for batch in test_loader:
        scores = model(batch)
        is_true = batch[RATES].edge_label == 1
        shares.append((scores[is_true, None] > scores[~is_true]).float().mean())
    return float(torch.stack(shares).mean())


def save(epochs: int) -> None:
    """The dense file comes first, so that the checkpoint always names one that is whole."""
    if group.rank == 0:
        args.checkpoint.mkdir(parents=True, exist_ok=True)
        states = {"model": model.state_dict(), "optimizer": dense.state_dict()}
        torch.save(states, args.checkpoint / f"dense-{epochs}.pt")
    sparse.save(args.checkpoint, extra={"epochs": epochs, "loader": train_loader.state_dict()})
    if group.rank == 0:
        (args.checkpoint / f"dense-{epochs - 1}.pt").unlink(missing_ok=True)


for epoch in range(done, args.epochs):
    for batch in tqdm(train_loader, leave=False, disable=True if group.rank else None):
        dense.zero_grad()
        F.binary_cross_entropy_with_logits(trained(batch), batch[RATES].edge_label).backward()
        dense.step()
        sparse.step()
    save(epoch + 1)
    # The other ranks serve rank 0 while it evaluates.
    with group.join():
        if group.rank == 0:
            print(f"epoch {epoch}: AUC {test_auc():.4f} on held-out ratings")
if done >= args.epochs and group.rank == 0:
    print(f"{args.checkpoint} holds {done} epochs already")
if group.size > 1:
    torch.distributed.destroy_process_group()
