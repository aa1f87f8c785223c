"""Samples, and the settings and arrays of the native call that draws them."""

import dataclasses
import operator
import random
from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

from . import _native
from ._arguments import as_flag, as_ids, as_text, natural
from ._dtype import DTYPES
from ._errors import InvalidInputError
from ._graph_inputs import NO_EDGE_TYPE, NO_NODE_TYPE, EdgeType, Holder, by_edge_type, by_node_type
from ._libraries import Library, Raw, library_of

_INT64 = DTYPES["int64"]

Sizes = tuple[list[list[int]], list[list[int]], bool]
"""A batch's nodes by type and hop, its edges likewise, and whether it is disjoint."""

Batch = tuple[list[tuple[str, Raw]], list[tuple[str, Raw]], list[tuple[EdgeType, Raw, Raw]]]
"""The seeds, their times and the hidden edges, each by type."""


@dataclasses.dataclass(slots=True, eq=False)
class Sample:
    """A sampled subgraph, laid out as PyG's. If the graph has types, each field is a dict."""

    nodes: Any
    """The seeds, and then each hop's new nodes in order of first appearance. PyG's `n_id`."""
    edge_index: Any
    """2 x E positions in `nodes`: sources, then targets. Ordered by hop, and then by target."""
    edge_ids: Any
    """Each edge's position among those that the graph was built from. PyG's `e_id`."""
    nodes_per_hop: Any
    """The number of seeds, and then of each hop's new nodes."""
    edges_per_hop: Any
    batch: Any
    """In a disjoint sample, the position of each node's seed. Otherwise None."""

    def _by_type(self) -> "Sample":
        """The same sample with a dict in each field, also if the graph has no types."""
        if isinstance(self.nodes, dict):
            return self
        return Sample(
            nodes={NO_NODE_TYPE: self.nodes},
            edge_index={NO_EDGE_TYPE: self.edge_index},
            edge_ids={NO_EDGE_TYPE: self.edge_ids},
            nodes_per_hop={NO_NODE_TYPE: self.nodes_per_hop},
            edges_per_hop={NO_EDGE_TYPE: self.edges_per_hop},
            batch=None if self.batch is None else {NO_NODE_TYPE: self.batch},
        )


class Draws(TypedDict, total=False):
    """The keyword arguments of `Graph.sample` and `Graph.sample_many` that concern all batches."""

    weighted: bool | None
    temporal: str | None
    disjoint: bool
    batch_number: int


def _fan_out(num_neighbors: Any) -> list[int]:
    try:
        counts = [operator.index(count) for count in num_neighbors]
    except TypeError:
        raise InvalidInputError(
            f"`num_neighbors` must list a whole number for each hop, not {num_neighbors!r}"
        ) from None
    for count in counts:
        if not -(2**63) <= count < 2**63:
            raise InvalidInputError(f"the fan-out {count} exceeds every limit; -1 takes all edges")
    return counts


def sampling(
    num_neighbors: Any, seed: Any, replace: Any, method: Any, draws: Draws
) -> _native.Sampling:
    if draws and (unknown := draws.keys() - Draws.__annotations__.keys()):
        raise InvalidInputError(f"sampling has no argument {min(unknown)!r}")
    if isinstance(num_neighbors, Mapping):
        by_type = [(name, _fan_out(each)) for name, each in by_edge_type(num_neighbors).items()]
        for_all = []
    else:
        by_type = []
        for_all = _fan_out(num_neighbors)
    weighted = draws.get("weighted")
    temporal = draws.get("temporal")
    choices = (
        as_flag(replace, "`replace`"),
        as_text(method, "`method`"),
        None if weighted is None else as_flag(weighted, "`weighted`"),
        None if temporal is None else as_text(temporal, "`temporal`"),
        as_flag(draws.get("disjoint"), "`disjoint`"),
    )
    seed = random.getrandbits(64) if seed is None else natural(seed, "the seed")
    batch_number = natural(draws.get("batch_number", 0), "`batch_number`")
    return _native.Sampling(for_all, by_type, seed, batch_number, choices)


class Call(Holder):
    """The arrays of one call: those that it is given, and those that it fills.

    Args:
        num_nodes: By node type, in the native module's order.
    """

    def __init__(
        self, num_nodes: Mapping[str, int], edge_types: Sequence[EdgeType], gpu: int | None
    ) -> None:
        super().__init__()
        self.samples: list[Sample] = []
        self.library = Library()
        self._like: Any = None
        self._num_nodes = num_nodes
        self._edge_types = edge_types
        self._gpu = gpu

    def batch(self, seeds: Any, times: Any, hide: Any) -> Batch:
        if seeds is None:
            raise InvalidInputError("the seeds are None: a rank without seeds gives an empty list")
        if isinstance(seeds, tuple) and seeds and isinstance(seeds[0], str):
            raise InvalidInputError(f"give seeds of one type as a dict: {{{seeds[0]!r}: ids}}")
        nodes = [(name, self._seeds(name, ids)) for name, ids in by_node_type(seeds, _same)]
        if times is None and hide is None:
            return nodes, [], []
        hidden = [
            (name, *self.pairs(edges, "`hide`")) for name, edges in by_edge_type(hide).items()
        ]
        return nodes, by_node_type(times, lambda each: self.integers(each, "seed times")), hidden

    def _seeds(self, node_type: str, ids: Any) -> Raw:
        library = library_of(ids)
        ids = as_ids(library, ids, self._num_nodes.get(node_type, 0))
        if self._like is None or type(self.library) is Library:
            self.library = library
            self._like = ids
        return self.numbers(ids, "seeds")

    def allocate(self, batches: list[Sizes]) -> list[Raw]:
        """Adds a sample for each of `batches`, and gives their arrays for the native module."""
        outputs: list[Raw] = []

        def empty(*shape: int) -> Any:
            array = self.library.empty(self._like, shape, _INT64, self._gpu)
            held = library_of(array).hold(array)
            self.held.append(held)
            outputs.append(held.raw)
            return array

        for nodes_per_hop, edges_per_hop, disjoint in batches:
            sample = Sample({}, {}, {}, {}, {}, {} if disjoint else None)
            for node_type, counts in zip(self._num_nodes, nodes_per_hop, strict=True):
                sample.nodes_per_hop[node_type] = counts
                sample.nodes[node_type] = empty(sum(counts))
                if disjoint:
                    sample.batch[node_type] = empty(sum(counts))
            for edge_type, counts in zip(self._edge_types, edges_per_hop, strict=True):
                sample.edges_per_hop[edge_type] = counts
                sample.edge_index[edge_type] = empty(2, sum(counts))
                sample.edge_ids[edge_type] = empty(sum(counts))
            is_typed = NO_NODE_TYPE not in self._num_nodes
            self.samples.append(sample if is_typed else _without_types(sample))
        return outputs


def _same(value: Any) -> Any:
    return value


def _without_types(sample: Sample) -> Sample:
    return Sample(
        *sample.nodes.values(),
        *sample.edge_index.values(),
        *sample.edge_ids.values(),
        *sample.nodes_per_hop.values(),
        *sample.edges_per_hop.values(),
        *(sample.batch.values() if sample.batch else [None]),
    )
