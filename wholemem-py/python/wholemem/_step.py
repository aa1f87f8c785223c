"""The gradients that a table's lookups leave, and an optimizer's step on them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from . import _native
from ._arguments import hold_array
from ._errors import InvalidInputError, UnsupportedError
from ._libraries import current_stream
from ._table import Table
from ._tensors import follow_stream

_METHODS = ("sgd", "adam", "adamw", "adagrad", "rmsprop")
_DEFAULTS = {"weight_decay": 0.0, "alpha": 0.99, "eps": 1e-8, "scale": 1.0}
# What torch's optimizers take and ours do not.
_NOT_OFFERED = (
    "momentum",
    "nesterov",
    "maximize",
    "amsgrad",
    "centered",
    "lr_decay",
    "initial_accumulator_value",
)


class Shares(NamedTuple):
    """How ids share the rows of a gradient, as those of a bag do."""

    rows: torch.Tensor
    """For each id, the index of its row, as int32."""
    factors: torch.Tensor
    """For each id, what its row is multiplied by, as float32."""


class _Lookup(NamedTuple):
    ids: torch.Tensor
    rows: torch.Tensor
    """The gradient of each id, unless they are shared."""
    shares: Shares | None
    stream: int
    """The stream in which all are ready."""

    def as_shares(self) -> Shares:
        if self.shares is not None:
            return self.shares
        rows = torch.arange(len(self.ids), dtype=torch.int32, device=self.rows.device)
        return Shares(rows, torch.ones_like(rows, dtype=torch.float32))


class Gradients:
    """The gradients of one table since its last step: each lookup's ids, and their rows."""

    def __init__(self, table: Table, padding_idx: int | None = None) -> None:
        self._row_shape = table.shape[1:]
        self._gpu = table._gpu
        self._padding_idx = padding_idx
        self._lookups: list[_Lookup] = []

    def __bool__(self) -> bool:
        return bool(self._lookups)

    def add(self, ids: torch.Tensor, rows: torch.Tensor, shares: Shares | None = None) -> None:
        """Keeps copies: loaders reuse their ids, and autograd hands one buffer to many inputs."""
        ids = ids.to(rows.device, torch.int64, copy=True, memory_format=torch.contiguous_format)
        ids = ids.view(-1)
        if self._padding_idx is not None:
            ids.masked_fill_(ids == self._padding_idx, -1)
        rows = rows.detach().clone(memory_format=torch.contiguous_format)
        rows = rows.view(len(ids if shares is None else rows), *self._row_shape)
        self._lookups.append(_Lookup(ids, rows, shares, current_stream(self._gpu)))

    def clear(self) -> None:
        self._lookups = []

    def _move_to_current_stream(self) -> None:
        if self._gpu is None:
            return
        stream = current_stream(self._gpu)
        for position, lookup in enumerate(self._lookups):
            if lookup.stream != stream:
                arrays = (lookup.ids, lookup.rows, *(lookup.shares or ()))
                follow_stream(self._gpu, lookup.stream, arrays)
                self._lookups[position] = lookup._replace(stream=stream)

    def as_float32(self) -> list[torch.Tensor]:
        """The rows of each lookup, to be scaled or inspected in place. Padding's are zeros."""
        self._move_to_current_stream()
        self._lookups = [lookup._replace(rows=lookup.rows.float()) for lookup in self._lookups]
        if self._padding_idx is not None:
            for lookup in self._lookups:
                is_padding = lookup.ids < 0
                if lookup.shares is not None:
                    uses = lookup.shares.rows.new_zeros(len(lookup.rows))
                    is_padding = uses.index_add_(0, lookup.shares.rows, (~is_padding).int()) == 0
                lookup.rows.masked_fill_(is_padding[:, None] if self._row_shape else is_padding, 0)
        return [lookup.rows for lookup in self._lookups]

    def concatenated(self) -> _Lookup:
        """All lookups as one."""
        self._move_to_current_stream()
        stream = current_stream(self._gpu)
        if not self._lookups:
            nothing = torch.empty((0, *self._row_shape))
            return _Lookup(torch.empty(0, dtype=torch.int64), nothing, None, stream)
        if len(self._lookups) == 1:
            return self._lookups[0]
        ids = torch.cat([lookup.ids for lookup in self._lookups])
        rows = torch.cat([lookup.rows for lookup in self._lookups])
        any_shared = any(lookup.shares is not None for lookup in self._lookups)
        return _Lookup(ids, rows, self._concatenated_shares() if any_shared else None, stream)

    def _concatenated_shares(self) -> Shares:
        rows = []
        factors = []
        first = 0
        for lookup in self._lookups:
            shares = lookup.as_shares()
            rows.append(shares.rows + first)
            factors.append(shares.factors)
            first += len(lookup.rows)
        return Shares(torch.cat(rows), torch.cat(factors))


def check_method(method: Any) -> None:
    """The native module checks this too, but before it has entered the collective call."""
    if not isinstance(method, str) or method.lower() not in _METHODS:
        raise InvalidInputError(f"the optimizer {method!r} is none of {', '.join(_METHODS)}")


def hyperparameters(given: Mapping[str, Any]) -> dict[str, Any]:
    """The checked numbers of a step, from a parameter group."""
    for name in _NOT_OFFERED:
        if given.get(name):
            raise UnsupportedError(f"wholemem's optimizers have no {name}")
    beta1, beta2 = given.get("betas", (0.9, 0.999))
    numbers: dict[str, Any] = {
        "lr": float(given["lr"]),
        "betas": (float(beta1), float(beta2)),
        "stochastic_rounding": bool(given.get("stochastic_rounding", True)),
    }
    for name, default in _DEFAULTS.items():
        numbers[name] = float(given.get(name, default))
    _native.check_step(numbers)
    return numbers


def step(
    table: Table, native: _native.Optimizer, gradients: Gradients, numbers: dict[str, Any]
) -> None:
    """Applies `gradients`, and clears them. Collective, also on a rank that has none."""
    with table.group._entry:
        lookup = gradients.concatenated()
        index = hold_array(lookup.ids)
        values = hold_array(lookup.rows)
        shares = None
        if lookup.shares is not None:
            rows = hold_array(lookup.shares.rows)
            factors = hold_array(lookup.shares.factors)
            shares = (rows.raw, factors.raw)
    native.step(index.raw, values.raw, shares, lookup.stream, numbers)
    gradients.clear()
