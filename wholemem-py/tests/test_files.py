"""Files as people save them, and lazy blocks."""

import os
import weakref

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from ranks import on_ranks, placements, python, run

import wholemem as wm

X = np.arange(120, dtype=np.float32).reshape(40, 3)
FRAME = pd.DataFrame(X, columns=["a", "b", "c"])


def npy(array):
    def write(path):
        with open(path, "wb") as file:
            np.save(file, array)

    return write


def lists(rows, kind=None):
    return lambda path: pq.write_table(
        pa.table({"x": pa.array(rows, kind or pa.list_(pa.float32()))}), path
    )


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
    "named-index.pq": FRAME.set_index(
        pd.Index([f"n{i}" for i in range(40)], name="node")
    ).to_parquet,
    "mixed.parquet": FRAME.astype({"a": "int32", "b": "float64"}).to_parquet,
    "lists.parquet": lists(X.tolist()),
    "fixed-lists.parquet": lists(X.tolist(), pa.list_(pa.float32(), 3)),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_ordinary_variants_load_the_same(group, tmp_path, name):
    VARIANTS[name](tmp_path / name)
    np.testing.assert_array_equal(
        wm.Table.from_files(tmp_path / name, dtype="float32")[:], X, strict=True
    )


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
    lazy = da.from_array(X, chunks=(5, 3)).map_blocks(
        lambda b: computed.append(b[0, 0]) or b, meta=X[:0]
    )
    table = wm.Table.from_blocks(lazy)
    assert computed == X[table.local_ids()[::5], 0].tolist()
    np.testing.assert_array_equal(table[:], X)
    streamed = da.concatenate([da.from_array(block) for block in table.local_blocks(4)])
    np.testing.assert_array_equal(streamed.compute(), X[table.local_ids()])


def test_a_rank_computes_only_its_own_dask_blocks(device):
    pytest.importorskip("dask.array")
    run(device, "0011", through_dask)


def spark_vectors(kinds):
    vectors = [
        {"type": kind, "size": None, "indices": None, "values": row}
        for kind, row in zip(kinds, X.tolist(), strict=True)
    ]
    fields = {
        "type": pa.int8(),
        "size": pa.int32(),
        "indices": pa.list_(pa.int32()),
        "values": pa.list_(pa.float64()),
    }
    return lists(vectors, pa.struct(fields))


def dataset(path):
    path.mkdir()
    for number, part in enumerate(np.split(X, 20)):
        pd.DataFrame(part, columns=FRAME.columns).to_parquet(path / f"part.{number}.parquet")
    for name in ("_SUCCESS", ".part.0.parquet.crc"):
        (path / name).touch()


def npz(save, **arrays):
    def write(path):
        with open(path, "wb") as file:
            save(file, **arrays)

    return write


NESTED = lists(
    [{"b": {"c": row}, "d": 1} for row in X.tolist()],
    pa.struct({"b": pa.struct({"c": pa.list_(pa.float32())}), "d": pa.int8()}),
)


@pytest.mark.parametrize(
    ("name", "write", "arguments"),
    [
        ("spark.parquet", spark_vectors([1] * 40), {}),
        ("nested.parquet", NESTED, {"columns": "x.b.c"}),
        ("folder.parquet", dataset, {}),
        ("folder", dataset, {}),
        ("uint64.parquet", FRAME.astype("uint64").to_parquet, {}),
        ("uint16.npy", npy(X.astype(">u2")), {}),
        ("uint32.npy", npy(np.asfortranarray(X.astype("u4"))), {}),
        ("uint64.safetensors", safetensors(x=X.astype("u8")), {}),
        ("one.npz", npz(np.savez, x=X), {}),
        ("two.npz", npz(np.savez_compressed, y=-X, x=X), {"columns": "x"}),
        ("igb.npy", X.tofile, {"format": "raw", "dim": 3}),
        ("unnamed", npy(X), {"format": "npy"}),
    ],
)
def test_more_formats_load_the_same(group, tmp_path, name, write, arguments):
    write(tmp_path / name)
    table = wm.Table.from_files(tmp_path / name, dtype="float32", **arguments)
    np.testing.assert_array_equal(table[:], X, strict=True)


def flip_a_byte_of(write):
    def damage(path):
        write(path)
        content = bytearray(path.read_bytes())
        content[content.index(X[20, 1].tobytes())] ^= 1
        path.write_bytes(content)

    return damage


def with_crc(path):
    columns = pa.table({"x": X.ravel()})
    pq.write_table(columns, path, compression=None, use_dictionary=False, write_page_checksum=True)


def two_arrays(path):
    with open(path, "wb") as file:
        np.save(file, X)
        np.save(file, X)


def partitioned(path):
    FRAME.assign(kind=np.arange(40) % 2).to_parquet(path, partition_cols=["kind"])


RAW = {"dim": 3, "dtype": "float32"}
LABELS = np.array([3, np.nan, 0], "f4")


@pytest.mark.parametrize(
    ("name", "write", "arguments", "words"),
    [
        ("sparse.parquet", spark_vectors([1] * 30 + [0] * 10), {}, "sparse vector in row 30"),
        ("nested.parquet", NESTED, {}, 'nested.*columns="x.b.c"'),
        ("crc.parquet", flip_a_byte_of(with_crc), {}, "CRC"),
        ("crc.npz", flip_a_byte_of(npz(np.savez, x=X)), {}, "CRC"),
        ("hive.parquet", partitioned, {}, "partitioned"),
        ("two.npz", npz(np.savez, y=X, x=X), {}, "`columns`"),
        ("igb.npy", X.tofile, RAW, 'format="raw"'),
        ("twice.npy", two_arrays, {}, "several arrays"),
        ("x.pt", X.tofile, RAW, "torch checkpoint"),
        ("x.h5", X.tofile, RAW, "HDF5"),
        ("x.npy.gz", X.tofile, RAW, "unpack"),
        ("x.bin", npy(X), RAW, 'format="npy"'),
        ("x.txt", lambda path: np.savetxt(path, X[:12], delimiter=","), RAW, 'format="csv"'),
        ("x.dat", lambda path: np.savetxt(path, X[:12], fmt="%7d"), RAW, 'format="csv"'),
        ("x.vec", lambda path: path.write_bytes("né 0.25 0.5\n".encode() * 12), RAW, "as text"),
        ("labels.npy", npy(LABELS), {"dtype": "int64"}, "row 1 holds NaN"),
        (
            "labels.parquet",
            pd.DataFrame({"a": [1, 2], "b": [2.5, 1]}).to_parquet,
            {"dtype": "int8"},
            "row 0.*2.5",
        ),
        ("large.npy", npy(X * 1000), {"dtype": "float16"}, "row 22 holds 66000"),
        ("huge.npy", npy(np.array([1, 2**63], "u8")), {}, "row 1 holds 9223372036854775808"),
        (
            "huge.parquet",
            pd.DataFrame({"a": np.array([1, 2**63], "u8")}).to_parquet,
            {},
            "row 1.*int64",
        ),
        ("x.npy", npy(X), {"columns": "a"}, "no names"),
        ("x.npy", npy(X), {"raw_dtype": "int32"}, "`raw_dtype`"),
        ("x.npy", npy(X), {"header": True}, "`header`"),
    ],
)
def test_a_file_is_never_misread(group, tmp_path, name, write, arguments, words):
    write(tmp_path / name)
    with pytest.raises(wm.Error, match=f"{name}.*{words}"):
        wm.Table.from_files(tmp_path / name, **arguments)


def test_an_unknown_format_is_refused(group):
    with pytest.raises(ValueError, match="'cvs' is none of"):
        wm.Table.from_files("x", format="cvs", **RAW)


def test_no_cast_makes_a_label_of_a_nan(group, tmp_path):
    table = wm.Table.from_array(LABELS)
    table.save(tmp_path)
    np.save(tmp_path / "y.npy", LABELS)
    for read in (
        lambda: wm.Table.from_array(LABELS, dtype="int64"),
        lambda: wm.Table.from_local(torch.tensor(LABELS, device=group.device), dtype="int64"),
        lambda: wm.Table.from_table(table, dtype="int64"),
        lambda: wm.Table.load(tmp_path, dtype="int64"),
        lambda: wm.Table.open(tmp_path / "y.npy", dtype="int64")[[2, 1]],
    ):
        with pytest.raises(ValueError, match=r"row 1 .*NaN"):
            read()
    assert wm.Table.from_array([2.7, -2.7], dtype="int8")[:].tolist() == [2, -2]


def test_blocks_bring_their_dtype(group):
    large = np.array([[16_777_217]])
    assert (
        wm.Table.from_blocks([np.empty(0), large, large], (2, 1))[:].tolist() == [[16_777_217]] * 2
    )
    with pytest.raises(ValueError, match="row 1 holds 16777217"):
        wm.Table.from_blocks([large.astype("f4"), large], (2, 1))
    assert wm.Table.from_blocks([[0], [0.5]], 2)[:].tolist() == [0, 0.5]
    assert wm.Table.from_blocks([np.zeros(1, "f4"), [0.1]], 2)[1] == np.float32(0.1)


def test_numbered_parts_must_be_whole_and_in_order(group, tmp_path):
    paths = [tmp_path / f"w_part_{number}_of_20" for number in range(20)]
    for path, part in zip(paths, np.split(X, 20), strict=True):
        part.tofile(path)
    np.testing.assert_array_equal(wm.Table.from_files(paths[4::5], **RAW)[:2], X[8:10])
    with pytest.raises(ValueError, match="sorted as text"):
        wm.Table.from_files(sorted(paths), **RAW)
    for missing, given in (
        (19, tmp_path / "w_part_*"),
        (2, tmp_path / "w_*"),
        (2, paths[:2] + paths[3:5]),
    ):
        paths[missing].unlink(missing_ok=True)
        with pytest.raises(wm.FileError, match=f"w_part_{missing}_of_20 is missing"):
            wm.Table.from_files(given, **RAW)


def test_parts_in_several_folders(group, tmp_path):
    def write(*names):
        for name in names:
            (tmp_path / name).parent.mkdir(exist_ok=True)
            X[:1].tofile(tmp_path / name)

    write("a0/w_part_0_of_3", "a0/w_part_2_of_3", "a1/w_part_1_of_3")
    assert len(wm.Table.from_files([tmp_path / "a0/w_*", tmp_path / "a1/w_*"], **RAW)) == 3
    write("b0/w_part_0_of_2", "b0/w_part_1_of_2", "b1/w_part_1_of_2")
    assert len(wm.Table.from_files(tmp_path / "b?/w_part_[1]_of_2", **RAW)) == 2
    for pattern in ("b*/w_part_*", "b1/w_part_?_of_2"):
        with pytest.raises(wm.FileError, match="b1/w_part_0_of_2 is missing"):
            wm.Table.from_files(tmp_path / pattern, **RAW)
    write("x.parquet/part.0.parquet", "x.parquet/part.2.parquet")
    with pytest.raises(wm.FileError, match=r"part\.1\.parquet is missing"):
        wm.Table.from_files(tmp_path / "x.parquet")


def test_exported_bytes_that_look_like_text_load(group, tmp_path):
    wm.Table.from_array(np.frombuffer(b"\n209 ", "u1")).export_parts(tmp_path / "w")
    assert bytes(wm.Table.from_files(tmp_path / "w_part_*", dim=0, dtype="uint8")[:]) == b"\n209 "


def test_brackets_in_a_real_name_are_no_pattern(group, tmp_path):
    for number, name in enumerate(["run[1]/p[2]a.npy", "run1/p[2]a.npy", "run[1]/p2a.npy"]):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        np.save(tmp_path / name, [number])
    for pattern, expected in {
        "run[1]/p[2]*": [0],
        "run[1]/p*.npy": [2, 0],
        "run[0-9]/p*": [1],
    }.items():
        assert wm.Table.from_files(tmp_path / pattern)[:].tolist() == expected


def test_an_opened_table_keeps_meaning_its_file(group, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("x.npz", x=X.astype("u2"))
    np.save("x.npy", X)
    replaced = wm.Table.open("x.npz")
    rewritten = wm.Table.open("x.npy")
    np.savez("new.npz", x=-X)
    os.replace("new.npz", "x.npz")
    np.save("x.npy", -X)
    monkeypatch.chdir("/")
    for rows in (replaced[:], next(replaced.local_blocks()), wm.Table.from_table(replaced)[:]):
        np.testing.assert_array_equal(rows, X)
    with pytest.raises(wm.FileError, match=r"x\.npy.*written to since it was opened"):
        rewritten[0]


def test_more_parts_open_than_there_are_descriptors(tmp_path):
    for number in range(600):
        np.save(tmp_path / f"p{number}.npy", [number, -number])
    program = """
import resource, numpy as np, wholemem as wm
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
wm.init("cpu")
tables = [wm.Table.open("p*.npy") for _ in range(5)] + [wm.Table.from_files("p*.npy")]
print({int(table[np.arange(0, 1200, 2)].sum()) for table in tables})
"""
    assert python("-c", program, cwd=tmp_path) == f"{{{sum(range(600))}}}\n"


def test_ids_of_unsigned_types_and_of_pyarrow(group):
    table = wm.Table.from_array(X)
    unsigned = [
        torch.tensor([39, 2]).to(group.device, kind)
        for kind in (torch.uint16, torch.uint32, torch.uint64)
    ]
    for ids in [
        *unsigned,
        pa.array([39, 2], pa.uint64()),
        pa.chunked_array([[39], [2]]),
        pd.Series([39, 2]),
    ]:
        assert table[ids].tolist() == X[[39, 2]].tolist()
    with pytest.raises(IndexError, match=str(2**64 - 1)):
        table.gather(torch.tensor([2**64 - 1], dtype=torch.uint64), padding=True)
    for ids in (pa.array([1, None]), np.ma.array([1, 2], mask=[0, 1])):
        with pytest.raises(ValueError, match=r"integers|masked"):
            table[ids]
