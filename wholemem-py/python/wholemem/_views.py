"""A table's memory as an array, with no copy."""

import importlib.util
from typing import Any

import numpy as np

from . import _native
from ._dtype import DType
from ._errors import InvalidInputError, UnsupportedError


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


def as_array(view: _native.View, dtype: DType, kind: str | None) -> Any:
    fits_numpy = view.gpu is None and dtype != "bfloat16"
    if kind is None:
        kind = "numpy" if fits_numpy else "torch" if importlib.util.find_spec("torch") else "dlpack"
    if kind == "dlpack":
        return view
    if kind == "torch":
        from ._tensors import ReadOnly, tensor_of

        tensor = tensor_of(view, dtype)
        return tensor if view.writable else tensor.as_subclass(ReadOnly)
    if kind != "numpy":
        raise InvalidInputError(f"a view is for 'numpy', 'torch' or 'dlpack', not {kind!r}")
    if not fits_numpy:
        raise UnsupportedError("numpy sees neither GPU memory nor bfloat16: `local_blocks` gives copies")
    return np.empty(view.shape, str(dtype)) if 0 in view.shape else np.asarray(_HostRows(view, dtype))
