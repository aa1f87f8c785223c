"""Element types."""

import functools
from typing import Any, NamedTuple

import numpy as np

from ._errors import InvalidInputError


class _Element(NamedTuple):
    name: str
    short_name: str
    size: int


# The native module knows them by their positions.
_ELEMENTS = (
    _Element("float16", "f16", 2),
    _Element("bfloat16", "bf16", 2),
    _Element("float32", "f32", 4),
    _Element("float64", "f64", 8),
    _Element("int8", "i8", 1),
    _Element("uint8", "u8", 1),
    _Element("int16", "i16", 2),
    _Element("int32", "i32", 4),
    _Element("int64", "i64", 8),
    _Element("bool", "bool", 1),
    _Element("float8_e4m3fn", "f8e4m3", 1),
)
_NAMES = [element.name for element in _ELEMENTS]
_LONG_NAMES = {element.short_name: element.name for element in _ELEMENTS}


class DType(str):
    """A type's name, which also equals numpy's and torch's dtype of that name."""

    @functools.cached_property
    def code(self) -> int:
        return _NAMES.index(str(self))

    @functools.cached_property
    def _size(self) -> int:
        return _ELEMENTS[self.code].size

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
    if name in _LONG_NAMES:
        return _LONG_NAMES[name]
    try:
        return np.dtype(spec).name
    except (TypeError, ValueError):
        return name


DTYPES = {name: DType(name) for name in _NAMES}
NOT_IN_NUMPY = ("bfloat16", "float8_e4m3fn")
"""The types that become float32 in a library that lacks them."""


def as_dtype(spec: Any) -> DType:
    """Reads a name, or a dtype of numpy or torch."""
    found = DTYPES.get(_name(spec))
    if found is None:
        raise InvalidInputError(f"the dtype {spec} is none of {', '.join(_NAMES)}")
    return found
