"""Lookups and steps that leave the host free: deferred errors, deadlines and CUDA graphs."""

import contextlib
import itertools
import os
import time

import numpy as np
import pytest
import torch
from ranks import Pool, on_ranks, only_gpu, placements, run

import wholemem as wm

SECOND = 2 * 10**9
ONE_SIDED = ("continuous", "chunked")


def rows_of(embedding):
    return embedding.table[torch.arange(embedding.num_embeddings)]


def keep_busy(seconds=0.3):
    """Queues that much work, and gives an event behind it."""
    torch.cuda._sleep(int(seconds * SECOND))
    event = torch.cuda.Event()
    event.record()
    return event


def in_one_island(group):
    """Distributed makes every rank an island."""
    everywhere = placements(group)
    return [each for each in everywhere if each["layout"] != "distributed" or group.size == 1]


def train_ahead(group):
    shapes = {"a": (9, 4), "b": (100, 4)}
    cached = {"location": "host", "cache": wm.Cache(0.2, write_back=True)}
    for settings in [*in_one_island(group), cached]:
        # Several ranks pool their unshared shards owner by owner, which waits.
        is_shared = settings.get("location") == "device" or settings.get("layout") in ONE_SIDED
        pools = group.size == 1 or is_shared
        model = torch.nn.ModuleList(
            [
                wm.torch.Embedding(100, 8, **settings),
                (wm.torch.EmbeddingBag if pools else wm.torch.Embedding)(100, 8, **settings),
                wm.torch.EmbeddingCollection(shapes, "sum" if pools else None, **settings),
            ]
        )
        optimizer = wm.torch.Adam(model)
        scaler = torch.amp.GradScaler()
        ids = torch.randint(9, (32, 2), device="cuda")
        for turn in range(4):
            group.barrier()
            busy = keep_busy(0.3 if turn == 3 else 0)
            parts = [model[0](ids), model[1](ids), *model[2]({"a": ids, "b": ids}).values()]
            scaler.scale(sum(part.sum() for part in parts)).backward()
            scaler.step(optimizer)
            scaler.update()
            model[0].table.scatter(ids, parts[0].detach(), check="deferred")
            model[0].table.gather(ids, check="deferred")
        assert not busy.query(), settings
        group.barrier()


@only_gpu
@pytest.mark.parametrize("nodes", ["0", "00"])
def test_a_step_returns_while_earlier_work_is_still_queued(device, nodes):
    run(device, nodes, train_ahead)


@on_ranks("0", "000")
def test_after_a_bad_id_no_rank_writes_and_all_raise_once(group, folder):
    for settings in in_one_island(group):
        embeddings = [wm.torch.Embedding(9, dim, **settings) for dim in (4, 2)]
        optimizer = wm.torch.SGD(embeddings, 1.0)
        table = embeddings[1].table
        before = list(map(rows_of, embeddings))
        good = torch.tensor([1, 8], device=group.device)
        ids = good + (group.rank == group.size - 1)
        for later in (table.synchronize, group.barrier):
            with pytest.raises(wm.OutOfRangeError, match="id 9 at position 1"):
                table.scatter(ids, torch.ones(2, 2, device=group.device), check="deferred")
                later()
            if group.device == "cpu":
                continue
            with pytest.raises(wm.OutOfRangeError, match="id 9 at position 1"):
                keep_busy(0.05)
                (embeddings[0](good).sum() + embeddings[1](ids).sum()).backward()
                optimizer.step()
                later()
            optimizer.zero_grad()
            group.barrier()
        torch.testing.assert_close(list(map(rows_of, embeddings)), before, rtol=0, atol=0)
        embeddings[1](good).sum().backward()
        optimizer.step()
        torch.testing.assert_close(rows_of(embeddings[1])[8], before[1][8] - group.size)


def skip_bad_steps(group):
    for settings in in_one_island(group):
        bag = wm.torch.EmbeddingBag(9, 4, "sum", **settings)
        optimizer = wm.torch.SGD(bag, 1.0)
        good = torch.tensor([[1, 8], [0, 1]], device="cuda")
        bad_batches = [[[1, -1], [0, 1]], [[1, 9], [0, 1]], [[1, 8], [0, 3]]]
        for bad, clips in itertools.product(bad_batches, (False, True)):
            batch = torch.tensor(bad, device="cuda") if group.rank == 0 else good
            before = rows_of(bag)
            with pytest.raises(wm.OutOfRangeError):
                keep_busy(0.02)
                bag(*batch).sum().backward()
                time.sleep(0.03 * clips)
                bag(*good).sum().backward()
                keep_busy(0.05)
                if clips:
                    optimizer.clip_grad_norm_(1.0)
                optimizer.step()
                time.sleep(0.04)  # The lookup has now run, and the step has not.
                group.barrier()
                group.barrier()
            optimizer.zero_grad()
            torch.cuda.synchronize()
            group.barrier()
            assert torch.equal(rows_of(bag), before), (settings, bad, clips)
            bag(*good).sum().backward()
            optimizer.step()
            torch.testing.assert_close(rows_of(bag)[8], before[8] - group.size)


@only_gpu
@pytest.mark.parametrize("nodes", ["0", "00"])
def test_a_bad_lookup_raises_once_and_skips_only_its_step(device, nodes):
    run(device, nodes, skip_bad_steps)


@on_ranks("00")
def test_a_call_that_is_not_deferred_raises_at_once(group, folder):
    table = wm.Table((4, 2), layout="hierarchy")
    ids = torch.tensor([4 * group.rank], device=group.device)
    for call in (table.gather, lambda ids: table.scatter(ids, 1.0)):
        with pytest.raises(wm.OutOfRangeError):
            call(ids)
    with pytest.raises(ValueError, match="`check` is None or"):
        table.gather(ids % 4, check="later" if group.rank else None)


def lose_a_peer(group, dies):
    embedding = wm.torch.Embedding(8, 4)
    optimizer = wm.torch.SGD(embedding, 1.0)
    ids = torch.arange(8, device="cuda")
    for stalls in (False, True):
        group.barrier()
        embedding(ids).sum().backward()
        if stalls and group.rank == 1:
            keep_busy(60 if dies else 8)
        optimizer.step()
    if group.rank == 1:
        return os._exit(0) if dies else None
    start = time.monotonic()
    torch.cuda.synchronize()
    with pytest.raises(wm.Error, match="rank 1 has died" if dies else "timed out"):
        optimizer.step()
    return time.monotonic() - start


@only_gpu
@pytest.mark.parametrize("dies", [False, True])
def test_a_gpus_wait_for_a_peer_has_a_deadline(device, dies):
    with Pool(device, "00", timeout=30 if dies else 4) as pool:
        assert pool.run(lose_a_peer, dies, absent=[1])[0] < 25


def step_and_leave(group):
    embedding = wm.torch.Embedding.from_table(wm.Table((2, 2)))
    optimizer = wm.torch.SGD(embedding, 1.0)
    for _ in range(2):
        embedding(torch.arange(2, device="cuda")).sum().backward()
        keep_busy(0.3 * group.rank)
        optimizer.step()
    if group.rank == 1:
        group.close()
        os._exit(0)
    return embedding.table[:].tolist()


@only_gpu
def test_a_rank_that_leaves_finishes_its_last_step(device):
    with Pool(device, "00") as pool:
        assert pool.run(step_and_leave, absent=[1]) == [[[-4, -4], [-4, -4]]]


@only_gpu
@pytest.mark.parametrize("layout", ["continuous", "hierarchy"])
def test_a_prefetch_of_host_ids_waits_only_for_writes(group, layout):
    table = wm.Table((100, 4), layout=layout)
    ids = torch.arange(10)
    reader = torch.cuda.Stream()
    for value in (1.0, 2.0, 3.0):
        keep_busy(0.02)
        table.scatter(ids.cuda(), torch.full((10, 4), value, device="cuda"), check="deferred")
        busy = keep_busy()
        pending = table.prefetch(ids)
        with torch.cuda.stream(reader):
            assert (pending.wait() == value).all()
        assert (table.prefetch(ids.numpy()).wait() == value).all()
    assert not busy.query()
    view = table.local()
    keep_busy(0.05)
    view.fill_(4)
    del view
    assert (table.prefetch(ids).wait() == 4).all()


@only_gpu
def test_a_large_batch_may_be_overwritten_before_its_step(group):
    embedding = wm.torch.Embedding.from_table(wm.Table((5000, 128)))
    optimizer = wm.torch.SGD(embedding, 1.0)
    expected = torch.zeros(5000, 128, device="cuda")
    gradients = torch.empty(50_000, 128, device="cuda")
    ids = torch.empty(50_000, dtype=torch.int64, device="cuda")
    for turn in range(20):
        keep_busy(0.01 * (turn % 3))
        embedding(ids.random_(5000)).backward(gradients.random_(4))
        expected.index_add_(0, ids, gradients, alpha=-1)
        ids.zero_()
        gradients.zero_()
        if turn % 5 == 0:
            embedding.table.scatter(ids[:1], embedding.table[ids[:1]], check="deferred")
        optimizer.step()
    assert torch.equal(rows_of(embedding), expected)

    ids[7] = 5000
    embedding(ids).backward(gradients + 1)
    with pytest.raises(wm.OutOfRangeError, match="id 5000"):
        optimizer.step()
        embedding.table.synchronize()
    assert torch.equal(rows_of(embedding), expected)


def make_job(settings, lr):
    torch.manual_seed(0)
    model = torch.nn.ModuleList(
        [
            wm.torch.Embedding(50, 8, dtype="bfloat16", **settings),
            wm.torch.Embedding(70, 8, dtype="bfloat16", padding_idx=3, **settings),
            wm.torch.EmbeddingCollection({"a": (50, 4), "b": (60, 4)}, "mean", **settings),
        ]
    )
    optimizer = wm.torch.Adam(model, lr)
    ids = torch.zeros(16, 2, dtype=torch.int64, device="cuda")

    def step():
        parts = [model[0](ids), model[1](ids), *model[2]({"a": ids, "b": ids[:, 0]}).values()]
        sum(part.float().sin().sum() for part in parts).backward()
        optimizer.clip_grad_norm_(1.0)
        optimizer.step()

    return model, optimizer, ids, step


@only_gpu
@pytest.mark.parametrize("rate_on_gpu", [False, True])
@pytest.mark.parametrize(
    "settings",
    [{}, {"layout": "hierarchy"}, {"location": "host", "cache": wm.Cache(0.3, write_back=True)}],
)
def test_replayed_steps_give_the_bits_of_eager_ones(group, settings, rate_on_gpu, tmp_path):
    results = []
    for replays in (False, True):
        lr = torch.tensor(0.01, device="cuda") if rate_on_gpu else 0.01
        model, optimizer, ids, step = make_job(settings, lr)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        graph = torch.cuda.CUDAGraph()
        step()
        if replays:
            with torch.cuda.graph(graph):
                step()
        torch.manual_seed(1)
        for turn in range(12):
            ids.random_(50)
            graph.replay() if replays and turn != 5 else step()
            scheduler.step()
            if turn == 3:
                optimizer.save(tmp_path)
            if turn == 7:
                optimizer.load(tmp_path)
        embeddings = [each for each in model.modules() if isinstance(each, wm.torch.Embedding)]
        results.append([each.table[:] for each in embeddings])
    np.testing.assert_equal(*results)

    ids[3, 0] = 50
    graph.replay()
    with pytest.raises(wm.OutOfRangeError, match="id 50"):
        model[0].table.synchronize()
    np.testing.assert_equal(model[1].table[:], results[1][1])


@only_gpu
def test_a_graph_that_would_lose_gradients_is_refused(group):
    embedding = wm.torch.Embedding(4, 2)
    optimizer = wm.torch.SGD(embedding)
    ids = torch.arange(4, device="cuda")
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        embedding(ids).sum().backward()
    with pytest.raises(wm.UnsupportedError, match="the same CUDA graph"):
        optimizer.step()
    embedding(ids).sum().backward()
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        ids.add_(0)
        with pytest.raises(wm.UnsupportedError, match="the same CUDA graph"):
            optimizer.step()


@only_gpu
@pytest.mark.filterwarnings("ignore:state_dict holds")
def test_replays_follow_a_learning_rate_that_is_replaced(group):
    def captured(lr):
        embedding = wm.torch.Embedding.from_table(wm.Table((1, 1)))
        optimizer = wm.torch.SGD(embedding, lr)
        ids = torch.arange(1, device="cuda")
        graph = torch.cuda.CUDAGraph()
        for context in (contextlib.nullcontext(), torch.cuda.graph(graph)):
            with context:
                embedding(ids).sum().backward()
                optimizer.step()
        return embedding, optimizer, graph, ids

    embedding, optimizer, graph, _ids = captured(torch.tensor(1.0, device="cuda"))
    optimizer.load_state_dict(optimizer.state_dict())
    optimizer.param_groups[0]["lr"].fill_(4.0)
    graph.replay()
    assert rows_of(embedding).item() == -5
    _, optimizer, graph, _ids = captured(1.0)
    with pytest.raises(wm.UnsupportedError, match="must stay one"):
        optimizer.param_groups[0]["lr"] = torch.tensor(1.0, device="cuda")
