"""Runs a test's body in several processes.

`nodes` gives each rank's emulated node, as in "0011".
"""

import importlib
import multiprocessing
import os
import re
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import wholemem as wm

ROOT = Path(__file__).parents[2]
SHARED = Path(os.environ.get("WHOLEMEM_TEST_DATA", ROOT.parent / "shared"))
PATIENCE = 150

processes = multiprocessing.get_context("forkserver")
processes.set_forkserver_preload(["torch", "torch._dynamo", "pytest"])
only_gpu = pytest.mark.parametrize(
    "device",
    [
        pytest.param(
            "cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
        )
    ],
)


def needs_shared(path, what):
    return pytest.mark.skipif(
        not path.exists(),
        reason=f"it needs {what} in {path}: set WHOLEMEM_TEST_DATA to the folder of shared data",
    )


only_cpu = pytest.mark.parametrize("device", ["cpu"])
_pools = {}


def _serve(pipe, rank, nodes, device, store, timeout, backend):
    os.environ.update(WHOLEMEM_NODE_ID=nodes[rank], LOCAL_WORLD_SIZE=str(nodes.count(nodes[rank])))
    os.environ.update({"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {})
    if backend == "nccl":
        os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    torch.set_num_threads(1)
    dist.init_process_group(backend, f"file://{store}", rank=rank, world_size=len(nodes))
    group = wm.init(device, timeout)
    while True:
        module, name, arguments = pipe.recv()
        body = getattr(importlib.import_module(module), name)
        try:
            pipe.send((True, getattr(body, "body", body)(group, *arguments)))
        except BaseException:
            pipe.send((False, f"rank {rank}: {traceback.format_exc()}"))
            group.close()


class Pool:
    def __init__(self, device, nodes, timeout=60, backend="gloo"):
        self.folder = tempfile.TemporaryDirectory()
        self.pipes = []
        self.workers = []
        for rank in range(len(nodes)):
            ours, theirs = processes.Pipe()
            arguments = theirs, rank, nodes, device, f"{self.folder.name}/store", timeout, backend
            self.workers.append(processes.Process(target=_serve, args=arguments))
            self.workers[-1].start()
            self.pipes.append(ours)
            theirs.close()

    def run(self, body, *arguments, absent=()):
        """What `body(group, *arguments)` returns on each rank that is not `absent`."""
        for pipe in self.pipes:
            pipe.send((body.__module__, body.__name__, arguments))
        pipes = [pipe for rank, pipe in enumerate(self.pipes) if rank not in absent]
        outcomes = [
            pipe.recv() if pipe.poll(PATIENCE) else (False, "a rank hangs") for pipe in pipes
        ]
        if failures := [text for passed, text in outcomes if not passed]:
            pytest.fail(
                "\n".join([failures[0], *(text.splitlines()[-1] for text in failures[1:])]),
                pytrace=False,
            )
        return [value for _, value in outcomes]

    def stop(self):
        for worker in self.workers:
            worker.kill()
            worker.join()
        self.folder.cleanup()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()


def run(device, nodes, body, *arguments):
    """As `Pool.run`, in processes that later tests use again."""
    pool = _pools.pop((device, nodes), None) or Pool(device, nodes)
    try:
        results = pool.run(body, *arguments)
    except BaseException:
        pool.stop()
        raise
    _pools[device, nodes] = pool
    return results


def stop_all():
    while _pools:
        _pools.popitem()[1].stop()


def on_ranks(*topologies):
    """Makes a test of `body(group, folder)`, for each back end and topology."""

    def decorate(body):
        @pytest.mark.parametrize("nodes", topologies)
        def test(device, nodes, tmp_path):
            run(device, nodes, body, tmp_path)

        test.body = body
        return test

    return decorate


def placements(group):
    """The settings of every layout and location that the group allows."""
    layouts = ["distributed", "hierarchy"] + ["continuous", "chunked"] * (len(group.nodes) == 1)
    locations = ["host"] + ["device"] * (group.device != "cpu")
    return [
        {"layout": layout, "location": location} for layout in layouts for location in locations
    ]


def resident_mib(field="VmRSS"):
    line = next(
        line
        for line in Path("/proc/self/status").read_text().splitlines()
        if line.startswith(field)
    )
    return int(line.split()[1]) / 1024


def python(*arguments, ranks=1, per_node=None, timeout=300, **keywords):
    """The output of a Python program, alone or under torchrun, which must succeed."""
    command = [sys.executable]
    if ranks > 1:
        node = f'WHOLEMEM_NODE_ID=$((RANK / {per_node or ranks})) exec "$0" "$@"'
        launch = [
            "-m",
            "torch.distributed.run",
            "--nproc-per-node",
            str(ranks),
            "--rdzv-backend",
            "c10d",
        ]
        command += [*launch, "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
        command += ["--no-python", "sh", "-c", node, sys.executable]
    done = subprocess.run(
        [*command, *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=timeout,
        **keywords,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def run_page(page, folder):
    """Runs the Python code of a page of the manual, as one program."""
    code = "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
    assert code and python("-c", f"{code}\nprint('ran')", cwd=folder).endswith("ran\n")
