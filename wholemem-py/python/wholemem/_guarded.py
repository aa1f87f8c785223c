"""Tensors that view a cached table.

torch has no read-only tensors, so these refuse the operations that work in place.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ._errors import UnsupportedError
from ._views import Guard, guarded_array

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


def _works_in_place(name: str) -> bool:
    return name in _IN_PLACE_OPERATORS or (name.endswith("_") and not name.endswith("__"))


def _guarded_among(*arguments: Any) -> list["Guarded"]:
    """The guarded tensors among `arguments`, and in those that are lists."""
    found: list[Guarded] = []
    for argument in arguments:
        items = argument if isinstance(argument, list | tuple) else [argument]
        found.extend(item for item in items if isinstance(item, Guarded))
    return found


class Guarded(torch.Tensor):
    """A tensor that is written only while its guard allows it, like every view made of it."""

    guard: Guard

    @classmethod
    def of(cls, tensor: torch.Tensor, guard: Guard) -> "Guarded":
        guarded = tensor.as_subclass(cls)
        guarded.guard = guard
        return guarded

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Any,
        args: Any = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        name = getattr(func, "__name__", "")
        kwargs = kwargs or {}
        arguments = [*args, *kwargs.values()]
        target = arguments[0] if _works_in_place(name) or kwargs.get("inplace") else None
        for written in _guarded_among(target, kwargs.get("out")):
            if not written.guard.allows():
                raise UnsupportedError(written.guard.refusal)
        with torch._C.DisableTorchFunctionSubclass():
            if name in ("__deepcopy__", "__reduce_ex__"):
                return func(args[0].as_subclass(torch.Tensor), *args[1:], **kwargs)
            result = func(*args, **kwargs)
            for source in _guarded_among(*arguments):
                result = source._pass_guard_to(result)
            return result

    def _pass_guard_to(self, result: Any) -> Any:
        if type(result) in (list, tuple):
            return type(result)(self._pass_guard_to(item) for item in result)
        if type(result) is np.ndarray and self._holds(result.ctypes.data):
            return guarded_array(result, self.guard)
        is_dense_tensor = type(result) is torch.Tensor and result.layout is torch.strided
        if is_dense_tensor and self._holds(result.data_ptr()):
            return self.of(result, self.guard)
        return result

    def _holds(self, address: int) -> bool:
        storage = self.untyped_storage()
        return 0 <= address - storage.data_ptr() < storage.nbytes()
