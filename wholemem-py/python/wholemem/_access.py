"""Reading and writing a table's rows by id."""

from collections.abc import Iterable
from typing import Any, NoReturn

import numpy as np

from . import _native
from ._arguments import as_ids, check_out, natural
from ._dtype import DTYPES, DType, as_dtype
from ._errors import InvalidInputError, UnsupportedError
from ._group import Group
from ._libraries import Held, Library, current_stream, library_of
from ._writes import Flags, piece_rows, write

# A longer slice is read as a range, whose ids are never spelled out at once.
_LONG_SLICE = 1 << 20


class Prefetch:
    """A gather that is under way."""

    def __init__(
        self, rows: Any, flight: _native.Prefetch | None, ids: Any, gpu: int | None
    ) -> None:
        self._rows, self._flight, self._ids = rows, flight, ids
        self._gpu, self._stream = gpu, current_stream(gpu)
        self._ready_in = self._stream
        self._failure: BaseException | None = None

    def wait(self) -> Any:
        """The rows as of the `prefetch` call. On a GPU, torch's current stream waits, not the host."""
        if self._failure is not None:
            raise self._failure
        stream = current_stream(self._gpu)
        if self._flight is not None:
            flight, self._flight = self._flight, None
            try:
                flight.wait(stream)
            except BaseException as error:
                self._failure = error
                raise
            self._ready_in = stream
        if self._gpu is not None and not stream == self._ready_in == self._stream:
            from ._tensors import follow_stream

            follow_stream(self._gpu, self._ready_in, (self._rows, self._ids))
        return self._rows


class Access:
    """The part of `Table` that goes by ids."""

    shape: tuple[int, ...]
    """`(rows,)` or `(rows, columns)`."""
    dtype: DType
    """The name of the elements' type, which equals numpy's and torch's dtype too."""
    layout: str
    location: str
    group: Group

    def _adopt(self, native: _native.Table, group: Group) -> None:
        shape, dtype, self.layout, self.location = native.describe()
        self._native, self.group, self.shape, self.dtype = (
            native,
            group,
            tuple(shape),
            DTYPES[dtype],
        )
        self._row, self._gpu = self.shape[1:], group._gpu
        self._collective = self.layout in ("distributed", "hierarchy")
        self._shortcut_for: type | None = None
        self._shortcut: Any = None
        self._piece_rows = piece_rows(self._row)
        self._addresses: range | None = None

    def _refuse_gather(self, error: Exception) -> None:
        if self._collective:
            self.group._refuse(error)

    def _views_itself(self, array: Any) -> bool:
        if self._addresses is None:
            self._addresses = range(*self._native.addresses())
        return library_of(array).address(array) in self._addresses

    def _unaliased(self, data: Any) -> Any:
        """`data` as an array that a write to this table cannot change while it is read."""
        library = library_of(data)
        array = library.convert(data)
        return library.copy(array) if self._views_itself(array) else array

    def _takes_rows_directly(self, out: Any, ids: Held | None) -> bool:
        """Whether a gather can write `out` while it still reads the table and `ids`."""
        if self._views_itself(out):
            if self.group.size > 1:
                raise UnsupportedError(
                    "`out` is a view of the table, which other ranks may be reading: gather first, "
                    "and then scatter the rows"
                )
            return False
        library = library_of(out)
        return library.is_compact(out) and not (ids is not None and ids.overlaps(library.hold(out)))

    def _room(
        self, library: Library, like: Any, shape: tuple[int, ...], dtype: Any
    ) -> tuple[Any, Held]:
        """A new array for rows, which are to be indexed by `shape`."""
        rows = library.empty(
            like, shape + self._row, self.dtype if dtype is None else as_dtype(dtype), self._gpu
        )
        return rows, library_of(rows).hold(rows)

    def gather(self, ids: Any, out: Any = None, dtype: Any = None, padding: bool = False) -> Any:
        """The rows of `ids`, in the shape `ids.shape + (columns,)`. Collective, except on mapped layouts.

        torch ids give a tensor on the group's device, CuPy and JAX ids an array of theirs, and all
        others a numpy array, in which bfloat16 becomes float32.

        Args:
            ids: Integers in any shape, a slice, or a mask over all rows.
            out: An array to fill and return.
            dtype: The type to cast to.
            padding: Whether a negative id reads as zeros, where it would be an error.
        """
        if type(ids) is self._shortcut_for and out is None and dtype is None:
            rows = self._shortcut(ids, bool(padding))
            if rows is not None:
                return rows
        try:
            library = library_of(ids)
            if self._shortcut_for is None and not self._collective:
                self._shortcut_for, self._shortcut = library.shortcut(
                    self._native, self._row, self.dtype, self._gpu
                )
            run = range(len(self))[ids] if isinstance(ids, slice) else range(0)
            if len(run) > _LONG_SLICE and run.step == 1:
                index = None
                shape: tuple[int, ...] = (len(run),)
            else:
                ids = as_ids(library, ids, self.shape[0])
                index = library.hold(ids)
                shape = index.shape
            if out is None:
                rows, room = self._room(library, ids, shape, dtype)
            else:
                found, target = check_out(out, (*shape, *self._row), dtype), library_of(out)
                if self._takes_rows_directly(out, index):
                    rows, room = out, target.hold(out)
                    target.note_write(out)
                else:
                    rows, room = self._room(target, out, shape, found)
        except Exception as error:
            self._refuse_gather(error)
            raise
        stream = current_stream(self._gpu)
        if index is None:
            self._native.gather_ranges(
                np.array([run.start]), np.array([run.stop]), room.raw, stream
            )
        else:
            self._native.gather(index.raw, room.raw, stream, bool(padding))
        if library.needs_wait or (out is not None and target.needs_wait):
            self._native.synchronize()
        if out is None or rows is out:
            return rows
        out[...] = rows
        return out

    def gather_ranges(self, starts: Any, ends: Any, dtype: Any = None) -> Any:
        """The rows `starts[i]:ends[i]`, back to back: the neighbour lists of a CSR graph."""
        try:
            library = library_of(starts)
            like = as_ids(library, starts, self.shape[0])
            first, last = (
                np.ascontiguousarray(library_of(bounds).to_numpy(bounds), np.int64).reshape(-1)
                for bounds in (like, as_ids(library_of(ends), ends, self.shape[0]))
            )
            # The native call names a bad range.
            good = (
                len(first) == len(last)
                and ((first >= 0) & (first <= last) & (last <= len(self))).all()
            )
            rows, room = self._room(
                library, like, (int((last - first).sum()) if good else 0,), dtype
            )
        except Exception as error:
            self._refuse_gather(error)
            raise
        self._native.gather_ranges(first, last, room.raw, current_stream(self._gpu))
        if library.needs_wait:
            self._native.synchronize()
        return rows

    def prefetch(
        self,
        ids: Any,
        dtype: Any = None,
        padding: bool = False,
        *,
        multiprocessors: int | None = None,
    ) -> Prefetch:
        """Starts a `gather`, and returns once its transfers are under way.

        Args:
            multiprocessors: The most that copying the rows may occupy on a GPU.
        """
        library = library_of(ids)
        if library.needs_wait:
            return Prefetch(self.gather(ids, None, dtype, padding), None, None, self._gpu)
        try:
            budget = (
                None if multiprocessors is None else natural(multiprocessors, "multiprocessors")
            )
            index = library.hold(library.copy(as_ids(library, ids, self.shape[0])))
            rows, room = self._room(library, index.owner, index.shape, dtype)
        except Exception as error:
            self._refuse_gather(error)
            raise
        stream = current_stream(self._gpu)
        flight = self._native.prefetch(
            (index, room), (index.raw, room.raw), stream, bool(padding), budget
        )
        return Prefetch(rows, flight, index.owner, self._gpu)

    def scatter(
        self,
        ids: Any,
        values: Any,
        *,
        padding: bool = False,
        unique: bool = False,
        one_sided: bool = False,
    ) -> None:
        """Writes `values`, with a cast. Collective. Of repeated ids the last on the highest rank wins.

        Args:
            values: A row for each id, or one row or number for all.
            padding: Whether a negative id is skipped, where it would be an error.
            unique: Promises that no id repeats on any rank, which saves time.
            one_sided: Involves no other rank; for Continuous and Chunked. Others see it after a barrier.
        """
        write(self, ids, values, Flags(False, bool(padding), bool(unique), bool(one_sided)))

    def scatter_add(
        self, ids: Any, values: Any, *, padding: bool = False, one_sided: bool = False
    ) -> None:
        """Adds `values` to the rows of `ids`, repeated ones too. Otherwise as `scatter`."""
        write(self, ids, values, Flags(True, bool(padding), False, bool(one_sided)))

    def _refuse_columns(self, collective: bool) -> NoReturn:
        error = InvalidInputError(
            "a table is indexed by rows alone: take the columns from the result"
        )
        if collective:
            self.group._refuse(error)
        raise error

    def __getitem__(self, ids: Any) -> Any:
        if type(ids) is tuple:
            self._refuse_columns(self._collective)
        return self.gather(slice(None) if ids is ... else ids)

    def __setitem__(self, ids: Any, values: Any) -> None:
        if type(ids) is tuple:
            self._refuse_columns(True)
        self.scatter(slice(None) if ids is ... else ids, values)

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, dtype: Any = None, copy: Any = None) -> NoReturn:
        raise InvalidInputError(
            "a table does not turn into an array by itself: `table[:]` gathers all of its rows, "
            "and `table.local()` views this rank's"
        )

    def __iter__(self) -> NoReturn:
        raise InvalidInputError(
            "a table is not iterated: use `table[:]`, or `table.local_blocks()`"
        )


def gather_many(tables: Iterable[Access], ids: Any, padding: bool = False) -> list[Any]:
    """The rows of `ids` from each of `tables`.

    Uncached tables of one layout, location and partition, such as features and labels, share one route.
    """
    tables = list(tables)
    if not all(isinstance(table, Access) for table in tables):
        raise InvalidInputError("`tables` must hold wholemem tables")
    if not tables:
        return []
    try:
        library = library_of(ids)
        ids = as_ids(library, ids, len(tables[0]))
        index = library.hold(ids)
        rooms = [table._room(library, ids, index.shape, None) for table in tables]
    except Exception as error:
        max(tables, key=lambda table: table._collective)._refuse_gather(error)
        raise
    targets = [(table._native, room.raw) for table, (_, room) in zip(tables, rooms, strict=True)]
    _native.gather_many(index.raw, targets, current_stream(tables[0]._gpu), bool(padding))
    for table in tables if library.needs_wait else ():
        table._native.synchronize()
    return [rows for rows, _ in rooms]
