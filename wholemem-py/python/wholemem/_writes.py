"""Scatters: their arguments, and the pieces in which a large one is made.

`table[:] = 0` names a billion rows in a few bytes. Spelled out at once, its ids and values would
take many times the table's memory.
"""

import itertools
import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ._arguments import as_array, as_ids, hold_array, hold_values, is_deferred
from ._collective import NO_PEERS, Entry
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
    """In the order in which the native module takes them."""

    add: bool
    padding: bool
    unique: bool
    one_sided: bool
    deferred: bool


@dataclass(slots=True)
class _Piece:
    """The arguments of one native call."""

    ids: Held
    values: Held


def piece_rows(row_shape: tuple[int, ...]) -> int:
    """How many rows of this shape are written at a time. A plain number has 8 bytes."""
    return max(1, _PIECE_BYTES // (_BYTES_PER_ID + 8 * math.prod(row_shape)))


def write(
    table: "Access",
    ids: Any,
    values: Any,
    *,
    add: bool,
    padding: bool,
    unique: bool,
    one_sided: bool,
    check: Any,
) -> None:
    """Scatters or adds. Collective, unless it is one-sided."""
    entry = NO_PEERS if one_sided else table.group._entry
    with entry:
        flags = Flags(add, bool(padding), bool(unique), bool(one_sided), is_deferred(check))
        own = _Write(table, ids, values, flags)
        # Several ranks agree first on whether to write a large table in pieces.
        if table._write_shortcut is None and (table.group.size == 1 or not own.table_is_large):
            find = library_of(ids).write_shortcut
            table._write_shortcut = find(table._native, table._row_shape, table._gpu)
    # On a large table, all ranks write in pieces if any of them needs to.
    if own.table_is_large and own.max_of_ranks(own.whole is None):
        _write_in_pieces(own, entry)
    else:
        assert own.whole is not None
        own.send(own.whole, own.flags)
    if own.needs_wait:
        table._native.synchronize()


class _Write:
    """One rank's part of a scatter."""

    def __init__(self, table: "Access", ids: Any, values: Any, flags: Flags) -> None:
        self.table = table
        self.flags = flags
        self.table_is_large = table.shape[0] > 2 * table._piece_rows
        self._library = library_of(ids)
        self._ids = ids
        self._values = values
        self.needs_wait = self._library.needs_wait or library_of(values).needs_wait
        # All ids and values at once, or None if they would take too much memory.
        self.whole: _Piece | None = None
        if self.needs_wait or not self.table_is_large or not self._needs_pieces():
            self._ids = as_ids(self._library, self._ids, table.shape[0])
            self.whole = self._hold_whole()
        self._stream = current_stream(table._gpu)

    def _needs_pieces(self) -> bool:
        """Whether pieces save memory. They do not where the caller has spent it already."""
        table = self.table
        if isinstance(self._ids, slice):
            self._ids = range(len(table))[self._ids]
        if isinstance(self._ids, range):
            spelled_out = False
            shape = (len(self._ids),)
        else:
            self._ids = self._library.convert(self._ids)
            spelled_out = not self._is_mask()
            shape = self._ids.shape if spelled_out else (self._library.count_true(self._ids),)
        if math.prod(shape) <= 2 * table._piece_rows:
            return False
        self._values = as_array(self._values)
        columns = math.prod(table._row_shape)
        if self._broadcasts():
            return not spelled_out or 8 * columns >= _WIDE_ROW_BYTES
        if spelled_out or tuple(self._values.shape) != (*shape, *table._row_shape):
            return False
        return columns * table.dtype._size < _WIDE_ROW_BYTES

    def _broadcasts(self) -> bool:
        return tuple(self._values.shape) in ((), self.table._row_shape)

    def _is_mask(self) -> bool:
        return self._ids.shape == self.table.shape[:1] and DTYPES["bool"] == self._ids.dtype

    def _hold(self, ids: Any, values: Any) -> _Piece:
        index = library_of(ids).hold(ids)
        return _Piece(index, hold_values(values, index.shape, self.table._row_shape))

    def _hold_whole(self) -> _Piece:
        whole = self._hold(self._ids, self._values)
        in_table = self.table._contains_address
        if in_table(whole.ids.address) or in_table(whole.values.address):
            return self._hold(self._unaliased(self._ids), self._unaliased(self._values))
        return whole

    def _unaliased(self, data: Any) -> Any:
        """`data` as an array that this write cannot change while it reads it."""
        array = as_array(data)
        library = library_of(array)
        if self.table._contains_address(library.address(array)):
            return library.copy(array)
        return array

    def split(self) -> Pieces:
        """Readies the write to go in pieces. Finds a bad id before the first is written."""
        rows = len(self.table)
        pieces = self._ids_in_pieces()
        if pieces.stop > rows or (pieces.start < 0 and not self.flags.padding):
            bad = pieces.stop - 1 if pieces.stop > rows else pieces.start
            raise OutOfRangeError(f"id {bad} is out of range for a table of {rows} rows")
        self._values = self._unaliased(self._values)
        if not self._broadcasts():
            self._values = self._values.reshape(-1, *self.table._row_shape)
        if self.table.encoding is not None and pieces.stop > 0:
            self._check_encodable(has_padding=pieces.start < 0)
        return pieces

    def _check_encodable(self, has_padding: bool) -> None:
        """A piece that is refused would leave those before it written."""
        table = self.table
        values = self._values
        is_skipped = None
        if self._broadcasts():
            values = library_of(values).broadcast(values, (1, *table._row_shape))
        elif has_padding:
            ids = as_ids(self._library, self._ids, len(table))
            is_skipped = library_of(ids).to_numpy(ids).reshape(-1) < 0
        for first in range(0, len(values), table._piece_rows):
            rows = values[first : first + table._piece_rows]
            if is_skipped is not None:
                rows = library_of(rows).to_numpy(rows).copy()
                rows[is_skipped[first : first + len(rows)]] = 0
            held = hold_array(rows)
            table._native.check_encodable(held.raw, first, self._stream)

    def _ids_in_pieces(self) -> Pieces:
        if isinstance(self._ids, range):
            return SortedPieces(self._ids)
        if self.whole is None and self._is_mask():
            return MaskPieces(self._unaliased(self._ids))
        ids = as_ids(self._library, self._ids, len(self.table))
        return SortedPieces(library_of(ids).to_numpy(ids).reshape(-1))

    def piece(self, ids: Any, positions: Any) -> _Piece:
        """`ids`, with the values at `positions`."""
        if self._broadcasts():
            return self._hold(ids, self._values)
        return self._hold(ids, self._values[positions])

    def trial(self) -> _Piece:
        """One row of the values, for an id that padding skips."""
        count = 1 if self._broadcasts() else min(1, len(self._values))
        return self.piece(np.full(count, -1), slice(count))

    def max_of_ranks(self, value: int) -> int:
        """The largest `value` among the ranks that take part. Collective."""
        group = self.table.group
        if self.flags.one_sided or group.size == 1:
            return value
        return group._native.max("scatter", int(value))

    def send(self, piece: _Piece, flags: Flags) -> None:
        """Writes `piece`. Collective."""
        self.table._native.scatter(piece.ids.raw, piece.values.raw, self._stream, flags)


def _may_share_rows(own: _Write, pieces: Pieces) -> bool:
    """Whether two ranks may write the same row. Collective."""
    group = own.table.group
    if own.flags.one_sided or own.flags.unique or group.size == 1:
        return False
    spans = []
    for rank in range(group.size):
        # The other ranks give 0, so the maximum is this one's number.
        start = own.max_of_ranks(max(0, pieces.start) if rank == group.rank else 0)
        stop = own.max_of_ranks(max(0, pieces.stop) if rank == group.rank else 0)
        spans.append(range(start, stop))
    spans.sort(key=lambda span: (span.start, span.stop))
    return any(after.start < before.stop for before, after in itertools.pairwise(spans))


def _write_in_pieces(own: _Write, entry: Entry) -> None:
    """All values for one row go in the same call, so the result is that of a single call."""
    with entry:
        pieces = own.split()
        trial = own.trial()
    # Values that any rank cannot write are refused before a row changes.
    own.send(trial, own.flags._replace(padding=True))
    share_rows = _may_share_rows(own, pieces)
    rows = len(own.table)
    first = 0
    while own.max_of_ranks(first < pieces.stop):
        with entry:
            end = rows
            if first < pieces.stop:
                end = min(rows, pieces.reach(first, own.table._piece_rows))
        if share_rows:
            # Every rank takes the lowest end.
            end = rows - own.max_of_ranks(rows - end)
        with entry:
            stretch = pieces.take(first, end)
            piece = own.piece(stretch.ids, stretch.positions)
        own.send(piece, own.flags)
        first = end
