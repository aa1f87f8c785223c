"""Scatters: their arguments, and the pieces in which a large one is made.

`table[:] = 0` names a billion rows in a few bytes. Spelled out at once, its ids and values would take
many times the table's memory.
"""

import contextlib
import itertools
import math
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ._arguments import as_ids, hold_values
from ._dtype import DTYPES
from ._errors import OutOfRangeError
from ._libraries import Held, current_stream, library_of
from ._pieces import MaskPieces, Pieces, SortedPieces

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
        self._ids: Any = ids
        self.whole: _Piece | None = None
        if len(table) <= 2 * table._piece_rows or not self._needs_pieces():
            self._ids = table._unaliased(as_ids(self._library, self._ids, len(table)))
            self.whole = self._hold(self._ids, self._values)

    def _broadcasts(self) -> bool:
        return tuple(self._values.shape) in ((), self._table._row)

    def _is_mask(self) -> bool:
        return tuple(self._ids.shape) == (len(self._table),) and DTYPES["bool"] == self._ids.dtype

    def _needs_pieces(self) -> bool:
        """Only where the caller has not spent the memory already."""
        table, library = self._table, self._library
        if library.needs_wait or library_of(self._values).needs_wait:
            return False
        if isinstance(self._ids, slice):
            self._ids = range(len(table))[self._ids]
        if isinstance(self._ids, range):
            shape, spelled_out = (len(self._ids),), False
        else:
            self._ids = table._unaliased(self._ids)
            spelled_out = not self._is_mask()
            shape = tuple(self._ids.shape) if spelled_out else (library.count_true(self._ids),)
        if math.prod(shape) <= 2 * table._piece_rows:
            return False
        columns = math.prod(table._row)
        if self._broadcasts():
            return not spelled_out or 8 * columns >= _WIDE_ROW_BYTES
        fits = tuple(self._values.shape) == (*shape, *table._row)
        return fits and not spelled_out and columns * table.dtype._size < _WIDE_ROW_BYTES

    def _hold(self, ids: Any, values: Any) -> _Piece:
        index = library_of(ids).hold(ids)
        return _Piece(index, hold_values(values, index.shape, self._table._row))

    def split(self, padding: bool) -> Pieces:
        """Readies the write to go in pieces. Finds a bad id before the first is written."""
        rows = len(self._table)
        pieces: Pieces
        if isinstance(self._ids, range):
            pieces = SortedPieces(self._ids)
        elif self.whole is None and self._is_mask():
            pieces = MaskPieces(self._ids)
        else:
            ids = as_ids(self._library, self._ids, rows)
            pieces = SortedPieces(library_of(ids).to_numpy(ids).reshape(-1))
        if pieces.stop > rows or (pieces.start < 0 and not padding):
            bad = pieces.stop - 1 if pieces.stop > rows else pieces.start
            raise OutOfRangeError(f"id {bad} is out of range for a table of {rows} rows")
        if not self._broadcasts():
            self._values = self._values.reshape(-1, *self._table._row)
        return pieces

    def piece(self, ids: Any, places: Any) -> _Piece:
        return self._hold(ids, self._values if self._broadcasts() else self._values[places])

    def trial(self) -> _Piece:
        """One row of the values, for an id that padding skips."""
        count = 1 if self._broadcasts() else min(1, len(self._values))
        return self.piece(np.full(count, -1), slice(count))


def write(table: "Access", ids: Any, values: Any, flags: Flags) -> None:
    """Scatters or adds. Collective, unless it is one-sided."""
    try:
        own = _Write(table, ids, values)
    except Exception as error:
        if not flags.one_sided:
            table.group._refuse(error)
        raise
    # Any rank's write to a large table may need pieces.
    if len(table) > 2 * table._piece_rows and _most(table, flags, own.whole is None):
        _write_in_pieces(table, own, flags)
    else:
        assert own.whole is not None
        _send(table, own.whole, flags)
    if library_of(ids).needs_wait or library_of(values).needs_wait:
        table._native.synchronize()


def _most(table: "Access", flags: Flags, value: int) -> int:
    """The largest `value` among the ranks that take part."""
    if flags.one_sided or table.group.size == 1:
        return value
    return table.group._native.max("scatter", int(value))


def _send(table: "Access", piece: _Piece, flags: Flags) -> None:
    table._native.scatter(piece.ids.raw, piece.values.raw, current_stream(table._gpu), flags)


def _may_share_rows(table: "Access", pieces: Pieces, flags: Flags) -> bool:
    """Whether two ranks may write the same row."""
    group = table.group
    if flags.one_sided or flags.unique or group.size == 1:
        return False
    spans = sorted(
        [
            _most(table, flags, max(0, bound) * (rank == group.rank))
            for bound in (pieces.start, pieces.stop)
        ]
        for rank in range(group.size)
    )
    return any(after[0] < before[1] for before, after in itertools.pairwise(spans))


def _write_in_pieces(table: "Access", own: _Write, flags: Flags) -> None:
    """All values for one row go in the same call, so the result is that of a single one."""
    preparing = contextlib.nullcontext if flags.one_sided else table.group._preparing
    with preparing():
        pieces = own.split(flags.padding)
        trial = own.trial()
    # Values that any rank cannot write are refused before a row changes.
    _send(table, trial, flags._replace(padding=True))
    in_step = _may_share_rows(table, pieces, flags)
    rows, first = len(table), 0
    while _most(table, flags, first < pieces.stop):
        end = min(rows, pieces.reach(first, table._piece_rows)) if first < pieces.stop else rows
        if in_step:
            end = rows - _most(table, flags, rows - end)
        with preparing():
            piece = own.piece(*pieces.take(first, end))
        _send(table, piece, flags)
        first = end
