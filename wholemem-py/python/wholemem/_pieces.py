"""The ids of a large write in ascending order, so that they can be taken a stretch of rows at a time."""

import bisect
from typing import Any, Protocol

import numpy as np

from ._libraries import library_of


class Pieces(Protocol):
    """All of the ids lie from `start` to below `stop`."""

    start: int
    stop: int

    def reach(self, first: int, count: int) -> int:
        """The end of a stretch from row `first` that holds about `count` of the ids at most."""

    def take(self, first: int, end: int) -> tuple[Any, Any]:
        """The ids in a stretch, and an index of their places among all. Stretches follow each other."""


class SortedPieces:
    """A range, or an array of ids."""

    def __init__(self, ids: range | np.ndarray) -> None:
        self._places: Any
        if isinstance(ids, range):
            direction = 1 if ids.step > 0 else -1
            self._places = range(len(ids))[::direction]
            self._ids: Any = ids[::direction]
        else:
            # Stable, since the last of repeated ids wins.
            self._places = np.argsort(ids, kind="stable")
            self._ids = ids[self._places]
        self.start, self.stop = (int(self._ids[0]), int(self._ids[-1]) + 1) if len(ids) else (0, 0)

    def _count_below(self, row: int) -> int:
        return bisect.bisect_left(self._ids, row, key=int)

    def reach(self, first: int, count: int) -> int:
        beyond = self._count_below(first) + count
        return max(first + 1, int(self._ids[beyond]) if beyond < len(self._ids) else self.stop)

    def take(self, first: int, end: int) -> tuple[Any, Any]:
        stretch = slice(self._count_below(first), self._count_below(end))
        ids, places = self._ids[stretch], self._places[stretch]
        if not isinstance(ids, range):
            return ids, places
        if places.step > 0:
            return np.arange(ids.start, ids.stop, ids.step), slice(places.start, places.stop)
        return np.arange(ids.start, ids.stop, ids.step), np.arange(places.start, places.stop, -1)


class MaskPieces:
    """A mask over all rows."""

    def __init__(self, mask: Any) -> None:
        self._mask = mask
        self._taken = 0
        self.start, self.stop = 0, len(mask)

    def reach(self, first: int, count: int) -> int:
        return first + count

    def take(self, first: int, end: int) -> tuple[Any, Any]:
        ids = library_of(self._mask).positions(self._mask[first:end]) + first
        self._taken += len(ids)
        return ids, slice(self._taken - len(ids), self._taken)
