"""Groups of ranks."""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

from . import _native
from ._arguments import natural
from ._collective import NO_PEERS, Entry
from ._errors import InvalidInputError
from ._exit import at_very_end
from ._join import joined, watch_torch
from ._libraries import current_stream
from ._workers import reduce_for_worker

_open: "weakref.WeakSet[Group]" = weakref.WeakSet()


class Group:
    """One rank's handle on a group of ranks; `wholemem.init` makes it.

    Every rank makes the same collective calls in the same order.
    """

    rank: int
    size: int
    device: str
    """"cpu", or "cuda:N"."""
    nodes: list[list[int]]
    """The ranks of each node."""

    def __init__(self, native: _native.Group) -> None:
        rank, size, gpu, nodes = native.describe()
        self.rank = rank
        self.size = size
        self.device = "cpu" if gpu is None else f"cuda:{gpu}"
        self.nodes = nodes
        self._native = native
        self._gpu = gpu
        self._entry = Entry([native]) if size > 1 else NO_PEERS
        # Whether `init` took these ranks to be all of the job's.
        self._is_whole_job = False
        _open.add(self)
        at_very_end(_close_all)
        if size > 1:
            watch_torch()

    def barrier(self) -> None:
        """Waits for the work so far on this group's tables and in torch's stream.

        Then it waits for every rank.
        """
        with self._entry:
            stream = current_stream(self._gpu)
        self._native.barrier(stream)

    def split(self, color: int, key: int = 0) -> "Group":
        """The group of the ranks that give the same `color`. Collective.

        Its ranks are ordered by `key`, and then by their ranks here.
        """
        with self._entry:
            color = natural(color, "the color")
            if not isinstance(key, int) or abs(key) >= 2**63:
                raise InvalidInputError(f"the key must be an int64, not {key!r}")
        return Group(self._native.split(color, key))

    def duplicate(self) -> "Group":
        """The same ranks with their own order of calls, for another thread. See `Table.on`."""
        return Group(self._native.duplicate())

    @contextlib.contextmanager
    def join(self) -> Iterator[None]:
        """Lets ranks make different numbers of gathers, scatters, samples and optimizer steps.

        A rank that reaches the end of the block serves the others until all have. With DDP, use
        torch's `Join` as well, inside or outside this one.
        """
        with joined(self._native):
            yield

    def close(self) -> None:
        """Leaves the group, after any prefetch. Later calls fail.

        It does not wait for the other ranks to call it.
        """
        _open.discard(self)
        self._native.leave()

    def _await_views(self) -> None:
        """Waits for torch's stream, in which views may still be read or written."""
        self._native.drain(current_stream(self._gpu))

    def _is_open(self) -> bool:
        return self in _open

    def __repr__(self) -> str:
        return f"Group(rank={self.rank}, size={self.size}, device={self.device!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        refusal = "a group belongs to its process, and cannot be pickled or copied"
        return reduce_for_worker(self, refusal, _entry=NO_PEERS)


def _close_all() -> None:
    for group in list(_open):
        group.close()
