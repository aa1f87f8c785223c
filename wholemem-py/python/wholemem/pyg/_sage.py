"""A GraphSAGE for the loaders' batches."""

from typing import Any

import torch
import torch.nn.functional as F
from torch_geometric.nn import SAGEConv

from .._errors import InvalidInputError
from ._layout import layers
from ._options import positive


class GraphSAGE(torch.nn.Module):
    """PyG's `GraphSAGE`, with the same `state_dict`, which computes only what the seeds need.

    It takes a batch without types, of as many hops as it has layers. The batch may be padded, and
    its last hop may be pooled.

    Args:
        aggr: "mean" or "sum".
    """

    def __init__(
        self,
        in_channels: int,
        hidden_channels: int,
        num_layers: int,
        out_channels: int | None = None,
        dropout: float = 0.0,
        aggr: str = "mean",
    ) -> None:
        super().__init__()
        if aggr not in ("mean", "sum"):
            raise InvalidInputError(f"`aggr` is 'mean' or 'sum', not {aggr!r}")
        inputs = [in_channels] + [hidden_channels] * (positive(num_layers, "`num_layers`") - 1)
        outputs = [*inputs[1:], out_channels or hidden_channels]
        self.convs = torch.nn.ModuleList(
            SAGEConv(before, after, aggr) for before, after in zip(inputs, outputs, strict=True)
        )
        self._dropout = dropout
        self._aggr = aggr

    def forward(self, batch: Any) -> torch.Tensor:
        """A row for each seed, and in a padded batch for a few spare nodes after them."""
        if "num_sampled_edges" not in batch:
            raise InvalidInputError("the batch must have no types, and `num_sampled_edges`")
        if sum(batch.num_sampled_edges) != batch.edge_index.shape[1]:
            raise InvalidInputError(
                "`num_sampled_edges` does not count the batch's edges, so their hops are unknown: "
                "change the edges of the data, not those of a batch"
            )
        nodes = batch.num_sampled_nodes
        hops = layers(batch.edge_index, batch.num_sampled_edges, nodes, nodes)
        is_pooled = "x_pooled" in batch
        if len(hops) + is_pooled != len(self.convs):
            raise InvalidInputError(
                f"the model has {len(self.convs)} layers, but the batch has "
                f"{len(hops) + is_pooled} hops"
            )
        if is_pooled and batch.pooling != self._aggr:
            raise InvalidInputError(
                f"the model takes the {self._aggr}, but the batch has the {batch.pooling}"
            )

        x: torch.Tensor = batch.x
        conv: Any
        for index, conv in enumerate(self.convs):
            if index > 0:
                x = F.dropout(x.relu(), self._dropout, self.training)
            if index == 0 and is_pooled:
                x = conv.lin_l(batch.x_pooled) + conv.lin_r(x)
            else:
                edge_index, size = hops[index - is_pooled]
                x = conv((x, x[: size[1]]), edge_index, size)
        return x
