"""Files and checkpoints beside numpy and plain I/O, with a cold page cache. Needs 16 GiB of disk."""

import argparse
import json
import os
import resource
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt

import wholemem as wm

DIM, BLOCK = 128, 1 << 16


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


def gather_from_disk(folder: Path) -> None:
    path, rows = folder / "large.npy", (16 << 30) // (4 * DIM)
    write_npy(path, rows)
    table, batches = wm.Table.open(path), np.random.default_rng(0).integers(rows, size=(3, 65_536))
    ours = [cold(folder, lambda ids=ids: table[ids], ids, False) for ids in batches]  # type: ignore[misc]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
    theirs = [cold(folder, lambda ids=ids: np.load(path, "r")[ids], ids, False) for ids in batches]  # type: ignore[misc]
    report(
        "open",
        [{"wholemem": a, "memmap": b} for a, b in zip(ours, theirs, strict=True)],
        peak_mib=peak,
    )
    path.unlink()


def load_and_save(folder: Path) -> None:
    path, rows = folder / "rows.npy", (4 << 30) // (4 * DIM)
    write_npy(path, rows)
    ids = np.random.default_rng(0).integers(rows, size=100_000)
    loads = {"wholemem": lambda: wm.Table.from_files(path), "numpy": lambda: np.load(path)}
    report(
        "npy", [{name: cold(folder, load, ids) for name, load in loads.items()} for _ in range(3)]
    )
    table, rounds = wm.Table.from_files(path), []
    path.unlink()

    def write() -> None:
        with open(folder / "plain.bin", "wb") as file:
            file.write(table.local().data)
            os.fsync(file.fileno())

    for _ in range(3):
        rounds.append(
            {
                "save": cold(folder, lambda: table.save(folder / "checkpoint")),
                "plain write": cold(folder, write),
                "load": cold(folder, lambda: wm.Table.load(folder / "checkpoint"), ids),
                "plain read": cold(
                    folder, lambda: np.fromfile(folder / "plain.bin", "i4").reshape(-1, DIM), ids
                ),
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
