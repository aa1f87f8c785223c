"""The examples' graphs."""

from pathlib import Path

import torch
from torch_geometric.data import Data, HeteroData
from torch_geometric.io import read_planetoid_data


def generate(nodes: int, classes: int = 8, dim: int = 64) -> Data:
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
    return Data(
        x=features,
        y=labels,
        edge_index=torch.cat([edges, edges.flip(0)], 1),
        train_mask=order < nodes // 10,
        test_mask=order >= nodes - nodes // 10,
    )


def generate_ratings(users: int, items: int, tastes: int = 8, dim: int = 32) -> HeteroData:
    """Users who mostly rate the items of their own taste. Only the items have features."""
    random = torch.Generator().manual_seed(0)
    user = torch.randint(users, (10 * users,), generator=random)
    any_item = torch.randint(items // tastes * tastes, user.shape, generator=random)
    own_item = any_item // tastes * tastes + user % tastes
    item = torch.where(torch.rand(user.shape, generator=random) < 0.9, own_item, any_item)
    ratings = torch.stack([user, item]).unique(dim=1)

    centres = torch.randn(tastes, dim, generator=random)
    data = HeteroData()
    data["user"].num_nodes = users
    data["item"].x = centres[torch.arange(items) % tastes] + torch.randn(
        items, dim, generator=random
    )
    data["user", "rates", "item"].edge_index = ratings[
        :, torch.randperm(ratings.shape[1], generator=random)
    ]
    return data


def read_planetoid(folder: Path, name: str) -> Data:
    """Reads `folder/name/raw`, as PyG lays it out."""
    raw = folder / name / "raw"
    if not raw.is_dir():
        raise SystemExit(f"{raw} is no folder")
    return read_planetoid_data(str(raw), name)
