"""What callers pass to build and sample graphs, checked and made compact."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

from . import _native
from ._arguments import as_text, hold_array
from ._errors import InvalidInputError
from ._libraries import Held, Raw, library_of

EdgeType = tuple[str, str, str]

NO_NODE_TYPE = ""
NO_EDGE_TYPE = ("", "", "")
"""What the native module calls the types of a graph that has none."""

Value = TypeVar("Value")


class Pairs(NamedTuple):
    sources: Raw
    targets: Raw
    local: bool
    weights: Raw | None
    times: Raw | None


class Csc(NamedTuple):
    offsets: Raw
    sources: Raw
    weights: Raw | None
    times: Raw | None


class InFiles(NamedTuple):
    files: _native.Files
    undirected: bool
    weights: str | None
    times: str | None


def by_node_type(given: Any, convert: Callable[[Any], Value]) -> list[tuple[str, Value]]:
    """`given` is a dict by node type, or one value for a graph without types, or None."""
    if given is None:
        return []
    if not isinstance(given, Mapping):
        return [(NO_NODE_TYPE, convert(given))]
    return [(as_text(name, "a node type"), convert(value)) for name, value in given.items()]


def by_edge_type(given: Any) -> dict[EdgeType, Any]:
    """As `by_node_type`."""
    if given is None:
        return {}
    if not isinstance(given, Mapping):
        return {NO_EDGE_TYPE: given}
    return {_as_edge_type(name): value for name, value in given.items()}


def _as_edge_type(name: Any) -> EdgeType:
    if not isinstance(name, tuple) or len(name) != 3:
        raise InvalidInputError(
            f"an edge type is a tuple of a source type, a relation and a target type, not {name!r}"
        )
    source, relation, target = (as_text(part, "each part of an edge type") for part in name)
    return source, relation, target


def for_edge_types(given: Any, what: str, edges: Mapping[EdgeType, Any]) -> dict[EdgeType, Any]:
    """As `by_edge_type`, for something that belongs to some of `edges`."""
    values = by_edge_type(given)
    for name in values.keys() - edges.keys():
        if NO_EDGE_TYPE in (name, *edges):
            raise InvalidInputError(f"give both the edges and the {what} by type, or neither")
        raise InvalidInputError(f"there are no edges of the type {name}, which is given {what}")
    return values


def for_all_or_by_type(given: Any, what: str, edges: Mapping[EdgeType, Any]) -> dict[EdgeType, Any]:
    """As `for_edge_types`, but anything other than a dict is for all of `edges`."""
    if isinstance(given, Mapping):
        return for_edge_types(given, what, edges)
    return dict.fromkeys(edges, given)


class Holder:
    """Describes arrays to the native module, and keeps them alive."""

    def __init__(self) -> None:
        self.held: list[Held] = []

    def numbers(self, data: Any, what: str) -> Raw:
        """A list of numbers, which may be a column."""
        held = hold_array(data)
        if len(held.shape) != 1 and tuple(held.shape[1:]) != (1,):
            raise InvalidInputError(
                f"the {what} must have one dimension, not the shape {tuple(held.shape)}"
            )
        self.held.append(held)
        return held.raw

    def integers(self, data: Any, what: str) -> Raw:
        """As `numbers`, of int32 or int64."""
        library = library_of(data)
        array = library.convert(data)
        dtype = library_of(array).dtype(array)
        if dtype not in ("int64", "int32"):
            # An empty list has a float type that nobody chose.
            if ("float" in dtype or dtype == "bool") and 0 not in array.shape:
                raise InvalidInputError(f"the {what} must be integers, not {dtype}")
            array = library_of(array).widen(array)
        return self.numbers(array, what)

    def pairs(self, edge_index: Any, what: str) -> tuple[Raw, Raw]:
        """The sources and the targets of an array of two rows, or of a pair of arrays."""
        if hasattr(edge_index, "columns") or hasattr(edge_index, "tocoo"):
            raise InvalidInputError(
                f"{what} cannot be a {type(edge_index).__name__}: give a pair of arrays, the "
                "sources and the targets"
            )
        if isinstance(edge_index, tuple | list):
            edge_index = edge_index or ([], [])
            shape: tuple[int, ...] = (len(edge_index), -1)
        else:
            edge_index = library_of(edge_index).convert(edge_index)
            shape = tuple(edge_index.shape)
        if len(shape) != 2 or shape[0] != 2:
            found = f"{shape[0]} rows" if len(shape) == 2 else f"the shape {shape}"
            raise InvalidInputError(
                f"{what} must have two rows, the sources and then the targets, but it has {found}: "
                "if it has an edge in each row, transpose it"
            )
        return self.integers(edge_index[0], "sources"), self.integers(edge_index[1], "targets")

    def edge_values(self, weights: Any, times: Any) -> tuple[Raw | None, Raw | None]:
        return (
            None if weights is None else self.numbers(weights, "weights"),
            None if times is None else self.integers(times, "times"),
        )
