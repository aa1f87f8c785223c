"""A training step from Python on one GPU, against torch and WholeGraph: lookup, backward and step.

Every peer gets the same rows, ids and gradients, and its rows are compared at the end.
"""

import argparse
import contextlib
import statistics
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import pylibwholegraph.torch as wgth
import torch
from measuring import (
    WORKLOADS,
    batches,
    host_ms_behind_work,
    report,
    require,
    wall_us,
    zipf_hotness,
)
from one_gpu import MIB, start, wholegraph_copy

import wholemem as wm

LR = 0.01
Step = Callable[[Any], Any]


def in_turns(steps: dict[str, Step], ids: Sequence[torch.Tensor], rounds: int) -> dict[str, float]:
    """Each one's median time for a step in ms. They take turns, since the host's speed drifts."""
    times: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(1 + rounds):
        for name, step in steps.items():
            times[name].append(wall_us(step, ids, passes=1) / 1e3)
    return {name: statistics.median(each[1:]) for name, each in times.items()}


def step_of(
    modules: Sequence[Any], gradients: list[torch.Tensor], finish: Callable[[], Any]
) -> Step:
    """It takes a row of ids for each of `modules`."""

    def step(ids: Any) -> None:
        rows = [module(own) for module, own in zip(modules, ids, strict=True)]
        torch.autograd.backward(rows, gradients)
        finish()

    return step


def step_and_zero(optimizer: torch.optim.Optimizer) -> None:
    optimizer.step()
    optimizer.zero_grad()


def collection_of(weights: list[torch.Tensor]) -> wm.torch.EmbeddingCollection:
    shapes = {str(index): (len(each), each.shape[1]) for index, each in enumerate(weights)}
    collection = wm.torch.EmbeddingCollection(shapes)
    for name, weight in zip(shapes, weights, strict=True):
        embedding, ids = collection.section(name)
        embedding.table[torch.arange(ids.start, ids.stop, device="cuda")] = weight
    return collection


def sgd_case(tables: int, rows: int, dim: int, size: int) -> None:
    weights = [torch.randn(rows, dim, device="cuda") for _ in range(tables)]
    gradients = [torch.randn(size, dim, device="cuda") for _ in range(tables)]
    drawn = batches("zipf", rows, tables * size, 20, "cuda")
    ids: Any = [batch.view(tables, size).unbind() for batch in drawn]

    ours = [wm.torch.Embedding.from_pretrained(each, freeze=False) for each in weights]
    make_plain = partial(torch.nn.Embedding.from_pretrained, freeze=False, sparse=True)
    plain = [make_plain(each.clone()) for each in weights]
    plain_sgd = torch.optim.SGD([each.weight for each in plain], LR)
    steps = {
        "wholemem": step_of(ours, gradients, partial(step_and_zero, wm.torch.SGD(ours, LR))),
        "torch": step_of(plain, gradients, partial(step_and_zero, plain_sgd)),
    }
    last_tables: dict[str, Step] = {"wholemem": ours[-1].table.gather}
    if tables > 1:
        collection = collection_of(weights)
        sgd = wm.torch.SGD(collection, LR)
        names = [str(index) for index in range(tables)]

        def step_collection(batch: Any) -> None:
            found = collection(dict(zip(names, batch, strict=True)))
            torch.autograd.backward(list(found.values()), gradients)
            step_and_zero(sgd)

        steps["collection"] = step_collection
        last_tables["collection"] = lambda batch: collection({names[-1]: batch})[names[-1]]

    with contextlib.ExitStack() as stack:
        peers = [
            stack.enter_context(wholegraph_copy(each, "continuous", "cuda")) for each in weights
        ]
        peer_sgd = wgth.create_wholememory_optimizer(peers, "sgd", {})
        modules = [wgth.WholeMemoryEmbeddingModule(each) for each in peers]
        steps["wholegraph"] = step_of(modules, gradients, partial(peer_sgd.step, LR))
        last_tables["wholegraph"] = peers[-1].gather
        figures = in_turns(steps, ids, rounds=7)
        sample = ids[0][-1]
        expected = plain[-1].weight[sample]
        for name, gather in last_tables.items():
            # torch adds a hot row's thousands of gradients to it one by one, and rounds each time.
            require(torch.allclose(gather(sample), expected, rtol=1e-2, atol=1e-2), name)
    report("training", {"tables": tables, "rows": rows, "dim": dim, "ids": size}, "ms", figures)


def sgd() -> None:
    sgd_case(1, 8 * MIB, 128, 8192)
    sgd_case(1, 8 * MIB, 128, 262_144)
    sgd_case(26, MIB, 64, 8192)


def host_time() -> None:
    embedding = wm.torch.Embedding(MIB, 128)
    gradients = [torch.randn(8192, 128, device="cuda")]
    step = step_of([embedding], gradients, wm.torch.SGD(embedding, LR).step)
    ids = batches("zipf", MIB, 8192, 20, "cuda")
    figures = {"wholemem": host_ms_behind_work(lambda batch: step([batch]), ids, lambda: None)}
    report("host time", {"ranks": 1}, "ms", figures)


def write_back() -> None:
    """A learning cache starts empty, so the first 100 steps are not timed. No batch comes twice."""
    rows, dim, size = 8 * MIB, 128, 262_144
    gradients = [torch.randn(size, dim, device="cuda")]
    caches = {
        "uncached": None,
        "hotness": wm.Cache(0.1, zipf_hotness(rows), write_back=True),
        "learning": wm.Cache(0.1, write_back=True),
    }
    ids = {workload: batches(workload, rows, size, 130, "cuda") for workload in WORKLOADS[::-1]}
    figures: dict[str, dict[str, float]] = {workload: {} for workload in ids}
    expected = None
    for name, cache in caches.items():
        embedding = wm.torch.Embedding(rows, dim, seed=0, location="host", cache=cache)
        step = step_of([embedding], gradients, wm.torch.Adam(embedding, LR).step)
        for workload, own in ids.items():
            with embedding.table.edit():
                pass  # This empties a learning cache.
            for batch in own[:100]:
                step([batch])
            torch.cuda.synchronize()
            timed: Any = [[batch] for batch in own[100:]]
            figures[workload][name] = wall_us(step, timed, passes=1) / 1e3
        found = embedding.table.gather(ids["zipf"][-1])
        expected = found if expected is None else expected
        require(torch.equal(found, expected), name)
        del embedding, step
    for workload, own_figures in figures.items():
        report("write-back", {"optimizer": "adam", "ids": workload}, "ms", own_figures)


def small_scatter() -> None:
    plain = torch.randn(8 * MIB, 128, device="cuda")
    ids = list(torch.randperm(len(plain), device="cuda")[: 500 * 1024].view(500, 1024))
    values = torch.randn(1024, 128, device="cuda")
    waiting = wm.Table.from_array(plain)
    deferred = wm.Table.from_array(plain)
    with wholegraph_copy(plain, "continuous", "cuda") as peer:
        tensor = peer.get_embedding_tensor()
        steps: dict[str, Step] = {
            "wholemem": lambda batch: waiting.scatter(batch, values, unique=True),
            "deferred": lambda batch: deferred.scatter(
                batch, values, unique=True, check="deferred"
            ),
            "wholegraph": lambda batch: tensor.scatter(values, batch),
            "index_copy_": lambda batch: plain.index_copy_(0, batch, values),
        }
        figures = {name: 1e3 * ms for name, ms in in_turns(steps, ids, rounds=15).items()}
        for written in (waiting, deferred, tensor):
            require(torch.equal(written.gather(ids[7]), values), "a scatter")
    report("small scatter", {"dim": 128, "batch": 1024}, "us", figures)


SUITES = {suite.__name__: suite for suite in (sgd, host_time, small_scatter, write_back)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=list(SUITES))
    names = parser.parse_args().suites
    start()
    for name in names:
        SUITES[name]()
        torch.cuda.empty_cache()
    wgth.finalize()


if __name__ == "__main__":
    main()
