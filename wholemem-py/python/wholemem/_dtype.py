"""Element types."""

import contextlib
from typing import Any

import numpy as np

from ._errors import InvalidInputError

# The native module knows them by their positions.
_NAMES = (
    "float16",
    "bfloat16",
    "float32",
    "float64",
    "int8",
    "uint8",
    "int16",
    "int32",
    "int64",
    "bool",
)
_SHORT = ("f16", "bf16", "f32", "f64", "i8", "u8", "i16", "i32", "i64", "bool")
_SIZES = (2, 2, 4, 8, 1, 1, 2, 4, 8, 1)


class DType(str):
    """A type's name, which also equals numpy's and torch's dtype of that name."""

    @property
    def code(self) -> int:
        # As a plain string: our own `==` asks numpy, which takes microseconds for each name.
        return _NAMES.index(str(self))

    @property
    def _size(self) -> int:
        return _SIZES[self.code]

    def __eq__(self, other: object) -> bool:
        return str.__eq__(self, _name(other))

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__


def _name(spec: Any) -> str:
    if spec is None or isinstance(spec, DType):
        return str(spec)
    name = str(spec).removeprefix("torch.")
    # numpy would read "i8" as eight bytes, and "f16" as sixteen.
    if name in _SHORT:
        return _NAMES[_SHORT.index(name)]
    with contextlib.suppress(TypeError, ValueError):
        return np.dtype(spec).name
    return name


DTYPES = {name: DType(name) for name in _NAMES}


def as_dtype(spec: Any) -> DType:
    """Reads a name, or a dtype of numpy or torch."""
    found = DTYPES.get(_name(spec))
    if found is None:
        raise InvalidInputError(f"the dtype {spec} is none of {', '.join(_NAMES)}")
    return found
