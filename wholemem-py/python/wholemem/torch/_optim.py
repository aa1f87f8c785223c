"""Sparse optimizers, with torch's conventions."""

import json
import math
from collections.abc import Callable, Iterable
from typing import Any

import torch

from .. import _native
from .._arguments import PathLike, as_path
from .._errors import InvalidInputError
from .._step import step
from .._table import Table
from ._embedding import Embedding

Embeddings = torch.nn.Module | Iterable[torch.nn.Module] | Iterable[dict[str, Any]]


def _find(modules: Any) -> list[Embedding]:
    listed: list[Any] = [modules] if isinstance(modules, torch.nn.Module | torch.Tensor) else list(modules)
    if not all(isinstance(module, torch.nn.Module) for module in listed):
        raise InvalidInputError("give the optimizer embeddings, or modules that hold them, not parameters")
    found = {id(each): each for module in listed for each in module.modules() if isinstance(each, Embedding)}
    if not found:
        raise InvalidInputError("the optimizer was given no wholemem.torch.Embedding")
    return list(found.values())


class Optimizer(torch.optim.Optimizer):
    """The base of the optimizers, never made by itself. Only the rows that got a gradient change.

    Each takes embeddings, modules that hold them, or groups such as `{"params": [embedding], "lr": 0.1}`,
    and these keywords. Making one is collective.

    Args:
        average: Whether the ranks' gradients are averaged, as DDP does, and not summed.
        stochastic_rounding: Whether a 16-bit table is rounded at random, so that small updates add up.
    """

    def __init__(
        self, method: str, embeddings: Embeddings, settings: dict[str, Any], average: bool, rounding: bool
    ) -> None:
        self._method = method
        self._trained: dict[torch.Tensor, tuple[Embedding, _native.Optimizer]] = {}
        listed: list[Any] = [embeddings] if isinstance(embeddings, torch.nn.Module) else list(embeddings)
        groups = listed if listed and isinstance(listed[0], dict) else [{"params": listed}]
        super().__init__(groups, {**settings, "average": average, "stochastic_rounding": rounding})

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Trains the embeddings under "params" too. Collective."""
        embeddings = _find(param_group["params"])
        super().add_param_group({**param_group, "params": [each._anchor for each in embeddings]})
        for each in embeddings:
            self._trained[each._anchor] = each, _native.Optimizer(each.table._native, self._method)
            each._has_optimizer = True

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Forgets the gradients since the last step."""
        for embedding, _ in self._trained.values():
            embedding.zero_grad()

    @property
    def _step_supports_amp_scaling(self) -> bool:
        # A GradScaler asks this just before it looks for overflow. It must find the same on every
        # rank, or the scales would drift apart, which DDP cannot bear.
        anchors: list[Any] = list(self._trained)
        overflow = not all(math.isfinite(anchor.grad) for anchor in anchors)
        for group in dict.fromkeys(embedding.table.group for embedding, _ in self._trained.values()):
            overflow = bool(group._native.max(overflow))
        for anchor in anchors if overflow else ():
            anchor.grad.fill_(math.nan)
        return True

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Applies the gradients, and uses them up. Collective, also on ranks that have none."""
        with torch.enable_grad():
            loss = closure and closure()
        for group in self.param_groups:
            for anchor in group["params"]:
                embedding, native = self._trained[anchor]
                received, table, unscale = embedding._received, embedding.table, 1.0
                if hasattr(self, "found_inf"):
                    scale = getattr(self, "grad_scale", None)
                    unscale = float(anchor.grad if scale is None else anchor.grad / scale)
                    received = [(ids, gradients.float() * unscale) for ids, gradients in received]
                if math.isfinite(unscale):
                    share = 1 / table.group.size if group["average"] else 1.0
                    step(table, native, received, {**group, "scale": share})
                embedding.zero_grad()
        return loss

    def states(self, embedding: Embedding) -> dict[str, Table]:
        """The float32 states of one embedding, by name."""
        if embedding._anchor not in self._trained:
            raise InvalidInputError("this optimizer does not train that embedding")
        states = self._trained[embedding._anchor][1].states()
        return {name: Table._over(native, embedding.table.group) for name, native in states}

    def _checkpoint(self) -> _native.Checkpoint:
        natives = [native for _, native in self._trained.values()]
        return _native.Checkpoint([(f"table{i or ''}", native) for i, native in enumerate(natives)])

    def save(self, folder: PathLike, extra: Any = None) -> None:
        """Writes the embeddings, their states and `param_groups` as one atomic checkpoint. Collective.

        Its tables are named "table", "table1", "table2" and so on.

        Args:
            extra: What `load` is to return, such as the epoch. It must convert to JSON.
        """
        with next(iter(self._trained.values()))[0].table.group._preparing():
            groups = [
                {key: value for key, value in group.items() if key != "params"} for group in self.param_groups
            ]
            try:
                note = json.dumps(
                    {"param_groups": groups, "extra": extra}, default=lambda number: number.item()
                )
            except (AttributeError, TypeError, ValueError, RuntimeError) as cause:
                raise InvalidInputError(
                    f"`extra` and `param_groups` must convert to JSON: {cause}"
                ) from cause
            path = as_path(folder)
        self._checkpoint().save(path, note)

    def load(self, folder: PathLike) -> Any:
        """Restores what `save` wrote, on any number of ranks, and returns its `extra`. Collective."""
        with next(iter(self._trained.values()))[0].table.group._preparing():
            path = as_path(folder)
        note = json.loads(self._checkpoint().load(path) or "{}")
        for group, saved in zip(self.param_groups, note.get("param_groups", ()), strict=False):
            group.update({key: tuple(value) if key == "betas" else value for key, value in saved.items()})
        self.zero_grad()
        return note.get("extra")


class SGD(Optimizer):
    """w -= lr g, where g is the gradient plus `weight_decay` times w."""

    def __init__(
        self,
        embeddings: Embeddings,
        lr: float = 1e-3,
        *,
        weight_decay: float = 0.0,
        average: bool = False,
        stochastic_rounding: bool = True,
    ) -> None:
        settings = {"lr": lr, "weight_decay": weight_decay}
        super().__init__("sgd", embeddings, settings, average, stochastic_rounding)


class Adam(Optimizer):
    """Adam, with each row's own bias correction. Its states are `m`, `v` and `beta12t`."""

    def __init__(
        self,
        embeddings: Embeddings,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        average: bool = False,
        stochastic_rounding: bool = True,
    ) -> None:
        settings = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__("adam", embeddings, settings, average, stochastic_rounding)


class AdamW(Optimizer):
    """As `Adam`, but the decay shrinks a row, and does not enter its gradient."""

    def __init__(
        self,
        embeddings: Embeddings,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        *,
        average: bool = False,
        stochastic_rounding: bool = True,
    ) -> None:
        settings = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__("adamw", embeddings, settings, average, stochastic_rounding)


class Adagrad(Optimizer):
    """s += g²; w -= lr g / (√s + eps). Its state is `state_sum`."""

    def __init__(
        self,
        embeddings: Embeddings,
        lr: float = 1e-2,
        *,
        eps: float = 1e-10,
        weight_decay: float = 0.0,
        average: bool = False,
        stochastic_rounding: bool = True,
    ) -> None:
        settings = {"lr": lr, "eps": eps, "weight_decay": weight_decay}
        super().__init__("adagrad", embeddings, settings, average, stochastic_rounding)


class RMSprop(Optimizer):
    """v = alpha v + (1 - alpha) g²; w -= lr g / (√v + eps). Its state is `v`."""

    def __init__(
        self,
        embeddings: Embeddings,
        lr: float = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        average: bool = False,
        stochastic_rounding: bool = True,
    ) -> None:
        settings = {"lr": lr, "alpha": alpha, "eps": eps, "weight_decay": weight_decay}
        super().__init__("rmsprop", embeddings, settings, average, stochastic_rounding)
