"""Telling whether an array has changed since it was copied."""

from typing import Any

import numpy as np
import torch

from ._feature_store import as_tensor

_PARTS = 256
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def version(source: Any) -> int | None:
    """How often torch has changed `source` in place, if it counts that."""
    is_counted = isinstance(source, torch.Tensor) and not source.is_inference()
    return source._version if is_counted else None


def checksum(source: Any) -> Any:
    """It also tells changes through numpy and `.data`, at far less cost than a hash.

    It has sums of the values' bits, so it misses a reordering within one of its parts.
    """
    if type(source) is tuple:
        return list(map(checksum, source))
    is_array = type(source) is torch.Tensor or isinstance(source, np.ndarray)
    if not is_array or source.ndim == 0:
        return None
    values = as_tensor(source).detach()
    if values.element_size() not in _INTEGERS:
        return None
    bits = values.view(_INTEGERS[values.element_size()])
    axis = bits.shape.index(max(bits.shape))
    sums = [part.sum(axis) for part in bits.tensor_split(_PARTS, axis)]
    return hash(torch.stack(sums).cpu().numpy().tobytes())
