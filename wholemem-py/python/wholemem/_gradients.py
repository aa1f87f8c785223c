"""The gradients that a table's lookups leave for its next step."""

from typing import NamedTuple

import torch

from . import _native
from ._errors import UnsupportedError
from ._libraries import Raw, current_stream
from ._table import Table
from ._tensors import follow_stream, raw_tensor

RawGradients = tuple[Raw, Raw, tuple[Raw, Raw] | None, _native.Route | None]
"""The ids, their rows, their shares and their route, as the native module takes them."""

_CAPTURED_APART = (
    "an embedding's backward pass and its optimizer's step belong in the same CUDA graph, or both "
    "outside: the graph would lose the gradients, or step with old ones. Before a capture, call "
    "`zero_grad`"
)


class Shares(NamedTuple):
    """How ids share the rows of a gradient, as those of a bag do."""

    rows: torch.Tensor
    """For each id, the index of its row, as int32."""
    factors: torch.Tensor
    """For each id, what its row is multiplied by, as float32."""


class Lookup(NamedTuple):
    """Its tensors are contiguous, and lie on the group's device."""

    ids: torch.Tensor
    rows: torch.Tensor
    """The gradient of each id, unless they are shared."""
    shares: Shares | None
    route: _native.Route | None
    stream: int
    """The stream in which all are ready."""

    def as_shares(self) -> Shares:
        if self.shares is not None:
            return self.shares
        rows = torch.arange(self.ids.numel(), dtype=torch.int32, device=self.rows.device)
        return Shares(rows, torch.ones_like(rows, dtype=torch.float32))

    def raw(self) -> RawGradients:
        device = self.rows.get_device()
        gpu = None if device < 0 else device
        shares = None
        if self.shares is not None:
            shares = raw_tensor(self.shares.rows, gpu), raw_tensor(self.shares.factors, gpu)
        return raw_tensor(self.ids, gpu), raw_tensor(self.rows, gpu), shares, self.route


def is_capturing(stream: int) -> bool:
    """Whether `stream`, which is torch's current one, is being captured in a CUDA graph."""
    return stream != 0 and torch.cuda.is_current_stream_capturing()


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_contiguous():
        return tensor.clone()
    return tensor.contiguous()


class Gradients:
    """The gradients of one table since its last step: each lookup's ids, and their rows."""

    def __init__(self, table: Table, padding_idx: int | None = None) -> None:
        self._row_shape = table.shape[1:]
        self._gpu = table._gpu
        self._padding_idx = padding_idx
        self._lookups: list[Lookup] = []
        # Whether a graph holds a backward pass that no step in it has followed.
        self._captured = False
        # Whether any of the lookups are no graph's.
        self._eager = False

    def __bool__(self) -> bool:
        return bool(self._lookups)

    def add(
        self,
        ids: torch.Tensor,
        rows: torch.Tensor,
        shares: Shares | None = None,
        route: _native.Route | None = None,
    ) -> None:
        """Keeps copies: loaders reuse their ids, and autograd hands one buffer to many inputs."""
        ids = _copy(ids)
        if ids.dtype is not torch.int64 or ids.device != rows.device:
            ids = ids.to(rows.device, torch.int64, non_blocking=rows.is_cuda)
        self.adopt(ids, _copy(rows.detach() if rows.requires_grad else rows), shares, route)

    def adopt(
        self,
        ids: torch.Tensor,
        rows: torch.Tensor,
        shares: Shares | None = None,
        route: _native.Route | None = None,
    ) -> None:
        """As `add`, for contiguous int64 ids and rows on one device, which nothing else uses."""
        if self._padding_idx is not None:
            ids.masked_fill_(ids == self._padding_idx, -1)
            route = None
        stream = current_stream(self._gpu)
        if is_capturing(stream):
            self._captured = True
        else:
            self._eager = True
        self._lookups.append(Lookup(ids, rows, shares, route, stream))

    def clear(self) -> None:
        self._lookups = []
        self._eager = False

    def check_capture(self, capturing: bool) -> None:
        """Refuses a step that is captured while a backward pass was not, or the reverse."""
        captured_alone = self._captured and not capturing
        self._captured = False
        if captured_alone:
            self.clear()
        if captured_alone or (capturing and self._eager):
            raise UnsupportedError(_CAPTURED_APART)

    def _move_to(self, stream: int) -> None:
        """`stream` is the current one."""
        for position, lookup in enumerate(self._lookups):
            if lookup.stream != stream and self._gpu is not None:
                arrays = (lookup.ids, lookup.rows, *(lookup.shares or ()))
                follow_stream(self._gpu, lookup.stream, arrays)
                self._lookups[position] = lookup._replace(stream=stream)

    def _as_lists(self, lookup: Lookup) -> Lookup:
        """The same lookup, with one dimension of ids."""
        ids = lookup.ids.view(-1)
        count = len(ids if lookup.shares is None else lookup.rows)
        return lookup._replace(ids=ids, rows=lookup.rows.view(count, *self._row_shape))

    def as_float32(self) -> list[torch.Tensor]:
        """The rows of each lookup, to be scaled or inspected in place. Padding's are zeros."""
        self._move_to(current_stream(self._gpu))
        lookups = map(self._as_lists, self._lookups)
        self._lookups = [lookup._replace(rows=lookup.rows.float()) for lookup in lookups]
        if self._padding_idx is not None:
            for lookup in self._lookups:
                is_padding = lookup.ids < 0
                if lookup.shares is not None:
                    uses = lookup.shares.rows.new_zeros(len(lookup.rows))
                    is_padding = uses.index_add_(0, lookup.shares.rows, (~is_padding).int()) == 0
                lookup.rows.masked_fill_(is_padding[:, None] if self._row_shape else is_padding, 0)
        return [lookup.rows for lookup in self._lookups]

    def concatenated(self, stream: int) -> Lookup | None:
        """All lookups as one, if there are any. `stream` is the current one."""
        if len(self._lookups) == 1 and self._lookups[0].stream == stream:
            return self._lookups[0]
        self._move_to(stream)
        if len(self._lookups) <= 1:
            return self._lookups[0] if self._lookups else None
        lookups = [self._as_lists(lookup) for lookup in self._lookups]
        ids = torch.cat([lookup.ids for lookup in lookups])
        rows = torch.cat([lookup.rows for lookup in lookups])
        any_shared = any(lookup.shares is not None for lookup in lookups)
        return Lookup(
            ids, rows, _concatenated_shares(lookups) if any_shared else None, None, stream
        )


def _concatenated_shares(lookups: list[Lookup]) -> Shares:
    rows = []
    factors = []
    first = 0
    for lookup in lookups:
        shares = lookup.as_shares()
        rows.append(shares.rows + first)
        factors.append(shares.factors)
        first += len(lookup.rows)
    return Shares(torch.cat(rows), torch.cat(factors))
