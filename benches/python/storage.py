"""Files and checkpoints beside numpy and plain I/O, with a cold page cache.

It needs 16 GiB of disk.
"""

import argparse
import json
import os
import resource
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt

import wholemem as wm

DIM = 128
BLOCK = 1 << 16


def rows_of(ids: npt.NDArray[Any]) -> npt.NDArray[np.int32]:
    return np.add.outer(ids.astype(np.int32), np.arange(DIM, dtype=np.int32))


def write_npy(path: Path, rows: int) -> None:
    with open(path, "wb") as file:
        np.lib.format.write_array_header_1_0(
            file, {"descr": "<i4", "fortran_order": False, "shape": (rows, DIM)}
        )
        for first in range(0, rows, BLOCK):
            file.write(rows_of(np.arange(first, first + BLOCK)).data)


def cold(
    folder: Path, work: Callable[[], Any], ids: npt.NDArray[Any] | None = None, picks: bool = True
) -> float:
    """The seconds of `work`, which gives a table to pick `ids` from, or else their rows."""
    for path in folder.rglob("*.*"):
        with open(path, "rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    start = time.perf_counter()
    result = work()
    seconds = time.perf_counter() - start
    if ids is not None and not np.array_equal(result[ids] if picks else result, rows_of(ids)):
        raise SystemExit("the rows are wrong")
    return seconds


def report(suite: str, rounds: list[dict[str, float]], **more: float) -> None:
    medians = {
        name: round(statistics.median(each[name] for each in rounds), 3) for name in rounds[0]
    }
    print(json.dumps({"suite": suite, "unit": "s", **medians, **more}), flush=True)


def gather_by_memmap(path: Path, ids: npt.NDArray[Any]) -> Any:
    return np.load(path, "r")[ids]


def gather_from_disk(folder: Path) -> None:
    path = folder / "large.npy"
    rows = (16 << 30) // (4 * DIM)
    write_npy(path, rows)
    table = wm.Table.open(path)
    batches = np.random.default_rng(0).integers(rows, size=(3, 65_536))
    rounds = []
    for ids in batches:
        rounds.append({"wholemem": cold(folder, partial(table.gather, ids), ids, picks=False)})
    # The pages that numpy maps would count too.
    peak_mib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
    for seconds, ids in zip(rounds, batches, strict=True):
        seconds["memmap"] = cold(folder, partial(gather_by_memmap, path, ids), ids, picks=False)
    report("open", rounds, peak_mib=peak_mib)
    path.unlink()


def load_and_save(folder: Path) -> None:
    path = folder / "rows.npy"
    rows = (4 << 30) // (4 * DIM)
    write_npy(path, rows)
    ids = np.random.default_rng(0).integers(rows, size=100_000)
    loads = {"wholemem": lambda: wm.Table.from_files(path), "numpy": lambda: np.load(path)}
    rounds = []
    for _ in range(3):
        rounds.append({name: cold(folder, load, ids) for name, load in loads.items()})
    report("npy", rounds)
    table = wm.Table.from_files(path)
    rounds = []
    path.unlink()

    def write() -> None:
        with open(folder / "plain.bin", "wb") as file:
            file.write(table.local().data)
            os.fsync(file.fileno())

    def read() -> npt.NDArray[Any]:
        return np.fromfile(folder / "plain.bin", "i4").reshape(-1, DIM)

    for _ in range(3):
        rounds.append(
            {
                "save": cold(folder, lambda: table.save(folder / "checkpoint")),
                "plain write": cold(folder, write),
                "load": cold(folder, lambda: wm.Table.load(folder / "checkpoint"), ids),
                "plain read": cold(folder, read, ids),
            }
        )
        for written in folder.rglob("*.*"):
            written.unlink()
    report("checkpoint", rounds)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path, help="on the disk to be measured")
wm.init("cpu")
with tempfile.TemporaryDirectory(dir=parser.parse_args().folder) as name:
    gather_from_disk(Path(name))
    load_and_save(Path(name))
