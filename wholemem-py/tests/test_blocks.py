"""An error on one rank inside a join or an edit: each rank gets one, and all go on in step."""

import resource
import time

import numpy as np
import pytest
import torch
import torch.distributed as dist
from ranks import Pool, on_ranks, only_cpu, python, resident_mib

import wholemem as wm


def check_in_step(table):
    """Writes that paired off by one would leave rows of different rounds."""
    group = table.group
    for number in range(3):
        table[[group.rank]] = number
        assert table[list(range(group.size))].tolist() == [number] * group.size


def new_table(group):
    return wm.Table(8, layout="hierarchy", group=group)


@on_ranks("00", "0011")
def test_an_exception_inside_a_join_or_an_edit(group, folder):
    table = new_table(group)
    for block in (group.join, table.edit):
        own = group.rank == 1
        with pytest.raises(KeyError if own else wm.InvalidInputError) as caught, block():
            table[[0]]
            if own:
                raise KeyError("a bad batch")
            if group.rank < 2:
                table[[0]]
                pytest.fail("the gather has succeeded without rank 1")
        assert own or (caught.value.rank == 1 and "KeyError: 'a bad batch'" in str(caught.value))
        check_in_step(table)


@on_ranks("01")
def test_calls_fail_until_every_rank_has_left_the_block(group, folder):
    table = new_table(group)
    with pytest.raises((ZeroDivisionError, wm.InvalidInputError)), group.join():
        for _ in range(3 // (1 - group.rank)):
            with pytest.raises(wm.InvalidInputError, match="rank 1 has left the join"):
                table[[0]] = 7
    assert not table[:].any()
    check_in_step(table)


@on_ranks("01")
def test_a_rank_leaves_a_block_while_its_peer_waits_in_torch(group, folder):
    table = new_table(group)
    with pytest.raises((KeyError, wm.InvalidInputError)), group.join():
        if group.rank == 1:
            raise KeyError
        dist.barrier()
    if group.rank == 1:
        dist.barrier()
    check_in_step(table)


@on_ranks("01")
def test_an_exit_that_is_caught_is_told_with_the_next_call(group, folder):
    table = new_table(group)
    with pytest.raises((SystemExit, wm.MismatchError)), table.edit():
        if group.rank == 1:
            raise SystemExit
    check_in_step(table)


@on_ranks("0011")
def test_finished_ranks_keep_serving_after_an_error(group, folder):
    table = wm.Table.from_array(np.arange(8), layout="hierarchy")
    with group.join():
        if group.rank == 3:
            for bad_ids in ([8], "eight"):
                with pytest.raises((wm.OutOfRangeError, wm.InvalidInputError)):
                    table[bad_ids]
            assert table[[0, 7]].tolist() == [0, 7]
    check_in_step(table)


def fill_a_cache_without_memory(group):
    rows = 1 << 16
    cache = wm.Cache(1.0, np.ones(rows))
    table = wm.Table((rows, 256), layout="distributed", cache=cache)
    # A large write leaves the cache to be filled again.
    ids = torch.arange(rows)
    table.scatter_add(ids, torch.ones(256))
    limits = resource.getrlimit(resource.RLIMIT_AS)
    if group.rank == 1:
        resource.setrlimit(resource.RLIMIT_AS, (int(resident_mib("VmSize") + 4) << 20, limits[1]))
    start = time.monotonic()
    with pytest.raises(wm.OutOfMemoryError, match="fill the cache") as caught:
        table[[0]]
    resource.setrlimit(resource.RLIMIT_AS, limits)
    assert caught.value.rank == 1 and time.monotonic() - start < 20
    assert table[[0, rows - 1]].tolist() == [[2.0] * 256] * 2
    assert table.stats()["cache_hits"] == 1


@only_cpu
def test_a_failed_allocation_while_a_cache_fills(device):
    with Pool(device, "01") as pool:
        pool.run(fill_a_cache_without_memory)


UNCAUGHT = """
import time
import torch.distributed as dist
dist.init_process_group("gloo")
import wholemem as wm
group = wm.init("cpu", timeout=100)
table = wm.Table(8, layout="hierarchy")
start = time.monotonic()
if group.rank == 0:
    try:
        with group.join():
            dist.barrier()
    except RuntimeError:
        print("rank 1 was gone in time:", time.monotonic() - start < 30)
else:
    try:
        with group.join():
            raise KeyError
    except KeyError:
        pass
"""


@only_cpu
def test_a_process_that_has_left_a_block_ends_without_its_peers(device, tmp_path):
    (tmp_path / "program.py").write_text(UNCAUGHT)
    assert "gone in time: True" in python(tmp_path / "program.py", ranks=2, per_node=1)
