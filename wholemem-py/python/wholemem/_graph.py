"""Graphs: making them, and sampling them."""

import json
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self, Unpack

import numpy as np
import numpy.typing as npt

from . import _native
from ._arguments import PathLike, as_flag, as_path, natural
from ._collective import NO_PEERS
from ._errors import InvalidInputError
from ._files import as_files
from ._graph_inputs import (
    NO_EDGE_TYPE,
    NO_NODE_TYPE,
    Csc,
    EdgeType,
    Holder,
    InFiles,
    Pairs,
    by_edge_type,
    by_node_type,
    for_all_or_by_type,
    for_edge_types,
)
from ._group import Group
from ._libraries import current_stream
from ._sample import Call, Draws, Sample, sampling
from ._settings import Settings, group_of, plan
from ._workers import reduce_for_worker

_FOR_GRAPHS = ("layout", "location", "partition", "group")

_Edges = Mapping[EdgeType, Pairs | Csc | InFiles]


class Graph:
    """A graph whose neighbour lists are spread over the ranks of a group. It never changes.

    Every constructor is collective. For a graph with types, give each argument about edges as a
    dict by `(source type, relation, target type)`, and each about nodes as a dict by node type.

    Args:
        num_nodes: By default, as many as have times or offsets, or else up to the greatest that has
            an edge.
        weights: A finite number of 0 or more for each edge.
        times: An integer for each edge.
        node_times: An integer for each node, in place of `times`. An edge has its source's.
        layout: As a table's.
        location: As a table's.
        partition: None for even shares, or each rank's number of nodes.
        group: By default, that of `wholemem.init()`.
    """

    num_nodes: Any
    """In a graph with types, a dict by type, as is `num_edges`."""
    num_edges: Any
    layout: str
    location: str
    group: Group

    def __init__(self) -> None:
        raise InvalidInputError(
            "make a graph with `from_edges`, `from_csc`, `from_files` or `load`"
        )

    @classmethod
    def _over(cls, native: _native.Graph, group: Group) -> Self:
        graph = cls.__new__(cls)
        graph._adopt(native, group)
        return graph

    def _adopt(self, native: _native.Graph, group: Group) -> None:
        nodes = dict(native.node_types())
        edges = {(name[0], name[1], name[2]): count for name, count in native.edge_types()}
        self.num_nodes = nodes.get(NO_NODE_TYPE, dict(nodes))
        self.num_edges = edges.get(NO_EDGE_TYPE, edges)
        self.layout, self.location = native.placement()
        self.group = group
        self._native = native
        self._nodes_by_type = nodes
        self._edge_types = list(edges)
        collective = self.layout in ("distributed", "hierarchy")
        self._read_entry = group._entry if collective else NO_PEERS

    @classmethod
    def _build(
        cls,
        describe: Callable[[Holder], _Edges],
        num_nodes: Any,
        node_times: Any,
        settings: Settings,
    ) -> Self:
        group = group_of(settings)
        with group._entry:
            planned = _plan(group, settings)
            holder = Holder()
            edges = list(describe(holder).items())
            counts = by_node_type(num_nodes, lambda count: natural(count, "`num_nodes`"))
            times = by_node_type(node_times, lambda each: holder.integers(each, "node times"))
            group._await_views()
        return cls._over(_native.Graph(planned, edges, counts, times), group)

    @classmethod
    def from_edges(
        cls,
        edge_index: Any,
        num_nodes: Any = None,
        weights: Any = None,
        times: Any = None,
        local: bool = False,
        *,
        node_times: Any = None,
        **settings: Unpack[Settings],
    ) -> Self:
        """The graph of `edge_index`, which is 2 x E with the sources first.

        Args:
            local: Whether each rank gives only a part of the edges, which may be any. Their ids
                then count through the ranks. Otherwise every rank gives all of them.
        """

        def describe(holder: Holder) -> _Edges:
            indices = by_edge_type(edge_index)
            weights_of = for_edge_types(weights, "weights", indices)
            times_of = for_edge_types(times, "times", indices)
            return {
                name: Pairs(
                    *holder.pairs(index, "`edge_index`"),
                    as_flag(local, "`local`"),
                    *holder.edge_values(weights_of.get(name), times_of.get(name)),
                )
                for name, index in indices.items()
            }

        return cls._build(describe, num_nodes, node_times, settings)

    @classmethod
    def from_csc(
        cls,
        offsets: Any,
        sources: Any,
        *,
        num_nodes: Any = None,
        weights: Any = None,
        times: Any = None,
        node_times: Any = None,
        **settings: Unpack[Settings],
    ) -> Self:
        """The graph in which the edges into node n come from `sources[offsets[n]:offsets[n + 1]]`.

        Every rank gives all edges.
        """

        def describe(holder: Holder) -> _Edges:
            sources_of = by_edge_type(sources)
            offsets_of = for_edge_types(offsets, "offsets", sources_of)
            weights_of = for_edge_types(weights, "weights", sources_of)
            times_of = for_edge_types(times, "times", sources_of)
            if len(offsets_of) < len(sources_of):
                raise InvalidInputError("some of the sources have no offsets")
            return {
                name: Csc(
                    holder.integers(offsets_of[name], "offsets"),
                    holder.integers(sources_of[name], "sources"),
                    *holder.edge_values(weights_of.get(name), times_of.get(name)),
                )
                for name in sources_of
            }

        return cls._build(describe, num_nodes, node_times, settings)

    @classmethod
    def from_files(
        cls,
        paths: PathLike | Sequence[PathLike] | Mapping[EdgeType, Any],
        undirected: bool | Mapping[EdgeType, bool] = False,
        *,
        num_nodes: Any = None,
        weights: Any = None,
        times: Any = None,
        node_times: Any = None,
        columns: Any = None,
        raw_dtype: Any = None,
        format: str | None = None,
        header: bool | None = None,
        **settings: Unpack[Settings],
    ) -> Self:
        """The graph with an edge for each row of the files: its source, and then its target.

        It reads the formats of `Table.from_files`, whose keywords these are, and text such as
        SNAP's. An array of two rows has an edge in each column. Each rank reads a share.

        Args:
            undirected: Adds the reverse of every edge. Of n rows, that of row i has the id n + i.
            weights: The name of the column that holds them, as is `times`.
            columns: The names of the source's and the target's columns, if there are more.
        """
        opened: list[_native.Files] = []

        def describe(holder: Holder) -> _Edges:
            paths_of = by_edge_type(paths)
            weights_of = for_edge_types(weights, "weights", paths_of)
            times_of = for_edge_types(times, "times", paths_of)
            columns_of = for_all_or_by_type(columns, "`columns`", paths_of)
            undirected_of = for_all_or_by_type(undirected, "`undirected`", paths_of)
            edges = {}
            for name, own_paths in paths_of.items():
                if isinstance(columns_of.get(name), set | frozenset):
                    raise InvalidInputError("a set of columns has no order: give a list")
                files = as_files(
                    own_paths,
                    raw_dtype=raw_dtype,
                    columns=columns_of.get(name),
                    format="csv" if format == "txt" else format,
                    header=header,
                )
                opened.append(files)
                edges[name] = InFiles(
                    files,
                    as_flag(undirected_of.get(name), "`undirected`"),
                    _column(weights_of.get(name)),
                    _column(times_of.get(name)),
                )
            return edges

        graph = cls._build(describe, num_nodes, node_times, settings)
        for files in opened:
            for message in files.take_warnings()[:1]:
                warnings.warn(message, stacklevel=2)
        return graph

    @classmethod
    def load(cls, folder: PathLike, **settings: Unpack[Settings]) -> Self:
        """The graph that `save` wrote, on any number of ranks."""
        group = group_of(settings)
        with group._entry:
            path = as_path(folder)
            planned = _plan(group, settings)
        return cls._over(_native.Graph.load(planned, path), group)

    def save(self, folder: PathLike) -> None:
        """Writes a checkpoint, as `Table.save` does. Collective."""
        with self.group._entry:
            path = as_path(folder)
        self._native.save(path)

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

    def _run(self, call: Call, batches: list[Any], settings: _native.Sampling) -> list[Sample]:
        stream = current_stream(self.group._gpu)
        self._native.sample(batches, settings, call.allocate, stream)
        if call.library.needs_wait:
            self.group._await_views()
        return call.samples

    def degrees(self) -> Any:
        """Each node's number of incoming edges, in numpy. Collective, except on mapped layouts.

        In a graph with types, a dict by edge type.
        """
        by_type: dict[EdgeType, npt.NDArray[np.int64]] = {}
        for name in self._edge_types:
            with self._read_entry:
                by_type[name] = np.empty(self._nodes_by_type[name[2]], np.int64)
            self._native.degrees(name, by_type[name])
        return by_type.get(NO_EDGE_TYPE, by_type)

    def stats(self) -> dict[str, int]:
        """This rank's running counts, such as `edges_sampled`, and its `bytes_held`."""
        return dict(json.loads(self._native.stats()))

    def close(self) -> None:
        """Frees the memory. Collective, unlike dropping the graph."""
        self._native.close()

    def __repr__(self) -> str:
        return (
            f"Graph(num_nodes={self.num_nodes}, num_edges={self.num_edges}, "
            f"layout={self.layout!r}, location={self.location!r})"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        refusal = (
            "a graph belongs to its rank, and cannot be pickled or deep-copied: "
            "use `save` to keep it"
        )
        return reduce_for_worker(self, refusal, _read_entry=NO_PEERS)


def _plan(group: Group, settings: Settings) -> _native.Plan:
    for name, value in settings.items():
        if name not in _FOR_GRAPHS and (value is not None or name not in Settings.__annotations__):
            raise InvalidInputError(
                f"a graph has no setting {name!r}: it takes {', '.join(_FOR_GRAPHS)}"
            )
    return plan(group, settings)


def _column(name: Any) -> str | None:
    if name is not None and not isinstance(name, str | int):
        raise InvalidInputError(
            "with files, `weights` and `times` name a column of them, and cannot be "
            f"{type(name).__name__}"
        )
    return None if name is None else str(name)


def _one_for_each(given: Any, what: str, batches: int) -> list[Any]:
    if given is None:
        return [None] * batches
    if not isinstance(given, list | tuple) or len(given) != batches:
        raise InvalidInputError(
            f"{what} must be a list with an entry for each of {batches} batches"
        )
    return list(given)
