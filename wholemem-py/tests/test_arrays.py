"""What people pass in, and what they get back."""

import gc
import pickle

import numpy as np
import pytest
import torch
from ranks import only_cpu, only_gpu, python

import wholemem as wm

X = np.arange(60, dtype=np.float32).reshape(20, 3)
DTYPES = [
    "float16",
    "bfloat16",
    "float32",
    "float64",
    "int8",
    "uint8",
    "int16",
    "int32",
    "int64",
    "bool",
]


def test_ids_in_every_form(group):
    table = wm.Table.from_array(X)
    strided = np.arange(20)[::-3]
    mask = np.arange(20) % 3 == 0
    forms = [
        [3, 1, 3],
        7,
        np.int16(7),
        slice(2, None, 5),
        range(4),
        [[0, 1], [2, 3]],
        strided,
        mask,
        ...,
    ]
    for ids in [*forms, *(strided.astype(kind) for kind in ("u1", "u4", "u8", "i4", ">i8"))]:
        assert isinstance(table[ids], np.ndarray)
        np.testing.assert_array_equal(table[ids], X[ids], strict=True)
    assert table[[]].shape == (0, 3)
    for ids in (
        torch.tensor(4),
        torch.arange(12).reshape(3, 4).T,
        torch.tensor([2, 1], dtype=torch.int32),
    ):
        for rows in (table[ids], table[ids.to(group.device)]):
            assert rows.device == torch.device(group.device)
            assert torch.equal(rows.cpu(), torch.from_numpy(X)[ids])


@pytest.mark.parametrize("name", DTYPES)
def test_dtypes_round_trip(group, name):
    values = (torch.arange(40).reshape(8, 5) % 3).to(getattr(torch, name))
    table = wm.Table((8, 5), dtype=values.dtype)
    table[torch.arange(8)] = values
    assert table.dtype == name and table.dtype == values.dtype
    assert torch.equal(table[torch.arange(8)].cpu(), values)
    assert torch.equal(table.local("torch").cpu(), values)
    np.testing.assert_array_equal(table.gather(range(8), dtype=np.float64), values.double())


def test_out_is_filled_in_place(group):
    table = wm.Table.from_array(X)
    for out in (
        np.empty((2, 3)),
        np.empty((3, 2), "f4").T,
        torch.empty(2, 6, device=group.device)[:, ::2],
    ):
        assert table.gather([5, 0], out=out) is out
        assert out.tolist() == X[[5, 0]].tolist()


def test_writes_broadcast_cast_and_skip_padding(group):
    table = wm.Table((4, 2))
    table[:] = 1
    table[[0, 0]] = [[5, 5], [2, 3]]
    table.scatter_add([1, -1, 1], np.array([1, 10]), padding=True)
    assert table.gather([0, 1, -1, 3], padding=True).tolist() == [[2, 3], [3, 21], [0, 0], [1, 1]]
    assert table.gather_ranges([0, 3], [2, 4]).tolist() == [[2, 3], [3, 21], [1, 1]]


@pytest.mark.parametrize(
    ("call", "kind", "words"),
    [
        (lambda t: t[[0.5]], ValueError, "integers"),
        (lambda t: t[torch.tensor([1.0])], TypeError, "integers"),
        (lambda t: t["a"], ValueError, "integers"),
        (lambda t: t[[0, 20]], IndexError, "20"),
        (lambda t: t[[-1]], IndexError, "-1"),
        (lambda t: t[[2**70]], IndexError, "out of range"),
        (lambda t: t[0, 1], ValueError, "rows alone"),
        (lambda t: t.scatter([0], np.ones((1, 4))), ValueError, r"\(1, 4\)"),
        (lambda t: t.gather([0], out=np.empty((2, 3))), ValueError, "shape"),
        (lambda t: t.gather_ranges([5], [4]), IndexError, "5"),
        (lambda t: pickle.dumps(t), TypeError, "pickled"),
        (lambda t: wm.Table((2, 2, 2)), ValueError, "one or two dimensions"),
        (lambda t: wm.Table((2, 2), layout="flat"), ValueError, "hierarchy"),
        (lambda t: wm.Table((2, 2), dtype="complex64"), ValueError, "complex64"),
        (lambda t: wm.Table((2**40, 2**20)), wm.Error, "bytes"),
        (lambda t: wm.Table((2**36, 64)), MemoryError, "GiB|TiB|bytes"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(group, call, kind, words):
    table = wm.Table.from_array(X)
    with pytest.raises(kind, match=words) as caught:
        call(table)
    assert isinstance(caught.value, wm.Error)
    np.testing.assert_array_equal(table[:], X)


def test_a_view_shares_memory_and_outlives_its_table(group):
    table = wm.Table.from_array(X)
    view = table.local()
    view[2] = 9
    assert table[2].tolist() == [9, 9, 9]
    assert torch.from_dlpack(table.whole("dlpack"))[2].tolist() == [9, 9, 9]
    table.close()
    with pytest.raises(wm.Error, match="closed"):
        table[0]
    del table
    gc.collect()
    assert view[19].tolist() == X[19].tolist()


def test_a_cached_table_is_edited_only_in_a_block(group):
    table = wm.Table.from_array(X, location="host", cache=wm.Cache(0.5, hotness=np.arange(20)))
    for kind in ("numpy", "torch"):
        view = table.local(kind)
        with pytest.raises(ValueError, match=r"read-only|edit"):
            view += 1
    with table.edit():
        table.local()[19] = 0
    assert table[19].tolist() == [0, 0, 0]


def test_one_route_and_a_prefetch(group):
    features = wm.Table.from_array(X)
    labels = wm.Table.from_array(np.arange(20))
    ids = torch.tensor([4, 4, 9], device=group.device)
    prefetch = features.prefetch(ids)
    features[:] = 0
    assert prefetch.wait().tolist() == X[[4, 4, 9]].tolist()
    assert [rows.tolist() for rows in wm.gather_many([features, labels], ids)] == [
        [[0] * 3] * 3,
        [4, 4, 9],
    ]


@pytest.mark.parametrize("library", ["cupy", "jax.numpy"])
@only_gpu
def test_other_libraries_pass_through_dlpack(group, library, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    xp = pytest.importorskip(library)
    table = wm.Table.from_array(xp.asarray(X))
    ids = xp.asarray([7, 2], dtype="int32")
    table[ids] = xp.ones((2, 3), "float32") * 5
    assert type(table[ids]) is type(ids) and table[ids].tolist() == [[5] * 3] * 2
    assert xp.from_dlpack(table.local("dlpack"))[3].tolist() == X[3].tolist()


@only_gpu
def test_a_prefetch_is_awaited_in_any_stream(group):
    table = wm.Table.from_array(X)
    ids = torch.tensor([1, 2], device=group.device)
    torch.cuda._sleep(100_000_000)
    prefetch = table.prefetch(ids, multiprocessors=2)
    for stream in (torch.cuda.Stream(), torch.cuda.Stream()):
        with torch.cuda.stream(stream):
            rows = prefetch.wait().clone()
    stream.synchronize()
    assert rows.tolist() == X[[1, 2]].tolist()


@only_gpu
def test_a_gather_is_captured_in_a_graph(group):
    table = wm.Table.from_array(X)
    ids = torch.tensor([1, 2], device=group.device)
    table[ids]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        rows = table[ids]
    ids += 10
    graph.replay()
    assert rows.tolist() == X[[11, 12]].tolist()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("layout", ["chunked", "hierarchy"])
def test_a_forked_worker_reads_or_says_why_not(group, layout):
    table = wm.Table.from_array(X, layout=layout)
    table[np.arange(100_000) % 20]
    batches = [np.arange(100_000) % 20]
    loader = torch.utils.data.DataLoader(
        batches,
        None,
        collate_fn=table.gather,
        num_workers=1,
        multiprocessing_context="fork",
        timeout=30,
    )
    if (group.device, layout) == ("cpu", "chunked"):
        np.testing.assert_array_equal(next(iter(loader)), X[batches[0]])
    else:
        with pytest.raises(wm.Error, match=r"fork.*filter_per_worker=False"):
            next(iter(loader))


@only_cpu
def test_numpy_is_enough(device):
    program = """
import sys
sys.modules.update(torch=None, mpi4py=None)
import wholemem as wm
print(wm.Table.from_array([[1, 2], [3, 4]])[[1]].tolist())
"""
    assert python("-c", program) == "[[3, 4]]\n"
