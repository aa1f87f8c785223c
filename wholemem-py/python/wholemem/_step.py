"""An optimizer's step on the gradients of several tables, in one collective call."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from . import _native
from ._errors import InvalidInputError, UnsupportedError
from ._gradients import Gradients, Lookup, RawGradients, is_capturing
from ._group import Group
from ._libraries import Raw
from ._tensors import raw_tensor

_METHODS = ("sgd", "adam", "adamw", "adagrad", "rmsprop", "rowwise_adagrad")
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

TableStep = tuple[RawGradients | None, _native.Step, Raw | None]
"""One table's gradients, hyperparameters and rate on the GPU, as the native module takes them."""


def check_method(method: Any) -> None:
    """The native module checks this too, but before it has entered the collective call."""
    if not isinstance(method, str) or method.lower() not in _METHODS:
        raise InvalidInputError(f"the optimizer {method!r} is none of {', '.join(_METHODS)}")


class Hyperparameters(NamedTuple):
    native: _native.Step
    rate: torch.Tensor | None
    """A learning rate that the GPU reads, in place of the one in `native`."""


def hyperparameters(given: Mapping[str, Any], group: Group, scale: float = 1.0) -> Hyperparameters:
    """The checked numbers of a step, from a parameter group."""
    for name in _NOT_OFFERED:
        if given.get(name):
            raise UnsupportedError(f"wholemem's optimizers have no {name}")
    lr = given["lr"]
    # Several ranks compare their rates, so they need them on the host.
    on_gpu = isinstance(lr, torch.Tensor) and group.size == 1 and _is_rate_on(lr, group)
    beta1, beta2 = given.get("betas", (0.9, 0.999))
    native = _native.Step(
        0.0 if on_gpu else float(lr),
        float(given.get("weight_decay", 0.0)),
        (float(beta1), float(beta2)),
        float(given.get("alpha", 0.99)),
        float(given.get("eps", 1e-8)),
        scale,
        bool(given.get("stochastic_rounding", True)),
    )
    return Hyperparameters(native, lr if on_gpu else None)


def _is_rate_on(lr: torch.Tensor, group: Group) -> bool:
    return lr.get_device() == group._gpu and lr.dtype is torch.float32 and lr.numel() == 1


class Batch(NamedTuple):
    """The arguments of one native call."""

    tables: list[TableStep]
    lookups: list[Lookup | None]
    """They own the memory."""


def as_batch(
    gradients: Sequence[Gradients], numbers: Sequence[Hyperparameters], stream: int
) -> Batch:
    """For tables of one group, whose current stream is `stream`."""
    lookups = [each.concatenated(stream) for each in gradients]
    if len(lookups) > 1:
        lookups = _with_one_dtype(lookups)
    tables: list[TableStep] = []
    for lookup, (native, rate) in zip(lookups, numbers, strict=True):
        raw_rate = None if rate is None else raw_tensor(rate, rate.get_device())
        tables.append((None if lookup is None else lookup.raw(), native, raw_rate))
    return Batch(tables, lookups)


def _with_one_dtype(lookups: list[Lookup | None]) -> list[Lookup | None]:
    if len({lookup.rows.dtype for lookup in lookups if lookup is not None}) <= 1:
        return lookups
    return [lookup and dataclasses.replace(lookup, rows=lookup.rows.float()) for lookup in lookups]


def check_capture(gradients: Sequence[Gradients], stream: int) -> bool:
    """Whether a step on `gradients` is being captured in a CUDA graph, as they must have been."""
    capturing = is_capturing(stream)
    matches = [each.matches_capture(capturing) for each in gradients]
    if not all(matches):
        raise UnsupportedError(
            "an embedding's backward pass and its optimizer's step belong in the same CUDA graph, "
            "or both outside: the graph would lose the gradients, or step with old ones. Before a "
            "capture, call `zero_grad`"
        )
    return capturing
