"""When one rank gives a collective call a bad argument, all raise at once, and stay in step."""

import ast
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from ranks import on_ranks

import wholemem as wm
import wholemem.wholegraph as wgth

ROWS = np.arange(32, dtype="float32").reshape(16, 2)
IDS = torch.tensor([15, 0, 8])
# It has no truth value, and is neither a number, a path nor a table.
PAIR = np.array([0.5, 1.5])
# A fraction of the pools' timeout, by which a rank that nobody has told would raise too.
AT_ONCE = 20


class Unhashable(type):
    __hash__ = None


class Unknown(metaclass=Unhashable):
    """Not even its array library can be looked up."""


class Ranks:
    """Two ranks, of which rank 1 makes the mistakes."""

    def __init__(self, group):
        self.rank = group.rank
        self.witnesses = [distributed(group)]

    def check(self, call, good, bad):
        """`call(good)` on rank 0 and `call(bad)` on rank 1 both raise, and later calls work."""
        start = time.monotonic()
        with pytest.raises(Exception) as caught:
            call(bad if self.rank == 1 else good)
        assert time.monotonic() - start < AT_ONCE
        if self.rank == 0:
            assert isinstance(caught.value, wm.Error) and caught.value.rank == 1, caught.value
            assert not isinstance(caught.value, wm.MismatchError), caught.value
        for witness in self.witnesses:
            assert witness[IDS].tolist() == ROWS[IDS].tolist()


def distributed(group):
    return wm.Table.from_array(ROWS, layout="distributed", group=group)


@on_ranks("00")
def test_gathers_and_scatters(group, folder):
    check = Ranks(group).check
    table = distributed(group)
    for bad_ids in (PAIR, Unknown(), [99]):
        for call in (table.gather, table.prefetch, table.__getitem__):
            check(call, IDS, bad_ids)
        check(lambda ids: table.gather_ranges([0], ids), [1], bad_ids)
        check(lambda ids: table.scatter(ids, 0), IDS, bad_ids)
        check(lambda ids: table.scatter_add(ids, 0), IDS, bad_ids)
    check(table.gather, slice(4), slice(0, 4, 0))
    check(table.__getitem__, 0, (0, 1))
    check(lambda ids: table.__setitem__(ids, 0), 0, (0, 1))
    check(lambda out: table.gather(IDS, out), None, PAIR)
    check(lambda dtype: table.gather(IDS, dtype=dtype), None, "complex64")
    check(lambda padding: table.gather(IDS, padding=padding), False, PAIR)
    check(lambda padding: table.prefetch(IDS, padding=padding), False, PAIR)
    check(lambda count: table.prefetch(IDS, multiprocessors=count), 1, 2**64)
    check(lambda values: table.scatter(IDS, values), 0, np.zeros(5))
    check(lambda unique: table.scatter(IDS, 0, unique=unique), False, PAIR)
    assert table[:].tolist() == ROWS.tolist()

    large = wm.Table(1 << 21, dtype="uint8")
    check(lambda ids: large.scatter(ids, 1), slice(None), range(1 << 22))
    check(lambda values: large.scatter(slice(None), values), 1, "one")
    assert not large[:].any()


@on_ranks("00")
def test_gather_many(group, folder):
    ranks = Ranks(group)
    twin = group.duplicate()
    ranks.witnesses.append(distributed(twin))
    first = distributed(group)
    second = distributed(twin)
    mapped = wm.Table.from_array(ROWS, layout="chunked", location="host")
    for tables in (
        [first, first],
        [mapped, first],
        [second, first, second],
        [first, mapped, second],
    ):

        def gather(ids, tables=tables):
            return wm.gather_many(tables, ids)

        ranks.check(gather, IDS, PAIR)
        if group.device == "cpu" or tables[0] is not mapped:
            # On a GPU, a one-sided gather reports a bad id only later.
            ranks.check(gather, IDS, [99])
        assert [rows.tolist() for rows in gather(IDS)] == [ROWS[IDS].tolist()] * len(tables)
    ranks.check(lambda other: wm.gather_many([other, first, second], IDS), first, None)
    ranks.check(lambda tables: wm.gather_many(tables, IDS), [first], first)
    ranks.check(lambda padding: wm.gather_many([first, second], IDS, padding), False, PAIR)
    twin.close()


@on_ranks("00")
def test_groups_constructors_and_files(group, folder):
    check = Ranks(group).check
    table = distributed(group)
    table.save(folder / "saved")
    table.export_npy(folder / "rows.npy")
    check(group.split, 0, -1)
    check(lambda key: group.split(0, key), 0, 2**63)
    check(wm.Table, 4, -4)
    check(lambda layout: wm.Table(4, layout=layout), "auto", "diagonal")
    for call in (wm.Table.from_array, wm.Table.from_local):
        check(call, ROWS, Unknown())
    check(lambda blocks: wm.Table.from_blocks(blocks, ROWS.shape), [ROWS], 7)
    check(wm.Table.from_table, table, ROWS)
    check(lambda source: wm.Table.from_table(source, group=group), table, None)
    check(wm.Table.from_files, folder / "rows.npy", 7)
    check(lambda location: wm.Table.open(folder / "rows.npy", location=location), None, "host")
    for bad_name in (7, "\ud800"):
        check(lambda name: wm.Table.load(folder / "saved", name), "table", bad_name)
        for call in (table.save, table.export_npy, table.export_parts):
            check(call, folder / "never", bad_name)


@on_ranks("00")
def test_embeddings_and_optimizers(group, folder):
    ranks = Ranks(group)
    check = ranks.check
    check(lambda index: wm.torch.Embedding(16, 2, padding_idx=index), 0, 16)
    check(lambda seed: wm.torch.Embedding(16, 2, seed=seed), 0, -1)
    embedding = wm.torch.Embedding.from_table(distributed(group))
    for bad_ids in (PAIR, Unknown()):
        check(embedding, IDS, bad_ids)
    for bad_modules in (None, torch.nn.Linear(1, 1), [embedding, torch.zeros(1)]):
        check(wm.torch.SGD, embedding, bad_modules)

    twin = group.duplicate()
    ranks.witnesses.append(distributed(twin))
    other = wm.torch.Embedding.from_table(distributed(twin))
    both = wm.torch.SGD([embedding, other])

    def step(lr):
        both.param_groups[0]["lr"] = lr
        both.step()

    check(step, 0.1, "fast")
    step(0.1)

    optimizer = wm.torch.Adam(embedding)
    unused = wm.torch.Embedding(16, 2)
    check(lambda module: optimizer.add_param_group({"params": [module]}), unused, embedding)
    assert len(optimizer.param_groups) == 1
    check(lambda extra: optimizer.save(folder, extra), None, Unknown())
    optimizer.save(folder)
    check(optimizer.load, folder, 7)
    twin.close()


@on_ranks("00")
def test_a_feature_store(group, folder):
    check = Ranks(group).check
    fractions = torch.tensor([0.5, 1.5])
    store = wm.pyg.FeatureStore(layout="distributed")
    store["node", "mapped", None] = wm.Table.from_array(ROWS, layout="chunked", location="host")
    store["node", "x", None] = ROWS
    check(lambda values: store.put_tensor(values, "node", "y", None), ROWS, "text")
    check(lambda ids: store.put_tensor(ROWS[:3], "node", "y", ids), IDS, fractions)
    check(lambda ids: store.put_tensor(ROWS[:3], "node", "x", ids), IDS, fractions)
    check(lambda name: store.put_tensor(ROWS, "node", name, None), "y", ["y"])
    for name in ("x", "mapped"):
        check(lambda ids, name=name: store.get_tensor("node", name, ids), IDS, fractions)


@on_ranks("00")
def test_wholegraph(group, folder):
    check = Ranks(group).check
    comm = wgth.WholeMemoryCommunicator(group)

    def create(**keywords):
        return wgth.create_embedding(comm, "distributed", "cpu", torch.float32, [16, 2], **keywords)

    check(lambda color: wgth.split_communicator(comm, color), 0, "red")
    check(lambda policy: create(cache_policy=policy), None, 0.5)
    check(lambda optimizer: create(optimizer=optimizer), None, "adam")
    check(lambda size: create(round_robin_size=size), 0, PAIR)

    embedding = create()
    check(lambda method: wgth.create_wholememory_optimizer(embedding, method, {}), "sgd", "lion")
    check(lambda given: wgth.create_wholememory_optimizer(embedding, "sgd", given), {}, {"mu": 1})
    optimizer = wgth.create_wholememory_optimizer(embedding, "adam", {})
    check(optimizer.add_embedding, create(), embedding)
    check(optimizer.step, 0.1, "fast")
    check(lambda each: each.apply_gradients(0.1), embedding, create())
    check(wgth.WholeMemoryEmbeddingModule(embedding), IDS, PAIR)
    embedding.save(str(folder / "saved"))
    check(lambda count: embedding.load(str(folder / "saved"), part_count=count), 2, 2.0)

    tensor = embedding.get_embedding_tensor()
    window = tensor.get_sub_tensor([0, 0], [8, 1])
    for bad_ids in (IDS, [0]):
        check(window.gather, torch.tensor([0]), bad_ids)
        check(lambda ids: window.scatter(torch.ones(1), ids), torch.tensor([0]), bad_ids)
    check(lambda each: each.to_file_prefix(str(folder / "never")), tensor, window)
    check(tensor.from_file_prefix, str(folder / "saved_embedding_tensor"), 7)

    world = wgth.get_global_communicator()
    ranks = Ranks(world.group)
    ranks.check(wgth.create_group_communicator, 2, 3)
    world.destroy()


def test_one_module_alone_refuses():
    package = Path(wm.__file__).parent
    naming = set()
    for path in package.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Attribute) and node.attr in ("refuse", "_refuse"):
                naming.add(str(path.relative_to(package)))
    assert naming == {"_collective.py"}
