"""Reading one attribute's rows for each batch."""

import abc
import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from .. import _native
from .._collective import NO_PEERS
from .._errors import InvalidInputError, UnsupportedError
from .._graph_inputs import EdgeType
from .._libraries import Raw, current_stream
from .._table import Table
from .._tensors import TORCH_DTYPES
from ._copies import Copies, Copy
from ._inputs import Fields
from ._layout import Ids, Subgraph
from ._outputs import Outputs
from ._padding import raw
from ._sources import describe
from ._values import Entry, Lookup, Stored

POOLED = "x"
POOLED_FIELD = "x_pooled"
NO_BUDGET = 2**63

_POOLED_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_NO_IDS = torch.empty(0, dtype=torch.int64)


class Reader(abc.ABC):
    def __init__(self, entry: Entry, pooling: str | None) -> None:
        self.owner = entry.owner
        self.name = entry.name
        self.key = (entry.owner, entry.name)
        self._axis = entry.axis
        is_pooled = entry.name == POOLED and isinstance(entry.owner, str)
        self.pooling = pooling if is_pooled else None

    def ids(self, subgraph: Subgraph) -> Ids | None:
        """The rows that it reads: with those of the last hop, if it pools them."""
        if self.pooling is not None and isinstance(self.owner, str):
            return subgraph.ids_with_last_hop[self.owner]
        return subgraph.ids.get(self.owner)

    def _pooled_types(self, subgraph: Subgraph) -> list[EdgeType]:
        return [name for name in subgraph.bags if self.pooling and name[0] == self.owner]

    def _check_poolable(self, row_shape: Sequence[int], dtype: torch.dtype) -> None:
        if self.pooling and (len(row_shape) != 1 or dtype not in _POOLED_DTYPES):
            raise InvalidInputError(
                f"`pool_last_hop` needs rows of floats, but {describe(*self.key)} has rows of "
                f"{dtype} in the shape {tuple(row_shape)}"
            )

    @abc.abstractmethod
    def read(self, subgraph: Subgraph, outputs: Outputs) -> Fields:
        """The attribute's rows for the next batch, and its pools."""


class _NativeReader(Reader):
    """One whose rows the native module writes."""

    def __init__(
        self, entry: Entry, pooling: str | None, row_shape: tuple[int, ...], dtype: torch.dtype
    ) -> None:
        super().__init__(entry, pooling)
        self._check_poolable(row_shape, dtype)
        self._row_shape = row_shape
        self._dtype = dtype

    def _allocate(self, subgraph: Subgraph, outputs: Outputs) -> tuple[Fields, Any]:
        """The tensors to fill, and the same as the native module takes them."""
        ids = subgraph.ids.get(self.owner)
        shape = (0 if ids is None else ids.size, *self._row_shape)
        rows = outputs.empty(self.key, shape, self._dtype)
        fields: Fields = {self.key: None if ids is None else rows.movedim(0, self._axis)}
        pools = []
        for edge_type in self._pooled_types(subgraph):
            positions, offsets = subgraph.bags[edge_type]
            key = (edge_type, POOLED_FIELD)
            fields[key] = outputs.empty(key, (len(offsets) - 1, *self._row_shape), self._dtype)
            pools.append((raw(positions), raw(offsets), raw(fields[key])))
        return fields, (raw(rows), pools, self.pooling or "sum")


class ArrayReader(_NativeReader):
    """Reads a tensor where it lies."""

    def __init__(
        self, entry: Entry, pooling: str | None, rows: torch.Tensor, copies: Copies
    ) -> None:
        super().__init__(entry, pooling, tuple(rows.shape[1:]), rows.dtype)
        self._rows = rows
        self._group = copies.group

    def read(self, subgraph: Subgraph, outputs: Outputs) -> Fields:
        fields, native_outputs = self._allocate(subgraph, outputs)
        ids = self.ids(subgraph)
        if ids is not None:
            arrays = [raw(self._rows), raw(ids.padded())]
            stream = current_stream(self._group._gpu)
            _native.read_array(
                self._group._native, arrays, math.prod(self._row_shape), native_outputs, stream
            )
        return fields


class TableReader(_NativeReader):
    """Reads a table, whose slow rows it fetches a window ahead."""

    def __init__(
        self, entry: Entry, pooling: str | None, stored: Stored, copy: Copy | None
    ) -> None:
        super().__init__(entry, pooling, stored.row_shape, TORCH_DTYPES[stored.table.dtype])
        self.table: Table = stored.table
        self.needs_peers = stored.table._native.needs_peers()
        self.lookahead = _native.Lookahead(stored.table._native)
        self.copy = copy

    def _raw_ids(self, subgraphs: Sequence[Subgraph]) -> list[Raw]:
        found = map(self.ids, subgraphs)
        return [raw(_NO_IDS if ids is None else ids.padded()) for ids in found]

    def bytes_for(self, subgraphs: Sequence[Subgraph]) -> int:
        return self.lookahead.bytes_for(self._raw_ids(subgraphs), current_stream(self.table._gpu))

    def push(self, subgraphs: Sequence[Subgraph], window: int, budget: int) -> None:
        """The caller keeps the `subgraphs` until they have been read."""
        batches = self._raw_ids(subgraphs)
        if self.needs_peers:
            batches += [raw(_NO_IDS)] * (window - len(batches))
        self.lookahead.push(batches, budget, current_stream(self.table._gpu))

    def read(self, subgraph: Subgraph, outputs: Outputs) -> Fields:
        with self.table.group._entry if self.needs_peers else NO_PEERS:
            if self.copy is not None:
                self.copy.refresh()
            fields, native_outputs = self._allocate(subgraph, outputs)
        self.lookahead.pop(native_outputs, current_stream(self.table._gpu))
        return fields


class LookupReader(Reader):
    """Has torch or an embedding give the rows, so that they have a gradient."""

    def __init__(self, entry: Entry, pooling: str | None, lookup: Lookup) -> None:
        super().__init__(entry, pooling)
        self.lookup = lookup

    def read(self, subgraph: Subgraph, outputs: Outputs) -> Fields:
        ids = self.ids(subgraph)
        if ids is None:
            return {self.key: None}
        rows = self.lookup.read(ids.real).to(outputs.device)
        self._check_poolable(rows.shape[1:], rows.dtype)
        if subgraph.padded:
            zeros = rows.new_zeros((ids.size, *rows.shape[1:]))
            rows = zeros.index_copy(0, ids.hops.places(rows.device), rows)
        kept = rows[: subgraph.ids[self.owner].size] if self.pooling else rows
        fields: Fields = {self.key: kept.movedim(0, self._axis) if self._axis else kept}
        for edge_type in self._pooled_types(subgraph):
            positions, offsets = subgraph.bags[edge_type]
            fields[edge_type, POOLED_FIELD] = F.embedding_bag(
                positions, rows, offsets, mode=self.pooling or "sum", include_last_offset=True
            )
        fields = {key: outputs.adopt(key, values) for key, values in fields.items()}
        for values in fields.values():
            if subgraph.padded and values.requires_grad and values.is_cuda:
                values.register_hook(functools.partial(_refuse_capture, describe(*self.key)))
        return fields


def _refuse_capture(attribute: str, gradient: torch.Tensor) -> None:
    """A replay would send every batch's gradients to the rows of this one."""
    if torch.cuda.is_current_stream_capturing():
        raise UnsupportedError(
            f"{attribute} is trainable, so its backward pass cannot be captured in a CUDA graph: "
            "run this step eagerly"
        )


def reader_for(entry: Entry, pooling: str | None, copies: Copies) -> Reader:
    value = entry.value
    if isinstance(value, Stored):
        return TableReader(entry, pooling, value, None)
    if isinstance(value, Lookup):
        return LookupReader(entry, pooling, value)
    rows = value.movedim(entry.axis, 0) if entry.axis else value
    is_plain = type(rows) is torch.Tensor and rows.layout is torch.strided and not rows.is_neg()
    if (
        not is_plain
        or rows.requires_grad
        or rows.dtype not in TORCH_DTYPES.values()
        or not rows.numel()
    ):
        lookup = Lookup(len(rows), lambda ids: rows.index_select(0, ids.to(rows.device)))
        return LookupReader(entry, pooling, lookup)
    copy = copies.table_for(rows)
    if copy is None:
        return ArrayReader(entry, pooling, rows, copies)
    return TableReader(entry, pooling, Stored(copy.made, tuple(rows.shape[1:])), copy)
