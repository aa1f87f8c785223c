"""What callers pass as ids, values and outputs, checked and made compact."""

import math
import operator
import os
from typing import Any

import numpy as np

from ._dtype import DTYPES, DType, as_dtype
from ._errors import InvalidInputError, OutOfRangeError
from ._libraries import Held, Library, library_of

PathLike = str | os.PathLike[str]

_INT32, _INT64 = DTYPES["int32"], DTYPES["int64"]
_MAX_IDS = 2**30


def natural(value: Any, what: str, limit: int = 2**64) -> int:
    """`value` as a whole number from 0 to below `limit`."""
    try:
        number = operator.index(value)
    except TypeError:
        raise InvalidInputError(f"{what} must be a whole number, not {value!r}") from None
    if not 0 <= number < limit:
        raise InvalidInputError(f"{what} must be at least 0 and below {limit}, not {number}")
    return number


def as_shape(shape: Any) -> list[int]:
    sizes = [shape] if isinstance(shape, int | np.integer) or not np.iterable(shape) else shape
    return [natural(size, "a table's size") for size in sizes]


def as_path(path: Any) -> str:
    if not isinstance(path, str | bytes | os.PathLike):
        raise InvalidInputError(f"{path!r} is no path")
    return os.path.expanduser(os.fsdecode(path))


def _check_count(ids: int) -> None:
    """The native module checks this too, but only after the ids are copied and the output is allocated."""
    if ids > _MAX_IDS:
        raise InvalidInputError(f"{ids} ids exceed the limit of {_MAX_IDS} for one call")


def as_ids(library: Library, ids: Any, rows: int) -> Any:
    """`ids` as an array of int32 or int64."""
    if isinstance(ids, slice | range):
        run = range(rows)[ids] if isinstance(ids, slice) else ids
        _check_count(len(run))
        return np.arange(run.start, run.stop, run.step, dtype=np.int64)
    array = library.convert(ids)
    try:
        dtype = library.dtype(array)
    except InvalidInputError:
        if getattr(array, "dtype", None) == np.dtype(object) and all(
            type(i) is int for i in array.flat
        ):
            raise OutOfRangeError(
                f"id {max(array.flat, key=abs)} is out of range for {rows} rows"
            ) from None
        raise InvalidInputError(
            f"ids must be integers, not {getattr(array, 'dtype', type(ids))}"
        ) from None
    if dtype is DTYPES["bool"]:
        if tuple(array.shape) != (rows,):
            raise OutOfRangeError(
                f"a mask of shape {tuple(array.shape)} does not fit a table of {rows} rows"
            )
        return library.positions(array)
    _check_count(math.prod(array.shape))
    if dtype is _INT64 or dtype is _INT32:
        return array
    # An empty list, and `torch.tensor([])`, have a float type that nobody chose.
    if "float" in dtype and 0 not in array.shape:
        raise InvalidInputError(f"ids must be integers, not {dtype}")
    return library.widen(array)


def hold_array(data: Any) -> Held:
    library = library_of(data)
    return library.hold(library.convert(data))


def hold_values(values: Any, ids_shape: tuple[int, ...], row: tuple[int, ...]) -> Held:
    """One row for each id. A number, or a single row, serves for all."""
    library, shape = library_of(values), (*ids_shape, *row)
    array = library.convert(values)
    held = library.hold(array)
    if held.shape == shape or held.raw[1] == 0 == np.prod(shape):
        return held
    if held.shape in ((), row):
        return library.hold(library.broadcast(array, shape))
    raise InvalidInputError(
        f"the values have shape {tuple(held.shape)}, but ids of shape {tuple(ids_shape)} need {shape}"
    )


def check_out(out: Any, shape: tuple[int, ...], dtype: Any) -> DType:
    """The dtype of the caller's `out`, if it can take rows of `shape`."""
    library = library_of(out)
    if not library.is_writable(out):
        raise InvalidInputError("`out` must be a writable array that needs no gradient")
    found = library.dtype(out)
    if tuple(library.convert(out).shape) != shape:
        raise InvalidInputError(f"`out` has shape {tuple(out.shape)}, but the rows have {shape}")
    if dtype is not None and as_dtype(dtype) is not found:
        raise InvalidInputError(f"`out` is {found}, but dtype {as_dtype(dtype)} is asked for")
    return found
