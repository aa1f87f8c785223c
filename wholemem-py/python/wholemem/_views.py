"""A table's memory as an array, with no copy."""

import importlib.util
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from . import _native
from ._dtype import NOT_IN_NUMPY, DType
from ._errors import InvalidInputError, UnsupportedError

_OUTSIDE_EDIT = (
    "a view of a cached table is writable only inside the `with table.edit():` in which it was made"
)


class Guard(NamedTuple):
    """When the views of a cached table may be written, and what to say at other times."""

    allows: Callable[[], bool]
    refusal: str


class _HostRows:
    """What numpy keeps as the base of its array."""

    def __init__(self, view: _native.View, dtype: DType) -> None:
        self._view = view
        self.__array_interface__ = {
            "version": 3,
            "shape": tuple(view.shape),
            "typestr": np.dtype(str(dtype)).str,
            "data": (view.address, not view.writable),
        }


class _EditRows(np.ndarray[Any, Any]):
    """An array that becomes read-only when its edit ends, like every view made of it."""

    guard: Guard | None = None

    def __array_finalize__(self, source: Any) -> None:
        if getattr(source, "guard", None) and np.may_share_memory(self, source):
            self.guard = source.guard
            _writable[id(self)] = self

    def __array_wrap__(self, result: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return result[()] if return_scalar else result


_writable: "weakref.WeakValueDictionary[int, _EditRows]" = weakref.WeakValueDictionary()


def guarded_array(array: np.ndarray[Any, Any], guard: Guard) -> np.ndarray[Any, Any]:
    """`array`, writable until `revoke_views` finds that `guard` no longer allows it."""
    if not guard.allows():
        array.flags.writeable = False
        return array
    rows = array.view(_EditRows)
    rows.guard = guard
    _writable[id(rows)] = rows
    return rows


def revoke_views() -> None:
    """Makes those arrays read-only whose guard no longer allows writes."""
    for key, rows in list(_writable.items()):
        if rows.guard is not None and not rows.guard.allows():
            rows.flags.writeable = False
            del _writable[key]


def view_as_array(view: _native.View, dtype: DType, kind: str | None, cached: bool) -> Any:
    """`view` as an array of `kind`, as `Table.local` describes it."""
    guard = Guard(lambda: view.writable, _OUTSIDE_EDIT) if cached else None
    if kind is None:
        kind = _default_kind(view, dtype)
    if kind == "numpy":
        return _as_numpy(view, dtype, guard)
    if kind == "torch":
        return _as_tensor(view, dtype, guard)
    if kind == "dlpack":
        return view
    raise InvalidInputError(f"a view is for 'numpy', 'torch' or 'dlpack', not {kind!r}")


def _fits_numpy(view: _native.View, dtype: DType) -> bool:
    return view.gpu is None and str(dtype) not in NOT_IN_NUMPY


def _default_kind(view: _native.View, dtype: DType) -> str:
    if _fits_numpy(view, dtype):
        return "numpy"
    return "torch" if importlib.util.find_spec("torch") else "dlpack"


def _as_numpy(view: _native.View, dtype: DType, guard: Guard | None) -> np.ndarray[Any, Any]:
    if not _fits_numpy(view, dtype):
        raise UnsupportedError(
            "numpy sees no GPU memory, bfloat16 or float8: `local_blocks` gives copies"
        )
    if 0 in view.shape:
        return np.empty(view.shape, str(dtype))
    array = np.asarray(_HostRows(view, dtype))
    return array if guard is None else guarded_array(array, guard)


def _as_tensor(view: _native.View, dtype: DType, guard: Guard | None) -> Any:
    from ._guarded import Guarded
    from ._tensors import tensor_of

    tensor = tensor_of(view, dtype)
    return tensor if guard is None else Guarded.of(tensor, guard)
