"""wholemem, WholeGraph and `index_select` on one GPU, on the same ids. Prints a line of JSON per case."""

import argparse
import contextlib
import multiprocessing
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import pylibwholegraph.torch as wgth
import torch
from measuring import WORKLOADS, batches, gpu_ms, idle_gpu_ms, report, require, settle, zipf_hotness

import wholemem as wm
import wholemem.wholegraph

GIB, MIB = 1 << 30, 1 << 20
DEVICE_COLUMNS, HOST_COLUMNS = (8, 32, 100, 128, 256, 602, 1024, 1433), (32, 100, 128, 602, 1024)
Calls = dict[str, Callable[[torch.Tensor], Any]]


@contextlib.contextmanager
def theirs(
    plain: torch.Tensor, layout: str, location: str, cached: bool = False, api: Any = wgth
) -> Iterator[Any]:
    """A copy of `plain` in WholeGraph."""
    policy = (
        api.create_builtin_cache_policy("local_device", layout, location, "readonly", 0.1)
        if cached
        else None
    )
    comm = api.get_global_communicator()
    embedding = api.create_embedding(
        comm, layout, location, plain.dtype, list(plain.shape), cache_policy=policy
    )
    embedding.get_embedding_tensor().get_local_tensor()[0].copy_(plain)
    settle()
    yield embedding
    api.destroy_embedding(embedding)


def rates(
    calls: Calls, plain: torch.Tensor, ids: list[torch.Tensor], warmup: int = 3
) -> dict[str, float]:
    """GB/s of float32 output for each gather. A batch that has not been timed verifies it."""
    found, size = {}, 4 * len(ids[0]) * plain.shape[1]
    for name, call in calls.items():
        found[name] = size / gpu_ms(call, ids[1:], warmup) / 1e6
        require(torch.equal(call(ids[0]), plain[ids[0]].float()), name)
    return found


def copy_rate(size: int) -> float:
    source, target = torch.randn(2, size // 4, device="cuda")
    return size / gpu_ms(target.copy_, [source] * 13) / 1e6


def device(plain: torch.Tensor, size: int) -> None:
    ours, chunked = (
        wm.Table.from_array(plain, layout=layout) for layout in ("continuous", "chunked")
    )
    with theirs(plain, "continuous", "cuda") as peer:
        tensor, select = peer.get_embedding_tensor(), partial(torch.index_select, plain, 0)
        calls: Calls = {
            "wholemem": ours.gather,
            "chunked": chunked.gather,
            "wholegraph": tensor.gather,
            "index_select": select,
        }
        for workload in WORKLOADS:
            ids, moved = batches(workload, len(plain), size, 19, "cuda"), 4 * size * plain.shape[1]
            figures = rates(calls, plain, ids) | {"copy": copy_rate(moved)}
            figures |= {
                f"{name}, idle": moved / idle_gpu_ms(call, ids) / 1e6
                for name, call in calls.items()
            }
            report("device", {"dim": plain.shape[1], "ids": workload}, "GB/s", figures)


def cast(plain: torch.Tensor, size: int) -> None:
    ids, figures = batches("uniform", len(plain), size, 14, "cuda"), {}
    for name in ("float16", "bfloat16"):
        narrow = plain.to(getattr(torch, name))
        call = partial(wm.Table.from_array(narrow).gather, dtype="float32")
        settle()
        # Six bytes move for each element, where a copy moves eight.
        figures[name] = rates({name: call}, narrow, ids)[name] * 6 / 8 / copy_rate(512 * MIB)
    report("cast", {"dim": plain.shape[1]}, "share of a copy's bytes moved", figures)


def scatter(plain: torch.Tensor, size: int) -> None:
    ours, values = wm.Table.from_array(plain, layout="continuous"), plain[:size].neg()
    ids = list(torch.randperm(len(plain), device="cuda")[: 13 * size].view(13, size))
    with theirs(plain, "continuous", "cuda") as peer:
        tensor, figures = peer.get_embedding_tensor(), {}
        calls: Calls = {
            "wholegraph": partial(tensor.scatter, values),
            "wholemem": partial(ours.scatter, values=values, unique=True, one_sided=True),
            "collective": partial(ours.scatter, values=values, unique=True),
            "no promise": partial(ours.scatter, values=values),
        }
        for name, call in calls.items():
            figures[name] = values.nbytes / gpu_ms(call, ids) / 1e6
            require(
                torch.equal((tensor if name == "wholegraph" else ours).gather(ids[-1]), values),
                name,
            )
            ours[ids[-1]] = 0
        report("scatter", {"dim": plain.shape[1]}, "GB/s", figures)


def small() -> None:
    plain = torch.randn(8 * MIB, 128, device="cuda")
    ids, figures = batches("uniform", len(plain), 1024, 500, "cuda"), {}
    with theirs(plain, "continuous", "cuda") as peer:
        calls: Calls = {
            "wholemem": wm.Table.from_array(plain).gather,
            "hierarchy": wm.Table.from_array(plain, layout="hierarchy").gather,
            "wholegraph": peer.get_embedding_tensor().gather,
            "index_select": partial(torch.index_select, plain, 0),
        }
        for name, call in calls.items():
            require(torch.equal(call(ids[0]), plain[ids[0]]), name)
            seconds = []
            for _ in range(7):
                start = time.perf_counter()
                for batch in ids:
                    call(batch)
                torch.cuda.synchronize()
                seconds.append(time.perf_counter() - start)
            figures[name] = statistics.median(seconds) / len(ids) * 1e6
            figures[f"{name} by events"] = gpu_ms(call, ids) * 1e3
    report("small", {"dim": 128, "batch": 1024}, "us", figures)


def host(plain: torch.Tensor, size: int) -> None:
    ours = wm.Table.from_array(plain, location="host")
    with theirs(plain, "continuous", "cpu") as peer:
        calls: Calls = {"wholemem": ours.gather, "wholegraph": peer.get_embedding_tensor().gather}
        for workload in WORKLOADS:
            figures = rates(calls, plain, batches(workload, len(plain), size, 14, "cuda"))
            report("host", {"dim": plain.shape[1], "ids": workload}, "GB/s", figures)


def cache() -> None:
    plain = torch.randn(8 * MIB, 128, device="cuda")
    caches = {
        "hotness": wm.Cache(0.1, zipf_hotness(len(plain))),
        "learning": wm.Cache(0.1),
        "none": None,
    }
    calls: Calls = {
        name: wm.Table.from_array(plain, location="host", cache=c).gather
        for name, c in caches.items()
    }
    with theirs(plain, "continuous", "cpu", cached=True) as peer:
        for workload in reversed(WORKLOADS):
            ids = batches(workload, len(plain), 128 * MIB // 512, 21, "cuda")
            report(
                "cache",
                {"ids": workload},
                "GB/s",
                rates({**calls, "wholegraph": peer.gather}, plain, ids, 10),
            )


def step() -> None:
    plain, gradients = (
        torch.randn(8 * MIB, 128, device="cuda"),
        torch.randn(MIB, 128, device="cuda"),
    )
    sides = {"wholemem": (wholemem.wholegraph, "continuous"), "wholegraph": (wgth, "continuous")}
    for method in ("sgd", "adam"):
        for workload in WORKLOADS:
            ids, figures, results = batches(workload, len(plain), MIB, 10, "cuda"), {}, []
            for name, (api, layout) in sides.items():
                with theirs(plain, layout, "cuda", api=api) as embedding:
                    api.create_wholememory_optimizer(embedding, method, {})

                    def call(batch: torch.Tensor, embedding: Any = embedding) -> None:
                        embedding.add_gradients(batch, gradients)
                        embedding.apply_gradients(0.01)

                    figures[name] = gpu_ms(call, ids)
                    results.append(embedding.gather(ids[-1]))
            # The sums differ in their order, and Adam magnifies a sum near zero.
            require((results[0] - results[1]).abs().gt(1e-3).float().mean() < 1e-5, method)
            report("step", {"optimizer": method, "ids": workload}, "ms", figures)


def start() -> None:
    """Starts both stores, alone."""
    wgth.init_torch_env(0, 1, 0, 1, "error")
    wm.init("cuda", progress=False)
    torch.manual_seed(0)


# The bytes of the table and of a batch, and the columns.
GRIDS = {
    device: (8 * GIB, 512 * MIB, DEVICE_COLUMNS),
    cast: (8 * GIB, 512 * MIB, (32, 100, 128, 1024)),
    scatter: (8 * GIB, 512 * MIB, DEVICE_COLUMNS),
    host: (4 * GIB, 128 * MIB, HOST_COLUMNS),
}
SUITES: dict[str, Any] = {suite.__name__: suite for suite in (*GRIDS, small, cache, step)}


def run(suite: Any, columns: tuple[int, ...]) -> None:
    start()
    for dim in columns:
        rows, size = (total // (4 * dim) for total in GRIDS[suite][:2])
        suite(torch.randn(rows, dim, device="cuda"), min(4 * MIB, size))
        torch.cuda.empty_cache()
    if not columns:
        suite()
    wgth.finalize()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=list(SUITES))
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload(["torch"])
    for suite in map(SUITES.get, parser.parse_args().suites):
        columns = GRIDS[suite][2] if suite in GRIDS else ()
        # Memory does not all come back from one case to the next with WholeGraph, so a process takes few.
        for first in range(0, len(columns) or 1, 5):
            process = processes.Process(target=run, args=(suite, columns[first : first + 5]))
            process.start()
            process.join()
            if process.exitcode:
                raise SystemExit(process.exitcode)
