"""Processes that exit, fork or spawn while a table is at work."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch_geometric
from ranks import only_gpu, placements, python, resident_mib

import wholemem as wm

PROGRAM = Path(__file__).with_name("exit_program.py")
EXITS = [f"{name}:{stage}" for name in ("prefetch", "daemon") for stage in range(1, 6)] + [
    "exit:3",
    "close:3",
]


def check_late_saves(folder):
    for name in ("thread", "atexit"):
        assert wm.Table.load(folder / name, group=wm.init("cpu"))[3999][99] == 399_999


@pytest.mark.parametrize(
    "scenarios", [EXITS[::2], EXITS[1::2], ["save"], ["fork"]], ids=lambda each: each[0]
)
def test_over_gloo_every_rank_ends_well(device, tmp_path, scenarios):
    assert python(PROGRAM, device, tmp_path, *scenarios).splitlines() == [
        f"{each} [0, 0]" for each in scenarios
    ]
    if scenarios == ["save"]:
        check_late_saves(tmp_path)


@pytest.mark.parametrize("scenario", [*EXITS, "save", "fork"])
def test_under_mpirun_every_rank_ends_well(device, tmp_path, scenario):
    pytest.importorskip("mpi4py")
    if not shutil.which("mpirun"):
        pytest.skip("there is no mpirun")
    launch = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-n", "2"]
    command = [*launch, sys.executable, PROGRAM, device, tmp_path, scenario]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
    if scenario == "save":
        check_late_saves(tmp_path)


def test_a_wait_that_never_ends_does_not_hold_the_exit():
    """gloo leaves one behind when a link breaks in the middle of a message."""
    program = """
import threading, wholemem as wm
wm.init("cpu")
wm._native.Waiters().run(threading.Event().wait)
"""
    assert python("-c", program, timeout=60) == ""


def private_mib():
    return resident_mib("RssAnon")


@only_gpu
@pytest.mark.filterwarnings("ignore")
def test_a_fork_shares_a_pinned_table(group):
    for settings in placements(group)[::2]:
        before = private_mib()
        table = wm.Table((1 << 18, 256), **settings)
        table[[5]] = 7
        assert private_mib() - before < 64
        view = table.local()
        loader = torch.utils.data.DataLoader(
            [5],
            None,
            collate_fn=lambda row, view=view: view[row, 0],
            num_workers=1,
            multiprocessing_context="fork",
        )
        assert list(loader) == [7]


SPAWNED = """
import torch, wholemem as wm
from torch_geometric.data import Data
from torch_geometric.loader import NeighborLoader

def rank_program(rank):
    store = wm.pyg.FeatureStore(group=wm.init("cpu"))
    graph = Data()
    x = torch.arange(16.0).reshape(8, 2)
    store[None, "x", None] = x
    edges = torch.stack([torch.arange(8), torch.arange(8).roll(1)])
    graph.put_edge_index(edges, layout="coo", size=(8, 8))
    seeds = torch.arange(8)
    def batches(**keywords):
        loader = NeighborLoader((store, graph), [2], seeds, batch_size=4, num_workers=1, **keywords)
        return list(loader)
    print([torch.equal(batch.x, x[batch.n_id]) for batch in batches(filter_per_worker=False)])
    try:
        batches()
    except wm.UnsupportedError as error:
        print("filter_per_worker=False" in str(error))

if __name__ == "__main__":
    torch.multiprocessing.spawn(rank_program)
"""


@pytest.mark.skipif(
    not (torch_geometric.typing.WITH_PYG_LIB or torch_geometric.typing.WITH_TORCH_SPARSE),
    reason="NeighborLoader needs pyg-lib or torch-sparse",
)
def test_spawned_workers_sample_for_a_feature_store(tmp_path):
    (tmp_path / "spawned.py").write_text(SPAWNED)
    assert python(tmp_path / "spawned.py") == "[True, True]\nTrue\n"


def test_a_table_says_how_to_become_an_array(group):
    with pytest.raises(wm.Error, match=r"table\[:\]"):
        np.asarray(wm.Table((2, 2)))
