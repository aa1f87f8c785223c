"""The memory of a batch's tensors."""

from collections.abc import Hashable

import torch

from .._errors import InvalidInputError


class Outputs:
    """New tensors for each batch."""

    def __init__(self, device: str) -> None:
        self.device = torch.device(device)

    def empty(self, key: Hashable, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def adopt(self, key: Hashable, values: torch.Tensor) -> torch.Tensor:
        """`values`, in the memory for `key`."""
        return values


class FixedOutputs(Outputs):
    """The same memory for every padded batch."""

    def __init__(self, device: str) -> None:
        super().__init__(device)
        self._buffers: dict[Hashable, torch.Tensor] = {}

    def _buffer(self, key: Hashable, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        buffer = self._buffers.get(key)
        if buffer is None:
            with torch.inference_mode(False):
                buffer = self._buffers[key] = super().empty(key, shape, dtype)
        if buffer.shape != shape or buffer.dtype != dtype:
            raise InvalidInputError(
                f"`pad=True` needs fixed shapes, but {key} was {buffer.dtype} of "
                f"{tuple(buffer.shape)} and now is {dtype} of {tuple(shape)}"
            )
        # Whatever autograd has attached to the last batch's tensor stays with that one.
        return buffer.detach()

    def empty(self, key: Hashable, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        buffer = self._buffer(key, shape, dtype)
        # autograd then refuses a backward pass that needs an earlier batch.
        torch.autograd.graph.increment_version(self._buffers[key])
        return buffer

    def adopt(self, key: Hashable, values: torch.Tensor) -> torch.Tensor:
        buffer = self._buffer(key, tuple(values.shape), values.dtype)
        if values.is_set_to(buffer):
            return values
        if values.untyped_storage().data_ptr() == buffer.untyped_storage().data_ptr():
            values = values.clone()
        return buffer.copy_(values)
