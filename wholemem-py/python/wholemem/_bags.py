"""What callers pass as the bags of a pool, checked and made compact."""

from typing import Any, NamedTuple

import numpy as np

from ._arguments import as_ids
from ._dtype import DTYPES, DType
from ._errors import InvalidInputError
from ._libraries import Held, Raw, library_of

# The native module knows them by their positions.
_MODES = ("sum", "mean", "max")
_POOLED_AS_THEY_ARE = ("float16", "bfloat16")

RawPool = tuple[Raw, Raw | None, int, Raw | None, int]
"""A pool as the native module takes it. `Bags.raw` names the five parts."""


class Bags(NamedTuple):
    ids: Held
    offsets: Held | None
    """Absent if the last axis of the ids makes the bags."""
    weights: Held | None
    shape: tuple[int, ...]
    """That of the bags themselves."""

    def raw(self, mode: Any) -> RawPool:
        offsets = None if self.offsets is None else self.offsets.raw
        size = self.ids.shape[-1] if self.offsets is None else 0
        weights = None if self.weights is None else self.weights.raw
        return self.ids.raw, offsets, size, weights, mode_code(mode)

    def arrays(self) -> list[Held]:
        return [each for each in (self.ids, self.offsets, self.weights) if each is not None]

    def needs_wait(self) -> bool:
        return any(library_of(each.array).needs_wait for each in self.arrays())


def mode_code(mode: Any) -> int:
    if not isinstance(mode, str) or mode not in _MODES:
        raise InvalidInputError(f"the mode {mode!r} is none of {', '.join(_MODES)}")
    return _MODES.index(mode)


def pooled_dtype(stored: DType) -> DType:
    """What the rows of a table of `stored` are pooled as, unless the caller says."""
    return stored if str(stored) in _POOLED_AS_THEY_ARE else DTYPES["float32"]


def _hold(array: Any, copy: bool) -> Held:
    library = library_of(array)
    return library.hold(library.copy(array) if copy else array)


def _hold_offsets(offsets: Any, copy: bool) -> Held:
    library = library_of(offsets)
    array = library.convert(offsets)
    dtype = library.dtype(array)
    if len(array.shape) != 1:
        raise InvalidInputError(f"the offsets are one list, not of shape {tuple(array.shape)}")
    if array.shape[0] == 0:
        raise InvalidInputError(
            "the offsets are empty, but have one entry more than there are bags"
        )
    if dtype is not DTYPES["int64"] and dtype is not DTYPES["int32"]:
        if "int" not in dtype:
            raise InvalidInputError(f"offsets must be integers, not {dtype}")
        array = library.widen(array)
    return _hold(array, copy)


def hold_bags(ids: Any, offsets: Any, weights: Any, rows: int, copy: bool = False) -> Bags:
    """With `copy`, the result does not change when the caller's arrays do."""
    index = _hold(as_ids(library_of(ids), ids, rows), copy)
    shape = tuple(index.shape)
    factors = None
    if weights is not None:
        factors = _hold(library_of(weights).convert(weights), copy)
        if tuple(factors.shape) != shape:
            raise InvalidInputError(
                f"the weights have shape {tuple(factors.shape)}, but the ids have {shape}"
            )
    if offsets is not None:
        if len(shape) != 1:
            raise InvalidInputError(f"offsets divide one list of ids, not ids of shape {shape}")
        bounds = _hold_offsets(offsets, copy)
        return Bags(index, bounds, factors, (bounds.count - 1,))
    if len(shape) < 2:
        raise InvalidInputError(
            f"ids of shape {shape} need offsets, or else the shape (bags, ids in a bag)"
        )
    if shape[-1] == 0:
        # No number of ids tells how many such bags there are.
        empty_bags = np.zeros(np.prod(shape[:-1]) + 1, np.int64)
        return Bags(index, _hold(empty_bags, False), factors, shape[:-1])
    return Bags(index, None, factors, shape[:-1])
