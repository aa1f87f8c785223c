"""The gradients that a table's lookups leave, and an optimizer's step on them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from . import _native
from ._arguments import hold_values
from ._errors import UnsupportedError
from ._libraries import current_stream, library_of
from ._table import Table
from ._tensors import follow_stream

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
    stream: int


class Gradients:
    """The gradients of one table since its last step: the ids of each lookup, with a row for each."""

    def __init__(self, table: Table, padding_idx: int | None = None) -> None:
        self._row, self._gpu, self._padding_idx = table.shape[1:], table._gpu, padding_idx
        self._lookups: list[_Lookup] = []

    def __bool__(self) -> bool:
        return bool(self._lookups)

    def add(self, ids: torch.Tensor, rows: torch.Tensor) -> None:
        """Keeps copies. Loaders reuse their ids, and autograd hands one buffer to several inputs."""
        ids = ids.to(
            rows.device, torch.int64, copy=True, memory_format=torch.contiguous_format
        ).view(-1)
        if self._padding_idx is not None:
            ids.masked_fill_(ids == self._padding_idx, -1)
        rows = rows.detach().clone(memory_format=torch.contiguous_format).view(len(ids), *self._row)
        self._lookups.append(_Lookup(ids, rows, current_stream(self._gpu)))

    def clear(self) -> None:
        self._lookups = []

    def _in_this_stream(self) -> list[_Lookup]:
        stream = current_stream(self._gpu)
        for position, lookup in enumerate(self._lookups):
            if self._gpu is not None and lookup.stream != stream:
                follow_stream(self._gpu, lookup.stream, (lookup.ids, lookup.rows))
                self._lookups[position] = lookup._replace(stream=stream)
        return self._lookups

    def as_float32(self) -> list[torch.Tensor]:
        """The rows of each lookup, to be scaled or inspected in place. Those of padding are zeros."""
        self._lookups = [
            lookup._replace(rows=lookup.rows.float()) for lookup in self._in_this_stream()
        ]
        for ids, rows, _ in self._lookups if self._padding_idx is not None else ():
            rows.masked_fill_((ids < 0).view(-1, *[1] * len(self._row)), 0)
        return [lookup.rows for lookup in self._lookups]

    def joined(self) -> tuple[torch.Tensor, torch.Tensor]:
        """All ids, and their rows."""
        lookups = self._in_this_stream()
        if len(lookups) == 1:
            return lookups[0].ids, lookups[0].rows
        if not lookups:
            return torch.empty(0, dtype=torch.int64), torch.empty(0)
        return torch.cat([each.ids for each in lookups]), torch.cat([each.rows for each in lookups])


def hyperparameters(given: Mapping[str, Any]) -> dict[str, Any]:
    """The checked numbers of a step, from a parameter group."""
    for name in _NOT_OFFERED:
        if given.get(name):
            raise UnsupportedError(f"wholemem's optimizers have no {name}")
    beta1, beta2 = given.get("betas", (0.9, 0.999))
    numbers = {
        **{name: float(given.get(name, default)) for name, default in _DEFAULTS.items()},
        "lr": float(given["lr"]),
        "betas": (float(beta1), float(beta2)),
        "stochastic_rounding": bool(given.get("stochastic_rounding", True)),
    }
    _native.check_step(numbers)
    return numbers


def step(
    table: Table, native: _native.Optimizer, gradients: Gradients, numbers: dict[str, Any]
) -> None:
    """Applies `gradients`, and uses them up. Collective, also on a rank that has none."""
    with table.group._preparing():
        ids, rows = gradients.joined()
        index = library_of(ids).hold(ids)
        values = hold_values(rows, index.shape, table.shape[1:])
    native.step(index.raw, values.raw, current_stream(table._gpu), numbers)
    gradients.clear()
