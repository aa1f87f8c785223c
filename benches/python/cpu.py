"""wholemem and `index_select` on CPUs, with equal threads.

Under torchrun, rank 0 reads shared shards.
"""

import os
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from measuring import WORKLOADS, batches, report, require

import wholemem as wm


def rates(
    table: wm.Table, plain: torch.Tensor, workload: str, out: torch.Tensor
) -> dict[str, float]:
    """GB/s of each gather into `out`."""
    calls: dict[str, Callable[..., Any]] = {
        "wholemem": table.gather,
        "index_select": partial(torch.index_select, plain, 0),
    }
    seconds: dict[str, list[float]] = {name: [] for name in calls}
    rounds = [batches(workload, len(plain), len(out), 5, "cpu") for _ in range(5)]
    # They take turns, so that both meet the same noise.
    for ids in rounds:
        for name, call in calls.items():
            out.zero_()
            # torch's threads spin for a while after their last work.
            time.sleep(0.25)
            for batch in ids:
                start = time.perf_counter()
                call(batch, out=out)
                seconds[name].append(time.perf_counter() - start)
            require(torch.equal(out, plain[ids[-1]]), name)
    return {name: out.nbytes / statistics.median(times) / 1e9 for name, times in seconds.items()}


cores = len(os.sched_getaffinity(0))
threads = int(os.environ.setdefault("RAYON_NUM_THREADS", str(cores)))
torch.set_num_threads(threads)
group = wm.init("cpu", progress=False)
for dim in (8, 32, 100, 128, 256, 602):
    torch.manual_seed(0)
    rows = (2 << 30) // (4 * dim)
    batch_size = min(1 << 20, (128 << 20) // (4 * dim))
    plain = torch.randint(1 << 24, (rows, 1)).float() + torch.arange(dim)
    table = wm.Table.from_array(plain)
    out = torch.zeros(batch_size, dim)
    if group.rank == 0:
        for workload in WORKLOADS:
            case = {"processes": group.size, "threads": threads, "dim": dim, "ids": workload}
            report("cpu", case, "GB/s", rates(table, plain, workload, out))
    table.close()
