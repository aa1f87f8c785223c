"""Groups of ranks."""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

from . import _native
from ._arguments import natural
from ._errors import Error, InvalidInputError, kind_of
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
        self._native = native
        self.rank, self.size, self._gpu, self.nodes = native.describe()
        self.device = "cpu" if self._gpu is None else f"cuda:{self._gpu}"
        self._stands_for_all = False
        _open.add(self)
        at_very_end(_close_all)
        if self.size > 1:
            watch_torch()

    def barrier(self) -> None:
        """Waits for the work so far on this group's tables and in torch's stream, and then for every rank."""
        self._native.barrier(current_stream(self._gpu))

    def split(self, color: int, key: int = 0) -> "Group":
        """The group of the ranks that give the same `color`, ordered by `key` and then rank. Collective."""
        with self._preparing():
            color = natural(color, "the color")
            if not isinstance(key, int) or abs(key) >= 2**63:
                raise InvalidInputError(f"the key must be an int64, not {key!r}")
        return Group(self._native.split(color, key))

    def duplicate(self) -> "Group":
        """The same ranks with an order of calls of their own, for another thread. See `Table.on`."""
        return Group(self._native.duplicate())

    @contextlib.contextmanager
    def join(self) -> Iterator[None]:
        """Lets ranks make different numbers of gathers, scatters and optimizer steps.

        A rank that reaches the end of the block serves the others until all have. With DDP, use torch's
        `Join` as well, inside or outside this one.
        """
        with joined(self._native):
            yield

    def close(self) -> None:
        """Leaves the group, after any prefetch, without waiting for another rank's call. Later calls fail."""
        _open.discard(self)
        self._native.leave()

    def _await_views(self) -> None:
        """Waits for torch's stream, in which views may still be read or written."""
        self._native.drain(current_stream(self._gpu))

    def _is_open(self) -> bool:
        return self in _open

    def _refuse(self, error: Exception) -> None:
        """Takes the place of a collective call, which then fails with `error` on the other ranks."""
        if self.size > 1:
            message = str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"
            self._native.refuse(kind_of(error), message.encode(errors="replace").decode())

    @contextlib.contextmanager
    def _preparing(self) -> Iterator[None]:
        """For what one rank does on its way to a collective call: if that fails, the call does."""
        try:
            yield
        except Exception as error:
            self._refuse(error)
            raise

    def __repr__(self) -> str:
        return f"Group(rank={self.rank}, size={self.size}, device={self.device!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return reduce_for_worker(
            self, "a group belongs to its process, and cannot be pickled or copied"
        )


def _close_all() -> None:
    for group in list(_open):
        group.close()
