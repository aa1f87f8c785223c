"""How long a GraphSAGE epoch waits for features in host memory, with wholemem and with WholeGraph."""

import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from measuring import batches, report, require
from one_gpu import start, theirs, wgth

import wholemem as wm

sys.path.append(str(Path(__file__).parents[2] / "wholemem-py" / "examples"))
from graphs import Sage, Sampler

NODES, DIM, CLASSES, SEEDS, BATCHES = 10_000_000, 128, 32, 1024, 100

start()
(popular,) = batches("zipf", NODES, 10 * NODES, 1, "cuda")
edges = torch.stack([torch.randint(NODES, popular.shape, device="cuda"), popular])
sampler = Sampler(torch.cat([edges, edges.flip(0)], 1), NODES)
plain, labels = (
    torch.randn(NODES, DIM, device="cuda"),
    torch.randint(CLASSES, (SEEDS,), device="cuda"),
)
# The first epoch warms the caches up, and the second, which samples anew, is timed.
seeds = torch.randperm(NODES, device="cuda")[: BATCHES * SEEDS].split(SEEDS)
epochs = [[sampler.two_hops(batch, 15, 10) for batch in seeds] for _ in range(2)]
model = Sage(DIM, 256, CLASSES).cuda()
optimizer = torch.optim.Adam(model.parameters())


def train(name: str, request: Callable[[torch.Tensor], Callable[[], Any]]) -> None:
    """`request(ids)` is called a step before the rows are needed, and what it returns is called then."""
    for epoch in epochs:
        marks = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in epoch]
        torch.cuda.synchronize()
        began, pending = time.perf_counter(), None
        for number, ((ids, tree), (asked, arrived)) in enumerate(zip(epoch, marks, strict=True)):
            asked.record()
            rows = (pending or request(ids))()
            pending = request(epoch[number + 1][0]) if number + 1 < len(epoch) else None
            arrived.record()
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(rows, tree), labels).backward()
            optimizer.step()
        torch.cuda.synchronize()
        total = (time.perf_counter() - began) * 1e3
        require(torch.equal(rows, plain[ids]), name)
    wait = sum(asked.elapsed_time(arrived) for asked, arrived in marks)
    report(
        "epoch",
        {"store": name, "rows_a_batch": len(ids)},
        "ms",
        {"feature_wait": wait, "epoch": total},
    )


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
    with theirs(plain, layout, "cpu", cached) as peer:
        train(f"wholegraph, {layout}{', cache' * cached}", lambda ids: partial(peer.gather, ids))
wgth.finalize()
