"""The gradients that a table's lookups leave, and an optimizer's step on them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from . import _native
from ._arguments import hold_values
from ._errors import InvalidInputError, UnsupportedError
from ._libraries import current_stream, library_of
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


class _Lookup(NamedTuple):
    ids: torch.Tensor
    rows: torch.Tensor
    """The gradient of each id."""
    stream: int
    """The stream in which both are ready."""


class Gradients:
    """The gradients of one table since its last step: each lookup's ids, with a row for each."""

    def __init__(self, table: Table, padding_idx: int | None = None) -> None:
        self._row_shape = table.shape[1:]
        self._gpu = table._gpu
        self._padding_idx = padding_idx
        self._lookups: list[_Lookup] = []

    def __bool__(self) -> bool:
        return bool(self._lookups)

    def add(self, ids: torch.Tensor, rows: torch.Tensor) -> None:
        """Keeps copies: loaders reuse their ids, and autograd hands one buffer to many inputs."""
        ids = ids.to(rows.device, torch.int64, copy=True, memory_format=torch.contiguous_format)
        ids = ids.view(-1)
        if self._padding_idx is not None:
            ids.masked_fill_(ids == self._padding_idx, -1)
        rows = rows.detach().clone(memory_format=torch.contiguous_format)
        rows = rows.view(len(ids), *self._row_shape)
        self._lookups.append(_Lookup(ids, rows, current_stream(self._gpu)))

    def clear(self) -> None:
        self._lookups = []

    def _move_to_current_stream(self) -> None:
        if self._gpu is None:
            return
        stream = current_stream(self._gpu)
        for position, lookup in enumerate(self._lookups):
            if lookup.stream != stream:
                follow_stream(self._gpu, lookup.stream, (lookup.ids, lookup.rows))
                self._lookups[position] = lookup._replace(stream=stream)

    def as_float32(self) -> list[torch.Tensor]:
        """The rows of each lookup, to be scaled or inspected in place. Padding's are zeros."""
        self._move_to_current_stream()
        self._lookups = [lookup._replace(rows=lookup.rows.float()) for lookup in self._lookups]
        if self._padding_idx is not None:
            for lookup in self._lookups:
                is_padding = lookup.ids < 0
                lookup.rows.masked_fill_(is_padding[:, None] if self._row_shape else is_padding, 0)
        return [lookup.rows for lookup in self._lookups]

    def concatenated(self) -> tuple[torch.Tensor, torch.Tensor]:
        """All ids, and their rows."""
        self._move_to_current_stream()
        if not self._lookups:
            return torch.empty(0, dtype=torch.int64), torch.empty(0)
        if len(self._lookups) == 1:
            return self._lookups[0].ids, self._lookups[0].rows
        ids = torch.cat([lookup.ids for lookup in self._lookups])
        rows = torch.cat([lookup.rows for lookup in self._lookups])
        return ids, rows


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
        ids, rows = gradients.concatenated()
        index = library_of(ids).hold(ids)
        values = hold_values(rows, index.shape, table.shape[1:])
        stream = current_stream(table._gpu)
    native.step(index.raw, values.raw, stream, numbers)
    gradients.clear()
