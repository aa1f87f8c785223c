"""Compares builds of wholemem on one GPU, to find what a change has made slower.

    python benches/python/builds.py before=SITE after=SITE

Each SITE is a folder into which a wheel has been unpacked. The builds take turns on the same ids.
For each case it prints their median times, and the most that one build's rounds differ.
"""

import argparse
import collections
import json
import os
import statistics
import subprocess
import sys
import time
from functools import partial
from typing import Any

import torch
from measuring import WORKLOADS, batches, gpu_ms, report, require, settle, wall_us

GIB = 1 << 30
MIB = 1 << 20
DEVICE_COLUMNS = (8, 32, 100, 128, 256, 602, 1024, 1433)
NODES = 4


def emit(case: str, microseconds: float) -> None:
    print(json.dumps({"case": case, "us": microseconds}), flush=True)


def grid(wm: Any, location: str, dim: int, table_bytes: int, batch_bytes: int) -> None:
    plain = torch.randn(table_bytes // (4 * dim), dim, device="cuda")
    table = wm.Table.from_array(plain, location=location)
    size = min(4 * MIB, batch_bytes // (4 * dim))
    settle()
    for workload in WORKLOADS:
        ids = batches(workload, len(plain), size, 19, "cuda")
        emit(f"{location} gather, {dim} columns, {workload}", gpu_ms(table.gather, ids) * 1e3)
        require(torch.equal(table.gather(ids[0]), plain[ids[0]]), location)


def small(wm: Any, plain: torch.Tensor) -> None:
    ids = batches("uniform", len(plain), 1024, 300, "cuda")
    table = wm.Table.from_array(plain)
    hierarchy = wm.Table.from_array(plain, layout="hierarchy")
    out = torch.empty(1024, plain.shape[1], device="cuda")
    gathers = {
        "gather": table.gather,
        "gather with out": partial(table.gather, out=out),
        "hierarchy gather": hierarchy.gather,
    }
    for name, gather in gathers.items():
        require(torch.equal(gather(ids[0]), plain[ids[0]]), name)
        emit(f"1,024 ids, {name}", wall_us(gather, ids, passes=15))
    scatter = partial(table.scatter, values=out.fill_(1))
    emit("1,024 ids, scatter", wall_us(scatter, ids, passes=15))
    require(torch.equal(table.gather(ids[-1]), out), "scatter")


def train(embedding: Any, optimizer: Any, gradients: torch.Tensor, ids: torch.Tensor) -> None:
    embedding(ids).backward(gradients)
    optimizer.step()


def steps(wm: Any, plain: torch.Tensor) -> None:
    gradients = torch.randn(MIB, plain.shape[1], device="cuda")
    for method in ("SGD", "Adam"):
        embedding = wm.torch.Embedding.from_table(wm.Table.from_array(plain))
        step = partial(train, embedding, getattr(wm.torch, method)(embedding, 0.01), gradients)
        settle()
        for workload in WORKLOADS:
            ids = batches(workload, len(plain), MIB, 15, "cuda")
            emit(f"{method} step, {workload}", gpu_ms(step, ids) * 1e3)
        require(not torch.equal(embedding.table[ids[-1]], plain[ids[-1]]), method)


def one_gpu(wm: Any) -> None:
    for dim in DEVICE_COLUMNS:
        grid(wm, "device", dim, 8 * GIB, 512 * MIB)
        torch.cuda.empty_cache()
    plain = torch.randn(8 * MIB, 128, device="cuda")
    small(wm, plain)
    steps(wm, plain)


def host(wm: Any) -> None:
    grid(wm, "host", 128, 4 * GIB, 128 * MIB)


def nodes(wm: Any) -> None:
    group = wm.init()
    plain = torch.randn(4 * MIB, 128, device="cuda")
    table = wm.Table.from_array(plain, layout="hierarchy")
    torch.manual_seed(1 + group.rank)
    for workload in WORKLOADS:
        seconds = []
        for ids in batches(workload, len(plain), 65_536, 33, "cuda"):
            torch.cuda.synchronize()
            group.barrier()
            start = time.perf_counter()
            rows = table.gather(ids)
            torch.cuda.synchronize()
            seconds.append(time.perf_counter() - start)
            group.barrier()
            require(torch.equal(rows, plain[ids]), workload)
        medians = wm.Table.from_local([statistics.median(seconds[3:])])[:]
        if group.rank == 0:
            emit(f"{NODES} emulated nodes over NCCL, {workload}", float(medians.max()) * 1e6)


SUITES = {suite.__name__: suite for suite in (one_gpu, host, nodes)}


def measure(suite: str) -> None:
    """Runs in a process that finds one of the builds."""
    import wholemem as wm

    os.environ["WHOLEMEM_NODE_ID"] = os.environ.get("RANK", "0")
    wm.init("cuda", progress=False)
    torch.manual_seed(0)
    SUITES[suite](wm)


def run(suite: str, site: str) -> list[dict[str, Any]]:
    command = [sys.executable]
    if suite == "nodes":
        command += ["-m", "torch.distributed.run", f"--nproc-per-node={NODES}"]
        command += ["--master-addr=127.0.0.1"]
    command += [__file__, "--measure", suite]
    environment = {**os.environ, "PYTHONPATH": os.path.abspath(site)}
    done = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True)
    return [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]


def compare(suite: str, sites: dict[str, str], rounds: int) -> None:
    times: dict[str, dict[str, list[float]]] = collections.defaultdict(dict)
    for _ in range(rounds):
        for build, site in sites.items():
            for line in run(suite, site):
                times[line["case"]].setdefault(build, []).append(line["us"])
    for case, by_build in times.items():
        figures = {build: statistics.median(each) for build, each in by_build.items()}
        figures["spread, %"] = max(100 * (max(each) / min(each) - 1) for each in by_build.values())
        report("builds", {"case": case}, "us", figures)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("builds", nargs="*", metavar="NAME=SITE")
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=list(SUITES))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--measure", choices=SUITES, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure:
        measure(arguments.measure)
        return
    if not arguments.builds or not all("=" in build for build in arguments.builds):
        parser.error("give each build as NAME=SITE")
    sites = dict(build.split("=", 1) for build in arguments.builds)
    for suite in arguments.suites:
        compare(suite, sites, arguments.rounds)


if __name__ == "__main__":
    main()
