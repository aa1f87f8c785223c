"""The loader whose inputs are links."""

from typing import Any, NamedTuple

import torch
from torch_geometric.data import HeteroData
from torch_geometric.sampler import NegativeSampling

from .._arguments import as_flag
from .._errors import InvalidInputError
from .._graph_inputs import NO_EDGE_TYPE, EdgeType
from ._inputs import Inputs, check_length, check_range, input_ids, integers, on_host
from ._links import Links, Negatives
from ._loader import _Loader
from ._negatives import Ends
from ._values import column


class _Given(NamedTuple):
    edge_label_index: Any
    edge_label: Any
    edge_label_time: Any
    neg_sampling: Any
    neg_sampling_ratio: Any
    input_id: Any
    hide_supervised: Any
    reverse_edge_type: Any


def _is_name(given: Any) -> bool:
    if isinstance(given, tuple | list):
        return len(given) > 0 and all(isinstance(part, str) for part in given)
    return isinstance(given, str)


class LinkNeighborLoader(_Loader):
    """PyG's `LinkNeighborLoader`. It also takes the keywords that `NeighborLoader` adds.

    Args:
        hide_supervised: Whether a batch is sampled without the edges that join its links' ends: in
            the links' own edge type, and backwards too if that joins nodes of one type.
        reverse_edge_type: An edge type that holds the links backwards. They are hidden there too.
    """

    def __init__(
        self,
        data: Any,
        num_neighbors: Any,
        edge_label_index: Any = None,
        edge_label: Any = None,
        edge_label_time: Any = None,
        *,
        neg_sampling: Any = None,
        neg_sampling_ratio: float | None = None,
        input_id: Any = None,
        hide_supervised: bool = False,
        reverse_edge_type: Any = None,
        **options: Any,
    ) -> None:
        self._given = _Given(
            edge_label_index,
            edge_label,
            edge_label_time,
            neg_sampling,
            neg_sampling_ratio,
            input_id,
            hide_supervised,
            reverse_edge_type,
        )
        super().__init__(data, num_neighbors, options)

    def _inputs(self) -> Inputs:
        given = self._given
        edge_type, edge_index = self._links(given.edge_label_index)
        count = edge_index.shape[1]
        negatives = self._negatives(edge_type)
        forwards, backwards = self._hidden_types(edge_type)
        return Links(
            edge_type=edge_type,
            edge_index=edge_index,
            ids=input_ids(given.input_id, count),
            labels=self._labels(count, negatives),
            times=self._times(count),
            negatives=negatives,
            disjoint=self._options.disjoint,
            hidden_forwards=forwards,
            hidden_backwards=backwards,
        )

    def _edge_type(self, given: Any, what: str) -> EdgeType:
        name = (given,) if isinstance(given, str) else tuple(given)
        if isinstance(self.data, HeteroData) and _is_name(name) and len(name) < 3:
            name = self.data._to_canonical(*name)
        known = self._graph._nodes_by_type
        if not _is_name(name) or len(name) != 3 or name[0] not in known or name[2] not in known:
            raise InvalidInputError(f"{what} names {given!r}, which is no edge type of the data")
        return name[0], name[1], name[2]

    def _links(self, given: Any) -> tuple[EdgeType, torch.Tensor]:
        if _is_name(given):
            given = (given, None)
        is_pair = isinstance(given, tuple | list) and len(given) == 2 and _is_name(given[0])
        if is_pair != self._source.is_typed:
            problem = "cannot name a type here" if is_pair else "must name an edge type"
            raise InvalidInputError(f"`edge_label_index` {problem}")
        edge_type = self._edge_type(given[0], "`edge_label_index`") if is_pair else NO_EDGE_TYPE
        links = given[1] if is_pair else given
        links = integers(
            self._source.edges(edge_type) if links is None else links, "`edge_label_index`"
        )
        if links.dim() != 2 or len(links) != 2:
            raise InvalidInputError(
                f"`edge_label_index` must have two rows, not the shape {tuple(links.shape)}"
            )
        for row, node_type in enumerate((edge_type[0], edge_type[2])):
            nodes = self._graph._nodes_by_type[node_type]
            check_range(links[row], nodes, f"row {row} of `edge_label_index`")
        return edge_type, links

    def _negatives(self, edge_type: EdgeType) -> Negatives | None:
        given = self._given
        if given.neg_sampling_ratio and given.neg_sampling is not None:
            raise InvalidInputError("give either `neg_sampling` or `neg_sampling_ratio`")
        try:
            by_ratio = given.neg_sampling_ratio and ("binary", given.neg_sampling_ratio)
            settings = NegativeSampling.cast(by_ratio or given.neg_sampling)
        except (TypeError, ValueError) as cause:
            raise InvalidInputError(f"`neg_sampling`: {cause}") from None
        if settings is None:
            return None
        if settings.is_triplet() and settings.src_weight is not None:
            raise InvalidInputError("triplets keep their sources, so they take no `src_weight`")
        targets = self._ends(edge_type[2], settings.dst_weight, "`dst_weight`")
        if settings.is_triplet():
            return Negatives(settings.amount, None, targets)
        sources = self._ends(edge_type[0], settings.src_weight, "`src_weight`")
        return Negatives(settings.amount, sources, targets)

    def _ends(self, node_type: str, weights: Any, what: str) -> Ends:
        of_nodes = self._source.named(self._options.time_attr).get(node_type)
        times = None if of_nodes is None else column(of_nodes)
        return Ends(self._graph._nodes_by_type[node_type], weights, times, what)

    def _labels(self, count: int, negatives: Negatives | None) -> torch.Tensor | None:
        if self._given.edge_label is None:
            return None
        labels = check_length(on_host(self._given.edge_label), count, "`edge_label`", flat=False)
        if negatives is not None and negatives.sources is None:
            raise InvalidInputError("triplets take no `edge_label`")
        # As in PyG, 0 is then left to the negatives.
        return labels + 1 if negatives is not None and count and labels.min() == 0 else labels

    def _times(self, count: int) -> torch.Tensor | None:
        given = self._given.edge_label_time
        if (given is None) != (self._options.time_attr is None):
            raise InvalidInputError("give both `edge_label_time` and `time_attr`, or neither")
        if given is None:
            return None
        return check_length(integers(given, "`edge_label_time`"), count, "`edge_label_time`")

    def _hidden_types(self, edge_type: EdgeType) -> tuple[list[EdgeType], list[EdgeType]]:
        """Those in which the links are hidden, and those in which their reverses are."""
        reverse = self._given.reverse_edge_type
        if not as_flag(self._given.hide_supervised, "`hide_supervised`"):
            if reverse is not None:
                raise InvalidInputError("`reverse_edge_type` needs `hide_supervised=True`")
            return [], []
        known = self._graph._edge_types
        forwards = [edge_type] if edge_type in known else []
        backwards = list(forwards) if edge_type[0] == edge_type[2] else []
        if reverse is not None:
            name = self._edge_type(reverse, "`reverse_edge_type`")
            if name not in known or (name[0], name[2]) != (edge_type[2], edge_type[0]):
                raise InvalidInputError(
                    f"`reverse_edge_type` must have edges from {edge_type[2]!r} to "
                    f"{edge_type[0]!r}, which {name} has not"
                )
            backwards.append(name)
        if not forwards and not backwards:
            raise InvalidInputError(
                f"`hide_supervised` has nothing to hide: the graph has no edges of {edge_type}"
            )
        return forwards, backwards
