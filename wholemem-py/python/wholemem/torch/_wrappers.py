"""Seeing through DDP, torch.compile and the like, which a save or a load may have alone."""

from collections.abc import Iterator
from typing import Any

import torch

_PARALLEL = (torch.nn.parallel.DistributedDataParallel, torch.nn.DataParallel)


def _wrapped_name(module: torch.nn.Module) -> str | None:
    """The name of the child that `module` only wraps, if it is a wrapper."""
    if isinstance(module, _PARALLEL):
        return "module"
    return "_orig_mod" if "_orig_mod" in module._modules else None


def modules_by_path(module: torch.nn.Module, path: str) -> Iterator[tuple[str, torch.nn.Module]]:
    """`module`, which is called `path`, and all in it. Wrappers add nothing to a path."""
    yield path, module
    wrapped = _wrapped_name(module)
    for name, child in module._modules.items():
        if child is not None:
            yield from modules_by_path(child, path if name == wrapped else f"{path}.{name}")


def plain_key(root: torch.nn.Module, key: str) -> str:
    """A key of `root.state_dict()`, without the parts that wrappers have added."""
    module: torch.nn.Module | None = root
    parts = []
    for part in key.split("."):
        if module is None or part != _wrapped_name(module):
            parts.append(part)
        module = None if module is None else module._modules.get(part)
    return ".".join(parts)


def inner_optimizer(optimizer: Any) -> Any:
    """The optimizer inside Lightning's or Accelerate's wrapper, or else `optimizer` itself."""
    for name in ("_optimizer", "optimizer"):
        inner = getattr(optimizer, name, None)
        if isinstance(inner, torch.optim.Optimizer):
            return inner_optimizer(inner)
    return optimizer
