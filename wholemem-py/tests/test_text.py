"""CSV and TSV, as people and their programs save them."""

import gzip

import numpy as np
import pandas as pd
import pytest
from ranks import on_ranks

import wholemem as wm

X = np.array([[1000, 7, -3], [0.5, 2.25, 40], [8, 0, 1]], "float32")
PLAIN = "1000,7,-3\n0.5,2.25,40\n8,0,1\n"
NAMED = "a,b,c\n" + PLAIN
FRAME = pd.DataFrame(X, columns=["a", "b", "c"])

SAME_TABLE = {
    "plain.csv": PLAIN,
    "HEADER.CSV": NAMED,
    "no-last-line-end.csv": NAMED.strip(),
    "bom.csv": "\ufeff" + PLAIN,
    "bom-header-crlf.csv": "\ufeff" + NAMED.replace("\n", "\r\n"),
    "cr.csv": NAMED.replace("\n", "\r"),
    "blank-lines.csv": "\n\r\n" + NAMED.replace("\n", "\n \n\n"),
    "semicolons.csv": NAMED.replace(",", ";"),
    "decimal-commas.csv": NAMED.replace(",", ";").replace(".", ","),
    "tabs.csv": NAMED.replace(",", "\t"),
    "tabs.tsv": PLAIN.replace(",", "\t"),
    "spelling.csv": '1e3, 7.0 ,"-3"\n.5,+2.25,4E1\n8.,0,true\n',
    "quoted-header.csv": '"a;1","b,2","c\n3"\n' + PLAIN,
    "savetxt.csv": "# a,b,c\n" + PLAIN,
    "pandas-index.csv": FRAME.to_csv(),
    "pandas-index-without-names.csv": pd.DataFrame(X).to_csv(),
    "utf16.tsv": NAMED.replace(",", "\t").encode("utf-16"),
    "latin1.csv": ("größe,b,c\n" + PLAIN).encode("latin1"),
    "node-feat.csv.gz": gzip.compress(PLAIN.encode()),
    "two-members.tsv.gz": b"".join(
        gzip.compress(line.replace(",", "\t").encode()) for line in NAMED.splitlines(True)
    ),
}


def saved(path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


@pytest.mark.parametrize("name", SAME_TABLE)
def test_every_spelling_gives_the_same_table(group, tmp_path, name):
    path = saved(tmp_path / name, SAME_TABLE[name])
    np.testing.assert_array_equal(wm.Table.from_files(path)[:], X, strict=True)
    np.testing.assert_array_equal(wm.Table.from_files(path, dim=3, dtype="float64")[:], X)


@pytest.mark.parametrize(
    ("content", "arguments", "words"),
    [
        ("1,2\n\n\r\n3,x\n", {}, 'line 4, field 2: "x" is no number'),
        ("a,b\r\n1,2\r\n3,\r\n", {}, "line 3, field 2.*missing"),
        ("NA,NA\n1,2\n", {}, "line 1, field 1.*missing"),
        ("1,2\n3\n", {}, "line 2 has 1 fields"),
        ("Features of 2024\n1,2\n", {}, "line 2 has 2 fields"),
        ("1,2\n,\n3,4\n", {}, "line 2 is empty"),
        ("5\n\n6\n", {}, "line 2 is empty"),
        ("\n5\n6\n", {}, "line 1 is empty"),
        ("label\r\n\r\n5\r\n6\r\n", {}, "line 2 is empty"),
        ('y\r\n""\r\n1.0\r\n', {}, "line 2, field 1.*missing"),
        ('y\r\n1.0\r\n""\r\n', {}, "line 3, field 1.*missing"),
        ("id,1,2\n3,4,5\n", {}, "line 1 holds both.*header=True"),
        ("Report,,\n3,4,5\n", {}, "line 1 holds both names and empty fields"),
        ("\n", {}, "neither a header nor a row"),
        ("0,1,2\n0.5,7.0,1.0\n", {}, "line 1 counts from 0.*header=True"),
        ("1,234;5\n", {}, "line 1, field 1.*comma"),
        ("1,5;2\n1.234;3\n", {}, "line 2, field 1.*point"),
        ("1 2 3\n", {}, "line 1.*not blanks"),
        ("7\n7.5\n", {"dtype": "int64"}, "line 2.*no whole number"),
        ("3\nnan\n", {"dtype": "int64"}, "line 2.*no whole number"),
        ("1.23457E+17\n", {"dtype": "int64"}, "line 1.*lost digits"),
        ("5\n300\n", {"dtype": "uint8"}, "line 2 holds 300"),
        ("5\n16777217\n", {}, "line 2.*`dtype`"),
        ("a,a\n1,2\n", {"columns": "a"}, "two columns"),
        ("1,2\n", {"columns": "a"}, "0 to 1"),
        ("1,2\n", {"dim": 3}, "2 columns, not 3"),
    ],
)
def test_the_rest_is_refused_by_line_and_cause(group, tmp_path, content, arguments, words):
    with pytest.raises(wm.InvalidInputError, match=rf"x\.csv: .*{words}"):
        wm.Table.from_files(saved(tmp_path / "x.csv", content), **arguments)


def test_whole_numbers_columns_and_headers(group, tmp_path):
    path = saved(tmp_path / "x.txt", "name,label,9\nann,1e3,1\nbo,7.0,2\ncy,9007199254740993.0,3\n")
    labels = wm.Table.from_files(path, format="csv", columns="label", dtype="int64", dim=0)
    assert labels[:].tolist() == [1000, 7, 2**53 + 1]
    assert wm.Table.from_files(path, format="csv", columns=["9"], header=True)[:].tolist() == [
        [1],
        [2],
        [3],
    ]

    path = saved(tmp_path / "edge.csv", "0,1\n0,5\n")
    with pytest.warns(match="line 1 counts from 0"):
        assert len(wm.Table.from_files(path)) == 2
    assert wm.Table.from_files(path, header=False, columns=[1, 0])[:].tolist() == [[1, 0], [5, 0]]
    assert len(wm.Table.from_files(path, header=True)) == 1


def test_empty_lines_at_the_end_are_no_rows(group, tmp_path):
    with pytest.warns(match="from line 5 on"):
        table = wm.Table.from_files(saved(tmp_path / "x.csv", NAMED + ",,\n,,\n"))
    np.testing.assert_array_equal(table[:], X)
    labels = saved(tmp_path / "y.csv", "\r\nlabel\r\n5\r\n6\r\n\r\n \n\n")
    assert wm.Table.from_files(labels, dim=0)[:].tolist() == [5, 6]


def test_a_cut_gzip_file_is_an_error(group, tmp_path):
    with pytest.raises(wm.FileError, match=r"x\.csv\.gz"):
        wm.Table.from_files(
            saved(tmp_path / "x.csv.gz", gzip.compress(PLAIN.encode() * 1000)[:-10])
        )


@on_ranks("0011")
def test_each_rank_finds_its_rows_in_files_that_are_read_in_turn(group, folder):
    rows = np.random.default_rng(0).integers(10**6, size=(30_000, 3))
    if group.rank == 0:
        for number, part in enumerate(np.split(rows, [1, 1, 17_000])):
            pd.DataFrame(part, columns=list("abc")).to_csv(
                folder / f"p{number}.csv.gz", index=False
            )
            np.savez_compressed(
                folder / f"p{number}.npz", np.asfortranarray(part) if number % 2 else part
            )
    group.barrier()
    for partition in (None, wm.RoundRobin(7)):
        for name in ("p*.csv.gz", "p*.npz"):
            np.testing.assert_array_equal(
                wm.Table.from_files(folder / name, partition=partition)[:], rows
            )
