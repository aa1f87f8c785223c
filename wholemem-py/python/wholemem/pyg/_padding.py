"""Gives each hop of a batch a fixed number of nodes and of edges.

A hop's spare edges lead from spare nodes to its own spare nodes, so no real node is touched by one.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch

from .. import _native
from .._group import Group
from .._libraries import Raw, current_stream
from .._tensors import Torch
from ._values import Owner

MAX_PADDED_HOPS = 15

Sizes = dict[Owner, list[int]]
"""The nodes or edges of each type in each hop."""

_TORCH = Torch()


def raw(tensor: torch.Tensor) -> Raw:
    """A contiguous tensor, as the native module takes it."""
    assert tensor.is_contiguous()
    return _TORCH.hold(tensor).raw


def fits(counts: Sizes, sizes: Sizes) -> bool:
    """Whether `counts` can be padded to `sizes`, with a spare node in each hop."""
    for owner, per_hop in counts.items():
        spare = 1 if isinstance(owner, str) else 0
        if any(count + spare > size for count, size in zip(per_hop, sizes[owner], strict=True)):
            return False
    return True


class Hops(NamedTuple):
    """The nodes or edges of one type in each hop of a batch."""

    counts: Sequence[int]
    sizes: Sequence[int]
    """What they are padded to."""

    def places(self, device: torch.device) -> torch.Tensor:
        """Where each real one stands among the padded ones."""
        places = torch.arange(sum(self.counts), device=device)
        ends = itertools.accumulate(self.counts)
        for end, count, size in zip(ends, self.counts, self.sizes, strict=True):
            places[end:] += size - count
        return places

    def pad_values(
        self,
        group: Group,
        values: torch.Tensor,
        fill: int,
        out: torch.Tensor,
        mask: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Gives `out`. The `mask` gets whether each of its places is real."""
        outputs = (raw(out), None if mask is None else raw(mask))
        stream = current_stream(group._gpu)
        _native.pad_values(group._native, self, raw(values), fill, outputs, stream)
        return out

    def pad_edges(
        self, group: Group, edge_index: torch.Tensor, ends: Sequence["Hops"], out: torch.Tensor
    ) -> torch.Tensor:
        """Gives `out`. `ends` are the hops of the sources and of the targets."""
        stream = current_stream(group._gpu)
        _native.pad_edges(group._native, [self, *ends], raw(edge_index), raw(out), stream)
        return out
