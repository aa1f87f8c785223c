"""The array libraries, each behind the same few operations."""

import contextlib
import dataclasses
import functools
import math
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from . import _native
from ._dtype import NOT_IN_NUMPY, DType, as_dtype
from ._errors import InvalidInputError, OutOfRangeError, UnsupportedError

Raw = tuple[int, int, int, int | None]
"""An array as the native module takes it. `Held.raw` names the four parts."""


WIDE_UNSIGNED = ("uint16", "uint32", "uint64")
"""Types that no table has, and that are read as int64."""


@dataclasses.dataclass(slots=True, eq=False)
class Held:
    """A compact, aligned array, whose memory stays alive for as long as this does."""

    array: Any
    address: int
    count: int
    dtype: DType
    gpu: int | None
    shape: tuple[int, ...]
    export: Any = None
    """The DLPack export through which the array is read, if any."""

    @property
    def raw(self) -> Raw:
        return self.address, self.count, self.dtype.code, self.gpu

    def overlaps(self, other: "Held") -> bool:
        return self.address < other._end() and other.address < self._end()

    def _end(self) -> int:
        return self.address + self.count * self.dtype._size


class Shortcut(NamedTuple):
    """A one-sided gather for the usual ids. With few ids, it saves a third of the time."""

    ids_type: type
    gather: Callable[[Any, bool, bool], Any]
    """Takes the ids, `padding` and `deferred`. Gives None for ids that need the general checks."""


WriteShortcut = Callable[[Any, Any, tuple[bool, bool, bool, bool, bool]], bool]
"""A scatter of the usual ids and values, with its flags. Gives False for any others."""


class Library:
    """numpy, and all that it can convert."""

    #: Whether its memory may be reused while GPU work on it is still queued.
    needs_wait = False

    def convert(self, data: Any) -> Any:
        """`data` as an array of a type that tables have."""
        if isinstance(data, np.ma.MaskedArray) and np.ma.is_masked(data):
            raise InvalidInputError("the array has masked values: fill them in, with `filled`")
        try:
            array = np.asarray(data)
        except (TypeError, ValueError) as cause:
            raise InvalidInputError(f"not an array of numbers: {cause}") from cause
        if array.dtype.kind == "u" and array.itemsize > 1:
            if array.size and array.max() >= 2**63:
                raise OutOfRangeError(f"{array.max()} is out of range for int64")
            return array.astype(np.int64)
        if not array.dtype.isnative:
            return array.astype(array.dtype.newbyteorder("="))
        return array

    def shortcut(
        self, table: _native.Table, row_shape: tuple[int, ...], dtype: DType, gpu: int | None
    ) -> Shortcut | None:
        """The shortcut for gathers from `table` by this library's ids, if it has one."""
        return None

    def write_shortcut(
        self, table: _native.Table, row_shape: tuple[int, ...], gpu: int | None
    ) -> WriteShortcut | None:
        """The shortcut for scatters of this library's arrays to `table`, if it has one."""
        return None

    @contextlib.contextmanager
    def idle_stream(self, gpu: int) -> Iterator[int | None]:
        """A stream in which new arrays depend on no earlier work, or None if they never do."""
        yield None

    def dtype(self, array: Any) -> DType:
        return _cached_dtype(array.dtype)

    def hold(self, array: Any) -> Held:
        """Holds `array` itself if it is compact, and otherwise a copy."""
        if not self.is_compact(array):
            array = array.copy()
        return Held(array, self.address(array), array.size, self.dtype(array), None, array.shape)

    def empty(self, like: Any, shape: tuple[int, ...], dtype: DType, gpu: int | None) -> Any:
        return np.empty(shape, "float32" if str(dtype) in NOT_IN_NUMPY else str(dtype))

    def is_writable(self, array: Any) -> bool:
        return isinstance(array, np.ndarray) and array.flags.writeable and array.dtype.isnative

    def note_write(self, array: Any) -> None:
        """Tells the library that the native module has written `array`."""

    def is_compact(self, array: Any) -> bool:
        flags = array.flags
        return flags.c_contiguous and flags.aligned

    def copy(self, array: Any) -> Any:
        return array.copy()

    def widen(self, array: Any) -> Any:
        return array.astype(np.int64)

    def count_true(self, mask: Any) -> int:
        return int(np.count_nonzero(mask))

    def address(self, array: Any) -> int:
        return int(array.__array_interface__["data"][0])

    def positions(self, mask: Any) -> Any:
        return mask.nonzero()[0]

    def broadcast(self, array: Any, shape: tuple[int, ...]) -> Any:
        return np.broadcast_to(array, shape)

    def to_numpy(self, array: Any) -> Any:
        return np.asarray(array)


class Foreign(Library):
    """Any other library with DLPack, such as CuPy and JAX."""

    needs_wait = True

    @staticmethod
    def _module(array: Any) -> Any:
        if hasattr(array, "__array_namespace__"):
            return array.__array_namespace__()
        return sys.modules.get(type(array).__module__.partition(".")[0])

    def convert(self, data: Any) -> Any:
        if not hasattr(data, "astype") and _native.Foreign(data).gpu is None:
            return super().convert(np.from_dlpack(data))
        if str(getattr(data, "dtype", "")) not in WIDE_UNSIGNED:
            return data
        return self.widen(data)

    def widen(self, array: Any) -> Any:
        # JAX has no int64 by default, and gives int32.
        with warnings.catch_warnings(action="ignore"):
            signed = array.astype(np.int64)
        if str(array.dtype) in WIDE_UNSIGNED and (signed < 0).any():
            raise OutOfRangeError(f"{array.max()} is out of range for {signed.dtype}")
        return signed

    def dtype(self, array: Any) -> DType:
        return as_dtype(_native.Foreign(array).dtype or getattr(array, "dtype", "of the array"))

    def hold(self, array: Any) -> Held:
        export = _native.Foreign(array)
        if not export.compact:
            return self.hold(self.copy(array))
        if export.gpu is not None and current_stream(export.gpu):
            # The array is ready for the default stream only; torch orders it for its own.
            tensor = sys.modules["torch"].from_dlpack(array)
            held = library_of(tensor).hold(tensor)
            return dataclasses.replace(held, array=array, export=held.array)
        shape = tuple(export.shape)
        dtype = self.dtype(array)
        return Held(array, export.address, math.prod(shape), dtype, export.gpu, shape, export)

    def empty(self, like: Any, shape: tuple[int, ...], dtype: DType, gpu: int | None) -> Any:
        module = self._module(like)
        if not hasattr(module, "empty_like"):
            return super().empty(like, shape, dtype, gpu)
        name = str(dtype)
        if name in NOT_IN_NUMPY and not hasattr(module, name):
            name = "float32"
        out = module.empty_like(like.reshape(-1), dtype=name, shape=shape)
        if out.dtype != name:
            raise UnsupportedError(
                f"{module.__name__} makes no {name} arrays: ask for another dtype"
            )
        return out

    def is_writable(self, array: Any) -> bool:
        return _native.Foreign(array).writable

    def address(self, array: Any) -> int:
        return _native.Foreign(array).address

    def is_compact(self, array: Any) -> bool:
        return _native.Foreign(array).compact

    def copy(self, array: Any) -> Any:
        return array.copy(order="C") if hasattr(array, "copy") else np.from_dlpack(array).copy()

    def broadcast(self, array: Any, shape: tuple[int, ...]) -> Any:
        return self._module(array).broadcast_to(array, shape)

    def to_numpy(self, array: Any) -> Any:
        if self.hold(array).gpu is None:
            return np.from_dlpack(array)
        return array.get() if hasattr(array, "get") else np.asarray(array)


_cached_dtype = functools.cache(as_dtype)


@functools.cache
def _library(kind: type) -> Library:
    torch = sys.modules.get("torch")
    if torch is not None and issubclass(kind, torch.Tensor):
        from ._tensors import Torch

        return Torch()
    # pyarrow has DLPack too, but no arrays that we could fill.
    as_numpy = issubclass(kind, np.ndarray) or kind.__module__.startswith("pyarrow")
    return Foreign() if hasattr(kind, "__dlpack__") and not as_numpy else Library()


def library_of(array: Any) -> Library:
    return _library(type(array))  # type: ignore[arg-type]


def current_stream(gpu: int | None) -> int:
    """torch's current stream on `gpu`, or the default one if torch is not in use there."""
    torch = sys.modules.get("torch")
    if gpu is None or torch is None or not torch.cuda._initialized:
        return 0
    return int(torch._C._cuda_getCurrentRawStream(gpu))
