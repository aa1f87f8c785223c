"""The ranks that a loader must keep in step with."""

from collections.abc import Iterable

from .._collective import NO_PEERS
from .._graph import Graph
from .._group import Group
from ._readers import LookupReader, Reader, TableReader

_GREATEST = 2**63


class Peers:
    """Those without which the graph cannot be sampled, or some attribute read. Often none."""

    def __init__(self, graph: Graph, readers: Iterable[Reader]) -> None:
        needed = [graph.group] if graph._native.needs_peers() else []
        fetching = []
        for reader in readers:
            if isinstance(reader, TableReader) and reader.needs_peers:
                fetching.append(reader.table.group)
            elif isinstance(reader, LookupReader):
                table = reader.lookup.table
                if table is not None and table._native.needs_peers():
                    needed.append(table.group)
        self._groups: list[Group] = sorted(dict.fromkeys(needed + fetching), key=lambda g: g.size)
        self.push_entry = NO_PEERS
        """Tells the peers if this rank has failed to sample a window by itself."""
        if fetching and not graph._native.needs_peers():
            self.push_entry = fetching[0]._entry

    def __bool__(self) -> bool:
        return bool(self._groups)

    def maximum(self, what: str, value: int) -> int:
        """Ranks that have finished a join do not count."""
        for group in self._groups:
            value = group._native.max(f"agree on a loader's {what}", value)
        return value

    def minimum(self, what: str, value: int) -> int:
        return _GREATEST - self.maximum(what, _GREATEST - value)
