"""A table as a module."""

from typing import Any, Self, Unpack

import torch

from .._arguments import natural
from .._errors import InvalidInputError
from .._settings import Settings
from .._table import Table


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: torch.Tensor, ids: torch.Tensor, embedding: "Embedding") -> torch.Tensor:
        ctx.save_for_backward(ids)
        ctx.embedding = embedding
        return embedding.table.gather(ids)

    @staticmethod
    def backward(ctx: Any, gradients: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        ctx.embedding._receive(ctx.saved_tensors[0], gradients.detach())
        # Zero, or NaN after an overflow, which is how a GradScaler learns of it.
        return gradients.sum(dtype=torch.float32) * 0, None, None


class Embedding(torch.nn.Module):
    """A trainable table, which starts as N(0, 1). Collective, and takes the keywords of `Table`.

    It is no parameter: DDP, `state_dict` and torch's optimizers leave it alone. An optimizer of
    `wholemem.torch` trains and saves it.

    Args:
        padding_idx: A row that starts as zeros and is never updated.
        seed: By default, drawn from torch's generator on rank 0. The start depends on nothing else.
    """

    table: Table

    def __init__(
        self,
        rows: int,
        dim: int,
        *,
        padding_idx: int | None = None,
        seed: int | None = None,
        **settings: Unpack[Settings],
    ) -> None:
        self._adopt(Table((rows, dim), **settings), padding_idx)
        with self.table.group._preparing():
            seed = int(torch.randint(2**62, (), device="cpu")) if seed is None else natural(seed, "the seed")
        first = self.table.group._native.all_gather(seed.to_bytes(8))[0]
        self.table._native.fill_normal(int.from_bytes(first), 0.0, 1.0)
        if self.padding_idx is not None:
            self.table.scatter([self.padding_idx], 0)

    @classmethod
    def from_table(cls, table: Table, *, padding_idx: int | None = None) -> Self:
        """Trains `table` itself, from the rows that it has."""
        embedding = cls.__new__(cls)
        embedding._adopt(table, padding_idx)
        return embedding

    def _adopt(self, table: Table, padding_idx: int | None) -> None:
        super().__init__()
        if padding_idx is not None and not -len(table) <= padding_idx < len(table):
            raise InvalidInputError(f"padding_idx {padding_idx} lies outside {len(table)} rows")
        self.table, self.padding_idx = table, None if padding_idx is None else padding_idx % len(table)
        # Stands for the table in autograd and in `param_groups`. Its gradient is 1, until a
        # GradScaler divides it by the scale.
        self._anchor = torch.zeros((), dtype=torch.float32, device=table.group.device, requires_grad=True)
        self._has_optimizer = False
        self.zero_grad()

    def forward(self, ids: Any) -> torch.Tensor:
        """The rows of `ids`, as `Table.gather` gives them."""
        if not isinstance(ids, torch.Tensor):
            try:
                ids = torch.as_tensor(ids)
            except Exception as error:
                self.table._refuse_gather(error)
                raise InvalidInputError(f"ids must be integers: {error}") from error
        if ids.dtype is torch.bool and ids.shape == (len(self.table),):
            ids = ids.nonzero()[:, 0]
        return _Lookup.apply(self._anchor, ids, self)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Freezes or thaws the table."""
        self._anchor.requires_grad_(requires_grad)
        return self

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Forgets the gradients since the last step."""
        self._received: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._anchor.grad = torch.ones_like(self._anchor)

    def _receive(self, ids: torch.Tensor, gradients: torch.Tensor) -> None:
        if self._has_optimizer:
            # A copy, since loaders reuse their ids before an accumulated step.
            ids = ids.reshape(-1).to(gradients.device, torch.int64, copy=True)
            if self.padding_idx is not None:
                ids.masked_fill_(ids == self.padding_idx, -1)
            self._received.append((ids, gradients.reshape(len(ids), *self.table.shape[1:])))

    def extra_repr(self) -> str:
        return repr(self.table)
