"""Reading and writing a table's rows by id."""

from collections.abc import Iterable
from typing import Any, NoReturn

import numpy as np

from . import _native
from ._arguments import as_ids, check_out, hold_values, natural
from ._dtype import DTYPES, DType, as_dtype
from ._errors import InvalidInputError
from ._group import Group
from ._libraries import Held, Library, current_stream, library_of


class Prefetch:
    """A gather that is under way."""

    def __init__(self, rows: Any, flight: _native.Prefetch | None, ids: Any, gpu: int | None) -> None:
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
            self._lend_to_torchs_stream()
        return self._rows

    def _lend_to_torchs_stream(self) -> None:
        import torch

        current, first = torch.cuda.current_stream(self._gpu), self._ready_in
        current.wait_stream(
            torch.cuda.ExternalStream(first, self._gpu) if first else torch.cuda.default_stream(self._gpu)
        )
        for array in (self._rows, self._ids):
            if getattr(array, "is_cuda", False):
                array.record_stream(current)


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
        self._native, self.group, self.shape, self.dtype = native, group, tuple(shape), DTYPES[dtype]
        self._row, self._gpu = self.shape[1:], group._gpu
        self._collective = self.layout in ("distributed", "hierarchy")
        self._shortcut_for: type | None = None
        self._shortcut: Any = None

    def _refuse_gather(self, error: Exception) -> None:
        if self._collective:
            self.group._refuse(error)

    def _room(self, library: Library, like: Any, shape: tuple[int, ...], dtype: Any) -> tuple[Any, Held]:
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
            ids = as_ids(library, ids, self.shape[0])
            index = library.hold(ids)
            if out is None:
                rows, room = self._room(library, ids, index.shape, dtype)
            else:
                found, target = check_out(out, (*index.shape, *self._row), dtype), library_of(out)
                if target.is_compact(out):
                    rows, room = out, target.hold(out)
                else:
                    rows, room = self._room(target, out, index.shape, found)
        except Exception as error:
            self._refuse_gather(error)
            raise
        self._native.gather(index.raw, room.raw, current_stream(self._gpu), bool(padding))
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
            good = len(first) == len(last) and ((first >= 0) & (first <= last) & (last <= len(self))).all()
            rows, room = self._room(library, like, (int((last - first).sum()) if good else 0,), dtype)
        except Exception as error:
            self._refuse_gather(error)
            raise
        self._native.gather_ranges(first, last, room.raw, current_stream(self._gpu))
        if library.needs_wait:
            self._native.synchronize()
        return rows

    def prefetch(
        self, ids: Any, dtype: Any = None, padding: bool = False, *, multiprocessors: int | None = None
    ) -> Prefetch:
        """Starts a `gather`, and returns once its transfers are under way.

        Args:
            multiprocessors: The most that copying the rows may occupy on a GPU.
        """
        library = library_of(ids)
        if library.needs_wait:
            return Prefetch(self.gather(ids, None, dtype, padding), None, None, self._gpu)
        try:
            budget = None if multiprocessors is None else natural(multiprocessors, "multiprocessors")
            index = library.hold(library.copy(as_ids(library, ids, self.shape[0])))
            rows, room = self._room(library, index.owner, index.shape, dtype)
        except Exception as error:
            self._refuse_gather(error)
            raise
        stream = current_stream(self._gpu)
        flight = self._native.prefetch((index, room), (index.raw, room.raw), stream, bool(padding), budget)
        return Prefetch(rows, flight, index.owner, self._gpu)

    def scatter(
        self, ids: Any, values: Any, *, padding: bool = False, unique: bool = False, one_sided: bool = False
    ) -> None:
        """Writes `values`, with a cast. Collective. Of repeated ids the last on the highest rank wins.

        Args:
            values: A row for each id, or one row or number for all.
            padding: Whether a negative id is skipped, where it would be an error.
            unique: Promises that no id repeats on any rank, which saves time.
            one_sided: Involves no other rank; for Continuous and Chunked. Others see it after a barrier.
        """
        self._write(ids, values, (False, bool(padding), bool(unique), bool(one_sided)))

    def scatter_add(self, ids: Any, values: Any, *, padding: bool = False, one_sided: bool = False) -> None:
        """Adds `values` to the rows of `ids`, repeated ones too. Otherwise as `scatter`."""
        self._write(ids, values, (True, bool(padding), False, bool(one_sided)))

    def _write(self, ids: Any, values: Any, flags: tuple[bool, bool, bool, bool]) -> None:
        try:
            library = library_of(ids)
            index = library.hold(as_ids(library, ids, self.shape[0]))
            rows = hold_values(values, index.shape, self._row)
        except Exception as error:
            if not flags[3]:
                self.group._refuse(error)
            raise
        self._native.scatter(index.raw, rows.raw, current_stream(self._gpu), flags)
        if library.needs_wait or library_of(values).needs_wait:
            self._native.synchronize()

    def _refuse_columns(self, collective: bool) -> NoReturn:
        error = InvalidInputError("a table is indexed by rows alone: take the columns from the result")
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

    def __iter__(self) -> NoReturn:
        raise InvalidInputError("a table is not iterated: use `table[:]`, or `table.local_blocks()`")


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
