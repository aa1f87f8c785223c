"""The small helpers of `pylibwholegraph.utils` and `dlpack_utils`."""

import importlib
import multiprocessing
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from .._errors import Error


class MissingModule:
    """Takes the place of a module that is not installed."""

    def __init__(self, mod_name: str) -> None:
        self.name = mod_name

    def __getattr__(self, attr: str) -> NoReturn:
        raise RuntimeError(f"this needs the package {self.name}, which is not installed")


class FoundModule:
    """A module that is imported when it is first used."""

    def __init__(self, mod: str) -> None:
        self.mod = mod

    def __getattr__(self, attr: str) -> Any:
        return getattr(importlib.import_module(self.mod), attr)


def import_optional(mod: str, default_mod_class: Callable[..., Any] = MissingModule) -> Any:
    """The module `mod`, or a `default_mod_class` if it is not installed."""
    try:
        return importlib.import_module(mod)
    except ModuleNotFoundError:
        return default_mod_class(mod_name=mod)


def multiprocess_run(
    world_size: int, func: Callable[[int, int], Any], inline_single_process: bool = False
) -> None:
    """Runs `func(rank, world_size)` in a spawned process for each rank."""
    if world_size == 1 and inline_single_process:
        func(0, 1)
        return
    spawn = multiprocessing.get_context("spawn")
    processes = [spawn.Process(target=func, args=(rank, world_size)) for rank in range(world_size)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    for rank, process in enumerate(processes):
        if process.exitcode:
            raise Error(f"rank {rank} ended with the exit code {process.exitcode}")


def torch_import_from_dlpack(dp: Any) -> torch.Tensor:
    return torch.from_dlpack(dp)
