"""The learning rates that a step in a CUDA graph reads from the program's own tensors."""

from typing import Any

import torch

from .._errors import UnsupportedError

ParamGroups = list[dict[str, Any]]


class CapturedRates:
    def __init__(self, param_groups: ParamGroups) -> None:
        # By the index of their parameter group.
        self._rates: dict[int, torch.Tensor] = {}
        for index, param_group in enumerate(param_groups):
            rate = param_group["lr"]
            if not isinstance(rate, torch.Tensor):
                continue
            if not rate.is_cuda:
                raise UnsupportedError(
                    "a CUDA graph would miss changes to a learning rate in a CPU tensor: make it a "
                    "number, or a tensor on the GPU"
                )
            self._rates[index] = rate

    def follow(self, param_groups: ParamGroups) -> None:
        """Copies each rate that has replaced a captured one into that."""
        for index, param_group in enumerate(param_groups):
            given = param_group["lr"]
            rate = self._rates.get(index)
            is_tensor = isinstance(given, torch.Tensor)
            if rate is None and is_tensor:
                raise UnsupportedError(
                    "a CUDA graph has captured the learning rate as a number, so it must stay one"
                )
            if rate is None or given is rate:
                continue
            rate.fill_(given)
            # A scheduler changes a tensor in place, so that must be the graph's.
            if is_tensor:
                dict.__setitem__(param_group, "lr", rate)
