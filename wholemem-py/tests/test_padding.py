"""Padded batches, pooled last hops, and what the loader does on a GPU's streams."""

import time

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torch_geometric.nn
import torch_geometric.transforms
from loading import WRITES, assert_same_epoch, contents, epoch, plain_data, typed_data
from ranks import only_gpu
from torch_geometric.data import Data

import wholemem as wm
from wholemem.pyg import GraphSAGE, LinkNeighborLoader, NeighborLoader


def loss_and_gradient(model, scores, batch):
    count = batch.batch_size
    loss = F.cross_entropy(scores[:count], batch.y[:count])
    gradients = torch.autograd.grad(loss, list(model.parameters()))
    return torch.cat([loss[None], *(each.flatten() for each in gradients)])


def addresses(batch):
    return {
        (store._key, name): (value.data_ptr(), value.shape)
        for store in batch.stores
        for name, value in store.items()
        if isinstance(value, torch.Tensor) and name != "input_id"
    }


def test_padding_changes_no_loss_and_keeps_every_address(group):
    data = plain_data(nodes=1010, edges=9000)
    arguments = {"batch_size": 50, "shuffle": True, "seed": 0}
    gcn = torch_geometric.nn.GCN(8, 16, 2, 3).to(group.device)
    gat = torch_geometric.nn.GAT(8, 16, 2, 3, edge_dim=2).to(group.device)
    sage = torch_geometric.nn.GraphSAGE(8, 16, 2, 3).to(group.device)

    def by_layers(batch):
        x = batch.x
        for index, (edge_index, size) in enumerate(batch.layers):
            x = sage.convs[index]((x, x[: size[1]]), edge_index, size)
            x = x.relu() if index == 0 else x
        return x

    def trimmed(batch):
        counts = (batch.num_sampled_nodes, batch.num_sampled_edges)
        return sage(batch.x, batch.edge_index, None, None, None, None, *counts)

    runs = [
        (gcn, lambda batch: gcn(batch.x, batch.edge_index)),
        (gat, lambda batch: gat(batch.x, batch.edge_index, edge_attr=batch.edge_attr)),
        (sage, trimmed),
    ]
    seen = []
    padded = NeighborLoader(data, [4, 3], pad=True, **arguments)
    for batch, whole in zip(padded, NeighborLoader(data, [4, 3], **arguments), strict=True):
        for model, run in runs:
            expected = loss_and_gradient(model, run(whole), whole)
            assert torch.allclose(loss_and_gradient(model, run(batch), batch), expected, atol=1e-5)
        assert torch.allclose(loss_and_gradient(sage, by_layers(batch), batch), expected, atol=1e-5)
        assert torch.equal(batch.n_id[batch.node_mask], whole.n_id)
        assert torch.equal(batch.e_id[batch.edge_mask], whole.e_id)
        assert not batch.x[~batch.node_mask].any() and (batch.edge_index[1].diff() >= 0).all()
        seen.append(addresses(batch) if batch.padded else None)
    # The last batch is short.
    assert seen[-1] is None and seen.count(seen[0]) == 20


def test_a_batch_that_exceeds_its_sizes_comes_whole(group):
    ring = torch.stack([torch.arange(400).roll(1), torch.arange(400)])
    hub = torch.stack([torch.arange(100, 300), torch.full((200,), 33)])
    data = Data(x=torch.randn(400, 3), edge_index=torch.cat([ring, hub], 1))
    batches = epoch(NeighborLoader(data, [-1], batch_size=2, pad=True))
    assert [index for index, each in enumerate(batches) if not each[None, "padded"]] == [16]
    assert batches[16][None, "node_mask"].all() and len(batches[16][None, "x"]) == 203


def test_typed_links_are_padded_and_pooled(group):
    data = typed_data()
    embedding = wm.torch.Embedding(12, 5)
    optimizer = wm.torch.SGD(embedding, lr=1.0)
    data["topic"].x = embedding
    arguments = {"batch_size": 40, "neg_sampling": "binary", "seed": 1, "drop_last": True}
    loaders = [
        LinkNeighborLoader(data, [3, 3], WRITES, **arguments, **more)
        for more in ({}, {"pad": True}, {"pad": True, "pool_last_hop": "sum"})
    ]
    seen = []
    for whole, padded, pooled in zip(*loaders, strict=True):
        for name in data.edge_types:
            sources, targets = whole[name].edge_index
            rows = whole[name[0]].x[sources].detach()
            sums = rows.new_zeros(whole[name[2]].num_nodes, rows.shape[1]).index_add(
                0, targets, rows
            )
            sources, targets = padded[name].edge_index
            rows = padded[name[0]].x[sources].detach() + 1000 * ~padded[name].edge_mask[:, None]
            found = rows.new_zeros(padded[name[2]].num_nodes, rows.shape[1]).index_add(
                0, targets, rows
            )
            assert torch.allclose(found[padded[name[2]].node_mask], sums, atol=1e-5)
            found = pooled[name].x_pooled[pooled[name[2]].node_mask]
            assert torch.allclose(found, sums[: len(found)], atol=1e-5)
        assert torch.equal(padded[WRITES].edge_label_index, whole[WRITES].edge_label_index)
        seen += [addresses(padded)] if padded.padded else []
    assert len(seen) > 10 and seen.count(seen[0]) == len(seen)

    before = embedding.table[torch.arange(12)]
    padded["topic"].x.sum().backward()
    optimizer.step()
    changed = (before - embedding.table[torch.arange(12)]).round()
    assert torch.equal(changed[:, 0], whole["topic"].n_id.bincount(minlength=12).float())


def test_autograd_refuses_a_padded_batch_that_was_overwritten(group):
    weight = torch.ones(8, device=group.device, requires_grad=True)
    batches = iter(NeighborLoader(plain_data(), [2], batch_size=10, pad=True))
    losses = [(next(batches).x * weight).sum() for _ in range(2)]
    with pytest.raises(RuntimeError, match="inplace"):
        sum(losses).backward()


def test_a_transforms_tensors_get_fixed_addresses_or_an_error(group):
    def doubled(batch):
        batch.x = batch.x * 2
        return batch

    data = plain_data()
    seen = set()
    for batch in NeighborLoader(data, [2], batch_size=10, pad=True, transform=doubled):
        assert torch.equal(batch.x[:10].cpu(), 2 * data.x[batch.input_id])
        seen.add(batch.x.data_ptr())
    assert len(seen) == 1

    def real_only(batch):
        batch.x = batch.x[batch.node_mask]
        return batch

    with pytest.raises(wm.InvalidInputError, match="fixed shapes"):
        list(NeighborLoader(data, [2], batch_size=10, pad=True, transform=real_only))


def test_a_transform_of_x_must_change_its_pools_too(group):
    def doubled(batch):
        batch.x *= 2
        batch.x_pooled = batch.x_pooled * 2
        return batch

    def first_batch(transform):
        arguments = {"pool_last_hop": "sum", "transform": transform, "seed": 0}
        return next(iter(NeighborLoader(plain_data(), [2], batch_size=10, **arguments)))

    assert torch.equal(first_batch(doubled).x_pooled, 2 * first_batch(None).x_pooled)
    with pytest.raises(wm.InvalidInputError, match="but not `x_pooled`"):
        first_batch(torch_geometric.transforms.NormalizeFeatures())


def test_a_transform_of_the_edges_leaves_no_stale_layers(group):
    transform = torch_geometric.transforms.AddSelfLoops()
    batch = next(iter(NeighborLoader(plain_data(), [2], None, 10, pad=True, transform=transform)))
    assert "layers" not in batch
    with pytest.raises(wm.InvalidInputError, match="does not count the batch's edges"):
        GraphSAGE(8, 16, 1).to(group.device)(batch)


def test_the_graphs_own_tensors_keep_their_address_between_epochs(group):
    data = plain_data()
    data.class_weight = torch.rand(3)
    loader = NeighborLoader(data, [2], batch_size=100, pad=True)
    first, second = (next(iter(loader)) for _ in range(2))
    assert addresses(first) == addresses(second)
    assert torch.equal(second.class_weight.cpu(), data.class_weight)


@pytest.mark.parametrize("aggr", ["mean", "sum"])
@pytest.mark.parametrize("hops", [1, 3])
def test_our_graphsage_equals_pygs_on_the_same_samples(group, aggr, hops):
    data = plain_data(nodes=1010, edges=5000)
    pygs = torch_geometric.nn.GraphSAGE(8, 16, hops, 3, aggr=aggr).to(group.device)
    ours = GraphSAGE(8, 16, hops, 3, aggr=aggr).to(group.device)
    ours.load_state_dict(pygs.state_dict())
    variants = [{}, {"pad": True}, {"pool_last_hop": aggr}, {"pool_last_hop": aggr, "pad": True}]
    loaders = [NeighborLoader(data, [3] * hops, None, 200, seed=0, **each) for each in variants]
    for batches in zip(*loaders, strict=True):
        whole = batches[0]
        expected = loss_and_gradient(pygs, pygs(whole.x, whole.edge_index), whole)
        for batch in batches:
            assert torch.allclose(loss_and_gradient(ours, ours(batch), batch), expected, atol=1e-4)
        assert batches[2].num_nodes == sum(whole.num_sampled_nodes[:-1])
    with pytest.raises(wm.InvalidInputError, match="hops"):
        GraphSAGE(8, 16, 2)(batches[2])


@only_gpu
@pytest.mark.parametrize("location", ["device", "host", "file"])
@pytest.mark.parametrize("pooling", [None, "mean"])
def test_a_replayed_step_trains_as_an_eager_one(group, location, pooling, tmp_path):
    data = plain_data(nodes=2000, edges=20_000)
    placement = {"cache": wm.Cache(0.1)} if location == "host" else {}
    if location == "file":
        np.save(tmp_path / "x.npy", data.x.numpy())
        data.x = wm.Table.open(tmp_path / "x.npy")

    def train(replays):
        torch.manual_seed(0)
        model = GraphSAGE(8, 16, 2, 3).to(group.device)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

        def step(batch):
            optimizer.zero_grad()
            F.cross_entropy(model(batch)[:50], batch.y[:50]).backward()
            optimizer.step()

        arguments = {"pad": replays, "pool_last_hop": pooling, "seed": 0, **placement}
        graph = None
        for index, batch in enumerate(NeighborLoader(data, [5, 5], None, 50, True, **arguments)):
            if not replays or not batch.padded or index < 3:
                step(batch)
                continue
            if graph is None:
                graph = torch.cuda.CUDAGraph()
                with torch.cuda.graph(graph):
                    step(batch)
            graph.replay()
        assert (graph is not None) == replays
        return torch.cat([each.detach().flatten() for each in model.parameters()])

    assert torch.allclose(train(replays=True), train(replays=False), atol=1e-4)


@only_gpu
def test_the_backward_pass_of_a_trainable_attribute_refuses_a_capture(group):
    data = plain_data()
    data.x = torch.nn.Parameter(data.x.to(group.device))
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        batches = iter(NeighborLoader(data, [2], batch_size=10, pad=True))
        next(batches).x.sum().backward()
        batch = next(batches)
        capture = torch.cuda.graph(torch.cuda.CUDAGraph(), stream=stream)
        with pytest.raises(wm.UnsupportedError, match="`x` is trainable"), capture:
            batch.x.sum().backward()
    torch.cuda.synchronize()


@only_gpu
@pytest.mark.parametrize("placement", [{}, {"cache": wm.Cache(0.1)}], ids=["device", "host"])
@pytest.mark.parametrize("pad", [False, True])
def test_taking_a_batch_never_waits_for_the_callers_work(group, placement, pad):
    data = plain_data(nodes=20_000, edges=200_000, dim=64)
    arguments = {"batch_size": 100, "seed": 0, "pad": pad, "window": 4}
    inputs = torch.arange(2000)
    expected = epoch(NeighborLoader(plain_data(20_000, 200_000, 64), [5, 5], inputs, **arguments))
    loader = NeighborLoader(data, [5, 5], inputs, **arguments, **placement)
    for _ in range(2):
        # The first pass loads every kernel, and the second finds all its memory.
        loader.load_state_dict({**loader.state_dict(), "epoch": 0})
        torch.cuda._sleep(3_000_000_000)
        slept = torch.cuda.current_stream().record_event()
        began = time.perf_counter()
        copies = [batch.clone() for batch in loader]
        was_running = not slept.query()
        assert_same_epoch(list(map(contents, copies)), expected, ignored=["layers"])
    assert was_running, f"the epoch took {time.perf_counter() - began:.2f} s"
