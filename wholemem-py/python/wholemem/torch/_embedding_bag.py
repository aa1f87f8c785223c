"""A table as a module that pools."""

from typing import Any, NamedTuple, Self, Unpack

import torch

from .._arguments import as_flag
from .._bags import hold_bags, mode_code, pooled_dtype
from .._errors import InvalidInputError, OutOfRangeError
from .._settings import Settings, group_of
from .._step import Shares
from .._table import Table
from .._tensors import TORCH_DTYPES
from ._embedding import Embedding, Lookup

# Stands for a negative id, which the table would take for padding.
_OUT_OF_RANGE = 2**63 - 1


class _Bags(NamedTuple):
    """As `Table.pool` takes them. Where there is a `padding_idx`, its places hold -1."""

    ids: torch.Tensor
    offsets: torch.Tensor | None
    weights: torch.Tensor | None

    def number(self) -> int:
        return len(self.ids) if self.offsets is None else len(self.offsets) - 1

    def bag_of_each_id(self, device: torch.device) -> torch.Tensor:
        """For an id past the last bag, that is the number of bags."""
        positions = torch.arange(self.ids.numel(), dtype=torch.int32, device=device)
        if self.offsets is None:
            return positions // max(1, self.ids.shape[1])
        ends = self.offsets[1:].to(device).contiguous()
        return torch.bucketize(positions, ends, right=True, out_int32=True)


class _Pool(torch.autograd.Function):
    """Backward keeps one gradient for each bag, which the optimizer shares among its ids."""

    @staticmethod
    def forward(
        ctx: Any,
        anchor: torch.Tensor,
        embedding: "EmbeddingBag",
        ids: torch.Tensor,
        offsets: torch.Tensor | None,
        weights: torch.Tensor | None,
    ) -> torch.Tensor:
        ctx.save_for_backward(ids, offsets, weights)
        ctx.embedding = embedding
        padding = embedding.padding_idx is not None
        return embedding.table.pool(ids, offsets, embedding.mode, weights, padding=padding)

    @staticmethod
    def backward(ctx: Any, gradients: torch.Tensor) -> tuple[None, ...]:
        ctx.embedding._receive_pooled(_Bags(*ctx.saved_tensors), gradients)
        return (None,) * 5


class EmbeddingBag(Embedding):
    """An `Embedding` that pools each bag of ids, and is called as `torch.nn.EmbeddingBag` is.

    Args:
        mode: "sum", "mean" or "max".
        padding_idx: A row that starts as zeros, is never updated, and is left out of its bags.
        include_last_offset: Whether the offsets end with the end of the last bag.
    """

    mode: str
    include_last_offset: bool

    def __init__(
        self,
        rows: int,
        dim: int,
        mode: str = "mean",
        *,
        padding_idx: int | None = None,
        include_last_offset: bool = False,
        seed: int | None = None,
        **settings: Unpack[Settings],
    ) -> None:
        with group_of(settings)._entry:
            self._set_pooling(mode, include_last_offset)
        super().__init__(rows, dim, padding_idx=padding_idx, seed=seed, **settings)

    @classmethod
    def from_table(
        cls,
        table: Table,
        mode: str = "mean",
        *,
        padding_idx: int | None = None,
        include_last_offset: bool = False,
    ) -> Self:
        """Trains `table` itself, from the rows that it has."""
        embedding = super().from_table(table, padding_idx=padding_idx)
        embedding._set_pooling(mode, include_last_offset)
        return embedding

    def _set_pooling(self, mode: str, include_last_offset: bool) -> None:
        mode_code(mode)
        self.mode = mode
        self.include_last_offset = as_flag(include_last_offset, "include_last_offset")

    @torch.compiler.disable
    def forward(
        self, input: Any, offsets: Any = None, per_sample_weights: Any = None
    ) -> torch.Tensor:
        """One row for each bag.

        Args:
            input: Ids in the shape `(bags, ids in a bag)`, a jagged nested tensor, or one list
                that `offsets` divides.
            offsets: Where each bag starts.
            per_sample_weights: A factor for each id, in a sum. They get their gradient.
        """
        with self.table._gather_entry:
            self._before_lookup()
            bags = self._as_bags(input, offsets, per_sample_weights)
        trains_max = self.mode == "max" and self._anchor.tensor.requires_grad
        trains_weights = bags.weights is not None and bags.weights.requires_grad
        if torch.is_grad_enabled() and (trains_max or trains_weights):
            return self._pool_gathered(bags)
        return _Pool.apply(self._anchor.tensor, self, *bags)

    def _as_bags(self, ids: Any, offsets: Any, weights: Any) -> _Bags:
        if _is_jagged(ids) and offsets is None:
            offsets = ids.offsets()
            ids = ids.values()
            weights = weights.values() if _is_jagged(weights) else weights
        else:
            ids = self._as_tensor(ids)
            offsets = None if offsets is None else self._with_end(_as_tensor(offsets), ids.numel())
        if ids.dim() > 2:
            raise InvalidInputError(f"the input has 1 or 2 dimensions, not {ids.dim()}")
        if weights is not None:
            if self.mode != "sum":
                raise InvalidInputError(f"only a sum takes weights, not a {self.mode}")
            weights = _as_tensor(weights).float()
        ids = hold_bags(ids, offsets, weights, len(self.table)).ids.array
        if self.padding_idx is not None:
            ids = ids.long().masked_fill(ids < 0, _OUT_OF_RANGE)
            ids.masked_fill_(ids == self.padding_idx, -1)
        return _Bags(ids, offsets, weights)

    def _with_end(self, offsets: torch.Tensor, count: int) -> torch.Tensor:
        """`offsets`, followed by the end of the last bag."""
        if self.include_last_offset or offsets.dim() != 1:
            return offsets
        if len(offsets) == 0:
            return offsets.new_zeros(1, dtype=torch.int64)
        return torch.cat([offsets, offsets.new_full((1,), count, dtype=torch.int64)])

    def _receive_pooled(self, bags: _Bags, gradients: torch.Tensor) -> None:
        count = bags.number()
        if count == 0:
            return
        device = gradients.device
        bag_of = bags.bag_of_each_id(device)
        ids = bags.ids.to(device).reshape(-1).masked_fill(bag_of == count, -1)
        bag_of.clamp_(max=count - 1)
        if self.mode == "mean":
            sizes = bag_of.new_zeros(count).index_add_(0, bag_of, (ids >= 0).int())
            gradients = gradients.float().reshape(count, -1) / sizes.clamp_(min=1)[:, None]
        if bags.weights is None:
            factors = torch.ones(len(ids), dtype=torch.float32, device=device)
        else:
            factors = bags.weights.detach().to(device, copy=True).reshape(-1)
        self._receive(ids, gradients, Shares(bag_of, factors))

    def _pool_gathered(self, bags: _Bags) -> torch.Tensor:
        """Backward needs the rows themselves, so this gathers the distinct ones and keeps them."""
        table = self.table
        device = torch.device(table.group.device)
        count = bags.number()
        with table._gather_entry:
            if bags.offsets is not None:
                _check_offsets(bags.offsets, bags.ids.numel())
            ids = bags.ids.to(device).reshape(-1)
            bag_of = bags.bag_of_each_id(device)
            counted = bag_of < count
            if self.padding_idx is not None:
                counted &= ids != -1
            _check_ids(ids, counted, len(table))
            positions = counted.nonzero()[:, 0]
            distinct, inverse = torch.unique(ids[positions], return_inverse=True)
        rows = Lookup.apply(self._anchor.tensor, distinct, self, torch.float32)
        weights = None if bags.weights is None else bags.weights.to(device).reshape(-1)[positions]
        starts = torch.searchsorted(bag_of[positions], torch.arange(count, device=device))
        # A row of zeros spares torch an empty table, and ties the result to the rows.
        rows = torch.cat([rows, rows.new_zeros((1, *table.shape[1:]))]).view(len(rows) + 1, -1)
        pooled = torch.nn.functional.embedding_bag(
            inverse, rows, starts, mode=self.mode, per_sample_weights=weights
        )
        if self.mode == "max" and rows.isnan().any():
            # torch's maximum may drop a NaN, which a sum of only those keeps.
            nans = rows.detach().where(rows.isnan(), 0)
            pooled = pooled + torch.nn.functional.embedding_bag(inverse, nans, starts, mode="sum")
        return pooled.view(count, *table.shape[1:]).to(TORCH_DTYPES[pooled_dtype(table.dtype)])

    def extra_repr(self) -> str:
        return f"{self.table!r}, mode={self.mode!r}"


def _is_jagged(data: Any) -> bool:
    """Whether `data` is a nested tensor whose parts lie back to back."""
    return getattr(data, "layout", None) is torch.jagged and data.lengths() is None


def _as_tensor(data: Any) -> torch.Tensor:
    """A copy of what is no tensor, since autograd cannot see another library change it."""
    return data if isinstance(data, torch.Tensor) else torch.as_tensor(data).clone()


def _check_offsets(offsets: torch.Tensor, count: int) -> None:
    is_bad = (offsets > count) | (offsets < offsets.roll(1))
    is_bad[0] = offsets[0] != 0
    for position in is_bad.nonzero()[:1, 0].tolist():
        raise OutOfRangeError(
            f"offset {int(offsets[position])} at position {position} is not allowed: "
            "offsets rise from 0, and end within the ids"
        )


def _check_ids(ids: torch.Tensor, counted: torch.Tensor, rows: int) -> None:
    """A gather would name a position among the distinct ids."""
    is_bad = counted & ((ids < 0) | (ids >= rows))
    for position in is_bad.nonzero()[:1, 0].tolist():
        raise OutOfRangeError(
            f"id {int(ids[position])} at position {position} is out of range "
            f"for a table of {rows} rows"
        )
