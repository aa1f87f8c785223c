"""The kinds of objects that a job's checkpoint restores in place, each behind one interface."""

import copy
import random
import sys
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from .._errors import InvalidInputError
from .._table import Table
from ._embedding import Embedding
from ._optim import Optimizer
from ._param_group import without_params
from ._wrappers import inner_optimizer, modules_by_path, plain_key


class Stateful:
    """An object with `state_dict` and `load_state_dict`, and the base of the other kinds."""

    kind = "an object with a state_dict"
    """A state loads only into an object of its kind. Checkpoints hold it, so it never changes."""
    follows_leader = False
    """Whether, on other ranks, all load the state of the one whose schedulers had got furthest."""
    needs_same_ranks = False
    """Whether it is left as it is on another number of ranks."""
    may_refuse = True
    """Whether `restore` can fail after `fit` has passed."""

    def __init__(self, name: str, target: Any) -> None:
        self.name = name
        self.target = target

    def tables(self) -> dict[str, Table | Embedding]:
        """The tables that it holds, by path."""
        return {}

    def state(self) -> Any:
        return self.target.state_dict()

    def backup(self) -> Any:
        """A state that `restore` can go back to."""
        return copy.deepcopy(self.state())

    def for_other_ranks(self, saved: Any, rank: int) -> Any:
        """The state for `rank`, from the one that rank 0 of another number of ranks has saved."""
        return saved

    def fit(self, saved: Any) -> Any:
        """Checks `saved`, and gives the state to restore. It changes nothing in the object."""
        return saved

    def restore(self, state: Any) -> None:
        self.target.load_state_dict(state)


def check_names(what: str, own: Iterable[str], saved: Iterable[str]) -> None:
    missing = sorted(set(own) - set(saved))
    if missing:
        raise InvalidInputError(f"{what} has {_some(missing)}, which the checkpoint lacks")
    unexpected = sorted(set(saved) - set(own))
    if unexpected:
        raise InvalidInputError(f"{what} lacks {_some(unexpected)}, which the checkpoint has")


def _some(names: list[str]) -> str:
    listed = ", ".join(map(repr, names[:5]))
    return listed if len(names) <= 5 else f"{listed} and {len(names) - 5} more"


def _shape(tensor: torch.Tensor) -> tuple[int, ...] | None:
    """None for a parameter of a lazy module that has not run yet."""
    return None if torch.nn.parameter.is_lazy(tensor) else tuple(tensor.shape)


def _check_shape(name: str, own: tuple[int, ...] | None, saved: tuple[int, ...] | None) -> None:
    if own is not None and own != saved:
        found = "before it had one" if saved is None else f"with {saved}"
        raise InvalidInputError(f"`{name}` has the shape {own}, but was saved {found}")


class Model(Stateful):
    kind = "a module"

    def tables(self) -> dict[str, Table | Embedding]:
        modules = modules_by_path(self.target, self.name)
        return {path: each for path, each in modules if isinstance(each, Embedding)}

    def parameter_paths(self) -> dict[torch.Tensor, str]:
        """The first path of each parameter, in alphabetical order."""
        paths: dict[torch.Tensor, str] = {}
        for prefix, module in modules_by_path(self.target, self.name):
            for name, parameter in module._parameters.items():
                if parameter is not None:
                    path = f"{prefix}.{name}"
                    paths[parameter] = min(path, paths.get(parameter, path))
        return paths

    def state(self) -> dict[str, Any]:
        state = self.target.state_dict()
        return {plain_key(self.target, key): value for key, value in state.items()}

    def backup(self) -> dict[str, Any]:
        copies = {}
        for key, value in self.state().items():
            if not isinstance(value, torch.Tensor):
                copies[key] = copy.deepcopy(value)
            elif _shape(value) is not None:
                copies[key] = value.to("cpu", copy=True)
        return copies

    def fit(self, saved: dict[str, Any]) -> dict[str, Any]:
        check_names(f"`{self.name}`", self.state(), saved)
        # Buffers are left to the module, since some resize theirs as they load.
        for prefix, module in modules_by_path(self.target, ""):
            for name, parameter in module._parameters.items():
                key = f"{prefix}.{name}".removeprefix(".")
                if parameter is not None and key in saved:
                    _check_shape(f"{self.name}.{key}", _shape(parameter), _shape(saved[key]))
        return {key: value for key, value in saved.items() if not torch.nn.parameter.is_lazy(value)}

    def restore(self, state: dict[str, Any]) -> None:
        # The module's own dict has the keys of its wrappers, and the versions of its layers.
        own = self.target.state_dict()
        for key in list(own):
            plain = plain_key(self.target, key)
            if plain in state:
                own[key] = state[plain]
            else:
                del own[key]
        self.target.load_state_dict(own, strict=False)


class DenseOptimizer(Stateful):
    def __init__(self, name: str, target: Any) -> None:
        super().__init__(name, target)
        self.kind = f"a dense {type(inner_optimizer(target)).__name__}"
        # The paths of those parameters whose models are in the same call.
        self.paths: dict[torch.Tensor, str] = {}

    def _parameters(self) -> list[list[dict[str, Any]]]:
        """The path and the shape of each parameter of each group."""
        groups = []
        for param_group in self.target.param_groups:
            params = param_group["params"]
            groups.append(
                [{"path": self.paths.get(each), "shape": _shape(each)} for each in params]
            )
        return groups

    def state(self) -> dict[str, Any]:
        return {"state_dict": self.target.state_dict(), "parameters": self._parameters()}

    def backup(self) -> Any:
        # A load replaces an optimizer's tensors, and does not write to them.
        return self.target.state_dict()

    def fit(self, saved: dict[str, Any]) -> Any:
        own_groups = self._parameters()
        own_sizes = [len(each) for each in own_groups]
        saved_sizes = [len(each) for each in saved["parameters"]]
        if own_sizes != saved_sizes:
            raise InvalidInputError(
                f"`{self.name}` has groups of {own_sizes} parameters, but was saved with "
                f"{saved_sizes}"
            )
        state = saved["state_dict"]
        for index, own in enumerate(own_groups):
            positions = self._match(own, saved["parameters"][index])
            param_group = state["param_groups"][index]
            for key in param_group.keys() & {"params", "param_names"}:
                param_group[key] = [param_group[key][position] for position in positions]
        return state

    def _match(self, own: list[dict[str, Any]], saved: list[dict[str, Any]]) -> list[int]:
        """The position in `saved` of each of `own`: by path if all have one, or else its own."""
        positions = list(range(len(own)))
        if all(each["path"] for each in own + saved):
            by_path = {each["path"]: position for position, each in enumerate(saved)}
            check_names(f"a group of `{self.name}`", [each["path"] for each in own], by_path)
            positions = [by_path[each["path"]] for each in own]
        for each, position in zip(own, positions, strict=True):
            name = each["path"] or f"{self.name}'s parameter {position}"
            _check_shape(name, each["shape"], saved[position]["shape"])
        return positions


# Beside a parameter group's own keys: what decides whose schedule counts after uneven batches.
_PROGRESS = "wholemem: progress"


class SparseOptimizer(Stateful):
    kind = "a wholemem optimizer"
    follows_leader = True
    may_refuse = False

    def tables(self) -> dict[str, Table | Embedding]:
        trained = enumerate(self.target._trained.values())
        return {f"{self.name}.{position}": each.embedding for position, each in trained}

    def state(self) -> list[dict[str, Any]]:
        state = [without_params(each) for each in self.target.param_groups]
        for param_group, own in zip(self.target.param_groups, state, strict=True):
            for anchor in param_group["params"]:
                own[_PROGRESS] = self.target._trained[anchor].native.progress()
        return state

    def fit(self, saved: list[dict[str, Any]]) -> list[dict[str, Any]]:
        count = len(self.target.param_groups)
        if count != len(saved):
            raise InvalidInputError(
                f"`{self.name}` has {count} parameter groups, but was saved with {len(saved)}"
            )
        return saved

    def restore(self, state: list[dict[str, Any]]) -> None:
        for param_group, saved in zip(self.target.param_groups, state, strict=True):
            for key, value in saved.items():
                if key != _PROGRESS:
                    param_group[key] = value
            for anchor in param_group["params"]:
                self.target._trained[anchor].native.set_progress(*saved.get(_PROGRESS, (0, False)))


class Scheduler(Stateful):
    def __init__(self, name: str, target: Any) -> None:
        super().__init__(name, target)
        self.kind = f"the scheduler {type(target).__name__}"
        self.follows_leader = isinstance(inner_optimizer(target.optimizer), Optimizer)

    def state(self) -> dict[str, Any]:
        # Some keep a function here, such as SWALR. The scheduler that loads has its own.
        state = self.target.state_dict()
        return {key: value for key, value in state.items() if not callable(value)}


class Loader(Stateful):
    kind = "a wholemem loader"
    may_refuse = False

    def for_other_ranks(self, saved: dict[str, int], rank: int) -> dict[str, int]:
        if self.target._options.split:
            return saved
        if saved["batch"] > 0:
            raise InvalidInputError(
                f"`{self.name}` was saved within an epoch, so it needs the same number of ranks"
            )
        # With rank 0's seed, all ranks would draw alike.
        return saved if rank == 0 else {**saved, "seed": self.state()["seed"]}

    def fit(self, saved: dict[str, int]) -> dict[str, int]:
        copy.copy(self.target).load_state_dict(saved)
        return saved


class BareTable(Stateful):
    kind = "a table"

    def tables(self) -> dict[str, Table | Embedding]:
        return {self.name: self.target}

    def state(self) -> None:
        return None

    def restore(self, state: None) -> None:
        """Its rows are all that it has, and they load with the other tables."""


class BareTensor(Stateful):
    """A tensor that `load` was given, to be filled from the value of its name."""

    kind = "a value"

    def state(self) -> torch.Tensor:
        return self.target.detach()

    def fit(self, saved: Any) -> torch.Tensor:
        if not isinstance(saved, torch.Tensor):
            raise InvalidInputError(f"`{self.name}` is a tensor, but was not saved as one")
        _check_shape(self.name, _shape(self.target), _shape(saved))
        return saved

    def restore(self, state: torch.Tensor) -> None:
        self.target.detach().copy_(state)


class TorchGenerator(Stateful):
    kind = "a torch.Generator"
    needs_same_ranks = True

    def state(self) -> torch.Tensor:
        return self.target.get_state()

    def restore(self, state: torch.Tensor) -> None:
        self.target.set_state(state)


class NumpyGenerator(Stateful):
    kind = "a numpy Generator"
    needs_same_ranks = True

    def state(self) -> dict[str, Any]:
        return self.target.bit_generator.state

    def restore(self, state: dict[str, Any]) -> None:
        self.target.bit_generator.state = state


class NumpyRandomState(Stateful):
    """`target` is a `RandomState`, or the module `numpy.random`."""

    kind = "a numpy RandomState"
    needs_same_ranks = True

    def state(self) -> dict[str, Any]:
        return self.target.get_state(legacy=False)

    def restore(self, state: dict[str, Any]) -> None:
        self.target.set_state(state)


class PythonRandom(Stateful):
    """`target` is a `Random`, or the module `random`."""

    kind = "a random.Random"
    needs_same_ranks = True

    def state(self) -> tuple[Any, ...]:
        return self.target.getstate()

    def restore(self, state: tuple[Any, ...]) -> None:
        self.target.setstate(state)


class CudaRandom(Stateful):
    """`target` is the rank's GPU, or None. A program that has not used CUDA has no state."""

    kind = "torch's CUDA generator"
    needs_same_ranks = True

    def state(self) -> torch.Tensor | None:
        if self.target is None or not torch.cuda.is_initialized():
            return None
        return torch.cuda.get_rng_state(self.target)

    def fit(self, saved: torch.Tensor | None) -> torch.Tensor | None:
        if saved is None or self.target is None:
            return None
        # A `manual_seed` from before CUDA's start takes effect then, and would undo the load.
        torch.cuda.init()
        return saved

    def restore(self, state: torch.Tensor | None) -> None:
        if state is not None:
            torch.cuda.set_rng_state(state, self.target)


def global_generators(gpu: torch.device | None) -> list[Stateful]:
    return [
        TorchGenerator("torch's generator", torch.default_generator),
        CudaRandom("CUDA's generator", gpu),
        NumpyRandomState("numpy's generator", np.random),
        PythonRandom("Python's generator", random),
    ]


_BY_TYPE: dict[type, type[Stateful]] = {
    torch.nn.Module: Model,
    torch.optim.lr_scheduler.LRScheduler: Scheduler,
    Table: BareTable,
    torch.Generator: TorchGenerator,
    np.random.Generator: NumpyGenerator,
    np.random.RandomState: NumpyRandomState,
    random.Random: PythonRandom,
}


def as_stateful(name: str, value: Any) -> Stateful | None:
    """None if `value` is no object with a state."""
    if isinstance(value, torch.optim.Optimizer):
        inner = inner_optimizer(value)
        if isinstance(inner, Optimizer):
            return SparseOptimizer(name, inner)
        return DenseOptimizer(name, value)
    for known, kind in _BY_TYPE.items():
        if isinstance(value, known):
            return kind(name, value)
    # PyG need not be installed.
    loaders = sys.modules.get("wholemem.pyg._loader")
    if loaders is not None and isinstance(value, loaders._Loader):
        return Loader(name, value)
    if hasattr(value, "state_dict") and hasattr(value, "load_state_dict"):
        return Stateful(name, value)
    return None
