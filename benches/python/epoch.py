"""The reference epoch: GraphSAGE on one GPU, fed by wholemem's loader and by WholeGraph.

It prints a line of JSON for each loop. A time is that of whole epochs by the host's clock, for each
batch: the median of three epochs, after one to warm up.
"""

import gc
import itertools
import statistics
import time
from collections.abc import Callable
from typing import Any

import pylibwholegraph.torch as wgth
import torch
from epoch_steps import CLASSES, DIM, FAN_OUT, SEEDS, Inputs, Trainer
from epoch_wholegraph import Loops, copy_of, structure_of
from measuring import gpu_ms, report, require, settle
from one_gpu import start
from power_graphs import SIZES, power
from torch_geometric.data import Data

import wholemem as wm

NODES = SIZES["medium"][0]
BATCHES = 192
EPOCHS = 3
SHARE = 0.1
"""Of the table, for the cache and again for windows."""


def batch_ms(epoch: Callable[[], object]) -> float:
    seconds = []
    for _ in range(1 + EPOCHS):
        torch.cuda.synchronize()
        began = time.perf_counter()
        epoch()
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - began)
    return statistics.median(seconds[1:]) / BATCHES * 1e3


def used_gib() -> float:
    free, total = torch.cuda.mem_get_info()
    return (total - free) / 2**30


def idle_gib() -> float:
    gc.collect()
    torch.cuda.empty_cache()
    settle()
    return used_gib()


def inputs_of(batch: Any) -> Inputs:
    if "layers" in batch:
        layers = batch.layers
    else:
        nodes = list(itertools.accumulate(batch.num_sampled_nodes))
        edges = list(itertools.accumulate(batch.num_sampled_edges))
        layers = [(batch.edge_index[:, : edges[i]], (nodes[i + 1], nodes[i])) for i in (2, 1, 0)]
    return Inputs(batch.x, layers, batch.y[:SEEDS], batch.get("x_pooled"))


class Benchmark:
    def __init__(self) -> None:
        self.edge_index = power("medium", "cuda")
        self.x = torch.randn(NODES, DIM, device="cuda")
        self.y = torch.randint(CLASSES, (NODES,), device="cuda")
        self.seeds = torch.randperm(NODES, device="cuda")[: BATCHES * SEEDS]
        self.structure = structure_of(self.edge_index, NODES)
        # It keeps the one copy of the graph that all loaders share.
        self._first_loader = self.loader(self.x)

    def loader(self, x: Any, **arguments: Any) -> wm.pyg.NeighborLoader:
        data = Data(x=x, y=self.y, edge_index=self.edge_index)
        return wm.pyg.NeighborLoader(data, FAN_OUT, self.seeds, SEEDS, True, **arguments)

    def wholegraph(self, features: str) -> None:
        for loop in ("plain", "tuned"):
            before = idle_gib()
            table = copy_of(self.x, "cuda" if features == "device" else "cpu")
            loops = Loops(self.structure, table, self.y, self.seeds)
            figures = {"batch": batch_ms(getattr(loops, loop))}
            ids, rows = loops.last
            require(torch.equal(rows, self.x[ids]) and loops.trainer.loss.isfinite(), "WholeGraph")
            if features == "host":
                figures["peak_gib"] = used_gib() - before
            if loop == "tuned":
                figures["model_alone"] = self._model_alone(loops.trainer, loops.fixed)
            report("epoch", {"features": features, "loop": f"wholegraph, {loop}"}, "ms", figures)
            wgth.destroy_wholememory_tensor(table)
            del loops, ids, rows

    def _model_alone(self, trainer: Trainer, inputs: Inputs) -> float:
        return gpu_ms(lambda _: trainer.replay(inputs), [self.seeds] * 50)

    def wholemem(
        self, features: str, name: str, encoding: str | None = None, **arguments: Any
    ) -> None:
        before = idle_gib()
        x: Any = self.x
        if features == "host":
            x = wm.Table.from_array(x, location="host", cache=wm.Cache(SHARE), encoding=encoding)
            arguments.setdefault("window_bytes", int(SHARE * NODES * x.row_bytes))
        loader = self.loader(x, **arguments)
        trainer = Trainer()
        eager_steps = 0
        last: Any = None

        def epoch() -> None:
            nonlocal eager_steps, last
            for batch in loader:
                if batch.get("padded"):
                    trainer.replay(inputs_of(batch))
                else:
                    trainer.step(inputs_of(batch))
                    eager_steps += 1
                if batch.get("padded", True):
                    last = batch

        figures = {"batch": batch_ms(epoch), "window": loader.window or 0}
        if features == "host":
            figures["peak_gib"] = used_gib() - before
            batches = (1 + EPOCHS) * BATCHES
            figures["rows_over_pcie"] = x.stats()["rows_fetched_ahead"] / batches
            figures["pcie_alone"] = self._pcie_ms(x, int(figures["rows_over_pcie"]))
        self._verify(last, trainer, exact=encoding is None)
        if arguments.get("pad"):
            figures["unpadded_batches"] = eager_steps
            figures["model_alone"] = self._model_alone(trainer, inputs_of(last))
        report("epoch", {"features": features, "loop": f"wholemem, {name}"}, "ms", figures)

    def _pcie_ms(self, table: wm.Table, rows: int) -> float:
        """The time of one plain copy of that many rows from pinned memory."""
        source = torch.empty(rows * table.row_bytes, dtype=torch.uint8).pin_memory()
        return gpu_ms(torch.empty_like(source, device="cuda").copy_, [source] * 10)

    def _verify(self, batch: Any, trainer: Trainer, exact: bool) -> None:
        nodes = batch.get("node_mask", slice(None))
        edges = batch.get("edge_mask", slice(None))
        rows = batch.x[nodes]
        expected = self.x[batch.n_id[nodes]]
        is_close = torch.allclose(rows, expected, rtol=1 / 15, atol=1e-3)
        require(torch.equal(rows, expected) if exact else is_close, "the rows")
        found = batch.n_id[batch.edge_index[:, edges]]
        require(torch.equal(found, self.edge_index[:, batch.e_id[edges]]), "the edges")
        require(trainer.loss.isfinite(), "the loss")
        if "x_pooled" in batch:
            sources, targets = batch.edge_index[:, edges]
            inner = targets.unique()
            means = torch.zeros_like(batch.x)
            means.index_reduce_(0, targets, batch.x[sources], "mean", include_self=False)
            require(torch.allclose(batch.x_pooled[inner], means[inner], atol=1e-4), "the means")


def main() -> None:
    start()
    torch.backends.cuda.matmul.allow_tf32 = True
    benchmark = Benchmark()
    benchmark.wholegraph("device")
    benchmark.wholemem("device", "plain")
    benchmark.wholemem("device", "replayed", pad=True)
    benchmark.wholemem("device", "replayed, pooled", pad=True, pool_last_hop="mean")
    benchmark.wholegraph("host")
    benchmark.wholemem("host", "plain")
    benchmark.wholemem("host", "replayed, window of 1", pad=True, window=1)
    benchmark.wholemem("host", "replayed", pad=True)
    benchmark.wholemem("host", "replayed, fp8", "fp8", pad=True)
    benchmark.wholemem("host", "replayed, pooled, fp8", "fp8", pad=True, pool_last_hop="mean")
    benchmark.wholemem("host", "replayed, LABOR", pad=True, method="labor")
    wgth.finalize()


if __name__ == "__main__":
    main()
