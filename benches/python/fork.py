"""A DataLoader's fork beside a table in pinned host memory, and gathers from that table."""

import argparse
import os
import time
from pathlib import Path

import torch
from measuring import WORKLOADS, batches, gpu_ms, report, require

import wholemem as wm

DIM = 128
BATCH = 1 << 18


def machine_mib() -> float:
    """The memory that all processes hold, with their page tables."""
    lines = dict(line.split(":") for line in Path("/proc/meminfo").read_text().splitlines())
    return sum(int(lines[key].split()[0]) for key in ("AnonPages", "Shmem", "PageTables")) / 1024


def fork() -> dict[str, float]:
    # The child lives until the parent has measured its memory.
    read_end, write_end = os.pipe()
    before = machine_mib()
    start = time.perf_counter()
    child = os.fork()
    if child == 0:
        os.read(read_end, 1)
        os._exit(0)
    figures = {"fork s": time.perf_counter() - start, "fork MiB": machine_mib() - before}
    os.write(write_end, b"x")
    os.waitpid(child, 0)
    return figures


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--gib", type=int, default=16)
parser.add_argument(
    "--layouts", nargs="+", default=["continuous", "chunked", "distributed", "hierarchy"]
)
args = parser.parse_args()
rows = (args.gib << 30) // (4 * DIM)
torch.manual_seed(0)
ids = {workload: batches(workload, rows, BATCH, 23, "cuda") for workload in WORKLOADS}
for layout in args.layouts:
    start = time.perf_counter()
    table = wm.Table((rows, DIM), dtype="int32", layout=layout, location="host")
    figures = {"create s": time.perf_counter() - start}
    with table.edit():
        table.local("torch")[:, -1] = torch.arange(rows)
    for workload in WORKLOADS:
        first_batch = ids[workload][0]
        require(torch.equal(table[first_batch][:, -1], first_batch.int()), layout)
        figures[f"{workload} GB/s"] = BATCH * DIM * 4 / gpu_ms(table.gather, ids[workload]) / 1e6
    report("fork", {"layout": layout, "GiB": args.gib}, "as named", figures | fork())
    table.close()
