"""A rank's own copies of plain tensors, which its loaders share."""

import math
import weakref
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch

from .._errors import InvalidInputError
from .._graph import Graph
from .._graph_inputs import EdgeType
from .._group import Group
from .._settings import Cache, Settings
from .._table import Table
from ._changes import checksum, version
from ._feature_store import drop_misfits
from ._values import Value, column

# A copy goes to the GPU if it takes no more than this share of what is free. The model needs the
# rest.
_SHARE_OF_FREE = 0.5
# A sampled edge's source and id take this much, and so does a weight or a time.
_BYTES_PER_EDGE = 8


class Placement(NamedTuple):
    """Where the user wants a copy. With neither field, any copy will do."""

    location: str | None = None
    cache: Cache | None = None


def _identity(source: Any) -> Hashable:
    """The same for tensors over the same memory."""
    if isinstance(source, tuple) and not hasattr(source, "table"):
        return tuple(map(_identity, source))
    if type(source) is torch.Tensor:
        return source.data_ptr(), source.shape, source.stride(), source.dtype, source.device
    return id(getattr(source, "table", source))


def _terms(cache: Cache | None) -> Hashable:
    return cache and (cache.ratio, cache.bytes, id(cache.hotness), cache.private)


class Copy:
    """A table or a graph. It keeps its sources, so that nothing else gets their identity."""

    def __init__(self, key: Hashable, sources: list[Any], cache: Cache | None, made: Any) -> None:
        self.key = key
        self.sources = sources
        self.cache = cache
        self.made = made
        self._note_sources()

    def _note_sources(self) -> None:
        self._versions: list[int | None] | None = list(map(version, self.sources))
        self._checksums = list(map(checksum, self.sources))

    def is_current(self) -> bool:
        return list(map(version, self.sources)) == self._versions

    def look_for_changes(self) -> None:
        """Reads the sources, for changes that torch has not counted."""
        if self.is_current() and list(map(checksum, self.sources)) != self._checksums:
            self._versions = None

    def suits(self, wanted: Placement) -> bool:
        same_cache = wanted.cache is None or _terms(wanted.cache) == _terms(self.cache)
        return same_cache and wanted.location in (None, self.made.location)

    def refresh(self) -> None:
        """Gives a table the rows that its tensor has now."""
        if not self.is_current():
            self.made[:] = _flat(self.sources[0])
            self._note_sources()


_alive: weakref.WeakSet[Copy] = weakref.WeakSet()


def _flat(rows: torch.Tensor) -> torch.Tensor:
    return rows.detach().reshape(len(rows), math.prod(rows.shape[1:]))


def _are_features(rows: torch.Tensor) -> bool:
    """Labels and masks are small, and each would cost as many reads over PCIe as the features."""
    return math.prod(rows.shape[1:]) > 1


class Copies:
    """Makes or finds the copies of one loader."""

    def __init__(self, group: Group, placement: Placement) -> None:
        if placement.cache is not None and not isinstance(placement.cache, Cache):
            raise InvalidInputError(f"`cache` must be a wholemem.Cache, not {placement.cache!r}")
        if placement.location not in (None, "device", "host"):
            raise InvalidInputError(f"`location` is 'device' or 'host', not {placement.location!r}")
        if placement.cache is not None and placement.location == "device":
            raise InvalidInputError("rows on the device need no `cache`: give only one of the two")
        self.group = group
        self.placement = placement
        self.graph_copy: Copy | None = None
        self.has_features = False
        """Whether some plain tensor has been placed as the user wants."""
        self._checked: weakref.WeakSet[Copy] = weakref.WeakSet()

    def _placement_of(self, rows: torch.Tensor) -> Placement:
        if not _are_features(rows):
            return Placement()
        if self.placement.cache is not None:
            return Placement("host", self.placement.cache)
        return self.placement

    def table_for(self, rows: torch.Tensor) -> Copy | None:
        """None if `rows` are read where they lie."""
        self.has_features |= _are_features(rows)
        return self._table(rows) if self._needs_copy(rows) else None

    def _needs_copy(self, rows: torch.Tensor) -> bool:
        own_location = "host" if self.group._gpu is None else "device"
        return (
            rows.device != torch.device(self.group.device)
            or not rows.is_contiguous()
            or self._placement_of(rows).location not in (None, own_location)
        )

    def _table(self, rows: torch.Tensor) -> Copy:
        wanted = self._placement_of(rows)

        def make(location: str) -> Table:
            settings: Settings = {"group": self.group, "location": location, "cache": wanted.cache}
            drop_misfits(settings, len(rows))
            return Table.from_array(_flat(rows), **settings)

        key = (self.group, _identity(rows))
        return self._find(key, wanted) or self._make(key, [rows], wanted, rows.nbytes, make)

    def graph(
        self, edges: dict[EdgeType, Any], nodes: dict[str, int], values: dict[str, dict[Any, Value]]
    ) -> Graph:
        """`values` has the weights and times, under the keywords of `Graph.from_edges`."""
        named: list[tuple[Hashable, Any]] = list(edges.items())
        for keyword, by_owner in values.items():
            named += [((keyword, owner), value) for owner, value in by_owner.items()]
        identities = tuple((name, _identity(source)) for name, source in named)
        key = (self.group, tuple(nodes.items()), identities)
        wanted = Placement(self.placement.location)

        def make(location: str) -> Graph:
            columns: dict[str, Any] = {
                keyword: {owner: column(value) for owner, value in by_owner.items()}
                for keyword, by_owner in values.items()
            }
            return Graph.from_edges(
                edges, nodes or None, group=self.group, location=location, **columns
            )

        found = self._find(key, wanted)
        if found is None or not found.is_current():
            count = sum(len(each[0]) for each in edges.values())
            size = _BYTES_PER_EDGE * count * (1 + len(values))
            found = self._make(key, [source for _, source in named], wanted, size, make)
        self.graph_copy = found
        graph: Graph = found.made
        return graph

    def _find(self, key: Hashable, wanted: Placement) -> Copy | None:
        matches = [copy for copy in _alive if copy.key == key and copy.suits(wanted)]
        for copy in set(matches) - set(self._checked):
            copy.look_for_changes()
            self._checked.add(copy)
        return max(matches, key=Copy.is_current, default=None)

    def _make(
        self,
        key: Hashable,
        sources: list[Any],
        wanted: Placement,
        size: int,
        make: Callable[[str], Any],
    ) -> Copy:
        made = make(wanted.location or ("device" if self._fits(size) else "host"))
        copy = Copy(key, sources, wanted.cache, made)
        _alive.add(copy)
        self._checked.add(copy)
        return copy

    def _fits(self, size: int) -> bool:
        if self.group._gpu is None:
            return False
        free, _ = torch.cuda.mem_get_info(self.group._gpu)
        return bool(size <= _SHARE_OF_FREE * free)
