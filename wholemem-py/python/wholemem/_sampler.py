"""Sampling a graph."""

from collections.abc import Mapping, Sequence
from typing import Any, Unpack

import numpy as np

from ._collective import Entry
from ._errors import InvalidInputError
from ._graph_inputs import EdgeType
from ._group import Group
from ._libraries import current_stream
from ._native import Graph, Sampling
from ._sample import Batch, Call, Draws, Sample, sampling


class _Sampler:
    """The part of `Graph` that samples."""

    group: Group
    _native: Graph
    _nodes_by_type: dict[str, int]
    _edge_types: list[EdgeType]
    _read_entry: Entry

    def sample(
        self,
        seeds: Any,
        num_neighbors: Any,
        seed: int | None = None,
        replace: bool = False,
        method: str = "uniform",
        *,
        seed_times: Any = None,
        hide: Any = None,
        **draws: Unpack[Draws],
    ) -> Sample:
        """Samples the edges that lead to `seeds`, hop by hop, as PyG does.

        Collective, except on mapped layouts. The arrays are of the seeds' library, as a gather's
        rows are.

        Args:
            seeds: Node ids or a mask. In a graph with types, a dict of them.
            num_neighbors: For each hop, the edges to draw for each node: -1 for all. It may be a
                dict by edge type.
            seed: The same seed gives the same sample on any device, layout and number of ranks.
                None takes a new one from Python's `random`.
            replace: Whether an edge may be drawn more than once.
            method: "uniform", or "labor" for LABOR-0.
            seed_times: A time for each seed. No later edge is drawn for it.
            hide: Edges to leave out, as 2 x H sources and targets.
            weighted: Whether to draw by weight. By default, if the graph has weights.
            temporal: "uniform" or "last": which of the edges that are early enough to draw. Without
                `seed_times`, seeds have their nodes' times.
            disjoint: Whether each seed gets a subgraph of its own. Temporal samples always do.
            batch_number: Under one seed, each number has draws of its own, except with LABOR.
        """
        with self._read_entry:
            call = self._new_call()
            batch = call.batch(seeds, seed_times, hide)
            settings = sampling(num_neighbors, seed, replace, method, draws)
        return self._run(call, [batch], settings)[0]

    def sample_many(
        self,
        batches: Sequence[Any],
        num_neighbors: Any,
        seed: int | None = None,
        replace: bool = False,
        method: str = "uniform",
        *,
        seed_times: Sequence[Any] | None = None,
        hide: Sequence[Any] | None = None,
        **draws: Unpack[Draws],
    ) -> list[Sample]:
        """As `sample`, for several batches of seeds at once, which is faster.

        The batches have the numbers from `batch_number` on. `seed_times` and `hide` have an entry
        for each. Ranks may give different numbers of batches.
        """
        with self._read_entry:
            call = self._new_call()
            if isinstance(batches, Mapping) or not np.iterable(batches):
                raise InvalidInputError("`batches` must be a list, with the seeds of each batch")
            batches = list(batches)
            times = _one_for_each(seed_times, "`seed_times`", len(batches))
            hidden = _one_for_each(hide, "`hide`", len(batches))
            described = [call.batch(*each) for each in zip(batches, times, hidden, strict=True)]
            settings = sampling(num_neighbors, seed, replace, method, draws)
        return self._run(call, described, settings)

    def _new_call(self) -> Call:
        return Call(self._nodes_by_type, self._edge_types, self.group._gpu)

    def _run(self, call: Call, batches: list[Batch], settings: Sampling) -> list[Sample]:
        stream = current_stream(self.group._gpu)
        self._native.sample(batches, settings, call.allocate, stream)
        if call.library.needs_wait:
            self.group._await_views()
        return call.samples


def _one_for_each(given: Any, what: str, batches: int) -> list[Any]:
    if given is None:
        return [None] * batches
    if not isinstance(given, list | tuple) or len(given) != batches:
        raise InvalidInputError(
            f"{what} must be a list with an entry for each of {batches} batches"
        )
    return list(given)
