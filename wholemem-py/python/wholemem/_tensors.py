"""torch as an array library. Imported only once the program has shown a tensor, or asked for one."""

import math
from collections.abc import Callable
from typing import Any

import torch

from . import _native
from ._dtype import DTYPES, DType, as_dtype
from ._errors import InvalidInputError, UnsupportedError
from ._libraries import Held, Library

TORCH_DTYPES: dict[str, torch.dtype] = {name: getattr(torch, name) for name in DTYPES}
_OURS = {TORCH_DTYPES[name]: dtype for name, dtype in DTYPES.items()}
_CODES = {theirs: ours.code for theirs, ours in _OURS.items()}
_OPERATORS = (
    "add",
    "sub",
    "mul",
    "truediv",
    "floordiv",
    "mod",
    "pow",
    "and",
    "or",
    "xor",
    "lshift",
    "rshift",
)
_IN_PLACE_OPERATORS = {"__setitem__", *(f"__i{operator}__" for operator in _OPERATORS)}


class Torch(Library):
    def shortcut(
        self, table: _native.Table, row: tuple[int, ...], dtype: DType, gpu: int | None
    ) -> tuple[type | None, Any]:
        if gpu is None:
            return None, None
        allocate, dim, code = self.empty(None, (0,), dtype, gpu).new_empty, math.prod(row), dtype.code
        native, stream, wide = table.gather, torch._C._cuda_getCurrentRawStream, DTYPES["int64"].code
        int64, strided = torch.int64, torch.strided

        def gather(ids: torch.Tensor, padding: bool) -> torch.Tensor | None:
            if (
                ids.dtype is not int64
                or ids.layout is not strided
                or ids.get_device() != gpu
                or ids.stride() != (1,)
            ):
                return None
            count = ids.numel()
            rows = allocate((count, *row))
            native(
                (ids.data_ptr(), count, wide, gpu),
                (rows.data_ptr(), count * dim, code, gpu),
                stream(gpu),
                padding,
            )
            return rows

        return torch.Tensor, gather

    def convert(self, data: Any) -> Any:
        if data.layout is not torch.strided or not (data.is_cuda or data.is_cpu):
            raise InvalidInputError(f"a {data.layout} tensor on {data.device} is no dense array in memory")
        return data.resolve_neg() if data.is_neg() else data

    def dtype(self, array: Any) -> DType:
        return _OURS.get(array.dtype) or as_dtype(array.dtype)

    def hold(self, array: Any) -> Held:
        code = _CODES.get(array.dtype)
        if code is None:
            code = self.dtype(array).code
        if not array.is_contiguous():
            array = array.contiguous()
        gpu = array.get_device()
        return Held((array.data_ptr(), array.numel(), code, None if gpu < 0 else gpu), array.shape, array)

    def empty(self, like: Any, shape: tuple[int, ...], dtype: DType, gpu: int | None) -> Any:
        if like is not None and like.get_device() == (-1 if gpu is None else gpu):
            return like.new_empty(shape, dtype=TORCH_DTYPES[str(dtype)])
        device = torch.device("cpu") if gpu is None else torch.device("cuda", gpu)
        return torch.empty(shape, dtype=TORCH_DTYPES[str(dtype)], device=device)

    def is_writable(self, array: Any) -> bool:
        return not (isinstance(array, ReadOnly) or (array.requires_grad and torch.is_grad_enabled()))

    def is_compact(self, array: Any) -> bool:
        return bool(array.is_contiguous())

    def copy(self, array: Any) -> Any:
        return array.clone(memory_format=torch.contiguous_format)

    def widen(self, array: Any) -> Any:
        return array.long()

    def positions(self, mask: Any) -> Any:
        return mask.nonzero()[:, 0]

    def broadcast(self, array: Any, shape: tuple[int, ...]) -> Any:
        return array.expand(shape)

    def to_numpy(self, array: Any) -> Any:
        return (array.float() if array.dtype is torch.bfloat16 else array).numpy(force=True)


class ReadOnly(torch.Tensor):
    """A view of a cached table. torch has no read-only tensors, so this refuses what works in place."""

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        in_place = name in _IN_PLACE_OPERATORS or (name.endswith("_") and not name.endswith("__"))
        if isinstance(args[0] if in_place and args else kwargs.get("out"), cls):
            raise UnsupportedError("the view of a cached table is writable only inside `with table.edit():`")
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **kwargs)
            shares = isinstance(result, torch.Tensor) and result._is_view() and isinstance(args[0], cls)
            return result.as_subclass(cls) if shares else result


def tensor_of(view: _native.View, dtype: DType, gpu: int | None = None) -> torch.Tensor:
    """The rows of `view`, with no copy. With `gpu`, pinned host rows pass as that GPU's."""
    if 0 in view.shape:
        return Torch().empty(None, tuple(view.shape), dtype, gpu if view.gpu is None else view.gpu)
    return torch.from_dlpack(view.for_torch(gpu))
