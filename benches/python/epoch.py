"""How long a GraphSAGE epoch waits for features in host memory, in wholemem and WholeGraph."""

import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from measuring import batches, report, require
from one_gpu import start, wgth, wholegraph_copy

import wholemem as wm

sys.path.append(str(Path(__file__).parents[2] / "wholemem-py" / "examples"))
from graphs import Sage, Sampler

NODES = 10_000_000
DIM = 128
CLASSES = 32
SEEDS = 1024
BATCHES = 100

start()
(popular,) = batches("zipf", NODES, 10 * NODES, 1, "cuda")
edges = torch.stack([torch.randint(NODES, popular.shape, device="cuda"), popular])
sampler = Sampler(torch.cat([edges, edges.flip(0)], 1), NODES)
plain = torch.randn(NODES, DIM, device="cuda")
labels = torch.randint(CLASSES, (SEEDS,), device="cuda")
# The first epoch warms the caches up, and the second, which samples anew, is timed.
seeds = torch.randperm(NODES, device="cuda")[: BATCHES * SEEDS].split(SEEDS)
epochs = [[sampler.two_hops(batch, 15, 10) for batch in seeds] for _ in range(2)]
model = Sage(DIM, 256, CLASSES).cuda()
optimizer = torch.optim.Adam(model.parameters())


Request = Callable[[torch.Tensor], Callable[[], Any]]
"""Takes ids a step before their rows are needed. What it returns is called for the rows."""


class Wait(NamedTuple):
    asked: torch.cuda.Event
    arrived: torch.cuda.Event


def new_event() -> torch.cuda.Event:
    return torch.cuda.Event(enable_timing=True)


def run_epoch(
    name: str, epoch: list[tuple[torch.Tensor, torch.Tensor]], request: Request
) -> dict[str, float]:
    """The milliseconds that it waits for features, and those that it takes in all."""
    waits = [Wait(new_event(), new_event()) for _ in epoch]
    torch.cuda.synchronize()
    began = time.perf_counter()
    pending = None
    for number, (ids, tree) in enumerate(epoch):
        waits[number].asked.record()
        if pending is None:
            pending = request(ids)
        rows = pending()
        if number + 1 < len(epoch):
            next_ids, _ = epoch[number + 1]
            pending = request(next_ids)
        waits[number].arrived.record()
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(rows, tree), labels).backward()
        optimizer.step()
    torch.cuda.synchronize()
    total = (time.perf_counter() - began) * 1e3
    require(torch.equal(rows, plain[ids]), name)
    feature_wait = sum(wait.asked.elapsed_time(wait.arrived) for wait in waits)
    return {"feature_wait": feature_wait, "epoch": total}


def train(name: str, request: Request) -> None:
    warm_up, timed = epochs
    run_epoch(name, warm_up, request)
    figures = run_epoch(name, timed, request)
    last_ids, _ = timed[-1]
    report("epoch", {"store": name, "rows_a_batch": len(last_ids)}, "ms", figures)


train("a tensor on the GPU", lambda ids: partial(plain.index_select, 0, ids))
table = wm.Table.from_array(plain, location="host", cache=wm.Cache(0.1, sampler.degrees))
train("wholemem, cache", lambda ids: partial(table.gather, ids))
train("wholemem, cache and prefetch", lambda ids: table.prefetch(ids).wait)
train(
    "wholemem, cache and prefetch on 16 multiprocessors",
    lambda ids: table.prefetch(ids, multiprocessors=16).wait,
)
table.close()
for layout, cached in (("continuous", False), ("chunked", False), ("continuous", True)):
    with wholegraph_copy(plain, layout, "cpu", cached) as peer:
        name = f"wholegraph, {layout}, cache" if cached else f"wholegraph, {layout}"
        train(name, lambda ids: partial(peer.gather, ids))
wgth.finalize()
