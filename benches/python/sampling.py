"""Neighbour sampling on one GPU, in wholemem and WholeGraph, from the same seeds.

It prints a line of JSON for each case. A time is the median, by the host's clock, from the call to
the end of its work on the GPU.
"""

import argparse
import contextlib
import statistics
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import pylibwholegraph.torch as wgth
import torch
from measuring import report, require, settle
from one_gpu import start
from power_graphs import SIZES, check_sample, power

import wholemem as wm
import wholemem.wholegraph

GRID = ((512, (15, 10)), (1024, (15, 10, 5)), (8192, (10, 10, 10)))
BATCHES = 48
MANY = 16
HUB = 1_000_000


def median_ms(call: Callable[[Any], Any], arguments: Sequence[Any]) -> float:
    for argument in arguments[:3]:
        call(argument)
    seconds = []
    for argument in arguments:
        torch.cuda.synchronize()
        begin = time.perf_counter()
        call(argument)
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - begin)
    return statistics.median(seconds) * 1e3


class Case:
    """One graph, as both samplers take it."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.nodes = SIZES[name][0]
        in_order = power(name, "cuda")
        self.degrees = torch.bincount(in_order[1], minlength=self.nodes)
        self.offsets = torch.nn.functional.pad(self.degrees.cumsum(0), (1, 0))
        self.sources = in_order[0].int()
        self.weights = torch.rand(len(self.sources), device="cuda").add_(0.01)
        # wholemem gets the edges in no order, so it also sorts them and keeps their ids.
        self.order = torch.randperm(len(self.sources), device="cuda")
        self.edge_index = in_order[:, self.order]
        del in_order
        torch.cuda.empty_cache()

    def seeds(self, size: int) -> list[torch.Tensor]:
        return list(torch.randperm(self.nodes, device="cuda")[: BATCHES * size].split(size))

    @contextlib.contextmanager
    def structure(self, api: Any, location: str, weighted: bool) -> Iterator[Any]:
        """A `GraphStructure` of WholeGraph, or of our stand-in for it."""
        comm = api.get_global_communicator()
        tensors = []
        for values in (self.offsets, self.sources, self.weights)[: 2 + weighted]:
            tensor = api.create_wholememory_tensor(
                comm, "continuous", location, list(values.shape), values.dtype, None
            )
            tensor.get_local_tensor()[0].copy_(values)
            tensors.append(tensor)
        structure = api.GraphStructure()
        structure.set_csr_graph(*tensors[:2])
        if weighted:
            structure.set_edge_attribute("weight", tensors[2])
        settle()
        yield structure
        for tensor in tensors:
            api.destroy_wholememory_tensor(tensor)

    def time_layers(
        self, structure: Any, batches: Sequence[torch.Tensor], fan_out: Sequence[int]
    ) -> float:
        sample = partial(
            structure.multilayer_sample_without_replacement,
            max_neighbors=fan_out,
            weight_name=next(iter(structure.edge_attributes), None),
        )
        narrow = [seeds.int() for seeds in batches]
        nodes, _, offsets, _ = sample(narrow[0])
        for layer, count in enumerate(reversed(fan_out)):
            expected = self.degrees[nodes[layer + 1]].clamp(max=count)
            require(torch.equal(offsets[layer].diff().long(), expected), "WholeGraph's counts")
        return median_ms(sample, narrow)

    def time_ours(
        self, graph: wm.Graph, batches: Sequence[torch.Tensor], fan_out: Sequence[int]
    ) -> dict[str, float]:
        groups = [batches[first : first + MANY] for first in range(0, BATCHES, MANY)] * 2
        checked = [graph.sample(batches[0], fan_out), *graph.sample_many(groups[0], fan_out)[-1:]]
        for sample, seeds in zip(checked, (batches[0], groups[0][-1]), strict=True):
            check_sample(sample, seeds, fan_out, self.edge_index, self.degrees)
        before = graph.stats()
        one = median_ms(partial(graph.sample, num_neighbors=fan_out), batches)
        counts = {name: count - before[name] for name, count in graph.stats().items()}
        return {
            "wholemem": one,
            "many": median_ms(partial(graph.sample_many, num_neighbors=fan_out), groups) / MANY,
            "host_waits": counts["host_waits"] / counts["batches_sampled"],
            "edges": counts["edges_sampled"] / counts["batches_sampled"],
        }

    def time_csc(
        self, graph: wm.Graph, batches: Sequence[torch.Tensor], fan_out: Sequence[int]
    ) -> float:
        sample = graph.sample(batches[0], fan_out)
        given = torch.empty_like(self.order)
        given[self.order] = torch.arange(len(given), device="cuda")
        sample.edge_ids = given[sample.edge_ids]
        check_sample(sample, batches[0], fan_out, self.edge_index, self.degrees)
        return median_ms(partial(graph.sample, num_neighbors=fan_out), batches)

    def compare(self, location: str, weighted: bool) -> None:
        weights = self.weights[self.order] if weighted else None
        graph = wm.Graph.from_edges(self.edge_index, self.nodes, weights, location=location)
        # As WholeGraph gets it. Its edge ids are positions, so its lists are half as long.
        in_order = wm.Graph.from_csc(
            self.offsets,
            self.sources,
            weights=self.weights if weighted else None,
            location=location,
        )
        their_location = "cuda" if location == "device" else "cpu"
        with (
            self.structure(wgth, their_location, weighted) as theirs,
            self.structure(wholemem.wholegraph, their_location, weighted) as stand_in,
        ):
            for size, fan_out in GRID:
                batches = self.seeds(size)
                figures = {
                    "wholegraph": self.time_layers(theirs, batches, fan_out),
                    **self.time_ours(graph, batches, fan_out),
                    "from_csc": self.time_csc(in_order, batches, fan_out),
                    "stand_in": self.time_layers(stand_in, batches[:12], fan_out),
                }
                if not weighted:
                    labor = partial(graph.sample, num_neighbors=fan_out, method="labor")
                    figures["labor"] = median_ms(labor, batches[:12])
                case = {"graph": self.name, "location": location, "weighted": weighted}
                report("sample", {**case, "seeds": size, "fan_out": fan_out}, "ms", figures)
        graph.close()
        in_order.close()

    def time_builds(self) -> None:
        for edges_in, location in (("cuda", "device"), ("cpu", "device"), ("cpu", "host")):
            edge_index = self.edge_index.to(edges_in)
            settle()
            with peak_growth() as growth:
                begin = time.perf_counter()
                graph = wm.Graph.from_edges(edge_index, location=location)
                seconds = time.perf_counter() - begin
            (seeds, *_) = self.seeds(1024)
            check_sample(graph.sample(seeds, [5, 5]), seeds, [5, 5], self.edge_index, self.degrees)
            held = graph.stats()["bytes_held"]
            case = {"graph": self.name, "edges_in": edges_in, "location": location}
            sizes = {"graph_gb": held / 1e9, "beyond_graph_gb": (max(growth) - held) / 1e9}
            report("build", case, "s", {"wholemem": seconds, **sizes})
            graph.close()


def bytes_in_use() -> int:
    """On the GPU, and resident in this process."""
    free, total = torch.cuda.mem_get_info()
    with open("/proc/self/statm") as status:
        return total - free + 4096 * int(status.read().split()[1])


@contextlib.contextmanager
def peak_growth() -> Iterator[list[int]]:
    """Lists how much the memory in use has grown, every few milliseconds."""
    before = bytes_in_use()
    growth = []
    done = threading.Event()

    def watch() -> None:
        while not done.wait(0.005):
            growth.append(bytes_in_use() - before)

    watcher = threading.Thread(target=watch)
    watcher.start()
    yield growth
    done.set()
    watcher.join()
    growth.append(bytes_in_use() - before)


def hubs() -> None:
    """A batch of 1,024 seeds with 16 edges each, with and without one that has a million."""
    targets = torch.cat([torch.zeros(HUB), torch.arange(HUB).repeat(16)]).long().cuda()
    sources = torch.randint_like(targets, 1, HUB)
    weights = torch.rand(len(targets), device="cuda").pow(-2)
    graph = wm.Graph.from_edges((sources, targets), weights=weights.clamp(max=1e30), times=sources)
    times = torch.full((1024,), HUB // 2, device="cuda")
    ways: dict[str, dict[str, Any]] = {
        "uniform": {"weighted": False},
        "weighted": {},
        "temporal": {"weighted": False, "seed_times": times},
        "labor": {"weighted": False, "method": "labor"},
        "hiding": {"weighted": False},
    }
    for way, keywords in ways.items():
        figures = {}
        for name, first in (("without_hub", 1), ("with_hub", 0)):
            seeds = torch.arange(first, first + 1024, device="cuda")
            if way == "hiding":
                keywords["hide"] = (sources[:1024], seeds)
            sample = partial(graph.sample, num_neighbors=[15, 10], **keywords)
            figures[name] = median_ms(sample, [seeds] * 20)
        report("hub", {"way": way}, "ms", figures)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("graphs", nargs="*", default=["large", "dense"], help=", ".join(SIZES))
    names = parser.parse_args().graphs
    start()
    for name in names:
        case = Case(name)
        # This comes first, while the process has no working memory that a build could reuse.
        if name == "large":
            case.time_builds()
        case.compare("device", weighted=False)
        case.compare("device", weighted=True)
        case.compare("host", weighted=False)
        del case
    hubs()


if __name__ == "__main__":
    main()
