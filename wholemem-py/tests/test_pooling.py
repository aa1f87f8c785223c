"""`Table.pool` and `EmbeddingBag`. The Rust tests check the bits of every way to pool."""

import gc
import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from ranks import on_ranks, only_gpu, placements

import wholemem as wm

X = torch.randn(50, 6, generator=torch.Generator().manual_seed(0))
IDS = torch.tensor([3, 49, 3, 0, 17, 25, 26, 1, 40])
OFFSETS = torch.tensor([0, 2, 2, 7, 9])
MODES = ("sum", "mean", "max")
ONE_FIVE_NINE = torch.tensor([[1.0], [5.0], [9.0]])


def expected(mode, weights=None):
    return F.embedding_bag(IDS, X, OFFSETS[:-1], mode=mode, per_sample_weights=weights)


def assert_close(actual, wanted):
    torch.testing.assert_close(torch.as_tensor(actual).cpu(), wanted.cpu())


@on_ranks("0", "0011")
def test_pools_as_torch_does(group, folder):
    weights = torch.linspace(-1, 2, len(IDS))
    for settings in placements(group):
        table = wm.Table.from_array(X, **settings)
        ids, offsets = IDS.to(group.device), OFFSETS.to(group.device)
        for mode in MODES:
            assert_close(table.pool(ids, offsets, mode), expected(mode))
            assert_close(table.pool(IDS.numpy(), OFFSETS.tolist(), mode), expected(mode))
            assert_close(table.prefetch_pool(ids, offsets.int(), mode).wait(), expected(mode))
        assert_close(table.pool(ids, offsets, weights=weights.double()), expected("sum", weights))

        padded = torch.tensor([[[3, -1, 49], [-1, -1, -1]]], device=group.device)
        means = torch.stack([(X[3] + X[49]) / 2, torch.zeros(6)])[None]
        assert_close(table.pool(padded, mode="mean", padding=True), means)
        assert_close(table.pool(np.empty((4, 0), np.int64), mode="max"), torch.zeros(4, 6))


def test_the_result_has_the_type_and_place_that_is_asked_for(group):
    table = wm.Table.from_array(X)
    for out in (np.empty((4, 6)), torch.empty(6, 4, dtype=torch.float64, device=group.device).T):
        assert table.pool(IDS, OFFSETS, out=out) is out
        assert_close(out, expected("sum").double())
    assert table.pool(IDS, OFFSETS, dtype="bfloat16").dtype == torch.bfloat16
    assert isinstance(table.pool(IDS.numpy(), OFFSETS), np.ndarray)

    # 2,049 ones are no sum of float16, and 300 none of uint8.
    ones = torch.zeros((1, 2050), dtype=torch.int64)
    assert wm.Table.from_array(torch.ones(1).half()).pool(ones).tolist() == [2050]
    assert wm.Table.from_array(np.ones(1, np.uint8)).pool(ones[:, :300]).tolist() == [300]

    weights = torch.ones(4, 1, device=group.device)
    column = wm.Table.from_array(X[:, :1])
    assert_close(column.pool(IDS[:4, None], weights=weights, out=weights), X[IDS[:4], :1])


def test_a_prefetch_pools_the_bags_as_they_were(group):
    table = wm.Table.from_array(X)
    inputs = [IDS.to(group.device, copy=True), OFFSETS.to(group.device, copy=True)]
    prefetch = table.prefetch_pool(*inputs, "mean", multiprocessors=1)
    for each in inputs:
        each.zero_()
    table.scatter(IDS, 0)
    assert_close(prefetch.wait(), expected("mean"))


@on_ranks("0011")
def test_one_rank_s_bad_bags_raise_on_all(group, folder):
    table = wm.Table.from_array(X)
    mistakes = [
        ({"offsets": [0, 5, 2, 9]}, "offset 2 at position 2"),
        ({"offsets": [0.0, 9.0]}, "offsets must be integers"),
        ({"offsets": []}, "one entry more"),
        ({"offsets": None}, "need offsets"),
        ({"ids": IDS.view(3, 3)}, "one list of ids"),
        ({"mode": "median"}, "none of sum, mean, max"),
        ({"mode": "max"}, "ranks disagree"),
        ({"weights": torch.ones(8)}, r"shape \(8,\)"),
        ({"weights": torch.ones(9), "mode": "mean"}, "only a sum"),
        ({"dtype": "int32"}, "floats"),
        ({"out": torch.empty(3, 6)}, "`out` has shape"),
    ]
    for mistake, words in mistakes:
        arguments = {"ids": IDS, "offsets": OFFSETS} | (mistake if group.rank == 2 else {})
        with pytest.raises(wm.Error, match=words):
            table.pool(**arguments)
    assert_close(table.pool(IDS, OFFSETS), expected("sum"))


@on_ranks("0", "01")
def test_reported_cases(group, folder):
    table = wm.Table.from_array(ONE_FIVE_NINE)

    def pooled(mode, ids, offsets, **settings):
        module = wm.torch.EmbeddingBag.from_table(table, mode, **settings)
        return module(ids, offsets).flatten().tolist()

    ids, offsets = torch.tensor([0, 1], device=group.device), torch.tensor([0])
    assert pooled("mean", [0, 2], [0]) == [5]
    assert (pooled("mean", ids, offsets), pooled("sum", ids, offsets)) == ([3], [6])
    assert (ids.tolist(), offsets.tolist()) == ([0, 1], [0])
    assert pooled("mean", [0, 1], [0, 0, 2]) == [0, 3, 0]
    past_the_end = [pooled(mode, [0, 1, 2], [0, 2], include_last_offset=True) for mode in MODES]
    assert past_the_end == [[6], [3], [5]]

    for mode in MODES:
        module = wm.torch.EmbeddingBag.from_table(table, mode)
        optimizer = wm.torch.SGD(module, lr=0)
        count = group.rank
        rows = module(torch.zeros(count, dtype=torch.int64), torch.arange(count))
        assert rows.shape == (count, 1)
        rows.sum().backward()
        optimizer.step()

    frozen = wm.torch.EmbeddingBag.from_table(table, "sum").requires_grad_(False)
    weights = torch.tensor([0.5, 2], requires_grad=True)
    result = frozen(torch.tensor([0, 2]), torch.tensor([0]), weights)
    result.backward()
    assert (result.item(), weights.grad.tolist()) == (18.5, [1, 9])


@pytest.mark.parametrize("mode", MODES)
def test_a_bag_trains_as_torch_s(group, mode):
    forms = [(IDS, OFFSETS[:-1], False), (IDS, OFFSETS, True), (IDS.view(3, 3).int(), None, False)]
    weightings = [None, False, True] if mode == "sum" else [None]
    for form, padding_idx, trainable in itertools.product(forms, [None, 3], weightings):
        ids, offsets, include_last_offset = form
        settings = {"padding_idx": padding_idx, "include_last_offset": include_last_offset}
        ours = wm.torch.EmbeddingBag.from_table(wm.Table.from_array(X), mode, **settings)
        theirs = torch.nn.EmbeddingBag.from_pretrained(X.clone(), False, mode=mode, **settings)
        optimizers = [wm.torch.SGD(ours, lr=0.5), torch.optim.SGD(theirs.parameters(), lr=0.5)]
        results = []
        for module, optimizer in zip((ours, theirs), optimizers, strict=True):
            weights = None
            if trainable is not None:
                weights = torch.linspace(-1, 2, 9).view(ids.shape).requires_grad_(trainable)
            rows = module(ids, offsets, per_sample_weights=weights)
            rows.square().sum().backward()
            optimizer.step()
            results.append([rows, weights.grad] if trainable else [rows])
        for actual, wanted in zip(*results, strict=True):
            assert_close(actual, wanted)
        assert_close(ours.table[:], theirs.weight.data)


@pytest.mark.parametrize("mode", MODES)
def test_a_bag_takes_empty_narrow_and_nested_input(group, mode):
    module = wm.torch.EmbeddingBag.from_table(wm.Table.from_array(X), mode)
    optimizer = wm.torch.SGD(module, lr=1)
    for empty in [(IDS[:0], torch.tensor([0, 0])), (IDS[:0].view(2, 0),)]:
        rows = module(*empty)
        assert_close(rows, torch.zeros(2, 6))
        rows.sum().backward()
        optimizer.step()
    assert_close(module.table[:], X)

    many = IDS.repeat(40)
    assert_close(module(many, OFFSETS.to(torch.uint8)), module(many, OFFSETS))
    assert_close(module(torch.nested.nested_tensor_from_jagged(IDS, OFFSETS)), expected(mode))


def test_a_maximum_keeps_a_nan_in_training_too(group):
    module = wm.torch.EmbeddingBag.from_table(
        wm.Table.from_array(torch.tensor([1, torch.nan])), "max"
    )
    rows = module(torch.tensor([[0, 1], [1, 0], [0, 0]]))
    assert rows.isnan().tolist() == [True, True, False]


def test_backward_keeps_a_row_for_each_bag(group):
    module = wm.torch.EmbeddingBag(1000, 8, seed=0)
    assert (module.mode, module.include_last_offset) == ("mean", False)
    _optimizer = wm.torch.Adam(module, lr=0.1)
    module(torch.randint(1000, (4, 500))).sum().backward()
    assert [rows.shape for rows in module._anchor.gradients.as_float32()] == [(4, 8)]


@pytest.mark.parametrize("mode", ["sum", "max"])
def test_a_bag_names_the_position_of_bad_input(group, mode):
    module = wm.torch.EmbeddingBag(50, 6, mode, padding_idx=0, layout="hierarchy")
    with pytest.raises(wm.OutOfRangeError, match="id 50 at position 1"):
        module([7, 50, 2], [0])
    with pytest.raises(wm.OutOfRangeError, match="at position 2"):
        module([7, 0, -1], [0])
    with pytest.raises(wm.OutOfRangeError, match="offset 1 at position 2"):
        module([7, 0, 1], [0, 2, 1])
    with pytest.raises(wm.InvalidInputError, match="mode"):
        wm.torch.EmbeddingBag(50, 6, "average")


@on_ranks("0011")
def test_ranks_run_out_of_bags_in_a_join(group, folder):
    module = wm.torch.EmbeddingBag.from_table(wm.Table((50, 6)), "sum")
    optimizer = wm.torch.SGD(module, lr=1, average=False)
    with group.join():
        for _ in range(group.rank):
            module(torch.arange(50)[None], per_sample_weights=torch.ones(1, 50)).sum().backward()
            optimizer.step()
    assert (module.table[:] == -6).all()


@only_gpu
@pytest.mark.parametrize("location", ["device", "host"])
def test_a_pool_is_captured_in_a_graph(group, location):
    table = wm.Table.from_array(X, location=location, encoding="int8")
    ids = torch.randint(50, (3000,), device=group.device)
    offsets = torch.tensor([0, 10, 20, 30], device=group.device)
    table.pool(ids, offsets, "mean")
    gc.collect()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        rows = table.pool(ids, offsets, "mean")
        with pytest.raises(wm.UnsupportedError, match="on the GPU"):
            table.pool(ids, [0, 10])
    offsets.copy_(torch.tensor([0, 1, 2900, 3000]))
    graph.replay()
    assert torch.equal(rows, table.pool(ids, offsets, "mean"))

    offsets[2] = 3001
    graph.replay()
    torch.cuda.synchronize()
    with pytest.raises(wm.OutOfRangeError, match="offset 3001 at position 2"):
        table.synchronize()
