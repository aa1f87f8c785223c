"""What stands for a table in autograd and in an optimizer's `param_groups`."""

import math
from collections.abc import Callable
from typing import Any

import torch

from .._errors import UnsupportedError
from .._step import Gradients

CLIPPING_ADVICE = (
    "to clip an embedding's gradient, do so on the rows that it returns, as in "
    "`rows.register_hook(lambda grad: grad.clamp(-1, 1))`"
)

_DESCRIBING = {"__get__", "__hash__", "size", "dim", "numel", "stride", "element_size"}
_UNCHANGING = {"detach", "detach_", "requires_grad_"}
_FINITENESS = {"isfinite", "isnan", "isinf", "__repr__", "__deepcopy__"}
_SCALING = {"mul_", "div_", "__imul__", "__itruediv__", "__idiv__"}


class _Grad(torch.Tensor):
    """An anchor's `grad`. What is done to it reaches the table's gradients, or is refused."""

    gradients: Gradients
    found_inf: torch.Tensor | None
    """Where a GradScaler has last noted an overflow."""

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Any,
        args: Any = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name == "_amp_foreach_non_finite_check_and_unscale_":
            grads, found_inf, inverse_scale = args
            for grad in grads:
                grad.found_inf = found_inf
                rows = grad.gradients.as_float32()
                if rows:
                    func(rows, found_inf, inverse_scale)
            return None
        if name in ("_foreach_mul_", "_foreach_div_", "_foreach_zero_") and not kwargs:
            for position, grad in enumerate(args[0]):
                others = [
                    each[position] if isinstance(each, list | tuple) else each for each in args[1:]
                ]
                getattr(grad, name.removeprefix("_foreach_"))(*others)
            return None
        if (
            args
            and isinstance(args[0], cls)
            and not any(isinstance(each, cls) for each in args[1:])
        ):
            return args[0]._apply(func, name, args[1:], kwargs)
        raise _refusal(name)

    def _apply(self, func: Callable[..., Any], name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        if name in _UNCHANGING or func == torch.Tensor.data.__get__:  # type: ignore[attr-defined]
            return self
        if name == "zero_":
            self.gradients.clear()
            return self
        if name in _SCALING:
            for rows in self.gradients.as_float32():
                func(rows, *args, **kwargs)
            return self
        with torch._C.DisableTorchFunctionSubclass():
            if name in _DESCRIBING or name.startswith(("is_", "_is_")):
                return func(self, *args, **kwargs)
            if name in _FINITENESS:
                total = sum(
                    float(rows.sum(dtype=torch.float64)) for rows in self.gradients.as_float32()
                )
                return func(
                    self.new_full((), 1.0 if math.isfinite(total) else total), *args, **kwargs
                )
        raise _refusal(name)


def _refusal(name: str) -> UnsupportedError:
    return UnsupportedError(
        f"`{name}` does not work on the `grad` of a wholemem optimizer's parameter, which only stands for "
        f"an embedding's rows on this rank. It can be scaled or zeroed in place, as by `grad.div_(4)`; "
        f"{CLIPPING_ADVICE}"
    )


class Anchor:
    """A scalar that requires a gradient while the table does, and the gradients that it stands for."""

    def __init__(self, gradients: Gradients, device: str) -> None:
        self.tensor = torch.zeros((), dtype=torch.float32, device=device, requires_grad=True)
        self._grad = torch.ones_like(self.tensor).as_subclass(_Grad)
        self._grad.gradients = gradients
        self._grad.found_inf = None
        self.tensor.grad = self._grad

    @property
    def gradients(self) -> Gradients:
        """The gradients so far. There are none if the program has set `grad` to None or to zero."""
        replacement = self.tensor.grad
        if replacement is not self._grad:
            self.tensor.grad = self._grad
            if replacement is not None and replacement.any():
                raise _refusal("=")
            self._grad.gradients.clear()
        return self._grad.gradients

    def report_overflow(self) -> None:
        """Tells the GradScaler that has just looked at the gradients."""
        if self._grad.found_inf is not None:
            self._grad.found_inf.fill_(1)
