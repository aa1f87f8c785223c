"""Sampling the batches of one epoch."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from .._collective import NO_PEERS
from .._graph import Graph
from .._libraries import current_stream
from .._native import Sampling
from .._sample import Sample
from ._inputs import Inputs, Start
from ._layout import Subgraph, add_reverse_edges, sizes_of
from ._options import Options
from ._order import Division, derive
from ._padding import Sizes, fits


class Recipe(NamedTuple):
    """All that decides a loader's samples, but for the seed and the epoch."""

    graph: Graph
    sampling: Sampling
    inputs: Inputs
    division: Division
    options: Options


class RandomSeeds(NamedTuple):
    own: int
    labor: int
    """It is the same on ranks that share LABOR's draws."""


class Drawn(NamedTuple):
    start: Start
    sample: Sample
    """With its fields by type."""


class Draws:
    """A batch depends on the seed, the epoch and its number, and not on its window."""

    def __init__(self, recipe: Recipe, seeds: RandomSeeds, epoch: int) -> None:
        self._recipe = recipe
        self._key = (seeds.own, epoch)
        self._labor_key = (seeds.labor, epoch)
        self._order = recipe.division.order(*self._key)

    def _start(self, index: int, step: int) -> Start:
        division = self._recipe.division
        positions = self._order[division.places(index)].clone()
        seed = derive(*self._key, "negatives", division.number(step))
        return self._recipe.inputs.start(positions, seed)

    def _seed(self, step: int) -> int:
        options = self._recipe.options
        if options.method == "labor":
            return derive(*self._labor_key, "span", step // options.labor_span)
        return derive(*self._key, "batch", self._recipe.division.number(step))

    def sample(self, indices: Sequence[int], steps: Sequence[int]) -> list[Drawn]:
        """This rank's batches `indices`, drawn as if it took them at those `steps`.

        Collective if the graph needs peers.
        """
        graph = self._recipe.graph
        with graph.group._entry if graph._native.needs_peers() else NO_PEERS:
            starts = list(map(self._start, indices, steps))
            call = graph._new_call()
            batches = [call.batch(each.seeds, each.times, each.hidden) for each in starts]
            seeded = list(zip(batches, map(self._seed, steps), strict=True))
            stream = current_stream(graph.group._gpu)
        graph._native.sample_for_loader(seeded, self._recipe.sampling, call.allocate, stream)
        pairs = zip(starts, call.samples, strict=True)
        return [Drawn(start, sample._by_type()) for start, sample in pairs]

    def subgraph(self, drawn: Drawn, sizes: Sizes | None) -> Subgraph:
        """It is padded to the `sizes`, if it fits them and has the usual number of inputs."""
        start, sample = drawn
        options = self._recipe.options
        pools = options.pool_last_hop is not None
        is_usual = start.size == self._recipe.division.usual_size()
        if sizes is not None and not (is_usual and fits(sizes_of(sample, pools), sizes)):
            sizes = None
        group = self._recipe.graph.group
        subgraph = Subgraph(group, sample, start.size, sizes, pools)
        if options.pad and not subgraph.padded:
            subgraph.add_masks()
        if options.subgraph_type == "bidirectional":
            add_reverse_edges(group, subgraph, sample)
        for (owner, name), value in start.fields.items():
            subgraph.fields[owner, name] = value if name == "input_id" else self._on_device(value)
        return subgraph

    def _on_device(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        return value.to(self._recipe.graph.group.device, non_blocking=True)
