"""The bags of an embedding's pool, and how their ids share each bag's gradient."""

from typing import NamedTuple

import torch

from .._gradients import Shares


class Bags(NamedTuple):
    """As `Table.pool` takes them. Where there is a `padding_idx`, its places hold -1."""

    ids: torch.Tensor
    offsets: torch.Tensor | None
    weights: torch.Tensor | None

    def number(self) -> int:
        return self.ids.shape[0] if self.offsets is None else self.offsets.shape[0] - 1

    def bag_of_each_id(self, device: torch.device) -> torch.Tensor:
        """For an id past the last bag, that is the number of bags."""
        positions = torch.arange(self.ids.numel(), dtype=torch.int32, device=device)
        if self.offsets is None:
            return positions // max(1, self.ids.shape[1])
        ends = self.offsets[1:].to(device).contiguous()
        return torch.bucketize(positions, ends, right=True, out_int32=True)


class Shared(NamedTuple):
    """New tensors, as `Gradients.adopt` takes them."""

    ids: torch.Tensor
    rows: torch.Tensor
    shares: Shares


def share_among_ids(bags: Bags, mode: str, gradients: torch.Tensor) -> Shared:
    """`gradients` has a row for each bag, of which there is one at least. It may be kept."""
    count = bags.number()
    device = gradients.device
    bag_of = bags.bag_of_each_id(device)
    ids = bags.ids.to(device, torch.int64).reshape(-1).masked_fill(bag_of == count, -1)
    bag_of.clamp_(max=count - 1)
    if mode == "mean":
        sizes = bag_of.new_zeros(count).index_add_(0, bag_of, (ids >= 0).int())
        gradients = gradients.float().reshape(count, -1) / sizes.clamp_(min=1)[:, None]
    if bags.weights is None:
        factors = torch.ones(len(ids), dtype=torch.float32, device=device)
    else:
        factors = bags.weights.detach().to(device, copy=True).reshape(-1).contiguous()
    return Shared(ids, gradients, Shares(bag_of, factors))
