"""An optimizer step on the gradients that a table's lookups have left."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from . import _native
from ._arguments import as_ids, hold_values
from ._libraries import current_stream, library_of
from ._table import Table

Gradients = Sequence[tuple[torch.Tensor, torch.Tensor]]
"""The ids of each lookup, flat, with a row for each."""

_DEFAULTS = {"weight_decay": 0.0, "alpha": 0.99, "eps": 1e-8, "scale": 1.0}


def step(table: Table, native: _native.Optimizer, received: Gradients, given: Mapping[str, Any]) -> None:
    """Collective, also on a rank that has received nothing."""
    with table.group._preparing():
        received = received or [(torch.empty(0, dtype=torch.int64), torch.empty(0))]
        ids, gradients = (
            torch.cat(parts) if len(parts) > 1 else parts[0] for parts in zip(*received, strict=True)
        )
        index = library_of(ids).hold(as_ids(library_of(ids), ids, len(table)))
        rows = hold_values(gradients, index.shape, table.shape[1:])
        beta1, beta2 = given.get("betas", (0.9, 0.999))
        numbers = {
            **{name: float(given.get(name, default)) for name, default in _DEFAULTS.items()},
            "lr": float(given["lr"]),
            "betas": (float(beta1), float(beta2)),
            "stochastic_rounding": bool(given.get("stochastic_rounding", True)),
        }
    native.step(index.raw, rows.raw, current_stream(table._gpu), numbers)
