"""Files as people save them, and lazy blocks."""

import weakref

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from ranks import on_ranks, placements, run

import wholemem as wm

X = np.arange(120, dtype=np.float32).reshape(40, 3)
FRAME = pd.DataFrame(X, columns=["a", "b", "c"])


def npy(array):
    def write(path):
        with open(path, "wb") as file:
            np.save(file, array)

    return write


def lists(rows, kind=None):
    return lambda path: pq.write_table(pa.table({"x": pa.array(rows, kind or pa.list_(pa.float32()))}), path)


def safetensors(**tensors):
    return lambda path: pytest.importorskip("safetensors.numpy").save_file(tensors, path)


VARIANTS = {
    "plain.npy": npy(X),
    "with a space [1].NPY": npy(X),
    "fortran.npy": npy(np.asfortranarray(X)),
    "big-endian.npy": npy(X.astype(">f8")),
    "one.safetensors": safetensors(x=X),
    **{
        f"{codec}.parquet": lambda path, codec=codec: FRAME.to_parquet(
            path, compression=codec, row_group_size=7
        )
        for codec in (None, "snappy", "gzip", "zstd", "lz4", "brotli")
    },
    "index.PARQUET": FRAME.set_index(np.arange(40) ** 2).to_parquet,
    "named-index.pq": FRAME.set_index(pd.Index([f"n{i}" for i in range(40)], name="node")).to_parquet,
    "mixed.parquet": FRAME.astype({"a": "int32", "b": "float64"}).to_parquet,
    "lists.parquet": lists(X.tolist()),
    "fixed-lists.parquet": lists(X.tolist(), pa.list_(pa.float32(), 3)),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_ordinary_variants_load_the_same(group, tmp_path, name):
    VARIANTS[name](tmp_path / name)
    np.testing.assert_array_equal(wm.Table.from_files(tmp_path / name, dtype="float32")[:], X, strict=True)


def cut(path):
    npy(X)(path)
    path.write_bytes(path.read_bytes()[:-4])


@pytest.mark.parametrize(
    ("name", "write", "words"),
    [
        ("short.npy", cut, "short"),
        ("pickle.npy", npy(np.array([{}], object)), "O|object"),
        ("cube.npy", npy(np.ones((2, 2, 2))), "dimensions"),
        ("null.parquet", lambda path: pq.write_table(pa.table({"x": [1.0, None]}), path), "null"),
        ("text.parquet", lambda path: pq.write_table(pa.table({"x": ["a"]}), path), "x"),
        ("ragged.parquet", lists([[1, 2], [3], [4, 5, 6]]), "ragged|length"),
        ("two.safetensors", safetensors(left=X, right=X), "left"),
        ("raw.bin", X.tofile, "dtype and width"),
        ("missing.npy", lambda path: None, "No such file"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(group, tmp_path, name, write, words):
    write(tmp_path / name)
    with pytest.raises(wm.Error, match=f"{name}.*({words})"):
        wm.Table.from_files(tmp_path / name)


@on_ranks("000", "0011")
def test_parts_load_open_and_export(group, folder):
    if group.rank == 0:
        for number, part in enumerate(np.split(X, [0, 1, 2, 3, 4, 5, 6, 7, 20, 20, 33])):
            np.save(folder / f"part_{number}.npy", part)
            pd.DataFrame(part, columns=FRAME.columns).to_parquet(folder / f"part_{number}.parquet")
        np.save(folder / "odd.npy", X[:, :2])
    group.barrier()
    with pytest.raises(ValueError, match=r"odd\.npy has 2 columns"):
        wm.Table.from_files([folder / "part_1.npy", folder / "odd.npy"])
    opened = wm.Table.open(folder / "part_*.npy", cache=wm.Cache(0.2))
    np.testing.assert_array_equal(opened[[39, 0, 39]], X[[39, 0, 39]])
    with pytest.raises(wm.UnsupportedError, match="stays in its files"):
        opened[0] = 1
    np.testing.assert_array_equal(
        wm.Table.from_files(folder / "*.parquet", columns=["c", "a"])[:], X[:, [2, 0]]
    )
    for settings in placements(group):
        table = wm.Table.from_files(folder / "part_*.npy", **settings)
        table.export_npy(folder / "all.npy")
        table.export_parts(folder / "raw")
        np.testing.assert_array_equal(np.load(folder / "all.npy"), X)
        np.testing.assert_array_equal(
            wm.Table.from_files(folder / "raw_part_*", dim=3, dtype="float32")[:], X
        )


@on_ranks("0011")
def test_local_rows_make_a_table(group, folder):
    mine = np.split(X, [9, 9, 30])[group.rank]
    table = wm.Table.from_local(mine)
    np.testing.assert_array_equal(table[:], X)
    np.testing.assert_array_equal(X[table.local_ids()], mine)
    moved = wm.Table.from_local(mine, partition=wm.RoundRobin(3))
    assert (moved.local_ids() // 3 % 4 == group.rank).all()
    np.testing.assert_array_equal(np.concatenate(list(moved.local_blocks(4))), X[moved.local_ids()])


def test_blocks_are_held_one_at_a_time(group):
    def blocks():
        for part in np.split(X, 8):
            block = part.copy()
            alive = weakref.ref(block)
            yield block
            del block
            assert alive() is None

    np.testing.assert_array_equal(wm.Table.from_blocks(blocks(), shape=X.shape)[:], X)
    with pytest.raises(ValueError, match="40 rows"):
        wm.Table.from_blocks(blocks(), shape=(41, 3))


def through_dask(group):
    import dask.array as da

    computed = []
    lazy = da.from_array(X, chunks=(5, 3)).map_blocks(lambda b: computed.append(b[0, 0]) or b, meta=X[:0])
    table = wm.Table.from_blocks(lazy)
    assert computed == X[table.local_ids()[::5], 0].tolist()
    np.testing.assert_array_equal(table[:], X)
    streamed = da.concatenate([da.from_array(block) for block in table.local_blocks(4)])
    np.testing.assert_array_equal(streamed.compute(), X[table.local_ids()])


def test_a_rank_computes_only_its_own_dask_blocks(device):
    pytest.importorskip("dask.array")
    run(device, "0011", through_dask)
