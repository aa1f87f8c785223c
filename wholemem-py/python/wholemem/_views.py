"""A table's memory as an array, with no copy."""

import importlib.util
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from . import _native
from ._dtype import DType
from ._errors import InvalidInputError, UnsupportedError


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
    """An array that becomes read-only when its edit ends, as do the views that numpy makes of it."""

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


def as_array(view: _native.View, dtype: DType, kind: str | None, cached: bool) -> Any:
    fits_numpy = view.gpu is None and dtype != "bfloat16"
    guard = Guard(
        lambda: view.writable,
        "a view of a cached table is writable only inside the `with table.edit():` in which it was made",
    )
    if kind is None:
        kind = "numpy" if fits_numpy else "torch" if importlib.util.find_spec("torch") else "dlpack"
    if kind == "dlpack":
        return view
    if kind == "torch":
        from ._guarded import Guarded
        from ._tensors import tensor_of

        tensor = tensor_of(view, dtype)
        return Guarded.of(tensor, guard) if cached else tensor
    if kind != "numpy":
        raise InvalidInputError(f"a view is for 'numpy', 'torch' or 'dlpack', not {kind!r}")
    if not fits_numpy:
        raise UnsupportedError(
            "numpy sees neither GPU memory nor bfloat16: `local_blocks` gives copies"
        )
    if 0 in view.shape:
        return np.empty(view.shape, str(dtype))
    array = np.asarray(_HostRows(view, dtype))
    return guarded_array(array, guard) if cached else array
