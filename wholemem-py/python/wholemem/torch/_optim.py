"""The base of the sparse optimizers, with torch's conventions."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, NoReturn

import torch

from .. import _native
from .._arguments import PathLike
from .._collective import Call, Entry, call_in_order, combined
from .._errors import InvalidInputError, UnsupportedError
from .._group import Group
from .._init import default_entry
from .._step import check_method, hyperparameters, step
from .._table import Table
from ._checkpoint import load_optimizer, save_optimizer
from ._embedding import Embedding

Embeddings = torch.nn.Module | Iterable[torch.nn.Module] | Iterable[dict[str, Any]]


class _Trained(NamedTuple):
    embedding: Embedding
    native: _native.Optimizer
    name: str
    """Its path in the module that the optimizer was given, or "" if it was given by itself."""
    group_index: int


def _as_list(modules: Any) -> list[Any]:
    if isinstance(modules, torch.nn.Module | torch.Tensor):
        return [modules]
    return list(modules)


def _find_embeddings(modules: list[Any]) -> dict[Embedding, str]:
    """The embeddings in those of `modules` that are modules, with their paths in them."""
    found: dict[Embedding, str] = {}
    for module in modules:
        if not isinstance(module, torch.nn.Module):
            continue
        for name, submodule in module.named_modules():
            if isinstance(submodule, Embedding):
                found.setdefault(submodule, name)
    trainable = {each: name for each, name in found.items() if not _is_fixed(each)}
    # If that leaves none, the refusal of the first says why.
    return trainable or found


def _is_fixed(embedding: Embedding) -> bool:
    """Whether it is frozen, and could never be trained."""
    return embedding.table.encoding is not None and not embedding._anchor.tensor.requires_grad


def _entry_of(embeddings: Iterable[Embedding]) -> Entry:
    return combined(embedding.table.group._entry for embedding in embeddings)


class Optimizer(torch.optim.Optimizer):
    """The base of the optimizers, never made by itself. Only the rows that got a gradient change.

    Each takes embeddings, modules that hold them, or groups such as
    `{"params": [embedding], "lr": 0.1}`, and these keywords. Making one is collective.

    Args:
        average: Whether the ranks' gradients are averaged, as DDP does, and not summed.
        stochastic_rounding: Whether a 16-bit table is rounded at random, so that small updates
            add up.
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
        with self._entry():
            listed = _as_list(embeddings)
        has_groups = len(listed) > 0 and isinstance(listed[0], dict)
        param_groups = listed if has_groups else [{"params": listed}]
        defaults = {**settings, "average": average, "stochastic_rounding": rounding}
        super().__init__(param_groups, defaults)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Trains the embeddings under "params" too. Collective."""
        with self._entry():
            modules = _as_list(param_group["params"])
            embeddings = _find_embeddings(modules)
        entry = _entry_of(embeddings) if embeddings else self._entry()
        with entry:
            if not all(isinstance(module, torch.nn.Module) for module in modules):
                raise InvalidInputError(
                    "give the optimizer embeddings, or modules that hold them, not parameters"
                )
            if not embeddings:
                raise InvalidInputError("the optimizer was given no wholemem.torch.Embedding")
            check_method(self._method)
            anchors = [embedding._anchor.tensor for embedding in embeddings]
            super().add_param_group({**param_group, "params": anchors})
        try:
            natives = self._create_natives(embeddings)
        except BaseException:
            self.param_groups.pop()
            raise
        group_index = len(self.param_groups) - 1
        for embedding, name in embeddings.items():
            trained = _Trained(embedding, natives[embedding], name, group_index)
            self._trained[embedding._anchor.tensor] = trained
            embedding._optimizers.add(self)

    def _create_natives(
        self, embeddings: Iterable[Embedding]
    ) -> dict[Embedding, _native.Optimizer]:
        """A native optimizer for each of `embeddings`. Collective."""
        natives = {}

        def create(embedding: Embedding) -> None:
            natives[embedding] = _native.Optimizer(embedding.table._native, self._method)

        call_in_order(
            [Call(each.table.group._entry, functools.partial(create, each)) for each in embeddings]
        )
        return natives

    def _groups(self) -> list[Group]:
        """The groups of ranks that hold the embeddings, each once."""
        groups = [trained.embedding.table.group for trained in self._trained.values()]
        return list(dict.fromkeys(groups))

    def _entry(self) -> Entry:
        """The entry to a call on all of the embeddings."""
        if not self._trained:
            return default_entry()
        return _entry_of(trained.embedding for trained in self._trained.values())

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Forgets the gradients since the last step."""
        for trained in self._trained.values():
            trained.embedding.zero_grad()

    @torch.compiler.disable
    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Applies the gradients, and clears them. Collective, also on ranks that have none."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        if hasattr(self, "found_inf") and self._any_rank_overflowed():
            # Every rank's scaler must learn of it, or their scales would drift apart.
            for trained in self._trained.values():
                trained.embedding._anchor.report_overflow()
            self.zero_grad()
            return loss
        # All steps are checked before the first, so that a refused one changes no table.
        with self._entry():
            self._unscale()
            steps = self._planned_steps()
        call_in_order(steps)
        return loss

    def _planned_steps(self) -> list[Call]:
        steps = []
        for param_group in self.param_groups:
            for anchor in param_group["params"]:
                trained = self._trained[anchor]
                table = trained.embedding.table
                scale = 1 / table.group.size if param_group["average"] else 1.0
                numbers = hyperparameters({**param_group, "scale": scale})
                gradients = trained.embedding._anchor.gradients
                run = functools.partial(step, table, trained.native, gradients, numbers)
                steps.append(Call(table.group._entry, run))
        return steps

    def _any_rank_overflowed(self) -> bool:
        """Whether a GradScaler has found a gradient that is not finite. Collective."""
        with self._entry():
            overflow = bool(getattr(self, "found_inf", False))

        def agree(group: Group) -> None:
            nonlocal overflow
            overflow = bool(group._native.max("look for an overflow", overflow))

        call_in_order(
            [Call(each._entry, functools.partial(agree, each)) for each in self._groups()]
        )
        return overflow

    def _unscale(self) -> None:
        """Divides the gradients by the scale that a GradScaler has left for this step, if any."""
        scale = getattr(self, "grad_scale", None)
        if scale is None or not hasattr(self, "found_inf"):
            return
        for trained in self._trained.values():
            for rows in trained.embedding._anchor.gradients.as_float32():
                rows.div_(scale.to(rows.device))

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
        """Restores `param_groups` alone, with one warning: `load` restores rows and states."""
        self._warn_of_state_dict()
        super().load_state_dict(state_dict)

    def _warn_of_state_dict(self) -> None:
        for trained in self._trained.values():
            trained.embedding._warn_once("state_dict")

    def save(self, folder: PathLike, extra: Any = None) -> None:
        """Writes the embeddings, their states and `param_groups` as one atomic checkpoint.

        Collective. Its tables are named "table", "table1", "table2" and so on.

        Args:
            extra: What `load` is to return, such as the epoch. It must convert to JSON.
        """
        save_optimizer(self, folder, extra)

    def load(self, folder: PathLike) -> Any:
        """Restores what `save` wrote, on any number of ranks, and returns its `extra`. Collective.

        Embeddings are matched by their names in the module that each optimizer was given, and
        those without one by position.
        """
        return load_optimizer(self, folder)
