"""Tensors, as tables."""

import contextlib
import json
import os
from collections.abc import Sequence
from typing import Any

import torch

from .. import _native
from .._arguments import as_path
from .._collective import NO_PEERS
from .._errors import InvalidInputError, OutOfRangeError, UnsupportedError
from .._guarded import Guarded
from .._table import Table
from .._tensors import TORCH_DTYPES, tensor_of
from .._views import Guard
from ._binding import WholeMemoryMemoryLocation as WholeMemoryMemoryLocation
from ._binding import WholeMemoryMemoryType as WholeMemoryMemoryType
from ._sources import Expected, FileList, files_of, shape_of
from .comm import WholeMemoryCommunicator
from .utils import get_part_file_list

_WRITE_BYTES = 32 << 20
_STALE_CACHE = (
    "a write through this view would leave old rows in the cache: "
    "first call the embedding's `drop_all_cache()` on every rank"
)


def _check_below(ids: torch.Tensor, rows: int, what: str) -> None:
    largest = int(ids.max()) if ids.numel() else -1
    if largest >= rows:
        raise OutOfRangeError(f"id {largest} is out of range for {what} of {rows} rows")


class WholeMemoryTensor:
    """A table, or a window on one. `table` is the `wholemem.Table`."""

    def __init__(
        self,
        table: Table,
        comm: WholeMemoryCommunicator,
        cached: bool = False,
        window: Sequence[range] = (),
    ) -> None:
        self.table = table
        self._comm = comm
        self._cached = cached
        self._is_window = bool(window)
        self._window = tuple(window) if window else tuple(range(size) for size in table.shape)
        self._has_all_rows = self.shape[0] == table.shape[0]
        self._has_all_columns = self.shape[1:] == table.shape[1:]

    @property
    def dtype(self) -> torch.dtype:
        return TORCH_DTYPES[self.table.dtype]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(len(span) for span in self._window)

    @property
    def wmb_tensor(self) -> "WholeMemoryTensor":
        """What `wholegraph_ops` takes in place of WholeGraph's low-level handle: this tensor."""
        return self

    def dim(self) -> int:
        return len(self._window)

    def stride(self) -> tuple[int, ...]:
        return (*self.table.shape[1:], 1)

    def storage_offset(self) -> int:
        return sum(
            span.start * stride for span, stride in zip(self._window, self.stride(), strict=True)
        )

    def get_comm(self) -> WholeMemoryCommunicator:
        return self._comm

    def _ids(self, indice: torch.Tensor) -> torch.Tensor:
        """The table's ids for the window's. The table cannot know where the window ends."""
        if self._has_all_rows:
            return indice
        span = self._window[0]
        _check_below(indice, len(span), "a sub-tensor")
        return torch.where(indice < 0, -1, indice.long() + span.start)

    def _columns(self, rows: torch.Tensor) -> torch.Tensor:
        """The window's columns of the table's `rows`."""
        if self._has_all_columns:
            return rows
        columns = self._window[1]
        return rows[..., columns.start : columns.stop]

    def gather(
        self, indice: torch.Tensor, *, force_dtype: torch.dtype | None = None
    ) -> torch.Tensor:
        """The rows of `indice`. A negative id reads as zeros."""
        with self.table._gather_entry:
            ids = self._ids(indice)
        rows = self.table.gather(ids, dtype=force_dtype, padding=True)
        return self._columns(rows).contiguous()

    def scatter(self, input_tensor: torch.Tensor, indice: torch.Tensor) -> None:
        """Writes rows. One-sided on the continuous and chunked types, unless there is a cache."""
        one_sided = not (self.table._collective or self._cached)
        entry = NO_PEERS if one_sided else self.table.group._entry
        with entry:
            ids = self._ids(indice)
        if self._has_all_columns:
            self.table.scatter(ids, input_tensor, padding=True, one_sided=one_sided)
        elif one_sided:
            self._write_columns_in_place(ids, input_tensor)
        else:
            self._write_columns_in_turns(ids, input_tensor)

    def _write_columns_in_place(self, ids: torch.Tensor, values: torch.Tensor) -> None:
        """Touches only the window's columns, since other ranks may be writing the others."""
        table = self.table
        ids = ids.to(table.group.device, torch.int64)
        values = values.to(table.group.device, self.dtype).expand(*ids.shape, self.shape[1])
        _check_below(ids, len(table), "a table")
        values = values[ids >= 0]
        # `place` turns each id into its row in its owner's shard.
        places = ids[ids >= 0].cpu()
        owners = torch.empty_like(places)
        table._native.place(places.numpy(), owners.numpy())
        rows = places.to(ids.device)
        owners = owners.to(ids.device)
        for rank in range(table.group.size):
            shard = self._columns(tensor_of(table._native.view(rank), table.dtype, table._gpu))
            owned = owners == rank
            shard[rows[owned]] = values[owned]
        table.group._await_views()

    def _write_columns_in_turns(self, ids: torch.Tensor, values: torch.Tensor) -> None:
        """Reads whole rows and writes them back. So ranks with other columns take turns."""
        group = self.table.group
        columns = self._window[1]
        with group._entry:
            values = values.expand(*ids.shape, len(columns))
            _check_below(ids, len(self.table), "a table")
            no_ids = ids[:0]
        # A one-sided gather tells nobody of its failure, and the peers would wait in the scatter.
        gather_entry = NO_PEERS if self.table._collective else group._entry
        own_window = json.dumps([columns.start, columns.stop]).encode()
        windows = group._native.all_gather(own_window)
        for window in dict.fromkeys(windows):
            own_turn = window == own_window
            turn_ids = ids if own_turn else no_ids
            with gather_entry:
                rows = self.table.gather(turn_ids, padding=True)
            with group._entry:
                if own_turn:
                    self._columns(rows).copy_(values)
            self.table.scatter(turn_ids, rows, padding=True)

    def get_sub_tensor(self, starts: Sequence[int], ends: Sequence[int]) -> "WholeMemoryTensor":
        """A window from `starts` to `ends`, in which -1 stands for the edge."""
        if not len(starts) == len(ends) == self.dim():
            raise InvalidInputError(
                f"a window on {self.dim()} dimensions needs as many starts and ends"
            )
        window = []
        for span, start, end in zip(self._window, starts, ends, strict=True):
            first = 0 if start == -1 else start
            last = len(span) if end == -1 else end
            if not 0 <= first <= last <= len(span):
                raise InvalidInputError(
                    f"the window from {starts} to {ends} does not fit {self.shape}"
                )
            window.append(span[first:last])
        return WholeMemoryTensor(self.table, self._comm, self._cached, window)

    def _view(self, rank: int | None, first: int, host_view: bool) -> tuple[torch.Tensor, int]:
        """The window's part of a view that begins at the id `first`, and its row in the window."""
        # WholeGraph's views work at any time, which those behind a write-back cache would not.
        self.table._native.retire_write_back()
        view = self.table._native.view(rank)
        if host_view and view.gpu is not None:
            raise UnsupportedError("a table in GPU memory has no host view")
        rows = tensor_of(view, self.table.dtype, None if host_view else self.table._gpu)
        span = self._window[0]
        shown = rows[max(span.start - first, 0) : max(span.stop - first, 0)]
        shown = self._columns(shown)
        if self._cached:
            shown = Guarded.of(shown, Guard(self._cache_is_empty, _STALE_CACHE))
        rows_before = min(max(first - span.start, 0), len(span))
        return shown, rows_before

    def _cache_is_empty(self) -> bool:
        return not self.table._native.cache_may_hold_rows()

    def _shard(self, rank: int, host_view: bool) -> tuple[torch.Tensor, int]:
        rows_before = sum(self.table._native.shard_rows()[:rank])
        return self._view(rank, rows_before, host_view)

    def get_local_tensor(self, host_view: bool = False) -> tuple[torch.Tensor, int]:
        """This rank's rows with no copy, and the number of rows before them."""
        return self._shard(self._comm.get_rank(), host_view)

    def get_global_tensor(self, host_view: bool = False) -> tuple[torch.Tensor, int]:
        """All rows of a continuous tensor with no copy, and 0."""
        return self._view(None, 0, host_view)

    def get_all_chunked_tensor(
        self, host_view: bool = False
    ) -> tuple[list[torch.Tensor], list[int]]:
        """What `get_local_tensor` gives on each rank, for a continuous or chunked tensor."""
        shards = [self._shard(rank, host_view) for rank in range(self._comm.get_size())]
        return [rows for rows, _ in shards], [first for _, first in shards]

    def _whole(self) -> Table:
        if self.shape != self.table.shape:
            raise UnsupportedError(
                "a sub-tensor is not loaded or saved: use the tensor that it belongs to"
            )
        return self.table

    def from_filelist(
        self, filelist: FileList, round_robin_size: int = 0, file_format: str = "binary"
    ) -> None:
        """Loads the rows in id order, whatever the partition."""
        self.table._native.load_files(self._files(filelist, file_format))

    def _files(self, filelist: FileList, file_format: str = "binary") -> _native.Files:
        """The files, ready for a collective load."""
        with self._comm.group._entry:
            self._whole().group._await_views()
            return files_of(filelist, file_format, self.shape[1] if self.dim() > 1 else 0)

    def _part_files(self, file_prefix: str, part_count: int | None) -> _native.Files:
        with self._comm.group._entry:
            paths = get_part_file_list(file_prefix, part_count or self._comm.get_size())
        return self._files(paths)

    def from_file_prefix(self, file_prefix: str, part_count: int | None = None) -> None:
        """Loads what `to_file_prefix` wrote on `part_count` ranks, by default as many as now."""
        self.table._native.load_files(self._part_files(file_prefix, part_count))

    def local_to_file(self, filename: str) -> None:
        """Writes this rank's rows back to back. The file takes its name only once it is whole."""
        rows, _ = self.get_local_tensor()
        block_rows = max(1, _WRITE_BYTES // (self.stride()[0] * rows.element_size()))
        path = os.path.realpath(as_path(filename))
        folder, name = os.path.split(path)
        partial = os.path.join(folder, f".{name}.{os.urandom(8).hex()}.partial")
        try:
            with open(partial, "wb") as file:
                for block in rows.split(block_rows):
                    elements = block.cpu().contiguous().flatten()
                    file.write(elements.view(torch.uint8).numpy().data)
                file.flush()
                os.fsync(file.fileno())
            os.replace(partial, path)
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.remove(partial)

    def to_file_prefix(self, file_prefix: str) -> None:
        """Writes a part file for each rank."""
        with self._comm.group._entry:
            table = self._whole()
        table.export_parts(file_prefix)


def make_table(
    comm: WholeMemoryCommunicator,
    memory_type: str,
    memory_location: str,
    sizes: Sequence[int],
    **settings: Any,
) -> Table:
    """A table of zeros, from WholeGraph's words for its placement."""
    with comm.group._entry:
        location = comm._location(memory_location)
    return Table(sizes, layout=memory_type, location=location, group=comm.group, **settings)


def create_wholememory_tensor(
    comm: WholeMemoryCommunicator,
    memory_type: str,
    memory_location: str,
    sizes: Sequence[int],
    dtype: torch.dtype,
    strides: Sequence[int] | None,
    tensor_entry_partition: Sequence[int] | None = None,
) -> WholeMemoryTensor:
    """A tensor of zeros. Rows are never padded, whatever the `strides`."""
    table = make_table(
        comm, memory_type, memory_location, sizes, dtype=dtype, partition=tensor_entry_partition
    )
    return WholeMemoryTensor(table, comm)


def create_wholememory_tensor_from_filelist(
    comm: WholeMemoryCommunicator,
    memory_type: str,
    memory_location: str,
    filelist: FileList,
    dtype: torch.dtype,
    last_dim_size: int | None = None,
    last_dim_strides: int = -1,
    tensor_entry_partition: Sequence[int] | None = None,
    file_format: str = "binary",
    expected_entry_count: int | None = None,
    expected_shape: Sequence[int] | None = None,
    fail_on_dtype_mismatch: bool = False,
) -> WholeMemoryTensor:
    """A tensor of the files' rows. A `last_dim_size` of 0 makes it 1-D."""
    with comm.group._entry:
        expected = Expected(expected_entry_count, expected_shape, fail_on_dtype_mismatch)
        sizes = shape_of(filelist, file_format, dtype, last_dim_size, expected)
    tensor = create_wholememory_tensor(
        comm, memory_type, memory_location, sizes, dtype, None, tensor_entry_partition
    )
    tensor.from_filelist(filelist, file_format=file_format)
    return tensor


def destroy_wholememory_tensor(wm_tensor: WholeMemoryTensor) -> None:
    """Frees the memory, unless this is a sub-tensor."""
    if not wm_tensor._is_window:
        wm_tensor.table.close()
