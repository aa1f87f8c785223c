"""The feature store, under PyG's own loader."""

import pytest
import torch
import torch_geometric
from ranks import on_ranks, run
from torch_geometric.data import Data, HeteroData
from torch_geometric.loader import NeighborLoader

import wholemem as wm

X = torch.arange(48.0).reshape(8, 2, 3)


@on_ranks("00", "0011")
def test_puts_and_gets(group, folder):
    store = wm.pyg.FeatureStore(layout="hierarchy")
    assert isinstance(store, torch_geometric.data.FeatureStore)
    store["paper", "x", None] = X
    mine = torch.arange(8)[group.rank :: group.size]
    store["paper", "y", mine] = mine * 10
    store["author", "x", None] = wm.Table.from_array(X[:, 0])
    assert store.get_tensor_size("paper", "x") == (8, 2, 3) and len(store) == 3
    assert torch.equal(store["paper", "x", torch.tensor([7, 0])].cpu(), X[[7, 0]])
    # The ranks ask for different attributes.
    name, index, expected = [("paper", slice(2, 4), X[2:4]), ("author", 5, X[5, 0])][group.rank % 2]
    assert torch.equal(store.get_tensor(name, "x", index).cpu(), expected)
    assert store["paper", "y", None].tolist() == list(range(0, 80, 10))
    assert store.remove_tensor("paper", "y", None) and len(store.get_all_tensor_attrs()) == 2


def load_neighbours(group):
    ring = torch.stack([torch.arange(8), (torch.arange(8) + 1) % 8])
    store = wm.pyg.FeatureStore(layout="hierarchy")
    store[None, "x", None] = X
    graph = Data()
    graph.put_edge_index(ring, layout="coo", size=(8, 8))
    batches = list(
        NeighborLoader((store, graph), [2], torch.arange(8).roll(group.rank), batch_size=3)
    )
    assert len(batches) == 3 and all(torch.equal(batch.x.cpu(), X[batch.n_id]) for batch in batches)

    store = wm.pyg.FeatureStore(layout="hierarchy")
    graph = HeteroData()
    for kind, factor in (("paper", 1), ("author", -1)):
        store[kind, "x", None] = X * factor
    # Only the first two papers have an author, and only rank 0 has those.
    graph.put_edge_index(
        ring[:, [7, 0]], edge_type=("author", "writes", "paper"), layout="coo", size=(8, 8)
    )
    (batch,) = NeighborLoader(
        (store, graph), [2], ("paper", torch.arange(2) + 2 * group.rank), batch_size=2
    )
    assert len(batch["author"].x) == (2 if group.rank == 0 else 0)
    assert torch.equal(batch["paper"].x.cpu(), X[batch["paper"].n_id])
    assert torch.equal(batch["author"].x.cpu(), -X[batch["author"].n_id])


@pytest.mark.skipif(
    not (torch_geometric.typing.WITH_PYG_LIB or torch_geometric.typing.WITH_TORCH_SPARSE),
    reason="NeighborLoader needs pyg-lib or torch-sparse",
)
def test_neighbor_loader_keeps_ranks_in_step(device):
    run(device, "0011", load_neighbours)


@on_ranks("0011")
def test_each_setting_applies_to_the_attributes_that_it_fits(group, folder):
    labels = torch.tensor([2049, 2051, 0])
    times = torch.tensor([1e6, 0.5])
    cache = wm.Cache(0.5, hotness=torch.arange(8))
    for dtype in ("float16", None):
        store = wm.pyg.FeatureStore(
            dtype=dtype, wire="bfloat16", cache=cache, partition=[1, 2, 2, 3]
        )
        store["paper", "x", None] = X
        store["author", "y", None] = labels
        store["author", "z", slice(None)] = labels.numpy()[::-1]
        store["author", "t", None] = times.double()
        assert store["paper", "x", None].dtype == getattr(torch, dtype or "float32")
        assert (
            store["author", "y", None].tolist()
            == store["author", "z", None].tolist()[::-1]
            == [2049, 2051, 0]
        )
        assert store["author", "t", None].tolist() == [1e6, 0.5]


def test_an_update_keeps_the_other_rows(group):
    store = wm.pyg.FeatureStore()
    store["paper", "x", None] = torch.arange(1, 7)
    assert store.update_tensor([20, 40], "paper", "x", index=[1, 3])
    for values, index in (([0.5], [0]), ([1], [6]), ("text", None)):
        with pytest.raises(wm.Error):
            store.update_tensor(values, "paper", "x", index=index)
    assert store["paper", "x", None].tolist() == [1, 20, 3, 40, 5, 6]
