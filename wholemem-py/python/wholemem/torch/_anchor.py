"""What stands for a table in autograd and in an optimizer's `param_groups`."""

import math
from collections.abc import Callable
from typing import Any

import torch

from .._errors import UnsupportedError
from .._gradients import Gradients

CLIPPING_ADVICE = (
    "to clip an embedding's gradient, with the dense ones or alone, call "
    "`clip_grad_norm_(max_norm, model.parameters())` on its wholemem optimizer"
)

_DESCRIBING = {"__get__", "__hash__", "size", "dim", "numel", "stride", "element_size"}
_UNCHANGING = {"detach", "detach_", "requires_grad_"}
_FINITENESS = {"isfinite", "isnan", "isinf", "__repr__", "__deepcopy__"}
_SCALING = {"mul_", "div_", "__imul__", "__itruediv__", "__idiv__"}
_FOR_EACH = {"_foreach_mul_", "_foreach_div_", "_foreach_zero_"}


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
        name = getattr(func, "__name__", "")
        kwargs = kwargs or {}
        if name == "_amp_foreach_non_finite_check_and_unscale_":
            return _check_and_unscale(func, *args)
        if name in _FOR_EACH and not kwargs:
            return _call_on_each(name.removeprefix("_foreach_"), *args)
        if args and isinstance(args[0], cls):
            grad, *others = args
            if not any(isinstance(other, cls) for other in others):
                return grad._apply(func, name, others, kwargs)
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
                lookups = self.gradients.as_float32()
                total = sum(float(rows.sum(dtype=torch.float64)) for rows in lookups)
                stand_in = self.new_full((), 1.0 if math.isfinite(total) else total)
                return func(stand_in, *args, **kwargs)
        raise _refusal(name)


def _check_and_unscale(
    func: Callable[..., Any],
    grads: list[_Grad],
    found_inf: torch.Tensor,
    inverse_scale: torch.Tensor,
) -> None:
    """Applies a GradScaler's `func` to the rows that `grads` stand for."""
    for grad in grads:
        grad.found_inf = found_inf
        rows = grad.gradients.as_float32()
        if rows:
            func(rows, found_inf, inverse_scale)


def _call_on_each(method: str, grads: list[_Grad], *operands: Any) -> None:
    """As torch's `_foreach_` functions: an operand that is a list has an item for each grad."""
    for position, grad in enumerate(grads):
        own = [each[position] if isinstance(each, list | tuple) else each for each in operands]
        getattr(grad, method)(*own)


def _refusal(name: str) -> UnsupportedError:
    return UnsupportedError(
        f"`{name}` does not work on the `grad` of a wholemem optimizer's parameter, which only "
        "stands for an embedding's rows on this rank. It can be scaled or zeroed in place, as by "
        f"`grad.div_(4)`; {CLIPPING_ADVICE}"
    )


class Anchor:
    """A scalar that stands for a table's gradients. It requires one while the table does."""

    def __init__(self, gradients: Gradients, device: str) -> None:
        self.tensor = torch.zeros((), dtype=torch.float32, device=device, requires_grad=True)
        self._grad = torch.ones_like(self.tensor).as_subclass(_Grad)
        self._grad.gradients = gradients
        self._grad.found_inf = None
        self.tensor.grad = self._grad
        # Stands in for `tensor` in a compiled graph, since a compiler cannot inspect that grad.
        self.traced = torch.zeros_like(self.tensor, requires_grad=True)

    def set_trained(self, is_trained: bool) -> None:
        self.tensor.requires_grad_(is_trained)
        self.traced.requires_grad_(is_trained)

    def check_traced(self) -> None:
        """Refuses a compiled lookup that takes a thawed table for a frozen one."""
        if self.tensor.requires_grad and not self.traced.requires_grad:
            self.traced.requires_grad_(True)
            raise UnsupportedError(
                "a compiled model has missed that its embedding was thawed through an optimizer's "
                "`param_groups`: call `requires_grad_` on the embedding"
            )

    @property
    def gradients(self) -> Gradients:
        """The gradients so far: none, if the program has set `grad` to None or to zero."""
        replacement = self.tensor.grad
        if replacement is not self._grad:
            self.tensor.grad = self._grad
            if replacement is not None and replacement.any():
                raise _refusal("=")
            self._grad.gradients.clear()
        return self._grad.gradients

    def scalers_flag(self) -> torch.Tensor | None:
        """Where a GradScaler has last noted an overflow. Its embeddings share one."""
        return self._grad.found_inf
