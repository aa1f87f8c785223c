"""The loader whose inputs are nodes."""

from typing import Any

import torch

from .._errors import InvalidInputError, OutOfRangeError
from .._graph_inputs import NO_NODE_TYPE
from ._inputs import Inputs, Start, check_length, check_range, input_ids, integers, on_host
from ._loader import _Loader
from ._values import column


class _Nodes(Inputs):
    def __init__(
        self,
        node_type: str,
        nodes: torch.Tensor,
        ids: torch.Tensor | None,
        times: torch.Tensor | None,
        shows_times: bool,
    ) -> None:
        self._node_type = node_type
        self._nodes = nodes
        self._ids = ids
        self._times = times
        self._shows_times = shows_times
        self.tensors = [nodes]

    def __len__(self) -> int:
        return len(self._nodes)

    def start(self, positions: torch.Tensor, seed: int) -> Start:
        node_type = self._node_type
        times = None if self._times is None else self._times[positions]
        return Start(
            size=len(positions),
            seeds={node_type: self._nodes[positions]},
            times=None if times is None else {node_type: times},
            hidden=None,
            fields={
                (node_type, "input_id"): positions if self._ids is None else self._ids[positions],
                (node_type, "seed_time"): times if self._shows_times else None,
                (node_type, "batch_size"): len(positions),
            },
        )


class NeighborLoader(_Loader):
    """PyG's `NeighborLoader`, which samples and fetches a window of batches ahead.

    It takes PyG's arguments and gives PyG's batches, on the group's device. Arguments about workers
    are accepted, and it starts none.

    Args:
        data: A `Data` or `HeteroData`, whose attributes may be tensors, Tables or Embeddings; or a
            `(FeatureStore, GraphStore)` pair.
        window: The batches that are sampled together, and whose slow rows are fetched once. By
            default, as many as fit `window_bytes`, and 8 at most.
        window_bytes: The most memory for those rows. By default 1 GiB, or no limit with a `window`.
        pad: Whether batches have fixed shapes at fixed addresses, for a CUDA graph. Each overwrites
            the one before. A batch that does not fit comes as it is, with `padded=False`.
        pool_last_hop: "mean" or "sum": `x_pooled` has each node's neighbours' `x`, and the last
            hop's nodes and edges are left out.
        split: Whether every rank gives the same inputs and gets an equal share. Collective.
            A group has only its own ranks share them.
        seed: Decides the order and the draws. By default it is drawn from torch's generator.
        method: "uniform", or "labor" for LABOR-0.
        labor_span: The batches in a row over which LABOR's draws are shared.
        location: "device" or "host", for the copies of a plain graph and plain features. By
            default they go to the GPU if they fit.
        cache: A `Cache` for plain features, which then lie in host memory.
    """

    def __init__(
        self,
        data: Any,
        num_neighbors: Any,
        input_nodes: Any = None,
        batch_size: int = 1,
        shuffle: bool = False,
        *,
        input_time: Any = None,
        input_id: Any = None,
        **options: Any,
    ) -> None:
        self._given = (input_nodes, input_time, input_id)
        super().__init__(
            data, num_neighbors, {"batch_size": batch_size, "shuffle": shuffle, **options}
        )

    def _inputs(self) -> Inputs:
        input_nodes, input_time, input_id = self._given
        node_type, given = self._split_type(input_nodes)
        count = self._graph._nodes_by_type[node_type]
        nodes = torch.arange(count) if given is None else on_host(given)
        is_mask = nodes.dtype is torch.bool
        if is_mask and nodes.shape != (count,):
            raise OutOfRangeError(
                f"`input_nodes` is a mask of shape {tuple(nodes.shape)}, for {count} nodes"
            )
        nodes = nodes.nonzero()[:, 0] if is_mask else integers(nodes, "`input_nodes`")
        if nodes.dim() != 1:
            raise InvalidInputError(
                f"`input_nodes` is no list: it has the shape {tuple(nodes.shape)}"
            )
        check_range(nodes, count, "`input_nodes`")
        ids = nodes if is_mask and input_id is None else input_ids(input_id, len(nodes))
        times = self._times(node_type, nodes, input_time)
        return _Nodes(node_type, nodes, ids, times, shows_times=input_time is not None)

    def _split_type(self, given: Any) -> tuple[str, Any]:
        if isinstance(given, str):
            given = (given, None)
        is_pair = isinstance(given, tuple | list) and len(given) == 2 and isinstance(given[0], str)
        node_type, nodes = given if is_pair else (NO_NODE_TYPE, given)
        known = list(self._graph._nodes_by_type)
        if node_type not in known:
            problem = f"must name one of the node types {known}"
            raise InvalidInputError(
                f"`input_nodes` {problem if self._source.is_typed else 'cannot name a type here'}"
            )
        return node_type, nodes

    def _times(self, node_type: str, nodes: torch.Tensor, given: Any) -> torch.Tensor | None:
        time_attr = self._options.time_attr
        if time_attr is None:
            if given is not None:
                raise InvalidInputError("`input_time` needs a `time_attr`")
            return None
        if given is not None:
            return check_length(integers(given, "`input_time`"), len(nodes), "`input_time`")
        of_nodes = self._source.named(time_attr).get(node_type)
        if of_nodes is None:
            raise InvalidInputError(f"the input nodes have no {time_attr!r}: give `input_time`")
        return integers(column(of_nodes)[nodes], f"`{time_attr}`")
