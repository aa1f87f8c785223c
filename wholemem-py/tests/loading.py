"""The graphs and comparisons that the loaders' tests share."""

import pytest
import torch
import torch_geometric
from torch_geometric.data import Data, HeteroData

WRITES = ("author", "writes", "paper")
WRITTEN_BY = ("paper", "rev_writes", "author")
CITES = ("paper", "cites", "paper")
ABOUT = ("topic", "covers", "paper")

needs_pygs_sampler = pytest.mark.skipif(
    not (torch_geometric.typing.WITH_PYG_LIB or torch_geometric.typing.WITH_TORCH_SPARSE),
    reason="PyG's own loaders need pyg-lib or torch-sparse",
)


def random_edges(sources, targets, count, random):
    """Distinct edges in no order, whose sources are skewed."""
    skewed = (torch.rand(count, generator=random) ** 2 * sources).long()
    edges = torch.stack([skewed, torch.randint(targets, (count,), generator=random)]).unique(dim=1)
    return edges[:, torch.randperm(edges.shape[1], generator=random)]


def plain_data(nodes=300, edges=2400, dim=8):
    random = torch.Generator().manual_seed(1)
    edge_index = random_edges(nodes, nodes, edges, random)
    return Data(
        x=torch.randn(nodes, dim, generator=random),
        y=torch.randint(3, (nodes,), generator=random),
        train_mask=torch.arange(nodes) % 3 == 0,
        edge_index=edge_index,
        edge_attr=torch.randn(edge_index.shape[1], 2, generator=random),
    )


def typed_data():
    """Topics have no features."""
    random = torch.Generator().manual_seed(2)
    data = HeteroData()
    data["paper"].x = torch.randn(200, 8, generator=random)
    data["paper"].y = torch.randint(3, (200,), generator=random)
    data["author"].x = torch.randn(90, 4, generator=random)
    data["topic"].num_nodes = 12
    data[WRITES].edge_index = random_edges(90, 200, 600, random)
    data[WRITTEN_BY].edge_index = data[WRITES].edge_index.flip(0)
    data[CITES].edge_index = random_edges(200, 200, 800, random)
    data[CITES].edge_attr = torch.randn(data[CITES].num_edges, 3, generator=random)
    data[ABOUT].edge_index = random_edges(12, 200, 250, random)
    return data


def contents(batch):
    """A copy of all attributes, on the host."""
    found = {}
    for store in batch.stores:
        for name, value in store.items():
            if name == "layers":
                value = [(layer.edge_index.tolist(), layer.size) for layer in value]
            is_tensor = isinstance(value, torch.Tensor)
            found[store._key, name] = value.detach().to("cpu", copy=True) if is_tensor else value
    return found


def assert_same(ours, expected, ignored=()):
    ours, expected = (
        {key: value for key, value in each.items() if key[1] not in ignored}
        for each in (ours, expected)
    )
    assert ours.keys() == expected.keys()
    for key, value in expected.items():
        if isinstance(value, torch.Tensor):
            assert ours[key].dtype == value.dtype and torch.equal(ours[key], value), key
        else:
            assert ours[key] == value, key


def epoch(loader):
    return [contents(batch) for batch in loader]


def assert_same_epoch(ours, expected, ignored=()):
    assert len(ours) == len(expected) > 0
    for batch, other in zip(ours, expected, strict=True):
        assert_same(batch, other, ignored)
