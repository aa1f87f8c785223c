"""Graphs: making them, and their files."""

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
from ._sampler import _Sampler
from ._settings import Settings, group_of, plan
from ._workers import reduce_for_worker

_FOR_GRAPHS = ("layout", "location", "partition", "group")

_Edges = Mapping[EdgeType, Pairs | Csc | InFiles]


class Graph(_Sampler):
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
            planned = plan_graph(group, settings)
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
            planned = plan_graph(group, settings)
        return cls._over(_native.Graph.load(planned, path), group)

    def save(self, folder: PathLike) -> None:
        """Writes a checkpoint, as `Table.save` does. Collective."""
        with self.group._entry:
            path = as_path(folder)
        self._native.save(path)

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


def plan_graph(group: Group, settings: Settings) -> _native.Plan:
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
