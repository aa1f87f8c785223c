"""A training step on four ranks, under torchrun.

With a GPU, they share it as one node, and the host's time for a step is measured. On CPUs they pose
as two nodes, and train 26 tables in three ways.
"""

import os
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from measuring import batches, host_ms_behind_work, report, require

import wholemem as wm

TABLES = 26
ROWS = 1 << 20
DIM = 64
BATCH = 8192


def report_slowest(suite: str, case: dict[str, Any], figures: dict[str, float]) -> None:
    # A table with a row for each rank.
    of_ranks = wm.Table.from_local([list(figures.values())])[:]
    if dist.get_rank() == 0:
        report(suite, case, "ms", dict(zip(figures, of_ranks.max(0), strict=True)))


def host_time(group: wm.Group, layout: str) -> float:
    embedding = wm.torch.Embedding.from_table(wm.Table((ROWS, 128), layout=layout))
    optimizer = wm.torch.SGD(embedding, 1.0)
    ids = batches("zipf", ROWS, BATCH, 20, "cuda")
    gradients = torch.ones(BATCH, 128, device="cuda")

    def step(batch: torch.Tensor) -> None:
        embedding(batch).backward(gradients)
        optimizer.step()

    ms = host_ms_behind_work(step, ids, group.barrier)
    total = embedding.table.gather(torch.arange(ROWS, device="cuda"))[:, 0].double().sum()
    require(total == -group.size * len(ids) * BATCH, layout)
    return ms


def many_tables(group: wm.Group) -> None:
    """Rows start as zeros, and gradients are ones, so all three ways end with the same rows."""
    names = [str(index) for index in range(TABLES)]
    first_rows = torch.arange(TABLES)[:, None] * ROWS
    gradients = torch.ones(TABLES, BATCH, DIM)
    drawn = batches("zipf", ROWS, TABLES * BATCH, 23, "cpu")
    ids = [batch.view(TABLES, BATCH) for batch in drawn]

    def measure(model: Any, look_up: Callable[[torch.Tensor], Any]) -> tuple[float, torch.Tensor]:
        optimizer = wm.torch.SGD(model, 1.0)
        seconds = []
        for batch in ids:
            group.barrier()
            start = time.perf_counter()
            rows = look_up(batch)
            torch.autograd.backward(rows, list(gradients) if len(rows) > 1 else [gradients])
            optimizer.step()
            seconds.append(time.perf_counter() - start)
        return statistics.median(seconds[3:]) * 1e3, torch.stack(look_up(ids[0])).detach().flatten()

    def fused() -> tuple[float, torch.Tensor]:
        model = wm.torch.Embedding.from_table(wm.Table((TABLES * ROWS, DIM)))
        return measure(model, lambda batch: [model(batch + first_rows)])

    def collection() -> tuple[float, torch.Tensor]:
        shapes = dict.fromkeys(names, (ROWS, DIM))
        model = wm.torch.EmbeddingCollection(shapes, init=torch.nn.init.zeros_)
        return measure(model, lambda batch: [*model(dict(zip(names, batch, strict=True))).values()])

    def separate() -> tuple[float, torch.Tensor]:
        models = [wm.torch.Embedding.from_table(wm.Table((ROWS, DIM))) for _ in names]
        return measure(models, lambda batch: [m(own) for m, own in zip(models, batch, strict=True)])

    times: dict[str, list[float]] = {}
    expected = None
    for way in (fused, collection, separate) * 3:
        ms, rows = way()
        times.setdefault(way.__name__, []).append(ms)
        expected = rows if expected is None else expected
        require(torch.equal(rows, expected), way.__name__)
    figures = {name: statistics.median(each) for name, each in times.items()}
    report_slowest(
        "many tables", {"emulated_nodes": len(group.nodes), "ranks": group.size}, figures
    )


def main() -> None:
    on_gpu = torch.cuda.is_available()
    rank = int(os.environ["RANK"])
    if not on_gpu:
        os.environ["WHOLEMEM_NODE_ID"] = str(rank // 2)
    dist.init_process_group("gloo")
    torch.manual_seed(rank)
    group = wm.init("cuda:0" if on_gpu else "cpu", progress=False)
    if on_gpu:
        figures = {layout: host_time(group, layout) for layout in ("continuous", "hierarchy")}
        report_slowest("host time", {"ranks": group.size}, figures)
    else:
        many_tables(group)


if __name__ == "__main__":
    main()
