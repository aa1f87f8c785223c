"""The nodes or links that a loader goes through."""

import abc
from typing import Any, NamedTuple

import torch

from .._errors import InvalidInputError, OutOfRangeError
from .._graph_inputs import EdgeType
from ._feature_store import as_tensor
from ._values import Owner

Fields = dict[tuple[Owner, str], Any]
"""Attributes of a batch, by owner and name. None takes one out."""


class Start(NamedTuple):
    """What one batch is sampled from. Its tensors lie on the host."""

    size: int
    """The number of its inputs."""
    seeds: dict[str, torch.Tensor]
    times: dict[str, torch.Tensor] | None
    hidden: dict[EdgeType, torch.Tensor] | None
    fields: Fields


class Inputs(abc.ABC):
    tensors: list[torch.Tensor]
    """All that ranks must have alike to split them."""

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def start(self, positions: torch.Tensor, seed: int) -> Start: ...


def on_host(given: Any) -> torch.Tensor:
    """A copy, so that the loader does not change with the caller's array."""
    return as_tensor(given).detach().to("cpu", copy=True)


def integers(given: Any, what: str) -> torch.Tensor:
    values = on_host(given)
    is_whole = not (values.is_floating_point() or values.is_complex() or values.dtype is torch.bool)
    if not is_whole and values.numel():
        raise InvalidInputError(f"{what} must be integers, not {values.dtype}")
    return values.long()


def check_length(values: torch.Tensor, count: int, what: str, flat: bool = True) -> torch.Tensor:
    if values.shape[:1] != (count,) or (flat and values.dim() > 1):
        raise InvalidInputError(
            f"{what} has the shape {tuple(values.shape)}, but there are {count} inputs"
        )
    return values


def check_range(ids: torch.Tensor, nodes: int, what: str) -> None:
    for position in ((ids < 0) | (ids >= nodes)).nonzero()[:1, 0].tolist():
        raise OutOfRangeError(
            f"{what} has {int(ids[position])} at position {position}, which is out of range for "
            f"{nodes} nodes"
        )


def input_ids(given: Any, count: int) -> torch.Tensor | None:
    return None if given is None else check_length(on_host(given), count, "`input_id`")
