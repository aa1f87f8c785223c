"""Collections of tables, against one torch module for each table."""

import itertools

import numpy as np
import pytest
import torch
from ranks import on_ranks, placements

import wholemem as wm

TABLES = {"user": (50, 8), "hour": (3, 4), "item": (70, 8), "flag": (1, 4), "city": (9, 8)}


def rows_of(collection, name):
    embedding, ids = collection.section(name)
    return embedding.table[torch.arange(ids.start, ids.stop)]


class KeyedJagged:
    """What a collection uses of TorchRec's `KeyedJaggedTensor`."""

    def __init__(self, features):
        self._names = list(features)
        self._values = torch.cat([ids for ids, *_ in features.values()])
        self._weights = torch.cat([weights for *_, weights in features.values()])
        lengths = torch.cat([offsets.diff() for _, offsets, _ in features.values()])
        self._offsets = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)]).int()

    def keys(self):
        return self._names

    def values(self):
        return self._values

    def weights_or_none(self):
        return self._weights

    def offsets(self):
        return self._offsets

    def stride(self):
        return (len(self._offsets) - 1) // len(self._names)

    def variable_stride_per_key(self):
        return False

    def offset_per_key(self):
        return self._offsets[:: self.stride()].tolist()


def draw(name, mode, device):
    rows, _ = TABLES[name]
    if mode is None or name == "hour":
        return torch.randint(rows, (5, 2)).to(device)
    if name == "flag":
        return torch.randint(rows, (5,), dtype=torch.int32).to(device)
    ids = torch.randint(rows, (11,)).to(device)
    offsets = torch.tensor([0, 4, 4, 5, 11, 11], device=device)
    return (ids, offsets, torch.rand(11).to(device)) if mode == "sum" else (ids, offsets)


def reference(weight, given, mode):
    if mode is None:
        return weight[given]
    if not isinstance(given, tuple):
        return torch.nn.functional.embedding_bag(given.view(5, -1).long(), weight, mode=mode)
    ids, offsets, *weights = given
    return torch.nn.functional.embedding_bag(
        ids, weight, offsets[:-1], mode=mode, per_sample_weights=(weights or [None])[0]
    )


@on_ranks("0", "000", "0011")
def test_it_trains_as_a_module_for_each_table(group, folder):
    modes = itertools.cycle([None, "sum", "mean", "max"])
    for settings, mode in zip(placements(group) * 2, modes, strict=False):
        collection = wm.torch.EmbeddingCollection(TABLES, mode, **settings)
        weights = {name: rows_of(collection, name).requires_grad_() for name in TABLES}
        ours = wm.torch.SGD(collection, 0.1)
        theirs = torch.optim.SGD(weights.values(), 0.1)
        torch.manual_seed(0)
        for turn in range(3):
            for rank in range(group.size):
                # Ranks differ in the features that they have, and in their order.
                names = list(TABLES)[(rank + turn) % 3 :: 1 + rank % 2][:: 1 - turn % 2 * 2]
                batch = {name: draw(name, mode, group.device) for name in names}
                expected = {name: reference(weights[name], batch[name], mode) for name in names}
                sum(rows.sin().sum() for rows in expected.values()).backward()
                if rank == group.rank:
                    found = collection(batch)
                    assert list(found) == names
                    torch.testing.assert_close(found, expected)
                    sum(rows.sin().sum() for rows in found.values()).backward()
            ours.step()
            theirs.step()
            theirs.zero_grad()
        torch.testing.assert_close({name: rows_of(collection, name) for name in TABLES}, weights)


def test_a_keyed_jagged_tensor_gives_what_a_dict_does(group):
    batch = {name: draw(name, "sum", group.device) for name in ("item", "user", "city")}
    tables = {**TABLES, "user": (50, 2)}
    pooled = wm.torch.EmbeddingCollection(tables, "sum")
    torch.testing.assert_close(pooled(KeyedJagged(batch)), pooled(batch), rtol=0, atol=0)
    plain = wm.torch.EmbeddingCollection(tables)
    ids = {name: given[0] for name, given in batch.items()}
    torch.testing.assert_close(plain(KeyedJagged(batch)), plain(ids), rtol=0, atol=0)
    with pytest.raises(ValueError, match="only a sum"):
        wm.torch.EmbeddingCollection(tables, "mean")(KeyedJagged(batch))


@pytest.mark.parametrize("mode", [None, "sum"])
def test_a_feature_without_a_gradient_keeps_its_rows(group, mode):
    collection = wm.torch.EmbeddingCollection(TABLES, mode)
    optimizer = wm.torch.AdamW(collection, 0.1, weight_decay=0.5)
    before = {name: rows_of(collection, name) for name in TABLES}
    rows = collection({name: draw(name, mode, group.device) for name in TABLES})
    rows["item"].relu_().sum().backward()
    optimizer.step()
    changed = [name for name in TABLES if not torch.equal(rows_of(collection, name), before[name])]
    assert changed == ["item"]


def test_weights_get_their_gradient(group):
    collection = wm.torch.EmbeddingCollection(TABLES, "sum").requires_grad_(False)
    ids, offsets, weights = draw("item", "sum", group.device)
    rows = collection({"user": [1, 2], "item": (ids, offsets, weights.requires_grad_())})
    rows["item"].sum().backward()
    torch.testing.assert_close(weights.grad, rows_of(collection, "item")[ids].sum(1))


@on_ranks("0", "0011")
def test_bad_features_name_their_table(group, folder):
    collection = wm.torch.EmbeddingCollection(TABLES, "sum", layout="hierarchy")
    table = collection.section("user").embedding.table
    ids = torch.tensor([1, 2, 3], device=group.device)
    for bad, words in (
        ({"user": ids + 47}, 'id 50 is out of range for the table "user" of 50 rows'),
        ({"item": -ids[:1]}, 'id -1 is out of range for the table "item"'),
        ({"user": ids, "item": (ids, ids[:2] - 1)}, 'offset 1 of "item" is not allowed'),
        ({"item": (ids, ids)}, 'offset 1 of "item" is not allowed'),
        ({"users": ids}, "no table 'users'"),
        ({"user": ids.float()}, "the ids of 'user' must be integers"),
        ({"user": (ids, ids, ids[:2])}, "the weights of 'user' have shape"),
    ):
        with pytest.raises(wm.Error, match=words):
            collection(bad if group.rank == group.size - 1 else {"user": ids})
            table.synchronize()
    assert collection({"user": ids})["user"].shape == (3, 8)


@on_ranks("0011")
def test_tiny_tables_are_spread_over_the_ranks(group, folder):
    collection = wm.torch.EmbeddingCollection({f"flag{i}": (1, 4) for i in range(100)})
    assert len(collection.section("flag0").embedding.table.local_ids()) == 25
    with pytest.raises(wm.MismatchError):
        wm.torch.EmbeddingCollection({name: (2, 4) for name in ["ab", "ba"][group.rank % 2]})


def test_each_table_has_its_initialiser_and_hotness(group):
    init = {"item": torch.nn.init.xavier_uniform_, "hour": torch.nn.init.ones_}
    hotness = {name: np.arange(rows) for name, (rows, _) in TABLES.items()}
    cache = wm.Cache(0.3, hotness, write_back=True)
    collection = wm.torch.EmbeddingCollection(TABLES, init=init, location="host", cache=cache)
    table = collection.section("item").embedding.table
    collection({"item": [69, 0]})
    assert table.stats()["cache_hits"] == 1
    assert 0.9 < rows_of(collection, "item").abs().max() / (6 / 78) ** 0.5 <= 1
    assert (rows_of(collection, "hour") == 1).all() and rows_of(collection, "user").max() > 1


@on_ranks("0011")
def test_a_checkpoint_follows_the_names_as_tables_grow(group, folder):
    def make(tables):
        collection = wm.torch.EmbeddingCollection(tables)
        return {"model": collection, "sparse": wm.torch.RowwiseAdagrad(collection)}

    old = make(TABLES)
    old["model"]({"item": [group.rank, 69]})["item"].sum().backward()
    old["sparse"].step()
    wm.torch.save(folder, **old)
    new = make({**dict(reversed(TABLES.items())), "city": (20, 8)})
    wm.torch.load(folder, **new)
    for name, (rows, _) in TABLES.items():
        assert torch.equal(rows_of(new["model"], name)[:rows], rows_of(old["model"], name))
    embedding, ids = new["model"].section("item")
    assert new["sparse"].states(embedding)["state_sum"][ids][[0, 4, 69]].tolist() == [1, 0, 16]


@pytest.mark.filterwarnings("error")
def test_freezing_a_collection_gives_no_warning(group):
    collection = wm.torch.EmbeddingCollection({"a": (3, 2)}).requires_grad_(False)
    model = torch.nn.ModuleList([collection, torch.nn.Linear(2, 2)])
    torch.optim.SGD(model.parameters())
    assert not collection({"a": torch.tensor([1])})["a"].requires_grad


def test_a_feature_that_is_no_tensor_and_a_huge_id_are_named(group):
    collection = wm.torch.EmbeddingCollection({"a": (3, 2)}, "sum")
    for feature in (None, [torch.arange(3), torch.tensor([0, 3])]):
        with pytest.raises(wm.InvalidInputError, match="the ids of 'a' are a"):
            collection({"a": feature})
    with pytest.raises(wm.OutOfRangeError, match="or beyond is out of range for the table"):
        collection({"a": torch.tensor([2**63 - 1])})
        group.barrier()
