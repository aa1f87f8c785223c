"""Lookups and pools in autograd. Backward leaves their gradients with the embedding."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from .._errors import InvalidInputError
from ._features import Sizes
from ._pooled import Bags

if TYPE_CHECKING:
    from ._embedding import Embedding
    from ._embedding_bag import EmbeddingBag


class Lookup(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        anchor: torch.Tensor,
        ids: torch.Tensor,
        embedding: "Embedding",
        dtype: torch.dtype | None,
    ) -> torch.Tensor:
        rows, route = embedding.table._look_up(ids, dtype)
        # Quicker than `save_for_backward`, whose check backward makes by itself.
        ctx.lookup = embedding, ids, ids._version, route
        return rows

    @staticmethod
    def backward(ctx: Any, gradients: torch.Tensor) -> tuple[None, ...]:
        embedding, ids, version, route = ctx.lookup
        if ids._version != version:
            raise InvalidInputError(
                "the ids of a lookup have been modified by an inplace operation before its "
                "backward pass"
            )
        if (kept := embedding._recipient()) is not None:
            kept.add(ids, gradients, route)
        return None, None, None, None


def _quick_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply`, without the work that is only for `torch.func`'s transforms."""
    in_transform = torch._C._are_functorch_transforms_active
    plain = super(torch.autograd.Function, function).apply  # type: ignore[misc]
    return lambda *arguments: (function.apply if in_transform() else plain)(*arguments)


look_up = _quick_apply(Lookup)


class Pool(torch.autograd.Function):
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
        return embedding._pool_rows(Bags(ids, offsets, weights))

    @staticmethod
    def backward(ctx: Any, gradients: torch.Tensor) -> tuple[None, ...]:
        own = gradients.detach().clone(memory_format=torch.contiguous_format)
        ctx.embedding._receive_pooled(Bags(*ctx.saved_tensors), own)
        return (None,) * 5


class Parts(torch.autograd.Function):
    """Looks up or pools a joined batch, whose tensors nothing else uses. Gives each feature's rows.

    Backward joins their gradients with one copy. A feature without one leaves its rows alone.
    """

    @staticmethod
    def forward(
        ctx: Any, anchor: torch.Tensor, embedding: Any, bags: Bags, sizes: Sizes
    ) -> tuple[torch.Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.embedding = embedding
        ctx.bags = bags
        ctx.sizes = sizes
        if bags.offsets is None:
            rows, ctx.route = embedding.table._look_up(bags.ids, embedding.output_dtype)
        else:
            rows = embedding._pool_rows(bags)
        return tuple(rows.unsafe_split_with_sizes(sizes.rows))

    @staticmethod
    def backward(ctx: Any, *parts: torch.Tensor | None) -> tuple[None, ...]:
        present = [part for part in parts if part is not None]
        bags = ctx.bags
        is_whole = len(present) == len(parts)
        if not present:
            return (None,) * 4
        if not is_whole:
            bags = bags._replace(ids=_without_unused(bags.ids, parts, ctx.sizes))
            present = _with_zeros(parts, present[0], ctx.sizes)
        rows = torch.cat(present).detach().contiguous()
        if bags.offsets is not None:
            ctx.embedding._receive_pooled(bags, rows)
        elif (kept := ctx.embedding._recipient()) is not None:
            kept.adopt(bags.ids, rows, None, ctx.route if is_whole else None)
        return (None,) * 4


def _without_unused(
    ids: torch.Tensor, parts: Sequence[torch.Tensor | None], sizes: Sizes
) -> torch.Tensor:
    ids = ids.clone()
    for of_feature, part in zip(ids.split_with_sizes(sizes.ids), parts, strict=True):
        if part is None:
            of_feature.fill_(-1)
    return ids


def _with_zeros(
    parts: Sequence[torch.Tensor | None], like: torch.Tensor, sizes: Sizes
) -> list[torch.Tensor]:
    filled = []
    for part, count in zip(parts, sizes.rows, strict=True):
        filled.append(like.new_zeros(count, *like.shape[1:]) if part is None else part)
    return filled
