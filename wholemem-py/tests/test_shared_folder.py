"""Several jobs save, load and export in one folder. Every table holds one number, so a mix shows.

WHOLEMEM_TEST_ROUNDS sets the rounds of two savers; there are ten times as many loads.
"""

import contextlib
import os
import random
import time

import numpy as np
import pytest
from ranks import Pool, on_ranks, only_cpu, placements, run

import wholemem as wm

ROUNDS = int(os.environ.get("WHOLEMEM_TEST_ROUNDS", 100))
SHAPE = (3000, 8)


def the_number(table):
    rows = table[:]
    assert rows.shape == SHAPE and (rows == rows[0, 0]).all(), np.unique(rows)
    return int(rows[0, 0])


def save_at_the_same_time(group, folder, rounds):
    job = group.split(group.rank)
    draw = random.Random(group.rank + rounds[0])
    refused = 0
    table = wm.Table(SHAPE, group=job)
    for number in rounds:
        table[:] = 2 * number + group.rank
        group.barrier()
        time.sleep(draw.uniform(0, 0.003))
        saved = True
        try:
            table.save(folder)
        except wm.BusyError:
            saved = False
            refused = refused + 1
        savers = wm.Table.from_local([saved], group=group)[:]
        assert the_number(wm.Table.load(folder, group=job)) - 2 * number in np.flatnonzero(savers)
    return refused


@only_cpu
def test_of_two_saves_at_once_one_stays(device, tmp_path):
    rounds = range(ROUNDS)
    refused = [
        run(device, "00", save_at_the_same_time, tmp_path, rounds[at : at + 100])
        for at in rounds[::100]
    ]
    assert np.sum(refused) > 0


def load_during_saves(group, folder, loads):
    job = group.split(min(group.rank, 1))
    seen = set()
    embedding = wm.torch.Embedding.from_table(wm.Table(SHAPE, group=job, layout="distributed"))
    optimizer = wm.torch.Adagrad(embedding)
    if group.rank == 0:
        (folder / "done").unlink(missing_ok=True)
        optimizer.save(folder, extra=0)
    group.barrier()
    number = 0
    while group.rank == 0 and not (folder / "done").exists():
        number += 1
        embedding.table[:] = optimizer.states(embedding)["state_sum"][:] = number
        optimizer.save(folder, extra=number)
    for load in range(loads if group.rank else 0):
        if load % 2:
            seen.add(the_number(wm.Table.load(folder, group=job)))
        else:
            saved = optimizer.load(folder)
            assert (
                saved
                == the_number(embedding.table)
                == the_number(optimizer.states(embedding)["state_sum"])
            )
    if group.rank:
        (folder / "done").touch()
    group.barrier()
    if group.rank == 0:
        optimizer.save(folder)
        assert len(os.listdir(folder)) == 4
    return len(seen)


@only_cpu
def test_every_load_during_saves_gives_one_save(device, tmp_path):
    for _ in range(0, ROUNDS, 100):
        assert run(device, "011", load_during_saves, tmp_path, 10 * min(ROUNDS, 100))[1] > 10


def write_until_killed(group, folder, seed):
    table = wm.Table(SHAPE, layout="hierarchy")
    draw = random.Random(seed)
    writes = [
        (table.save, folder),
        (table.export_npy, folder / "x.npy"),
        (table.export_parts, folder / "x"),
    ]
    while True:
        table[:] = draw.randrange(1 << 20)
        write, path = draw.choice(writes)
        with contextlib.suppress(wm.BusyError):
            write(path)
        (folder / f"running-{seed}").touch()


def write_everything(group, folder):
    table = wm.Table(SHAPE)
    table.save(folder)
    table.export_npy(folder / "x.npy")
    table.export_parts(folder / "x")


def read_everything(folder):
    numbers = {the_number(wm.Table.load(folder))}
    for paths, raw in (
        (folder / "x.npy", {}),
        (folder / "x_part_*", {"dim": SHAPE[1], "dtype": "float32"}),
    ):
        try:
            numbers.add(the_number(wm.Table.from_files(paths, **raw)))
        except wm.FileError as error:
            assert "replaced" in str(error) or "x_part_0_of_2" in str(error)
    return numbers


@only_cpu
def test_killed_jobs_leave_whole_files(group, device, tmp_path):
    run(device, "01", write_everything, tmp_path)
    draw = random.Random(1)
    seen = set()
    for seed in range(0, max(2, ROUNDS // 8), 2):
        with Pool(device, "01") as first, Pool(device, "00") as second:
            for pool, own_seed in ((first, seed), (second, seed + 1)):
                pool.run(write_until_killed, tmp_path, own_seed, absent=(0, 1))
            end = time.monotonic() + 60
            while not all((tmp_path / f"running-{each}").exists() for each in (seed, seed + 1)):
                assert time.monotonic() < end
                seen |= read_everything(tmp_path)
            for _ in range(draw.randrange(5, 30)):
                seen |= read_everything(tmp_path)
        seen |= read_everything(tmp_path)
    run(device, "01", write_everything, tmp_path)
    assert len(seen) > 5 and read_everything(tmp_path) == {0}
    names = [name for name in os.listdir(tmp_path) if not name.startswith(("running", "wholemem"))]
    assert sorted(names) == ["x.npy", "x_part_0_of_2", "x_part_1_of_2"]


def test_what_an_older_export_left_is_not_read_as_rows(group, tmp_path):
    wm.Table(SHAPE).export_parts(tmp_path / "x")
    np.ones(SHAPE, "f4").tofile(tmp_path / "x_part_0_of_1.0123456789abcdef.partial")
    assert (
        the_number(wm.Table.from_files(tmp_path / "x_part_*", dim=SHAPE[1], dtype="float32")) == 0
    )


@on_ranks("0011")
def test_exports_of_several_blocks_from_several_nodes(group, folder):
    rows = np.arange(700_001 * 3, dtype="int32").reshape(-1, 3)
    for partition in (None, [5, 0, 699_990, 6], wm.RoundRobin(1000)):
        table = wm.Table.from_array(rows, partition=partition)
        table.export_npy(folder / "x.npy")
        table.export_parts(folder / "x")
        np.testing.assert_array_equal(np.load(folder / "x.npy"), rows)
        parts = [np.fromfile(folder / f"x_part_{rank}_of_4", "int32") for rank in range(4)]
        np.testing.assert_array_equal(np.concatenate(parts), rows.ravel())


@on_ranks("01")
def test_parts_go_to_each_machines_own_disk(group, folder):
    own = folder / str(group.rank)
    own.mkdir()
    table = wm.Table.from_local(np.full((2, 2), group.rank, "int8"))
    for _ in range(2):
        table.export_parts(own / "x")
    assert [path.read_bytes() for path in own.iterdir()] == [bytes([group.rank] * 4)]
    with pytest.raises(wm.FileError, match="shared folder"):
        table.export_npy(own / "x.npy")


@on_ranks("0011")
def test_ranks_that_would_read_different_things_are_refused(group, folder):
    if group.rank == 0:
        for name, value in (("a", 1), ("copy", 1), ("b", 2)):
            np.save(folder / f"{name}.npy", np.full(SHAPE, value))
        np.savez(folder / "both.npz", a=np.ones(SHAPE), b=np.zeros(SHAPE))
        (folder / "a.csv").write_text("x,y\n1,2\n")
    tables = [wm.Table.from_array(np.full(SHAPE, value)) for value in (1, 2)]
    for name, table in zip("ab", tables, strict=True):
        table.save(folder / name)
    odd = group.rank == 3
    assert the_number(wm.Table.from_files(folder / ("copy.npy" if odd else "a.npy"))) == 1
    for read in (
        lambda: wm.Table.from_files(folder / ("b.npy" if odd else "a.npy")),
        lambda: wm.Table.from_files(folder / "both.npz", columns="ab"[odd]),
        lambda: wm.Table.from_files(folder / "a.csv", columns="xy"[odd]),
        lambda: wm.Table.from_table(tables[odd]),
    ):
        with pytest.raises(wm.MismatchError):
            read()
    with pytest.raises(wm.FileError, match="No such file"):
        wm.Table.load(folder / "ab"[odd])


@on_ranks("0011")
def test_a_copy_is_exact_whatever_its_source_sends(group, folder):
    rows = np.random.default_rng(0).random((400, 3), "float32")
    for settings in placements(group):
        for cache in (None, wm.Cache(0.5), wm.Cache(0.5, np.arange(400))):
            source = wm.Table.from_array(rows, wire="bfloat16", cache=cache, **settings)
            assert not np.array_equal(source[np.arange(400)], rows)
            np.testing.assert_array_equal(
                wm.Table.from_table(source, partition=wm.RoundRobin(7))[:], rows
            )
