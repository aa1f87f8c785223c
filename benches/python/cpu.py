"""Gathers and pools on CPUs, beside torch's with equal threads.

Under torchrun, rank 0 reads shared shards.
"""

import argparse
import itertools
import os
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from measuring import WORKLOADS, batches, report, require

import wholemem as wm

TABLE_BYTES = 2 << 30
BATCH_BYTES = 128 << 20
Calls = dict[str, Callable[[torch.Tensor], torch.Tensor]]


def rates(
    calls: Calls, workload: str, rows: int, size: int, check: Callable[..., None]
) -> dict[str, float]:
    """Ids a nanosecond for each call. `check` gets a call's name, its ids and its result."""
    seconds: dict[str, list[float]] = {name: [] for name in calls}
    # They take turns, so that all meet the same noise.
    for _ in range(5):
        ids = batches(workload, rows, size, 5, "cpu")
        for name, call in calls.items():
            # torch's threads spin for a while after their last work.
            time.sleep(0.25)
            for batch in ids:
                start = time.perf_counter()
                result = call(batch)
                seconds[name].append(time.perf_counter() - start)
            check(name, ids[-1], result)
    return {name: size / statistics.median(times) / 1e9 for name, times in seconds.items()}


def gather(table: wm.Table, plain: torch.Tensor, case: dict[str, Any]) -> None:
    size = min(1 << 20, BATCH_BYTES // table.row_bytes)
    out = torch.zeros(size, plain.shape[1])

    def copy(ids: torch.Tensor) -> torch.Tensor:
        first = int(ids[-1]) % (len(plain) - size)
        return out.copy_(plain[first : first + size])

    def check(name: str, ids: torch.Tensor, result: torch.Tensor) -> None:
        require(name == "copy" or torch.equal(result, plain[ids]), name)
        out.zero_()

    calls: Calls = {
        "wholemem": partial(table.gather, out=out),
        "index_select": partial(torch.index_select, plain, 0, out=out),
        "copy": copy,
    }
    for workload in WORKLOADS:
        found = rates(calls, workload, len(plain), size, check)
        figures = {name: rate * table.row_bytes for name, rate in found.items()}
        report("cpu", case | {"ids": workload}, "GB/s", figures)


def pool(table: wm.Table, plain: torch.Tensor, case: dict[str, Any]) -> None:
    size = BATCH_BYTES // table.row_bytes // 64 * 64
    for bag, workload in itertools.product((8, 64), WORKLOADS):
        offsets = torch.arange(0, size + 1, bag)
        peer = partial(
            torch.nn.functional.embedding_bag,
            weight=plain,
            offsets=offsets,
            mode="sum",
            include_last_offset=True,
        )

        def check(name: str, ids: torch.Tensor, result: torch.Tensor, bag: int = bag) -> None:
            sums = plain[ids].view(len(result), bag, -1).sum(1, dtype=torch.float32)
            require(torch.allclose(result.float(), sums, rtol=1e-2), name)

        calls: Calls = {"wholemem": partial(table.pool, offsets=offsets), "embedding_bag": peer}
        found = rates(calls, workload, len(plain), size, check)
        figures = {name: rate * table.row_bytes for name, rate in found.items()}
        report("cpu pool", case | {"bag": bag, "ids": workload}, "GB/s", figures)


GATHERED = [(dim, torch.float32) for dim in (8, 32, 33, 50, 64, 100, 128, 256, 602, 1024)]
POOLED = [(32, torch.float32), (50, torch.float32), (128, torch.float32), (128, torch.float16)]
SUITES = {"gather": (gather, GATHERED), "pool": (pool, POOLED)}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--suites", nargs="+", choices=SUITES, default=list(SUITES))
parser.add_argument("--dims", nargs="+", type=int, help="float32 columns, in place of each suite's")
args = parser.parse_args()

cores = len(os.sched_getaffinity(0))
threads = int(os.environ.setdefault("RAYON_NUM_THREADS", str(cores)))
torch.set_num_threads(threads)
group = wm.init("cpu", progress=False)
for name in args.suites:
    suite, shapes = SUITES[name]
    for dim, dtype in [(dim, torch.float32) for dim in args.dims] if args.dims else shapes:
        torch.manual_seed(0)
        rows = TABLE_BYTES // (dtype.itemsize * dim)
        plain = torch.rand(rows, 1, dtype=dtype) + torch.arange(dim, dtype=dtype)
        table = wm.Table.from_array(plain)
        if group.rank == 0:
            case = {"processes": group.size, "threads": threads, "dim": dim}
            suite(table, plain, case | {"dtype": str(table.dtype)})
        table.close()
