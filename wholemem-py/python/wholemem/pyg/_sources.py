"""What a loader is given: a `Data` or a `HeteroData`, or a pair of stores."""

import abc
import copy
from collections.abc import Collection, Iterator, Sized
from typing import Any

import torch
import torch_geometric.data
from torch_geometric.data import Data, HeteroData

from .._errors import InvalidInputError, UnsupportedError
from .._graph import Graph
from .._graph_inputs import NO_EDGE_TYPE, NO_NODE_TYPE, EdgeType
from .._group import Group
from ._copies import Copies
from ._feature_store import FeatureStore, as_tensor
from ._graph_store import DrawnBy, GraphStore, edges_of
from ._outputs import Outputs
from ._values import Entry, Lookup, Owner, Stored, Value, as_value, column, count_rows, table_of

# PyG counts the nodes by these, if they are tensors.
_NODE_FEATURES = ("x", "feat", "pos")


def store_of(data: Any, owner: Owner) -> Any:
    """The storage of `data` that holds the attributes of `owner`."""
    return data[owner] if isinstance(data, HeteroData) else data._store


def describe(owner: Owner, name: str) -> str:
    return f"`{name}`" if owner in (NO_NODE_TYPE, NO_EDGE_TYPE) else f"`{name}` of {owner!r}"


def _untyped_owner(name: str, rows: int, nodes: int | None, edges: int) -> Owner | None:
    """Whose rows an attribute has in a graph without types, by PyG's rule."""
    if rows == edges and (rows != nodes or "edge" in name):
        return NO_EDGE_TYPE
    return NO_NODE_TYPE if rows == nodes else None


def _has_items(given: Any) -> bool:
    is_scalar = getattr(given, "shape", None) == ()
    return isinstance(given, Sized) and not isinstance(given, str | dict) and not is_scalar


def _with_index(attr: Any, index: torch.Tensor | None) -> Any:
    attr = copy.copy(attr)
    attr.index = index
    if not attr.is_set("group_name"):
        attr.group_name = None
    return attr


class Source(abc.ABC):
    is_typed: bool

    @abc.abstractmethod
    def entries(self) -> Iterator[Entry]:
        """The attributes of nodes and edges, as they are now."""

    @abc.abstractmethod
    def template(self, outputs: Outputs, left_out: Collection[tuple[Owner, str]]) -> Any:
        """What every batch starts as: all other attributes, but for those that are `left_out`."""

    @abc.abstractmethod
    def build_graph(self, drawn_by: DrawnBy, copies: Copies) -> Graph: ...

    @abc.abstractmethod
    def edges(self, edge_type: EdgeType) -> torch.Tensor: ...

    def groups(self) -> list[Group]:
        """Those of its tables and its graph."""
        tables = (table_of(entry.value) for entry in self.entries())
        return [table.group for table in tables if table is not None]

    def named(self, name: str | None) -> dict[Owner, Value]:
        return {entry.owner: entry.value for entry in self.entries() if entry.name == name}

    def _drawn_values(self, drawn_by: DrawnBy) -> dict[str, dict[Any, Value]]:
        """The weights and times, under the keywords of `Graph.from_edges`."""
        values: dict[str, dict[Any, Value]] = {}
        if drawn_by.weight_attr is not None:
            weights = self.named(drawn_by.weight_attr)
            values["weights"] = {key: weights[key] for key in weights if isinstance(key, tuple)}
            if not values["weights"]:
                raise InvalidInputError(f"`weight_attr`: no edges have {drawn_by.weight_attr!r}")
        if drawn_by.time_attr is not None:
            times = self.named(drawn_by.time_attr)
            of_nodes = {isinstance(owner, str) for owner in times}
            if len(of_nodes) != 1:
                raise InvalidInputError(
                    f"`time_attr`: either nodes or edges must have {drawn_by.time_attr!r}, but "
                    f"{'both' if times else 'neither'} do"
                )
            values["node_times" if True in of_nodes else "times"] = times
        return values

    def _local_graph(
        self, edges: dict[EdgeType, Any], nodes: dict[str, int], drawn_by: DrawnBy, copies: Copies
    ) -> Graph:
        if not edges:
            raise InvalidInputError("the data has no `edge_index`")
        return copies.graph(edges, nodes, self._drawn_values(drawn_by))


class DataSource(Source):
    def __init__(self, data: Any) -> None:
        self._data = data
        self.is_typed = isinstance(data, HeteroData)
        node_types = data.node_types if self.is_typed else [NO_NODE_TYPE]
        self._nodes = {name: self._count_nodes(name) for name in node_types}
        self._edges: dict[EdgeType, Any] = {}
        for name in data.edge_types if self.is_typed else [NO_EDGE_TYPE]:
            store = store_of(data, name)
            for sparse in {"adj", "adj_t"} & set(store):
                raise UnsupportedError(f"{describe(name, sparse)} is sparse: give an `edge_index`")
            if "edge_index" in store:
                self._edges[name] = store["edge_index"]
            for node_type in {name[0], name[2]} - set(node_types):
                raise InvalidInputError(f"give `data[{node_type!r}]` its `num_nodes`")

    def _count_nodes(self, node_type: str) -> int:
        store = store_of(self._data, node_type)
        if "num_nodes" not in store:
            for name in _NODE_FEATURES:
                value = as_value(store.get(name))
                if value is not None:
                    return count_rows(value)
        count = store.num_nodes
        if count is None:
            raise InvalidInputError(f"{describe(node_type, 'num_nodes')} is unknown: set it")
        return int(count)

    def _count_edges(self, edge_type: EdgeType) -> int:
        return len(self._edges[edge_type][0]) if edge_type in self._edges else -1

    def _owner(self, of_store: Owner, name: str, rows: int) -> Owner | None:
        if not self.is_typed:
            edges = self._count_edges(NO_EDGE_TYPE)
            return _untyped_owner(name, rows, self._nodes[NO_NODE_TYPE], edges)
        count = self._nodes[of_store] if isinstance(of_store, str) else self._count_edges(of_store)
        return of_store if rows == count else None

    def entries(self) -> Iterator[Entry]:
        for of_store in [*self._nodes, *(self._edges if self.is_typed else ())]:
            store = store_of(self._data, of_store)
            for name, given in store.items():
                if name not in ("edge_index", "num_nodes"):
                    yield from self._entry(of_store, name, given, store)

    def _entry(self, of_store: Owner, name: str, given: Any, store: Any) -> Iterator[Entry]:
        value = as_value(given)
        if value is None:
            if _has_items(given) and self._owner(of_store, name, len(given)) is not None:
                raise UnsupportedError(
                    f"{describe(of_store, name)} is a {type(given).__name__} with an item for each "
                    "node or edge: make it a tensor of numbers, or take it out of the data"
                )
            return
        is_tensor = isinstance(value, torch.Tensor)
        axis = self._data.__cat_dim__(name, value, store) if is_tensor else 0
        if not isinstance(axis, int):
            return
        rows = count_rows(value, axis)
        owner = self._owner(of_store, name, rows)
        if owner is not None:
            yield Entry(owner, name, value, axis)
        elif not is_tensor:
            raise InvalidInputError(
                f"{describe(of_store, name)} has {rows} rows, which is not one for each node or "
                "edge: check `num_nodes`"
            )

    def template(self, outputs: Outputs, left_out: Collection[tuple[Owner, str]]) -> Any:
        template = copy.copy(self._data)
        for owner, name in [*left_out, *((name, "edge_index") for name in self._edges)]:
            if not self.is_typed or owner in (*template.node_types, *template.edge_types):
                store_of(template, owner)[name] = None
        for store in template.stores:
            for name, given in list(store.items()):
                if isinstance(given, torch.Tensor) and given.device != outputs.device:
                    moved = given.to(outputs.device, non_blocking=not given.is_cuda)
                    store[name] = outputs.adopt((f"the data's `{name}`", store._key), moved)
        return template

    def build_graph(self, drawn_by: DrawnBy, copies: Copies) -> Graph:
        return self._local_graph(self._edges, self._nodes, drawn_by, copies)

    def edges(self, edge_type: EdgeType) -> torch.Tensor:
        if edge_type not in self._edges:
            raise InvalidInputError(f"the data has no edges of the type {edge_type}")
        return as_tensor(self._edges[edge_type])


class StoreSource(Source):
    def __init__(self, features: Any, graphs: Any) -> None:
        self._features = features
        self._graphs = graphs
        self._graph: Graph | None = None
        self.is_typed = any(attr.edge_type is not None for attr in graphs.get_all_edge_attrs())

    def _value(self, attr: Any) -> Value:
        if isinstance(self._features, FeatureStore):
            feature = self._features._find(attr.group_name, attr.attr_name)
            return as_value(feature.embedding) or Stored(feature.table, feature.row_shape)

        def read(ids: torch.Tensor) -> torch.Tensor:
            return as_tensor(self._features.get_tensor(_with_index(attr, ids.cpu())))

        return Lookup(self._features.get_tensor_size(_with_index(attr, None))[0], read)

    def entries(self) -> Iterator[Entry]:
        for attr in self._features.get_all_tensor_attrs():
            value = self._value(attr)
            name = attr.attr_name
            owner = attr.group_name if self.is_typed else self._untyped_owner(name, value)
            if self._graph is None or self._covers(self._graph, owner, name, count_rows(value)):
                yield Entry(owner, name, value)

    def _untyped_owner(self, name: str, value: Value) -> Owner:
        by_name = NO_EDGE_TYPE if "edge" in name else NO_NODE_TYPE
        if self._graph is None:
            return by_name
        nodes = self._graph.num_nodes
        return _untyped_owner(name, count_rows(value), nodes, self._graph.num_edges) or by_name

    def _covers(self, graph: Graph, owner: Owner, name: str, rows: int) -> bool:
        """Whether the graph has `owner`. If so, the attribute must have a row for each."""
        edges = graph.num_edges if self.is_typed else {NO_EDGE_TYPE: graph.num_edges}
        count = {**graph._nodes_by_type, **edges}.get(owner)
        if count is not None and rows != count:
            kind = "nodes, which `size=` in a put can set" if isinstance(owner, str) else "edges"
            raise InvalidInputError(f"{describe(owner, name)} has {rows} rows for {count} {kind}")
        return count is not None

    def groups(self) -> list[Group]:
        own = [self._graphs._group] if isinstance(self._graphs, GraphStore) else []
        return own + super().groups()

    def template(self, outputs: Outputs, left_out: Collection[tuple[Owner, str]]) -> Any:
        assert self._graph is not None
        template = HeteroData() if self.is_typed else Data()
        for node_type in self._graph._nodes_by_type:
            store_of(template, node_type).num_nodes = 0
        return template

    def named(self, name: str | None) -> dict[Owner, Value]:
        found = super().named(name)
        if self.is_typed or self._graph is not None or NO_NODE_TYPE not in found:
            return found
        # Before the graph is built, only its rows can tell that an attribute is the edges'.
        is_of_nodes = count_rows(found[NO_NODE_TYPE]) == self._nodes().get(NO_NODE_TYPE)
        return found if is_of_nodes else {NO_EDGE_TYPE: found[NO_NODE_TYPE]}

    def _nodes(self) -> dict[str, int]:
        """The numbers of nodes that the puts' sizes give, or else the features."""
        nodes: dict[str, int] = {}
        for entry in self.entries():
            if isinstance(entry.owner, str):
                # Without types, one with more rows may be the edges'.
                rows = count_rows(entry.value)
                nodes[entry.owner] = min(rows, nodes.get(entry.owner, rows))
        for attr in self._graphs.get_all_edge_attrs():
            source_type, _, target_type = attr.edge_type or NO_EDGE_TYPE
            if attr.size is not None and None not in attr.size:
                nodes[source_type], nodes[target_type] = attr.size
        return nodes

    def build_graph(self, drawn_by: DrawnBy, copies: Copies) -> Graph:
        if isinstance(self._graphs, GraphStore):
            self._graph = self._own_graph(self._graphs, drawn_by)
            return self._graph
        sources, targets, _ = self._graphs.coo()
        if not self.is_typed:
            sources = {NO_EDGE_TYPE: sources}
            targets = {NO_EDGE_TYPE: targets}
        edges = {name: (sources[name], targets[name]) for name in sources}
        ends = {end for name in edges for end in (name[0], name[2])}
        nodes = {name: count for name, count in self._nodes().items() if name in ends}
        self._graph = self._local_graph(edges, nodes, drawn_by, copies)
        return self._graph

    def _own_graph(self, store: GraphStore, drawn_by: DrawnBy) -> Graph:
        if store._graph is None:
            with store._group._entry:
                values = self._drawn_values(drawn_by)
                nodes = self._nodes()
            rows: dict[Any, slice] = store._own_edge_ids() if values else {}
            columns = {
                keyword: {
                    key: column(each[key], rows.get(key, slice(None))) for key in sorted(each)
                }
                for keyword, each in values.items()
            }
            return store._build(drawn_by, nodes, **columns)
        for argument, name in drawn_by._asdict().items():
            if name and store._drawn_by and getattr(store._drawn_by, argument) != name:
                raise UnsupportedError(
                    f"the store's graph was built without `{argument}={name!r}`: make this loader "
                    "before the others on the store, or give it a store of its own"
                )
        return store._graph

    def edges(self, edge_type: EdgeType) -> torch.Tensor:
        assert self._graph is not None
        if edge_type not in self._graph._edge_types:
            raise InvalidInputError(f"the graph has no edges of the type {edge_type}")
        return torch.stack(edges_of(self._graph, edge_type))


def as_source(data: Any) -> Source:
    if isinstance(data, Data | HeteroData):
        return DataSource(data)
    kinds = (torch_geometric.data.FeatureStore, torch_geometric.data.GraphStore)
    if isinstance(data, tuple | list) and len(data) == 2 and all(map(isinstance, data, kinds)):
        return StoreSource(*data)
    found = type(data).__name__
    if isinstance(data, tuple) and len(data) == 2:
        found = f"({type(data[0]).__name__}, {type(data[1]).__name__})"
    raise InvalidInputError(
        f"`data` must be a Data, a HeteroData or a (FeatureStore, GraphStore) pair, not {found}"
    )
