"""Sparse optimizers, with torch's conventions."""

import json
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, NoReturn

import torch

from .. import _native
from .._arguments import PathLike, as_path
from .._errors import InvalidInputError, UnsupportedError
from .._group import Group
from .._step import hyperparameters, step
from .._table import Table
from ._checkpoint import match_names, table_name
from ._embedding import Embedding

Embeddings = torch.nn.Module | Iterable[torch.nn.Module] | Iterable[dict[str, Any]]


class _Trained(NamedTuple):
    embedding: Embedding
    native: _native.Optimizer
    name: str
    """Its path in the module that the optimizer was given, or "" if it was given by itself."""
    group_index: int


def _find(modules: Any) -> dict[Embedding, str]:
    listed: list[Any] = (
        [modules] if isinstance(modules, torch.nn.Module | torch.Tensor) else list(modules)
    )
    if not all(isinstance(module, torch.nn.Module) for module in listed):
        raise InvalidInputError(
            "give the optimizer embeddings, or modules that hold them, not parameters"
        )
    found: dict[Embedding, str] = {}
    for module in listed:
        for name, each in module.named_modules():
            if isinstance(each, Embedding):
                found.setdefault(each, name)
    if not found:
        raise InvalidInputError("the optimizer was given no wholemem.torch.Embedding")
    return found


class Optimizer(torch.optim.Optimizer):
    """The base of the optimizers, never made by itself. Only the rows that got a gradient change.

    Each takes embeddings, modules that hold them, or groups such as `{"params": [embedding], "lr": 0.1}`,
    and these keywords. Making one is collective.

    Args:
        average: Whether the ranks' gradients are averaged, as DDP does, and not summed.
        stochastic_rounding: Whether a 16-bit table is rounded at random, so that small updates add up.
    """

    # A GradScaler then always calls `step`, where the ranks agree on whether to skip it.
    _step_supports_amp_scaling = True

    def __init__(
        self,
        method: str,
        embeddings: Embeddings,
        settings: dict[str, Any],
        average: bool,
        rounding: bool,
    ) -> None:
        self._method = method
        self._trained: dict[torch.Tensor, _Trained] = {}
        listed: list[Any] = (
            [embeddings] if isinstance(embeddings, torch.nn.Module) else list(embeddings)
        )
        groups = listed if listed and isinstance(listed[0], dict) else [{"params": listed}]
        super().__init__(groups, {**settings, "average": average, "stochastic_rounding": rounding})

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Trains the embeddings under "params" too. Collective."""
        embeddings = _find(param_group["params"])
        natives = [_native.Optimizer(each.table._native, self._method) for each in embeddings]
        super().add_param_group(
            {**param_group, "params": [each._anchor.tensor for each in embeddings]}
        )
        for (each, name), native in zip(embeddings.items(), natives, strict=True):
            self._trained[each._anchor.tensor] = _Trained(
                each, native, name, len(self.param_groups) - 1
            )
            each._optimizers.add(self)

    def _groups(self) -> list[Group]:
        return list(dict.fromkeys(each.embedding.table.group for each in self._trained.values()))

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Forgets the gradients since the last step."""
        for each in self._trained.values():
            each.embedding.zero_grad()

    @torch.compiler.disable
    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Applies the gradients, and uses them up. Collective, also on ranks that have none."""
        with torch.enable_grad():
            loss = closure and closure()
        if hasattr(self, "found_inf") and not self._unscale():
            self.zero_grad()
            return loss
        # A step that is refused changes no table.
        with self._groups()[0]._preparing():
            steps = [each for group in self.param_groups for each in self._steps_of(group)]
        for arguments in steps:
            step(*arguments)
        return loss

    def _steps_of(self, group: dict[str, Any]) -> Iterable[tuple[Any, ...]]:
        for anchor in group["params"]:
            embedding, native, *_ = self._trained[anchor]
            share = 1 / embedding.table.group.size if group["average"] else 1.0
            yield (
                embedding.table,
                native,
                embedding._anchor.gradients,
                hyperparameters({**group, "scale": share}),
            )

    def _unscale(self) -> bool:
        """Divides the gradients by a GradScaler's scale. False if any rank's have overflowed."""
        overflow = bool(getattr(self, "found_inf", False))
        for group in self._groups():
            overflow = bool(group._native.max("look for an overflow", overflow))
        scale = getattr(self, "grad_scale", None)
        for each in self._trained.values():
            anchor = each.embedding._anchor
            if overflow:
                # Every rank's scaler must learn of it, or their scales would drift apart.
                anchor.report_overflow()
            elif scale is not None:
                for rows in anchor.gradients.as_float32():
                    rows.div_(scale.to(rows.device))
        return not overflow

    def join_hook(self, **kwargs: Any) -> NoReturn:
        """Refuses a place among the joinables of torch's `Join`."""
        raise UnsupportedError(
            "leave this optimizer out of torch's Join: `with group.join(), Join([ddp]):`"
        )

    def states(self, embedding: Embedding) -> dict[str, Table]:
        """The float32 states of one embedding, by name."""
        if embedding._anchor.tensor not in self._trained:
            raise InvalidInputError("this optimizer does not train that embedding")
        states = self._trained[embedding._anchor.tensor].native.states()
        return {name: Table._over(native, embedding.table.group) for name, native in states}

    def state_dict(self) -> dict[str, Any]:
        """`param_groups` alone, with one warning: `save` keeps the rows and their states."""
        self._warn_of_state_dict()
        return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restores `param_groups` alone, with one warning: `load` restores the rows and their states."""
        self._warn_of_state_dict()
        super().load_state_dict(state_dict)

    def _warn_of_state_dict(self) -> None:
        for each in self._trained.values():
            each.embedding._warn_once("state_dict")

    def _checkpoint(self, positions: Iterable[int]) -> _native.Checkpoint:
        """The embeddings, as the tables at `positions`. A program that asks for it needs no warning."""
        for each in self._trained.values():
            each.embedding._warned.add("state_dict")
        natives = [each.native for each in self._trained.values()]
        return _native.Checkpoint(list(zip(map(table_name, positions), natives, strict=True)))

    def save(self, folder: PathLike, extra: Any = None) -> None:
        """Writes the embeddings, their states and `param_groups` as one atomic checkpoint. Collective.

        Its tables are named "table", "table1", "table2" and so on.

        Args:
            extra: What `load` is to return, such as the epoch. It must convert to JSON.
        """
        group = self._groups()[0]
        with group._preparing():
            note = {
                "param_groups": [
                    {key: value for key, value in each.items() if key != "params"}
                    for each in self.param_groups
                ],
                "embeddings": [
                    {"name": each.name, "group": each.group_index}
                    for each in self._trained.values()
                ],
                "extra": extra,
            }
            try:
                text = json.dumps(note, default=lambda number: number.item())
            except (AttributeError, TypeError, ValueError, RuntimeError) as cause:
                raise InvalidInputError(
                    f"`extra` and `param_groups` must convert to JSON: {cause}"
                ) from cause
            path = as_path(folder)
            group._await_views()
        self._checkpoint(range(len(self._trained))).save(path, text)

    def load(self, folder: PathLike) -> Any:
        """Restores what `save` wrote, on any number of ranks, and returns its `extra`. Collective.

        Embeddings are matched by their names in the module that each optimizer was given, and those
        without one by position.
        """
        group, trained = self._groups()[0], list(self._trained.values())
        with group._preparing():
            path = as_path(folder)
            group._await_views()
        snapshot = _native.Snapshot(group._native, path)
        with group._preparing():
            note = _parse_note(snapshot.note())
            saved = note.get("embeddings") or [
                {"name": "", "group": each.group_index} for each in trained
            ]
            positions = match_names(
                [each.name for each in trained], [each["name"] for each in saved]
            )
        self._checkpoint(positions).load(snapshot)

        saved_groups = note.get("param_groups", [])
        for index, own in enumerate(self.param_groups):
            first = next(
                at for at, each in zip(positions, trained, strict=True) if each.group_index == index
            )
            source = saved[first]["group"] if len(saved_groups) >= len(self.param_groups) else index
            for key, value in saved_groups[source].items() if source < len(saved_groups) else ():
                own[key] = tuple(value) if key == "betas" else value
        self.zero_grad()
        return note.get("extra")


def _parse_note(text: str) -> dict[str, Any]:
    """What `save` has noted. A Rust program's note may be any text."""
    try:
        note = json.loads(text)
    except ValueError:
        return {}
    return note if isinstance(note, dict) else {}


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
