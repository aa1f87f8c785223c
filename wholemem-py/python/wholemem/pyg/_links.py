"""Links as a loader's inputs: their negatives, their seeds, and the edges that they hide."""

import dataclasses
import math
from typing import Any, NamedTuple

import torch

from .._graph_inputs import EdgeType
from ._inputs import Fields, Inputs, Start
from ._negatives import Ends
from ._order import generator


class Negatives(NamedTuple):
    amount: float
    """For each positive link."""
    sources: Ends | None
    """None for triplets, which keep their source."""
    targets: Ends


class _Seeds(NamedTuple):
    by_type: dict[str, torch.Tensor]
    sources: torch.Tensor
    """Each link's place among the seeds of its source's type."""
    targets: torch.Tensor


def _pick(values: torch.Tensor | None, positions: torch.Tensor) -> torch.Tensor | None:
    return None if values is None else values[positions]


@dataclasses.dataclass(eq=False)
class Links(Inputs):
    edge_type: EdgeType
    edge_index: torch.Tensor
    ids: torch.Tensor | None
    labels: torch.Tensor | None
    times: torch.Tensor | None
    negatives: Negatives | None
    disjoint: bool
    hidden_forwards: list[EdgeType]
    """The edge types that are sampled without the batch's links, and without their reverses."""
    hidden_backwards: list[EdgeType]

    def __post_init__(self) -> None:
        self.tensors = [self.edge_index]

    def __len__(self) -> int:
        return self.edge_index.shape[1]

    def start(self, positions: torch.Tensor, seed: int) -> Start:
        links = self.edge_index[:, positions]
        count = len(positions)
        sources, targets = links
        source_times = target_times = _pick(self.times, positions)
        if self.negatives is not None:
            # Ranks that have one seed and different links get different negatives.
            random = generator(seed, int(links.sum()))
            extra = math.ceil(count * self.negatives.amount)
            limits = None
            if target_times is not None:
                limits = target_times.repeat(math.ceil(self.negatives.amount))[:extra]
                target_times = torch.cat([target_times, limits])
            if self.negatives.sources is not None:
                sources = torch.cat([sources, self.negatives.sources.draw(extra, limits, random)])
                source_times = target_times
            targets = torch.cat([targets, self.negatives.targets.draw(extra, limits, random)])

        seeds = self._seeds(sources, targets)
        if self.negatives is not None and self.negatives.sources is None:
            fields = self._triplet_fields(seeds, count, source_times, self.negatives)
        else:
            fields = self._binary_fields(seeds, positions, source_times)
        fields[self.edge_type, "input_id"] = positions if self.ids is None else self.ids[positions]
        times = None
        if source_times is not None and target_times is not None:
            times = self._by_type(source_times, target_times)
        return Start(count, seeds.by_type, times, self._hidden(links), fields)

    def _by_type(self, of_sources: torch.Tensor, of_targets: torch.Tensor) -> dict[str, Any]:
        source_type, _, target_type = self.edge_type
        if source_type == target_type:
            return {source_type: torch.cat([of_sources, of_targets])}
        return {source_type: of_sources, target_type: of_targets}

    def _seeds(self, sources: torch.Tensor, targets: torch.Tensor) -> _Seeds:
        """Each end by itself in a disjoint batch, and otherwise the distinct ones in order."""
        by_type = {}
        places = []
        for node_type, nodes in self._by_type(sources, targets).items():
            inverse = torch.arange(len(nodes))
            if not self.disjoint:
                nodes, inverse = nodes.unique(return_inverse=True)
            by_type[node_type] = nodes
            places.append(inverse)
        return _Seeds(by_type, *torch.cat(places).split([len(sources), len(targets)]))

    def _binary_fields(
        self, seeds: _Seeds, positions: torch.Tensor, times: torch.Tensor | None
    ) -> Fields:
        labels = _pick(self.labels, positions)
        if self.negatives is not None:
            labels = torch.ones(len(positions)) if labels is None else labels
            zeros = labels.new_zeros((len(seeds.sources) - len(positions), *labels.shape[1:]))
            labels = torch.cat([labels, zeros])
        return {
            (self.edge_type, "edge_label_index"): torch.stack([seeds.sources, seeds.targets]),
            (self.edge_type, "edge_label"): labels,
            (self.edge_type, "edge_label_time"): times,
        }

    def _triplet_fields(
        self, seeds: _Seeds, count: int, times: torch.Tensor | None, negatives: Negatives
    ) -> Fields:
        source_type, _, target_type = self.edge_type
        # Negative i belongs to link i modulo the links, whose time it has.
        by_link = seeds.targets[count:].view(int(negatives.amount), count).t()
        return {
            (source_type, "src_index"): seeds.sources,
            (target_type, "dst_pos_index"): seeds.targets[:count],
            (target_type, "dst_neg_index"): by_link.squeeze(1).contiguous(),
            (source_type, "seed_time"): times,
            (target_type, "seed_time"): times,
            (self.edge_type, "edge_label_index"): None,
            (self.edge_type, "edge_label_time"): None,
        }

    def _hidden(self, links: torch.Tensor) -> dict[EdgeType, torch.Tensor] | None:
        hidden = dict.fromkeys(self.hidden_forwards, links)
        for name in self.hidden_backwards:
            hidden[name] = torch.cat([hidden.get(name, links[:, :0]), links.flip(0)], 1)
        return hidden or None
