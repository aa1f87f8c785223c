"""What the benchmarks against peers share: ids, clocks and the report."""

import json
import math
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

WORKLOADS = ("uniform", "zipf")
_SPREAD = 2654435761


def batches(workload: str, rows: int, size: int, count: int, device: str) -> list[torch.Tensor]:
    """Different batches of one workload, as `wholemem-bench` defines it."""
    if workload == "uniform":
        return list(torch.randint(rows, (count, size), device=device))
    draws = torch.rand(count, size, dtype=torch.float64, device=device)
    ranks = ((rows + 1) ** draws).long().sub(1).clamp(max=rows - 1)
    return list(ranks * _SPREAD % rows)


def zipf_hotness(rows: int) -> torch.Tensor:
    """How likely each row is in the zipf workload."""
    ranks = torch.arange(rows)
    return torch.zeros(rows).index_add_(0, ranks * _SPREAD % rows, (1 / (ranks + 1)).log1p())


def gpu_ms(
    call: Callable[[torch.Tensor], Any], ids: Sequence[torch.Tensor], warmup: int = 3
) -> float:
    """The median time of `call` by CUDA events, each time on another batch, queued back to back."""
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(len(ids) + 1)]
    torch.cuda.synchronize()
    marks[0].record()
    for batch, mark in zip(ids, marks[1:], strict=True):
        call(batch)
        mark.record()
    torch.cuda.synchronize()
    return statistics.median(marks[i].elapsed_time(marks[i + 1]) for i in range(warmup, len(ids)))


def idle_gpu_ms(call: Callable[[torch.Tensor], Any], ids: Sequence[torch.Tensor]) -> float:
    """As `gpu_ms`, but each call starts on an idle GPU, so its time on the host counts too."""
    return statistics.median(gpu_ms(call, [batch], 0) for batch in ids)


def wall_us(call: Callable[[torch.Tensor], Any], ids: Sequence[torch.Tensor], passes: int) -> float:
    """The time of one call by the host's clock: the median of several passes over all batches."""
    seconds = []
    for _ in range(passes):
        start = time.perf_counter()
        for batch in ids:
            call(batch)
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds) / len(ids) * 1e6


def host_ms_behind_work(
    call: Callable[[torch.Tensor], Any], ids: Sequence[torch.Tensor], meet: Callable[[], Any]
) -> float:
    """The median time for which `call` holds the host, behind 20 ms or more of queued work."""
    seconds = []
    for batch in ids:
        torch.cuda.synchronize()
        meet()
        torch.cuda._sleep(40_000_000)  # cycles, of at most 2 GHz
        start = time.perf_counter()
        call(batch)
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[3:]) * 1e3


def settle() -> None:
    """Waits until the driver has wiped freed memory, which takes an eighth of the bandwidth."""
    torch.cuda.synchronize()
    time.sleep(0.4)


def require(agree: Any, what: str) -> None:
    """Ends the run if the results differ."""
    if not agree:
        raise SystemExit(f"{what}: the results differ")


def report(suite: str, case: dict[str, Any], unit: str, figures: dict[str, float]) -> None:
    """Prints one case, which has been verified, as a line of JSON."""
    rounded = {
        name: float(f"{figure:.4g}") for name, figure in figures.items() if math.isfinite(figure)
    }
    print(json.dumps({"suite": suite, **case, "unit": unit, **rounded}), flush=True)
