"""The ids of a large write in ascending order, to be taken a stretch of rows at a time."""

import bisect
from typing import Any, NamedTuple, Protocol

import numpy as np

from ._libraries import library_of


class Stretch(NamedTuple):
    """The ids that lie in a stretch of rows."""

    ids: Any
    positions: Any
    """Where they stand among all of the write's ids: a slice, or an array."""


class Pieces(Protocol):
    """All of the ids lie from `start` to below `stop`."""

    start: int
    stop: int

    def reach(self, first: int, count: int) -> int:
        """The end of a stretch from row `first` that holds about `count` of the ids at most."""

    def take(self, first: int, end: int) -> Stretch:
        """The ids from row `first` to below `end`. Each stretch must follow the last one."""


class SortedPieces:
    """A range, or an array of ids. It keeps a sorted copy of an array."""

    def __init__(self, ids: range | np.ndarray) -> None:
        self._ids: Any
        self._positions: Any
        if isinstance(ids, range):
            direction = 1 if ids.step > 0 else -1
            self._positions = range(len(ids))[::direction]
            self._ids = ids[::direction]
        else:
            # Stable, since the last of repeated ids wins.
            self._positions = np.argsort(ids, kind="stable")
            self._ids = ids[self._positions]
        self.start = int(self._ids[0]) if len(ids) else 0
        self.stop = int(self._ids[-1]) + 1 if len(ids) else 0

    def _count_below(self, row: int) -> int:
        return bisect.bisect_left(self._ids, row, key=int)

    def reach(self, first: int, count: int) -> int:
        beyond = self._count_below(first) + count
        end = int(self._ids[beyond]) if beyond < len(self._ids) else self.stop
        return max(first + 1, end)

    def take(self, first: int, end: int) -> Stretch:
        taken = slice(self._count_below(first), self._count_below(end))
        ids = self._ids[taken]
        positions = self._positions[taken]
        if not isinstance(ids, range):
            return Stretch(ids, positions)
        ids = np.arange(ids.start, ids.stop, ids.step)
        if positions.step > 0:
            return Stretch(ids, slice(positions.start, positions.stop))
        return Stretch(ids, np.arange(positions.start, positions.stop, -1))


class MaskPieces:
    """A mask over all rows."""

    def __init__(self, mask: Any) -> None:
        self._mask = mask
        self._taken = 0
        self.start = 0
        self.stop = len(mask)

    def reach(self, first: int, count: int) -> int:
        return first + count

    def take(self, first: int, end: int) -> Stretch:
        ids = library_of(self._mask).positions(self._mask[first:end]) + first
        positions = slice(self._taken, self._taken + len(ids))
        self._taken += len(ids)
        return Stretch(ids, positions)
