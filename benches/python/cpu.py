"""wholemem and `index_select` on CPUs, with equal threads. Under torchrun, rank 0 reads shared shards."""

import os
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from measuring import WORKLOADS, batches, report, require

import wholemem as wm

threads = int(os.environ.setdefault("RAYON_NUM_THREADS", str(len(os.sched_getaffinity(0)))))
torch.set_num_threads(threads)
group = wm.init("cpu", progress=False)
for dim in (8, 32, 100, 128, 256, 602):
    torch.manual_seed(0)
    rows, size = (2 << 30) // (4 * dim), min(1 << 20, (128 << 20) // (4 * dim))
    plain = torch.randint(1 << 24, (rows, 1)).float() + torch.arange(dim)
    table, out = wm.Table.from_array(plain), torch.zeros(size, dim)
    calls: dict[str, Callable[..., Any]] = {
        "wholemem": table.gather,
        "index_select": partial(torch.index_select, plain, 0),
    }
    for workload in WORKLOADS if group.rank == 0 else ():
        seconds: dict[str, list[float]] = {name: [] for name in calls}
        # They take turns, so that both meet the same noise.
        for ids in [batches(workload, rows, size, 5, "cpu") for _ in range(5)]:
            for name, call in calls.items():
                out.zero_()
                # torch's threads spin for a while after their last work.
                time.sleep(0.25)
                for batch in ids:
                    start = time.perf_counter()
                    call(batch, out=out)
                    seconds[name].append(time.perf_counter() - start)
                require(torch.equal(out, plain[batch]), name)
        figures = {
            name: out.nbytes / statistics.median(times) / 1e9 for name, times in seconds.items()
        }
        report(
            "cpu",
            {"processes": group.size, "threads": threads, "dim": dim, "ids": workload},
            "GB/s",
            figures,
        )
    table.close()
