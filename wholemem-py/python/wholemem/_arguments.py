"""What callers pass as ids, values and outputs, checked and made compact."""

import math
import operator
import os
from typing import Any

import numpy as np

from ._dtype import DTYPES, DType, as_dtype
from ._errors import Error, InvalidInputError, OutOfRangeError
from ._libraries import Held, Library, library_of

PathLike = str | os.PathLike[str]

_BOOL = DTYPES["bool"]
_INT32 = DTYPES["int32"]
_INT64 = DTYPES["int64"]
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


def as_flag(value: Any, what: str) -> bool:
    """Refuses what is only true as any object is, such as a text or a dict."""
    if not isinstance(value, int | np.bool_ | None):
        raise InvalidInputError(f"{what} is True or False, not {value!r}")
    return bool(value)


def is_deferred(check: Any) -> bool:
    """Reads the `check` of a call."""
    if check is not None and check != "deferred":
        raise InvalidInputError(f'`check` is None or "deferred", not {check!r}')
    return check is not None


def as_text(value: Any, what: str) -> str:
    """`value`, if the native module can take it as a string."""
    if not isinstance(value, str):
        raise InvalidInputError(f"{what} must be a string, not {value!r}")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise InvalidInputError(f"{what} must be valid Unicode, not {value!r}") from None
    return value


def as_shape(shape: Any) -> list[int]:
    sizes = shape if np.iterable(shape) else [shape]
    return [natural(size, "a table's size") for size in sizes]


def as_path(path: Any) -> str:
    """`path` as a string that the native module can take, with `~` expanded."""
    if not isinstance(path, str | bytes | os.PathLike):
        raise InvalidInputError(f"{path!r} is no path")
    try:
        encoded = os.fsencode(path)
    except UnicodeEncodeError:
        raise InvalidInputError(f"{path!r} is no path") from None
    return os.path.expanduser(os.fsdecode(encoded))


def _check_count(count: int) -> None:
    """The native module checks this too, but only once the ids and the output take up memory."""
    if count > _MAX_IDS:
        raise InvalidInputError(f"{count} ids exceed the limit of {_MAX_IDS} for one call")


def as_ids(library: Library, ids: Any, rows: int) -> Any:
    """`ids` as an array of int32 or int64."""
    if isinstance(ids, slice):
        ids = range(rows)[ids]
    if isinstance(ids, range):
        _check_count(len(ids))
        return np.arange(ids.start, ids.stop, ids.step, dtype=np.int64)
    array = library.convert(ids)
    try:
        dtype = library.dtype(array)
    except InvalidInputError:
        raise _unusable_ids(array, rows) from None
    if dtype is _BOOL:
        return _ids_of_mask(library, array, rows)
    _check_count(math.prod(array.shape))
    if dtype is _INT64 or dtype is _INT32:
        return array
    # An empty list, and `torch.tensor([])`, have a float type that nobody chose.
    if "float" in dtype and 0 not in array.shape:
        raise InvalidInputError(f"ids must be integers, not {dtype}")
    return library.widen(array)


def _unusable_ids(array: Any, rows: int) -> Error:
    """The error for ids of a type that no table has."""
    dtype = getattr(array, "dtype", None)
    # numpy keeps integers beyond 64 bits as objects.
    if dtype == np.dtype(object) and all(type(each) is int for each in array.flat):
        return OutOfRangeError(f"id {max(array.flat, key=abs)} is out of range for {rows} rows")
    return InvalidInputError(f"ids must be integers, not {type(array) if dtype is None else dtype}")


def _ids_of_mask(library: Library, mask: Any, rows: int) -> Any:
    shape = tuple(mask.shape)
    if shape != (rows,):
        raise OutOfRangeError(f"a mask of shape {shape} does not fit a table of {rows} rows")
    return library.positions(mask)


def as_array(data: Any) -> Any:
    """`data` as an array of its own library, and of a type that tables have."""
    return library_of(data).convert(data)


def hold_array(data: Any) -> Held:
    library = library_of(data)
    return library.hold(library.convert(data))


def hold_values(values: Any, ids_shape: tuple[int, ...], row_shape: tuple[int, ...]) -> Held:
    """One row for each id. A number, or a single row, serves for all."""
    array = as_array(values)
    library = library_of(array)
    held = library.hold(array)
    shape = (*ids_shape, *row_shape)
    if held.shape == shape or (held.count == 0 and 0 in shape):
        return held
    if held.shape in ((), row_shape):
        return library.hold(library.broadcast(array, shape))
    raise InvalidInputError(
        f"the values have shape {tuple(held.shape)}, "
        f"but ids of shape {tuple(ids_shape)} need {shape}"
    )


def check_out(library: Library, out: Any, shape: tuple[int, ...], dtype: Any) -> DType:
    """The dtype of the caller's `out`, if it can take rows of `shape`."""
    if not library.is_writable(out):
        raise InvalidInputError("`out` must be a writable array that needs no gradient")
    found = library.dtype(out)
    if tuple(library.convert(out).shape) != shape:
        raise InvalidInputError(f"`out` has shape {tuple(out.shape)}, but the rows have {shape}")
    if dtype is not None and as_dtype(dtype) is not found:
        raise InvalidInputError(f"`out` is {found}, but dtype {as_dtype(dtype)} is asked for")
    return found
