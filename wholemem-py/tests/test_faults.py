"""Real processes that die, stop or stay away: over gloo and mpi4py on CPUs, and NCCL on GPUs."""

import os
import random
import shutil
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch
from ranks import Pool, on_ranks, only_cpu, run

import wholemem as wm

TIMEOUT = 6
SEEDS = range(int(os.environ.get("WHOLEMEM_TEST_FAULTS", 4)))


def work_until_it_fails(group, victim, sign, delay):
    """Every row holds its id plus the round, so one that is stale or torn shows."""
    table = wm.Table((4096, 256), layout="hierarchy")
    ids = torch.randperm(4096, device=group.device)
    table[table[ids][:, 0].long()] = 0
    group.barrier()
    if group.rank == victim:
        threading.Timer(delay, os.kill, (os.getpid(), sign)).start()
    with pytest.raises((wm.PeerLostError, wm.DeadlineError)) as caught:
        for number in range(10**6):
            rows = (ids[:, None] + number).float().expand(-1, 256)
            table[ids] = rows
            assert torch.equal(table[ids], rows)
    with pytest.raises(wm.PoisonedError):
        table[ids]
    group.close()
    return caught.value.rank, str(caught.value)


@pytest.mark.parametrize("seed", SEEDS)
def test_every_survivor_learns_of_a_killed_or_stopped_rank(device, seed):
    draw = random.Random(seed)
    victim = draw.randrange(4)
    sign = signal.SIGSTOP if seed % 4 == 3 else signal.SIGKILL
    with Pool(device, "0011", TIMEOUT * (1 if device == "cpu" else 2)) as pool:
        told = pool.run(work_until_it_fails, victim, sign, draw.uniform(0, 0.5), absent=[victim])
    assert all("gather" in text or "scatter" in text for _, text in told)
    assert any(rank == victim for rank, _ in told), told


def run_out_of_batches(group):
    table = wm.Table((8, 2), layout="hierarchy")
    for _ in range([2, 2, 2, 1][group.rank] - 1):
        table[[0]]
    if group.rank < 3:
        with pytest.raises(wm.Error, match=r"(?s)rank 3.*gather|gather.*rank 3") as caught:
            table[[0]]
            table[[0]]
        assert "group.join()" in str(caught.value)
        return type(caught.value).__name__
    table[[0]]


@only_cpu
def test_without_a_join_the_absent_rank_is_named(device):
    with Pool(device, "0011", TIMEOUT) as pool:
        assert "DeadlineError" in pool.run(run_out_of_batches)


def interrupt_a_wait(group):
    if group.rank == 0:
        # A shell's background job starts with the signal ignored.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            group.barrier()
        return "interrupted"


@only_cpu
@pytest.mark.parametrize("nodes", ["00", "01"])
def test_ctrl_c_ends_a_wait_that_holds_no_gil(device, nodes):
    with Pool(device, nodes, 1000) as pool:
        assert pool.run(interrupt_a_wait)[0] == "interrupted"


@on_ranks("0011")
def test_ranks_that_disagree_see_both_sides(group, folder):
    with pytest.raises(wm.MismatchError, match=r"(?s)8.*9|9.*8"):
        wm.Table((8 + group.rank // 3, 2), group=group.duplicate())
    table = wm.Table((8, 2), layout="hierarchy", group=group.duplicate())
    with pytest.raises(wm.MismatchError, match=r"(?s)gather.*scatter|scatter.*gather"):
        table[[0]] if group.rank else table.scatter([0], np.ones((1, 2)))


def mpirun(program, ranks=4):
    pytest.importorskip("mpi4py")
    if not shutil.which("mpirun"):
        pytest.skip("there is no mpirun")
    launch = [
        "mpirun",
        "--allow-run-as-root",
        "--oversubscribe",
        "--bind-to",
        "none",
        "-n",
        str(ranks),
    ]
    start = (
        "import os\n"
        "os.environ['WHOLEMEM_NODE_ID'] = str(int(os.environ['OMPI_COMM_WORLD_RANK']) // 2)\n"
    )
    command = [*launch, sys.executable, "-u", "-c", start + program]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


def test_mpirun_forms_the_group(device):
    done = mpirun(f"""
import numpy as np, wholemem as wm
group = wm.init("{device}")
table = wm.Table.from_array(np.arange(1e6).reshape(-1, 10), layout="hierarchy")
assert (table[::-1][:, 0] == np.arange(0, 1e6, 10)[::-1]).all()
assert table.stats()["rows_from_other_nodes"]
print(f"{{group.nodes}}")
""")
    assert done.returncode == 0 and done.stdout.count("[[0, 1], [2, 3]]") == 4, done.stderr


def test_under_mpirun_a_stopped_rank_ends_the_job():
    done = mpirun(f"""
import signal, wholemem as wm
group = wm.init("cpu", timeout=3)
table = wm.Table((8, 2), layout="hierarchy")
if group.rank == 3:
    os.kill(os.getpid(), {int(signal.SIGSTOP)})
table[[0]]
""")
    assert done.returncode != 0 and "rank 3" in done.stderr and "DeadlineError" in done.stderr, (
        done.stderr
    )


def use_a_subgroup(group):
    import torch.distributed as dist

    odd = dist.new_group([1, 3])
    if group.rank % 2:
        table = wm.Table.from_local([[group.rank]], group=wm.init(group.device, group=odd))
        return table[:].tolist()


def test_a_subgroup_has_tables_of_its_own(device):
    assert run(device, "0011", use_a_subgroup) == [None, [[1], [3]]] * 2
