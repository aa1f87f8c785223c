"""Calls whose cost could outgrow their work, each in a fresh process. Needs 8 GiB of memory."""

import functools
import gzip
import json
import multiprocessing
import resource
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import wholemem as wm


def resident_mib(field: str) -> float:
    lines = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(lines[field].split()[0]) / 1024


def measured(work: Callable[[], wm.Table], table_mib: float, last: float) -> dict[str, float]:
    """The seconds of `work`, and its peak memory beyond the table that it gives.

    The last element of that table must be `last`.
    """
    wm.init("cpu")
    Path("/proc/self/clear_refs").write_text("5")
    before = resident_mib("VmRSS")
    start = time.perf_counter()
    table = work()
    figures = {
        "s": time.perf_counter() - start,
        "MiB beyond": resident_mib("VmHWM") - before - table_mib,
    }
    if table[len(table) - 1].flat[-1] != last:
        raise SystemExit("the rows are wrong")
    return figures


def fill() -> dict[str, float]:
    def work() -> wm.Table:
        table = wm.Table(1 << 30, dtype="uint8")
        table[:] = 7
        return table

    return measured(work, 1024, 7)


def load(path: Path, rows: np.ndarray[Any, Any], copies: int = 1) -> Callable[[], dict[str, float]]:
    return functools.partial(_load, path, copies * rows.nbytes / 2**20, float(rows[-1, -1]))


def _load(path: Path, table_mib: float, last: float) -> dict[str, float]:
    return measured(lambda: wm.Table.from_files(path), table_mib, last)


def open_parts(folder: Path) -> dict[str, float]:
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
    return measured(lambda: wm.Table.open(folder / "p*.npy"), 0, 1999)


def cached_scatter(rank: int, store: Path, rows: int) -> dict[str, float]:
    import torch.distributed as dist

    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    table = wm.Table(
        rows, dtype="uint8", layout="distributed", cache=wm.Cache(0.1), group=wm.init("cpu")
    )
    seconds = []
    for ids in np.random.default_rng(rank).integers(rows, size=(50, 1024)):
        start = time.perf_counter()
        table[ids] = 1
        seconds.append(time.perf_counter() - start)
    if not table[ids].all():
        raise SystemExit("the rows are wrong")
    return {"ms": 1e3 * statistics.median(seconds)}


def report(case: str, *ranks: Callable[[], dict[str, float]]) -> None:
    """Runs each of `ranks` in a fresh process, and prints the figures of the first."""
    with ProcessPoolExecutor(len(ranks), multiprocessing.get_context("spawn")) as pool:
        futures = [pool.submit(rank) for rank in ranks]
        results = [future.result() for future in futures]
    rounded = {name: round(figure, 2) for name, figure in results[0].items()}
    print(json.dumps({"case": case, **rounded}), flush=True)


def columns(rows: np.ndarray[Any, Any]) -> pa.Table:
    return pa.table({f"f{number}": column for number, column in enumerate(rows.T)})


def report_writes(folder: Path) -> None:
    report("table[:] = 7 on 1 GiB of uint8", fill)
    for count in (10**6, 10**9):
        ranks = [
            functools.partial(cached_scatter, rank, folder / f"store{count}", count)
            for rank in range(2)
        ]
        report(f"a scatter of 1,024 ids to a cached table of {count:.0e} rows", *ranks)


def report_parquet_parts(folder: Path, random: np.random.Generator) -> None:
    rows = random.random((100, 768), "float32")
    parts = folder / "wide.parquet"
    parts.mkdir()
    pq.write_table(columns(rows), parts / "0.parquet")
    for number in range(1, 1000):
        (parts / f"{number}.parquet").hardlink_to(parts / "0.parquet")
    report("1,000 Parquet parts of 768 columns", load(parts, rows, 1000))
    for groups in (8000, 32_000):
        rows = random.random((10 * groups, 4), "float32")
        pq.write_table(columns(rows), folder / "groups.parquet", row_group_size=10)
        report(f"{groups} Parquet row groups", load(folder / "groups.parquet", rows))


def report_formats(folder: Path, random: np.random.Generator) -> None:
    rows = random.integers(10**4, size=(500_000, 128)).astype("float32")
    lists = pa.FixedSizeListArray.from_arrays(rows.ravel(), 128)
    pq.write_table(pa.table({"x": lists}), folder / "lists.parquet")
    report("244 MiB in one Parquet row group of lists", load(folder / "lists.parquet", rows))
    np.savez_compressed(folder / "x.npz", rows)
    report("244 MiB in a compressed .npz", load(folder / "x.npz", rows))
    lines = [",".join(f"{value:.1f}" for value in row) + "\n" for row in rows[-1000:]]
    text = "".join(lines).encode()
    (folder / "x.csv").write_bytes(text * 500)
    report("244 MiB as CSV", load(folder / "x.csv", rows))
    (folder / "x.csv.gz").write_bytes(gzip.compress(text) * 500)
    report("244 MiB as gzipped CSV", load(folder / "x.csv.gz", rows))


def report_opening(folder: Path) -> None:
    for number in range(2000):
        np.save(folder / f"p{number}.npy", [[number]])
    report("opening 2,000 parts with 1,024 descriptors", functools.partial(open_parts, folder))


def main(folder: Path) -> None:
    random = np.random.default_rng(0)
    report_writes(folder)
    report_parquet_parts(folder, random)
    report_formats(folder, random)
    report_opening(folder)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))
