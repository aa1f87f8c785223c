"""Turns a sample into the index arrays of a batch: as they are, padded, or with a pooled hop.

Padding gives each hop a fixed number of nodes and of edges. A hop's spare edges lead from spare
nodes to its own spare nodes, so no real node is touched by one.
"""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch_geometric.sampler import HeteroSamplerOutput, SamplerOutput

from .._graph_inputs import NO_EDGE_TYPE, NO_NODE_TYPE, EdgeType
from .._sample import Sample
from ._inputs import Fields, Start
from ._values import Owner

Sizes = dict[Owner, list[int]]
"""The nodes or edges of each type in each hop."""


class Ids(NamedTuple):
    """The rows that a batch has of one owner's attributes."""

    real: torch.Tensor
    padded: torch.Tensor
    """With -1 for each spare node or edge."""
    counts: Sequence[int]
    """By hop, as are the `sizes` that they are padded to."""
    sizes: Sequence[int]

    def places(self) -> torch.Tensor:
        """Where each real id stands among the padded ones."""
        places = torch.arange(len(self.real), device=self.real.device)
        ends = itertools.accumulate(self.counts)
        for end, count, size in zip(ends, self.counts, self.sizes, strict=True):
            if size > count and end < len(places):
                places[end:] += size - count
        return places

    def without_last_hop(self) -> "Ids":
        counts = self.counts[:-1]
        sizes = self.sizes[:-1]
        return Ids(self.real[: sum(counts)], self.padded[: sum(sizes)], counts, sizes)


class Bags(NamedTuple):
    """Each target's sources, as positions among the source type's ids with the last hop's."""

    positions: torch.Tensor
    offsets: torch.Tensor


@dataclasses.dataclass
class Subgraph:
    """A batch without the rows of its attributes."""

    fields: Fields = dataclasses.field(default_factory=dict)
    ids: dict[Owner, Ids] = dataclasses.field(default_factory=dict)
    """An edge type has none if its edges have lost their ids."""
    ids_with_last_hop: dict[str, Ids] = dataclasses.field(default_factory=dict)
    bags: dict[EdgeType, Bags] = dataclasses.field(default_factory=dict)
    padded: bool = False

    def gpu_tensors(self) -> Iterator[torch.Tensor]:
        ids = [*self.ids.values(), *self.ids_with_last_hop.values()]
        values = itertools.chain(self.fields.values(), *ids, *self.bags.values())
        return (each for each in values if isinstance(each, torch.Tensor) and each.is_cuda)


def sizes_of(sample: Sample, pools: bool) -> Sizes:
    """Those of the hops that its batch has."""
    counts = {**sample.nodes_per_hop, **sample.edges_per_hop}
    return {owner: per_hop[:-1] if pools else per_hop for owner, per_hop in counts.items()}


def fits(counts: Sizes, sizes: Sizes) -> bool:
    """Whether `counts` can be padded to `sizes`, with a spare node in each hop."""
    for owner, per_hop in counts.items():
        spare = 1 if isinstance(owner, str) else 0
        if any(count + spare > size for count, size in zip(per_hop, sizes[owner], strict=True)):
            return False
    return True


def _spread(
    values: torch.Tensor, counts: Sequence[int], sizes: Sequence[int], fill: int
) -> torch.Tensor:
    """Moves each hop's values to the start of its room, along the last axis."""
    if counts == sizes:
        return values[..., : sum(counts)].contiguous()
    out = values.new_full((*values.shape[:-1], sum(sizes)), fill)
    source = 0
    target = 0
    for count, size in zip(counts, sizes, strict=True):
        out[..., target : target + count] = values[..., source : source + count]
        source += count
        target += size
    return out


def _padded_ids(real: torch.Tensor, counts: Sequence[int], sizes: Sequence[int]) -> Ids:
    return Ids(real[: sum(counts)], _spread(real, counts, sizes, -1), counts, sizes)


def _spare_nodes(nodes: Ids, hop: int, count: int) -> torch.Tensor:
    """`count` of the hop's spare nodes, in order. They take turns, so that none is a hot spot."""
    first = sum(nodes.sizes[:hop]) + nodes.counts[hop]
    spare = nodes.sizes[hop] - nodes.counts[hop]
    steps = torch.arange(first * count, (first + spare) * count, spare, device=nodes.real.device)
    return steps // count


def _fill_spare_edges(edge_index: torch.Tensor, edges: Ids, sources: Ids, targets: Ids) -> None:
    for hop, end in enumerate(itertools.accumulate(edges.sizes)):
        count = edges.sizes[hop] - edges.counts[hop]
        if count == 0:
            continue
        spare = edge_index[:, end - count : end]
        spare[:] = _spare_nodes(targets, hop, count)
        if sources is not targets:
            spare[0] = _spare_nodes(sources, hop, count)


def lay_out(sample: Sample, start: Start, sizes: Sizes | None, pools: bool) -> Subgraph:
    """`sample` has its fields by type. It is padded to the `sizes`, if any, which it must fit."""
    subgraph = Subgraph(padded=sizes is not None)
    counts = sizes_of(sample, pools)
    sizes = sizes or counts
    places: dict[str, torch.Tensor] = {}
    for node_type, nodes in sample.nodes.items():
        last_hop = sample.nodes_per_hop[node_type][-1:] if pools else []
        ids = _padded_ids(nodes, counts[node_type] + last_hop, sizes[node_type] + last_hop)
        if subgraph.padded:
            places[node_type] = ids.places()
        if pools:
            subgraph.ids_with_last_hop[node_type] = ids
            ids = ids.without_last_hop()
        _add_ids(subgraph, node_type, ids)
        if sample.batch is not None:
            # A link's ends and its negatives count as one input.
            inputs = sample.batch[node_type] % max(start.size, 1)
            subgraph.fields[node_type, "batch"] = _spread(inputs, ids.counts, ids.sizes, start.size)

    for edge_type, edge_index in sample.edge_index.items():
        source_type, _, target_type = edge_type
        edges = _padded_ids(sample.edge_ids[edge_type], counts[edge_type], sizes[edge_type])
        _add_ids(subgraph, edge_type, edges)
        if subgraph.padded:
            edge_index = _placed(edge_index, places[source_type], places[target_type])
        targets = subgraph.ids[target_type]
        if pools:
            subgraph.bags[edge_type] = _bags(edge_index, len(targets.padded))
        edge_index = _spread(edge_index, edges.counts, edges.sizes, 0)
        _fill_spare_edges(edge_index, edges, subgraph.ids[source_type], targets)
        subgraph.fields[edge_type, "edge_index"] = edge_index
    return subgraph


def _add_ids(subgraph: Subgraph, owner: Owner, ids: Ids) -> None:
    kind = "node" if isinstance(owner, str) else "edge"
    subgraph.ids[owner] = ids
    subgraph.fields[owner, f"num_sampled_{kind}s"] = list(ids.sizes)
    # A spare gets a valid id, since models look ids up in tensors of their own.
    valid = ids.padded.clamp(min=0) if subgraph.padded else ids.padded
    subgraph.fields[owner, f"{kind[0]}_id"] = valid


def add_masks(subgraph: Subgraph) -> None:
    for owner, ids in subgraph.ids.items():
        name = "node_mask" if isinstance(owner, str) else "edge_mask"
        subgraph.fields[owner, name] = ids.padded >= 0


def _placed(edge_index: torch.Tensor, sources: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    if sources is targets:
        return sources.take(edge_index)
    return torch.stack([sources.take(edge_index[0]), targets.take(edge_index[1])])


def _bags(edge_index: torch.Tensor, targets: int) -> Bags:
    firsts = torch.arange(targets + 1, device=edge_index.device)
    offsets = torch.searchsorted(edge_index[1], firsts, out_int32=True)
    return Bags(edge_index[0].int(), offsets)


def add_reverse_edges(subgraph: Subgraph, sample: Sample) -> None:
    """Makes the edges PyG's "bidirectional" ones, which no longer come hop by hop."""
    rows = {name: edge_index[0] for name, edge_index in sample.edge_index.items()}
    columns = {name: edge_index[1] for name, edge_index in sample.edge_index.items()}
    if NO_EDGE_TYPE in rows:
        arrays = [each[NO_EDGE_TYPE] for each in (rows, columns, sample.edge_ids)]
        both = SamplerOutput(sample.nodes[NO_NODE_TYPE], *arrays).to_bidirectional()
        found = {NO_EDGE_TYPE: (both.row, both.col, both.edge)}
    else:
        both = HeteroSamplerOutput(sample.nodes, rows, columns, sample.edge_ids).to_bidirectional()
        found = {name: (both.row[name], both.col[name], both.edge[name]) for name in rows}
    for node_type in sample.nodes:
        del subgraph.fields[node_type, "num_sampled_nodes"]
    for name, (sources, targets, edge_ids) in found.items():
        del subgraph.fields[name, "num_sampled_edges"]
        del subgraph.ids[name]
        subgraph.fields[name, "edge_index"] = torch.stack([sources, targets])
        subgraph.fields[name, "e_id"] = edge_ids
        if edge_ids is not None:
            subgraph.ids[name] = Ids(edge_ids, edge_ids, [len(edge_ids)], [len(edge_ids)])


class Layer(NamedTuple):
    """What one layer of a model works on."""

    edge_index: torch.Tensor
    size: tuple[int, int]
    """The numbers of its sources and its targets, which are the first nodes of their types."""


def layers(
    edge_index: torch.Tensor, edges: Sequence[int], sources: Sequence[int], targets: Sequence[int]
) -> list[Layer]:
    """The outermost first, from the counts of each hop."""
    found = []
    for hops in range(len(edges), 0, -1):
        size = (sum(sources[: hops + 1]), sum(targets[:hops]))
        found.append(Layer(edge_index[:, : sum(edges[:hops])], size))
    return found
