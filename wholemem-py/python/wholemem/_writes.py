"""Scatters: their arguments, and the pieces in which a large one is made.

`table[:] = 0` names a billion rows in a few bytes. Spelled out at once, its ids and values would take
many times the table's memory.
"""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ._arguments import as_ids, hold_values
from ._dtype import DTYPES
from ._errors import OutOfRangeError
from ._libraries import Held, current_stream, library_of

if TYPE_CHECKING:
    from ._access import Access

_PIECE_BYTES = 32 << 20
# The id itself, and the working memory that finds its repeats.
_BYTES_PER_ID = 64
# Rows of this many bytes outweigh their ids.
_WIDE_ROW_BYTES = 256


class Flags(NamedTuple):
    add: bool
    padding: bool
    unique: bool
    one_sided: bool


class _Piece(NamedTuple):
    ids: Held
    values: Held


def piece_rows(row: tuple[int, ...]) -> int:
    """How many rows of this shape are written at a time. A plain number has 8 bytes."""
    return max(1, _PIECE_BYTES // (_BYTES_PER_ID + 8 * math.prod(row)))


class _Write:
    """One rank's part of a scatter."""

    def __init__(self, table: "Access", ids: Any, values: Any) -> None:
        self._table = table
        self._library = library_of(ids)
        self._values = table._unaliased(values)
        self._is_mask = False
        self._ids: Any = ids
        self.piece_count = 1
        if len(table) <= 2 * table._piece_rows or not self._plan_pieces():
            self._ids = table._unaliased(as_ids(self._library, self._ids, len(table)))
            self._whole = self._hold(self._ids, self._values)

    def _plan_pieces(self) -> bool:
        """Whether to go in pieces: only where the caller has not spent the memory already."""
        table, library = self._table, self._library
        if library.needs_wait or library_of(self._values).needs_wait:
            return False
        if isinstance(self._ids, slice):
            ids: Any = range(len(table))[self._ids]
            shape = (len(ids),)
        elif isinstance(self._ids, range):
            return False
        else:
            ids = self._ids = library.convert(self._ids)
            self._is_mask = tuple(ids.shape) == (len(table),) and DTYPES["bool"] == ids.dtype
            shape = (library.count_true(ids),) if self._is_mask else tuple(ids.shape)
        if math.prod(shape) <= 2 * table._piece_rows:
            return False
        self._broadcasts = tuple(self._values.shape) in ((), table._row)
        narrow = math.prod(table._row) * table.dtype._size < _WIDE_ROW_BYTES
        spelled_out = not (self._is_mask or isinstance(ids, range))
        fits = tuple(self._values.shape) == (*shape, *table._row)
        if not (self._broadcasts or (fits and narrow and not spelled_out)):
            return False
        if spelled_out:
            ids = as_ids(library, ids, len(table)).reshape(-1)
        self._ids = ids if isinstance(ids, range) else table._unaliased(ids)
        self.piece_count = math.ceil(len(ids) / table._piece_rows)
        return True

    def _hold(self, ids: Any, values: Any) -> _Piece:
        index = library_of(ids).hold(ids)
        return _Piece(index, hold_values(values, index.shape, self._table._row))

    def check_ids(self, padding: bool) -> None:
        """Finds a bad id before the first piece is written."""
        if isinstance(self._ids, range) or (self._is_mask and self.piece_count > 1):
            return
        ids = library_of(self._ids).to_numpy(self._ids)
        for extreme in (int(ids.max()), int(ids.min())) if ids.size else ():
            if extreme >= len(self._table) or (extreme < 0 and not padding):
                raise OutOfRangeError(f"id {extreme} is out of range for a table of {len(self._table)} rows")

    def pieces(self) -> Iterator[_Piece]:
        if self.piece_count == 1:
            yield self._whole
            return
        step, done = self._table._piece_rows, 0
        for start in range(0, len(self._ids), step):
            ids = self._ids[start : start + step]
            if isinstance(ids, range):
                ids = np.arange(ids.start, ids.stop, ids.step)
            elif self._is_mask:
                ids = self._library.positions(ids) + start
            yield self._hold(ids, self._values if self._broadcasts else self._values[done : done + len(ids)])
            done += len(ids)


def write(table: "Access", ids: Any, values: Any, flags: Flags) -> None:
    """Scatters or adds. Collective, unless it is one-sided."""
    try:
        own = _Write(table, ids, values)
    except Exception as error:
        if not flags.one_sided:
            table.group._refuse(error)
        raise
    together = table.group.size > 1 and not flags.one_sided
    # Any rank's write to a large table may need pieces.
    may_need_pieces = len(table) > 2 * table._piece_rows
    if together and may_need_pieces and table.group._native.max("scatter", own.piece_count) > 1:
        _write_in_turns(table, own, flags)
    else:
        if own.piece_count > 1:
            own.check_ids(flags.padding)
        for piece in own.pieces():
            _send(table, piece, flags)
    if library_of(ids).needs_wait or library_of(values).needs_wait:
        table._native.synchronize()


def _send(table: "Access", piece: _Piece, flags: Flags) -> None:
    table._native.scatter(piece.ids.raw, piece.values.raw, current_stream(table._gpu), flags)


def _write_in_turns(table: "Access", own: _Write, flags: Flags) -> None:
    """One rank after another writes its pieces, so that the highest still wins."""
    group = table.group
    with group._preparing():
        own.check_ids(flags.padding)
    nothing = next(_Write(table, np.empty(0, np.int64), 0).pieces())
    pieces = own.pieces()
    for rank in range(group.size):
        for _ in range(group._native.max("scatter", own.piece_count if rank == group.rank else 0)):
            with group._preparing():
                piece = next(pieces) if rank == group.rank else nothing
            _send(table, piece, flags)
