"""Steps of many tables at once, the routes that they reuse, and caches that they write."""

import copy

import numpy as np
import pytest
import torch
from ranks import on_ranks, only_gpu, placements

import wholemem as wm
import wholemem.wholegraph as wgth


def rows_of(embedding):
    return embedding.table[torch.arange(embedding.num_embeddings)]


@pytest.mark.parametrize("dim", [3, 64, 260])
def test_rowwise_adagrad_follows_its_formula(group, dim):
    embedding = wm.torch.Embedding(5, dim)
    optimizer = wm.torch.RowwiseAdagrad(embedding, 0.1, weight_decay=0.2)
    weights = rows_of(embedding).double()
    sums = weights.new_zeros(5)
    for ids in torch.tensor([[0, 1, 1], [1, 3, 3], [0, 0, 0]], device=group.device):
        given = torch.randn(3, dim, device=group.device)
        embedding(ids).backward(given)
        optimizer.step()
        used = ids.unique()
        gradient = (0.2 * weights).index_add(0, ids, given.double())[used]
        sums[used] += gradient.square().mean(1)
        weights[used] -= 0.1 * gradient / (sums[used, None].sqrt() + 1e-8)
    torch.testing.assert_close(rows_of(embedding), weights.float())
    torch.testing.assert_close(
        optimizer.states(embedding)["state_sum"][torch.arange(5)], sums.float()
    )


@on_ranks("0", "000", "0011")
def test_tables_that_step_together_get_what_they_would_alone(group, folder):
    def make():
        embeddings = []
        for seed, settings in enumerate(placements(group) * 2):
            kind = wm.torch.EmbeddingBag if seed % 3 == 1 else wm.torch.Embedding
            dtype = torch.bfloat16 if seed == 2 else None
            size = (3 + 20 * seed, 2 if seed == 3 else 4)
            embeddings.append(kind(*size, seed=seed, output_dtype=dtype, **settings))
        return embeddings

    def groups(embeddings):
        return [{"params": each, "lr": 0.01 * each.num_embeddings} for each in embeddings]

    together = make()
    apart = make()
    optimizers = [wm.torch.Adam(groups(together))]
    optimizers += [wm.torch.Adam([each]) for each in groups(apart)]
    torch.manual_seed(group.rank)
    for turn in range(3):
        for index, pair in enumerate(zip(together, apart, strict=True)):
            ids = torch.randint(pair[0].num_embeddings, (7, 2), device=group.device)
            for embedding in pair:
                rows = embedding(ids)
                if (index + turn + group.rank) % 4:
                    rows.square().sum().backward()
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(list(map(rows_of, together)), list(map(rows_of, apart)))


@on_ranks("0011")
def test_many_tables_take_one_exchange(group, folder):
    embeddings = [wm.torch.Embedding(8, 4) for _ in range(5)]
    optimizer = wm.torch.SGD(embeddings)
    sum(embedding(torch.arange(8)).sum() for embedding in embeddings).backward()
    before = [embedding.table.stats()["rows_to_other_nodes"] for embedding in embeddings]
    optimizer.step()
    after = [embedding.table.stats()["rows_to_other_nodes"] for embedding in embeddings]
    assert np.subtract(after, before).tolist() == [5 * 2, 0, 0, 0, 0]


def test_one_table_in_two_embeddings_gets_both_gradients(group):
    table = wm.Table((2, 2))
    embeddings = [wm.torch.Embedding.from_table(table) for _ in range(2)]
    optimizer = wm.torch.SGD(embeddings, 1.0)
    sum(embedding([1]).sum() for embedding in embeddings).backward()
    optimizer.step()
    assert table[:].tolist() == [[0, 0], [-2, -2]]
    assert type(copy.copy(optimizer.param_groups[0])) is dict


@on_ranks("0011", "012", "01210")
def test_a_step_follows_its_lookups_route_and_gives_the_same_bits(group, folder):
    for settings in placements(group):
        pair = [wm.torch.Embedding(90, 4, seed=1, **settings) for _ in range(2)]
        optimizers = [wm.torch.Adam(embedding, 0.1) for embedding in pair]
        torch.manual_seed(group.rank)
        for turn in range(4):
            ids = torch.randint(90, (20 * (1 + group.rank),), device=group.device)
            sent = []
            for embedding, optimizer in zip(pair, optimizers, strict=True):
                embedding(ids).sin().sum().backward()
                # A second lookup on any rank makes all of them route the step anew.
                extra = embedding(ids[:0])
                if group.rank == 1 and (embedding is pair[1] or turn == 3):
                    extra.sum().backward()
                before = embedding.table.stats()["id_bytes_to_other_nodes"]
                optimizer.step()
                sent.append(embedding.table.stats()["id_bytes_to_other_nodes"] - before)
            assert sent[0] == (sent[1] if turn == 3 else 0)
            assert group._native.max("sent", sent[1]) > 0
        assert torch.equal(*map(rows_of, pair))


@on_ranks("00", "0011")
def test_a_finished_rank_serves_steps_and_norms_of_many_tables(group, folder):
    embeddings = [wm.torch.Embedding.from_table(wm.Table((4, 1))) for _ in range(12)]
    rates = range(1, 13)
    pairs = zip(embeddings, rates, strict=True)
    optimizer = wm.torch.SGD([{"params": each, "lr": lr} for each, lr in pairs])
    with group.join():
        for turn in range(3 if group.rank == 1 else 1):
            sum(embedding([3]).sum() for embedding in embeddings).backward()
            ranks = 1 if turn else group.size
            assert optimizer.clip_grad_norm_(99).item() == pytest.approx(ranks * 12**0.5)
            optimizer.step()
    found = [embedding.table[[3]].item() for embedding in embeddings]
    assert found == [-lr * (group.size + 2) for lr in rates]


@on_ranks("0", "00", "0011")
def test_a_write_back_cache_changes_no_bit(group, folder):
    def train(cache, name):
        settings = {"location": "host", "layout": "hierarchy", "cache": cache}
        embedding = wm.torch.EmbeddingBag(300, 8, seed=1, **settings)
        optimizer = wm.torch.Adam(embedding, 0.1)
        torch.manual_seed(group.rank)
        seen = []
        for turn in range(30):
            ids = (300 * torch.rand(20, 3) ** 4).long().to(group.device)
            seen.append(embedding.table[ids].cpu().numpy())
            pooled = embedding(ids)
            seen.append(pooled.detach().cpu().numpy())
            pooled.backward(torch.randn(20, 8).to(group.device))
            optimizer.step()
            if turn == 10:
                optimizer.save(folder / name)
            if turn == 20:
                optimizer.load(folder / name)
        with embedding.table.edit():
            seen.append(embedding.table.local().copy())
        embedding.table.export_npy(folder / f"{name}.npy")
        copied = wm.Table.from_table(optimizer.states(embedding)["v"])
        return [*seen, np.load(folder / f"{name}.npy"), copied[:]], embedding.table

    expected, _ = train(None, "plain")
    for hotness in (None, -np.arange(300)):
        found, table = train(wm.Cache(0.2, hotness, write_back=True), "cached")
        np.testing.assert_equal(found, expected)
        assert group._native.max("hits", table.stats()["cache_hits"]) > 0
        with pytest.raises(wm.UnsupportedError, match="only inside an edit"):
            table.local()


@only_gpu
def test_wholegraphs_read_write_policy_writes_back_and_keeps_its_views(group):
    comm = wgth.get_global_communicator()
    rows = []
    for access in ("readonly", "readwrite"):
        policy = wgth.create_builtin_cache_policy("all_devices", "distributed", "cpu", access, 0.5)
        embedding = wgth.create_embedding(
            comm, "distributed", "cpu", torch.float32, [64, 4], cache_policy=policy
        )
        optimizer = wgth.create_wholememory_optimizer(embedding, "adam", {})
        tensor = embedding.get_embedding_tensor()
        ids = torch.arange(8, device="cuda")
        for turn in range(4):
            embedding.add_gradients(ids, embedding.gather(ids) + 1)
            optimizer.step(0.1)
            if turn == 2:
                assert (tensor.table.stats()["cache_hits"] > 0) == (access == "readwrite")
                view, _ = tensor.get_local_tensor()
        rows.append(view.clone())
    assert torch.equal(*rows) and rows[0][0, 0] < -0.3


def test_hooks_see_each_step_once(group):
    class Counting(wm.torch.SGD):
        def step(self, closure=None):
            return super().step(closure)

    for kind in (wm.torch.SGD, Counting):
        optimizer = kind(wm.torch.Embedding(2, 2))
        seen = []
        optimizer.register_step_pre_hook(lambda *_, seen=seen: seen.append("before"))
        optimizer.register_step_post_hook(lambda *_, seen=seen: seen.append("after"))
        assert optimizer.step(lambda: 3) == 3 and seen == ["before", "after"]


@on_ranks("0", "01")
def test_parameter_groups_may_be_moved_and_removed(group, folder):
    embeddings = [wm.torch.Embedding.from_table(wm.Table((1, 1))) for _ in range(2)]
    groups = [{"params": [each], "lr": lr} for each, lr in zip(embeddings, (1, 8), strict=True)]
    optimizer = wm.torch.SGD(groups, average=True)
    for change in (optimizer.param_groups.reverse, optimizer.param_groups.pop):
        change()
        sum(each([0]).sum() for each in embeddings).backward()
        optimizer.step()
    assert [each.table[:].item() for each in embeddings] == [-1, -16]
    wm.torch.save(folder, sparse=optimizer)
    wm.torch.load(folder, sparse=optimizer)
    assert [each["lr"] for each in optimizer.param_groups] == [8]
